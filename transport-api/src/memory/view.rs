//! Reading shared memory in place.

use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use bytes::Buf;

use super::{SharedMemory, check_range, span};
use crate::Error;

/// The bytes that [`Buf::chunk`] lends at a time: a cache line.
const WINDOW: usize = 64;

/// A range of [`SharedMemory`], read where it lies. Take one after a peer's write was notified.
///
/// A peer that has the key can write again at any time, so a `&[u8]` would be unsound. A view loads
/// each value as you ask for it instead. If the peer does write meanwhile, you get old or new
/// bytes, and nothing worse.
///
/// # Examples
///
/// ```
/// use evfab::prelude::*;
///
/// let memory = evfab::SharedMemory::from(b"\x02\0\0\0adc:\x01\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0".to_vec());
/// let mut view = memory.view(0..24)?;
/// assert_eq!(view.get_u32_le(), 2);
/// assert_eq!(view.array(0)?, *b"adc:");
/// assert_eq!(view.slice(4..20)?.words().sum::<u64>(), 6);
/// # Ok::<(), evfab::Error>(())
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("View({:?})", self.range)]
pub struct View<'a> {
    memory: &'a SharedMemory,
    range: Range<usize>,
    /// The first bytes of the range, for `Buf`, which needs a reference. They end at `window_end`.
    window: [u8; WINDOW],
    window_end: usize,
}

impl<'a> View<'a> {
    /// `range` is inside the memory.
    pub(super) fn new(memory: &'a SharedMemory, range: Range<usize>) -> Self {
        fence(Acquire);
        let mut view = Self { memory, range, window: [0; WINDOW], window_end: 0 };
        view.load_window();
        view
    }

    fn load_window(&mut self) {
        let len = self.len().min(WINDOW);
        let loaded = self.memory.read_at(self.range.start, &mut self.window[WINDOW - len..]);
        loaded.expect("the range is inside the memory");
        self.window_end = self.range.start + len;
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A part of it; `range` counts from its own start.
    pub fn slice(&self, range: Range<usize>) -> Result<Self, Error> {
        check_range(&range, self.len())?;
        Ok(Self::new(self.memory, self.range.start + range.start..self.range.start + range.end))
    }

    /// The `N` bytes at `offset`, as for `u32::from_le_bytes`.
    #[inline]
    pub fn array<const N: usize>(&self, offset: usize) -> Result<[u8; N], Error> {
        let (start, mut bytes) = (span(offset, N, self.len())?.start, [0; N]);
        self.memory.read_at(self.range.start + start, &mut bytes).map(|()| bytes)
    }

    /// Its little-endian 64-bit words, without the up to 7 bytes that are left over. This is the
    /// fastest way through it, if it starts at an address that is a multiple of 8.
    #[inline]
    pub fn words(&self) -> impl ExactSizeIterator<Item = u64> + use<'a> {
        let (memory, start) = (self.memory, self.range.start);
        (0..self.len() / 8).map(move |word| u64::from_le_bytes(memory.load_word(start + 8 * word)))
    }

    /// Copies it.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        self.memory.read_at(self.range.start, &mut bytes).expect("the range is inside the memory");
        bytes
    }
}

impl Buf for View<'_> {
    #[inline]
    fn remaining(&self) -> usize {
        self.len()
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        &self.window[WINDOW - (self.window_end - self.range.start)..]
    }

    #[inline]
    fn advance(&mut self, count: usize) {
        assert!(count <= self.len(), "cannot skip {count} of {} bytes", self.len());
        self.range.start += count;
        if self.range.start >= self.window_end {
            self.load_window();
        }
    }
}

impl PartialEq<[u8]> for View<'_> {
    fn eq(&self, mut bytes: &[u8]) -> bool {
        let mut view = Self::new(self.memory, self.range.clone());
        while !view.is_empty() {
            let Some(rest) = bytes.strip_prefix(view.chunk()) else { return false };
            view.advance(bytes.len() - rest.len());
            bytes = rest;
        }
        bytes.is_empty()
    }
}
