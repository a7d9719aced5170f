//! Frames from the peer, and the receives that back its credits.

use std::task::{Context, Poll};

use bytes::Buf;
use evfab_api::{Buffer, Channel};

use super::frame::{HEADER, Header, Kind, Terms};
use super::memory::SPARE_RECEIVES;
use super::{Delivery, Link, OwnFinish, PeerFinish, Violation};

impl<C: Channel> Link<C> {
    pub(super) fn on_frame(&mut self, mut buffer: Buffer) -> Result<Option<Delivery>, Violation> {
        let header = Header::parse(&buffer, self.memory.options.has_records)?;
        self.check_order(&header)?;
        self.expected_sequence = header.sequence.wrapping_add(1);
        self.allowed = self.allowed.max(header.granted);
        self.peer_note = header.note;
        self.last_heard = self.now;
        let payload_start = HEADER + usize::from(header.records_len);
        self.records.on_received(&buffer[HEADER..payload_start]);
        match header.kind {
            Kind::Message | Kind::Batch => {
                self.received += 1;
                buffer.advance(payload_start);
                let tag = (header.kind == Kind::Message).then_some(header.value);
                return Ok(Some(Delivery { buffer, tag }));
            }
            Kind::Hello => self.peer_terms = Some(Terms::unpack(header.value)),
            Kind::Update => {}
            Kind::Finish => {
                self.peer_finish = PeerFinish::Finish;
                if !self.memory.options.holds_finish {
                    self.finish();
                }
            }
            Kind::Confirm => self.peer_finish = PeerFinish::Confirm,
        }
        self.post(buffer);
        Ok(None)
    }

    fn check_order(&self, header: &Header) -> Result<(), Violation> {
        let allowed = match header.kind {
            Kind::Hello => self.peer_terms.is_none(),
            _ if self.peer_terms.is_none() => false,
            Kind::Update => true,
            Kind::Message | Kind::Batch | Kind::Finish => self.peer_finish == PeerFinish::None,
            Kind::Confirm => {
                self.own_finish >= OwnFinish::FinishSent && self.peer_finish != PeerFinish::None
            }
        };
        if !allowed || header.sequence != self.expected_sequence {
            return Err(Violation::Order);
        }
        if header.kind.takes_credit() && self.received >= self.granted {
            return Err(Violation::Credit);
        }
        Ok(())
    }

    /// Posts the buffers that have come back. One that comes back later wakes the transport.
    pub(crate) fn post_receives(&mut self) {
        while self.receives_posted < self.memory.inbox.count() && self.outcome.is_none() {
            let mut context = Context::from_waker(&self.memory.waker);
            let Poll::Ready(buffer) = self.memory.inbox.poll_take(&mut context) else { return };
            if !self.post(buffer) {
                return;
            }
        }
    }

    /// A refusal needs no handling: `Room` or `Closed` follows.
    fn post(&mut self, buffer: Buffer) -> bool {
        let posted = self.channel.receive(buffer, 0).is_ok();
        self.receives_posted += usize::from(posted);
        posted
    }

    /// The grant that the posted receives can back.
    pub(super) fn grantable(&self) -> u64 {
        let backed = self.receives_posted.saturating_sub(SPARE_RECEIVES) as u64;
        self.granted.max(self.received + backed)
    }

    /// Grants go out in bunches, unless the peer has run dry.
    pub(super) fn grant_is_due(&self) -> bool {
        let fresh = self.grantable() - self.granted;
        let bunch = (self.memory.options.credits as u64 / 4).max(1);
        let wanted = fresh >= bunch || (fresh > 0 && self.granted == self.received);
        wanted && self.peer_finish == PeerFinish::None
    }
}
