//! What a report says of each rank and its host.

use std::fmt;
use std::net::IpAddr;

use evfab_api::TransportInfo;
use serde::{Deserialize, Serialize};

use crate::control::handshake::Identity;
use crate::tasks::Program;

/// Whether a rank took part in a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum HostStatus {
    /// It did.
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

/// One rank and its host.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Host {
    /// Its rank, from 0.
    pub rank: usize,
    /// The host's name, if the rank got far enough to say it.
    pub name: Option<String>,
    /// Whether it took part.
    pub status: HostStatus,
    /// Why not, as words that follow the rank's name.
    pub problem: Option<String>,
    /// The version of the program there.
    #[serde(rename = "evfab")]
    pub version: Option<String>,
    /// What is installed there.
    #[serde(flatten)]
    pub software: Software,
}

/// The kernel, libfabric and providers of a host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Software {
    /// The kernel's release.
    pub kernel: Option<String>,
    /// libfabric's version, if it loads.
    pub libfabric: Option<String>,
    /// The file that it was loaded from.
    pub libfabric_path: Option<String>,
    /// The providers that open, best first.
    pub backends: Vec<Offer>,
}

impl Software {
    /// This host's kernel, and nothing else yet.
    pub fn here() -> Self {
        Self {
            kernel: Some(rustix::system::uname().release().to_string_lossy().into()),
            ..Self::default()
        }
    }
}

/// A provider that opens.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Offer {
    /// Its name.
    pub backend: String,
    /// The device that it uses, if it is tied to one.
    pub device: Option<String>,
    /// Where the other ranks reach it.
    pub address: IpAddr,
    /// Whether any address of its host will do. It then gets the one from which it reached rank 0.
    #[serde(default)]
    pub takes_any_address: bool,
}

impl Offer {
    /// What a transport on the provider `backend` says of itself.
    pub fn new(backend: String, info: &TransportInfo) -> Self {
        let device = info.device.clone();
        Self { backend, takes_any_address: device.is_none(), device, address: info.local_ip }
    }
}

/// What a rank finds on its host.
#[derive(Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Findings {
    /// What works.
    pub software: Software,
    /// Why the library or a provider does not open.
    pub errors: Vec<String>,
}

/// This host's name.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

impl Host {
    /// This host as rank 0.
    pub fn here(program: &dyn Program, software: Software) -> Self {
        let (name, version) = (Some(host_name()), Some(Identity::version_of(program)));
        Self { rank: 0, name, status: HostStatus::Ok, problem: None, version, software }
    }

    pub(crate) fn absent(rank: usize, problem: String) -> Self {
        let (name, version, software) = Default::default();
        Self { rank, name, status: HostStatus::Absent, problem: Some(problem), version, software }
    }

    pub(crate) fn fail(&mut self, status: HostStatus, problem: String) {
        (self.status, self.problem) = (status, Some(problem));
    }

    /// The provider of that name, if it opens there.
    pub fn offer(&self, provider: &str) -> Option<&Offer> {
        self.software.backends.iter().find(|offer| offer.backend == provider)
    }

    /// Its problem as a sentence.
    pub fn complaint(&self) -> Option<String> {
        self.problem.as_ref().map(|problem| format!("{self} {problem}"))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.rank)?;
        self.name.iter().try_for_each(|name| write!(f, " ({name})"))
    }
}
