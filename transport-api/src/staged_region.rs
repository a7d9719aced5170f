//! Memory that cannot be registered, copied through a pool.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::cause;
use crate::memory::{Buffer, Pool, SharedMemory, check_range};
use crate::{Channel, Error, Step};

/// A way to send and receive memory that cannot be registered, such as a card's `/dev/mem`
/// mapping. **It copies** every byte through the registered buffers of a pool, and counts them.
#[derive(Debug)]
pub struct StagedRegion {
    memory: SharedMemory,
    pool: Pool,
    copied: AtomicU64,
}

impl StagedRegion {
    /// Stages `memory` through `pool`, whose buffer size bounds each message.
    pub fn new(memory: SharedMemory, pool: Pool) -> Self {
        tracing::info!(size = memory.size(), "staging memory: every byte will be copied");
        Self { memory, pool, copied: AtomicU64::new(0) }
    }

    /// Copies `range` into a buffer, which any operation can then take.
    pub fn copy_out(&self, range: Range<usize>) -> Result<Buffer, Error> {
        check_range(&range, self.memory.size())?;
        let (len, capacity) = (range.len(), self.pool.buffer_size());
        if len > capacity {
            return Err(cause::COPY_TOO_LONG.at(Step::Send).sizes(len, capacity));
        }
        let mut buffer = self.take(Step::Send)?;
        buffer.set_len(len);
        self.memory.read_at(range.start, &mut buffer)?;
        self.copied.fetch_add(len as u64, Relaxed);
        Ok(buffer)
    }

    /// Copies `range` and sends it as one message. The memory is free again at once.
    pub fn send_copy(
        &self,
        channel: &(impl Channel + ?Sized),
        range: Range<usize>,
        token: u64,
    ) -> Result<(), Error> {
        Ok(channel.send(self.copy_out(range)?, token)?)
    }

    /// Posts one of the pool's buffers. Pass what it receives to [`copy_in`](Self::copy_in).
    pub fn receive(&self, channel: &(impl Channel + ?Sized), token: u64) -> Result<(), Error> {
        Ok(channel.receive(self.take(Step::Receive)?, token)?)
    }

    /// Copies a received message to `offset`.
    pub fn copy_in(&self, offset: usize, message: &[u8]) -> Result<(), Error> {
        self.memory.write_at(offset, message)?;
        self.copied.fetch_add(message.len() as u64, Relaxed);
        Ok(())
    }

    /// The bytes copied so far, in both directions.
    pub fn bytes_copied(&self) -> u64 {
        self.copied.load(Relaxed)
    }

    fn take(&self, step: Step) -> Result<Buffer, Error> {
        self.pool.take().ok_or(cause::POOL_EMPTY.at(step))
    }
}
