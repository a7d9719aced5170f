//! The traffic of a channel or of a transport.

use evfab_api::Counters;

use super::channel::evfab_channel;
use super::evfab_transport;
use crate::boundary::{self, guard};
use crate::error::evfab_status;

/// Traffic. Messages and bytes count operations that ended well.
#[repr(C)]
#[derive(Debug)]
pub struct evfab_counters {
    /// Set by EVFAB_INIT.
    pub struct_size: usize,
    /// Messages sent.
    pub messages_sent: u64,
    /// Messages received.
    pub messages_received: u64,
    /// Bytes in the messages sent.
    pub bytes_sent: u64,
    /// Bytes in the messages received.
    pub bytes_received: u64,
    /// Messages that arrived after evfab_close and found no receive.
    pub messages_discarded: u64,
    /// Bytes written to peers.
    pub bytes_written: u64,
    /// Bytes read from peers.
    pub bytes_read: u64,
    /// Operations that ended with an error.
    pub failed_operations: u64,
    /// Operations refused with EVFAB_QUEUE_FULL.
    pub stalls: u64,
    /// Sends, writes and reads that have not ended.
    pub sends_in_flight: u64,
    /// Receives that have not ended.
    pub receives_posted: u64,
}

impl From<Counters> for evfab_counters {
    fn from(counters: Counters) -> Self {
        Self {
            struct_size: 0,
            messages_sent: counters.messages_sent,
            messages_received: counters.messages_received,
            bytes_sent: counters.bytes_sent,
            bytes_received: counters.bytes_received,
            messages_discarded: counters.messages_discarded,
            bytes_written: counters.bytes_written,
            bytes_read: counters.bytes_read,
            failed_operations: counters.failed_operations,
            stalls: counters.stalls,
            sends_in_flight: counters.sends_in_flight,
            receives_posted: counters.receives_posted,
        }
    }
}

/// Fills `out`, which you have made with EVFAB_INIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_channel_counters(
    channel: Option<&evfab_channel>,
    out: *mut evfab_counters,
) -> evfab_status {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        boundary::write_struct(out, &evfab_channel::here(channel)?.channel.counters().into())
    })
}

/// The sum over all channels, closed ones included. It fills `out`, which you have made with EVFAB_INIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_transport_counters(
    transport: Option<&evfab_transport>,
    out: *mut evfab_counters,
) -> evfab_status {
    guard(|| {
        let traffic = evfab_transport::here(transport)?.erased.counters().traffic;
        // SAFETY: the header's terms.
        unsafe { boundary::write_struct(out, &traffic.into()) }
    })
}
