//! A deadline that holds even if libfabric never returns. On shm, a peer that is stopped while it
//! holds a lock makes this process spin inside a call.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::failure::Failure;
use crate::sync::lock;

/// Seldom enough not to show in a benchmark.
const TICK: Duration = Duration::from_secs(1);
/// The caller's own deadline comes first, as it ends the command in good order.
const MARGIN: Duration = Duration::from_secs(5);

#[derive(Debug)]
struct Alarm {
    limit: Duration,
    /// In ticks, so that a pause of this process does not count.
    waited: Duration,
    message: String,
}

/// Ends the process if it is not done in time, even if a call into libfabric never returns.
/// Dropping it ends the watch.
#[derive(Debug)]
pub struct Watchdog(Arc<Mutex<Option<Alarm>>>);

impl Watchdog {
    /// Starts its thread. It does nothing until it is armed.
    pub fn start() -> io::Result<Self> {
        let alarm = Arc::default();
        let watched = Arc::downgrade(&alarm);
        std::thread::Builder::new().name("watchdog".into()).spawn(move || {
            while watched.upgrade().map(|alarm| Self(alarm).tick()).is_some() {
                std::thread::sleep(TICK);
            }
        })?;
        Ok(Self(alarm))
    }

    /// Ends the process with status 1 a little after `limit`, and blames `peer`.
    pub fn arm(&self, limit: Duration, peer: &str) {
        let message = format!("{peer} did not answer, and a call to libfabric has not returned");
        *lock(&self.0) = Some(Alarm { limit, waited: Duration::ZERO, message });
    }

    /// Starts the time again.
    pub fn reset(&self) {
        lock(&self.0).iter_mut().for_each(|alarm| alarm.waited = Duration::ZERO);
    }

    fn tick(&self) {
        let Some(Alarm { limit, waited, message }) = &mut *lock(&self.0) else { return };
        *waited += TICK;
        if *waited > *limit + MARGIN {
            // With no destructors, as libfabric's could wait for the same lock.
            signal_hook::low_level::exit(Failure::run(message).report().into());
        }
    }
}

#[cfg(test)]
mod tests {
    use evfab_test_support::{is_alone, this_test_alone};

    use super::*;

    #[test]
    fn a_call_that_never_returns_ends_the_process_and_the_peer_is_named() {
        if is_alone() {
            let watchdog = Watchdog::start().unwrap();
            watchdog.arm(Duration::ZERO, "host7");
            return std::thread::sleep(Duration::from_secs(120));
        }
        let output = this_test_alone().output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains("evfab: host7 did not answer"));
    }
}
