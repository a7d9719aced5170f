//! Takes frames in order, and checks all that they say.

use evfab_api::Access;
use evfab_api::provider::{Batch, Entry, OpId};

use super::{Flow, Halt, MAX_READS, WINDOW};
use crate::connectionless::frame::{Header, Kind, Reach};
use crate::connectionless::pull::{MOST_AT_ONCE, Ranges};
use crate::connectionless::regions::Regions;
use crate::connectionless::user_memory::Spans;

/// Beside a copy of this many bytes, its system call costs next to nothing. It also keeps a call
/// far below the 2 GiB that the kernel copies at most.
const ENOUGH_TO_PULL: usize = 1 << 20;

/// How far `new` is ahead of `old`; 0 if a later frame has overtaken it.
#[inline]
fn lead(new: u16, old: u16) -> u16 {
    (new.wrapping_sub(old) as i16).max(0) as u16
}

impl Flow {
    #[inline]
    pub(in crate::connectionless) fn post_receive(&mut self, op: OpId, space: Spans) {
        self.receives.push_back((op, space));
        self.receives_posted = self.receives_posted.wrapping_add(1);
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
    pub(in crate::connectionless) fn take_whole_message(
        &mut self,
        frame: &[u8],
        done: &mut Batch,
    ) -> Option<()> {
        let (header, body) = Header::read_whole_message(frame, self.consumed as u16)?;
        let is_plain = self.filled == 0 && self.early.is_empty() && !self.has_pulls();
        let (op, space) = self.receives.front().filter(|_| is_plain)?;
        if body.len() > space.len() {
            return None;
        }
        space.write_at(0, body);
        done.push(Entry::Done { op: *op, len: body.len() });
        self.receives.pop_front();
        self.consumed += 1;
        self.take_counts(header, done);
        Some(())
    }

    /// Takes any frame but a probe or an echo.
    pub(in crate::connectionless) fn on_frame(
        &mut self,
        header: Header,
        body: &[u8],
        regions: &Regions,
        done: &mut Batch,
    ) -> Result<(), Halt> {
        self.take_counts(header, done);
        if header.kind == Kind::Ack {
            return Ok(());
        }
        let follows_pulls = header.sequence == (self.consumed + self.pulls.len() as u64) as u16;
        if header.kind == Kind::Pull && follows_pulls && self.early.is_empty() {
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
            Kind::Message => self.on_message(body, header.last, done)?,
            Kind::Pull => {
                return self.gather_pull(body, done).and_then(|()| self.finish_pulls(done));
            }
            Kind::Write => self.on_write(body, regions, done)?,
            Kind::Read => self.on_read(body)?,
            Kind::Data => self.on_data(body, header.last, done)?,
            Kind::Fence => self.peer_waits = true,
            Kind::Ack | Kind::Probe | Kind::Echo => return Err(Halt::BrokenProtocol),
        }
        self.consumed += 1;
        Ok(())
    }

    fn on_message(&mut self, body: &[u8], last: bool, done: &mut Batch) -> Result<(), Halt> {
        let (op, space) = self.receives.front().ok_or(Halt::BrokenProtocol)?;
        let len = self.filled + body.len();
        if len > space.len() {
            return Err(Halt::Truncated(*op));
        }
        space.write_at(self.filled, body);
        self.filled = if last { 0 } else { len };
        if last {
            done.push(Entry::Done { op: *op, len });
            self.receives.pop_front();
        }
        Ok(())
    }

    /// Leaves the copy for later, as one system call can read several messages.
    fn gather_pull(&mut self, body: &[u8], done: &mut Batch) -> Result<(), Halt> {
        let halt = match (Ranges::read(body), self.receives.get(self.pulls.len()), self.filled) {
            (Some(message), Some((_, space)), 0) if message.len() <= space.len() => {
                // Room for all that can come, so that no later burst allocates.
                self.pulls.reserve((WINDOW as usize).saturating_sub(self.pulls.len()));
                self.pulls.push_back(message);
                return Ok(());
            }
            (Some(_), Some((op, _)), 0) => Halt::Truncated(*op),
            _ => Halt::BrokenProtocol,
        };
        self.finish_pulls(done).and(Err(halt))
    }

    fn finish_pulls(&mut self, done: &mut Batch) -> Result<(), Halt> {
        while self.has_pulls() {
            self.pull_some(done)?;
        }
        Ok(())
    }

    /// Reads the oldest of the gathered messages, in one system call.
    pub(super) fn pull_some(&mut self, done: &mut Batch) -> Result<(), Halt> {
        let source = self.source.as_ref().ok_or(Halt::BrokenProtocol)?;
        let mut bytes = 0;
        let fits = |message: &&Ranges| {
            let has_room = bytes < ENOUGH_TO_PULL;
            bytes += message.len();
            has_room
        };
        let count = self.pulls.iter().take(MOST_AT_ONCE).take_while(fits).count();
        let spaces = self.receives.iter().map(|(_, space)| space);
        if !source.pull(self.pulls.iter().zip(spaces).take(count)) {
            return Err(Halt::Withdrawn);
        }
        for (message, (op, _)) in self.pulls.drain(..count).zip(self.receives.drain(..count)) {
            done.push(Entry::Done { op, len: message.len() });
        }
        self.consumed += count as u64;
        self.peer_waits = true;
        Ok(())
    }

    fn on_write(&mut self, body: &[u8], regions: &Regions, done: &mut Batch) -> Result<(), Halt> {
        let (reach, data) = Reach::read(body)
            .filter(|(reach, data)| data.len() as u64 <= reach.len)
            .ok_or(Halt::BrokenProtocol)?;
        let (memory, offset) =
            regions.admit(&reach, Access::REMOTE_WRITE).ok_or(Halt::Refused(self.consumed))?;
        memory.write_at(offset, data);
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
        self.read_filled = if last { 0 } else { len };
        if last {
            done.push(Entry::Done { op: read.op, len: 0 });
            self.reads.pop_front();
        }
        Ok(())
    }
}
