//! Turns completion queue entries into events.

use super::Core;
use super::event_slot::EventSlot;
use super::state::channel::Phase;
use super::state::local_addresses::may_be_local;
use super::state::op_queue::{Op, Outcome, Payload, queue_to_ask};
use crate::error::cause;
use crate::provider::{Entry, OpId, Polled, Provider, errno};
use crate::{Completion, Error, ErrorKind, Event, EventKind, HandleId, Queue, RawError, Step};

impl<P: Provider> Core<P> {
    /// Reads the completion queue once, and returns whether it had anything.
    #[inline(always)]
    pub(super) fn read_completions(&mut self) -> bool {
        match self.provider.read_completions(&mut self.batch) {
            Polled::Empty => false,
            polled => self.on_polled(polled, None),
        }
    }

    /// Returns whether the completion queue had anything. Events may go straight to the `caller`,
    /// as long as none waits in `self.events`.
    #[inline(never)]
    pub(super) fn on_polled(&mut self, polled: Polled, caller: Option<&mut Vec<Event>>) -> bool {
        match polled {
            Polled::Empty => return false,
            Polled::Entries => self.process_batch(caller),
            Polled::Failed(op, raw) => self.on_op_failed(op, raw),
            Polled::Broken(raw) => {
                self.fail_all(self.properties.dialect.decode_completion(Step::Connected, raw));
                return false;
            }
        }
        true
    }

    /// Handles a batch of one usual entry, which is what a caller that waits for it sees. No event
    /// may wait in `self.events`.
    #[inline(always)]
    pub(super) fn complete_lone(&mut self, caller: &mut Vec<Event>) -> bool {
        let [Entry::Done { op, len }] = self.batch[..] else { return false };
        let handled = EventSlot::spare(caller).and_then(|slot| self.complete_usual(op, len, slot));
        handled.map(|()| self.batch.clear()).is_some()
    }

    #[inline(always)]
    fn process_batch(&mut self, mut caller: Option<&mut Vec<Event>>) {
        for position in 0..self.batch.len() {
            match self.batch[position] {
                Entry::Done { op, len } => {
                    let caller = caller.as_deref_mut().filter(|_| self.events.is_empty());
                    let slot = caller.map(EventSlot::make);
                    if slot.and_then(|slot| self.complete_usual(op, len, slot)).is_none() {
                        self.on_op_ended(op, Outcome::Done(len));
                    }
                }
                Entry::Notification { value, consumed } => self.on_notification(value, consumed),
            }
        }
        self.batch.clear();
    }

    /// The usual case in one piece: the oldest operation of a quiet channel has ended, and holds
    /// a plain buffer. `None` leaves everything to `on_op_ended`.
    #[inline(always)]
    fn complete_usual(&mut self, id: OpId, len: usize, slot: EventSlot<'_>) -> Option<()> {
        let channel = self.channels.get_mut(id.channel_index())?;
        if queue_to_ask(id) == Queue::Send {
            let sent = channel.sends.expected_buffer(id)?.contents().len;
            let (buffer, token, charge) = channel.sends.pop_expected(id);
            let kind = EventKind::Sent(Completion::new(buffer, token, Ok(())));
            slot.fill(Event::new(channel.id, channel.context, kind));
            channel.count_sent(sent);
            self.refund(Queue::Send, charge.into());
        } else {
            if len > channel.receives.expected_buffer(id)?.capacity() {
                return None;
            }
            let (mut buffer, token, _) = channel.receives.pop_expected(id);
            buffer.set_len(len);
            let kind = EventKind::Received(Completion::new(buffer, token, Ok(())));
            slot.fill(Event::new(channel.id, channel.context, kind));
            channel.count_received(len);
            self.refund(Queue::Receive, 1);
        }
        Some(())
    }

    #[inline(never)]
    fn on_notification(&mut self, value: u32, consumed: Option<OpId>) {
        self.events.push(Event::new(HandleId::TRANSPORT, 0, EventKind::Notified(value)));
        if let Some(op) = consumed {
            self.on_op_ended(op, Outcome::Consumed);
        }
    }

    #[inline(never)]
    fn on_op_ended(&mut self, id: OpId, outcome: Outcome) {
        let Some(index) = self.channels.owner_of(id) else { return };
        let Some(queue) = id.queue() else { return self.on_own_operation(index, id, Ok(())) };
        let channel = &mut self.channels[index];
        let ops = channel.queue(queue);
        let Some(op) = ops.pending(id) else { return };
        if queue == Queue::Receive
            && matches!(outcome, Outcome::Done(len) if len > op.payload.capacity())
        {
            return self.on_op_failed(id, RawError::new(errno::FI_ETRUNC, 0));
        }
        ops.end(id, outcome);
        if channel.phase() != Phase::Reaping {
            self.deliver(index, queue);
        }
    }

