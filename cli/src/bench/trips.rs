//! The times of round trips.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use super::{Measurement, Plan};
use crate::failure::Failure;

/// What comes before a measurement of `duration`, and is not counted.
pub(super) fn warm_up(duration: Duration) -> Duration {
    duration / 10
}

pub(super) struct Trips {
    nanos: Histogram<u64>,
    duration: Duration,
    /// Of the warm-up, and then of the measurement.
    start: Instant,
    last: Instant,
    is_warm: bool,
}

impl Trips {
    pub(super) fn new(plan: &Plan) -> Result<Self, Failure> {
        let Plan { duration, patience, .. } = *plan;
        let nanos = Histogram::new_with_max(patience.as_nanos() as u64, 3).map_err(Failure::run)?;
        let start = Instant::now();
        Ok(Self { nanos, duration, start, last: start, is_warm: false })
    }

    /// Call it just after each send, so that the clock is read while the message travels.
    /// Returns whether the run goes on.
    #[inline]
    pub(super) fn lap(&mut self) -> bool {
        let now = Instant::now();
        let last = std::mem::replace(&mut self.last, now);
        if self.is_warm {
            self.nanos.saturating_record((now - last).as_nanos() as u64);
            return now - self.start < self.duration;
        }
        if now - self.start >= warm_up(self.duration) {
            (self.start, self.is_warm) = (now, true);
        }
        true
    }

    pub(super) fn measurement(&self) -> Measurement {
        let half_us = |quantile| self.nanos.value_at_quantile(quantile) as f64 / 2e3;
        let round_trips = self.nanos.len();
        Measurement::Latency {
            round_trips,
            half_rtt_us: (self.last - self.start).as_secs_f64() * 1e6 / 2.0 / round_trips as f64,
            p50_us: half_us(0.5),
            p99_us: half_us(0.99),
            p999_us: half_us(0.999),
        }
    }
}
