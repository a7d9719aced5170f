//! Times, counted by their size.

use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The buckets' upper bounds in microseconds.
const BOUNDS: [u64; 13] = [
    10, 30, 100, 300, 1_000, 3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000,
    10_000_000,
];

/// Counts times in buckets whose bounds go from 10 µs to 10 s, two to a factor of ten.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Histogram {
    /// The last is for longer times.
    counts: [u64; BOUNDS.len() + 1],
    sum: Duration,
}

impl Histogram {
    /// How many times it has.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Their sum.
    pub fn sum(&self) -> Duration {
        self.sum
    }

    /// Each bound, with the number of all times that are no longer.
    pub fn cumulative_counts(&self) -> impl Iterator<Item = (Duration, u64)> {
        BOUNDS.into_iter().zip(self.counts).scan(0, |total, (bound, count)| {
            *total += count;
            Some((Duration::from_micros(bound), *total))
        })
    }

    pub(crate) fn record(&mut self, time: Duration, count: u32) {
        let bucket = BOUNDS.partition_point(|bound| Duration::from_micros(*bound) < time);
        self.counts[bucket] += u64::from(count);
        self.sum = self.sum.saturating_add(time.saturating_mul(count));
    }
}

impl AddAssign<&Self> for Histogram {
    fn add_assign(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        self.sum = self.sum.saturating_add(other.sum);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_on_a_bound_is_in_that_bucket_and_a_long_one_in_none() {
        let mut histogram = Histogram::default();
        histogram.record(Duration::from_micros(10), 2);
        histogram.record(Duration::from_micros(11), 1);
        histogram.record(Duration::from_secs(11), 4);
        let counts: Vec<_> = histogram.cumulative_counts().map(|(_, count)| count).collect();
        assert_eq!((counts[0], counts[1], counts[12], histogram.count()), (2, 3, 3, 7));
        assert_eq!(histogram.sum(), Duration::from_micros(44_000_031));
    }
}
