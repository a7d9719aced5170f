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
    /// How many are free, less one. A refund that ends its being spent then carries.
    spare: isize,
    /// `spare` when half is used.
    half: isize,
    /// Channels that were refused because it was spent.
    waiting: VecDeque<HandleId>,
}

impl Budget {
    fn new(size: usize) -> Self {
        Self {
            spare: size as isize - 1,
            half: size.div_ceil(2) as isize - 1,
            waiting: VecDeque::new(),
        }
    }

    #[inline]
    pub(crate) fn free(&self) -> usize {
        (self.spare + 1).max(0) as usize
    }

    #[inline]
    pub(crate) fn is_spent(&self) -> bool {
        self.spare < 0
    }

    /// Injected messages stay charged until a later send completes, which may be never. Keeping
    /// them to half means that a spent budget always has completions to come.
    #[inline]
    pub(crate) fn is_half_free(&self) -> bool {
        self.spare > self.half
    }

    #[inline]
    pub(crate) fn charge(&mut self, operations: usize) {
        self.spare -= operations as isize;
    }

    /// Returns whether this ends its being spent while channels wait. From then on,
    /// `has_room_for_waiting` keeps them in mind.
    #[inline]
    pub(crate) fn refund(&mut self, operations: usize) -> bool {
        let (spare, reopened) = (self.spare as usize).overflowing_add(operations);
        self.spare = spare as isize;
        if !reopened {
            return false;
        }
        std::hint::cold_path();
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
