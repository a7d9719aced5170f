//! Cuts operations into frames, as credits and the window allow.

use crate::Access;
use crate::provider::{Batch, Entry, OpId};

use super::pulling::Ranges;
use super::{Flow, Halt, MAX_READS, MOST_TOGETHER, Reading, Sending, Unacknowledged, WINDOW, Wire};
use crate::provider::connectionless::frame::{Kind, Reach};
use crate::provider::connectionless::regions::Regions;
use crate::provider::connectionless::user_memory::Spans;

/// Bytes before each of several messages in one frame.
const LENGTH: usize = size_of::<u16>();

/// An operation of the send queue.
pub(in crate::provider::connectionless) enum Work {
    Message(Spans),
    Write(Spans, Reach),
    Read(Spans, Reach),
    Fence,
}

impl Flow {
    #[inline]
    fn has_window(&self) -> bool {
        self.sent - self.acknowledged < WINDOW
    }

    #[inline]
    fn has_credit(&self) -> bool {
        self.messages_begun != self.credits
    }

    /// Sends a message of one frame that need not wait. Returns whether it did.
    #[inline(always)]
    pub(in crate::provider::connectionless) fn send_at_once(
        &mut self,
        wire: &mut impl Wire,
        data: &Spans,
    ) -> Result<bool, Halt> {
        let free = self.queue.is_empty() && self.has_credit() && self.has_window();
        if !free || data.len() > self.whole || self.outgoing.is_active() {
            return Ok(false);
        }
        self.transmit(
            wire,
            (Kind::Message, true),
            data.len(),
            #[inline(always)]
            |_, body| data.read_at(0, body),
        )?;
        self.messages_begun = self.messages_begun.wrapping_add(1);
        self.copied += data.len() as u64;
        Ok(true)
    }

    #[inline(always)]
    pub(in crate::provider::connectionless) fn enqueue(&mut self, op: OpId, work: Work) {
        self.queue.push_back((op, work));
    }

    /// Sends all that may leave. After `Ok`, only a frame from the peer makes more possible.
    pub(in crate::provider::connectionless) fn pump(
        &mut self,
        wire: &mut impl Wire,
        regions: &Regions,
        done: &mut Batch,
    ) -> Result<(), Halt> {
        if self.has_pulls() {
            // The peer can use these credits during a long copy. If the wire is busy, they follow.
            if self.receives_posted != self.told.0 && !self.has_one_short_pull() {
                let _ = self.transmit(wire, (Kind::Ack, false), 0, |_, _| {});
            }
            self.pull_some(done)?;
        }
        if self.has_other_work || self.is_tagging() {
            self.send_other_frames(wire)?;
        }
        // Answers do not queue behind messages, which may wait for ever for a credit.
        while self.has_window() && (self.answer(wire, regions)? | self.advance(wire, done)?) {}
        if self.owes_acknowledgement() || self.owes_credits() {
            self.transmit(wire, (Kind::Ack, false), 0, |_, _| {})?;
        }
        if self.has_pulls() { Err(Halt::Busy) } else { Ok(()) }
    }

    /// Sends the frames that carry no operation.
    #[inline(never)]
    fn send_other_frames(&mut self, wire: &mut impl Wire) -> Result<(), Halt> {
        self.has_other_work = true;
        if self.owes_check {
            self.transmit(wire, (Kind::Check, false), 0, |_, _| {})?;
            self.owes_check = false;
        }
        if self.owes_fence && self.has_window() {
            self.transmit(wire, (Kind::Fence, true), 0, |_, _| {})?;
            self.owes_fence = false;
        }
        while self.has_window() && (self.tell_sender(wire)? || self.tell_receiver(wire)?) {}
        self.has_other_work = self.owes_fence
            || self.incoming.owes_frame()
            || self.outgoing.owes_frame()
            || self.outgoing.has_work(false);
        Ok(())
    }

