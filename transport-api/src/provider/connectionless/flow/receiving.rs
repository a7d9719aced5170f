//! Takes frames in order, and checks all that they say.

use crate::Access;
use crate::provider::{Batch, Entry, OpId};

use super::{Flow, Halt, MAX_READS, WINDOW};
use crate::provider::connectionless::frame::{Header, Kind, Reach};
use crate::provider::connectionless::regions::Regions;
use crate::provider::connectionless::user_memory::Spans;

/// How far `new` is ahead of `old`; 0 if a later frame has overtaken it.
#[inline]
fn lead(new: u16, old: u16) -> u16 {
    (new.wrapping_sub(old) as i16).max(0) as u16
}

impl Flow {
    /// Returns whether `pump` has something to do with it.
    #[inline(always)]
    pub(in crate::provider::connectionless) fn post_receive(
        &mut self,
        op: OpId,
        space: Spans,
    ) -> bool {
        self.receives.push_back((op, space));
        self.receives_posted = self.receives_posted.wrapping_add(1);
        if self.incoming.is_active() {
            self.has_other_work = true;
            return true;
        }
        self.owes_credits()
    }

    #[inline(always)]
    fn take_counts(&mut self, header: Header, done: &mut Batch) {
        self.credits = self.credits.wrapping_add(lead(header.credits, self.credits));
        let newly = lead(header.consumed, self.acknowledged as u16);
        self.acknowledge(self.acknowledged + u64::from(newly), done);
    }

    /// The usual frame in one piece: a whole message that is next in turn, and fits its receive.
    /// `None` leaves everything to `on_frame`.
    #[inline(always)]
    pub(in crate::provider::connectionless) fn take_whole_message(
        &mut self,
        frame: &[u8],
        done: &mut Batch,
    ) -> Option<()> {
        let (header, body) = Header::read_whole_message(frame, self.consumed as u16)?;
        let is_plain = self.filled == 0
            && self.early.is_empty()
            && !self.has_pulls()
            && !self.incoming.is_active();
        let (op, space) = self.receives.front().filter(|_| is_plain)?;
        if body.len() > space.len() {
            return None;
        }
        space.write_at(0, body);
        self.copied += body.len() as u64;
        done.push(Entry::Done { op: *op, len: body.len() });
        self.receives.pop_front();
        self.consumed += 1;
        self.take_counts(header, done);
        Some(())
    }

    /// Takes any frame but a probe or an echo.
    pub(in crate::provider::connectionless) fn on_frame(
        &mut self,
        header: Header,
        body: &[u8],
        regions: &Regions,
        done: &mut Batch,
    ) -> Result<(), Halt> {
        self.take_counts(header, done);
        if header.kind == Kind::Check {
            (self.owes_fence, self.has_other_work) = (true, true);
        }
        if !header.kind.is_sequenced() {
            return Ok(());
        }
        let follows_pulls = header.sequence == (self.consumed + self.pulls.len() as u64) as u16;
        if header.kind == Kind::Pull
            && follows_pulls
            && self.early.is_empty()
            && !self.incoming.is_active()
        {
            return self.gather_pull(body, done);
        }
        self.finish_pulls(done)?;
        let ahead = u64::from(header.sequence.wrapping_sub(self.consumed as u16));
        if ahead >= WINDOW {
            return Err(Halt::BrokenProtocol);
        }
        if ahead > 0 {
            let mut frame = vec![0; Header::LEN + body.len()];
            header.write(&mut frame).copy_from_slice(body);
            self.early.insert(self.consumed + ahead, frame);
            return Ok(());
        }
        self.consume(header, body, regions, done)?;
        while let Some(frame) = self.early.remove(&self.consumed) {
            let (header, body) = Header::read(&frame).ok_or(Halt::BrokenProtocol)?;
            self.consume(header, body, regions, done)?;
        }
        Ok(())
    }

