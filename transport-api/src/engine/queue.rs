//! The operations in flight on one queue of one channel, in the order of posting.

use std::collections::VecDeque;

use crate::provider::OpId;
use crate::{Buffer, Completion, Error, EventKind, Parts, Queue, RawError, Step};

/// What an operation holds, and with that, what kind it is.
pub(super) enum Load {
    Buffer(Buffer),
    /// A receive that the engine posted from a shared pool.
    Lent(Buffer),
    Parts(Parts),
    Write(Parts),
    Read(Parts),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Pending,
    /// With the message's length, for a receive.
    Done(usize),
    Failed(RawError),
    /// A notification used the receive up, so it must be posted again.
    Consumed,
}

pub(super) struct Op {
    pub(super) load: Load,
    pub(super) token: u64,
    pub(super) outcome: Outcome,
    /// What it holds of the transport's budget.
    pub(super) charge: u8,
}

impl Load {
    pub(super) fn step(&self, queue: Queue) -> Step {
        match (self, queue) {
            (Self::Write(_), _) => Step::Write,
            (Self::Read(_), _) => Step::Read,
            (_, Queue::Send) => Step::Send,
            (_, Queue::Receive) => Step::Receive,
        }
    }

    /// The bytes of its contents.
    #[inline]
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Buffer(buffer) | Self::Lent(buffer) => buffer.contents().len,
            Self::Parts(parts) | Self::Write(parts) | Self::Read(parts) => parts.total_len(),
        }
    }

    /// The most that it can receive.
    #[inline]
    pub(super) fn capacity(&self) -> usize {
        match self {
            Self::Buffer(buffer) | Self::Lent(buffer) => buffer.capacity(),
            Self::Parts(parts) | Self::Write(parts) | Self::Read(parts) => {
                parts.iter().map(|part| part.whole().len).sum()
            }
        }
    }

    #[inline]
    pub(super) fn set_received(&mut self, len: usize) {
        match self {
            Self::Buffer(buffer) | Self::Lent(buffer) => buffer.set_len(len),
            Self::Parts(parts) | Self::Write(parts) | Self::Read(parts) => parts.set_received(len),
        }
    }

    #[inline]
    pub(super) fn into_event(
        self,
        queue: Queue,
        token: u64,
        result: Result<(), Error>,
    ) -> EventKind {
        match (self, queue) {
            (Self::Buffer(buffer), Queue::Send) => {
                EventKind::Sent(Completion::new(buffer, token, result))
            }
            (Self::Buffer(buffer) | Self::Lent(buffer), _) => {
                EventKind::Received(Completion::new(buffer, token, result))
            }
            (Self::Parts(parts), Queue::Send) => {
                EventKind::SentParts(Completion::new(parts, token, result))
            }
            (Self::Parts(parts), Queue::Receive) => {
                EventKind::ReceivedParts(Completion::new(parts, token, result))
            }
            (Self::Write(parts), _) => EventKind::Written(Completion::new(parts, token, result)),
            (Self::Read(parts), _) => EventKind::Read(Completion::new(parts, token, result)),
        }
    }
}

/// An operation is found by its sequence number, without a search. Outcomes leave in the order of
/// posting, whatever order the provider reports them in.
#[derive(Default)]
pub(super) struct OpQueue {
    ops: VecDeque<Op>,
    first: u32,
    /// An operation was refused for want of room, and no `Room` event has followed yet.
    pub(super) wants_room: bool,
    /// It is in the line for the transport's budget.
    pub(super) in_line: bool,
}

impl OpQueue {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.ops.len()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.ops.is_empty()
    }

    #[inline]
    pub(super) fn next_sequence(&self) -> u32 {
        self.first.wrapping_add(self.ops.len() as u32)
    }

    #[inline]
    pub(super) fn push(&mut self, op: Op) {
        self.ops.push_back(op);
    }

    /// The operation that is `back` from the end, where 1 is the newest, and its sequence number.
    #[inline]
    pub(super) fn nth_newest(&self, back: usize) -> (u32, &Op) {
        (self.next_sequence().wrapping_sub(back as u32), &self.ops[self.ops.len() - back])
    }

    /// How many operations are ahead of `op`.
    #[inline]
    pub(super) fn position(&self, op: OpId) -> usize {
        (op.sequence().wrapping_sub(self.first) & OpId::SEQUENCE_MASK) as usize
    }

    #[inline]
    pub(super) fn pending_at(&mut self, position: usize) -> Option<&mut Op> {
        self.ops.get_mut(position).filter(|op| matches!(op.outcome, Outcome::Pending))
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Op> {
        let op = self.ops.pop_front()?;
        self.first = self.first.wrapping_add(1);
        Some(op)
    }

    /// Takes the buffer, token and charge of `op`, if it is the oldest, is pending, and has a plain
    /// buffer with room for `len` bytes.
    #[inline(always)]
    pub(super) fn pop_buffer(&mut self, op: OpId, len: usize) -> Option<(Buffer, u64, u8)> {
        let fits = matches!(
            self.ops.front()?,
            Op { load: Load::Buffer(buffer), outcome: Outcome::Pending, .. } if len <= buffer.capacity()
        );
        if !fits || self.position(op) != 0 {
            return None;
        }
        match self.pop()? {
            Op { load: Load::Buffer(buffer), token, charge, .. } => Some((buffer, token, charge)),
            _ => unreachable!("it was a buffer a moment ago"),
        }
    }

    /// Whether the oldest operation has an outcome.
    #[inline]
    pub(super) fn is_ready(&self) -> bool {
        self.ops.front().is_some_and(|op| !matches!(op.outcome, Outcome::Pending))
    }

    pub(super) fn all_done(&self) -> bool {
        self.ops.iter().all(|op| matches!(op.outcome, Outcome::Done(_)))
    }

    /// Forgets the operations, so that their memory is never freed or reused.
    pub(super) fn leak(&mut self) {
        self.ops.drain(..).for_each(std::mem::forget);
    }
}
