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
//!
//! An acceptor answers in the connector's version. If an older one refuses, the connector calls again
//! in that one's.

use std::net::SocketAddr;

use super::channels::{Attempt, Channel, Stage};
use super::control_message::{Bye, Card, ControlMessage, Garbled, VERSION};
use super::control_sockets::{HangUp, Purpose};
use super::endpoints::Assignment;
use super::flow::Flow;
use super::frame::Mark;
use super::{Connectionless, ControlSockets, Fabric};
use crate::provider::{ControlEvent, errno};
use crate::{HandleId, RawError};

const REFUSED: RawError = RawError::new(errno::ECONNREFUSED, 0);
const REJECTED: RawError = RawError::new(errno::ECONNREFUSED, 1);
const MISMATCH: RawError = RawError::new(errno::EPROTONOSUPPORT, 0);
const BROKEN_PROTOCOL: RawError = RawError::new(errno::EPROTO, 0);

impl<F: Fabric> Connectionless<F> {
    pub(super) fn write(&mut self, socket: usize, what: &ControlMessage) -> Result<(), RawError> {
        self.fabric.sockets().write(socket, &what.to_bytes(self.sockets.version(socket)))
    }

    fn add_channel(&mut self, id: HandleId, socket: usize, stage: Stage) {
        self.sockets.set_purpose(socket, Purpose::Channel(id.index()));
        let mut flow = Flow::new(self.settings.frame_size, self.settings.zero_copy_above);
        flow.lease = self.fabric.lease();
        let mark = Mark::new(id.index(), self.fabric.random());
        self.channels.add(Channel::new(id, mark, stage, socket, flow));
    }

    /// Refuses an index that is out of range or in use.
    fn check_free(&mut self, id: HandleId) -> Result<(), RawError> {
        let taken = id.index() >= Mark::INDICES || self.channels.get(id.index()).is_some();
        if taken { Err(RawError::new(errno::EINVAL, 0)) } else { Ok(()) }
    }

    pub(super) fn start_connecting(
        &mut self,
        id: HandleId,
        peer: SocketAddr,
        data: &[u8],
    ) -> Result<(), RawError> {
        self.check_free(id)?;
        let socket = self.fabric.sockets().connect(peer)?;
        let attempt = Attempt { peer, data: data.to_vec(), version: VERSION };
        self.add_channel(id, socket, Stage::Connecting(attempt));
        Ok(())
    }

    pub(super) fn accept_request(
        &mut self,
        request: u64,
        id: HandleId,
        data: &[u8],
    ) -> Result<(), RawError> {
        self.check_free(id).inspect_err(|_| self.reject_request(request, &[]))?;
        let socket = self.requests.remove(&request).ok_or(RawError::new(errno::ECONNRESET, 0))?;
        self.add_channel(id, socket, Stage::Accepted);
        self.agree_on_version(id.index(), socket);
        let answered = self.assign_endpoint(id.index(), socket).and_then(|card| {
            self.write(socket, &ControlMessage::Accept { card, data: data.to_vec() })
        });
        answered.inspect_err(|_| _ = self.close_channel(id))
    }

    fn agree_on_version(&mut self, index: usize, socket: usize) {
        let (version, has_tagged) = (self.sockets.version(socket), self.fabric.has_tagged());
        self.channel(index).flow.set_version(version, has_tagged);
    }

    fn call_again(
        &mut self,
        index: usize,
        socket: usize,
        attempt: Attempt,
    ) -> Result<(), RawError> {
        self.lose_socket(index, socket);
        let socket = self.fabric.sockets().connect(attempt.peer)?;
        self.sockets.set_purpose(socket, Purpose::Channel(index));
        self.sockets.set_version(socket, attempt.version);
        let channel = self.channel(index);
        (channel.socket, channel.stage) = (Some(socket), Stage::Connecting(attempt));
        Ok(())
    }

    fn channel(&mut self, index: usize) -> &mut Channel {
        self.channels.get(index).expect("a socket's purpose changes as its channel closes")
    }