    /// Sends the messages at the head of the queue in one frame, if there are several that fit.
    fn send_together(&mut self, wire: &mut impl Wire, done: &mut Batch) -> Result<bool, Halt> {
        let credits = usize::from(self.credits.wrapping_sub(self.messages_begun));
        let (mut count, mut len) = (0, 0);
        for (_, work) in self.queue.iter().take(credits.min(MOST_TOGETHER)) {
            match work {
                Work::Message(data) if len + LENGTH + data.len() <= self.whole.min(1 << 16) => {
                    (count, len) = (count + 1, len + LENGTH + data.len());
                }
                _ => break,
            }
        }
        if count < 2 {
            return Ok(false);
        }
        self.transmit(wire, (Kind::Messages, true), len, |flow, mut body| {
            for (_, work) in flow.queue.iter().take(count) {
                let Work::Message(data) = work else { return };
                let place;
                (place, body) = std::mem::take(&mut body).split_at_mut(LENGTH + data.len());
                place[..LENGTH].copy_from_slice(&(data.len() as u16).to_le_bytes());
                data.read_at(0, &mut place[LENGTH..]);
            }
        })?;
        done.extend(self.queue.drain(..count).map(|(op, _)| Entry::Done { op, len: 0 }));
        self.messages_begun = self.messages_begun.wrapping_add(count as u16);
        self.copied += (len - count * LENGTH) as u64;
        self.outgoing.frames_next = false;
        Ok(true)
    }

    /// Sends the next piece of the peer's oldest read. The region may have gone since the last.
    fn answer(&mut self, wire: &mut impl Wire, regions: &Regions) -> Result<bool, Halt> {
        let Some(&(frame, reach)) = self.answers.front() else { return Ok(false) };
        let (memory, offset) =
            regions.admit(&reach, Access::REMOTE_READ).ok_or(Halt::Refused(frame))?;
        let len = self.body.min(reach.len as usize);
        let rest = reach.after(len);
        self.transmit(wire, (Kind::Data, rest.len == 0), len, |_, body| {
            memory.read_at(offset, body);
        })?;
        self.copied += len as u64;
        self.answers.pop_front();
        if rest.len > 0 {
            self.answers.push_front((frame, rest));
        }
        Ok(true)
    }

    /// Sends the next frame of the oldest operation, and returns whether there was one to send.
    fn advance(&mut self, wire: &mut impl Wire, done: &mut Batch) -> Result<bool, Halt> {
        let may_share = self.is_version_2 && self.progress.0 == 0 && !self.outgoing.is_active();
        if may_share
            && self.queue.len() > 1
            && self.has_window()
            && self.send_together(wire, done)?
        {
            return Ok(true);
        }
        let Some((_, work)) = self.queue.front().filter(|_| self.has_window()) else {
            return Ok(false);
        };
        let (offset, first) = if self.progress.0 == 0 { (0, self.sent) } else { self.progress };
        let (kind, lead, left) = match work {
            Work::Message(data) if offset > 0 => (Kind::Message, 0, data.len() - offset),
            Work::Message(_) if self.outgoing.is_active() || !self.has_credit() => {
                return Ok(false);
            }
            Work::Message(data) if data.len() <= self.large_above => (Kind::Message, 0, data.len()),
            Work::Message(data) if self.lends && data.is_pullable() => (Kind::Pull, Ranges::LEN, 0),
            Work::Message(_) if self.may_tag && !self.outgoing.frames_next => {
                self.outgoing.state = Sending::Wanted;
                return Ok(false);
            }
            Work::Message(data) => (Kind::Message, 0, data.len()),
            Work::Read(..) if self.reads.len() == MAX_READS => return Ok(false),
            Work::Fence if !self.outgoing.is_empty() => return Ok(false),
            Work::Write(data, _) => (Kind::Write, Reach::LEN, data.len() - offset),
            Work::Read(..) => (Kind::Read, Reach::LEN, 0),
            Work::Fence => (Kind::Fence, 0, 0),
        };
        let len = left.min(self.body - lead);
        self.transmit(wire, (kind, len == left), lead + len, |flow, body| {
            match &flow.queue[0].1 {
                Work::Message(data) if kind == Kind::Pull => Ranges::of(data).write(body),
                Work::Message(data) => data.read_at(offset, body),
                Work::Write(data, reach) => data.read_at(offset, reach.after(offset).write(body)),
                Work::Read(_, reach) => drop(reach.write(body)),
                Work::Fence => {}
            }
        })?;
        if offset == 0 && matches!(kind, Kind::Message | Kind::Pull) {
            self.messages_begun = self.messages_begun.wrapping_add(1);
            self.outgoing.frames_next = false;
        }
        self.copied += len as u64;
        self.progress = (if len == left { 0 } else { offset + len }, first);
        match self.queue.pop_front_if(|_| len == left) {
            None => {}
            Some((op, _)) if kind == Kind::Message => done.push(Entry::Done { op, len: 0 }),
            Some((op, Work::Read(space, _))) => {
                self.reads.push_back(Reading { op, frame: first, space });
            }
            Some((op, _)) => {
                self.unacknowledged.push_back(Unacknowledged { op, first, end: self.sent });
            }
        }
        Ok(true)
    }
}
