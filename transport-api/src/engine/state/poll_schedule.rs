//! When to read the event queue and the clock, when work is deferred, and how to sleep.

use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

use crate::Time;
use crate::provider::{Armed, Sleep, Sleeper};

/// Empty polls between two reads of the event queue, which on tcp is a system call. It is also
/// read at each tick of the coarse clock, and after each sleep.
const IDLE_POLLS_PER_CONTROL: i32 = 128;
/// How far the coarse clock may lag.
const COARSE_LAG: Duration = Duration::from_millis(10);
/// Fruitless tries to sleep, in a row, after which the provider's signal is no longer believed.
const MOST_FRUITLESS_TRIES: u64 = 16;
const MOST_TRIES_WITHOUT_SIGNAL: u64 = 512;
const SHORTEST_BACK_OFF: Duration = Duration::from_micros(50);
const LONGEST_BACK_OFF: Duration = Duration::from_millis(10);

/// What has happened since there was last work. Most often nothing, which one comparison tells.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Idleness(u64);

impl Idleness {
    /// The caller was told that it may sleep, and has not polled since.
    const ARMED: u64 = 1;
    /// The other bits count fruitless tries to sleep.
    const TRY: u64 = 2;

    #[inline]
    fn is_armed(self) -> bool {
        self.0 & Self::ARMED != 0
    }

    #[inline]
    fn set_armed(&mut self, armed: bool) {
        self.0 = self.0 & !Self::ARMED | u64::from(armed);
    }

    fn tries(self) -> u64 {
        self.0 / Self::TRY
    }

    fn count_try(&mut self) {
        self.0 += Self::TRY;
    }

    #[inline]
    fn forget_tries(&mut self) {
        self.0 &= Self::ARMED;
    }
}

pub(crate) struct PollSchedule {
    sleeper: Rc<dyn Sleeper>,
    waker: Waker,
    idleness: Idleness,
    /// Work waits for the end of the next poll.
    deferred: bool,
    fruitless_since: Time,
    /// Empty polls until the event queue is read.
    countdown: i32,
    last_control: Time,
    /// The coarse time from which `service` is due.
    next_service: Time,
    /// `next_service`, or zero while work is deferred, so that a poll compares only once.
    next_chore: Time,
    sleeps: u64,
    back_offs: u64,
}

impl PollSchedule {
    pub(crate) fn new(sleeper: Rc<dyn Sleeper>) -> Self {
        Self {
            waker: sleeper.waker(),
            sleeper,
            idleness: Idleness::default(),
            deferred: false,
            fruitless_since: Time::ZERO,
            countdown: 0,
            last_control: Time::ZERO,
            next_service: Time::ZERO,
            next_chore: Time::ZERO,
            sleeps: 0,
            back_offs: 0,
        }
    }

    pub(crate) fn now(&self) -> Time {
        self.sleeper.now()
    }

    pub(crate) fn waker(&self) -> &Waker {
        &self.waker
    }

    /// How often it has slept, and how many of those sleeps were back-offs.
    pub(crate) fn sleeps(&self) -> (u64, u64) {
        (self.sleeps, self.back_offs)
    }

    #[inline]
    pub(crate) fn defer_if(&mut self, has_work: bool) {
        if has_work {
            std::hint::cold_path();
            self.defer();
        }
    }

    #[inline]
    pub(crate) fn defer(&mut self) {
        (self.deferred, self.next_chore) = (true, Time::ZERO);
    }

    #[inline]
    pub(crate) fn has_deferred(&self) -> bool {
        self.deferred
    }

    pub(crate) fn clear_deferred(&mut self) {
        (self.deferred, self.next_chore) = (false, self.next_service);
    }

    /// Must come before a poll does anything that could wake the caller.
    #[inline]
    pub(crate) fn disarm(&mut self) {
        self.idleness.set_armed(false);
    }

    #[inline]
    pub(crate) fn found_work(&mut self) {
        self.idleness.forget_tries();
    }

    /// `disarm` and `found_work` in one.
    #[inline]
    pub(crate) fn end_idleness(&mut self) {
        self.idleness = Idleness::default();
    }

