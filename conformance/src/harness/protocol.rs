//! What the harness and a side in another thread or process say: one JSON value a line.

use evfab_api::TransportOptions;
use serde::{Deserialize, Serialize};

use crate::Role;
use crate::side::Opener;
use crate::side_runtime::Note;

pub(super) const VERSION: u32 = 1;
pub(super) const MAX_LINE: u64 = 1 << 20;

/// What decides which cases can run.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Facts {
    pub(super) backend: String,
    pub(super) description: String,
    pub(super) version: Option<(u32, u32)>,
    pub(super) capabilities: u64,
    pub(super) injects_faults: bool,
}

impl Facts {
    pub(super) fn gather(open: &Opener) -> Result<Self, String> {
        let subject =
            open(Role::Client, &TransportOptions::new()).map_err(|error| error.to_string())?;
        let info = subject.transport.info();
        Ok(Self {
            backend: info.backend.clone(),
            description: info.to_string(),
            version: info.version,
            capabilities: info.capabilities.bits(),
            injects_faults: subject.faults.is_some(),
        })
    }

    /// What holds for two sides, whose libraries may differ.
    pub(super) fn shared_with(self, other: Self) -> Self {
        let Self { backend, mut description, .. } = self;
        if description != other.description {
            description = format!("{description} against {}", other.description);
        }
        Self {
            backend,
            description,
            version: self.version.min(other.version),
            capabilities: self.capabilities & other.capabilities,
            injects_faults: self.injects_faults && other.injects_faults,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Order {
    Describe { protocol: u32 },
    Play { case: String, role: Role },
    Note(Note),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Reply {
    Facts(Result<Facts, String>),
    Note(Note),
    Waiting(String),
    /// The side has passed, and now ends its process on purpose.
    Crashing,
    Ended(Result<(), String>),
}
