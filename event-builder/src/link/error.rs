//! Why a link failed, or refused a message.

use std::io;
use std::time::Duration;

use super::frame::VERSION;

/// Why a link ended without a confirmed finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LinkError {
    /// Nothing came from the peer for the liveness time.
    #[error("the peer was silent for {0:?}: it hangs, has died or is cut off")]
    Silent(Duration),
    /// The peer broke the protocol.
    #[error("the peer {0}")]
    Protocol(#[from] Violation),
    /// The channel failed, or the peer closed it.
    #[error(transparent)]
    Channel(evfab_api::Error),
}

/// How a peer broke the link's protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Violation {
    /// The message is no frame at all.
    #[error("does not speak the evfab link protocol")]
    NotALink,
    /// The peer speaks this other version.
    #[error("speaks link version {0} and this side version {VERSION}; run the same evfab on both")]
    Version(u8),
    /// A frame of this unknown kind.
    #[error("sent a frame of the unknown kind {0}")]
    Kind(u8),
    /// A frame's lengths do not add up.
    #[error("sent a frame whose lengths do not add up")]
    Length,
    /// A frame is missing, doubled, or not allowed at this point.
    #[error("sent a frame out of order")]
    Order,
    /// A message came without credit.
    #[error("sent more messages than it had credit for")]
    Credit,
}

/// Why a link did not take a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SendError {
    /// There is no credit or no room now. Try again after the link's next event.
    #[error("the link is stalled: it waits for credit or for room")]
    Stalled,
    /// The message is longer than the link carries.
    #[error("a message of {len} bytes is over the link's limit of {limit}")]
    TooLong {
        /// The message's length.
        len: usize,
        /// The most that fits.
        limit: usize,
    },
    /// The link was made with no batch buffers.
    #[error("the link has no batch buffers; set LinkOptions::batch_buffers")]
    NoBatching,
    /// The link is finishing or has ended.
    #[error("the link is finishing or has ended")]
    Ended,
    /// The channel refused the message.
    #[error(transparent)]
    Channel(evfab_api::Error),
    /// The link has failed. Only the senders of [`handle`](crate::handle) give this; a
    /// [`Link`](super::Link) has the cause in its state.
    #[error(transparent)]
    Failed(LinkError),
}

impl LinkError {
    pub(crate) fn io_kind(&self) -> io::ErrorKind {
        match self {
            Self::Silent(_) => io::ErrorKind::TimedOut,
            Self::Protocol(_) => io::ErrorKind::InvalidData,
            Self::Channel(error) => error.kind().into(),
        }
    }
}

impl From<LinkError> for io::Error {
    fn from(error: LinkError) -> Self {
        Self::new(error.io_kind(), error)
    }
}

impl From<SendError> for io::Error {
    fn from(error: SendError) -> Self {
        let kind = match error {
            SendError::Stalled => io::ErrorKind::WouldBlock,
            SendError::TooLong { .. } => io::ErrorKind::InvalidInput,
            SendError::NoBatching => io::ErrorKind::Unsupported,
            SendError::Ended => io::ErrorKind::BrokenPipe,
            SendError::Channel(error) => error.kind().into(),
            SendError::Failed(error) => return error.into(),
        };
        Self::new(kind, error)
    }
}
