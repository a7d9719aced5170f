//! The plain values that pass between the engine and a provider.

use std::net::SocketAddr;

use crate::{HandleId, Queue, RawError, SetupError};

/// A registration that succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Registered {
    /// The provider's own name for it, to deregister.
    pub id: usize,
    /// Comes back in every [`Segment`](super::Segment) of the region.
    pub descriptor: usize,
    /// What peers must present.
    pub key: u64,
    /// What peers call the first byte.
    pub base: u64,
}

impl Registered {
    /// Describes a registration.
    pub const fn new(id: usize, descriptor: usize, key: u64, base: u64) -> Self {
        Self { id, descriptor, key, base }
    }
}

/// Names an operation in flight. It is never 0 and never `u64::MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpId(pub u64);

impl OpId {
    /// Sequence numbers wrap within this mask, which is far above any queue's depth.
    pub(crate) const SEQUENCE_MASK: u32 = (1 << 24) - 1;
    const LANE_SHIFT: u32 = 24;
    const INDEX_SHIFT: u32 = 26;
    const SERIAL_SHIFT: u32 = 50;
    const SEND: u64 = 1;
    const RECEIVE: u64 = 2;
    /// The engine's own operations: fences, peeks and discards.
    const HOUSEKEEPING: u64 = 3;

    /// `queue` is `None` for housekeeping.
    #[inline]
    pub(crate) fn new(channel: HandleId, queue: Option<Queue>, sequence: u32) -> Self {
        let lane = match queue {
            Some(Queue::Send) => Self::SEND,
            Some(Queue::Receive) => Self::RECEIVE,
            None => Self::HOUSEKEEPING,
        };
        Self(
            u64::from(channel.serial()) << Self::SERIAL_SHIFT
                | (channel.index() as u64) << Self::INDEX_SHIFT
                | lane << Self::LANE_SHIFT
                | u64::from(sequence & Self::SEQUENCE_MASK),
        )
    }

    #[inline]
    pub(crate) fn channel_index(self) -> usize {
        (self.0 >> Self::INDEX_SHIFT) as usize & ((1 << 24) - 1)
    }

    /// Whether it was posted on `channel`, and not on an earlier one with the same index.
    #[inline]
    pub fn belongs_to(self, channel: HandleId) -> bool {
        (self.0 ^ Self::new(channel, None, 0).0) >> Self::INDEX_SHIFT == 0
    }

    /// The queue that the user posted it on; `None` for the engine's own operations.
    #[inline]
    pub fn queue(self) -> Option<Queue> {
        match self.0 >> Self::LANE_SHIFT & 3 {
            Self::SEND => Some(Queue::Send),
            Self::RECEIVE => Some(Queue::Receive),
            _ => None,
        }
    }

    /// Refuses the id of a user's operation, with which safe code could make that seem complete.
    pub fn check_housekeeping(self) -> Result<(), RawError> {
        self.queue().map_or(Ok(()), |_| Err(RawError::new(super::errno::EINVAL, 0)))
    }

    #[inline]
    pub(crate) fn sequence(self) -> u32 {
        self.0 as u32 & Self::SEQUENCE_MASK
    }
}

/// How a message is posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendMode {
    /// On its own.
    Alone,
    /// Another follows at once, so the provider may wait for it (`FI_MORE`).
    More,
}

/// A successful entry of the completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Entry {
    /// An operation ended.
    Done {
        /// Which.
        op: OpId,
        /// The message's length, for a receive. Anything, otherwise.
        len: usize,
    },
    /// A peer's write brought a notification.
    Notification {
        /// Its value.
        value: u32,
        /// The receive that it used up, on providers where it does.
        consumed: Option<OpId>,
    },
}

/// Where a provider puts the entries that it read.
pub type Batch = Vec<Entry>;

/// The outcome of one read of the completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Polled {
    /// There was nothing.
    Empty,
    /// Entries were appended to the batch.
    Entries,
    /// An operation failed.
    Failed(OpId, RawError),
    /// The queue itself failed.
    Broken(RawError),
}

/// An entry of the event queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ControlEvent {
    /// The answer to [`Provider::resolve`](super::Provider::resolve).
    Resolved {
        /// Who asked.
        channel: HandleId,
        /// The addresses to try, in order.
        addresses: Result<Vec<SocketAddr>, SetupError>,
    },
    /// A peer wants to connect (`FI_CONNREQ`).
    Request {
        /// Where it asked.
        listener: HandleId,
        /// The provider's own name for the request; never used twice.
        request: u64,
        /// Who asks.
        peer: SocketAddr,
        /// Its connect data.
        data: Vec<u8>,
    },
    /// An endpoint is connected (`FI_CONNECTED`).
    Connected {
        /// Which.
        channel: HandleId,
        /// The peer's accept data.
        data: Vec<u8>,
    },
    /// The peer is gone (`FI_SHUTDOWN`).
    Shutdown {
        /// Whose peer.
        channel: HandleId,
    },
    /// An error entry.
    Error {
        /// The endpoint or listener; [`HandleId::TRANSPORT`] if the queue itself failed.
        source: HandleId,
        /// The numbers.
        raw: RawError,
        /// The error data, which for a rejection is the peer's.
        data: Vec<u8>,
    },
    /// A failure that the provider had to take out of the completion queue outside
    /// [`read_completions`](super::Provider::read_completions).
    OperationFailed {
        /// Which.
        op: OpId,
        /// The numbers.
        raw: RawError,
    },
}
