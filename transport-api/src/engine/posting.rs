//! Hands operations to the provider.
//!
//! Every `unsafe` call here rests on the same facts:
//!
//! 1. `check_memory` has seen that the memory is registered with this provider, with the right.
//! 2. The buffer or the parts go into the channel's queue, whose owner neither reads nor drops
//!    them until the completion was read or the endpoint was closed. If closing fails they leak.
//! 3. While they are there they keep their memory mapped and their region registered.

use std::collections::VecDeque;

use super::Core;
use super::channel::Phase;
use super::queue::{Load, Op, Outcome};
use crate::error::cause;
use crate::memory::Stamp;
use crate::provider::{OpId, Provider, Segment, SendMode, errno};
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
    #[inline]
    fn check_memory(&self, stamp: &Stamp, right: Access, step: Step) -> Result<(), Error> {
        if stamp.owner != self.id {
            return Err(cause::FOREIGN_BUFFER.at(step));
        }
        if !stamp.access.contains(right) {
            return Err(cause::NO_LOCAL_RIGHT.at(step));
        }
        Ok(())
    }

    #[inline]
    fn check_length(&self, len: usize, step: Step) -> Result<(), Error> {
        if len > self.limits.message_size {
            return Err(cause::MESSAGE_TOO_LONG.at(step).sizes(len, self.limits.message_size));
        }
        Ok(())
    }

    fn check_parts(&self, parts: &Parts, right: Access, step: Step) -> Result<(), Error> {
        if parts.len() > self.limits.parts {
            return Err(cause::TOO_MANY_PARTS.at(step).sizes(parts.len(), self.limits.parts));
        }
        parts.iter().try_for_each(|part| self.check_memory(part.stamp(), right, step))
    }

    #[inline]
    fn check_message(&self, buffer: &Buffer) -> Result<(), Error> {
        self.check_memory(buffer.stamp(), Access::SEND, Step::Send)?;
        self.check_length(buffer.contents().len, Step::Send)
    }

    /// Whether the send queue takes one more operation now.
    #[inline]
    fn admit_send(&mut self, index: usize, step: Step) -> Result<(), Error> {
        let channel = &self.channels[index];
        if channel.phase != Phase::Open {
            return Err(channel.not_open(step));
        }
        if channel.sends.len() >= self.limits.send_depth || self.send_budget.free() == 0 {
            return Err(self.queue_full(index, Queue::Send, step));
        }
        Ok(())
    }

    #[inline]
    fn admit_receive(&mut self, index: usize) -> Result<(), Error> {
        let channel = &self.channels[index];
        if !channel.takes_receives() {
            return Err(channel.not_open(Step::Receive));
        }
        if channel.receives.len() >= self.limits.receive_depth || self.receive_budget.free() == 0 {
            return Err(self.queue_full(index, Queue::Receive, Step::Receive));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn send(
        &mut self,
        index: usize,
        buffer: Buffer,
        token: u64,
        mode: SendMode,
    ) -> Result<(), Refused<Buffer>> {
        if let Err(error) = self.check_message(&buffer) {
            return Err(Refused::new(buffer, error));
        }
        if let Err(error) = self.admit_send(index, Step::Send) {
            return Err(Refused::new(buffer, error));
        }
        let message = buffer.contents();
        let channel = &mut self.channels[index];
        let inject = message.len < self.inject_below
            && channel.injected < INJECT_RUN
            && self.send_budget.is_half_free();
        let posted = if inject {
            // SAFETY: fact 1 above; the buffer is alive during the call.
            unsafe { self.provider.inject(channel.id, message) }
        } else {
            let op = OpId::new(channel.id, Some(Queue::Send), channel.sends.next_sequence());
            let message = std::slice::from_ref(&message);
            let message = if message[0].len == 0 { &[] } else { message };
            // SAFETY: facts 1 to 3 above.
            unsafe { self.provider.send(channel.id, message, mode, op) }
        };
        if let Err(raw) = posted {
            return Err(Refused::new(buffer, self.post_failed(index, Step::Send, raw)));
        }
        self.send_budget.charge(1);
        if !inject {
            let charge = 1 + std::mem::take(&mut channel.injected);
            let load = Load::Buffer(buffer);
            channel.sends.push(Op { load, token, outcome: Outcome::Pending, charge });
        } else if channel.sends.is_empty() {
            channel.injected += 1;
            channel.count_sent(message.len);
            let sent = EventKind::Sent(Completion::new(buffer, token, Ok(())));
            self.events.push(Event::new(channel.id, channel.context, sent));
        } else {
            channel.injected += 1;
            let load = Load::Buffer(buffer);
            channel.sends.push(Op { load, token, outcome: Outcome::Done(0), charge: 0 });
        }
        self.stir();
        Ok(())
    }

    pub(super) fn send_batch(
        &mut self,
        index: usize,
        batch: &mut VecDeque<(Buffer, u64)>,
    ) -> Result<(), Error> {
        while let Some((buffer, token)) = batch.pop_front() {
            // A provider may hold a message back until the promised one comes.
            let next_fits = self.channels[index].sends.len() + 2 <= self.limits.send_depth
                && self.send_budget.free() >= 2
                && batch.front().is_some_and(|(next, _)| {
                    next.contents().len >= self.inject_below && self.check_message(next).is_ok()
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
        if let Err(error) = self.post_transfer(index, &parts, transfer) {
            return Err(Refused::new(parts, error.with_peer(self.channels[index].peer)));
        }
        let load = match transfer {
            Transfer::Send => Load::Parts(parts),
            Transfer::Write { .. } => Load::Write(parts),
            Transfer::Read { .. } => Load::Read(parts),
        };
        let channel = &mut self.channels[index];
        let charge = 1 + std::mem::take(&mut channel.injected);
        channel.sends.push(Op { load, token, outcome: Outcome::Pending, charge });
        self.send_budget.charge(1);
        self.stir();
        Ok(())
    }

    /// On success the caller puts `parts` into the send queue.
    fn post_transfer(
        &mut self,
        index: usize,
        parts: &Parts,
        transfer: &Transfer<'_>,
    ) -> Result<(), Error> {
        let (step, right) = match transfer {
            Transfer::Send => (Step::Send, Access::SEND),
            Transfer::Write { .. } => (Step::Write, Access::SEND),
            Transfer::Read { .. } => (Step::Read, Access::RECEIVE),
        };
        if step != Step::Send && !self.capabilities.contains(Capabilities::RMA) {
            return Err(cause::UNSUPPORTED.at(step));
        }
        let len = parts.total_len();
        self.check_parts(parts, right, step)?;
        self.check_length(len, step)?;
        let remote = match *transfer {
            Transfer::Send => None,
            Transfer::Write { target, offset, .. } => {
                Some(target.locate(offset, len, Access::REMOTE_WRITE, step)?)
            }
            Transfer::Read { source, offset } => {
                Some(source.locate(offset, len, Access::REMOTE_READ, step)?)
            }
        };
        self.admit_send(index, step)?;

        let channel = &self.channels[index];
        let op = OpId::new(channel.id, Some(Queue::Send), channel.sends.next_sequence());
        let segments = Segments::of(parts, Part::contents);
        let (id, segments) = (channel.id, segments.as_slice());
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
        posted.map_err(|raw| self.post_failed(index, step, raw))
    }

    #[inline]
    pub(super) fn receive(
        &mut self,
        index: usize,
        buffer: Buffer,
        token: u64,
    ) -> Result<(), Refused<Buffer>> {
        let checked = self.check_memory(buffer.stamp(), Access::RECEIVE, Step::Receive);
        match checked.and_then(|()| self.admit_receive(index)) {
            Ok(()) => self.queue_receive(index, Load::Buffer(buffer), token),
            Err(error) => return Err(Refused::new(buffer, error)),
        }
        self.stir();
        Ok(())
    }

    pub(super) fn receive_parts(
        &mut self,
        index: usize,
        parts: Parts,
        token: u64,
    ) -> Result<(), Refused<Parts>> {
        let checked = self.check_parts(&parts, Access::RECEIVE, Step::Receive);
        match checked.and_then(|()| self.admit_receive(index)) {
            Ok(()) => self.queue_receive(index, Load::Parts(parts), token),
            Err(error) => return Err(Refused::new(parts, error)),
        }
        self.stir();
        Ok(())
    }

    /// Checks memory for [`lend_receive`](Self::lend_receive).
    pub(super) fn check_lendable(&self, stamp: &Stamp) -> Result<(), Error> {
        self.check_memory(stamp, Access::RECEIVE, Step::Receive)
    }

    pub(super) fn lend_receive(&mut self, index: usize, buffer: Buffer) {
        if self.check_lendable(buffer.stamp()).is_ok() {
            self.queue_receive(index, Load::Lent(buffer), 0);
        }
    }

    #[inline]
    fn queue_receive(&mut self, index: usize, load: Load, token: u64) {
        let channel = &mut self.channels[index];
        channel.receives.push(Op { load, token, outcome: Outcome::Pending, charge: 1 });
        channel.receives_held += 1;
        self.receive_budget.charge(1);
        self.post_held_receives(index);
    }

    /// Receives are held back until the channel is connected, and while the provider has no room.
    #[inline]
    pub(super) fn post_held_receives(&mut self, index: usize) {
        let channel = &mut self.channels[index];
        // A lent buffer can be one more than the depth, and then waits for a completion.
        let beyond_depth = channel.receives.len().saturating_sub(self.limits.receive_depth);
        channel.needs_tending |= beyond_depth > 0;
        while channel.receives_held > beyond_depth && channel.is_live() {
            let (sequence, op) = channel.receives.nth_newest(channel.receives_held);
            let id = OpId::new(channel.id, Some(Queue::Receive), sequence);
            // SAFETY: facts 1 to 3 above.
            let posted = unsafe {
                match &op.load {
                    Load::Buffer(buffer) | Load::Lent(buffer) => {
                        self.provider.receive(channel.id, &[buffer.whole()], id)
                    }
                    Load::Parts(parts) | Load::Write(parts) | Load::Read(parts) => {
                        let space = Segments::of(parts, Part::whole);
                        self.provider.receive(channel.id, space.as_slice(), id)
                    }
                }
            };
            match posted {
                Ok(()) => channel.receives_held -= 1,
                Err(raw) => return self.own_post_failed(index, Step::Receive, raw),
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
        self.dialect.decode_completion(step, raw).with_peer(self.channels[index].peer)
    }

    /// Arranges another try after `EAGAIN`, and fails the channel after anything else.
    #[cold]
    pub(super) fn own_post_failed(&mut self, index: usize, step: Step, raw: RawError) {
        if raw.err == errno::EAGAIN {
            self.retry_later(index);
        } else {
            self.on_failure(index, self.dialect.decode_completion(step, raw));
        }
        self.stir();
    }
}
