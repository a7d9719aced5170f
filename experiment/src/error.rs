//! Why something here failed.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// Why a file, another process or a setting could not be used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting, or a file that describes a run, is wrong.
    #[error("{0}")]
    Settings(String),
    /// The system refused something.
    #[error("cannot {action}: {error}")]
    #[non_exhaustive]
    System {
        /// What was tried, with its path or name.
        action: String,
        /// The system's answer.
        error: Arc<io::Error>,
    },
    /// The folder has a file of this run.
    #[error(
        "run {run_number} exists already, as {path:?}, and is never overwritten; choose another \
         run number or folder, or resume if this builder has restarted"
    )]
    #[non_exhaustive]
    RunExists {
        /// The run.
        run_number: u64,
        /// One of its files.
        path: PathBuf,
    },
    /// A file is no run file, or has a later version of the format.
    #[error("{path:?} {problem}")]
    #[non_exhaustive]
    Unreadable {
        /// The file or folder.
        path: PathBuf,
        /// What it is instead, as the rest of a sentence.
        problem: String,
    },
    /// No node of this user on this host has that name.
    #[error(
        "no {role} on this host offered {name:?} within {waited:?}; it must run as the same user, \
         in the same network namespace"
    )]
    #[non_exhaustive]
    NoNode {
        /// `builder`, or `source` and its rank.
        role: String,
        /// The name that was looked for.
        name: String,
        /// For how long.
        waited: Duration,
    },
    /// A node's process ended without ending its run.
    #[error("the node of rank {rank} has died")]
    #[non_exhaustive]
    NodeDied {
        /// Its rank.
        rank: usize,
    },
    /// A source takes no more from its producer.
    #[error("the run has ended, and left {untaken} fragments in the ring")]
    #[non_exhaustive]
    RunEnded {
        /// The last fragments that were pushed, which are in no event and in no account.
        untaken: u64,
    },
    /// A fragment is too long, or its id does not ascend.
    #[error("{0}")]
    Fragment(String),
    /// The other process refused this one, or broke the protocol.
    #[error("{0}")]
    Peer(String),
    /// Memory could not be allocated, mapped or registered.
    #[error(transparent)]
    Memory(#[from] evfab_api::SetupError),
}

impl Error {
    pub(crate) fn system(action: impl Into<String>, error: impl Into<io::Error>) -> Self {
        Self::System { action: action.into(), error: Arc::new(error.into()) }
    }

    pub(crate) fn file(verb: &str, path: &Path, error: impl Into<io::Error>) -> Self {
        Self::system(format!("{verb} {path:?}"), error)
    }
}

impl From<evfab_api::Error> for Error {
    fn from(error: evfab_api::Error) -> Self {
        Self::Memory(error.into())
    }
}
