//! Why a node or a mesh could not start or go on.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use evfab_api::SetupError;

use crate::Losses;
use crate::link::LinkError;
use crate::mesh::{Refusal, Trouble};

/// Absent ranks that a message names; the others are counted.
const RANKS_SHOWN: usize = 8;

/// Why a link, a mesh or a node cannot start or go on.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is out of range, or a configuration file is wrong.
    #[error("{0}")]
    Config(String),
    /// The transport could not listen, or could not give memory.
    #[error(transparent)]
    Transport(#[from] SetupError),
    /// A link failed as it opened.
    #[error("cannot open the link: {0}")]
    Link(#[from] LinkError),
    /// A link of a mesh failed, so messages that it had accepted may be lost.
    #[error("the link to rank {rank} failed: {error}")]
    #[non_exhaustive]
    LinkTo {
        /// The other end.
        rank: usize,
        /// Why.
        error: LinkError,
    },
    /// The mesh has finished.
    #[error("the mesh has finished, and makes no more links")]
    MeshEnded,
    /// A node turned this one away while it was joining.
    #[error("rank {rank} turned this node away: {refusal}")]
    #[non_exhaustive]
    Refused {
        /// The node that refused.
        rank: usize,
        /// Why.
        refusal: Refusal,
    },
    /// Too few nodes were in reach for longer than [`Config::quorum_timeout`](crate::Config::quorum_timeout),
    /// or when the run was stopped.
    #[error("too few nodes are in reach after {waited:?}{}", describe(absent))]
    #[non_exhaustive]
    TooFewNodes {
        /// How long this node waited.
        waited: Duration,
        /// Each rank without a link, and what is known of the cause.
        absent: Vec<(usize, Option<Trouble>)>,
    },
    /// An LSEB run cannot go on, as its protocol has no recovery.
    #[error("the LSEB run has ended: {0}")]
    LsebRunEnded(String),
    /// The source called [`Packer::fail`](crate::Packer::fail). The node has retired from the run.
    #[error("the source failed: {0}")]
    Source(Cause),
    /// The sink called [`Block::fail`](crate::Block::fail), or could not start or end a run.
    #[error("the sink failed: {0}")]
    Sink(Cause),
    /// The run has ended, and with [`Config::fail_on_loss`](crate::Config::fail_on_loss) this
    /// node's losses make it a failure.
    #[error(
        "the run lost data: {incomplete} events are incomplete and {corrupt} corrupt; fragments lost: {losses}"
    )]
    #[non_exhaustive]
    Lost {
        /// Events that this node delivered without some source.
        incomplete: u64,
        /// Events that it delivered with a damaged fragment.
        corrupt: u64,
        /// Fragments that it saw lost.
        losses: Losses,
    },
}

/// Any error of a source or a sink. `?` and `into` make one from other errors and from text.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The error that a source or a sink gave.
#[derive(Clone)]
pub struct Cause(Arc<AssertUnwindSafe<BoxError>>);

impl Cause {
    pub(crate) fn new(error: impl Into<BoxError>) -> Self {
        Self(Arc::new(AssertUnwindSafe(error.into())))
    }

    /// The error itself, for instance to downcast it.
    pub fn error(&self) -> &(dyn std::error::Error + Send + Sync + 'static) {
        &***self.0
    }
}

impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.error(), f)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.error(), f)
    }
}

impl From<evfab_api::aio::ConnectError> for Error {
    fn from(error: evfab_api::aio::ConnectError) -> Self {
        Self::Transport(error.into())
    }
}

impl From<evfab_api::Error> for Error {
    fn from(error: evfab_api::Error) -> Self {
        Self::Transport(error.into())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Config(_) => io::ErrorKind::InvalidInput,
            Error::Transport(error) => error.kind().into(),
            Error::Link(error) | Error::LinkTo { error, .. } => error.io_kind(),
            Error::MeshEnded => io::ErrorKind::BrokenPipe,
            Error::Refused { .. } => io::ErrorKind::ConnectionRefused,
            Error::TooFewNodes { .. } => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

fn describe(absent: &[(usize, Option<Trouble>)]) -> String {
    let named = absent.iter().take(RANKS_SHOWN).map(|(rank, trouble)| match trouble {
        Some(trouble) => format!("\n  rank {rank}: {trouble}"),
        None => format!("\n  rank {rank}: has not connected"),
    });
    let more = absent.len().saturating_sub(RANKS_SHOWN);
    named.chain((more > 0).then(|| format!("\n  and {more} more"))).collect()
}
