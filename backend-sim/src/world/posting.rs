//! Takes operations from the engine and puts them on the wire.

use evfab_api::provider::{OpId, RemoteAddress, Segment, errno};
use evfab_api::{Call, HandleId, RawError};

use super::World;
use super::packet::{Body, HEADER_BYTES, Payload, Write};
use super::state::{Completion, EndpointId, Receive, Stage};
use crate::dma::Spans;
use crate::fault::FaultPoint;

/// An operation on the send queue.
#[derive(Clone, Copy)]
pub(crate) enum Transfer {
    Inject,
    Send(OpId),
    Write(RemoteAddress, Option<u32>, OpId),
    Read(RemoteAddress, OpId),
    Fence(OpId),
}

impl Transfer {
    fn call_and_op(self) -> (Call, Option<OpId>) {
        match self {
            Self::Inject => (Call::Send, None),
            Self::Send(op) => (Call::Send, Some(op)),
            Self::Write(_, _, op) | Self::Fence(op) => (Call::Write, Some(op)),
            Self::Read(_, op) => (Call::Read, Some(op)),
        }
    }
}

impl World {
    pub(super) fn endpoint_of(&self, process: usize, channel: HandleId) -> Option<EndpointId> {
        let id = (*self.processes[process].channels.get(channel.index())?)?;
        (self.endpoints[id].channel == channel).then_some(id)
    }

    pub(crate) fn has_had_endpoints(&self, process: usize) -> bool {
        !self.processes[process].channels.is_empty()
    }

    /// The endpoint, if it takes a post now.
    fn admit(
        &mut self,
        process: usize,
        channel: HandleId,
        call: Call,
    ) -> Result<EndpointId, RawError> {
        let host = self.living_host(process, call)?;
        let id = self
            .endpoint_of(process, channel)
            .filter(|id| !matches!(self.endpoints[*id].stage, Stage::Connecting | Stage::Accepting))
            .ok_or(RawError::of_call(call, errno::ENOTCONN))?;
        self.pass_post(host, call).map(|()| id)
    }

    /// Fails with `EAGAIN` while a fault keeps the host busy.
    #[inline]
    pub(super) fn pass_post(&mut self, host: usize, call: Call) -> Result<(), RawError> {
        if let Some(fault) = self.pass(host, FaultPoint::Post) {
            self.hosts[host].busy_posts = fault.count;
        }
        if self.hosts[host].busy_posts > 0 {
            self.hosts[host].busy_posts -= 1;
            return Err(RawError::of_call(call, errno::EAGAIN));
        }
        Ok(())
    }

    /// Whether a queue pair's send queue takes one more, or a socket's buffer `len` bytes more.
    fn has_room(&mut self, id: EndpointId, len: usize) -> bool {
        let fits = |world: &Self| {
            let endpoint = &world.endpoints[id];
            let (sent, gone) = (endpoint.copies_sent, endpoint.copies_gone);
            if world.profile.has_queue_pairs() {
                endpoint.unanswered.len() + sent.messages - gone.messages
                    < world.profile.queue_depth()
            } else {
                sent.bytes - gone.bytes + HEADER_BYTES + len <= world.network.socket_buffer
            }
        };
        if fits(self) {
            return true;
        }
        if let Some(peer) = self.endpoints.get(self.endpoints[id].peer.endpoint) {
            self.endpoints[id].copies_gone = peer.copies_received;
        }
        fits(self)
    }

    /// # Safety
    ///
    /// As for the [`Provider`](evfab_api::provider::Provider) method that `transfer` names.
    pub(crate) unsafe fn post(
        &mut self,
        process: usize,
        channel: HandleId,
        segments: &[Segment],
        transfer: Transfer,
    ) -> Result<(), RawError> {
        let (call, op) = transfer.call_and_op();
        let spans = Spans::new(segments).ok_or(RawError::of_call(call, errno::EINVAL))?;
        let len = spans.len();
        if len > if op.is_some() { 1 << 30 } else { self.profile.inject_size() } {
            return Err(RawError::of_call(call, errno::EMSGSIZE));
        }
        self.prefetch_channels_after(process, channel.index());
        let id = self.admit(process, channel, call)?;
        let (queue_pair, has_room) = (self.profile.has_queue_pairs(), self.has_room(id, len));
        let endpoint = &mut self.endpoints[id];
        if queue_pair && !has_room {
            return Err(RawError::of_call(call, errno::EAGAIN));
        }
        match (endpoint.stage, op) {
            (Stage::Open, _) => {}
            (Stage::Failed, Some(op)) => {
                let raw = self.profile.raw((errno::ECANCELED, 5), (errno::ENOTCONN, 0));
                self.enqueue(id, Completion::Failed(op, raw));
                return Ok(());
            }
            _ => {
                endpoint.unanswered.extend(op);
                return Ok(());
            }
        }
        let fits_socket = !queue_pair && has_room;
        let body = match transfer {
            // A message behind one that waits for the socket buffer must wait too.
            Transfer::Send(op) if !(fits_socket && endpoint.unanswered.is_empty()) => {
                Body::Message(Payload::Lent(spans), Some(op))
            }
            Transfer::Inject | Transfer::Send(_) => {
                endpoint.copies_sent.count(len);
                let mut bytes = self.spares.take();
                // SAFETY: the caller vouches for the segments during this call.
                unsafe { spans.copy_into(&mut bytes) };
                self.send(id, Body::Message(Payload::Copied(bytes), None));
                op.into_iter().for_each(|op| _ = self.complete(id, op, 0));
                return Ok(());
            }
            Transfer::Write(target, notification, op) => {
                Body::Write(Box::new(Write { data: spans, target, notification, op, begun: None }))
            }
            Transfer::Read(source, op) => Body::Read(Box::new(spans), source, op),
            Transfer::Fence(op) => Body::Fence(op),
        };
        endpoint.unanswered.extend(op);
        self.send(id, body);
        Ok(())
    }

    /// Without `space` the message is thrown away.
    ///
    /// # Safety
    ///
    /// As for [`Provider::receive`](evfab_api::provider::Provider::receive).
    pub(crate) unsafe fn post_receive(
        &mut self,
        process: usize,
        channel: HandleId,
        space: Option<&[Segment]>,
        op: OpId,
    ) -> Result<(), RawError> {
        let invalid = RawError::of_call(Call::Recv, errno::EINVAL);
        let space = space.map(|space| Spans::new(space).ok_or(invalid)).transpose()?;
        let id = self.admit(process, channel, Call::Recv)?;
        let endpoint = &mut self.endpoints[id];
        if endpoint.receives.len() >= self.profile.queue_depth() {
            return Err(RawError::of_call(Call::Recv, errno::EAGAIN));
        }
        if endpoint.stage == Stage::Failed {
            self.enqueue(id, Completion::Failed(op, self.profile.flushed()));
            return Ok(());
        }
        endpoint.receives.push_back(Receive { space, op });
        if endpoint.stalled {
            self.wake_inbox(id);
        }
        Ok(())
    }
}
