//! Full queues, and the events that say when there is room again.

use std::collections::VecDeque;
use std::time::Duration;

use super::Core;
use super::channel::Stall;
use super::timers::Purpose;
use crate::error::cause;
use crate::provider::Provider;
use crate::{Error, EventKind, HandleId, Queue, Step};

const FIRST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Fruitless retries after which a channel fails. Their pauses add up to about 5 seconds.
const MAX_RETRIES: u32 = 60;

/// The share of the completion queue that one direction of all channels may use.
pub(super) struct Budget {
    size: usize,
    used: usize,
    /// Channels that were refused because it was spent.
    line: VecDeque<HandleId>,
}

impl Budget {
    pub(super) fn new(size: usize) -> Self {
        Self { size, used: 0, line: VecDeque::new() }
    }

    #[inline]
    pub(super) fn free(&self) -> usize {
        self.size.saturating_sub(self.used)
    }

    #[inline]
    pub(super) fn is_spent(&self) -> bool {
        self.used >= self.size
    }

    /// Injected messages stay charged until a later send completes, which may be never. Keeping
    /// them to half means that a spent budget always has completions to come.
    #[inline]
    pub(super) fn is_half_free(&self) -> bool {
        self.used < self.size / 2
    }

    #[inline]
    pub(super) fn charge(&mut self, operations: usize) {
        self.used += operations;
    }

    /// Returns whether channels wait in line for it.
    #[inline]
    pub(super) fn refund(&mut self, operations: usize) -> bool {
        self.used -= operations;
        !self.line.is_empty()
    }
}

impl<P: Provider> Core<P> {
    #[inline]
    fn budget(&mut self, queue: Queue) -> &mut Budget {
        match queue {
            Queue::Send => &mut self.send_budget,
            Queue::Receive => &mut self.receive_budget,
        }
    }

    #[inline]
    pub(super) fn refund(&mut self, queue: Queue, operations: usize) {
        self.chores |= self.budget(queue).refund(operations);
    }

    /// Notes that the user is owed a `Room` event.
    #[cold]
    pub(super) fn queue_full(&mut self, index: usize, queue: Queue, step: Step) -> Error {
        let channel = &mut self.channels[index];
        channel.counters.stalls += 1;
        channel.queue(queue).wants_room = true;
        channel.needs_tending = true;
        tracing::trace!(channel = ?channel.id, peer = ?channel.peer, ?queue, "queue full");
        let error = cause::QUEUE_FULL.at(step).with_peer(channel.peer);
        self.join_line_if_spent(index, queue);
        error
    }

    fn join_line_if_spent(&mut self, index: usize, queue: Queue) -> bool {
        let spent = self.budget(queue).is_spent();
        let channel = &mut self.channels[index];
        if spent && !std::mem::replace(&mut channel.queue(queue).in_line, true) {
            let id = channel.id;
            self.budget(queue).line.push_back(id);
        }
        spent
    }

    /// Emits the `Room` event that is owed, if there is room.
    pub(super) fn announce_room(&mut self, index: usize, queue: Queue) {
        let channel = &mut self.channels[index];
        let depth = match queue {
            Queue::Send => self.limits.send_depth,
            Queue::Receive => self.limits.receive_depth,
        };
        let allowed = channel.takes(queue);
        let ops = channel.queue(queue);
        ops.wants_room &= allowed;
        if ops.wants_room && ops.len() < depth && !self.join_line_if_spent(index, queue) {
            self.channels[index].queue(queue).wants_room = false;
            self.emit(index, EventKind::Room(queue));
        }
    }

    /// Tells as many channels in line as the budgets have room for.
    pub(super) fn announce_shared_room(&mut self) {
        for queue in [Queue::Send, Queue::Receive] {
            // A channel that has closed since takes no turn: with no event, the caller may sleep.
            let enough = self.events.len() + self.budget(queue).free();
            while self.events.len() < enough {
                let Some(id) = self.budget(queue).line.pop_front() else { break };
                if let Some(index) = self.find(id) {
                    self.channels[index].queue(queue).in_line = false;
                    self.announce_room(index, queue);
                }
            }
            let budget = self.budget(queue);
            self.chores |= budget.free() > 0 && !budget.line.is_empty();
        }
    }

    /// After `EAGAIN` no completion is sure to come, so a timer has the channel tended.
    pub(super) fn retry_later(&mut self, index: usize) {
        let channel = &mut self.channels[index];
        channel.needs_tending = true;
        if channel.retry.is_some() {
            return;
        }
        let progress = channel.progress();
        if channel.stall.progress != progress {
            channel.stall = Stall { retries: 0, progress };
        }
        let pause = (FIRST_PAUSE * (1 << channel.stall.retries.min(16))).min(LONGEST_PAUSE);
        self.channels[index].retry = Some(self.start_timer(pause, Purpose::Retry(index)));
    }

    pub(super) fn on_retry_due(&mut self, index: usize) {
        let channel = &mut self.channels[index];
        channel.stall.retries = channel.stall.retries.saturating_add(1);
        // With sends in flight, `EAGAIN` is ordinary back-pressure and may last.
        let hopeless = channel.stall.retries > MAX_RETRIES
            && channel.stall.progress == channel.progress()
            && channel.sends.is_empty();
        if hopeless {
            self.tear_down(index, Err(cause::STUCK.at(Step::Connected)));
        } else {
            self.tend(index);
        }
    }
}
