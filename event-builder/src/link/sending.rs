//! Frames to the peer: messages, batches, and those that keep the link going.

use evfab_api::{Buffer, Channel, ErrorKind, Part, Parts, Refused, Time};

use super::frame::{HEADER, Header, Kind, PREFIX, Terms};
use super::records::Selection;
use super::{Link, LinkState, Opening, OwnFinish, PeerFinish, SendError};

impl<C: Channel> Link<C> {
    /// How many messages or batches the peer takes now.
    pub fn credit(&self) -> u64 {
        self.allowed.saturating_sub(self.sent)
    }

    /// Sends a buffer, or up to three parts, as one message without a copy. `tag` reaches the
    /// peer beside it. Anything pushed before goes first.
    pub fn send(
        &mut self,
        message: impl Into<Parts>,
        tag: u64,
    ) -> Result<(), Refused<Parts, SendError>> {
        let message = message.into();
        let len = message.total_len();
        let checked = self.peer_limit().and_then(|limit| {
            if len > limit { Err(SendError::TooLong { len, limit }) } else { self.flush() }
        });
        match checked {
            Ok(()) => self.send_frame(Kind::Message, message, tag),
            Err(error) => Err(Refused::new(message, error)),
        }
    }

    /// Copies a small message into the batch, which goes out when it is full or due.
    #[inline]
    pub fn push(&mut self, message: &[u8]) -> Result<(), SendError> {
        self.push_with(message.len(), |space| space.copy_from_slice(message))
    }

    /// Like [`push`](Self::push), but `fill` writes the `len` bytes in place, over old contents.
    #[inline]
    pub fn push_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<(), SendError> {
        let needed = len.saturating_add(PREFIX);
        let batch = match &mut self.batch {
            Some(batch) if needed <= self.batch_limit.saturating_sub(batch.len()) => batch,
            _ => self.start_batch(len)?,
        };
        let start = batch.len();
        batch.set_len(start + needed);
        let (prefix, space) = batch[start..].split_at_mut(PREFIX);
        prefix.copy_from_slice(&(len as u32).to_le_bytes());
        fill(space);
        Ok(())
    }

    /// Sends the batch now.
    pub fn flush(&mut self) -> Result<(), SendError> {
        let Some(batch) = self.batch.take() else { return Ok(()) };
        match self.send_frame(Kind::Batch, batch.into(), 0) {
            Ok(()) => {
                self.batch_due = None;
                Ok(())
            }
            Err(mut refused) => {
                if let Some(Part::Buffer(batch)) = refused.value.pop() {
                    self.batch = Some(batch);
                }
                Err(refused.error)
            }
        }
    }

    #[cold]
    fn start_batch(&mut self, len: usize) -> Result<&mut Buffer, SendError> {
        let size = self.peer_limit()?.min(self.memory.options.message_size);
        if len.saturating_add(PREFIX) > size {
            return Err(SendError::TooLong { len, limit: size.saturating_sub(PREFIX) });
        }
        self.flush()?;
        let batches = self.memory.batches.as_ref().ok_or(SendError::NoBatching)?;
        self.batch_limit = size;
        Ok(self.batch.insert(batches.take().ok_or(SendError::Stalled)?))
    }

    /// The longest message that the peer takes, if the link takes messages.
    fn peer_limit(&self) -> Result<usize, SendError> {
        match (self.state(), self.peer_terms) {
            (LinkState::Open, Some(terms)) => Ok(terms.message_size as usize),
            (LinkState::Opening, _) if !self.is_finishing() => Err(SendError::Stalled),
            _ => Err(SendError::Ended),
        }
    }

    /// Returns when the batch falls due. One that is overdue waits for an event.
    pub(super) fn flush_if_due(&mut self) -> Time {
        if self.batch.is_none() {
            return Time::NEVER;
        }
        let due = *self.batch_due.get_or_insert(self.now + self.memory.options.flush_after);
        if due > self.now && !self.is_finishing() {
            return due;
        }
        let _ = self.flush();
        Time::NEVER
    }

