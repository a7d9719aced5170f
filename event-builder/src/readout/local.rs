//! The buffers for a node's own share, which skips the network.

use std::task::{Context, Poll};

use evfab_api::{Buffer, Part, Parts, Pool, Time};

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
    fn credit(&self, builder: &Builder<impl Sink>) -> usize {
        self.credits.saturating_sub(builder.held(self.source))
    }

    /// What is left for messages that are not full, which a sink may keep like any other.
    pub(crate) fn spare_credit(&self, builder: &Builder<impl Sink>) -> usize {
        self.credit(builder).saturating_sub(builder.kept())
    }

    pub(crate) fn hand_over(
        &self,
        builder: &mut Builder<impl Sink>,
        cover: &Cover,
        mut message: Parts,
        stats: &mut Stats,
        now: Time,
    ) -> Sending {
        if self.credit(builder) == 0 {
            return Sending::Stalled(message);
        }
        // A bare payload comes behind its header, in a buffer that has room for it.
        let has_room = |first: &Part| matches!(first, Part::Buffer(buffer) if buffer.capacity() >= message.total_len());
        let first = message.first().is_some_and(has_room).then(|| {
            message.rotate_left(1);
            message.pop()
        });
        let buffer = if let Some(Some(Part::Buffer(buffer))) = first {
            copy_into(buffer, &message)
        } else if let Poll::Ready(buffer) =
            self.pool.poll_take(&mut Context::from_waker(builder.waker()))
        {
            copy_into(buffer, &message)
        } else {
            return Sending::Stalled(message);
        };
        builder.insert(self.source, cover, buffer, stats, now);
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
