//! How ids are cut into blocks.

use std::ops::Range;

use crate::Config;

/// Event ids stay below this, so that sums of them cannot overflow.
pub(crate) const EVENT_ID_LIMIT: u64 = 1 << 62;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) first_id: u64,
    /// The run ends before this id.
    pub(crate) end_id: u64,
    span: u64,
    /// The most fragments in a message.
    pub(crate) block_events: u64,
    pub(crate) checksums: bool,
    /// In LSEB's format, the ids in headers start over after this many blocks.
    id_period: u64,
}

impl Layout {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            first_id: config.first_id,
            end_id: config.events.unwrap_or(u64::MAX).min(EVENT_ID_LIMIT),
            span: config.block_span.unwrap_or(config.block_events as u64),
            block_events: config.block_events as u64,
            checksums: config.checksums,
            id_period: u64::MAX,
        }
    }

    pub(crate) fn of_lseb(config: &Config) -> Self {
        Self { id_period: 2 * config.credits as u64 + 1, ..Self::new(config) }
    }

    pub(crate) fn span(&self) -> u64 {
        self.span
    }

    pub(crate) fn block_of(&self, id: u64) -> u64 {
        id.saturating_sub(self.first_id) / self.span
    }

    pub(crate) fn start_of(&self, block: u64) -> u64 {
        block.saturating_mul(self.span).saturating_add(self.first_id).min(EVENT_ID_LIMIT)
    }

    /// The start of the block that lies `blocks` after the one that has `id`.
    pub(crate) fn blocks_after(&self, id: u64, blocks: u64) -> u64 {
        self.start_of(self.block_of(id).saturating_add(blocks))
    }

    /// The ids of the run from `id` to the end of its block.
    pub(crate) fn rest_of_block(&self, id: u64) -> Range<u64> {
        id..self.blocks_after(id, 1).min(self.end_id)
    }

    /// Whether it lies in fewer blocks than there are builders, so that only theirs are told of it.
    pub(crate) fn is_short_gap(&self, gap: &Range<u64>, builders: usize) -> bool {
        self.block_of(gap.end - 1) - self.block_of(gap.start) + 1 < builders as u64
    }

    /// How much lower than `id` the id in its header is.
    pub(crate) fn wire_offset(&self, id: u64) -> u64 {
        let block = self.block_of(id);
        self.start_of(block) - self.start_of(block % self.id_period)
    }
}
