//! Built events, as the sink sees them.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;

use evfab_api::Buffer;

use super::message::Index;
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
}

/// The part of one source's message that belongs to a block.
#[derive(Debug)]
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
#[derive(Debug)]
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
pub(super) struct Failed {
    pub(super) contents: Contents,
    pub(super) run_number: u64,
    pub(super) cause: Cause,
}

/// What comes back from the sink, on any thread.
#[derive(Debug)]
pub(super) struct Returns {
    /// Something has come back since the node last looked.
    pub(super) pending: AtomicBool,
    /// Blocks that the sink has not dropped yet.
    pub(super) kept: AtomicUsize,
    pub(super) failed: Mutex<Vec<Failed>>,
    pub(super) waker: Waker,
}

#[derive(Debug)]
struct ReturnOnDrop(Arc<Returns>);

impl Drop for ReturnOnDrop {
    fn drop(&mut self) {
        self.0.kept.fetch_sub(1, Ordering::Relaxed);
        self.0.pending.store(true, Ordering::Release);
        self.0.waker.wake_by_ref();
    }
}

/// The events of a range of ids, in the buffers that received their fragments.
///
/// The range is a block of the run, or part of one if a source sent it in several messages.
#[derive(Debug)]
pub struct Block {
    contents: Contents,
    run_number: u64,
    /// The last field, so that it is dropped after the buffers.
    on_drop: ReturnOnDrop,
}

impl Block {
    pub(super) fn new(contents: Contents, run_number: u64, returns: &Arc<Returns>) -> Self {
        returns.kept.fetch_add(1, Ordering::Relaxed);
        Self { contents, run_number, on_drop: ReturnOnDrop(returns.clone()) }
    }

    /// The number of its run.
    pub fn run_number(&self) -> u64 {
        self.run_number
    }

    /// From the id of its first event to the id after its last. Ids that no source had are no events.
    pub fn ids(&self) -> Range<u64> {
        self.contents.id(0)..self.contents.id(self.event_count() - 1) + 1
    }

    /// How many events it has: at least 1.
    pub fn event_count(&self) -> usize {
        self.contents.len()
    }

    /// Whether all its events are [whole](Integrity::Whole).
    pub fn is_whole(&self) -> bool {
        self.contents.is_whole || self.events().all(|event| event.integrity() == Integrity::Whole)
    }

    /// Its events, in order.
    pub fn events(&self) -> impl Iterator<Item = BuiltEvent<'_>> {
        self.contents.events()
    }

    /// Each source's fragments as they arrived, headers included, to store in one write.
    pub fn messages(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.contents.shares.iter().filter_map(|share| {
            let Message { buffer, index } = &*share.message;
            let is_last = index.covered.end == self.contents.covered.end;
            let end = if is_last { buffer.len() } else { index.offset(share.positions.end) };
            Some((share.source, &buffer[index.offset(share.positions.start)..end]))
                .filter(|(_, bytes)| !bytes.is_empty())
        })
    }

    /// The sources that gave no word on these ids, as they were dead, cut off or silent. For a
    /// sparse source, this tells a fragment that is lacking from one that never was.
    pub fn unheard(&self) -> &[usize] {
        &self.contents.unheard
    }

    /// Gives the block back because the sink has failed, from any thread. Its events count as lost,
    /// the node leaves the run, and the run ends there with [`Error::Sink`](crate::Error::Sink).
    /// So that no failure comes too late for that, wait for other threads in
    /// [`Sink::end_run`](crate::Sink::end_run).
    pub fn fail(self, error: impl Into<BoxError>) {
        let mut failed = self.on_drop.0.failed.lock().unwrap_or_else(PoisonError::into_inner);
        let Self { contents, run_number, .. } = self;
        failed.push(Failed { contents, run_number, cause: Cause::new(error) });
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
