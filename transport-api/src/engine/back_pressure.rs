//! Full queues, and the events that say when there is room again.

use std::time::Duration;

use super::Core;
use super::state::channel::Stall;
use super::state::timers::Purpose;
use crate::error::cause;
use crate::provider::Provider;
use crate::{Error, EventKind, Queue, Step};

const FIRST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Fruitless retries after which a channel fails. Their pauses add up to about 5 seconds.
const MAX_RETRIES: u32 = 60;

impl<P: Provider> Core<P> {
    #[inline]
    pub(super) fn refund(&mut self, queue: Queue, operations: usize) {
        self.schedule.defer_if(self.budgets.of(queue).refund(operations));
    }

    /// Notes that the user is owed a `Room` event.
    #[cold]
    pub(super) fn queue_full(&mut self, index: usize, queue: Queue, step: Step) -> Error {
        let channel = &mut self.channels[index];
        channel.counters.stalls += 1;
        channel.queue(queue).wants_room = true;
        channel.set_needs_advance(true);
        tracing::trace!(channel = ?channel.id, peer = ?channel.peer, ?queue, "queue full");
        let error = cause::QUEUE_FULL.at(step).with_peer(channel.peer);
        self.await_budget_if_spent(index, queue);
        error
    }

    fn await_budget_if_spent(&mut self, index: usize, queue: Queue) -> bool {
        let spent = self.budgets.of(queue).is_spent();
        let channel = &mut self.channels[index];
        if spent && !std::mem::replace(&mut channel.queue(queue).awaits_budget, true) {
            self.budgets.of(queue).add_waiting(channel.id);
        }
        spent
    }

    /// Emits the `Room` event that is owed, if there is room.
    pub(super) fn announce_room(&mut self, index: usize, queue: Queue) {
        let channel = &mut self.channels[index];
        let depth = match queue {
            Queue::Send => self.properties.limits.send_depth,
            Queue::Receive => self.properties.limits.receive_depth,
        };
        let allowed = channel.takes(queue);
        let ops = channel.queue(queue);
        ops.wants_room &= allowed;
        if ops.wants_room && ops.len() < depth && !self.await_budget_if_spent(index, queue) {
            self.channels[index].queue(queue).wants_room = false;
            self.emit(index, EventKind::Room(queue));
        }
    }

    /// Tells as many waiting channels as the budgets have room for.
    pub(super) fn announce_shared_room(&mut self) {
        for queue in [Queue::Send, Queue::Receive] {
            // A channel that has closed since takes no turn: with no event, the caller may sleep.
            let enough = self.events.len() + self.budgets.of(queue).free();
            while self.events.len() < enough {
                let Some(id) = self.budgets.of(queue).next_waiting() else { break };
                if let Some(index) = self.channels.find(id) {
                    self.channels[index].queue(queue).awaits_budget = false;
                    self.announce_room(index, queue);
                }
            }
            self.schedule.defer_if(self.budgets.of(queue).has_room_for_waiting());
        }
    }

    /// After `EAGAIN` no completion is sure to come, so a timer has the channel advanced.
    pub(super) fn retry_later(&mut self, index: usize) {
        let channel = &mut self.channels[index];
        channel.set_needs_advance(true);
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
            self.advance(index);
        }
    }
}
