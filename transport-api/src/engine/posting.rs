//! Hands operations to the provider.
//!
//! Every `unsafe` call here rests on the same facts:
//!
//! 1. `check_memory` has seen that the memory is registered with this provider, with the right.
//! 2. The buffer or the parts go into the channel's queue, whose owner neither reads nor drops
//!    them until the completion was read or the endpoint was closed. If closing fails they leak.
//!    They count as posted before the call, which may take them and then panic.
//! 3. While they are there they keep their memory mapped and their region registered.

use std::collections::VecDeque;

use super::Core;
use super::event_slot::EventSlot;
use super::state::channel::Phase;
use super::state::op_queue::{Op, Payload};
use crate::error::cause;
use crate::provider::{Provider, RemoteAddress, Segment, SendMode, errno};
use crate::{
    Access, Buffer, Capabilities, Completion, Error, Event, EventKind, Part, Parts, Queue,
    RawError, Refused, RemoteHandle, Step,
};

/// Injected messages in a row. The next one has a completion, which bounds what a provider can
/// queue unseen.
const INJECT_RUN: u8 = 31;

/// An operation on the send queue that takes parts.
pub(super) enum Transfer<'a> {
    Send,
    Write { target: &'a RemoteHandle, offset: u64, notification: Option<u32> },
    Read { source: &'a RemoteHandle, offset: u64 },
}

/// The segments of some parts, without the empty ones, which verbs would take for 2 GiB.
struct Segments {
    all: [Segment; Parts::MAX],
    count: usize,
}

impl Segments {
    fn of(parts: &Parts, view: impl Fn(&Part) -> Segment) -> Self {
        let mut segments = Self { all: [Segment::EMPTY; Parts::MAX], count: 0 };
        let filled = parts.iter().map(&view).filter(|segment| segment.len > 0);
        for (slot, segment) in segments.all.iter_mut().zip(filled) {
            *slot = segment;
            segments.count += 1;
        }
        segments
    }

    fn as_slice(&self) -> &[Segment] {
        &self.all[..self.count]
    }
}

impl<P: Provider> Core<P> {
    /// Whether a queue takes one more operation now.
    #[inline(always)]
    fn admits(&self, index: usize, queue: Queue) -> bool {
        let channel = &self.channels[index];
        channel.takes(queue)
            && match queue {
                Queue::Send => {
                    channel.sends.len() < self.properties.limits.send_depth
                        && !self.budgets.send.is_spent()
                }
                Queue::Receive => {
                    channel.receives.len() < self.properties.limits.receive_depth
                        && !self.budgets.receive.is_spent()
                }
            }
    }

    /// Why it does not.
    #[cold]
    fn not_admitted(&mut self, index: usize, queue: Queue, step: Step) -> Error {
        let channel = &self.channels[index];
        if channel.takes(queue) {
            self.queue_full(index, queue, step)
        } else {
            channel.not_open(step)
        }
    }

    fn admit(&mut self, index: usize, queue: Queue, step: Step) -> Result<(), Error> {
        if self.admits(index, queue) { Ok(()) } else { Err(self.not_admitted(index, queue, step)) }
    }

    #[cold]
    #[inline(never)]
    fn refuse_send(&mut self, index: usize, buffer: Buffer) -> Refused<Buffer> {
        let error = self
            .properties
            .check_memory(buffer.stamp(), Access::SEND, Step::Send)
            .and_then(|()| self.properties.check_length(buffer.contents().len, Step::Send))
            .err()
            .unwrap_or_else(|| self.not_admitted(index, Queue::Send, Step::Send));
        Refused::new(buffer, error)
    }

    #[cold]
    #[inline(never)]
    fn refuse_receive(&mut self, index: usize, buffer: Buffer) -> Refused<Buffer> {
        let error = self
            .properties
            .check_memory(buffer.stamp(), Access::RECEIVE, Step::Receive)
            .err()
            .unwrap_or_else(|| self.not_admitted(index, Queue::Receive, Step::Receive));
        Refused::new(buffer, error)
    }

    #[inline(always)]
    pub(super) fn send(
        &mut self,
        index: usize,
        buffer: Buffer,
        token: u64,
        mode: SendMode,
    ) -> Result<(), Refused<Buffer>> {
        if !(self.properties.may_send(&buffer) && self.admits(index, Queue::Send)) {
            return Err(self.refuse_send(index, buffer));
        }
        let message = buffer.contents();
        let channel = &mut self.channels[index];
        if message.len < self.properties.inject_below
            && channel.injected < INJECT_RUN
            && self.budgets.send.is_half_free()
        {
            // SAFETY: fact 1 above; the buffer is alive during the call.
            if let Err(raw) = unsafe { self.provider.inject(channel.id, message) } {
                return Err(Refused::new(buffer, self.post_failed(index, Step::Send, raw)));
            }
            channel.injected += 1;
            if channel.sends.is_empty() {
                channel.count_sent(message.len);
                let space = EventSlot::make(&mut self.events);
                let sent = EventKind::Sent(Completion::new(buffer, token, Ok(())));
                space.fill(Event::new(channel.id, channel.context, sent));
            } else {
                channel.sends.push_done(Payload::Buffer(buffer), token);
            }
        } else {
            let vacancy = channel.sends.vacancy();
            let op = vacancy.id;
            vacancy.fill(Payload::Buffer(buffer), token, 1 + std::mem::take(&mut channel.injected));
            let message = std::slice::from_ref(&message);
            let message = if message[0].len == 0 { &[] } else { message };
            // SAFETY: facts 1 to 3 above.
            if let Err(raw) = unsafe { self.provider.send(channel.id, message, mode, op) } {
                return Err(self.take_send_back(index, raw));
            }
        }
        self.budgets.send.charge(1);
        self.schedule.wake_if_armed();
        Ok(())
    }

    /// Undoes the newest send, which the provider has refused.
    #[cold]
    #[inline(never)]
    fn take_send_back(&mut self, index: usize, raw: RawError) -> Refused<Buffer> {
        let channel = &mut self.channels[index];
        let Some(Op { payload: Payload::Buffer(buffer), charge, .. }) = channel.sends.pop_newest()
        else {
            unreachable!("`send` has just put it there");
        };
        channel.injected = charge - 1;
        Refused::new(buffer, self.post_failed(index, Step::Send, raw))
    }

    pub(super) fn send_batch(
        &mut self,
        index: usize,
        batch: &mut VecDeque<(Buffer, u64)>,
    ) -> Result<(), Error> {
        while let Some((buffer, token)) = batch.pop_front() {
            // A provider may hold a message back until the promised one comes.
            let next_fits = self.channels[index].sends.len() + 2
                <= self.properties.limits.send_depth
                && self.budgets.send.free() >= 2
                && batch.front().is_some_and(|(next, _)| {
                    next.contents().len >= self.properties.inject_below
                        && self.properties.may_send(next)
                });
            let mode = if next_fits { SendMode::More } else { SendMode::Alone };
            if let Err(Refused { value, error }) = self.send(index, buffer, token, mode) {
                batch.push_front((value, token));
                return Err(error);
            }
        }
        Ok(())
    }

    pub(super) fn transfer(
        &mut self,
        index: usize,
        parts: Parts,
        transfer: &Transfer<'_>,
        token: u64,
    ) -> Result<(), Refused<Parts>> {
        let peer = self.channels[index].peer;
        let (step, remote) = match self.check_transfer(index, &parts, transfer) {
            Ok(checked) => checked,
            Err(error) => return Err(Refused::new(parts, error.with_peer(peer))),
        };
        let segments = Segments::of(&parts, Part::contents);
        let payload = match transfer {
            Transfer::Send => Payload::Parts(parts),
            Transfer::Write { .. } => Payload::Write(parts),
            Transfer::Read { .. } => Payload::Read(parts),
        };
        let channel = &mut self.channels[index];
        let vacancy = channel.sends.vacancy();
        let (id, op, segments) = (channel.id, vacancy.id, segments.as_slice());
        vacancy.fill(payload, token, 1 + std::mem::take(&mut channel.injected));
        self.budgets.send.charge(1);
        // SAFETY: facts 1 to 3 above.
        let posted = unsafe {
            match (remote, transfer) {
                (None, _) => self.provider.send(id, segments, SendMode::Alone, op),
                (Some(target), Transfer::Write { notification, .. }) => {
                    self.provider.write(id, segments, target, *notification, op)
                }
                (Some(source), _) => self.provider.read(id, segments, source, op),
            }
        };
        if let Err(raw) = posted {
            return Err(self.take_transfer_back(index, step, raw));
        }
        self.schedule.wake_if_armed();
        Ok(())
    }

    /// Like `take_send_back`.
    #[cold]
    fn take_transfer_back(&mut self, index: usize, step: Step, raw: RawError) -> Refused<Parts> {
        let channel = &mut self.channels[index];
        let Some(Op {
            payload: Payload::Parts(parts) | Payload::Write(parts) | Payload::Read(parts),
            charge,
            ..
        }) = channel.sends.pop_newest()
        else {
            unreachable!("`transfer` has just put it there");
        };
        channel.injected = charge - 1;
        let peer = channel.peer;
        // This room was there a moment ago, so it is no news to those who wait.
        let _ = self.budgets.send.refund(1);
        Refused::new(parts, self.post_failed(index, step, raw).with_peer(peer))
    }

    fn check_transfer(
        &mut self,
        index: usize,
        parts: &Parts,
        transfer: &Transfer<'_>,
    ) -> Result<(Step, Option<RemoteAddress>), Error> {
        let (step, right) = match transfer {
            Transfer::Send => (Step::Send, Access::SEND),
            Transfer::Write { .. } => (Step::Write, Access::SEND),
            Transfer::Read { .. } => (Step::Read, Access::RECEIVE),
        };
        if step != Step::Send && !self.properties.capabilities.contains(Capabilities::RMA) {
            return Err(cause::UNSUPPORTED.at(step));
        }
        let len = parts.total_len();
        self.properties.check_parts(parts, right, step)?;
        self.properties.check_length(len, step)?;
        let remote = match *transfer {
            Transfer::Send => None,
            Transfer::Write { target, offset, .. } => {
                Some(target.locate(offset, len, Access::REMOTE_WRITE, step)?)
            }
            Transfer::Read { source, offset } => {
                Some(source.locate(offset, len, Access::REMOTE_READ, step)?)
            }
        };
        self.admit(index, Queue::Send, step).map(|()| (step, remote))
    }

    #[inline(always)]
    pub(super) fn receive(
        &mut self,
        index: usize,
        buffer: Buffer,
        token: u64,
    ) -> Result<(), Refused<Buffer>> {
        if !(self.properties.may_use(buffer.stamp(), Access::RECEIVE)
            && self.admits(index, Queue::Receive))
        {
            return Err(self.refuse_receive(index, buffer));
        }
        let channel = &mut self.channels[index];
        if channel.phase == Phase::Open && channel.receives_held == 0 {
            let (vacancy, space) = (channel.receives.vacancy(), [buffer.whole()]);
            let op = vacancy.id;
            vacancy.fill(Payload::Buffer(buffer), token, 1);
            self.budgets.receive.charge(1);
            // SAFETY: facts 1 to 3 above.
            if let Err(raw) = unsafe { self.provider.receive(channel.id, &space, op) } {
                channel.receives_held = 1;
                self.own_post_failed(index, Step::Receive, raw);
            }
        } else {
            self.queue_receive(index, Payload::Buffer(buffer), token);
        }
        self.schedule.wake_if_armed();
        Ok(())
    }

    pub(super) fn receive_parts(
        &mut self,
        index: usize,
        parts: Parts,
        token: u64,
    ) -> Result<(), Refused<Parts>> {
        let checked = self.properties.check_parts(&parts, Access::RECEIVE, Step::Receive);
        match checked.and_then(|()| self.admit(index, Queue::Receive, Step::Receive)) {
            Ok(()) => self.queue_receive(index, Payload::Parts(parts), token),
            Err(error) => return Err(Refused::new(parts, error)),
        }
        self.schedule.wake_if_armed();
        Ok(())
    }

    pub(super) fn receive_pooled(&mut self, index: usize, buffer: Buffer) {
        if self.properties.may_use(buffer.stamp(), Access::RECEIVE) {
            self.queue_receive(index, Payload::Pooled(buffer), 0);
        }
    }

    #[inline(never)]
    fn queue_receive(&mut self, index: usize, payload: Payload, token: u64) {
        let channel = &mut self.channels[index];
        channel.receives.vacancy().fill(payload, token, 1);
        channel.receives_held += 1;
        self.budgets.receive.charge(1);
        self.post_held_receives(index);
    }

    /// Receives are held back until the channel is connected, and while the provider has no room.
    #[inline]
    pub(super) fn post_held_receives(&mut self, index: usize) {
        let channel = &mut self.channels[index];
        // A pooled buffer can be one more than the depth, and then waits for a completion.
        let beyond_depth =
            channel.receives.len().saturating_sub(self.properties.limits.receive_depth);
        channel.needs_advance |= beyond_depth > 0;
        while channel.receives_held > beyond_depth && channel.is_live() {
            let (id, op) = channel.receives.nth_newest(channel.receives_held);
            channel.receives_held -= 1;
            // SAFETY: facts 1 to 3 above.
            let posted = unsafe {
                match &op.payload {
                    Payload::Buffer(buffer) | Payload::Pooled(buffer) => {
                        self.provider.receive(channel.id, &[buffer.whole()], id)
                    }
                    Payload::Parts(parts) | Payload::Write(parts) | Payload::Read(parts) => {
                        let space = Segments::of(parts, Part::whole);
                        self.provider.receive(channel.id, space.as_slice(), id)
                    }
                }
            };
            if let Err(raw) = posted {
                channel.receives_held += 1;
                return self.own_post_failed(index, Step::Receive, raw);
            }
        }
    }

    /// Handles the provider's refusal of a user's operation on the send queue.
    #[cold]
    fn post_failed(&mut self, index: usize, step: Step, raw: RawError) -> Error {
        self.own_post_failed(index, step, raw);
        if raw.err == errno::EAGAIN {
            return self.queue_full(index, Queue::Send, step).with_raw(raw);
        }
        self.properties.dialect.decode_completion(step, raw).with_peer(self.channels[index].peer)
    }

    /// Arranges another try after `EAGAIN`, and fails the channel after anything else.
    #[cold]
    pub(super) fn own_post_failed(&mut self, index: usize, step: Step, raw: RawError) {
        if raw.err == errno::EAGAIN {
            self.retry_later(index);
        } else {
            self.on_failure(index, self.properties.dialect.decode_completion(step, raw));
        }
        self.schedule.wake_if_armed();
    }
}
