//! Where to listen or connect.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use crate::error::{SetupError, Step, cause};

/// The longest name that DNS allows.
const MAX_HOST_LEN: usize = 253;

/// Where to listen or connect: `host:port`, `ip:port` or `[v6]:port`.
///
/// ```
/// let address: evfab_api::Address = "builder-07:7000".parse()?;
/// assert_eq!((address.host_name(), address.port()), (Some("builder-07"), 7000));
/// # Ok::<(), evfab_api::SetupError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address(Repr);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Repr {
    Numeric(SocketAddr),
    Named(Box<str>, u16),
}

impl Address {
    /// Joins a host, which is a name or an IP address, and a port.
    pub fn new(host: &str, port: u16) -> Result<Self, SetupError> {
        if let Ok(ip) = host.parse::<IpAddr>() {
            return Ok(SocketAddr::new(ip, port).into());
        }
        let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.' | '_');
        let problem = if host.is_empty() {
            "the host is missing"
        } else if host.len() > MAX_HOST_LEN {
            "the host name is longer than 253 bytes"
        } else if host.contains([':', '[', ']']) {
            "it is no valid IPv6 address in brackets, such as [::1]:7000"
        } else if !host.chars().all(allowed) {
            "a host name has only letters, digits, '-', '_' and '.'"
        } else if host.chars().all(|c| c.is_ascii_digit() || c == '.') {
            "it is no valid IPv4 address"
        } else {
            return Ok(Self(Repr::Named(host.into(), port)));
        };
        Err(invalid(host, problem))
    }

    /// The address, if it needs no name resolution.
    pub fn socket_addr(&self) -> Option<SocketAddr> {
        match self.0 {
            Repr::Numeric(address) => Some(address),
            Repr::Named(..) => None,
        }
    }

    /// The host's name, if it was given by name.
    pub fn host_name(&self) -> Option<&str> {
        match &self.0 {
            Repr::Numeric(_) => None,
            Repr::Named(host, _) => Some(host),
        }
    }

    /// The port.
    pub fn port(&self) -> u16 {
        match self.0 {
            Repr::Numeric(address) => address.port(),
            Repr::Named(_, port) => port,
        }
    }
}

fn invalid(text: &str, problem: &str) -> SetupError {
    let shown: String = text.chars().take(MAX_HOST_LEN).collect();
    cause::BAD_ADDRESS.at(Step::ParseAddress).explain(format!("{shown:?}: {problem}"))
}

impl FromStr for Address {
    type Err = SetupError;

    fn from_str(text: &str) -> Result<Self, SetupError> {
        let text = text.trim();
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(address.into());
        }
        let split = text.rsplit_once(':').filter(|_| !text.ends_with(']'));
        let (host, port) = split.ok_or_else(|| invalid(text, "the port is missing"))?;
        let port =
            port.parse().map_err(|_| invalid(text, "the port is not a number from 0 to 65535"))?;
        if host.contains(':') && !host.starts_with('[') {
            return Err(invalid(text, "an IPv6 address goes in brackets, as in [::1]:7000"));
        }
        Self::new(host, port)
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self(Repr::Numeric(address))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Repr::Numeric(address) => address.fmt(f),
            Repr::Named(host, port) => write!(f, "{host}:{port}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_round_trips() {
        for text in ["127.0.0.1:80", "[::1]:7000", "node-1.cluster:0"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn a_bad_address_names_its_fault() {
        for (text, fault) in [
            ("node", "port is missing"),
            ("[::1]", "port is missing"),
            (":80", "host is missing"),
            ("node:70000", "0 to 65535"),
            ("::1:80", "brackets"),
            ("[::g]:80", "no valid IPv6"),
            ("300.1.1.1:80", "no valid IPv4"),
            ("a\x1b[0m:80", "\\u{1b}"),
        ] {
            let message = text.parse::<Address>().unwrap_err().to_string();
            assert!(message.contains(fault), "{message}");
        }
    }
}
