//! Errors that name the peer, the cause and the remedy, and keep the provider's raw numbers.

pub(crate) mod cause;
mod io;
mod kind;
mod raw;

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

pub use cause::Cause;
pub use kind::{ErrorKind, Step};
pub use raw::{Call, RawError};

/// Why an operation or a channel failed. Small and `Copy`, for the data path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Error {
    cause: &'static Cause,
    step: Step,
    call: Option<Call>,
    peer: Option<Peer>,
    err: i32,
    prov_errno: i32,
    sizes: [u32; 2],
}

/// A socket address in 18 bytes rather than 32.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Peer {
    ip: [u8; 16],
    port: [u8; 2],
}

impl Error {
    /// An error with the general wording of its kind, for backends and mocks.
    pub fn new(kind: ErrorKind, step: Step) -> Self {
        cause::general(kind).at(step)
    }

    /// Adds the peer's address, or the local one for a listener.
    #[must_use]
    pub fn with_peer(self, peer: impl Into<Option<SocketAddr>>) -> Self {
        let peer = peer.into().map(|peer| {
            let ip = match peer.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            Peer { ip: ip.octets(), port: peer.port().to_ne_bytes() }
        });
        Self { peer, ..self }
    }

    /// Adds the provider's own report.
    #[must_use]
    pub fn with_raw(self, raw: RawError) -> Self {
        Self { call: raw.call, err: raw.err, prov_errno: raw.prov_errno, ..self }
    }

    /// Adds text that names the particulars: a path, a host name, a size.
    pub fn explain(self, detail: impl Into<String>) -> SetupError {
        SetupError { error: self, detail: detail.into().into_boxed_str() }
    }

    /// Fills the `{0}` and `{1}` of the cause's text.
    pub(crate) fn sizes(self, first: usize, second: usize) -> Self {
        Self { sizes: [first, second].map(|size| size.try_into().unwrap_or(u32::MAX)), ..self }
    }

    /// Puts a channel's cause, where it is known, in the place of a bare "closed" or "cancelled".
    pub(crate) fn or_cause(self, end: Option<Result<(), Self>>) -> Self {
        match (self.kind(), end) {
            (ErrorKind::Closed | ErrorKind::Cancelled, Some(Err(cause))) => cause,
            _ => self,
        }
    }

    pub(crate) fn with_step(self, step: Step) -> Self {
        Self { step, ..self }
    }

    /// The class of failure, to match on.
    pub fn kind(&self) -> ErrorKind {
        self.cause.kind
    }

    /// What was being done.
    pub fn step(&self) -> Step {
        self.step
    }

    /// Whether the same call can succeed later. For a closed channel: whether a new one can.
    pub fn is_retryable(&self) -> bool {
        self.cause.retryable
    }

    /// The peer's address, or the local one for a listener.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.peer.map(|peer| {
            SocketAddr::new(Ipv6Addr::from(peer.ip).to_canonical(), u16::from_ne_bytes(peer.port))
        })
    }

    /// The provider's own report, if the error came from there.
    pub fn raw(&self) -> Option<RawError> {
        let raw = RawError { call: self.call, err: self.err, prov_errno: self.prov_errno };
        (raw != RawError::new(0, 0)).then_some(raw)
    }

    /// What to do about it, as the message also says; empty if evfab has no advice.
    pub fn remedy(&self) -> &'static str {
        self.cause.remedy
    }

    fn describe(&self, detail: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (failure, preposition) = self.step.wording();
        f.write_str(failure)?;
        if let Some(peer) = self.peer() {
            write!(f, " {preposition} {peer}")?;
        }
        let [first, second] = self.sizes.map(|size| match size {
            u32::MAX => "4 GiB or more".to_owned(),
            size => size.to_string(),
        });
        write!(f, ": {}", self.cause.text.replace("{0}", &first).replace("{1}", &second))?;
        if !detail.is_empty() {
            write!(f, ": {detail}")?;
        }
        if !self.cause.remedy.is_empty() {
            write!(f, ". {}", self.cause.remedy)?;
        }
        self.raw().iter().try_for_each(|raw| write!(f, " [{raw}]"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("", f)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}({self})", self.kind())
    }
}

impl std::error::Error for Error {}

/// An [`Error`] with particulars that do not fit a `Copy` type. It derefs to the error.
#[derive(Clone, PartialEq, Eq)]
pub struct SetupError {
    error: Error,
    detail: Box<str>,
}

impl std::ops::Deref for SetupError {
    type Target = Error;

    fn deref(&self) -> &Error {
        &self.error
    }
}

impl From<Error> for SetupError {
    fn from(error: Error) -> Self {
        error.explain("")
    }
}

impl fmt::Display for SetupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.describe(&self.detail, f)
    }
}

impl fmt::Debug for SetupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}({self})", self.kind())
    }
}

impl std::error::Error for SetupError {}

/// A call that was turned down or has failed, with the value that it was given. `?` keeps just the
/// error.
#[non_exhaustive]
pub struct Refused<T, E = Error> {
    /// The buffer, parts, request or memory, untouched.
    pub value: T,
    /// Why it was turned down.
    pub error: E,
    was_posted: bool,
}

impl<T, E> Refused<T, E> {
    /// For backends and mocks.
    pub fn new(value: T, error: E) -> Self {
        Self { value, error, was_posted: false }
    }

    /// Whether the operation may have reached the peer, in whole or in part. If not, it had no
    /// effect, and you can repeat it elsewhere without doubling anything.
    ///
    /// Only a future that waits for a completion gives an error for which this is true.
    pub fn was_posted(&self) -> bool {
        self.was_posted
    }

    pub(crate) fn posted(self) -> Self {
        Self { was_posted: true, ..self }
    }

    pub(crate) fn optional(self) -> Refused<Option<T>, E> {
        Refused { value: Some(self.value), error: self.error, was_posted: self.was_posted }
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

impl<T, E: Into<SetupError>> From<Refused<T, E>> for SetupError {
    fn from(refused: Refused<T, E>) -> Self {
        refused.error.into()
    }
}

impl<T, E: fmt::Display> fmt::Display for Refused<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T, E: fmt::Debug> fmt::Debug for Refused<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T, E: std::error::Error> std::error::Error for Refused<T, E> {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_with_an_error_takes_48_bytes() {
        assert_eq!(size_of::<Result<(), Error>>(), 48);
    }

    #[test]
    fn the_peer_survives_packing() {
        for peer in ["192.0.2.1:7000", "[2001:db8::1]:1"] {
            let peer: SocketAddr = peer.parse().unwrap();
            let error = Error::new(ErrorKind::Refused, Step::Connect).with_peer(peer);
            assert_eq!(error.peer(), Some(peer));
        }
    }
}
