//! What one source has sent to this builder, and that is not closed yet.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::block::{Message, Share};
use super::quorum::Word;
use crate::Config;

/// Gaps that no longer matter are looked for whenever there are this many more.
const GAPS_PER_SWEEP: usize = 64;

pub(super) struct Stream {
    pub(super) rank: usize,
    /// Its longest fragment.
    pub(super) longest: usize,
    is_sparse: bool,
    /// Ascending, as are the gaps.
    messages: VecDeque<Arc<Message>>,
    gaps: VecDeque<Range<u64>>,
}

impl Stream {
    pub(super) fn new(config: &Config, rank: usize) -> Self {
        Self {
            rank,
            longest: config.fragment_size_of(rank),
            is_sparse: config.sparse.contains(&rank),
            messages: VecDeque::new(),
            gaps: VecDeque::new(),
        }
    }

    pub(super) fn reset(&mut self) {
        self.messages.clear();
        self.gaps.clear();
    }

    pub(super) fn held(&self) -> usize {
        self.messages.len()
    }

    pub(super) fn held_below(&self, id: u64) -> usize {
        self.messages.partition_point(|message| message.index.covered.end <= id)
    }

    /// The first id that its messages cover.
    pub(super) fn start(&self) -> u64 {
        self.messages.front().map_or(u64::MAX, |message| message.index.covered.start)
    }

    /// The id after the last that its messages cover.
    pub(super) fn end(&self) -> u64 {
        self.messages.back().map_or(0, |message| message.index.covered.end)
    }

    pub(super) fn push(&mut self, message: Message) {
        self.messages.push_back(Arc::new(message));
    }

    /// A gap matters while it meets the ids that the builder `holds`, or those from `passed` on.
    pub(super) fn push_gap(&mut self, ids: Range<u64>, holds: Range<u64>, passed: u64) {
        // A source that has restarted may say the same again.
        while self.gaps.pop_back_if(|last| last.start >= ids.start).is_some() {}
        match self.gaps.back_mut() {
            Some(last) if last.end >= ids.start => last.end = last.end.max(ids.end),
            _ => self.gaps.push_back(ids),
        }
        if self.gaps.len().is_multiple_of(GAPS_PER_SWEEP) {
            let is_held = |gap: &Range<u64>| gap.start < holds.end && gap.end > holds.start;
            self.gaps.retain(|gap| gap.end > passed || is_held(gap));
        }
    }

    /// The source's word on `id`, and the id before which that holds.
    pub(super) fn word_on(&mut self, id: u64, ended_at: Option<u64>) -> (Word, u64) {
        let next_message = self.start();
        if let Some(message) = self.messages.front().filter(|_| next_message <= id) {
            return (Word::Here, message.index.covered.end);
        }
        while self.gaps.pop_front_if(|gap| gap.end <= id).is_some() {}
        let after_end = ended_at.unwrap_or(u64::MAX)..u64::MAX;
        let gap = self.gaps.front().filter(|gap| gap.start < after_end.start).unwrap_or(&after_end);
        match gap.start <= id {
            true => (Word::Nothing, gap.end.min(next_message)),
            false => (Word::Unheard, gap.start.min(next_message)),
        }
    }

    /// The part of its first message that covers `ids`.
    pub(super) fn take_share(&mut self, ids: &Range<u64>) -> Option<Share> {
        let used_up = self.messages.pop_front_if(|message| message.index.covered.end <= ids.end);
        let message = used_up.or_else(|| self.messages.front().cloned())?;
        let positions = message.index.count_below(ids.start)..message.index.count_below(ids.end);
        Some(Share { source: self.rank, is_sparse: self.is_sparse, message, positions })
    }
}
