//! Whether a wake-up from another thread needs a system call.

use crate::sync::atomic::AtomicU8;
use crate::sync::atomic::Ordering::SeqCst;

const AWAKE: u8 = 0;
const ARMED: u8 = 1;
const WOKEN: u8 = 2;

/// Every change is a swap, so that the sleeper sees all that a waker did before it woke.
#[derive(Debug, Default)]
pub(super) struct WakeState(AtomicU8);

impl WakeState {
    /// Returns whether the caller must signal the sleeper.
    pub(super) fn wake(&self) -> bool {
        self.0.swap(WOKEN, SeqCst) == ARMED
    }

    /// Returns `false` if a wake-up has come since the last sleep.
    pub(super) fn arm(&self) -> bool {
        let was_woken = self.0.swap(ARMED, SeqCst) == WOKEN;
        if was_woken {
            self.end_sleep();
        }
        !was_woken
    }

    pub(super) fn end_sleep(&self) {
        self.0.swap(AWAKE, SeqCst);
    }
}
