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

    /// The tag and the buffer of a single message, or `None` for a batch. The buffer now holds
    /// the credit.
    pub fn into_message(self) -> Option<(u64, Buffer)> {
        Some((self.tag?, self.buffer))
    }
}
