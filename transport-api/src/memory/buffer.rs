//! Exclusive use of a piece of registered memory.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use bytes::buf::UninitSlice;
use bytes::{Buf, BufMut, Bytes};

use super::Segment;
use super::Stamp;
use super::pool::{PoolState, WakeOnDrop};

/// Exclusive use of a piece of registered memory. Dropping it returns it to its pool.
///
/// It derefs to its contents: what was received, or what will be sent. Fill it through
/// [`BufMut`], or call [`set_len`](Self::set_len) and write in place. It can go to another thread.
///
/// Posting takes the buffer, so nothing can touch it while it is in flight:
///
/// ```compile_fail,E0382
/// # use evfab_api::{Buffer, Channel};
/// fn scribble(channel: &impl Channel, mut buffer: Buffer) {
///     let _ = channel.send(buffer, 0);
///     buffer[0] = 1;
/// }
/// ```
///
/// Nor can a reference taken beforehand:
///
/// ```compile_fail,E0505
/// # use evfab_api::{Buffer, Channel};
/// fn peek(channel: &impl Channel, buffer: Buffer) -> u8 {
///     let contents = &buffer[..];
///     let _ = channel.receive(buffer, 0);
///     contents[0]
/// }
/// ```
#[derive(derive_more::Debug)]
#[debug("Buffer({} of {} bytes)", self.end - self.start, self.capacity)]
pub struct Buffer {
    base: NonNull<u8>,
    /// `drop` hands it on.
    pool_state: ManuallyDrop<Arc<PoolState>>,
    slot: u32,
    capacity: u32,
    // Invariant: start <= end <= capacity.
    start: u32,
    end: u32,
}

// SAFETY: a buffer owns its bytes exclusively, like a `Box<[u8]>`, and `PoolState` is `Send + Sync`.
unsafe impl Send for Buffer {}
// SAFETY: `&Buffer` only reads.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// # Safety
    ///
    /// `pool_state` keeps `capacity` initialised bytes at `base` alive, and nothing else uses them until
    /// `slot` is given back to it.
    #[inline]
    pub(super) unsafe fn new(
        pool_state: Arc<PoolState>,
        slot: u32,
        base: NonNull<u8>,
        capacity: u32,
    ) -> Self {
        Self { base, pool_state: ManuallyDrop::new(pool_state), slot, start: 0, end: 0, capacity }
    }

    /// Those who wait for its pool now sleep on until the result is dropped.
    pub(super) fn postpone_waking(&self) -> Option<WakeOnDrop> {
        self.pool_state.postpone_waking()
    }

    /// The most that it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    /// Empties it.
    #[inline]
    pub fn clear(&mut self) {
        self.set_len(0);
    }

    /// Makes the first `len` bytes of the memory the contents, whatever they hold. This undoes
    /// [`Buf::advance`].
    ///
    /// # Panics
    ///
    /// If `len` is over the capacity.
    #[inline]
    #[track_caller]
    pub fn set_len(&mut self, len: usize) {
        if len > self.capacity() {
            does_not_fit(len, self.capacity);
        }
        (self.start, self.end) = (0, len as u32);
    }

    /// Shares the contents without a copy. The buffer returns to its pool with the last clone.
    pub fn into_bytes(self) -> Bytes {
        Bytes::from_owner(self)
    }

    /// The address of its entry, if its pool was given [entries](super::Pool::add_entries) of this type.
    #[doc(hidden)]
    #[inline]
    pub fn entry<E>(&self) -> *const E {
        let entries = self.pool_state.entries.load(std::sync::atomic::Ordering::Relaxed);
        entries.cast::<E>().wrapping_add(self.slot as usize)
    }

    #[inline]
    pub(crate) fn stamp(&self) -> &Stamp {
        &self.pool_state.stamp
    }

    #[inline]
    pub(crate) fn contents(&self) -> Segment {
        let start = self.base.as_ptr().wrapping_add(self.start as usize);
        Segment::new(start, (self.end - self.start) as usize, self.stamp().descriptor)
    }

    #[inline]
    pub(crate) fn whole(&self) -> Segment {
        Segment::new(self.base.as_ptr(), self.capacity(), self.stamp().descriptor)
    }
}

/// Out of line, so that `set_len` is small enough to be inlined everywhere.
#[cold]
#[track_caller]
fn does_not_fit(len: usize, capacity: u32) -> ! {
    panic!("{len} bytes do not fit a buffer of {capacity}")
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this is the field's last use.
        unsafe { ManuallyDrop::take(&mut self.pool_state) }.give_back(self.slot as usize);
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let Segment { start, len, .. } = self.contents();
        // SAFETY: the range is inside the bytes that `new` was promised. The engine, which holds
        // the buffer while a provider has its address, does not deref it.
        unsafe { std::slice::from_raw_parts(start, len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let Segment { start, len, .. } = self.contents();
        // SAFETY: as in `deref`, and `&mut self` makes the access exclusive.
        unsafe { std::slice::from_raw_parts_mut(start, len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Buf for Buffer {
    #[inline]
    fn remaining(&self) -> usize {
        self.len()
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        self
    }

    #[inline]
    fn advance(&mut self, count: usize) {
        assert!(count <= self.len(), "cannot skip {count} of {} bytes", self.len());
        self.start += count as u32;
    }
}

// SAFETY: `chunk_mut` gives exactly the `remaining_mut` bytes after the contents, and
// `advance_mut` never moves past them.
unsafe impl BufMut for Buffer {
    #[inline]
    fn remaining_mut(&self) -> usize {
        (self.capacity - self.end) as usize
    }

    #[inline]
    unsafe fn advance_mut(&mut self, count: usize) {
        assert!(count <= self.remaining_mut(), "{count} more bytes do not fit the buffer");
        self.end += count as u32;
    }

    #[inline]
    fn chunk_mut(&mut self) -> &mut UninitSlice {
        let spare = self.base.as_ptr().wrapping_add(self.end as usize);
        // SAFETY: the range is inside the buffer, and `&mut self` makes the access exclusive.
        // Safe code cannot write uninitialised bytes through an `UninitSlice`.
        unsafe { UninitSlice::from_raw_parts_mut(spare, self.remaining_mut()) }
    }
}

impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        buffer.into_bytes()
    }
}
