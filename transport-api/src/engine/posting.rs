//! Hands operations to the provider.
//!
//! Every `unsafe` call here rests on the same facts:
//!
//! 1. `check_memory` has seen that the memory is registered with this provider, with the right.
//! 2. The buffer or the parts go into the channel's queue, whose owner neither reads nor drops
//!    them until the completion was read or the endpoint was closed. If closing fails they leak.
//!    They count as posted before the call, which may take them and then panic.
//! 3. While they are there they keep their memory mapped and their region registered.
//!
//! A plain send or receive asks its queue only for granted room. That stands for the checks of the
//! channel's phase, depth and held receives, and is revoked when the phase changes or one is held.

use std::collections::VecDeque;
use std::hint::cold_path;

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
    fn admits(&mut self, index: usize, queue: Queue) -> bool {
        self.channel_admits(index, queue) && !self.budgets.of(queue).is_spent()
    }

    /// The same, if the budget allows.
    #[inline(always)]
    fn channel_admits(&self, index: usize, queue: Queue) -> bool {
        let channel = &self.channels[index];
        channel.takes(queue)
            && match queue {
                Queue::Send => channel.sends.len() < self.properties.limits.send_depth,
                Queue::Receive => channel.receives.len() < self.properties.limits.receive_depth,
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
        let message = buffer.contents();
        if let Some(channel) = self.channels.get_mut(index)
            && self.properties.may_send(&buffer)
        {
            if message.len < self.properties.inject_below
                && channel.next_charge <= INJECT_RUN
                && self.budgets.send.is_half_free()
            {
                if self.channel_admits(index, Queue::Send) {
                    return self.inject(index, buffer, token);
                }
            } else if let Some(vacancy) = channel.sends.granted_vacancy()
                && !self.budgets.send.is_spent()
            {
                let op = vacancy.id;
                let charge = std::mem::replace(&mut channel.next_charge, 1);
                vacancy.fill(Payload::Buffer(buffer), token, charge);
                self.budgets.send.charge(1);
                let message = std::slice::from_ref(&message);
                let message = if message[0].len == 0 { &[] } else { message };
                // SAFETY: facts 1 to 3 above.
                if let Err(raw) = unsafe { self.provider.send(channel.id, message, mode, op) } {
                    return Err(self.take_send_back(index, raw));
                }
                self.schedule.wake_if_armed();
                return Ok(());
            }
        }
        cold_path();
        self.send_without_room(index, buffer, token, mode)?;
        Ok(())
    }

    #[inline(always)]
    fn inject(&mut self, index: usize, buffer: Buffer, token: u64) -> Result<(), Refused<Buffer>> {
        let (channel, message) = (&mut self.channels[index], buffer.contents());
        // SAFETY: fact 1 above; the buffer is alive during the call.
        if let Err(raw) = unsafe { self.provider.inject(channel.id, message) } {
            return Err(self.inject_failed(index, buffer, raw));
        }
        channel.next_charge += 1;
        self.budgets.send.charge(1);
        if channel.sends.is_empty()
            && let Some(slot) = EventSlot::spare(&mut self.events)
        {
            channel.count_sent(message.len);
            let sent = EventKind::Sent(Completion::new(buffer, token, Ok(())));
            slot.fill(Event::new(channel.id, channel.context, sent));
        } else {
            self.keep_injected(index, buffer, token);
        }
        self.schedule.wake_if_armed();
        Ok(())
    }

    /// Has the event of an injected message follow those of earlier sends.
    #[inline(never)]
    fn keep_injected(&mut self, index: usize, buffer: Buffer, token: u64) {
        let channel = &mut self.channels[index];
        if channel.sends.is_empty() {
            channel.count_sent(buffer.contents().len);
            self.emit(index, EventKind::Sent(Completion::new(buffer, token, Ok(()))));
        } else {
            channel.sends.push_done(Payload::Buffer(buffer), token);
        }
    }

    #[cold]
    #[inline(never)]
    fn inject_failed(&mut self, index: usize, buffer: Buffer, raw: RawError) -> Refused<Buffer> {
        Refused::new(buffer, self.post_failed(index, Step::Send, raw))
    }

    /// Makes the checks that granted room stands for, grants it, and tries again.
    #[cold]
    #[inline(never)]
    fn send_without_room(
        &mut self,
        index: usize,
        buffer: Buffer,
        token: u64,
        mode: SendMode,
    ) -> Result<(), Refused<Buffer>> {
        if !(self.properties.may_send(&buffer) && self.admits(index, Queue::Send)) {
            return Err(self.refuse_send(index, buffer));
        }
        self.channels[index].sends.grant_room(self.properties.limits.send_depth);
        self.send(index, buffer, token, mode)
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
        channel.next_charge = charge;
        // This room was there a moment ago, so it is no news to those who wait.
        let _ = self.budgets.send.refund(1);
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
            if let Err(Refused { value, error, .. }) = self.send(index, buffer, token, mode) {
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
        vacancy.fill(payload, token, std::mem::replace(&mut channel.next_charge, 1));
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
        channel.next_charge = charge;
        let peer = channel.peer;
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
        if let Some(channel) = self.channels.get_mut(index)
            && self.properties.may_receive(&buffer)
            && let Some(vacancy) = channel.receives.granted_vacancy()
            && !self.budgets.receive.is_spent()
        {
            let (op, space) = (vacancy.id, [buffer.whole()]);
            vacancy.fill(Payload::Buffer(buffer), token, 1);
            self.budgets.receive.charge(1);
            // SAFETY: facts 1 to 3 above.
            if let Err(raw) = unsafe { self.provider.receive(channel.id, &space, op) } {
                channel.hold_receive();
                self.own_post_failed(index, Step::Receive, raw);
            }
            self.schedule.wake_if_armed();
            return Ok(());
        }
        cold_path();
        self.receive_without_room(index, buffer, token)?;
        Ok(())
    }

    /// Like `send_without_room`.
    #[cold]
    #[inline(never)]
    fn receive_without_room(
        &mut self,
        index: usize,
        buffer: Buffer,
        token: u64,
    ) -> Result<(), Refused<Buffer>> {
        if !(self.properties.may_receive(&buffer) && self.admits(index, Queue::Receive)) {
            return Err(self.refuse_receive(index, buffer));
        }
        let channel = &mut self.channels[index];
        if channel.phase() == Phase::Open && channel.receives_held == 0 {
            channel.receives.grant_room(self.properties.limits.receive_depth);
            return self.receive(index, buffer, token);
        }
        self.queue_receive(index, Payload::Buffer(buffer), token);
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
        if self.properties.may_receive(&buffer) {
            self.queue_receive(index, Payload::Pooled(buffer), 0);
        }
    }

    #[inline(never)]
    fn queue_receive(&mut self, index: usize, payload: Payload, token: u64) {
        let channel = &mut self.channels[index];
        channel.receives.vacancy().fill(payload, token, 1);
        channel.hold_receive();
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
        if beyond_depth > 0 {
            channel.set_needs_advance(true);
        }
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
                channel.hold_receive();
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