    pub(super) fn send_frame(
        &mut self,
        kind: Kind,
        mut parts: Parts,
        value: u64,
    ) -> Result<(), Refused<Parts, SendError>> {
        let (granted, records) = (self.grantable(), self.records.select());
        // A message never overtakes a record.
        let header = (self.credit() > 0 && records.is_all)
            .then(|| self.header(kind, records, parts.total_len(), value));
        let Some(header) = header.flatten() else {
            return Err(Refused::new(parts, SendError::Stalled));
        };
        parts.push_front(header);
        match self.channel.send_parts(parts, 0) {
            Ok(()) => {
                self.sent += 1;
                self.on_posted(granted, records);
                Ok(())
            }
            Err(Refused { value: mut parts, error, .. }) => {
                parts.rotate_left(1);
                parts.pop();
                let error = match error.kind() {
                    ErrorKind::QueueFull => SendError::Stalled,
                    _ => SendError::Channel(error),
                };
                Err(Refused::new(parts, error))
            }
        }
    }

    /// Sends the most pressing frame that needs no credit. One at a time is in flight, so a
    /// stalled channel gathers no backlog of them.
    pub(super) fn send_control(&mut self) {
        let Some(kind) = self.control_due().filter(|_| !self.control_in_flight) else { return };
        let options = &self.memory.options;
        let terms = Terms {
            message_size: options.message_size as u32,
            heartbeat_micros: options.heartbeat_pause().as_micros().min(u32::MAX.into()) as u32,
        };
        let value = if kind == Kind::Hello { terms.pack() } else { 0 };
        let (granted, records) = (self.grantable(), self.records.select());
        let Some(header) = self.header(kind, records, 0, value) else { return };
        // After a refusal, `Connected`, `Room` or `Closed` follows.
        if self.channel.send(header, 0).is_ok() {
            self.control_in_flight = true;
            self.on_connected();
            self.opening = Opening::HelloSent;
            match kind {
                Kind::Finish => self.own_finish = OwnFinish::FinishSent,
                Kind::Confirm => self.own_finish = OwnFinish::ConfirmSent,
                _ => {}
            }
            self.on_posted(granted, records);
        }
    }

    fn control_due(&self) -> Option<Kind> {
        match (self.own_finish, self.peer_finish) {
            _ if self.opening != Opening::HelloSent => Some(Kind::Hello),
            (OwnFinish::NotWanted | OwnFinish::Wanted, _) if self.records.are_waiting() => {
                Some(Kind::Update)
            }
            (OwnFinish::Wanted, _) if self.batch.is_none() => Some(Kind::Finish),
            (OwnFinish::FinishSent, PeerFinish::Finish | PeerFinish::Confirm) => {
                Some(Kind::Confirm)
            }
            _ => {
                let beat = self.now >= self.last_sent + self.heartbeat();
                (beat || self.note_is_urgent || self.grant_is_due()).then_some(Kind::Update)
            }
        }
    }

    fn header(
        &self,
        kind: Kind,
        records: Selection,
        payload_len: usize,
        value: u64,
    ) -> Option<Buffer> {
        let mut buffer = self.memory.headers.take()?;
        let header = Header {
            kind,
            records_len: records.len as u16,
            payload_len: payload_len as u32,
            sequence: self.next_sequence,
            granted: self.grantable(),
            value,
            note: self.note,
        };
        buffer.set_len(HEADER + records.len);
        header.write(&mut &mut buffer[..HEADER]);
        self.records.write(records, &mut buffer[HEADER..]);
        Some(buffer)
    }

    fn on_posted(&mut self, granted: u64, records: Selection) {
        self.next_sequence = self.next_sequence.wrapping_add(1);
        self.granted = granted;
        self.last_sent = self.now;
        self.records.on_sent(records);
        self.note_is_urgent = !records.is_all;
    }
}
