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
}
