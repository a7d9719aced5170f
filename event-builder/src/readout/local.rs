//! The buffers for a node's own share, which skips the network.

use std::task::{Context, Poll};

use evfab_api::{Buffer, Part, Parts, Pool};

use super::Sending;
use crate::builder::{Builder, Cover};
use crate::{Sink, Stats};

/// The way of a node's own share to its builder, past the network.
pub(crate) struct LocalShare {
    pub(super) pool: Pool,
    /// The node's index among the sources.
    pub(super) source: usize,
    pub(super) credits: usize,
}

impl LocalShare {
    pub(crate) fn has_room(&self, builder: &Builder<impl Sink>) -> bool {
        builder.held(self.source) < self.credits
    }

    pub(crate) fn hand_over(
        &self,
        builder: &mut Builder<impl Sink>,
        cover: &Cover,
        mut message: Parts,
        stats: &mut Stats,
    ) -> Sending {
        if !self.has_room(builder) {
            return Sending::Stalled(message);
        }
        let buffer = if matches!(message[..], [Part::Buffer(_)])
            && let Some(Part::Buffer(buffer)) = message.pop()
        {
            buffer
        } else if let Poll::Ready(buffer) =
            self.pool.poll_take(&mut Context::from_waker(builder.waker()))
        {
            copy_into(buffer, &message)
        } else {
            return Sending::Stalled(message);
        };
        builder.insert(self.source, cover, buffer, stats);
        Sending::Sent
    }
}

/// Shared memory lends no `&[u8]`, so the builder needs a copy of it.
fn copy_into(mut buffer: Buffer, message: &Parts) -> Buffer {
    for part in message.iter() {
        let start = buffer.len();
        buffer.set_len(start + part.len());
        match part {
            Part::Buffer(part) => buffer[start..].copy_from_slice(part),
            // The range is the slice's own, so this cannot fail.
            Part::Slice(part) => drop(part.read_at(0, &mut buffer[start..])),
            _ => {}
        }
    }
    buffer
}
