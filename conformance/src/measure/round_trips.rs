//! The times of round trips.

use std::time::{Duration, Instant};

use evfab_cluster::Failure;
use hdrhistogram::Histogram;

use super::{Measurement, Workload};

/// So that there is a median, however slow the network is.
const FEWEST: u64 = 11;

pub(super) struct RoundTrips {
    nanos: Histogram<u64>,
    duration: Duration,
    warm_up: Duration,
    /// Of the warm-up, and then of the measurement.
    start: Instant,
    last: Instant,
    is_warm: bool,
}

impl RoundTrips {
    pub(super) fn new(workload: &Workload) -> Result<Self, Failure> {
        let (Workload { duration, patience, .. }, warm_up) = (*workload, workload.warm_up());
        let nanos = Histogram::new_with_max(patience.as_nanos() as u64, 3).map_err(Failure::run)?;
        let start = Instant::now();
        Ok(Self { nanos, duration, warm_up, start, last: start, is_warm: false })
    }

    /// Call it just after each send, so that the clock is read while the message travels.
    /// Returns whether the run goes on.
    #[inline]
    pub(super) fn lap(&mut self) -> bool {
        let now = Instant::now();
        let last = std::mem::replace(&mut self.last, now);
        if self.is_warm {
            self.nanos.saturating_record((now - last).as_nanos() as u64);
            return now - self.start < self.duration || self.nanos.len() < FEWEST;
        }
        if now - self.start >= self.warm_up {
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
