//! Buffers of one size, and pools that channels share for receives.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use super::free_list::FreeList;
use super::region::Claim;
use super::{Buffer, Stamp};
use crate::error::cause;
use crate::{Error, Step};

/// Bounds the free list, which takes 4 bytes a buffer.
const MAX_BUFFERS: usize = 1 << 28;

/// What a pool's buffers share, and where they return to.
pub(super) struct PoolState {
    pub(super) stamp: Stamp,
    free: FreeList,
    buffer_size: u32,
    /// The claim's first byte.
    start: NonNull<u8>,
    /// The first entry of `table`.
    pub(super) entries: AtomicPtr<()>,
    table: OnceLock<AssertUnwindSafe<Box<dyn Any + Send + Sync>>>,
    _claim: Claim,
}

// SAFETY: `start` is only the address of memory that the claim keeps alive, and the other fields
// are `Send + Sync`.
unsafe impl Send for PoolState {}
// SAFETY: as above.
unsafe impl Sync for PoolState {}

impl PoolState {
    /// Out of line, so that the drop of whatever holds a buffer stays short.
    #[inline(never)]
    pub(super) fn give_back(self: Arc<Self>, slot: usize) {
        if self.free.push(slot) {
            self.wake_waiters();
        }
    }

    #[cold]
    #[inline(never)]
    fn wake_waiters(self: Arc<Self>) {
        self.free.wake_waiters();
    }

    pub(super) fn postpone_waking(self: &Arc<Self>) -> Option<WakeOnDrop> {
        self.free.postpone_waking().then(|| WakeOnDrop(self.clone()))
    }
}

/// Wakes those who wait for a pool.
pub(super) struct WakeOnDrop(Arc<PoolState>);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.free.wake_waiters();
    }
}

/// Buffers of one size. Taking and returning one costs no allocation and no lock.
///
/// Clones share the buffers, and any thread can use them.
#[derive(Clone, derive_more::Debug)]
#[debug("Pool({} buffers of {} bytes)", self.count(), self.buffer_size())]
pub struct Pool(Arc<PoolState>);

impl Pool {
    pub(super) fn new(claim: Claim, buffer_size: usize) -> Result<Self, Error> {
        let count = claim.len().checked_div(buffer_size).unwrap_or(0).min(MAX_BUFFERS) as u32;
        match u32::try_from(buffer_size) {
            Ok(buffer_size) if count > 0 => Ok(Self(Arc::new(PoolState {
                stamp: claim.stamp(),
                free: FreeList::new(count),
                buffer_size,
                start: claim.start(),
                entries: AtomicPtr::default(),
                table: OnceLock::new(),
                _claim: claim,
            }))),
            _ => Err(cause::BAD_BUFFER_SIZE.at(Step::UseMemory).sizes(buffer_size, claim.len())),
        }
    }

    /// An empty buffer, or `None` while all are in use. The memory keeps its old bytes.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # let transport = evfab_test_support::examples::transport();
    /// let pool = transport.pool(1, 64)?;
    /// let mut buffer = pool.take().unwrap();
    /// buffer.put_u64_le(7);
    /// assert_eq!(buffer.len(), 8);
    /// assert!(pool.take().is_none());
    /// # Ok::<(), evfab::SetupError>(())
    /// ```
    #[inline]
    pub fn take(&self) -> Option<Buffer> {
        self.0.free.pop().map(|slot| self.buffer(slot))
    }

    /// Like [`take`](Self::take), but wakes the task when a buffer returns.
    pub fn poll_take(&self, cx: &mut Context<'_>) -> Poll<Buffer> {
        self.0.free.pop_or_wait(cx.waker()).map_or(Poll::Pending, |slot| self.buffer(slot).into())
    }

    /// Takes an empty buffer, and waits if all are in use. A buffer returns to the pool when it is
    /// dropped.
    ///
    /// # Cancel safety
    ///
    /// No buffer is taken if the future is dropped.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # evfab_test_support::examples::connected(async |net, channel, peer, pool| {
    /// let buffer = pool.acquire().await;
    /// assert_eq!(pool.available(), pool.count() - 1);
    /// drop(buffer);
    /// assert_eq!(pool.available(), pool.count());
    /// # Ok(()) });
    /// ```
    pub async fn acquire(&self) -> Buffer {
        std::future::poll_fn(|cx| self.poll_take(cx)).await
    }

    /// The capacity of each buffer.
    #[inline]
    pub fn buffer_size(&self) -> usize {
        self.0.buffer_size as usize
    }

    /// How many buffers it has in all.
    pub fn count(&self) -> usize {
        self.0.free.capacity()
    }

    /// How many are free. This counts them one by one, so it is for checks and reports.
    pub fn available(&self) -> usize {
        self.0.free.len()
    }

    /// Gives each buffer an entry that lasts as long as any of them, for evfab's C API. Only the
    /// first call counts. See [`Buffer::entry`].
    #[doc(hidden)]
    pub fn add_entries<E: Default + Send + Sync + 'static>(&self) {
        let make = || Box::new((0..self.count()).map(|_| E::default()).collect::<Vec<_>>());
        let table = self.0.table.get_or_init(|| AssertUnwindSafe(make()));
        if let Some(table) = table.0.downcast_ref::<Vec<E>>() {
            self.0.entries.store(table.as_ptr().cast_mut().cast(), Relaxed);
        }
    }

    pub(crate) fn stamp(&self) -> &Stamp {
        &self.0.stamp
    }

    /// Wraps a slot that was just popped.
    #[inline]
    fn buffer(&self, slot: u32) -> Buffer {
        let pool_state = &self.0;
        // SAFETY: the claim is exclusive, initialised, and holds every slot whole. The free list
        // gives a slot to one caller until `Buffer::drop` pushes it back.
        unsafe {
            let base = pool_state.start.add(slot as usize * self.buffer_size());
            Buffer::new(pool_state.clone(), slot, base, pool_state.buffer_size)
        }
    }
}

/// A pool whose buffers the transport posts as receives on several channels, so that receive memory does
/// not grow with the number of peers. See [`Channel::receive_from`](crate::Channel::receive_from).
///
/// One buffer is set aside for each channel that it may serve; busy channels share the rest.
/// Buffers that the application holds cannot be posted, so drop them soon.
#[derive(Clone, Debug)]
#[doc(alias("ibv_srq", "fi_srx_context"))]
pub struct ReceivePool {
    pool: Pool,
    channels: usize,
}

impl ReceivePool {
    /// Shares `pool` among at most `channels` channels at a time. It needs a buffer for each.
    pub fn new(pool: Pool, channels: usize) -> Result<Self, Error> {
        if channels > pool.count() {
            return Err(cause::POOL_FLOOR.at(Step::UseMemory).sizes(pool.count(), channels));
        }
        Ok(Self { pool, channels })
    }

    /// The buffers.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// How many channels it may serve at a time.
    pub fn channels(&self) -> usize {
        self.channels
    }

    pub(crate) fn shares_buffers_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.pool.0, &other.pool.0)
    }
}
