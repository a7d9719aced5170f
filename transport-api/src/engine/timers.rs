//! The user's timers and the engine's deadlines, on one clock.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Core;
use super::channel::Phase;
use crate::provider::Provider;
use crate::{Event, EventKind, HandleId, Time, TimerId};

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    User(u64),
    /// A channel's time to open or to close is up.
    Deadline(usize),
    /// A channel's next attempt to connect, or to post after `EAGAIN`.
    Retry(usize),
}

#[derive(Default)]
pub(super) struct Timers {
    running: BTreeMap<TimerId, Purpose>,
    last_serial: u64,
}

impl Timers {
    pub(super) fn next_due(&self) -> Time {
        self.running.first_key_value().map_or(Time::NEVER, |(timer, _)| timer.due())
    }

    pub(super) fn cancel(&mut self, timer: TimerId) {
        self.running.remove(&timer);
    }

    pub(super) fn cancel_users(&mut self, timer: TimerId) -> bool {
        matches!(self.running.get(&timer), Some(Purpose::User(_)))
            && self.running.remove(&timer).is_some()
    }

    fn pop_due(&mut self, now: Time) -> Option<Purpose> {
        self.running
            .first_entry()
            .filter(|timer| timer.key().due() <= now)
            .map(|timer| timer.remove())
    }
}

impl<P: Provider> Core<P> {
    pub(super) fn set_timer(&mut self, due: Time, purpose: Purpose) -> TimerId {
        self.timers.last_serial += 1;
        let timer = TimerId::new(due, self.timers.last_serial);
        if due < self.timers.next_due() {
            self.pace.expect_timer(due);
            self.stir();
        }
        self.timers.running.insert(timer, purpose);
        timer
    }

    pub(super) fn start_timer(&mut self, delay: Duration, purpose: Purpose) -> TimerId {
        self.set_timer(self.sleeper.now() + delay, purpose)
    }

    pub(super) fn fire_timers(&mut self) {
        if self.timers.running.is_empty() {
            return;
        }
        let now = self.sleeper.now();
        while let Some(purpose) = self.timers.pop_due(now) {
            match purpose {
                Purpose::User(context) => {
                    self.events.push(Event::new(HandleId::TRANSPORT, context, EventKind::Timer));
                }
                Purpose::Deadline(index) => self.on_deadline(index),
                Purpose::Retry(index) => {
                    self.channels[index].retry = None;
                    match self.channels[index].phase {
                        Phase::Opening => self.attempt(index),
                        _ => self.on_retry_due(index),
                    }
                }
            }
        }
    }
}
