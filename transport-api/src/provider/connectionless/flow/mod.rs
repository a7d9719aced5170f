//! One channel's traffic, as frames: order, credits, acknowledgements and RMA.
//!
//! A message leaves only once the peer has a receive posted for it, so a frame that comes in order
//! is taken at once. At most [`WINDOW`] frames are on their way, which bounds what a fabric holds.

mod incoming;
mod outgoing;
mod pulling;
mod receiving;
mod sending;
#[cfg(test)]
#[allow(unsafe_code)]
mod tests;

use std::collections::{BTreeMap, VecDeque};

use crate::RawError;
use crate::provider::{Batch, Entry, OpId};

use self::incoming::Incoming;
pub(super) use self::incoming::Receiving;
use self::outgoing::Outgoing;
pub(super) use self::outgoing::Sending;
use self::pulling::Ranges;
pub(super) use self::sending::Work;
use super::frame::{Header, Kind, Mark, Reach};
use super::user_memory::Spans;
use super::{Lease, PeerMemory};

const WINDOW: u64 = 64;
/// Messages in one frame. With few, the sender fills the next while the receiver empties this one.
const MOST_TOGETHER: usize = 32;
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
    /// Messages of more bytes are not copied, if there is a way.
    large_above: usize,
    /// The longest message that is small and fits one frame.
    whole: usize,
    /// Whether the peer knows the frames of version 2, and whether we would tag messages for it.
    is_version_2: bool,
    may_tag: bool,
    /// The user's bytes that went into frames or came out of them.
    pub(super) copied: u64,
    /// Comes before the queues, as it must end before their buffers go back.
    pub(super) lease: Option<Lease>,
    /// Whether the peer can pull from us.
    pub(super) lends: bool,
    pub(super) source: Option<Box<dyn PeerMemory>>,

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

    pub(super) outgoing: Outgoing,
    pub(super) incoming: Incoming,
    /// Whether those two need a look, or a frame is owed that carries no operation.
    pub(super) has_other_work: bool,
    /// After a frame of unknown origin was lost: a `Check` is owed, and a `Fence` for the peer's.
    owes_check: bool,
    owes_fence: bool,
}

impl Flow {
    pub(super) fn new(frame_size: usize, large_above: usize) -> Self {
        let body = frame_size - Header::LEN;
        Self { body, large_above, whole: body.min(large_above), ..Self::default() }
    }

    pub(super) fn set_version(&mut self, version: u8, has_tagged: bool) {
        (self.is_version_2, self.may_tag) = (version >= 2, version >= 2 && has_tagged);
    }

    pub(super) fn queued(&self) -> usize {
        self.queue.len()
    }

    /// The lost frame may have been the peer's `Check`, so that is answered too.
    pub(super) fn suspect_loss(&mut self) {
        (self.owes_check, self.owes_fence) = (self.is_version_2, self.is_version_2);
        self.has_other_work = true;
    }

    /// Whether a series of tagged messages is under way in either direction.
    #[inline]
    pub(super) fn is_tagging(&self) -> bool {
        self.outgoing.is_active() || self.incoming.is_active()
    }

    pub(super) fn complete_tagged(&mut self, done: &mut Batch) {
        self.outgoing.complete(done);
        self.incoming.complete(done);
        self.has_other_work = true;
    }

    pub(super) fn on_tagged_closed(&mut self) {
        self.outgoing.on_endpoint_closed();
        self.on_receives_back();
        self.has_other_work = true;
    }

    /// The fabric may keep the buffers of both series for ever, so they never complete.
    pub(super) fn forget_tagged(&mut self) {
        (self.outgoing, self.incoming) = Default::default();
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
        !self.queue.is_empty()
            || !self.answers.is_empty()
            || self.owes_acknowledgement()
            || self.has_other_work
    }

    /// Whether `pump` has nothing at all to do.
    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        !self.is_urgent() && !self.has_pulls() && !self.owes_credits()
    }

    /// Whether `pump` has messages to read. Long ones wait for the next poll, so that the user can
    /// post receives between two copies.
    #[inline]
    pub(super) fn has_pulls(&self) -> bool {
        !self.pulls.is_empty()
    }

    #[inline]
    fn owes_acknowledgement(&self) -> bool {
        self.peer_waits || self.consumed - self.told.1 >= WINDOW / 2
    }

    /// Whether the peer knows of less than half of the posted receives, or could fill a frame with the
    /// others. That can wait for the next poll, as a frame that leaves before then tells it for free.
    #[inline]
    pub(super) fn owes_credits(&self) -> bool {
        let untold = usize::from(self.receives_posted.wrapping_sub(self.told.0));
        (2 * untold > self.receives.len() || untold >= MOST_TOGETHER) && !self.incoming.is_active()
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
            self.sent += u64::from(kind.is_sequenced());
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
