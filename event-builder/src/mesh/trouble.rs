//! Why two ranks have no link.

use super::Refusal;
use crate::link::LinkError;

/// Why there is no link to a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Trouble {
    /// The last link, or the last attempt at one, failed.
    #[error(transparent)]
    Link(LinkError),
    /// One side turned the other away.
    #[error(transparent)]
    Refused(Refusal),
    /// The node is in reach, and has not ended an earlier run yet.
    #[error("it has not ended the run before this one")]
    EarlierRun,
    /// The node is in reach, and lacks a link to this other rank.
    #[error("it waits for rank {0}")]
    WaitsFor(usize),
    /// The node is in reach, and has ended this run without this one.
    #[error("it has left the run, and its own result says why")]
    Left,
}
