//! Built events, as the sink sees them.

use std::ops::Range;
use std::sync::Arc;

use evfab_api::{Buffer, Time};

use super::message::Index;
use super::returns::{Loss, Returns, Ticket};
use crate::{BoxError, Cause, Fragment};

/// Whether an event has all its fragments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Integrity {
    /// The fragment of every source that is not sparse is there, and all passed their checks.
    Whole,
    /// Some sources are [missing](BuiltEvent::missing).
    Incomplete,
    /// A fragment failed its checks. It is left out, and its source counts as missing.
    Corrupt,
}

#[derive(Debug)]
pub(super) struct Message {
    pub(super) buffer: Buffer,
    pub(super) index: Index,
    pub(super) arrived_at: Time,
}

/// The part of one source's message that belongs to a block.
#[derive(Clone, Debug)]
pub(super) struct Share {
    pub(super) source: usize,
    pub(super) is_sparse: bool,
    pub(super) message: Arc<Message>,
    pub(super) positions: Range<usize>,
}

impl Share {
    fn listed(&self) -> Option<&[u64]> {
        Some(&self.message.index.listed.as_ref()?[self.positions.clone()])
    }
}

/// The events in a range of ids.
#[derive(Clone, Debug)]
pub(super) struct Contents {
    covered: Range<u64>,
    /// The ids of the events, or `None` if every covered id is one.
    listed: Option<Vec<u64>>,
    /// Sorted by source.
    pub(super) shares: Vec<Share>,
    /// The sources that are not sparse.
    required: Arc<[usize]>,
    pub(super) unheard: Vec<usize>,
    is_whole: bool,
}

impl Contents {
    /// Each share covers all of `covered`.
    pub(super) fn new(
        covered: Range<u64>,
        shares: Vec<Share>,
        required: Arc<[usize]>,
        unheard: Vec<usize>,
    ) -> Self {
        let listed = shares.iter().all(|share| share.listed().is_some()).then(|| {
            let mut lists: Vec<_> = shares.iter().filter_map(Share::listed).collect();
            lists.dedup();
            let mut ids = lists.concat();
            ids.sort();
            ids.dedup();
            ids
        });
        let mut contents = Self { covered, listed, shares, required, unheard, is_whole: false };
        let is_full = |share: &&Share| !share.is_sparse && share.positions.len() == contents.len();
        contents.is_whole = contents.is_sound()
            && contents.shares.iter().filter(is_full).count() == contents.required.len();
        contents
    }

    pub(super) fn len(&self) -> usize {
        self.listed.as_ref().map_or((self.covered.end - self.covered.start) as usize, Vec::len)
    }

    /// When its first message came.
    pub(super) fn arrived_at(&self) -> Time {
        self.shares.iter().map(|share| share.message.arrived_at).min().unwrap_or(Time::NEVER)
    }

    fn is_sound(&self) -> bool {
        self.shares.iter().all(|share| share.message.index.is_sound())
    }

    fn id(&self, position: usize) -> u64 {
        self.listed.as_ref().map_or(self.covered.start + position as u64, |ids| ids[position])
    }

    fn events(&self) -> impl Iterator<Item = BuiltEvent<'_>> {
        (0..self.len()).map(|position| BuiltEvent { contents: self, id: self.id(position) })
    }

    /// How many events are whole, incomplete and corrupt.
    pub(super) fn count_by_integrity(&self) -> [u64; 3] {
        let mut counts = [0; 3];
        let present = || self.shares.iter().filter(|share| !share.is_sparse).count();
        if self.is_whole {
            counts[Integrity::Whole as usize] = self.len() as u64;
        } else if self.is_sound() && present() < self.required.len() {
            counts[Integrity::Incomplete as usize] = self.len() as u64;
        } else {
            self.events().for_each(|event| counts[event.integrity() as usize] += 1);
        }
        counts
    }
}

#[derive(Debug)]
struct Delivered {
    contents: Contents,
    /// The last field, so that it is dropped after the buffers.
    ticket: Ticket,
}

/// The events of a range of ids, in the buffers that received their fragments.
///
/// The range is a block of the run, or part of one if a source sent it in several messages. Clones
/// share the buffers, which are free again when the last is dropped.
#[derive(Clone, Debug)]
pub struct Block(Arc<Delivered>);