    fn consume(
        &mut self,
        header: Header,
        body: &[u8],
        regions: &Regions,
        done: &mut Batch,
    ) -> Result<(), Halt> {
        match header.kind {
            Kind::Message | Kind::Messages | Kind::Pull if self.incoming.is_active() => {
                return Err(Halt::BrokenProtocol);
            }
            Kind::Message => self.on_message(body, header.last, done)?,
            Kind::Messages => self.on_messages(body, done)?,
            Kind::Pull => {
                return self.gather_pull(body, done).and_then(|()| self.finish_pulls(done));
            }
            Kind::Write => self.on_write(body, regions, done)?,
            Kind::Read => self.on_read(body)?,
            Kind::Data => self.on_data(body, header.last, done)?,
            Kind::Fence => self.peer_waits = true,
            Kind::Ask | Kind::Offer | Kind::Grant | Kind::Stop | Kind::Stopped => {
                self.on_series(header.kind, body, done).ok_or(Halt::BrokenProtocol)?;
            }
            Kind::Ack | Kind::Probe | Kind::Echo | Kind::Check => return Err(Halt::BrokenProtocol),
        }
        self.consumed += 1;
        Ok(())
    }

    #[inline]
    fn on_message(&mut self, body: &[u8], last: bool, done: &mut Batch) -> Result<(), Halt> {
        let (op, space) = self.receives.front().ok_or(Halt::BrokenProtocol)?;
        let len = self.filled + body.len();
        if len > space.len() {
            return Err(Halt::Truncated(*op));
        }
        space.write_at(self.filled, body);
        self.copied += body.len() as u64;
        self.filled = if last { 0 } else { len };
        if last {
            done.push(Entry::Done { op: *op, len });
            self.receives.pop_front();
        }
        Ok(())
    }

    fn on_messages(&mut self, mut body: &[u8], done: &mut Batch) -> Result<(), Halt> {
        while let Some((len, rest)) = body.split_first_chunk().filter(|_| self.filled == 0) {
            let (len, message) = (u16::from_le_bytes(*len), rest);
            let message = message.split_at_checked(len.into()).ok_or(Halt::BrokenProtocol)?;
            self.on_message(message.0, true, done)?;
            body = message.1;
        }
        if body.is_empty() { Ok(()) } else { Err(Halt::BrokenProtocol) }
    }

    /// Takes a frame that is about a series of tagged messages.
    fn on_series(&mut self, kind: Kind, body: &[u8], done: &mut Batch) -> Option<()> {
        match kind {
            Kind::Ask => self.incoming.on_ask(body).filter(|()| self.filled == 0)?,
            Kind::Stop => self.incoming.stop(),
            _ => self.outgoing.on_frame(kind, body)?,
        }
        self.complete_tagged(done);
        Some(())
    }

    fn on_write(&mut self, body: &[u8], regions: &Regions, done: &mut Batch) -> Result<(), Halt> {
        let (reach, data) = Reach::read(body)
            .filter(|(reach, data)| data.len() as u64 <= reach.len)
            .ok_or(Halt::BrokenProtocol)?;
        let (memory, offset) =
            regions.admit(&reach, Access::REMOTE_WRITE).ok_or(Halt::Refused(self.consumed))?;
        memory.write_at(offset, data);
        self.copied += data.len() as u64;
        if data.len() as u64 == reach.len {
            self.peer_waits = true;
            done.extend(
                reach.notification.map(|value| Entry::Notification { value, consumed: None }),
            );
        }
        Ok(())
    }

    fn on_read(&mut self, body: &[u8]) -> Result<(), Halt> {
        let (reach, _) = Reach::read(body)
            .filter(|_| self.answers.len() < MAX_READS)
            .ok_or(Halt::BrokenProtocol)?;
        self.answers.push_back((self.consumed, reach));
        Ok(())
    }

    fn on_data(&mut self, body: &[u8], last: bool, done: &mut Batch) -> Result<(), Halt> {
        let len = self.read_filled + body.len();
        let fits = |space: &Spans| if last { len == space.len() } else { len < space.len() };
        let read =
            self.reads.front().filter(|read| fits(&read.space)).ok_or(Halt::BrokenProtocol)?;
        read.space.write_at(self.read_filled, body);
        self.copied += body.len() as u64;
        self.read_filled = if last { 0 } else { len };
        if last {
            done.push(Entry::Done { op: read.op, len: 0 });
            self.reads.pop_front();
        }
        Ok(())
    }
}
