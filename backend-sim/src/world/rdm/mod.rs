//! The connectionless fabric of `sim:rdm`, and the TCP sockets beside it.
//!
//! It has no connections and no events. An address is a host and a number, which the next endpoint
//! there gets again. Each packet takes its own time, so they arrive in any order.

mod frames;
mod sockets;
#[allow(unsafe_code)]
mod tagged;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;

use evfab_api::provider::connectionless::Sender;
use evfab_api::provider::errno;
use evfab_api::{Call, RawError, Time};

use self::sockets::Socket;
use self::tagged::TaggedState;
use super::World;
use super::event_queue::Action;
use super::packet::{Body, End, Packet};
use super::state::EndpointId;
use crate::FaultKind;
use crate::dma::Spans;
use crate::fault::FaultPoint;

pub(crate) use self::frames::INJECT_SIZE;

/// An entry of an endpoint's completion queue.
pub(crate) enum RdmCompletion {
    Frame(Vec<u8>),
    FrameLost,
    FrameSent(Sender, Result<(), RawError>),
    Tagged(usize, Result<usize, RawError>),
}

/// A tagged send, as its packets name it.
#[derive(Clone, Copy)]
pub(super) struct TaggedSend {
    from: u64,
    to: u64,
    tag: u64,
    context: usize,
}

pub(super) enum RdmPacket {
    Connect {
        from: usize,
        source: SocketAddr,
        target: SocketAddr,
    },
    Connected {
        from: usize,
        to: usize,
    },
    /// No bytes are the end of the stream.
    Bytes {
        from: usize,
        to: usize,
        bytes: Vec<u8>,
    },
    Reset {
        to: usize,
        raw: RawError,
    },
    /// From an endpoint, to an address. Without a sender it was injected.
    Frame {
        from: u64,
        to: u64,
        bytes: Vec<u8>,
        sender: Option<Sender>,
    },
    /// The head of a tagged message, which takes its receive.
    Tag(TaggedSend),
    /// Its bytes, which stay in the sender's memory until they have arrived.
    Payload(TaggedSend, Spans),
}

impl RdmPacket {
    pub(super) fn payload_len(&self) -> usize {
        match self {
            Self::Bytes { bytes, .. } | Self::Frame { bytes, .. } => bytes.len(),
            Self::Payload(_, spans) => spans.len(),
            _ => 0,
        }
    }

    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Connect { .. } => "request",
            Self::Connected { .. } => "accept",
            Self::Bytes { bytes, .. } if bytes.is_empty() => "disconnect",
            Self::Bytes { .. } => "control message",
            Self::Reset { .. } => "reset",
            Self::Frame { .. } => "frame",
            Self::Tag(_) => "tag",
            Self::Payload(..) => "tagged message",
        }
    }
}

pub(super) enum RdmAction {
    /// A completion that is late reaches this endpoint.
    Complete(u64, RdmCompletion),
    /// The time that this process asked to be woken at.
    Alarm(usize),
    Keepalive,
}

#[derive(Default)]
struct Entry {
    /// The first post finds the provider busy connecting, as on rxm.
    was_tried: bool,
    in_flight: usize,
}

struct RdmEndpoint {
    process: usize,
    address: u64,
    /// The address vector, by address.
    entries: BTreeMap<u64, Entry>,
    /// How many entries it has had.
    inserted: usize,
    completions: VecDeque<RdmCompletion>,
    /// Present if it is for tagged messages.
    tagged: Option<TaggedState>,
}

#[derive(Default)]
pub(crate) struct Rdm {
    sockets: BTreeMap<usize, Socket>,
    /// By serial number.
    endpoints: BTreeMap<u64, RdmEndpoint>,
    /// The endpoint at each address.
    addresses: BTreeMap<u64, u64>,
    /// The host of each lease that stands.
    leases: BTreeMap<u64, usize>,
    keepalive_is_due: bool,
    /// For torture: the fabric writes to the receives that it holds, and pauses are short.
    pub(crate) is_harsh: bool,
}

fn host_of(address: u64) -> usize {
    (address >> 32) as usize
}

