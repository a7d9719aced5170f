//! What a source and its producer share, version 1.
//!
//! One piece of memory has a page of words, and then the ring. The ring holds fragments with their
//! headers end to end, and one may wrap around its end. Positions count bytes, and never wrap.

use evfab_event_builder::FragmentHeader;
use serde::{Deserialize, Serialize};

use crate::page::Page;

/// The producer's: the position after its last whole fragment.
pub(super) const WRITTEN: usize = 0;
/// It has no further fragment below this id. Stored after `WRITTEN`, and loaded before it.
pub(super) const NEXT_ID: usize = 8;
/// 1 once it has no more in this run.
pub(super) const FINISHED: usize = 16;
/// What `WRITTEN` and `NEXT_ID` are about to become, stored in this order before them.
pub(super) const PUSHED_END: usize = 24;
pub(super) const PUSHED_NEXT_ID: usize = 32;

/// The source's: the position up to which the fragments are in the run.
pub(super) const TAKEN: usize = 128;
/// The position up to which the ring may be written again.
pub(super) const FREE: usize = 136;
/// 1 while the producer's run is going on.
pub(super) const IS_OPEN: usize = 144;
/// The run has passed all ids below this.
pub(super) const WANTED_ID: usize = 152;

/// A flag: the source wants to be woken when `WRITTEN` or `NEXT_ID` reaches the words after it.
pub(super) const SOURCE_WAITS: usize = 256;
pub(super) const WAKE_AT_POSITION: usize = 264;
pub(super) const WAKE_AT_ID: usize = 272;
/// A flag: the producer wants to be woken when the source's words change.
pub(super) const PRODUCER_WAITS: usize = 384;

pub(super) const RING: usize = 4096;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Terms {
    pub(super) run_number: u64,
    pub(super) ring_size: usize,
    /// Of a fragment with its header.
    pub(super) longest: usize,
    pub(super) checksums: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// To the producer, with the memory.
    Welcome(Terms),
    Refused(String),
    Wake,
}

pub(super) fn place(rank: usize) -> String {
    format!("source-{rank}")
}

/// Where `len` bytes from `position` lie: an offset, and how many come before the ring wraps.
pub(super) fn locate(page: &Page, position: u64, len: usize) -> (usize, usize) {
    let size = page.0.size() - RING;
    let start = (position % size as u64) as usize;
    (RING + start, len.min(size - start))
}

pub(super) fn header_at(page: &Page, position: u64) -> Option<FragmentHeader> {
    let mut bytes = [0; FragmentHeader::SIZE];
    let (offset, before_wrap) = locate(page, position, bytes.len());
    let (first, second) = bytes.split_at_mut(before_wrap);
    page.0.read_at(offset, first).and_then(|()| page.0.read_at(RING, second)).ok()?;
    FragmentHeader::from_bytes(&bytes)
}
