//! One channel's traffic, as frames: order, credits, acknowledgements and RMA.
//!
//! A message leaves only once the peer has a receive posted for it, so a frame that comes in order
//! is taken at once. At most [`WINDOW`] frames are on their way, which bounds what a provider holds.

mod receiving;
mod sending;
#[cfg(test)]
#[allow(unsafe_code)]
mod tests;

use std::collections::{BTreeMap, VecDeque};

use evfab_api::RawError;
use evfab_api::provider::{Batch, Entry, OpId};

pub(super) use self::sending::Work;
use super::frame::{Header, Kind, Mark, Reach};
use super::pull::{Lease, Ranges, Source};
use super::user_memory::Spans;

const WINDOW: u64 = 64;
/// Reads that a target has not answered in full.
const MAX_READS: usize = 16;
/// Posted receives. Counts of them then differ by far less than their 16 bits can tell.
pub(super) const MAX_RECEIVES: usize = 1 << 14;

/// The way to one peer.
pub(super) trait Wire {
    /// Sends the `len` bytes that `fill` writes.
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<(), Halt>;
}

/// Why a flow cannot go on. Only `Busy` passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Halt {
    /// The wire has no room now, or pulls are left for the next poll.
    Busy,
    Fabric(RawError),
    /// The message is too long for this receive.
    Truncated(OpId),
    /// The RMA in the frame with this number has a wrong key, range or right.
    Refused(u64),
    BrokenProtocol,
    /// The sender took a message back while we read it.
    Withdrawn,
}

/// An operation that ends when the peer has taken the frames `first..end`.
struct Unacknowledged {
    op: OpId,
    first: u64,
    end: u64,
}

/// A read whose request left as this frame.
struct Reading {
    op: OpId,
    frame: u64,
    space: Spans,
}

#[derive(Default)]
pub(super) struct Flow {
    /// The peer's.
    pub(super) mark: Mark,
    /// Bytes in a frame after the header.
    body: usize,
    /// Comes before the queues, as it must end before their buffers go back.
    pub(super) lease: Option<Lease>,
    /// Whether the peer can pull from us.
    pub(super) lends: bool,
    pub(super) source: Option<Source>,

    queue: VecDeque<(OpId, Work)>,
    /// How many bytes of the first in `queue` have left, and the frame that they began with.
    progress: (usize, u64),
    sent: u64,
    acknowledged: u64,
    messages_begun: u16,
    credits: u16,
    unacknowledged: VecDeque<Unacknowledged>,
    reads: VecDeque<Reading>,
    read_filled: usize,
    /// The peer's reads, each with the number of its frame.
    answers: VecDeque<(u64, Reach)>,

    receives: VecDeque<(OpId, Spans)>,
    filled: usize,
    /// Messages for the oldest receives, still to be read from the peer. They are the next frames in
    /// turn, and do not count as consumed yet.
    pulls: VecDeque<Ranges>,
    receives_posted: u16,
    /// What the peer was last told of `receives_posted` and of `consumed`.
    told: (u16, u64),
    consumed: u64,
    peer_waits: bool,
    /// Frames that came before their turn. Providers match in order, but may complete in any.
    early: BTreeMap<u64, Vec<u8>>,
}

impl Flow {
    pub(super) fn new(frame_size: usize) -> Self {
        Self { body: frame_size - Header::LEN, ..Self::default() }
    }

    pub(super) fn sent(&self) -> u64 {
        self.sent
    }

    pub(super) fn consumed(&self) -> u64 {
        self.consumed
    }

    /// The frame that later ones wait for.
    pub(super) fn gap(&self) -> Option<u64> {
        (!self.early.is_empty()).then_some(self.consumed)
    }

    /// Whether `pump` has something that the peer or the user is waiting for.
    #[inline]
    pub(super) fn is_urgent(&self) -> bool {
        !self.queue.is_empty() || !self.answers.is_empty() || self.owes_acknowledgement()
    }

    /// Whether `pump` has messages to read. That waits for the next poll, so that the user can post
    /// receives between two long copies.
    #[inline]
    pub(super) fn has_pulls(&self) -> bool {
        !self.pulls.is_empty()
    }

    #[inline]
    fn owes_acknowledgement(&self) -> bool {
        self.peer_waits || self.consumed - self.told.1 >= WINDOW / 2
    }

    /// Whether the peer knows of less than half of the posted receives. That can wait for the next
    /// poll, as a frame that leaves before then tells it for free.
    #[inline]
    pub(super) fn owes_credits(&self) -> bool {
        2 * usize::from(self.receives_posted.wrapping_sub(self.told.0)) > self.receives.len()
    }

    /// Sends a frame, with both counts, and with a body of `len` bytes that `fill` writes.
    #[inline(always)]
    pub(super) fn transmit(
        &mut self,
        wire: &mut impl Wire,
        (kind, last): (Kind, bool),
        len: usize,
        fill: impl FnOnce(&Self, &mut [u8]),
    ) -> Result<(), Halt> {
        let header = Header {
            mark: self.mark,
            kind,
            last,
            sequence: self.sent as u16,
            consumed: self.consumed as u16,
            credits: self.receives_posted,
        };
        wire.transmit(
            Header::LEN + len,
            #[inline(always)]
            |frame| fill(self, header.write(frame)),
        )?;
        // A probe may be lost, so what it said does not count.
        if !matches!(kind, Kind::Probe | Kind::Echo) {
            (self.told, self.peer_waits) = ((self.receives_posted, self.consumed), false);
            self.sent += u64::from(kind != Kind::Ack);
        }
        Ok(())
    }

    /// The peer has taken `consumed` frames in all.
    #[inline(always)]
    pub(super) fn acknowledge(&mut self, consumed: u64, done: &mut Batch) {
        self.acknowledged = consumed.max(self.acknowledged).min(self.sent);
        if !self.unacknowledged.is_empty() {
            self.complete_acknowledged(done);
        }
    }

    #[inline(never)]
    fn complete_acknowledged(&mut self, done: &mut Batch) {
        while let Some(first) = self.unacknowledged.pop_front_if(|op| op.end <= self.acknowledged) {
            done.push(Entry::Done { op: first.op, len: 0 });
        }
    }

    /// The RMA that the frame with this number belongs to.
    pub(super) fn rma_in(&self, frame: u64) -> Option<OpId> {
        let read = self.reads.iter().find(|read| read.frame == frame).map(|read| read.op);
        let written = self.unacknowledged.iter().find(|op| (op.first..op.end).contains(&frame));
        let writing =
            self.queue.front().filter(|_| self.progress.0 > 0 && self.progress.1 <= frame);
        read.or(written.map(|write| write.op)).or(writing.map(|(op, _)| *op))
    }
}
