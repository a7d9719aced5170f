//! Points in time on a transport's clock, and timers.

use std::ops::{Add, Sub};
use std::time::Duration;

/// A point on a transport's clock: monotonic on real fabrics, virtual in the simulator.
///
/// Arithmetic saturates, so `now + Duration::MAX` means "never".
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Debug)]
#[debug("{:?}", Duration::from_nanos(self.0))]
pub struct Time(u64);

impl Time {
    /// The clock's origin.
    pub const ZERO: Self = Self(0);
    /// Later than every other time.
    pub const NEVER: Self = Self(u64::MAX);

    /// The time `nanos` nanoseconds after the origin.
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    /// Nanoseconds since the origin.
    pub const fn as_nanos(self) -> u64 {
        self.0
    }
}

fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    #[inline]
    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(duration)))
    }
}

impl Sub for Time {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// Names a timer, to cancel it. Timers fire in the order of their ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TimerId {
    due: Time,
    serial: u64,
}

impl TimerId {
    /// For backends and mocks. `serial` must be unique in the transport.
    pub const fn new(due: Time, serial: u64) -> Self {
        Self { due, serial }
    }

    /// What tells it from other timers with the same time.
    pub const fn serial(self) -> u64 {
        self.serial
    }

    /// When the timer fires.
    pub const fn due(self) -> Time {
        self.due
    }
}
