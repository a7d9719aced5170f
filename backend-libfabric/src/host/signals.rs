//! Undoes the signal handlers that libfabric's dependencies install when they start.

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
