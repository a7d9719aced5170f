//! A received message, and a frame of them that waits to be taken.

use std::ops::Deref;

use bytes::{Buf, Bytes};

use crate::link::Delivery;

/// One message of a link, still in the buffer that received it. It derefs to its bytes.
///
/// That buffer is one of the peer's credits until all its messages are dropped. So copy what you
/// keep for long, or the peer stalls.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    tag: Option<u64>,
    bytes: Bytes,
}

impl Message {
    /// The tag of a message that was sent, or `None` for one that was pushed.
    pub fn tag(&self) -> Option<u64> {
        self.tag
    }

    /// Its bytes, without a copy. They go on holding the credit.
    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// What is left of a delivery. It has at least one message.
#[derive(Debug)]
pub(super) struct Arrival {
    tag: Option<u64>,
    rest: Bytes,
}

impl Arrival {
    pub(super) fn new(delivery: Delivery) -> Option<Self> {
        let (tag, buffer) = delivery.into_frame();
        (tag.is_some() || !buffer.is_empty()).then(|| Self { tag, rest: buffer.into_bytes() })
    }

    /// The next message, and whether it was the last. The link has checked the lengths.
    pub(super) fn take(&mut self) -> (Message, bool) {
        let len =
            if self.tag.is_some() { self.rest.len() } else { self.rest.get_u32_le() as usize };
        let message = Message { tag: self.tag, bytes: self.rest.split_to(len) };
        (message, self.rest.is_empty())
    }
}