    #[cold]
    pub(super) fn on_op_failed(&mut self, id: OpId, raw: RawError) {
        let Some(index) = self.channels.owner_of(id) else { return };
        let Some(queue) = id.queue() else { return self.on_own_operation(index, id, Err(raw)) };
        let ops = self.channels[index].queue(queue);
        let Some(op) = ops.pending(id) else { return };
        let error = self.properties.dialect.decode_completion(op.payload.step(queue), raw);
        ops.end(id, Outcome::Failed(raw));
        if queue == Queue::Receive && !self.channels[index].has_ended() {
            // Later messages must not be delivered past the gap, so there is nothing to drain.
            self.tear_down(index, Err(error));
        }
        self.on_failure(index, error);
        if self.channels[index].is_live() {
            self.deliver(index, queue);
        }
    }

    /// Emits the operations at the head of a queue that have an outcome.
    #[inline(never)]
    fn deliver(&mut self, index: usize, queue: Queue) {
        loop {
            let channel = &mut self.channels[index];
            let ops = channel.queue(queue);
            let Some(op) = ops.is_ready().then(|| ops.pop()).flatten() else {
                if channel.needs_advance() {
                    self.advance(index);
                } else {
                    channel.queue(queue).expect_in_order(true);
                }
                return;
            };
            match op.outcome {
                Outcome::Done(len) => self.succeed(index, queue, op, len),
                Outcome::Consumed => self.requeue(index, op),
                Outcome::Failed(_) | Outcome::Pending => self.give_up(index, queue, op),
            }
        }
    }

    /// Emits every operation of a channel whose endpoint is closed.
    pub(super) fn flush(&mut self, index: usize, queue: Queue) {
        let mut unbroken = true;
        while let Some(op) = self.channels[index].queue(queue).pop() {
            match op.outcome {
                Outcome::Done(len) if unbroken => self.succeed(index, queue, op, len),
                Outcome::Consumed => self.requeue(index, op),
                _ => {
                    unbroken = false;
                    self.give_up(index, queue, op);
                }
            }
        }
    }

    #[cold]
    fn requeue(&mut self, index: usize, op: Op) {
        let channel = &mut self.channels[index];
        channel.receives.vacancy().fill(op.payload, op.token, op.charge);
        channel.hold_receive();
        channel.set_needs_advance(true);
    }

    #[inline]
    fn succeed(&mut self, index: usize, queue: Queue, op: Op, received: usize) {
        let Op { mut payload, token, charge, .. } = op;
        self.refund(queue, charge.into());
        if matches!(payload, Payload::Pooled(_)) {
            self.on_pooled_buffer_used(index);
        }
        let channel = &mut self.channels[index];
        match (&payload, queue) {
            (_, Queue::Receive) => {
                payload.set_received(received);
                channel.count_received(received);
            }
            (Payload::Write(_), _) => channel.counters.bytes_written += payload.len() as u64,
            (Payload::Read(_), _) => channel.counters.bytes_read += payload.len() as u64,
            _ => channel.count_sent(payload.len()),
        }
        let kind = payload.into_event(queue, token, Ok(()));
        self.events.push(Event::new(channel.id, channel.context, kind));
    }

    #[cold]
    fn give_up(&mut self, index: usize, queue: Queue, op: Op) {
        let error = self.failure_of(index, queue, &op);
        let Op { mut payload, token, charge, .. } = op;
        self.refund(queue, charge.into());
        if matches!(payload, Payload::Pooled(_)) {
            self.on_pooled_buffer_used(index);
        }
        if self.channels[index].endpoint_lost {
            return std::mem::forget(payload);
        }
        if matches!(payload, Payload::Pooled(_)) && error.kind() == ErrorKind::Cancelled {
            return;
        }
        if queue == Queue::Receive {
            payload.set_received(0);
        }
        self.channels[index].counters.failed_operations += 1;
        self.emit(index, payload.into_event(queue, token, Err(error)));
    }

    /// Providers differ in what they flush, so whatever the channel's end took along is `Cancelled`.
    fn failure_of(&self, index: usize, queue: Queue, op: &Op) -> Error {
        let channel = &self.channels[index];
        let step = op.payload.step(queue);
        let cancelled = cause::CANCELLED.at(step);
        let error = match op.outcome {
            Outcome::Failed(raw) => {
                let error = self.properties.dialect.decode_completion(step, raw);
                let is_rma = matches!(step, Step::Write | Step::Read);
                match (channel.cause.map_err(|cause| cause.kind()), error.kind()) {
                    (Err(ErrorKind::PeerClosed), ErrorKind::PeerClosed) if is_rma => error,
                    (_, ErrorKind::PeerClosed) => cancelled,
                    (Err(ErrorKind::AddressNotAvailable), _)
                        if may_be_local(error, self.properties.dialect) =>
                    {
                        cause::ADDRESS_GONE.at(step).with_raw(raw)
                    }
                    _ => error,
                }
            }
            _ => cancelled,
        };
        error.with_peer(channel.peer)
    }
}
