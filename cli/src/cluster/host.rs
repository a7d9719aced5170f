//! What a report says of each rank and its host.

use std::fmt;
use std::net::IpAddr;

use evfab_api::Transport;
use serde::{Deserialize, Serialize};

use crate::backend::{Backend, BackendArgs, has_ip_addresses};
use crate::failure::Failure;
use crate::output::Output;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Standing {
    Ok,
    /// It never came.
    Absent,
    /// It does not fit the run, such as by its version.
    Refused,
    /// It came, but cannot open a backend.
    Unfit,
    /// It died or hung.
    Lost,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Host {
    pub(crate) rank: usize,
    pub(crate) name: Option<String>,
    pub(crate) status: Standing,
    pub(crate) problem: Option<String>,
    pub(crate) evfab: Option<String>,
    #[serde(flatten)]
    pub(crate) software: Software,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Software {
    pub(crate) kernel: Option<String>,
    pub(crate) libfabric: Option<String>,
    pub(crate) libfabric_path: Option<String>,
    /// Best first.
    pub(crate) backends: Vec<Offer>,
}

/// A provider that opens.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(crate) backend: String,
    pub(crate) device: Option<String>,
    pub(crate) address: IpAddr,
}

impl Offer {
    /// Whether it takes any address of its host. A fabric without IP addresses, such as efa, does:
    /// the address is only that of the TCP connection with which a channel begins.
    pub(super) fn is_untied(&self) -> bool {
        self.device.is_none() || !has_ip_addresses(&self.backend)
    }
}

/// What a rank finds on its host.
#[derive(Serialize, Deserialize)]
pub(super) struct Findings {
    pub(super) software: Software,
    /// Why the library or a provider does not open.
    pub(super) errors: Vec<String>,
}

pub(super) fn this_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

pub(super) fn named_providers(backend: &BackendArgs) -> Vec<String> {
    backend.backends.iter().map(Backend::to_string).collect()
}

impl Software {
    fn here(backend: Option<&BackendArgs>) -> Self {
        let library = backend.and_then(|backend| backend.library().ok());
        let version = library.map(|library| library.version());
        Self {
            kernel: Some(rustix::system::uname().release().to_string_lossy().into()),
            libfabric: version.map(|(major, minor)| format!("{major}.{minor}")),
            libfabric_path: library.map(|library| library.path().to_string_lossy().into()),
            backends: Vec::new(),
        }
    }
}

impl Host {
    /// The only host of a run. Without `backend`, no libfabric is loaded to describe it.
    pub(crate) fn alone(backend: Option<&BackendArgs>) -> Self {
        Self {
            rank: 0,
            name: Some(this_name()),
            status: Standing::Ok,
            problem: None,
            evfab: Some(super::handshake::Identity::this_version()),
            software: Software::here(backend),
        }
    }

    pub(super) fn absent(rank: usize, problem: String) -> Self {
        let (name, evfab, software) = Default::default();
        Self { rank, name, status: Standing::Absent, problem: Some(problem), evfab, software }
    }

    pub(super) fn fail(&mut self, status: Standing, problem: String) {
        (self.status, self.problem) = (status, Some(problem));
    }

    pub(crate) fn offer(&self, provider: &str) -> Option<&Offer> {
        self.software.backends.iter().find(|offer| offer.backend == provider)
    }

    /// Its problem as a sentence.
    pub(crate) fn complaint(&self) -> Option<String> {
        self.problem.as_ref().map(|problem| format!("{self} {problem}"))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.rank)?;
        self.name.iter().try_for_each(|name| write!(f, " ({name})"))
    }
}

/// Shared memory joins no two hosts.
pub(super) fn is_local_only(provider: &str) -> bool {
    let name = provider.split(':').next().unwrap_or_default();
    ["shm", "sm2"].iter().any(|local| name.eq_ignore_ascii_case(local))
}

/// The work of a [`Task::DescribeHost`](super::Task::DescribeHost): opens the providers that were
/// named, or else all that can cross hosts.
pub(crate) fn describe(backend: &BackendArgs, output: Output) -> Result<(), Failure> {
    let mut findings = Findings { software: Software::here(Some(backend)), errors: Vec::new() };
    let mut providers = named_providers(backend);
    if providers.is_empty() {
        providers = backend.library()?.providers()?;
        providers.retain(|provider| !is_local_only(provider));
    }
    for provider in providers {
        match backend.fabric_options(Some(&provider)).and_then(|options| options.open()) {
            Ok(transport) => findings.software.backends.push(Offer {
                backend: provider,
                device: transport.info().device.clone(),
                address: transport.info().local_ip,
            }),
            Err(error) => findings.errors.push(error.to_string()),
        }
    }
    output.verbatim(&findings, "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_without_an_ip_address_takes_its_hosts() {
        let is_untied = |backend: &str| {
            let (device, address) = (Some("device0".into()), [127, 0, 0, 1].into());
            Offer { backend: backend.into(), device, address }.is_untied()
        };
        assert!(["efa", "cxi", "psm3", "opx", "from_the_future"].into_iter().all(is_untied));
        assert!(!["verbs", "verbs:rdm", "tcp", "tcp:rdm"].into_iter().any(is_untied));
    }
}
