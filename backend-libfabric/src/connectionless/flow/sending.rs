//! Cuts operations into frames, as credits and the window allow.

use evfab_api::Access;
use evfab_api::provider::{Batch, Entry, OpId};

use super::{Flow, Halt, MAX_READS, Reading, Unacknowledged, WINDOW, Wire};
use crate::connectionless::frame::{Kind, Reach};
use crate::connectionless::pull::Ranges;
use crate::connectionless::regions::Regions;
use crate::connectionless::user_memory::Spans;

/// Up to this many frames, copying a message is faster than the system call that pulls it.
const PULL_ABOVE_FRAMES: usize = 2;

/// An operation of the send queue.
pub(in crate::connectionless) enum Work {
    Message { data: Spans, reachable: bool },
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
    pub(in crate::connectionless) fn send_at_once(
        &mut self,
        wire: &mut impl Wire,
        data: &Spans,
    ) -> Result<bool, Halt> {
        let free = self.queue.is_empty() && self.has_credit() && self.has_window();
        if !free || data.len() > self.body {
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
        Ok(true)
    }

    pub(in crate::connectionless) fn enqueue(&mut self, op: OpId, work: Work) {
        self.queue.push_back((op, work));
    }

    /// Sends all that may leave. After `Ok`, only a frame from the peer makes more possible.
    pub(in crate::connectionless) fn pump(
        &mut self,
        wire: &mut impl Wire,
        regions: &Regions,
        done: &mut Batch,
    ) -> Result<(), Halt> {
        if self.has_pulls() {
            // The peer can use these credits during the copy. If the wire is busy, they follow.
            if self.receives_posted != self.told.0 {
                let _ = self.transmit(wire, (Kind::Ack, false), 0, |_, _| {});
            }
            self.pull_some(done)?;
        }
        // Answers do not queue behind messages, which may wait for ever for a credit.
        while self.has_window() && (self.answer(wire, regions)? | self.advance(wire, done)?) {}
        if self.owes_acknowledgement() || self.owes_credits() {
            self.transmit(wire, (Kind::Ack, false), 0, |_, _| {})?;
        }
        if self.has_pulls() { Err(Halt::Busy) } else { Ok(()) }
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
        self.answers.pop_front();
        if rest.len > 0 {
            self.answers.push_front((frame, rest));
        }
        Ok(true)
    }

    /// Sends the next frame of the oldest operation, and returns whether there was one to send.
    fn advance(&mut self, wire: &mut impl Wire, done: &mut Batch) -> Result<bool, Halt> {
        let Some((_, work)) = self.queue.front().filter(|_| self.has_window()) else {
            return Ok(false);
        };
        let (offset, first) = if self.progress.0 == 0 { (0, self.sent) } else { self.progress };
        let (kind, lead, left) = match work {
            Work::Message { .. } if offset == 0 && !self.has_credit() => return Ok(false),
            Work::Read(..) if self.reads.len() == MAX_READS => return Ok(false),
            Work::Message { data, reachable: true }
                if offset == 0 && self.lends && data.len() > PULL_ABOVE_FRAMES * self.body =>
            {
                (Kind::Pull, Ranges::LEN, 0)
            }
            Work::Message { data, .. } => (Kind::Message, 0, data.len() - offset),
            Work::Write(data, _) => (Kind::Write, Reach::LEN, data.len() - offset),
            Work::Read(..) => (Kind::Read, Reach::LEN, 0),
            Work::Fence => (Kind::Fence, 0, 0),
        };
        let len = left.min(self.body - lead);
        self.transmit(wire, (kind, len == left), lead + len, |flow, body| {
            match &flow.queue[0].1 {
                Work::Message { data, .. } if kind == Kind::Pull => Ranges::of(data).write(body),
                Work::Message { data, .. } => data.read_at(offset, body),
                Work::Write(data, reach) => data.read_at(offset, reach.after(offset).write(body)),
                Work::Read(_, reach) => drop(reach.write(body)),
                Work::Fence => {}
            }
        })?;
        if offset == 0 && matches!(kind, Kind::Message | Kind::Pull) {
            self.messages_begun = self.messages_begun.wrapping_add(1);
        }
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
