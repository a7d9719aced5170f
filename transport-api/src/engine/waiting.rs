//! When to read the event queue and the clock, and when it is safe to sleep.

use std::time::Duration;

use super::Core;
use crate::provider::{Armed, Provider, Sleep};
use crate::{Capabilities, Time};

/// Empty polls between two reads of the event queue, which on tcp is a system call. It is also
/// read at each tick of the coarse clock, and after each sleep.
const IDLE_POLLS_PER_CONTROL: i32 = 128;
/// How far the coarse clock may lag.
const COARSE_LAG: Duration = Duration::from_millis(10);
/// Fruitless tries to sleep, in a row, after which the provider's signal is no longer believed.
const RESTLESS_LIMIT: u32 = 16;
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Pace {
    /// The caller was told that it may sleep, and has not polled since.
    pub(super) armed: bool,
    pub(super) restless: u32,
    restless_since: Time,
    /// Empty polls until the event queue is read.
    countdown: i32,
    last_control: Time,
    /// The coarse time from which `service` is due.
    next_service: Time,
}

impl Pace {
    #[inline]
    pub(super) fn count_empty_poll(&mut self) {
        self.countdown -= 1;
        if self.countdown <= 0 {
            self.read_control_soon();
        }
    }

    #[inline]
    pub(super) fn service_is_due(&self, tick: Time) -> bool {
        tick >= self.next_service
    }

    pub(super) fn take_control_turn(&mut self, tick: Time) -> bool {
        let due = self.countdown <= 0 || tick != self.last_control;
        if due {
            (self.countdown, self.last_control) = (IDLE_POLLS_PER_CONTROL, tick);
        }
        due
    }

    #[inline]
    pub(super) fn read_control_soon(&mut self) {
        (self.countdown, self.next_service) = (0, Time::ZERO);
    }

    pub(super) fn schedule(&mut self, tick: Time, next_timer: Time) {
        self.next_service =
            if self.countdown > 0 { tick + Duration::from_nanos(1) } else { Time::ZERO };
        self.expect_timer(next_timer);
    }

    pub(super) fn expect_timer(&mut self, due: Time) {
        self.next_service = self.next_service.min(due - COARSE_LAG);
    }
}

impl<P: Provider> Core<P> {
    /// Follows every call that gives the next poll something to do, in case a sleep is armed.
    #[inline]
    pub(super) fn stir(&mut self) {
        self.pace.restless = 0;
        if self.pace.armed {
            self.wake_sleeper();
        }
    }

    #[cold]
    #[inline(never)]
    fn wake_sleeper(&mut self) {
        self.pace.armed = false;
        self.waker.wake_by_ref();
    }

    /// Arms the sleeper, unless there is reason to poll first.
    pub(super) fn prepare_wait(&mut self, until: Time) -> bool {
        self.pace.read_control_soon();
        if self.chores {
            // What a chore leaves undone waits for a waker or a completion.
            self.do_chores();
        }
        if !self.events.is_empty() || !self.reaping.is_empty() || self.mailbox.has_mail() {
            return false;
        }
        let now = self.sleeper.now();
        let until = until.min(self.timers.next_due());
        if until <= now {
            return false;
        }
        let exhausted = self.pace.restless >= RESTLESS_LIMIT;
        let quiet = self.provider.try_wait()
            && self.capabilities.contains(Capabilities::PROVIDER_WAKES)
            && !(exhausted && self.sleeper.is_signalled());
        self.pace.armed =
            if exhausted && !quiet { self.nap(now, until) } else { self.sleep(now, until, quiet) };
        self.totals.sleeps += u64::from(self.pace.armed);
        self.pace.armed
    }

    fn sleep(&mut self, now: Time, until: Time, quiet: bool) -> bool {
        let armed = if quiet { self.sleeper.arm(Sleep::until(until)) } else { Armed::Signalled };
        match armed {
            Armed::Yes => self.pace.restless = 0,
            Armed::Woken => {}
            Armed::Signalled => {
                self.pace.restless += 1;
                self.pace.restless_since = now;
            }
        }
        armed == Armed::Yes
    }

    /// The provider has no signal, or one that stands although there is nothing to do: tcp 1.17
    /// has that while a message waits for a receive. Naps grow with the time since work.
    fn nap(&mut self, now: Time, until: Time) -> bool {
        let nap = ((now - self.pace.restless_since) / 4).clamp(SHORTEST_NAP, LONGEST_NAP);
        let armed = self.sleeper.arm(Sleep { until, back_off: Some(now + nap) });
        match armed {
            Armed::Yes => self.totals.back_offs += 1,
            Armed::Woken => {}
            Armed::Signalled => self.pace.restless = 0,
        }
        armed == Armed::Yes
    }
}
