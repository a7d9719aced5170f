//! Counts of traffic and of sleeps.

use std::ops::AddAssign;

/// The traffic of one channel, or of all channels of a transport.
///
/// Messages and bytes count operations that completed without error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Messages sent.
    pub messages_sent: u64,
    /// Messages received.
    pub messages_received: u64,
    /// Bytes in the messages sent.
    pub bytes_sent: u64,
    /// Bytes in the messages received.
    pub bytes_received: u64,
    /// Messages dropped because they arrived after `close` and found no receive.
    pub messages_discarded: u64,
    /// Bytes written to peers by RMA.
    pub bytes_written: u64,
    /// Bytes read from peers by RMA.
    pub bytes_read: u64,
    /// Operations that completed with an error, cancelled ones included.
    pub failed_operations: u64,
    /// Operations refused because a queue was full.
    pub stalls: u64,
    /// Sends, writes and reads that have not completed yet.
    pub sends_in_flight: u64,
    /// Receives that have not completed yet.
    pub receives_posted: u64,
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        self.messages_sent += other.messages_sent;
        self.bytes_sent += other.bytes_sent;
        self.messages_received += other.messages_received;
        self.bytes_received += other.bytes_received;
        self.messages_discarded += other.messages_discarded;
        self.bytes_written += other.bytes_written;
        self.bytes_read += other.bytes_read;
        self.failed_operations += other.failed_operations;
        self.stalls += other.stalls;
        self.sends_in_flight += other.sends_in_flight;
        self.receives_posted += other.receives_posted;
    }
}

/// The state and history of a whole transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransportCounters {
    /// The sum over all channels, closed ones included.
    pub traffic: Counters,
    /// Channels whose `Closed` event is still to come.
    pub channels: u64,
    /// Regions that are registered.
    pub regions: u64,
    /// Bytes in those regions.
    pub registered_bytes: u64,
    /// Times that the transport got ready to sleep.
    pub sleeps: u64,
    /// Those sleeps that were cut short by a timer, as the provider could not be trusted to wake.
    pub back_offs: u64,
    /// Bytes of messages, reads and writes that evfab copied into or out of the frames of a
    /// connectionless fabric. Large messages add nothing, and on other fabrics nothing does.
    pub bytes_copied: u64,
}
