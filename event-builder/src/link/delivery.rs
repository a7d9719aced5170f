//! Received messages, still in their buffer.

use evfab_api::Buffer;

use super::frame::split_batch;

/// What one frame brought: a message, or a batch of small ones, in the buffer that received it.
///
/// It holds one of the peer's credits until it is dropped, on any thread.
#[derive(Debug)]
pub struct Delivery {
    pub(super) buffer: Buffer,
    /// `None` for a batch.
    pub(super) tag: Option<u64>,
}

impl Delivery {
    /// The tag of a message that was [sent](super::Link::send), or `None` for a batch.
    pub fn tag(&self) -> Option<u64> {
        self.tag
    }

    /// Its messages, in order and without a copy.
    #[inline]
    pub fn messages(&self) -> impl Iterator<Item = &[u8]> {
        let (mut single, mut batch) = match self.tag {
            Some(_) => (Some(&self.buffer[..]), &[][..]),
            None => (None, &self.buffer[..]),
        };
        std::iter::from_fn(move || {
            let Some((message, rest)) = split_batch(batch) else { return single.take() };
            batch = rest;
            Some(message)
        })
    }

    pub(crate) fn into_frame(self) -> (Option<u64>, Buffer) {
        (self.tag, self.buffer)
    }

    /// The tag and the buffer of a single message, which now holds the credit. A batch comes back
    /// as the error.
    pub fn into_message(self) -> Result<(u64, Buffer), Self> {
        match self.tag {
            Some(tag) => Ok((tag, self.buffer)),
            None => Err(self),
        }
    }
}
