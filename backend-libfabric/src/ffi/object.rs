//! What all of libfabric's objects have in common.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};

use evfab_api::provider::errno;
use evfab_api::{Call, RawError};
use libfabric_sys::*;

use super::guarded;

/// `EBUSY` leaves an object open and may pass, as on tcp with io_uring.
const CLOSE_ATTEMPTS: u8 = 3;

/// Recognises an object in a queue entry, without touching it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ObjectId(pub(super) usize);

/// An open object. `T` is one of the `fid_*` structs, which all begin with a `fid`.
pub(super) struct Object<T> {
    raw: NonNull<T>,
    close_attempts: u8,
}

// SAFETY: see the parent module: threads take turns, or the provider locks.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// # Safety
    ///
    /// If `open` succeeds, it has stored an open object that nothing else owns.
    pub(super) unsafe fn open(
        call: Call,
        open: impl FnOnce(*mut *mut T) -> c_int,
    ) -> Result<Self, RawError> {
        let mut raw = ptr::null_mut();
        guarded(call, || open(&mut raw))?;
        let raw = NonNull::new(raw).ok_or(RawError::of_call(call, errno::FI_EOTHER))?;
        Ok(Self { raw, close_attempts: CLOSE_ATTEMPTS })
    }

    /// For an object that a failed close leaves half freed.
    pub(super) fn never_close_twice(&mut self) {
        self.close_attempts = 1;
    }

    #[inline]
    pub(super) fn as_ptr(&self) -> *mut T {
        self.raw.as_ptr()
    }

    pub(super) fn fid(&self) -> *mut fid {
        self.as_ptr().cast()
    }

    pub(super) fn id(&self) -> ObjectId {
        ObjectId(self.raw.addr().get())
    }

    /// # Safety
    ///
    /// `other` stays open for as long as `self` does.
    pub(super) unsafe fn bind<U>(&self, other: &Object<U>, flags: u64) -> Result<(), RawError> {
        // SAFETY: both objects are open.
        guarded(Call::Bind, || unsafe { fi_bind(self.fid(), other.fid(), flags) })
    }

    /// For an endpoint or a region, once it is bound to all that it needs.
    pub(super) fn enable(&self) -> Result<(), RawError> {
        // SAFETY: the object is open, and the command takes no argument.
        guarded(Call::Enable, || unsafe { fi_control(self.fid(), FI_ENABLE as _, ptr::null_mut()) })
    }

    /// The descriptor of a queue that was opened with `FI_WAIT_FD`.
    pub(super) fn wait_fd(&self) -> Result<BorrowedFd<'_>, RawError> {
        let mut fd: c_int = -1;
        // SAFETY: the object is open, and for `FI_WAIT_FD` the command stores one int.
        guarded(Call::Control, || unsafe {
            fi_control(self.fid(), FI_GETWAIT as _, (&raw mut fd).cast())
        })?;
        if fd < 0 {
            return Err(RawError::of_call(Call::Control, errno::ENOSYS));
        }
        // SAFETY: the queue owns the descriptor until it closes.
        Ok(unsafe { BorrowedFd::borrow_raw(fd) })
    }

    /// On an error the object stays open for good.
    pub(super) fn close(self) -> Result<(), RawError> {
        std::mem::ManuallyDrop::new(self).try_close()
    }

    fn try_close(&mut self) -> Result<(), RawError> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            // SAFETY: the object is open, and after a success it is not used again.
            match guarded(Call::Close, || unsafe { fi_close(self.fid()) }) {
                Err(raw) if raw.err == errno::EBUSY && attempts < self.close_attempts => {}
                outcome => return outcome,
            }
        }
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        if let Err(raw) = self.try_close() {
            tracing::warn!(%raw, object = std::any::type_name::<T>(), "cannot close");
        }
    }
}
