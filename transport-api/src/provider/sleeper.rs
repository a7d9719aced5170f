//! The trait for a provider's clock and its way to sleep.

use std::os::fd::BorrowedFd;
use std::task::Waker;

use crate::Time;

/// What should end a sleep, besides the waker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sleep {
    /// The next timer or the caller's timeout; [`Time::NEVER`] for none.
    pub until: Time,
    /// Set when the provider's signal cannot be trusted. Then only a *new* signal ends the sleep,
    /// or else this time.
    pub back_off: Option<Time>,
}

impl Sleep {
    /// A sleep that the provider's signal ends, or else `until`.
    pub const fn until(until: Time) -> Self {
        Self { until, back_off: None }
    }

    /// The latest time at which it ends.
    pub fn end(&self) -> Time {
        self.until.min(self.back_off.unwrap_or(Time::NEVER))
    }
}

/// The answer to [`Sleeper::arm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Armed {
    /// Go ahead and sleep.
    Yes,
    /// The waker was used since the last sleep.
    Woken,
    /// The provider has signalled.
    Signalled,
}

/// A clock and a way to sleep on it. Real backends use [`OsSleeper`](super::OsSleeper).
pub trait Sleeper: 'static {
    /// The time.
    fn now(&self) -> Time;

    /// Ends the current or the next sleep.
    fn waker(&self) -> Waker;

    /// Turns readable when an armed sleep ends.
    fn fd(&self) -> Option<BorrowedFd<'_>>;

    /// Whether the provider's signal stands, be it old or new.
    fn is_signalled(&self) -> bool;

    /// Gets ready for one sleep.
    fn arm(&self, sleep: Sleep) -> Armed;

    /// Blocks until the armed sleep ends. It may return early.
    fn block(&self);

    /// Wakes `waker` when the armed sleep ends.
    fn notify(&self, waker: &Waker);

    /// See [`Transport::check_executor`](crate::Transport::check_executor). Only a sleeper whose
    /// time does not pass by itself needs it.
    fn check_executor(&self, waker: &Waker) {
        let _ = waker;
    }
}
