//! The result of a ping-pong or a stream.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What the driving side found.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Measurement {
    /// Of a ping-pong. Every time is half a round trip, in microseconds.
    #[non_exhaustive]
    Latency {
        /// How many were measured.
        round_trips: u64,
        /// The mean.
        half_rtt_us: f64,
        /// The median.
        p50_us: f64,
        /// The 99th percentile.
        p99_us: f64,
        /// The 99.9th percentile.
        p999_us: f64,
    },
    /// Of a stream, counted at the receiver.
    #[non_exhaustive]
    Throughput {
        /// How many were counted.
        messages: u64,
        /// Messages a second.
        msgs_per_s: f64,
        /// Gigabits of payload a second.
        gbit_per_s: f64,
    },
}

impl Measurement {
    /// The throughput of so many messages of `size` bytes.
    pub fn throughput(messages: u64, size: usize, time: Duration) -> Self {
        let msgs_per_s = messages as f64 / time.as_secs_f64().max(1e-9);
        Self::Throughput { messages, msgs_per_s, gbit_per_s: msgs_per_s * size as f64 * 8e-9 }
    }

    /// Two runs at the same time as one: the worse latency, or the sum of the throughputs.
    #[must_use]
    pub fn combine(self, other: Self) -> Self {
        use Measurement::{Latency, Throughput};
        match (self, other) {
            (Latency { half_rtt_us: ours, .. }, Latency { half_rtt_us: theirs, .. })
                if theirs > ours =>
            {
                other
            }
            (
                Throughput { messages, msgs_per_s, gbit_per_s },
                Throughput { messages: a, msgs_per_s: b, gbit_per_s: c },
            ) => Throughput {
                messages: messages + a,
                msgs_per_s: msgs_per_s + b,
                gbit_per_s: gbit_per_s + c,
            },
            _ => self,
        }
    }
}

impl std::fmt::Display for Measurement {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Latency { half_rtt_us, p50_us, p99_us, p999_us, .. } => write!(
                f,
                "half a round trip takes {half_rtt_us:.2} µs on average (p50 {p50_us:.2}, p99 {p99_us:.2}, p99.9 {p999_us:.2})"
            ),
            Self::Throughput { msgs_per_s, gbit_per_s, .. } => {
                write!(f, "{msgs_per_s:.0} messages a second, {gbit_per_s:.2} Gb/s")
            }
        }
    }
}
