//! Keeps the program's signals and libfabric out of each other's way.

use std::ffi::{c_int, c_void};
use std::{mem, ptr};

/// The standard signals. No library takes the real-time ones.
const SIGNALS: std::ops::Range<c_int> = 1..32;

fn action_of(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeroes is a valid `sigaction`, and this call only reads the disposition.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}

/// The load address of the executable or library that holds `code`.
fn object_of(code: usize) -> *mut c_void {
    // SAFETY: all zeroes is a valid `Dl_info`, and `dladdr` takes any address.
    unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        libc::dladdr(ptr::without_provenance(code), &mut found);
        found.dli_fbase
    }
}

/// Runs `action`, and then restores each handler that a library replaced meanwhile. What another
/// thread of the program set in that time stays.
pub(crate) fn keeping_handlers<R>(action: impl FnOnce() -> R) -> R {
    let before: Vec<_> = SIGNALS.map(action_of).collect();
    let result = action();
    let program = object_of(action_of as *const () as usize);
    for (signal, old) in SIGNALS.zip(before) {
        let handler = action_of(signal).sa_sigaction;
        let is_code = handler != libc::SIG_DFL && handler != libc::SIG_IGN;
        if handler != old.sa_sigaction && is_code && object_of(handler) != program {
            tracing::debug!(signal, "restoring a signal handler that libfabric replaced");
            // SAFETY: this is the very disposition that the signal had a moment ago.
            unsafe { libc::sigaction(signal, &old, ptr::null_mut()) };
        }
    }
    result
}

/// Runs `action` with this thread's signals held back, except those of its own faults.
///
/// libfabric and rdma-core give up when a system call is interrupted, and cannot always be called
/// again. Threads that they start inherit the mask, and so take none of the program's signals.
pub(crate) fn uninterrupted<R>(action: impl FnOnce() -> R) -> R {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    // SAFETY: all zeroes is a valid set, and the calls only fill sets and change this thread's mask.
    let before = unsafe {
        let (mut held, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut held);
        for fault in [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP] {
            libc::sigdelset(&mut held, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &held, &mut before);
        before
    };
    let result = action();
    // SAFETY: this is the mask that the thread had a moment ago.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut()) };
    result
}
