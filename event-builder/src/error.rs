//! Why a node or a mesh could not start or go on.

use std::time::Duration;

use evfab_api::SetupError;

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
    /// A node turned this one away while it was joining.
    #[error("rank {rank} turned this node away: {refusal}")]
    #[non_exhaustive]
    Refused {
        /// The node that refused.
        rank: usize,
        /// Why.
        refusal: Refusal,
    },
    /// Too few nodes were in reach for longer than [`Config::quorum_timeout`](crate::Config::quorum_timeout).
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
}

impl From<evfab_api::Error> for Error {
    fn from(error: evfab_api::Error) -> Self {
        Self::Transport(error.into())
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
