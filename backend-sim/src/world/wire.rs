//! The network: links, the queue at each receiver's port, and outages.

use std::time::Duration;

use evfab_api::Time;
use evfab_api::provider::errno;
use rand::Rng;

use super::World;
use super::event_queue::Action;
use super::packet::{Body, End, HEADER_BYTES, Packet};
use super::state::{Endpoint, EndpointId, Stage};
use crate::arithmetic::nanos;

/// Blocks what `from` sends to `to`. `None` is any host.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Block {
    pub(super) from: Option<usize>,
    pub(super) to: Option<usize>,
}

#[derive(Default)]
pub(super) struct Outages {
    pub(super) blocks: Vec<Block>,
    /// Packets that their senders keep retransmitting, and since when.
    parked: Vec<(Time, Packet)>,
}

impl World {
    fn latency(&self, from: End, to: End) -> Duration {
        let slowness = self.hosts[from.host()].slowness.max(self.hosts[to.host()].slowness);
        self.network.latency.saturating_add(slowness)
    }

    /// Sends a packet that no endpoint keeps in order, and that takes no time on a link.
    pub(super) fn send_aside(&mut self, from: End, to: End, body: Body) -> Time {
        let due = self.now + self.latency(from, to);
        self.event_queue.add(due, Action::Arrive(Packet { from, to, body }));
        due
    }

    /// Sends an answer ahead of whatever the endpoint has queued.
    pub(super) fn send_ahead(&mut self, id: EndpointId, body: Body) {
        let due = self.send_aside(self.endpoints[id].here, self.endpoints[id].peer, body);
        let endpoint = &mut self.endpoints[id];
        endpoint.last_arrival = endpoint.last_arrival.max(due);
    }

    /// Puts a packet on its sender's link, and returns when it would reach its receiver's port.
    #[inline]
    pub(super) fn leave_host(&mut self, Packet { from, to, body }: &Packet) -> Time {
        let host = &mut self.hosts[from.host()];
        let start = host.uplink_free.max(self.now);
        let end = start + self.network.time_on_link(HEADER_BYTES + body.payload_len());
        host.uplink_free = end;
        let jitter = Duration::from_nanos(self.random.random_range(0..=nanos(self.network.jitter)));
        if let Some(timeline) = &mut self.timeline {
            let name = format!("{} to {}", body.name(), self.hosts[to.host()].name);
            timeline.add(from.host(), name, start, Some(end));
        }
        end + self.latency(*from, *to) + jitter
    }

    /// Sends a packet behind all earlier ones of the endpoint.
    pub(super) fn send(&mut self, id: EndpointId, body: Body) {
        let packet = Packet { from: self.endpoints[id].here, to: self.endpoints[id].peer, body };
        let due = self.leave_host(&packet);
        let endpoint = &mut self.endpoints[id];
        endpoint.last_arrival = endpoint.last_arrival.max(due);
        self.event_queue.add(endpoint.last_arrival, Action::ReachPort(packet));
    }

    /// A free port has passed the packet on while it came in; a busy one queues it.
    pub(super) fn reach_port(&mut self, packet: Packet) {
        let length = self.network.time_on_link(HEADER_BYTES + packet.body.payload_len());
        let host = &mut self.hosts[packet.to.host()];
        let due = (host.downlink_free + length).max(self.now);
        host.downlink_free = due;
        if let Some(timeline) = &mut self.timeline {
            let name =
                format!("{} from {}", packet.body.name(), self.hosts[packet.from.host()].name);
            timeline.add(packet.to.host(), name, due - length, Some(due));
        }
        if due == self.now {
            self.arrive(packet)
        } else {
            self.event_queue.add(due, Action::Arrive(packet))
        }
    }

    fn is_blocked(&self, packet: &Packet) -> bool {
        self.blocks(packet.from.host(), packet.to.host())
    }

    /// Whether what one host sends to another is lost now.
    pub(super) fn blocks(&self, from: usize, to: usize) -> bool {
        let applies = |block: &Block| {
            block.from.is_none_or(|host| host == from) && block.to.is_none_or(|host| host == to)
        };
        let (sender, receiver) = (&self.hosts[from], &self.hosts[to]);
        let is_cut_off = receiver.power_losses > 0 || !sender.has_address || !receiver.has_address;
        from != to && (is_cut_off || self.outages.blocks.iter().any(applies))
    }

    /// Queue pairs use the MTU of the side that connected. The other's interface drops what is
    /// longer than its own, however often that is sent.
    fn exceeds_mtu(&self, packet: &Packet) -> bool {
        let (sender, receiver) =
            (self.hosts[packet.from.host()].mtu, self.hosts[packet.to.host()].mtu);
        let smaller = sender.min(receiver);
        let path = |end: &Endpoint| if end.outgoing { receiver } else { sender };
        packet.body.payload_len() > smaller
            && self.profile.has_queue_pairs()
            && self.endpoints.get(packet.to.endpoint).is_some_and(|end| path(end) > smaller)
    }

