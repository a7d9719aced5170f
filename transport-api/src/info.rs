//! A transport's limits and capabilities.

use std::net::IpAddr;

bitflags::bitflags! {
    /// What a backend can do beyond the contract's common ground.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Capabilities: u64 {
        /// RMA reads and writes, as initiator and as target.
        const RMA = 1;
        /// [`Transport::wait_fd`](crate::Transport::wait_fd) gives a descriptor.
        const WAIT_FD = 1 << 1;
        /// The provider itself ends a sleep. Without this, a sleeping transport looks for work on
        /// a timer, at most 10 ms apart.
        const PROVIDER_WAKES = 1 << 2;
        /// A receiver that posts no receives stalls its sender. Without this, the receiver's
        /// provider buffers such messages without bound.
        const BACK_PRESSURE = 1 << 3;
        /// The data of a rejection reaches the connecting side.
        const REJECT_DATA = 1 << 4;
        /// A rejection without data is told apart from a port with no listener.
        const EMPTY_REJECT = 1 << 5;
        /// `Deregistered` also waits for every RMA that had begun. Without this, one may finish after
        /// the event, and the memory stays mapped until the channels of that time have closed.
        const FINAL_DEREGISTRATION = 1 << 6;
    }
}

/// Sizes and counts past which a transport refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes in one message, read or write.
    pub message_size: usize,
    /// Bytes of connect, accept or reject data.
    pub connect_data: usize,
    /// Parts in one operation.
    pub parts: usize,
    /// Sends, writes and reads in flight on one channel.
    pub send_depth: usize,
    /// Receives posted on one channel.
    pub receive_depth: usize,
    /// Operations in flight on all channels together: half for sending, half for receiving.
    pub in_flight: usize,
    /// Messages up to this size are copied when posted, so their buffers come back sooner.
    pub inject_size: usize,
    /// Channels at one time.
    pub channels: usize,
    /// Registered regions at one time.
    pub regions: usize,
}

impl Default for Limits {
    /// The most that evfab itself handles. Backends lower these.
    fn default() -> Self {
        Self {
            message_size: 1 << 30,
            connect_data: 256,
            parts: crate::Parts::MAX,
            send_depth: 1 << 16,
            receive_depth: 1 << 16,
            in_flight: 1 << 22,
            inject_size: 0,
            channels: 1 << 20,
            regions: 1 << 20,
        }
    }
}

/// What a transport runs on, and what it can do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("fi_info"))]
pub struct TransportInfo {
    /// The backend as the command line spells it, such as `sim`, `tcp` or `verbs`.
    pub backend: String,
    /// The version of the library underneath, as major and minor number.
    pub version: Option<(u32, u32)>,
    /// The device or interface, if the transport is tied to one.
    pub device: Option<String>,
    /// The address for a run on this host alone: loopback, where the fabric has one.
    pub local_ip: IpAddr,
    /// Sizes and counts.
    pub limits: Limits,
    /// Optional abilities.
    pub capabilities: Capabilities,
}

impl TransportInfo {
    /// For backends and mocks: default limits and no capabilities.
    pub fn new(backend: impl Into<String>, local_ip: IpAddr) -> Self {
        Self {
            backend: backend.into(),
            version: None,
            device: None,
            local_ip,
            limits: Limits::default(),
            capabilities: Capabilities::empty(),
        }
    }
}

impl std::fmt::Display for TransportInfo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.backend)?;
        if let Some((major, minor)) = self.version {
            write!(f, " {major}.{minor}")?;
        }
        self.device.iter().try_for_each(|device| write!(f, " on {device}"))
    }
}
