//! Works through an endpoint's inbox, which is where bytes move.
//!
//! Every `unsafe` call here rests on the same facts:
//!
//! 1. An operation's memory is valid until it completes or its endpoint closes.
//! 2. An operation completes only through the answer that is sent here after its memory was used,
//!    or when its endpoint stops being `Open`, which is for good. So the memory in a packet is valid
//!    if the endpoint that posted it is open. That is checked before each copy.
//! 3. A posted receive leaves its queue before it completes.
//! 4. `locate` gives memory that is registered now. A write that has begun holds up the inbox, and
//!    with it the answer to any later fence, as `Quirks::RMA_OUTLIVES_REGION` requires.

use std::time::Duration;

use evfab_api::provider::{Entry, OpId, errno};
use evfab_api::{Access, RawError};

use super::World;
use super::event_queue::Action;
use super::packet::{Body, Payload, Write};
use super::state::{Completion, EndpointId, Stage};
use crate::dma::Spans;

/// A stream brings a write of this size in two parts, with this pause.
const SPLIT_WRITES_FROM: usize = 1024;
const WRITE_PAUSE: Duration = Duration::from_micros(10);

impl World {
    pub(super) fn take_in(&mut self, id: EndpointId, body: Body) {
        let is_free = !self.profile.reads_a_stream();
        if is_free && (body.is_answer() || self.endpoints[id].inbox.is_empty()) {
            let waiting = self.deliver(id, body);
            self.put_back(id, waiting);
        } else {
            self.endpoints[id].inbox.push_back(body);
            self.wake_inbox(id);
        }
    }

    /// A device gets on with it at once, and a stream is read in the application's next call.
    pub(super) fn wake_inbox(&mut self, id: EndpointId) {
        if !self.profile.reads_a_stream() {
            return self.read_inbox(id);
        }
        let endpoint = &mut self.endpoints[id];
        if !std::mem::replace(&mut endpoint.readable, true) {
            let process = endpoint.process;
            self.processes[process].readable.push_back(id);
            self.signal(process);
        }
    }

    pub(super) fn resume(&mut self, id: EndpointId) {
        if let Some(endpoint) = self.endpoints.get_mut(id) {
            endpoint.in_mid_write = false;
            self.wake_inbox(id);
        }
    }

    pub(super) fn read_streams(&mut self, process: usize) {
        while let Some(id) = self.processes[process].readable.pop_front() {
            self.prefetch_streams(process);
            if let Some(endpoint) = self.endpoints.get_mut(id) {
                endpoint.readable = false;
                self.read_inbox(id);
            }
        }
    }

    fn read_inbox(&mut self, id: EndpointId) {
        self.set_stalled(id, false);
        while !self.endpoints[id].in_mid_write
            && let Some(body) = self.endpoints[id].inbox.pop_front()
        {
            if let waiting @ Some(_) = self.deliver(id, body) {
                return self.put_back(id, waiting);
            }
        }
    }

    fn put_back(&mut self, id: EndpointId, waiting: Option<Body>) {
        let Some(body) = waiting else { return };
        self.endpoints[id].inbox.push_front(body);
        self.set_stalled(id, !self.endpoints[id].in_mid_write);
    }

    pub(super) fn set_stalled(&mut self, id: EndpointId, stalled: bool) {
        let endpoint = &mut self.endpoints[id];
        if std::mem::replace(&mut endpoint.stalled, stalled) != stalled {
            let count = &mut self.processes[endpoint.process].stalled;
            *count = if stalled { *count + 1 } else { *count - 1 };
        }
    }

    /// Gives the packet back if it has to wait.
    fn deliver(&mut self, id: EndpointId, body: Body) -> Option<Body> {
        let endpoint = &self.endpoints[id];
        if endpoint.stage != Stage::Open {
            return None;
        }
        let is_lent = matches!(body, Body::Message(Payload::Lent(_), _) | Body::Write(_));
        let cut = endpoint.cut || is_lent && !self.endpoints.is_open(endpoint.peer.endpoint);
        match body {
            Body::Disconnect => self.on_disconnect(id),
            Body::Done(op) => self.on_answer(id, op),
            Body::ReadData(space, mut bytes, op) => {
                // SAFETY: facts 1 and 2; this endpoint posted the read.
                unsafe { Spans::of(&mut bytes).copy_to(&space, 0..bytes.len()) };
                self.on_answer(id, op);
            }
            _ if cut => {
                self.endpoints[id].cut = true;
                self.start_retrying(self.endpoints[id].peer.endpoint);
            }
            Body::Message(..) if endpoint.receives.is_empty() => return Some(body),
            Body::Message(payload, op) => self.deliver_message(id, payload, op),
            Body::Write(write) => return self.deliver_write(id, write).map(Body::Write),
            Body::Read(space, source, op) => {
                match self.locate(endpoint.process, source, space.len(), Access::REMOTE_READ) {
                    Some(memory) => {
                        let mut bytes = Vec::new();
                        // SAFETY: fact 4.
                        unsafe { memory.copy_into(&mut bytes) };
                        self.send(id, Body::ReadData(space, bytes, op));
                    }
                    None => self.refuse_access(id, op),
                }
            }
            Body::Fence(op) => self.acknowledge(id, op),
            _ => unreachable!("`arrive` handles the other packets itself"),
        }
        None
    }