    #[inline]
    pub(crate) fn count_empty_poll(&mut self) {
        self.countdown -= 1;
        if self.countdown <= 0 {
            std::hint::cold_path();
            self.read_control_soon();
        }
    }

    /// Whether service is due or work is deferred.
    #[inline]
    pub(crate) fn has_chores(&self, tick: Time) -> bool {
        tick >= self.next_chore
    }

    #[inline]
    pub(crate) fn service_is_due(&self, tick: Time) -> bool {
        tick >= self.next_service
    }

    pub(crate) fn take_control_turn(&mut self, tick: Time) -> bool {
        let due = self.countdown <= 0 || tick != self.last_control;
        if due {
            (self.countdown, self.last_control) = (IDLE_POLLS_PER_CONTROL, tick);
        }
        due
    }

    #[inline]
    pub(crate) fn read_control_soon(&mut self) {
        (self.countdown, self.next_service, self.next_chore) = (0, Time::ZERO, Time::ZERO);
    }

    pub(crate) fn plan_service(&mut self, tick: Time, next_timer: Time) {
        self.next_service =
            if self.countdown > 0 { tick + Duration::from_nanos(1) } else { Time::ZERO };
        self.expect_timer(next_timer);
    }

    pub(crate) fn expect_timer(&mut self, due: Time) {
        self.next_service = self.next_service.min(due - COARSE_LAG);
        self.next_chore = if self.deferred { Time::ZERO } else { self.next_service };
    }

    /// Follows every call that gives the next poll something to do.
    #[inline]
    pub(crate) fn wake_if_armed(&mut self) {
        if self.idleness != Idleness::default() {
            self.wake();
        }
    }

    #[cold]
    #[inline(never)]
    fn wake(&mut self) {
        if std::mem::take(&mut self.idleness).is_armed() {
            self.waker.wake_by_ref();
        }
    }

    /// Without a signal, even the shortest sleep runs its full length. Polling for as long first
    /// keeps a pipeline from running dry. Tries are counted too, as a test's clock may stand still.
    pub(crate) fn polls_on_without_signal(&mut self, now: Time) -> bool {
        let polls_on = (MOST_FRUITLESS_TRIES..MOST_TRIES_WITHOUT_SIGNAL)
            .contains(&self.idleness.tries())
            && now - self.fruitless_since < SHORTEST_BACK_OFF;
        if polls_on {
            self.idleness.count_try();
        }
        polls_on
    }

    /// Returns whether the caller may sleep. `will_signal` says that the provider has nothing now,
    /// and signals when it has.
    pub(crate) fn arm(&mut self, now: Time, until: Time, will_signal: bool) -> bool {
        let exhausted = self.idleness.tries() >= MOST_FRUITLESS_TRIES;
        let quiet = will_signal && !(exhausted && self.sleeper.is_signalled());
        let armed = if exhausted && !quiet {
            self.back_off(now, until)
        } else {
            self.sleep(now, until, quiet)
        };
        self.idleness.set_armed(armed);
        self.sleeps += u64::from(armed);
        armed
    }

    fn sleep(&mut self, now: Time, until: Time, quiet: bool) -> bool {
        let armed = if quiet { self.sleeper.arm(Sleep::until(until)) } else { Armed::Signalled };
        match armed {
            Armed::Yes => self.idleness.forget_tries(),
            Armed::Woken => {}
            Armed::Signalled => {
                self.idleness.count_try();
                self.fruitless_since = now;
            }
        }
        armed == Armed::Yes
    }

    /// The provider has no signal, or one that stands although there is nothing to do: tcp 1.17
    /// has that while a message waits for a receive. Pauses grow with the time since work.
    fn back_off(&mut self, now: Time, until: Time) -> bool {
        let pause = ((now - self.fruitless_since) / 4).clamp(SHORTEST_BACK_OFF, LONGEST_BACK_OFF);
        let armed = self.sleeper.arm(Sleep { until, back_off: Some(now + pause) });
        match armed {
            Armed::Yes => self.back_offs += 1,
            Armed::Woken => {}
            Armed::Signalled => self.idleness.forget_tries(),
        }
        armed == Armed::Yes
    }
}
