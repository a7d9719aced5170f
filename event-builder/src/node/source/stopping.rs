//! How long a source is still asked once the run is stopping.
//!
//! A stop ends the run at one id on all nodes: each source says how far it has read, and all go on
//! to the furthest. A source that has nothing more to give must not hold that up.

use std::time::Duration;

use evfab_api::Time;

/// The wait for a source that names no time, in case its last trigger is on its way.
const GRACE: Duration = Duration::from_millis(10);
/// The wait in all for a source that keeps supplying, slowly.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Stopping {
    /// The id after the last that this source had read when the stop came.
    pub(super) horizon: u64,
    grace: Duration,
    longest_wait: Duration,
    wait: Option<Wait>,
}

#[derive(Clone, Copy, Debug)]
struct Wait {
    ends_at_latest: Time,
    /// When it ends if the source stays at `next_event`.
    ends_at: Time,
    next_event: u64,
}

impl Stopping {
    pub(super) fn new(horizon: u64, deadline: Duration) -> Self {
        let (grace, longest_wait) = (GRACE.min(deadline / 4), LONGEST_WAIT.min(deadline));
        Self { horizon, grace, longest_wait, wait: None }
    }

    /// The source waits for the builders, which may take any time.
    pub(super) fn on_held(&mut self) {
        self.wait = None;
    }

    /// The source may lack memory until its messages have left. That time does not count, and the
    /// time before it still does.
    pub(super) fn on_sending(&mut self, now: Time) {
        self.longest_wait =
            self.wait.take().map_or(self.longest_wait, |wait| wait.ends_at_latest - now);
    }

    /// The source has nothing for `next_event` now. Returns when it is ended for that.
    pub(super) fn on_waiting(&mut self, next_event: u64, promised: Time, now: Time) -> Time {
        let ends_at_latest = self.wait.map_or(now + self.longest_wait, |wait| wait.ends_at_latest);
        let promised = if promised <= ends_at_latest { promised.max(now) } else { now };
        let new = Wait { ends_at_latest, ends_at: promised + self.grace, next_event };
        let wait = self.wait.filter(|wait| wait.next_event == next_event).unwrap_or(new);
        self.wait = Some(wait);
        wait.ends_at.min(ends_at_latest)
    }
}
