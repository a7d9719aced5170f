//! Keeps other threads out of libfabric once the process exits.
//!
//! libfabric's destructor frees its global state whatever threads are alive. A handler that runs
//! before it closes a gate; calls then fail, and polls find nothing.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

/// How long an exit waits for calls under way. One that takes longer is blocked in the kernel.
const PATIENCE: Duration = Duration::from_millis(200);

static CLOSED: AtomicBool = AtomicBool::new(false);
static INSIDE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_EXITING: Cell<bool> = const { Cell::new(false) };
}

extern "C" fn close_gate() {
    IS_EXITING.set(true);
    CLOSED.store(true, SeqCst);
    let began = Instant::now();
    while INSIDE.load(SeqCst) > 0 && began.elapsed() < PATIENCE {
        std::thread::yield_now();
    }
}

/// Call after each load: handlers run in reverse order, so this one precedes the library's.
pub(crate) fn guard_library() {
    // SAFETY: `close_gate` may run at any time.
    unsafe { libc::atexit(close_gate) };
}

/// Whether this thread must stay out. The exiting thread may go on, as its own handlers come first.
#[inline]
pub(crate) fn is_closed() -> bool {
    CLOSED.load(Relaxed) && !IS_EXITING.get()
}

/// Holds up an exit while a call that uses libfabric's global state is under way.
pub(crate) struct Pass(());

pub(crate) fn enter() -> Option<Pass> {
    INSIDE.fetch_add(1, SeqCst);
    let pass = Pass(());
    (!CLOSED.load(SeqCst) || IS_EXITING.get()).then_some(pass)
}

impl Drop for Pass {
    fn drop(&mut self) {
        INSIDE.fetch_sub(1, SeqCst);
    }
}