impl Block {
    /// `counts` are its events by integrity.
    pub(super) fn new(
        contents: Contents,
        counts: [u64; 3],
        run_number: u64,
        returns: &Arc<Returns>,
    ) -> Self {
        Self(Arc::new(Delivered { contents, ticket: Ticket::new(returns, counts, run_number) }))
    }

    /// The number of its run.
    pub fn run_number(&self) -> u64 {
        self.0.ticket.run_number
    }

    /// From the id of its first event to the id after its last. Ids that no source had are no events.
    pub fn ids(&self) -> Range<u64> {
        self.0.contents.id(0)..self.0.contents.id(self.event_count() - 1) + 1
    }

    /// How many events it has: at least 1.
    pub fn event_count(&self) -> usize {
        self.0.contents.len()
    }

    /// Whether all its events are [whole](Integrity::Whole).
    pub fn is_whole(&self) -> bool {
        self.0.contents.is_whole || self.events().all(|event| event.integrity() == Integrity::Whole)
    }

    /// Whether its [`messages`](Self::messages) are free of damage.
    pub fn is_sound(&self) -> bool {
        self.0.contents.is_whole || self.0.contents.is_sound()
    }

    /// The sources that a whole event has a fragment of: all that are not sparse, ascending.
    pub fn required(&self) -> &[usize] {
        &self.0.contents.required
    }

    /// Its events, in order.
    pub fn events(&self) -> impl Iterator<Item = BuiltEvent<'_>> {
        self.0.contents.events()
    }

    /// Each source's fragments as they arrived, headers included, to store in one write.
    pub fn messages(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.0.contents.shares.iter().filter_map(|share| {
            let Message { buffer, index, .. } = &*share.message;
            let is_last = index.covered.end == self.0.contents.covered.end;
            let end = if is_last { buffer.len() } else { index.offset(share.positions.end) };
            Some((share.source, &buffer[index.offset(share.positions.start)..end]))
                .filter(|(_, bytes)| !bytes.is_empty())
        })
    }

    /// The sources that gave no word on these ids, as they were dead, cut off or silent. For a
    /// sparse source, this tells a fragment that is lacking from one that never was.
    pub fn unheard(&self) -> &[usize] {
        &self.0.contents.unheard
    }

    /// Gives the block back because the sink has failed, from any thread. Its events count as lost,
    /// the node leaves the run, and the run ends there with [`Error::Sink`](crate::Error::Sink).
    /// So that no failure comes too late for that, see [`Sink::flushed_at`](crate::Sink::flushed_at).
    pub fn fail(self, error: impl Into<BoxError>) {
        self.0.ticket.give_back(&self.0.contents, Loss::Failed(Cause::new(error)));
    }

    /// Counts its events as lost, from any thread, and lets the run go on. A block is counted once,
    /// however often it and its clones are abandoned or failed.
    pub fn abandon(&self) {
        self.0.ticket.give_back(&self.0.contents, Loss::Abandoned);
    }
}

/// One event of a [`Block`].
#[derive(Clone, Copy, Debug)]
pub struct BuiltEvent<'a> {
    contents: &'a Contents,
    id: u64,
}

impl<'a> BuiltEvent<'a> {
    /// Its id.
    pub fn id(self) -> u64 {
        self.id
    }

    /// Whether it has all its fragments.
    pub fn integrity(self) -> Integrity {
        if self.contents.is_whole {
            Integrity::Whole
        } else if self.contents.shares.iter().any(|share| share.message.index.is_damaged(self.id)) {
            Integrity::Corrupt
        } else if self.missing().next().is_some() {
            Integrity::Incomplete
        } else {
            Integrity::Whole
        }
    }

    /// Its sound fragments, by ascending source.
    pub fn fragments(self) -> impl Iterator<Item = Fragment<'a>> {
        self.contents.shares.iter().filter_map(move |Share { source, message, .. }| {
            let payload = &message.buffer[message.index.payload(self.id)?];
            Some(Fragment { source: *source, payload })
        })
    }

    /// The sources that it has no sound fragment of, ascending. Sparse ones are never missing.
    pub fn missing(self) -> impl Iterator<Item = usize> + use<'a> {
        let mut present = self.fragments().map(|fragment| fragment.source).peekable();
        self.contents.required.iter().copied().filter(move |source| {
            while present.next_if(|other| other < source).is_some() {}
            present.peek() != Some(source)
        })
    }
}
