//! Built events, as the sink sees them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use evfab_api::{Buffer, Time};

use crate::Fragment;
use crate::fragment::Index;

/// Takes a node's events, a block at a time and in ascending order. A closure is a sink.
///
/// Sources slow down while a sink keeps blocks or is not ready. It must not block the node's
/// thread for long, as the node then sends no heartbeats: pass blocks to other threads instead.
pub trait Sink {
    /// Takes a block. Dropping it, on any thread, frees its buffers for new messages.
    fn take(&mut self, block: Block);

    /// When it takes the next block; `now` by default. With a later time, or [`Time::NEVER`], it
    /// is asked again then, or once it has used `waker`.
    fn ready_at(&mut self, now: Time, waker: &Waker) -> Time {
        let _ = waker;
        now
    }
}

impl<F: FnMut(Block)> Sink for F {
    fn take(&mut self, block: Block) {
        self(block);
    }
}

/// Whether an event has all its fragments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Integrity {
    /// Every source's fragment is there and passed its checks.
    Whole,
    /// Some sources are [missing](BuiltEvent::missing).
    Incomplete,
    /// A fragment failed its checks. It is left out, and its source counts as missing.
    Corrupt,
}

/// One source's message.
#[derive(Debug)]
pub(super) struct Share {
    pub(super) source: usize,
    pub(super) buffer: Buffer,
    pub(super) index: Index,
}

/// Tells the node that buffers have come back.
#[derive(Debug)]
pub(super) struct Returns {
    pub(super) pending: AtomicBool,
    pub(super) waker: Waker,
}

#[derive(Debug)]
pub(super) struct ReturnOnDrop(pub(super) Arc<Returns>);

impl Drop for ReturnOnDrop {
    fn drop(&mut self) {
        self.0.pending.store(true, Ordering::Release);
        self.0.waker.wake_by_ref();
    }
}

/// Consecutive events, in the buffers that received their fragments.
#[derive(Debug)]
pub struct Block {
    pub(super) ids: Range<u64>,
    pub(super) nodes: usize,
    /// Sorted by source.
    pub(super) shares: Vec<Share>,
    /// Every source has a sound fragment of every event.
    pub(super) is_whole: bool,
    /// The last field, so that it is dropped after the buffers.
    pub(super) _on_drop: ReturnOnDrop,
}

impl Block {
    /// The ids of its events.
    pub fn ids(&self) -> Range<u64> {
        self.ids.clone()
    }

    /// Whether all its events are [whole](Integrity::Whole).
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// Its events, in order.
    pub fn events(&self) -> impl Iterator<Item = BuiltEvent<'_>> {
        (0..self.ids().count()).map(|position| BuiltEvent { block: self, position })
    }

    /// Each source's message as it arrived, fragment headers included, to store in one write.
    pub fn messages(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.shares.iter().map(|share| (share.source, &share.buffer[..]))
    }
}

/// One event of a [`Block`].
#[derive(Clone, Copy, Debug)]
pub struct BuiltEvent<'a> {
    block: &'a Block,
    position: usize,
}

impl<'a> BuiltEvent<'a> {
    /// Its id.
    pub fn id(self) -> u64 {
        self.block.ids.start + self.position as u64
    }

    /// Whether it has all its fragments.
    pub fn integrity(self) -> Integrity {
        if self.block.is_whole {
            Integrity::Whole
        } else if self.block.shares.iter().any(|share| share.index.is_damaged(self.position)) {
            Integrity::Corrupt
        } else if self.fragments().count() < self.block.nodes {
            Integrity::Incomplete
        } else {
            Integrity::Whole
        }
    }

    /// Its sound fragments, by ascending source.
    pub fn fragments(self) -> impl Iterator<Item = Fragment<'a>> {
        self.block.shares.iter().filter_map(move |share| {
            let payload = &share.buffer[share.index.payload(self.position)?];
            Some(Fragment { source: share.source, payload })
        })
    }

    /// The sources that it has no sound fragment of, ascending.
    pub fn missing(self) -> impl Iterator<Item = usize> + use<'a> {
        let mut present = self.fragments().map(|fragment| fragment.source).peekable();
        (0..self.block.nodes).filter(move |source| present.next_if_eq(source).is_none())
    }
}