    pub(crate) fn set_has_address(&mut self, host: usize, has_address: bool) {
        self.hosts[host].has_address = has_address;
        self.expect_keepalives();
        self.retransmit();
    }

    pub(super) fn arrive(&mut self, packet: Packet) {
        if self.is_blocked(&packet) {
            self.start_retrying(waiter(&packet));
            return self.outages.parked.push((self.now, packet));
        }
        if self.exceeds_mtu(&packet) {
            self.endpoints[packet.to.endpoint].cut = true;
            return self.start_retrying(waiter(&packet));
        }
        let Packet { from, to, body } = packet;
        self.witness(to.host() << 20 | from.host(), body.payload_len() as u64);
        match body {
            Body::Rdm(packet) => self.on_rdm_packet((from.host(), to.host()), *packet),
            Body::Request(dial) => self.on_request(from, to, &dial),
            Body::Accept(data) => self.on_accept(from, to, data),
            Body::Ready => self.on_ready(to.endpoint),
            Body::Reject(raw, data) => self.on_reject(to.endpoint, raw, data),
            Body::Reset => self.on_disconnect(to.endpoint),
            Body::Disconnect if self.profile.has_queue_pairs() => self.on_disconnect(to.endpoint),
            Body::Refusal(op, raw) => self.on_refusal(to.endpoint, op, raw),
            Body::Receipt(op) => self.on_answer(to.endpoint, op),
            body if self.endpoints.is_open(to.endpoint) => self.take_in(to.endpoint, body),
            Body::Disconnect => self.on_disconnect(to.endpoint),
            // A queue pair that is gone says nothing; a socket that is gone resets.
            _ if self.profile.has_queue_pairs() => self.start_retrying(from.endpoint),
            _ => drop(self.send_aside(to, from, Body::Reset)),
        }
    }

    pub(super) fn start_retrying(&mut self, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get_mut(id) else { return };
        if endpoint.stuck_since.is_none() {
            endpoint.stuck_since = Some(self.now);
            self.event_queue
                .add(self.now + self.profile.retry_time(), Action::GiveUp(id, self.now));
        }
    }

    pub(super) fn give_up_if_stuck(&mut self, id: EndpointId, since: Time) {
        if self.endpoints.get(id).is_some_and(|endpoint| endpoint.stuck_since == Some(since)) {
            self.give_up(id);
        }
    }

    fn give_up(&mut self, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get(id) else { return };
        let timed_out = (errno::ETIMEDOUT, 0);
        match endpoint.stage {
            Stage::Connecting | Stage::Accepting => {
                let raw = self.profile.raw((errno::ETIMEDOUT, -errno::ETIMEDOUT), timed_out);
                self.fail_with_event(id, raw, Vec::new());
            }
            Stage::Open => {
                let oldest = endpoint.unanswered.front().copied();
                self.fail_operation(id, oldest, self.profile.raw((errno::EIO, 12), timed_out));
            }
            Stage::Abandoned | Stage::Failed => {}
        }
    }

    /// Lets through what an outage held back, unless its sender has given up on it.
    pub(super) fn retransmit(&mut self) {
        for (since, packet) in std::mem::take(&mut self.outages.parked) {
            if self.is_blocked(&packet) {
                self.outages.parked.push((since, packet));
            } else if since + self.profile.retry_time() <= self.now {
                self.give_up(waiter(&packet));
                self.lose(&packet);
            } else {
                let waiter = self.endpoints.get_mut(waiter(&packet));
                waiter.into_iter().for_each(|waiter| waiter.stuck_since = None);
                self.arrive(packet);
            }
        }
    }

    /// Forgets what a host that lost power was retransmitting.
    pub(super) fn forget_retransmissions(&mut self, host: usize) {
        let lost = self.outages.parked.extract_if(.., |(_, packet)| packet.from.host() == host);
        for (_, packet) in lost.collect::<Vec<_>>() {
            self.lose(&packet);
        }
    }

    /// Nothing that follows a packet that is lost for good counts.
    fn lose(&mut self, packet: &Packet) {
        self.endpoints.get_mut(packet.to.endpoint).into_iter().for_each(|to| to.cut = true);
        if let Body::Rdm(packet) = &packet.body {
            self.cut_socket(packet);
        }
    }
}

/// Who times out if the packet never arrives.
fn waiter(packet: &Packet) -> EndpointId {
    if packet.body.is_answer() { packet.to.endpoint } else { packet.from.endpoint }
}