    fn deliver_message(&mut self, id: EndpointId, mut payload: Payload, op: Option<OpId>) {
        let endpoint = &mut self.endpoints[id];
        let Some(receive) = endpoint.receives.pop_front() else { return };
        let len = payload.len();
        if receive.space.is_some_and(|space| space.len() < len) {
            self.tell_of_refusal(id, op, RawError::new(errno::EIO, 9));
            let raw = self.profile.raw((errno::EIO, 1), (errno::FI_ETRUNC, 0));
            self.enqueue(id, Completion::Failed(receive.op, raw));
            if !self.profile.outlives_truncation() {
                self.fail(id);
            }
            return;
        }
        let source = match &mut payload {
            Payload::Lent(spans) => *spans,
            Payload::Copied(bytes) => Spans::of(bytes),
        };
        // SAFETY: facts 1 to 3; `deliver` has checked the sender.
        unsafe { source.copy_to(&receive.space.unwrap_or(Spans::EMPTY), 0..len) };
        if let Payload::Copied(bytes) = payload {
            self.endpoints[id].copies_received.count(len);
            self.spares.give_back(bytes);
        }
        if self.complete(id, receive.op, len)
            && let Some(op) = op
        {
            self.send_ahead(id, Body::Receipt(op));
        }
    }

    fn deliver_write(&mut self, id: EndpointId, mut write: Box<Write>) -> Option<Box<Write>> {
        let endpoint = &self.endpoints[id];
        let (process, len) = (endpoint.process, write.data.len());
        let uses_receive = write.notification.is_some() && self.profile.has_queue_pairs();
        if uses_receive && endpoint.receives.is_empty() {
            return Some(write);
        }
        let located = || self.locate(process, write.target, len, Access::REMOTE_WRITE);
        let Some(memory) = write.begun.or_else(located) else {
            self.refuse_access(id, write.op);
            return None;
        };
        let pauses =
            write.begun.is_none() && self.profile.reads_a_stream() && len >= SPLIT_WRITES_FROM;
        let start = if write.begun.is_some() { len / 2 } else { 0 };
        // SAFETY: facts 1, 2 and 4; `deliver` has checked the sender.
        unsafe { write.data.copy_to(&memory, start..if pauses { len / 2 } else { len }) };
        if pauses {
            write.begun = Some(memory);
            self.endpoints[id].in_mid_write = true;
            self.event_queue.add(self.now + WRITE_PAUSE, Action::Resume(id));
            return Some(write);
        }
        if let Some(value) = write.notification {
            let receives = &mut self.endpoints[id].receives;
            let consumed = uses_receive.then(|| receives.pop_front()).flatten().map(|r| r.op);
            self.enqueue(id, Completion::Good(Entry::Notification { value, consumed }));
        }
        self.acknowledge(id, write.op);
        None
    }

    fn acknowledge(&mut self, id: EndpointId, op: OpId) {
        if self.profile.reads_a_stream() {
            self.send(id, Body::Done(op));
        } else {
            self.send_ahead(id, Body::Done(op));
        }
    }

    /// A socket has no way to say what was wrong.
    fn tell_of_refusal(&mut self, id: EndpointId, op: Option<OpId>, raw: RawError) {
        if self.profile.has_queue_pairs() {
            self.send(id, Body::Refusal(op, raw));
        }
    }

    fn refuse_access(&mut self, id: EndpointId, op: OpId) {
        self.tell_of_refusal(id, Some(op), RawError::new(errno::EIO, 10));
        self.fail(id);
    }

    pub(super) fn on_answer(&mut self, id: EndpointId, op: OpId) {
        if self.endpoints.is_open(id) && self.settle(id, op) {
            self.complete(id, op, 0);
        }
    }

    /// Takes an operation off the list of those that wait, and returns whether it was there.
    pub(super) fn settle(&mut self, id: EndpointId, op: OpId) -> bool {
        let unanswered = &mut self.endpoints[id].unanswered;
        let place = unanswered.iter().position(|waiting| *waiting == op);
        place.and_then(|place| unanswered.remove(place)).is_some()
    }
}
