//! Pools, and the entries through which C holds their buffers.
//!
//! Each buffer has an entry in a table that its pool owns, and C's pointer leads to that. The entry
//! has the buffer while C does. So a second post finds it empty, and nothing is allocated.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::mem::MaybeUninit;

use evfab_api::{Buffer, Pool, Refused, TransportExt};

use super::evfab_transport;
use crate::boundary::{self, create, guard, need, value};
use crate::error::{
    EVFAB_EXHAUSTED, EVFAB_NOT_YOURS, EVFAB_OK, EVFAB_TOO_LONG, Result, evfab_error, evfab_status,
};

/// Registered buffers of one size. Several threads can use it at a time.
#[derive(Debug)]
pub struct evfab_pool(pub(super) Pool);

/// One buffer of a pool. It is yours from evfab_pool_take, or from its event, until you post or
/// release it. Any thread can do that.
#[derive(Debug, Default)]
pub struct evfab_buffer(UnsafeCell<Option<Buffer>>);

// SAFETY: only the holder of an entry's buffer writes the entry. C gives it to one thread at a time.
unsafe impl Sync for evfab_buffer {}

impl evfab_buffer {
    /// Gives a buffer to C.
    #[inline(always)]
    pub(super) fn hand_out(buffer: Buffer) -> *mut Self {
        let entry = buffer.entry::<Self>();
        // SAFETY: every buffer that reaches C is from `evfab_pool_new`, so its pool has entries,
        // and the buffer keeps them. Its entry is empty, as the buffer is here.
        unsafe { (*entry).0.get().write(Some(buffer)) };
        entry.cast_mut()
    }

    /// Leaves a refused buffer with C.
    #[cold]
    #[inline(never)]
    pub(super) fn keep(refused: Refused<Buffer>) -> Box<evfab_error> {
        Self::hand_out(refused.value);
        refused.error.into()
    }

    #[inline(always)]
    fn with<R>(&self, work: impl FnOnce(&mut Option<Buffer>) -> R) -> R {
        // SAFETY: as for `Sync`. No `work` reaches an entry, or drops a buffer.
        work(unsafe { &mut *self.0.get() })
    }

    /// Takes the buffer from C. Dropping it may free the entry.
    #[inline(always)]
    pub(super) fn take(&self) -> Result<Buffer> {
        self.with(Option::take).ok_or_else(not_yours)
    }

    #[inline(always)]
    pub(super) fn take_with_len(&self, len: usize) -> Result<Buffer> {
        let taken = self.with(|buffer| buffer.take_if(|buffer| len <= buffer.capacity()));
        let mut buffer = taken.ok_or_else(|| self.does_not_fit(len))?;
        buffer.set_len(len);
        Ok(buffer)
    }

    #[cold]
    #[inline(never)]
    fn does_not_fit(&self, len: usize) -> Box<evfab_error> {
        let too_long = |capacity| {
            evfab_error::new(
                EVFAB_TOO_LONG,
                format!("{len} bytes do not fit a buffer of {capacity}"),
            )
        };
        self.read(|buffer| buffer.capacity()).map_or_else(|error| error, too_long)
    }

    #[inline(always)]
    fn read<R>(&self, read: impl FnOnce(&mut Buffer) -> R) -> Result<R> {
        self.with(|buffer| buffer.as_mut().map(read)).ok_or_else(not_yours)
    }
}

#[cold]
#[inline(never)]
fn not_yours() -> Box<evfab_error> {
    evfab_error::new(EVFAB_NOT_YOURS, "the buffer is not yours: it is posted, or was released")
        .advise("Wait for its event, or take another from the pool")
}

/// Allocates and registers `count` buffers of `buffer_size` bytes, for evfab_pool_free. Registering is
/// slow, so make pools at the start. The first buffer starts on a page, and the others follow without gaps.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_pool_new(
    transport: Option<&evfab_transport>,
    count: usize,
    buffer_size: usize,
    out: Option<&mut MaybeUninit<*mut evfab_pool>>,
) -> evfab_status {
    create(out, || {
        let pool = evfab_transport::here(transport)?.erased.pool(count, buffer_size)?;
        pool.add_entries::<evfab_buffer>();
        Ok(evfab_pool(pool))
    })
}

/// Gives up the pool. Its memory stays until its last buffer has returned.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_pool_free(pool: Option<Box<evfab_pool>>) {
    boundary::free(pool);
}

/// Takes a buffer, which keeps its old bytes. It gives NULL while all are in use.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_pool_take(pool: Option<&evfab_pool>) -> *mut evfab_buffer {
    match pool.and_then(|pool| pool.0.take()) {
        Some(buffer) => evfab_buffer::hand_out(buffer),
        None => no_buffer(pool),
    }
}

#[cold]
#[inline(never)]
extern "C" fn no_buffer(pool: Option<&evfab_pool>) -> *mut evfab_buffer {
    let empty = evfab_error::new(EVFAB_EXHAUSTED, "the pool has no free buffer");
    value(|| {
        need(pool, "pool")
            .and(Err(empty.advise("Release buffers that came back, or make it larger")))
    })
}

/// How many buffers are free. It counts them one by one, so it is for checks and reports.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_pool_available(pool: Option<&evfab_pool>) -> usize {
    value(|| Ok(need(pool, "pool")?.0.available()))
}

/// The buffer's first byte, or NULL if the buffer is not yours. Leave its bytes alone while it is posted.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_buffer_data(buffer: Option<&evfab_buffer>) -> *mut c_void {
    value(|| need(buffer, "buffer")?.read(|buffer| buffer.as_mut_ptr().cast()))
}

/// How many bytes it has room for, or 0 if the buffer is not yours.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_buffer_capacity(buffer: Option<&evfab_buffer>) -> usize {
    value(|| need(buffer, "buffer")?.read(|buffer| buffer.capacity()))
}

/// Returns the buffer to its pool. Releasing NULL does nothing, so pass it the `buffer` of any event.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_buffer_release(buffer: *mut evfab_buffer) -> evfab_status {
    // SAFETY: the header's terms. The reference ends before the buffer is dropped.
    let Some(taken) = (unsafe { buffer.as_ref() }).map(evfab_buffer::take) else { return EVFAB_OK };
    guard(
        #[inline(always)]
        || taken.map(drop),
    )
}
