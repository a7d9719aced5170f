//! A link's sizes and times.

use std::time::Duration;

/// The sizes and times of one end of a link. The two ends may differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkOptions {
    /// The longest message or batch that this end receives. Default 128 KiB.
    pub message_size: usize,
    /// Messages or batches that the peer may have in flight or in this end's hands. Default 16.
    pub credits: usize,
    /// Silence after which the link fails. Default 3 s.
    pub liveness: Duration,
    /// The longest pause between frames, or `None` for a quarter of the liveness time.
    pub heartbeat: Option<Duration>,
    /// How long a small message may wait for its batch to fill. Default 1 ms.
    pub flush_after: Duration,
    /// Batches being filled or sent. Default 4.
    pub batch_buffers: usize,
    /// Messages that this end may have in flight, if not as many as its credits.
    pub(crate) sends: Option<usize>,
    /// Its frames carry [`Records`](super::Records).
    pub(crate) has_records: bool,
    /// The peer's finish does not finish this end, whose owner may have more to send.
    pub(crate) holds_finish: bool,
}

impl Default for LinkOptions {
    fn default() -> Self {
        Self {
            message_size: 128 << 10,
            credits: 16,
            liveness: Duration::from_secs(3),
            heartbeat: None,
            flush_after: Duration::from_millis(1),
            batch_buffers: 4,
            sends: None,
            has_records: false,
            holds_finish: false,
        }
    }
}

/// No peer can ask for heartbeats more often than this.
pub(super) const SHORTEST_HEARTBEAT: Duration = Duration::from_micros(10);

impl LinkOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the longest message or batch that this end receives.
    #[must_use]
    pub fn message_size(self, message_size: usize) -> Self {
        Self { message_size, ..self }
    }

    /// Sets how many messages or batches the peer may have outstanding: at least 1.
    #[must_use]
    pub fn credits(self, credits: usize) -> Self {
        Self { credits, ..self }
    }

    /// Sets the silence after which the link fails.
    #[must_use]
    pub fn liveness(self, liveness: Duration) -> Self {
        Self { liveness, ..self }
    }

    /// Has heartbeats come more often than every quarter of the liveness time.
    #[must_use]
    pub fn heartbeat(self, pause: Duration) -> Self {
        Self { heartbeat: Some(pause), ..self }
    }

    /// Sets how long a small message may wait for its batch to fill.
    #[must_use]
    pub fn flush_after(self, flush_after: Duration) -> Self {
        Self { flush_after, ..self }
    }

    /// Sets the number of batch buffers; 0 saves their memory where nothing is pushed.
    #[must_use]
    pub fn batch_buffers(self, batch_buffers: usize) -> Self {
        Self { batch_buffers, ..self }
    }

    pub(crate) fn holding_finish(self) -> Self {
        Self { holds_finish: true, ..self }
    }

    pub(crate) fn heartbeat_pause(&self) -> Duration {
        self.heartbeat.unwrap_or(Duration::MAX).min(self.liveness / 4).max(SHORTEST_HEARTBEAT)
    }
}
