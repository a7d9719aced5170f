//! The user's timers and the engine's deadlines, on one clock.

use std::collections::BTreeMap;

use crate::{Time, TimerId};

#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    User(u64),
    /// A channel's time to open or to close is up.
    Deadline(usize),
    /// A channel's next attempt to connect, or to post after `EAGAIN`.
    Retry(usize),
}

#[derive(Default)]
pub(crate) struct Timers {
    running: BTreeMap<TimerId, Purpose>,
    last_serial: u64,
}

impl Timers {
    pub(crate) fn next_due(&self) -> Time {
        self.running.first_key_value().map_or(Time::NEVER, |(timer, _)| timer.due())
    }

    pub(crate) fn cancel(&mut self, timer: TimerId) {
        self.running.remove(&timer);
    }

    pub(crate) fn cancel_users(&mut self, timer: TimerId) -> bool {
        matches!(self.running.get(&timer), Some(Purpose::User(_)))
            && self.running.remove(&timer).is_some()
    }

    pub(crate) fn add(&mut self, due: Time, purpose: Purpose) -> TimerId {
        self.last_serial += 1;
        let timer = TimerId::new(due, self.last_serial);
        self.running.insert(timer, purpose);
        timer
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub(crate) fn pop_due(&mut self, now: Time) -> Option<Purpose> {
        self.running
            .first_entry()
            .filter(|timer| timer.key().due() <= now)
            .map(|timer| timer.remove())
    }
}