fn end_at(host: usize) -> End {
    End::new(host, EndpointId::NONE)
}

impl World {
    /// Returns when it reaches the receiver's port, which is not before `after`.
    fn send_rdm(&mut self, (from, to): (usize, usize), packet: RdmPacket, after: Time) -> Time {
        let (from, to) = (end_at(from), end_at(to));
        let packet = Packet { from, to, body: Body::Rdm(Box::new(packet)) };
        let due = self.leave_host(&packet).max(after);
        self.event_queue.add(due, Action::ReachPort(packet));
        due
    }

    fn schedule(&mut self, due: Time, action: RdmAction) {
        self.event_queue.add(due, Action::Rdm(Box::new(action)));
    }

    pub(super) fn on_rdm_packet(&mut self, hosts: (usize, usize), packet: RdmPacket) {
        match packet {
            RdmPacket::Connect { from, source, target } => {
                self.on_connect(hosts, from, source, target);
            }
            RdmPacket::Connected { from, to } => self.on_connected(hosts, from, to),
            RdmPacket::Bytes { from, to, bytes } => self.on_bytes(hosts, from, to, &bytes),
            RdmPacket::Reset { to, raw } => self.fail_socket(to, raw),
            RdmPacket::Frame { from, to, bytes, sender } => self.on_frame(from, to, bytes, sender),
            RdmPacket::Tag(send) => self.on_tag(send),
            RdmPacket::Payload(send, spans) => self.on_payload(send, spans),
        }
    }

    pub(super) fn perform_rdm(&mut self, action: RdmAction) {
        match action {
            RdmAction::Complete(endpoint, completion) => self.enqueue_rdm(endpoint, completion),
            RdmAction::Alarm(process) => {
                let now = self.now;
                if let Some(state) = self.processes.get_mut(process).filter(|it| it.alarm == now) {
                    state.alarm_rang = true;
                    self.signal(process);
                }
            }
            RdmAction::Keepalive => self.send_keepalives(),
        }
    }

    pub(crate) fn wake_at(&mut self, process: usize, time: Time) {
        self.processes[process].alarm = time.max(self.now);
        self.schedule(time.max(self.now), RdmAction::Alarm(process));
    }

    fn enqueue_rdm(&mut self, endpoint: u64, completion: RdmCompletion) {
        let Some(state) = self.rdm.endpoints.get_mut(&endpoint) else { return };
        let (process, what) = match &completion {
            RdmCompletion::Frame(bytes) => (state.process, bytes.len()),
            RdmCompletion::Tagged(context, _) => (state.process, !context),
            _ => (state.process, 0),
        };
        state.completions.push_back(completion);
        self.processes[process].rdm_completions += 1;
        self.witness(process, what as u64);
        self.signal(process);
    }

    /// Queues what `outcome` makes of a success, or of the error of a fault. Returns which it was.
    fn complete_rdm(
        &mut self,
        endpoint: u64,
        outcome: impl FnOnce(Result<(), RawError>) -> RdmCompletion,
    ) -> bool {
        let Some(state) = self.rdm.endpoints.get(&endpoint) else { return false };
        match self.pass(host_of(state.address), FaultPoint::Completion) {
            None => self.enqueue_rdm(endpoint, outcome(Ok(()))),
            Some(fault) if fault.kind == FaultKind::LateCompletion => {
                self.schedule(
                    self.now + fault.delay,
                    RdmAction::Complete(endpoint, outcome(Ok(()))),
                );
            }
            Some(fault) => {
                let raw = fault.raw.unwrap_or(RawError::new(errno::EIO, 0));
                self.enqueue_rdm(endpoint, outcome(Err(raw)));
                return false;
            }
        }
        true
    }

    pub(crate) fn next_rdm_completion(&mut self, endpoint: u64) -> Option<RdmCompletion> {
        let state = self.rdm.endpoints.get_mut(&endpoint)?;
        let completion = state.completions.pop_front()?;
        self.processes[state.process].rdm_completions -= 1;
        Some(completion)
    }

