//! A ping-pong and a stream over one channel, for latency and throughput.
//!
//! One side drives and gets the result, and the other serves. `evfab bench`, `evfab ping` and the
//! check of a cluster all use these loops.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use evfab_api::ConnectOptions;
//! use evfab_conformance::measure::{ChannelOpener, Pattern, Workload};
//!
//! let transport = evfab_libfabric::Options::new().open()?;
//! let channel = ChannelOpener::new(&transport).connect(&"host0:7000".parse()?, &ConnectOptions::new())?;
//! let workload = Workload::new(Pattern::PingPong, 64, Duration::from_secs(2), Duration::from_secs(30));
//! println!("{}", workload.drive(&transport, &channel)?);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod channel_opener;
mod futures;
mod measurement;
mod payload;
mod ping_pong;
mod round_trips;
mod stream;

use std::time::{Duration, Instant};

use evfab_api::aio::{AsyncChannel, AsyncTransport};
use evfab_api::{Event, Transport};
use evfab_cluster::Failure;

pub use self::channel_opener::ChannelOpener;
pub use self::measurement::Measurement;
pub use self::ping_pong::PingPong;

/// Empty polls between two looks at the clock.
const POLLS_PER_LOOK: u32 = 1 << 14;
/// A side that may sleep polls for about a round trip on RDMA, then gives way between polls to a
/// peer on the same CPU, and only then sleeps.
const SPIN: Duration = Duration::from_micros(8);
const GIVE_WAY: Duration = Duration::from_micros(200);

/// How messages flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pattern {
    /// One at a time, there and back.
    PingPong,
    /// In one direction, as fast as the channel takes them.
    Stream,
}

/// One measurement. Both sides need the same pattern, size and duration.
///
/// A run fails if the channel does, or if nothing arrives for the length of the patience. It takes
/// every event of the transport, and drops those of other channels.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pattern: Pattern,
    size: usize,
    duration: Duration,
    patience: Duration,
    sleeps: bool,
    checks_bytes: bool,
}

impl Workload {
    /// Messages of `size` bytes for `duration`, after a warm-up of a tenth of that. Both sides poll
    /// without sleeping. A stream needs a size of at least 1.
    pub fn new(pattern: Pattern, size: usize, duration: Duration, patience: Duration) -> Self {
        let size = size.max(usize::from(pattern == Pattern::Stream));
        Self { pattern, size, duration, patience, sleeps: false, checks_bytes: false }
    }

    /// Lets this side sleep when nothing has come for 200 µs. The futures always poll.
    #[must_use]
    pub fn sleeping(self) -> Self {
        Self { sleeps: true, ..self }
    }

    /// Fails on a damaged message: any of a ping-pong, and one in eight of a stream. The futures do
    /// not check.
    #[must_use]
    pub fn checking_bytes(self) -> Self {
        Self { checks_bytes: true, ..self }
    }

    /// Sends, and measures. The serving side ends when the channel is then dropped.
    pub fn drive<T: Transport>(
        &self,
        transport: &T,
        channel: &T::Channel,
    ) -> Result<Measurement, Failure> {
        match self.pattern {
            Pattern::PingPong => ping_pong::drive(transport, channel, self),
            Pattern::Stream => stream::drive(transport, channel, self),
        }
    }

    /// Answers or counts, until the driving side has left.
    pub fn serve<T: Transport>(&self, transport: &T, channel: &T::Channel) -> Result<(), Failure> {
        match self.pattern {
            Pattern::PingPong => ping_pong::serve(transport, channel, self),
            Pattern::Stream => stream::serve(transport, channel, self),
        }
    }

    /// [`drive`](Self::drive) through the async API, to measure that. The other side may use either.
    pub fn drive_with_futures<T: Transport>(
        &self,
        fabric: &AsyncTransport<T>,
        channel: &AsyncChannel<T>,
    ) -> Result<Measurement, Failure> {
        match self.pattern {
            Pattern::PingPong => {
                futures::run(fabric, self, futures::ping(fabric.transport(), channel, self))
            }
            Pattern::Stream => {
                futures::run(fabric, self, futures::send_stream(fabric.transport(), channel, self))
            }
        }
    }

    /// [`serve`](Self::serve) through the async API.
    pub fn serve_with_futures<T: Transport>(
        &self,
        fabric: &AsyncTransport<T>,
        channel: &AsyncChannel<T>,
    ) -> Result<(), Failure> {
        match self.pattern {
            Pattern::PingPong => {
                futures::run(fabric, self, futures::answer_pings(fabric.transport(), channel, self))
            }
            Pattern::Stream => {
                futures::run(fabric, self, futures::count_stream(fabric.transport(), channel, self))
            }
        }
    }

    fn warm_up(&self) -> Duration {
        self.duration / 10
    }

    fn silence(&self) -> Failure {
        Failure::Run(format!("it did not answer within {:?}", self.patience))
    }

    /// Returns when there are events.
    #[inline]
    fn poll(&self, transport: &impl Transport, events: &mut Vec<Event>) -> Result<(), Failure> {
        let (polls, mut idle_since) = (if self.sleeps { 1 } else { POLLS_PER_LOOK }, None);
        while !(0..polls).any(|_| transport.poll(events) > 0) {
            let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
            let left = self.patience.checked_sub(idle).ok_or_else(|| self.silence())?;
            if self.sleeps && idle > GIVE_WAY {
                transport.wait(Some(left));
            } else if self.sleeps && idle > SPIN {
                std::thread::yield_now();
            }
        }
        Ok(())
    }
}
