//! The buffers for a node's own share, which skips the network.

use std::task::{Context, Poll};

use evfab_api::{Buffer, Part, Parts, Pool, Time};

use super::Sending;
use crate::builder::Builder;
use crate::{Sink, Stats};

/// The way of a node's own share to its builder, past the network.
pub(crate) struct LocalShare {
    pub(super) pool: Pool,
    pub(super) rank: usize,
    pub(super) credits: usize,
}

impl LocalShare {
    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    pub(crate) fn hand_over(
        &self,
        builder: &mut Builder<impl Sink>,
        block: u64,
        mut message: Parts,
        stats: &mut Stats,
        now: Time,
    ) -> Sending {
        if builder.held(self.rank) >= self.credits {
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
        builder.insert(self.rank, block, buffer, stats, now);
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
