//! How a channel opens and ends.
//!
//! ```text
//! connector                        acceptor
//!   Request          -- TCP -->
//!                    <-- TCP --    Accept, with its card
//!   Join, with card  -- TCP -->
//!                    <- fabric -   Probe
//!   Echo             - fabric ->
//!                    <-- TCP --    Ready
//! ```
//!
//! So neither sends a frame before the other has it in its address vector, and a channel is
//! connected only once the fabric has worked both ways.

use std::net::SocketAddr;

use evfab_api::provider::{ControlEvent, errno};
use evfab_api::{HandleId, RawError};

use super::Connectionless;
use super::channels::{RdmChannel, Stage};
use super::control_message::{Card, ControlMessage, Garbled, VERSION};
use super::control_sockets::{HangUp, Purpose, socket_error};
use super::endpoints::Assignment;
use super::flow::Flow;
use super::frame::Mark;
use super::pull::Lease;
use crate::os::random;

const REFUSED: RawError = RawError::new(errno::ECONNREFUSED, 0);
const REJECTED: RawError = RawError::new(errno::ECONNREFUSED, 1);
const MISMATCH: RawError = RawError::new(errno::EPROTONOSUPPORT, 0);
const BROKEN_PROTOCOL: RawError = RawError::new(errno::EPROTO, 0);

impl Connectionless {
    fn add_link(&mut self, id: HandleId, line: usize, stage: Stage) {
        let index = id.index();
        self.lines.open[line].purpose = Purpose::Channel(index);
        let mut flow = Flow::new(self.ports.plan.sent_size);
        flow.lease = self.ports.plan.is_shm.then(Lease::new);
        self.links.all.resize_with(self.links.all.len().max(index + 1), || None);
        self.links.all[index] = Some(RdmChannel {
            id,
            mark: Mark::new(index, random()),
            stage,
            line: Some(line),
            seat: None,
            flow,
            owes_probe: false,
            waiting: None,
            refused: None,
            due: false,
        });
        self.links.watched.push(id);
    }

    /// Refuses an index that is out of range or in use.
    fn check_free(&mut self, channel: HandleId) -> Result<(), RawError> {
        let taken = channel.index() >= Mark::INDICES || self.links.get(channel.index()).is_some();
        if taken { Err(RawError::new(errno::EINVAL, 0)) } else { Ok(()) }
    }

    pub(super) fn start_connecting(
        &mut self,
        channel: HandleId,
        peer: SocketAddr,
        data: &[u8],
    ) -> Result<(), RawError> {
        self.check_free(channel)?;
        let line = self.lines.dial(peer, Purpose::Channel(channel.index()));
        let line = line.map_err(|error| socket_error(&error))?;
        self.add_link(channel, line, Stage::Dialling(data.to_vec()));
        Ok(())
    }

    pub(super) fn accept_request(
        &mut self,
        request: u64,
        channel: HandleId,
        data: &[u8],
    ) -> Result<(), RawError> {
        self.check_free(channel).inspect_err(|_| self.reject_request(request, &[]))?;
        let line = self.take_request(request)?;
        self.add_link(channel, line, Stage::Accepted);
        let said = self.assign_endpoint(channel.index(), line).and_then(|card| {
            self.lines.open[line].say(&ControlMessage::Accept { card, data: data.to_vec() })
        });
        said.inspect_err(|_| self.close_link(channel))
    }

    fn link(&mut self, index: usize) -> &mut RdmChannel {
        self.links.get(index).expect("a channel's line goes before its link")
    }

    fn assign_endpoint(&mut self, index: usize, line: usize) -> Result<Card, RawError> {
        let local = self.lines.open[line].stream.local_addr();
        let (seat, name) =
            self.ports.assign_endpoint(local.map_err(|error| socket_error(&error))?.ip())?;
        let link = self.link(index);
        link.seat = Some(seat);
        Ok(Card { mark: link.mark, name })
    }

    fn join(&mut self, index: usize, peer: &Card, next: Stage) -> Result<(), RawError> {
        let Some(Some(link)) = self.links.all.get_mut(index) else { return Err(BROKEN_PROTOCOL) };
        self.ports.join(link.seat.as_mut().ok_or(BROKEN_PROTOCOL)?, &peer.name)?;
        (link.flow.mark, link.owes_probe) = (peer.mark, next == Stage::Probing);
        link.stage = next;
        self.pump(index);
        Ok(())
    }

    pub(super) fn say_ready(&mut self, index: usize) {
        let link = self.link(index);
        let (line, can_pull) = (link.line, link.flow.source.is_some());
        // If this fails, the line's end follows.
        let _ = line.map(|line| self.lines.open[line].say(&ControlMessage::Ready { can_pull }));
        self.announce(index, Vec::new());
    }

    fn announce(&mut self, index: usize, data: Vec<u8>) {
        let link = self.link(index);
        link.stage = Stage::Open;
        let channel = link.id;
        self.links.events.push_back(ControlEvent::Connected { channel, data });
    }

    pub(super) fn on_line(&mut self, key: usize) {
        let Some(line) = self.lines.open.get_mut(key) else { return };
        match line.purpose {
            Purpose::Stranger { .. } => self.hear_stranger(key, false),
            Purpose::Request(request) => self.hear_requester(key, request),
            Purpose::Channel(index) => {
                if let Err(raw) = self.hear_peer(index, key) {
                    self.links.fail(index, raw);
                }
            }
            Purpose::Parting(_) => match line.hear() {
                Ok(None | Some(ControlMessage::Ready { .. })) => {}
                heard => {
                    if let Purpose::Parting(seat) = self.lines.hang_up(key) {
                        self.leave(seat);
                    }
                    heard.err().into_iter().for_each(|_| self.ports.remove_stale_files());
                }
            },
        }
    }

