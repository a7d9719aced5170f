//! Channels over a connectionless fabric (`FI_EP_RDM`).
//!
//! [`Connectionless`] is a [`Provider`](super::Provider) made of evfab's own protocol: handshake,
//! order, credits, RMA and large messages. It does no I/O and reads no clock by itself. A backend
//! gives it those by implementing [`Fabric`], as libfabric's and the simulator's do.
//!
//! A channel has three ways to its peer:
//!
//! - A *control socket*, which is a TCP connection. It carries the handshake, and its end shows that
//!   the peer has gone.
//! - *Frames*, which are short messages of the fabric. What travels in them is copied.
//! - For large messages, which are not copied: *tagged* messages on a second endpoint, or, within
//!   one host, *pulls* from the sender's memory.

mod channels;
mod control_message;
mod control_sockets;
mod endpoints;
#[allow(unsafe_code)]
mod fabric;
mod flow;
mod frame;
mod handshake;
mod listening;
mod progress;
#[allow(unsafe_code)]
mod provider_impl;
mod regions;
mod settings;
mod tagged;
#[allow(unsafe_code)]
mod user_memory;

use std::collections::BTreeMap;

use self::channels::Channels;
pub use self::control_message::MAX_NAME;
use self::control_sockets::Sockets;
pub use self::control_sockets::{ControlSockets, Ready};
use self::endpoints::Endpoints;
pub use self::endpoints::Sender;
pub use self::fabric::{
    Arrival, Fabric, FrameEndpoint, Lease, MAX_PULLED_SEGMENTS, MAX_TAGGED_OPERATIONS, PeerMemory,
    TaggedEndpoint,
};
use self::frame::Mark;
pub use self::settings::{AddressRemoval, Settings};
use crate::{Capabilities, HandleId, Time};

/// A [`Provider`](super::Provider) of channels over the connectionless fabric `F`.
#[derive(derive_more::Debug)]
#[debug("Connectionless({})", self.settings.info)]
pub struct Connectionless<F: Fabric> {
    channels: Channels,
    endpoints: Endpoints<F>,
    sockets: Sockets,
    /// Channels whose buffers the fabric never gave back.
    unclosed: Vec<HandleId>,
    /// The socket of each request that the application has not answered.
    requests: BTreeMap<u64, usize>,
    last_request: u64,
    /// The coarse time at which the sockets were last read, if they need not be read before its end.
    sockets_read: Option<Time>,
    /// The coarse time of the last look for callers who never spoke.
    strangers_checked: Time,
    /// The time that the fabric was last told to wake at.
    alarm: Time,
    /// When to look for tagged sends that get no further.
    stall_check: Time,
    settings: Settings,
    /// Comes last, as it outlives its endpoints.
    fabric: F,
}

impl<F: Fabric> Connectionless<F> {
    /// A provider with no channel yet. It adds the protocol's capabilities and limits to
    /// [`Settings::info`].
    pub fn new(mut fabric: F, mut settings: Settings) -> Self {
        let info = &mut settings.info;
        info.capabilities |= Capabilities::RMA
            | Capabilities::BACK_PRESSURE
            | Capabilities::REJECT_DATA
            | Capabilities::EMPTY_REJECT;
        info.limits.connect_data = control_message::MAX_DATA;
        info.limits.inject_size = 0;
        info.limits.channels = Mark::INDICES;
        info.limits.receive_depth = info.limits.receive_depth.min(flow::MAX_RECEIVES);
        info.limits.regions = regions::Regions::LIMIT;
        settings.frame_size = settings.frame_size.max(Settings::SHORTEST_FRAME);
        Self {
            channels: Channels::new(fabric.random()),
            endpoints: Endpoints::new(&settings),
            sockets: Sockets::default(),
            unclosed: Vec::new(),
            requests: BTreeMap::new(),
            last_request: 0,
            sockets_read: None,
            strangers_checked: Time::ZERO,
            alarm: Time::ZERO,
            stall_check: Time::NEVER,
            settings,
            fabric,
        }
    }
}
