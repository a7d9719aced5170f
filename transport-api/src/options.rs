//! The options of a transport, a connect and an accept.

use std::time::Duration;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// How to connect. The default has context 0, no data, 10 seconds and one attempt.
///
/// # Examples
///
/// ```
/// use std::time::Duration;
///
/// // For a server that may start up to a minute later.
/// let options = evfab::ConnectOptions::new()
///     .timeout(Duration::from_secs(60))
///     .retry(Duration::from_millis(200));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectOptions {
    /// Comes back in every event of the channel.
    pub context: u64,
    /// Shown to the acceptor in its [`Request`](crate::Request).
    pub data: Vec<u8>,
    /// How long connecting may take, name resolution and retries included.
    pub timeout: Duration,
    /// The longest pause between attempts, or `None` for a single attempt.
    pub retry: Option<Duration>,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self { context: 0, data: Vec::new(), timeout: DEFAULT_TIMEOUT, retry: None }
    }
}

impl ConnectOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the value that comes back in every event of the channel.
    #[must_use]
    pub fn context(self, context: u64) -> Self {
        Self { context, ..self }
    }

    /// Sets the connect data, of at most [`Limits::connect_data`](crate::Limits) bytes.
    #[must_use]
    pub fn data(self, data: impl Into<Vec<u8>>) -> Self {
        Self { data: data.into(), ..self }
    }

    /// Sets how long connecting may take.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Tries again until the timeout while [`Error::is_retryable`](crate::Error::is_retryable)
    /// holds, so that nodes can start in any order. Pauses double from 5 ms up to `longest_pause`.
    #[must_use]
    pub fn retry(self, longest_pause: Duration) -> Self {
        Self { retry: Some(longest_pause), ..self }
    }
}

/// How to accept. The default has context 0, no data and 10 seconds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AcceptOptions {
    /// Comes back in every event of the channel.
    pub context: u64,
    /// Reaches the peer as [`Channel::peer_data`](crate::Channel::peer_data).
    pub data: Vec<u8>,
    /// How long the rest of the handshake may take.
    pub timeout: Duration,
}

impl Default for AcceptOptions {
    fn default() -> Self {
        Self { context: 0, data: Vec::new(), timeout: DEFAULT_TIMEOUT }
    }
}

impl AcceptOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the value that comes back in every event of the channel.
    #[must_use]
    pub fn context(self, context: u64) -> Self {
        Self { context, ..self }
    }

    /// Sets the accept data, of at most [`Limits::connect_data`](crate::Limits) bytes.
    #[must_use]
    pub fn data(self, data: impl Into<Vec<u8>>) -> Self {
        Self { data: data.into(), ..self }
    }

    /// Sets how long the rest of the handshake may take.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}

/// The sizes that a user asks of a transport. Each is lowered to what the provider allows, and
/// [`Limits`](crate::Limits) has the outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransportOptions {
    /// Sends, writes and reads in flight on one channel. Default 128.
    pub send_depth: usize,
    /// Receives posted on one channel. Default 128.
    pub receive_depth: usize,
    /// Operations in flight on all channels, which sizes the completion queue. Default 65,536.
    pub in_flight: usize,
    /// Registered regions at one time. Default 65,536.
    pub regions: usize,
    /// Whether to offer RMA, where the backend has it. Default yes.
    pub rma: bool,
}

impl Default for TransportOptions {
    fn default() -> Self {
        Self {
            send_depth: 128,
            receive_depth: 128,
            in_flight: 1 << 16,
            regions: 1 << 16,
            rma: true,
        }
    }
}

impl TransportOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the sends, writes and reads in flight on one channel: at least 1.
    #[must_use]
    pub fn send_depth(self, depth: usize) -> Self {
        Self { send_depth: depth.max(1), ..self }
    }

    /// Sets the receives posted on one channel: at least 1.
    #[must_use]
    pub fn receive_depth(self, depth: usize) -> Self {
        Self { receive_depth: depth.max(1), ..self }
    }

    /// Sets the operations in flight on all channels together: at least 8.
    #[must_use]
    pub fn in_flight(self, operations: usize) -> Self {
        Self { in_flight: operations.max(8), ..self }
    }

    /// Caps the registered regions.
    #[must_use]
    pub fn regions(self, regions: usize) -> Self {
        Self { regions, ..self }
    }

    /// Withholds [`Capabilities::RMA`](crate::Capabilities), so that no memory can be opened to peers.
    #[must_use]
    pub fn without_rma(self) -> Self {
        Self { rma: false, ..self }
    }
}