    fn hear_peer(&mut self, index: usize, line: usize) -> Result<(), RawError> {
        if let Stage::Dialling(data) = &self.link(index).stage {
            let request =
                ControlMessage::Request { data: data.clone(), fabric: self.fabric.clone() };
            if self.lines.is_up(line).map_err(|error| socket_error(&error))? {
                self.link(index).stage = Stage::Requested;
                self.lines.open[line].say(&request)?;
            }
            return Ok(());
        }
        while self.link(index).line.is_some() {
            match self.lines.open[line].hear() {
                Ok(None) => break,
                Ok(Some(greeting)) => self.on_greeting(index, line, greeting)?,
                Err(hang_up) => self.on_hang_up(index, line, hang_up)?,
            }
        }
        Ok(())
    }

    fn on_greeting(
        &mut self,
        index: usize,
        line: usize,
        heard: ControlMessage,
    ) -> Result<(), RawError> {
        let link = self.link(index);
        match (&mut link.stage, heard) {
            (_, ControlMessage::Bye { consumed, refused }) => {
                self.on_bye(index, line, consumed, refused)
            }
            (Stage::Requested, ControlMessage::Gone) => return Err(REFUSED),
            (Stage::Requested, ControlMessage::Mismatch { fabric }) => {
                tracing::warn!(theirs = ?fabric, ours = self.fabric, "the peer runs on another fabric");
                return Err(MISMATCH);
            }
            (Stage::Requested, ControlMessage::Reject { data }) => {
                self.links.end(index, Some(REJECTED), data);
            }
            (Stage::Requested, ControlMessage::Accept { card: theirs, data }) => {
                let card = self.assign_endpoint(index, line)?;
                self.join(index, &theirs, Stage::Joined(data))?;
                self.lines.open[line].say(&ControlMessage::Join { card })?;
            }
            (Stage::Accepted, ControlMessage::Join { card }) => {
                self.join(index, &card, Stage::Probing)?
            }
            (Stage::Joined(data), ControlMessage::Ready { can_pull }) => {
                let data = std::mem::take(data);
                link.flow.lends = can_pull && link.flow.lease.is_some();
                self.announce(index, data);
                self.pump(index);
            }
            _ => return Err(BROKEN_PROTOCOL),
        }
        Ok(())
    }

    /// Hangs up too, and takes in what the peer sent before it stopped.
    fn lose_line(&mut self, index: usize, line: usize) {
        self.lines.hang_up(line);
        let link = self.link(index);
        link.line = None;
        link.seat.as_ref().map(Assignment::port).into_iter().for_each(|port| self.drain(port));
    }

    fn on_bye(&mut self, index: usize, line: usize, consumed: u64, refused: Option<u64>) {
        self.lose_line(index, line);
        let Some(Some(link)) = self.links.all.get_mut(index) else { return };
        if link.stage == Stage::Open {
            link.flow.acknowledge(consumed, &mut self.links.done);
            if let Some(op) = refused.and_then(|frame| link.flow.rma_in(frame)) {
                self.links.fail_operation(index, op, errno::EACCES);
            }
        }
        self.links.end(index, None, Vec::new());
    }

    fn on_hang_up(&mut self, index: usize, line: usize, how: HangUp) -> Result<(), RawError> {
        let is_first_answer = self.link(index).stage == Stage::Requested;
        self.lose_line(index, line);
        match how {
            HangUp::Closed => {
                self.ports.remove_stale_files();
                self.links.end(index, None, Vec::new());
                Ok(())
            }
            HangUp::Failed(raw) => Err(raw),
            HangUp::Garbled(Garbled::OtherVersion(theirs)) => {
                Err(RawError::new(MISMATCH.err, u16::from_be_bytes([theirs, VERSION]).into()))
            }
            HangUp::Garbled(_) if is_first_answer => Err(RawError::new(errno::ENOPROTOOPT, 0)),
            HangUp::Garbled(_) => Err(BROKEN_PROTOCOL),
        }
    }

    fn leave(&mut self, seat: Assignment) {
        self.drain(seat.port());
        self.ports.leave(seat);
    }

    /// From here on nothing touches the channel's buffers, and no event names it.
    pub(super) fn close_link(&mut self, channel: HandleId) {
        let slot = self.links.all.get_mut(channel.index());
        let Some(link) = slot.and_then(Option::take) else { return };
        self.links.events.retain(|event| match event {
            ControlEvent::Connected { channel: id, .. }
            | ControlEvent::Shutdown { channel: id }
            | ControlEvent::Error { source: id, .. } => *id != link.id,
            _ => true,
        });
        let bye = ControlMessage::Bye { consumed: link.flow.consumed(), refused: link.refused };
        match (link.line, link.seat) {
            (Some(line), Some(seat)) if seat.has_peer() => {
                let _ = self.lines.open[line].say(&bye);
                self.lines.open[line].purpose = Purpose::Parting(seat);
            }
            (line, seat) => {
                if let Some(line) = line {
                    self.lines.hang_up(line);
                }
                seat.into_iter().for_each(|seat| self.leave(seat));
            }
        }
    }
}