    fn assign_endpoint(&mut self, index: usize, socket: usize) -> Result<Card, RawError> {
        let (local, _) = self.fabric.sockets().addresses(socket)?;
        let (assignment, name) = self.endpoints.assign(&mut self.fabric, local.ip())?;
        let channel = self.channel(index);
        channel.assignment = Some(assignment);
        Ok(Card { mark: channel.mark, name })
    }

    fn join(&mut self, index: usize, peer: &Card, next: Stage) -> Result<(), RawError> {
        let channel = self.channels.get(index).ok_or(BROKEN_PROTOCOL)?;
        self.endpoints.join(channel.assignment.as_mut().ok_or(BROKEN_PROTOCOL)?, &peer.name)?;
        (channel.flow.mark, channel.owes_probe) = (peer.mark, next == Stage::Probing);
        channel.stage = next;
        self.pump(index);
        Ok(())
    }

    pub(super) fn say_ready(&mut self, index: usize) {
        let channel = self.channel(index);
        let (socket, can_pull) = (channel.socket, channel.flow.source.is_some());
        // If this fails, the socket's end follows.
        let _ = socket.map(|socket| self.write(socket, &ControlMessage::Ready { can_pull }));
        self.announce(index, Vec::new());
    }

    fn announce(&mut self, index: usize, data: Vec<u8>) {
        let channel = self.channel(index);
        channel.stage = Stage::Open;
        let channel = channel.id;
        self.channels.events.push_back(ControlEvent::Connected { channel, data });
    }

    pub(super) fn on_socket(&mut self, socket: usize) {
        match self.sockets.purpose(socket) {
            None => {}
            Some(Purpose::Stranger { .. }) => self.read_stranger(socket, false),
            Some(&Purpose::Request(request)) => self.read_requester(socket, request),
            Some(&Purpose::Channel(index)) => {
                if let Err(raw) = self.read_peer(index, socket) {
                    self.channels.fail(index, raw);
                }
            }
            Some(Purpose::Parting(_)) => match self.sockets.read(self.fabric.sockets(), socket) {
                Ok(None | Some(ControlMessage::Ready { .. })) => {}
                last => {
                    if let Some(Purpose::Parting(assignment)) =
                        self.sockets.close(self.fabric.sockets(), socket)
                    {
                        self.leave(assignment);
                    }
                    last.err().into_iter().for_each(|_| self.fabric.on_peer_lost());
                }
            },
        }
    }

    fn read_peer(&mut self, index: usize, socket: usize) -> Result<(), RawError> {
        if let Stage::Connecting(attempt) = &self.channel(index).stage {
            let (attempt, fabric) = (attempt.clone(), self.settings.name.clone());
            if self.fabric.sockets().is_connected(socket)? {
                let request = ControlMessage::Request { fabric, data: attempt.data.clone() };
                self.channel(index).stage = Stage::Requested(attempt);
                self.write(socket, &request)?;
            }
            return Ok(());
        }
        while self.channel(index).socket.is_some() {
            match self.sockets.read(self.fabric.sockets(), socket) {
                Ok(None) => break,
                Ok(Some(message)) => {
                    let version = self.sockets.version(socket);
                    if let Stage::Requested(attempt) = &self.channel(index).stage
                        && version < attempt.version
                        && !matches!(message, ControlMessage::Accept { .. })
                    {
                        let attempt = Attempt { version, ..attempt.clone() };
                        return self.call_again(index, socket, attempt);
                    }
                    self.on_message(index, socket, message)?;
                }
                Err(hang_up) => self.on_hang_up(index, socket, hang_up)?,
            }
        }
        Ok(())
    }

