//! Waits in real time, for sinks in the simulator.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Asks `is_done` each time that its waker is used. Returns `false` after `patience`.
pub(crate) fn block_until(patience: Duration, mut is_done: impl FnMut(&Waker) -> bool) -> bool {
    let (began, waker) = (Instant::now(), Waker::from(Arc::new(Unpark(thread::current()))));
    while !is_done(&waker) {
        let Some(left) = patience.checked_sub(began.elapsed()) else { return false };
        thread::park_timeout(left);
    }
    true
}