    /// Returns its serial number and its address.
    pub(crate) fn open_rdm_endpoint(
        &mut self,
        process: usize,
        is_tagged: bool,
    ) -> Result<(u64, u64), RawError> {
        let first = (self.living_host(process, Call::Endpoint)? as u64) << 32;
        let free = (first..).find(|address| !self.rdm.addresses.contains_key(address));
        let (serial, address) = (self.next_serial(), free.unwrap_or(first));
        let (entries, inserted, completions) = Default::default();
        let tagged = is_tagged.then(TaggedState::default);
        let endpoint = RdmEndpoint { process, address, entries, inserted, completions, tagged };
        self.rdm.endpoints.insert(serial, endpoint);
        self.rdm.addresses.insert(address, serial);
        Ok((serial, address))
    }

    /// What it has not delivered is lost, and nobody is told.
    pub(crate) fn close_rdm_endpoint(&mut self, endpoint: u64) {
        if let Some(state) = self.rdm.endpoints.remove(&endpoint) {
            self.rdm.addresses.remove(&state.address);
            self.processes[state.process].rdm_completions -= state.completions.len();
        }
    }

    fn rdm_endpoint(&mut self, endpoint: u64, call: Call) -> Result<&mut RdmEndpoint, RawError> {
        self.rdm.endpoints.get_mut(&endpoint).ok_or(RawError::of_call(call, errno::ENODEV))
    }

    /// The entry is the address itself.
    pub(crate) fn insert_address(&mut self, endpoint: u64, name: &[u8]) -> Result<u64, RawError> {
        let refused = |err| RawError::of_call(Call::AvInsert, err);
        let host = host_of(self.rdm_endpoint(endpoint, Call::AvInsert)?.address);
        if let Some(fault) = self.pass(host, FaultPoint::Handshake) {
            return Err(fault.raw.unwrap_or(RawError::new(errno::ECONNRESET, 0)));
        }
        let address = name.try_into().ok().map(u64::from_le_bytes);
        let address = address.filter(|address| host_of(*address) < self.hosts.len());
        let (address, limit) =
            (address.ok_or(refused(errno::EINVAL))?, self.hosts[host].peer_limit);
        let state = self.rdm_endpoint(endpoint, Call::AvInsert)?;
        // shm crashes here.
        assert!(state.inserted < limit, "an endpoint got more peers than it can have");
        state.inserted += 1;
        let earlier = state.entries.insert(address, Entry::default());
        assert!(earlier.is_none(), "an address was inserted twice");
        Ok(address)
    }

    pub(crate) fn remove_address(&mut self, endpoint: u64, entry: u64) {
        let Some(state) = self.rdm.endpoints.get_mut(&endpoint) else { return };
        let in_flight = state.entries.remove(&entry).map(|entry| entry.in_flight);
        assert!(
            in_flight == Some(0) || std::thread::panicking(),
            "an address was removed with {in_flight:?} sends in flight"
        );
    }

    /// The hosts of a send that may be posted now. Towards a dead peer none ever may.
    fn admit_rdm(&mut self, endpoint: u64, to: u64) -> Result<(usize, usize), RawError> {
        let state = self.rdm_endpoint(endpoint, Call::Send)?;
        let entry = state.entries.get_mut(&to).expect("a send goes to an address in the vector");
        let was_tried = std::mem::replace(&mut entry.was_tried, true);
        let host = host_of(state.address);
        self.pass_post(host, Call::Send)?;
        let is_silent = self.hosts[host_of(to)].power_losses > 0;
        if !was_tried || !(is_silent || self.rdm.addresses.contains_key(&to)) {
            return Err(RawError::of_call(Call::Send, errno::EAGAIN));
        }
        Ok((host, host_of(to)))
    }

    /// Does what the kernel and the adapter do for a process that ends.
    pub(super) fn kill_rdm(&mut self, process: usize) {
        let own = self.rdm.endpoints.iter().filter(|(_, it)| it.process == process);
        for endpoint in own.map(|(serial, _)| *serial).collect::<Vec<_>>() {
            self.close_rdm_endpoint(endpoint);
        }
        self.close_sockets_of(process);
    }
}