    fn on_message(
        &mut self,
        index: usize,
        socket: usize,
        message: ControlMessage,
    ) -> Result<(), RawError> {
        let channel = self.channel(index);
        match (&mut channel.stage, message) {
            (_, ControlMessage::Bye(bye)) => self.on_bye(index, socket, bye),
            (Stage::Requested(_), ControlMessage::Gone) => return Err(REFUSED),
            (Stage::Requested(_), ControlMessage::Mismatch { fabric }) => {
                let ours = &self.settings.name;
                tracing::warn!(theirs = ?fabric, ours, "the peer runs on another fabric");
                return Err(MISMATCH);
            }
            (Stage::Requested(_), ControlMessage::Reject { data }) => {
                self.channels.end(index, Some(REJECTED), data);
            }
            (Stage::Requested(_), ControlMessage::Accept { card: theirs, data }) => {
                self.agree_on_version(index, socket);
                let card = self.assign_endpoint(index, socket)?;
                self.join(index, &theirs, Stage::Joined(data))?;
                self.write(socket, &ControlMessage::Join { card })?;
            }
            (Stage::Accepted, ControlMessage::Join { card }) => {
                self.join(index, &card, Stage::Probing)?
            }
            (Stage::Joined(data), ControlMessage::Ready { can_pull }) => {
                let data = std::mem::take(data);
                channel.flow.lends = can_pull && channel.flow.lease.is_some();
                self.announce(index, data);
                self.pump(index);
            }
            _ => return Err(BROKEN_PROTOCOL),
        }
        Ok(())
    }

    /// Hangs up too, and takes in what the peer sent before it stopped.
    fn lose_socket(&mut self, index: usize, socket: usize) {
        self.sockets.close(self.fabric.sockets(), socket);
        let channel = self.channel(index);
        channel.socket = None;
        let endpoint = channel.assignment.as_ref().map(Assignment::endpoint);
        endpoint.into_iter().for_each(|endpoint| self.drain(endpoint));
    }

    fn on_bye(&mut self, index: usize, socket: usize, bye: Bye) {
        self.lose_socket(index, socket);
        if self.channel(index).stage == Stage::Open {
            self.finish_tagged_sends(index, bye.delivered);
        }
        let Some(Some(channel)) = self.channels.all.get_mut(index) else { return };
        if channel.stage == Stage::Open {
            channel.flow.acknowledge(bye.consumed, &mut self.channels.done);
            if let Some(op) = bye.refused.and_then(|frame| channel.flow.rma_in(frame)) {
                self.channels.fail_operation(index, op, errno::EACCES);
            }
        }
        self.channels.end(index, None, Vec::new());
    }

    fn on_hang_up(&mut self, index: usize, socket: usize, how: HangUp) -> Result<(), RawError> {
        let is_first_answer = matches!(self.channel(index).stage, Stage::Requested(_));
        self.lose_socket(index, socket);
        match how {
            HangUp::Closed => {
                self.fabric.on_peer_lost();
                self.channels.end(index, None, Vec::new());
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

    fn leave(&mut self, assignment: Assignment) {
        self.drain(assignment.endpoint());
        self.endpoints.leave(assignment);
    }

    /// After `Ok`, nothing touches the channel's buffers. No event names it any more.
    pub(super) fn close_channel(&mut self, id: HandleId) -> Result<(), RawError> {
        let Some(channel) = self.channels.remove(id.index()) else {
            let is_unclosed = self.unclosed.iter().any(|other| other.index() == id.index());
            return if is_unclosed { Err(RawError::new(errno::EBUSY, 0)) } else { Ok(()) };
        };
        // It stays in the list if this fails or panics.
        self.unclosed.push(channel.id);
        let taken_back = self.take_all_back(&channel);
        self.unclosed.pop_if(|_| taken_back.is_ok());
        let bye = ControlMessage::Bye(Bye {
            consumed: channel.flow.consumed(),
            refused: channel.refused,
            delivered: channel.flow.incoming.delivered(),
        });
        match (channel.socket, channel.assignment) {
            (Some(socket), Some(assignment)) if assignment.has_peer() => {
                let _ = self.write(socket, &bye);
                self.sockets.set_purpose(socket, Purpose::Parting(assignment));
            }
            (socket, assignment) => {
                if let Some(socket) = socket {
                    self.sockets.close(self.fabric.sockets(), socket);
                }
                assignment.into_iter().for_each(|assignment| self.leave(assignment));
            }
        }
        taken_back
    }
}
