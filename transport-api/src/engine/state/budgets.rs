//! The limit on operations in flight that all channels share.

use std::collections::VecDeque;

use crate::{HandleId, Queue};

pub(crate) struct Budgets {
    pub(crate) send: Budget,
    pub(crate) receive: Budget,
}

impl Budgets {
    pub(crate) fn new(in_flight: usize) -> Self {
        Self { send: Budget::new(in_flight / 2), receive: Budget::new(in_flight / 2) }
    }

    #[inline]
    pub(crate) fn of(&mut self, queue: Queue) -> &mut Budget {
        match queue {
            Queue::Send => &mut self.send,
            Queue::Receive => &mut self.receive,
        }
    }
}

/// The share of the completion queue that one direction of all channels may use.
pub(crate) struct Budget {
    size: usize,
    used: usize,
    /// Channels that were refused because it was spent.
    waiting: VecDeque<HandleId>,
}

impl Budget {
    fn new(size: usize) -> Self {
        Self { size, used: 0, waiting: VecDeque::new() }
    }

    #[inline]
    pub(crate) fn free(&self) -> usize {
        self.size.saturating_sub(self.used)
    }

    #[inline]
    pub(crate) fn is_spent(&self) -> bool {
        self.used >= self.size
    }

    /// Injected messages stay charged until a later send completes, which may be never. Keeping
    /// them to half means that a spent budget always has completions to come.
    #[inline]
    pub(crate) fn is_half_free(&self) -> bool {
        self.used < self.size / 2
    }

    #[inline]
    pub(crate) fn charge(&mut self, operations: usize) {
        self.used += operations;
    }

    /// Returns whether channels wait for it.
    #[inline]
    pub(crate) fn refund(&mut self, operations: usize) -> bool {
        self.used -= operations;
        !self.waiting.is_empty()
    }

    pub(crate) fn add_waiting(&mut self, channel: HandleId) {
        self.waiting.push_back(channel);
    }

    pub(crate) fn next_waiting(&mut self) -> Option<HandleId> {
        self.waiting.pop_front()
    }

    pub(crate) fn has_room_for_waiting(&self) -> bool {
        self.free() > 0 && !self.waiting.is_empty()
    }
}
