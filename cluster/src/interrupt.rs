//! Ending cleanly on Ctrl-C.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// Notes SIGINT and SIGTERM, so that a run can end in good order.
#[derive(Debug)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// The first SIGINT or SIGTERM is noted, and wakes `waker`. A second one ends the process.
    pub fn watch(waker: Waker) -> std::io::Result<Self> {
        let (mut signals, seen) =
            (Signals::new([SIGINT, SIGTERM])?, Arc::new(AtomicBool::new(false)));
        let interrupt = Self(seen.clone());
        std::thread::Builder::new().name("signals".into()).spawn(move || {
            for signal in signals.forever() {
                if seen.swap(true, Ordering::SeqCst) {
                    let _ = signal_hook::low_level::emulate_default_handler(signal);
                }
                waker.wake_by_ref();
            }
        })?;
        Ok(interrupt)
    }

    /// Whether a signal has arrived.
    pub fn has_come(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}
