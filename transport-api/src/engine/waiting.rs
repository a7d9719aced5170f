//! Timers, and the decision to sleep.

use std::time::Duration;

use super::Core;
use super::state::channel::Phase;
use super::state::timers::Purpose;
use crate::provider::Provider;
use crate::{Capabilities, Event, EventKind, HandleId, Time, TimerId};

impl<P: Provider> Core<P> {
    pub(super) fn set_timer(&mut self, due: Time, purpose: Purpose) -> TimerId {
        if due < self.timers.next_due() {
            self.schedule.expect_timer(due);
            self.schedule.wake_if_armed();
        }
        self.timers.add(due, purpose)
    }

    pub(super) fn start_timer(&mut self, delay: Duration, purpose: Purpose) -> TimerId {
        self.set_timer(self.schedule.now() + delay, purpose)
    }

    pub(super) fn fire_timers(&mut self) {
        if self.timers.is_empty() {
            return;
        }
        let now = self.schedule.now();
        while let Some(purpose) = self.timers.pop_due(now) {
            match purpose {
                Purpose::User(context) => {
                    self.events.push(Event::new(HandleId::TRANSPORT, context, EventKind::Timer));
                }
                Purpose::Deadline(index) => self.on_deadline(index),
                Purpose::Retry(index) => {
                    self.channels[index].retry = None;
                    match self.channels[index].phase() {
                        Phase::Opening => self.attempt(index),
                        _ => self.on_retry_due(index),
                    }
                }
            }
        }
    }

    /// Arms the sleeper, unless there is reason to poll first.
    pub(super) fn prepare_wait(&mut self, until: Time) -> bool {
        self.schedule.read_control_soon();
        if self.schedule.has_deferred() {
            // What this leaves undone waits for a waker or a completion.
            self.do_deferred();
        }
        if !self.events.is_empty() || self.channels.has_reaping() || self.mailbox.has_messages() {
            return false;
        }
        let (now, until) = (self.schedule.now(), until.min(self.timers.next_due()));
        let wakes = self.properties.capabilities.contains(Capabilities::PROVIDER_WAKES);
        until > now
            && (wakes || !self.schedule.polls_on_without_signal(now))
            && self.schedule.arm(now, until, self.provider.try_wait() && wakes)
    }
}
