//! The settings of the simulated network.

use std::time::Duration;

/// The fabric: one switch that never blocks, and a full-duplex link to each node.
///
/// The default has 100 Gbit/s, 2 µs of latency, up to 0.5 µs of jitter, and 2 µs to wake a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network {
    pub(crate) latency: Duration,
    pub(crate) jitter: Duration,
    bits_per_second: u64,
    pub(crate) wake_time: Duration,
    pub(crate) socket_buffer: usize,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            latency: Duration::from_micros(2),
            jitter: Duration::from_nanos(500),
            bits_per_second: 100_000_000_000,
            wake_time: Duration::from_micros(2),
            socket_buffer: 2 << 20,
        }
    }
}

impl Network {
    /// The default network.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the one-way delay between any two nodes.
    #[must_use]
    pub fn latency(self, latency: Duration) -> Self {
        Self { latency, ..self }
    }

    /// Sets the most that the seed adds to a packet's latency. A channel keeps its order.
    #[must_use]
    pub fn jitter(self, jitter: Duration) -> Self {
        Self { jitter, ..self }
    }

    /// Sets the rate of each link in each direction: at least 1.
    #[must_use]
    pub fn bits_per_second(self, rate: u64) -> Self {
        Self { bits_per_second: rate.max(1), ..self }
    }

    /// Sets how long a sleeping transport takes to wake for traffic.
    #[must_use]
    pub fn wake_time(self, wake_time: Duration) -> Self {
        Self { wake_time, ..self }
    }

    /// Sets the bytes that a channel of `sim:tcp` takes before its sends stop completing at once.
    #[must_use]
    pub fn socket_buffer(self, bytes: usize) -> Self {
        Self { socket_buffer: bytes, ..self }
    }

    /// How long `bytes` occupy a link. Never zero, which keeps a port's packets in order.
    pub(crate) fn time_on_link(&self, bytes: usize) -> Duration {
        let bit_nanos = (bytes as u64).saturating_mul(8_000_000_000);
        Duration::from_nanos(bit_nanos.div_ceil(self.bits_per_second).max(1))
    }
}
