//! What the protocol has to know of a fabric.

use std::time::Duration;

use crate::TransportInfo;
use crate::provider::Quirks;

/// When an address may leave an endpoint's address vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AddressRemoval {
    /// As soon as no channel uses it, and no frame to it is in flight.
    WhenUnused,
    /// Likewise, but only if the endpoint has taken a frame for it.
    OnceReached,
    /// Only when the endpoint closes.
    Never,
}

/// The sizes and limits of a [`Fabric`](super::Fabric).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// What the transport reports.
    pub info: TransportInfo,
    /// What the engine must make up for.
    pub quirks: Quirks,
    /// Both ends of a channel must have the same text here. It has at most
    /// [`MAX_NAME`](super::MAX_NAME) bytes.
    pub name: String,
    /// Bytes in the largest frame that is sent: at least [`SHORTEST_FRAME`](Self::SHORTEST_FRAME).
    pub frame_size: usize,
    /// The peers that an endpoint can have in its life. Another endpoint opens after that.
    pub peers: Option<usize>,
    /// When an address may be removed.
    pub address_removal: AddressRemoval,
    /// Messages of more bytes than this are pulled or tagged, where the fabric can do either.
    pub zero_copy_above: usize,
    /// How long large messages go in frames after tagged ones have failed.
    pub pause_after_failure: Duration,
}

impl Settings {
    /// The least that a fabric must carry in one frame.
    pub const SHORTEST_FRAME: usize = 256;

    /// Bytes of each frame that are the protocol's own.
    pub const HEADER: usize = super::frame::Header::LEN;

    /// For a fabric with no limit on peers, on which a message of over two frames is large.
    pub fn new(info: TransportInfo, name: impl Into<String>, frame_size: usize) -> Self {
        Self {
            info,
            quirks: Quirks::empty(),
            name: name.into(),
            frame_size,
            peers: None,
            address_removal: AddressRemoval::WhenUnused,
            zero_copy_above: 2 * frame_size.saturating_sub(Self::HEADER),
            pause_after_failure: Duration::from_millis(250),
        }
    }
}
