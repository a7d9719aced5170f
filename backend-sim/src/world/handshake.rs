//! Names, listeners, and the steps of connecting.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;

use evfab_api::provider::{ControlEvent, errno};
use evfab_api::{Address, Call, Error, ErrorKind, HandleId, RawError, SetupError, Step};

use super::World;
use super::packet::{Body, Connecting, End};
use super::state::{EndpointId, Listener, Stage};
use crate::fault::FaultPoint;

const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;
/// InfiniBand's reject reasons, negated as verbs reports them.
const NO_LISTENER: i32 = -8;
const BY_APPLICATION: i32 = -28;
const GAVE_UP: i32 = -4;

impl World {
    fn look_up(&self, name: &str, port: u16, step: Step) -> Result<SocketAddr, SetupError> {
        let ip = match self.host_named(name) {
            Some(host) => self.hosts[host].ip,
            None if name.eq_ignore_ascii_case("localhost") => Ipv4Addr::LOCALHOST.into(),
            None => return Err(unresolved(step, format!("the simulation has no node {name:?}"))),
        };
        Ok(SocketAddr::new(ip, port))
    }

    pub(crate) fn resolve(&mut self, process: usize, channel: HandleId, name: &str, port: u16) {
        let found = match self.pass(self.processes[process].host, FaultPoint::Resolve) {
            Some(_) => Err(unresolved(Step::Connect, format!("an injected fault for {name:?}"))),
            None => self.look_up(name, port, Step::Connect),
        };
        let addresses = found.map(|address| vec![address]);
        self.raise(process, None, ControlEvent::Resolved { channel, addresses });
    }

    pub(crate) fn has_address(&self, host: usize, ip: IpAddr) -> bool {
        ip.is_loopback() || self.hosts[host].has_address && self.host_at(ip) == Some(host)
    }

    pub(super) fn free_port(&mut self, host: usize) -> Option<u16> {
        let host = &mut self.hosts[host];
        let next = host.last_port.saturating_add(1).max(*EPHEMERAL_PORTS.start());
        let mut ports = (next..=*EPHEMERAL_PORTS.end()).chain(EPHEMERAL_PORTS);
        host.last_port = ports.find(|port| !host.listeners.contains_key(port))?;
        Some(host.last_port)
    }

    pub(crate) fn listen(
        &mut self,
        process: usize,
        id: HandleId,
        address: &Address,
    ) -> Result<SocketAddr, SetupError> {
        let address = match address.socket_addr() {
            Some(address) => address,
            None => {
                self.look_up(address.host_name().unwrap_or(""), address.port(), Step::Listen)?
            }
        };
        self.bind(process, id, address).map_err(|raw| {
            self.profile.dialect().decode_control(Step::Listen, raw, &[]).with_peer(address).into()
        })
    }

    fn bind(
        &mut self,
        process: usize,
        id: HandleId,
        mut address: SocketAddr,
    ) -> Result<SocketAddr, RawError> {
        let host = self.living_host(process, Call::PassiveEp)?;
        let in_use = RawError::of_call(Call::PassiveEp, errno::EADDRINUSE);
        if address.ip().is_unspecified() {
            address.set_ip(self.hosts[host].ip);
        } else if !self.has_address(host, address.ip()) {
            return Err(RawError::of_call(Call::PassiveEp, errno::EADDRNOTAVAIL));
        }
        if address.port() == 0 {
            address.set_port(self.free_port(host).ok_or(in_use)?);
        } else if self.hosts[host].listeners.contains_key(&address.port()) {
            return Err(in_use);
        }
        self.hosts[host].listeners.insert(address.port(), Listener { process, id, address });
        Ok(address)
    }

    pub(crate) fn close_listener(&mut self, process: usize, id: HandleId) {
        let state = &mut self.processes[process];
        self.hosts[state.host].listeners.retain(|_, l| (l.process, l.id) != (process, id));
        state.events.retain(
            |(_, event)| !matches!(event, ControlEvent::Request { listener, .. } if *listener == id),
        );
        let waiting = state.requests.iter().filter(|(_, (_, listener))| *listener == id);
        for request in waiting.map(|(request, _)| *request).collect::<Vec<_>>() {
            let _ = self.reject(process, request, &[]);
        }
    }

    pub(super) fn living_host(&self, process: usize, call: Call) -> Result<usize, RawError> {
        let process = &self.processes[process];
        if process.dead { Err(RawError::of_call(call, errno::ENODEV)) } else { Ok(process.host) }
    }

    fn add_endpoint(
        &mut self,
        process: usize,
        channel: HandleId,
        peer: End,
        stage: Stage,
    ) -> Result<EndpointId, RawError> {
        let host = self.living_host(process, Call::Endpoint)?;
        let channels = &mut self.processes[process].channels;
        if channel.index() >= 1 << 24 || channels.get(channel.index()).is_some_and(Option::is_some)
        {
            return Err(RawError::of_call(Call::Endpoint, errno::EINVAL));
        }
        channels.resize(channels.len().max(channel.index() + 1), None);
        let id = self.endpoints.add((host, process), channel, peer, stage);
        channels[channel.index()] = Some(id);
        Ok(id)
    }

    /// Fails the endpoint if a fault strikes this step of its handshake.
    fn survives(&mut self, id: EndpointId, point: FaultPoint) -> bool {
        let Some(fault) = self.pass(self.endpoints[id].here.host(), point) else { return true };
        let typical =
            self.profile.raw((errno::ETIMEDOUT, -errno::ETIMEDOUT), (errno::ECONNRESET, 0));
        self.fail_with_event(id, fault.raw.unwrap_or(typical), fault.data);
        false
    }

    /// The host that has the target's address, if any does, and the address that it would see.
    pub(super) fn route(
        &self,
        host: usize,
        target: SocketAddr,
    ) -> Result<(Option<usize>, IpAddr), RawError> {
        if target.ip().is_loopback() || target.ip().is_unspecified() {
            return Ok((Some(host), target.ip()));
        }
        if !self.hosts[host].has_address {
            let raw = self.profile.raw((errno::EADDRNOTAVAIL, 0), (errno::ENETUNREACH, 0));
            return Err(RawError::of_call(Call::Connect, raw.err));
        }
        Ok((self.host_at(target.ip()), self.hosts[host].ip))
    }

    /// The listener that a call from one host to another reaches.
    pub(super) fn listener_for(
        &self,
        (from, to): (usize, usize),
        target: SocketAddr,
    ) -> Option<Listener> {
        let listener = self.hosts[to].listeners.get(&target.port()).copied();
        listener.filter(|listener| !listener.address.ip().is_loopback() || from == to)
    }

    pub(crate) fn connect(
        &mut self,
        process: usize,
        channel: HandleId,
        target: SocketAddr,
        data: &[u8],
    ) -> Result<(), RawError> {
        let host = self.processes[process].host;
        let (peer, ip) = self.route(host, target)?;
        let nobody = End::new(peer.unwrap_or(host), EndpointId::NONE);
        let id = self.add_endpoint(process, channel, nobody, Stage::Connecting)?;
        if !self.survives(id, FaultPoint::Connect) {
            return Ok(());
        }
        if peer.is_none() {
            let unreachable = errno::EHOSTUNREACH;
            let raw = self.profile.raw((errno::ETIMEDOUT, -unreachable), (unreachable, 0));
            self.send_aside(nobody, self.endpoints[id].here, Body::Reject(raw, Vec::new()));
            return Ok(());
        }
        let source = SocketAddr::new(ip, self.free_port(host).unwrap_or(0));
        self.send(id, Body::Request(Box::new(Connecting { target, source, data: data.to_vec() })));
        Ok(())
    }

    fn turn_away(&mut self, from: End, to: End, reason: i32, data: &[u8]) {
        let raw = self.profile.raw((errno::ECONNREFUSED, reason), (errno::ECONNREFUSED, 0));
        self.send_aside(from, to, Body::Reject(raw, data.to_vec()));
    }

    pub(super) fn on_request(&mut self, from: End, to: End, dial: &Connecting) {
        let listener = self.listener_for((from.host(), to.host()), dial.target);
        let Some(Listener { process, id, .. }) = listener else {
            return self.turn_away(to, from, NO_LISTENER, &[]);
        };
        let (request, peer, data) = (self.next_serial(), dial.source, dial.data.clone());
        self.processes[process].requests.insert(request, (from, id));
        self.raise(process, None, ControlEvent::Request { listener: id, request, peer, data });
    }

    fn take_request(&mut self, process: usize, request: u64, call: Call) -> Result<End, RawError> {
        self.living_host(process, call)?;
        let found = self.processes[process].requests.remove(&request);
        found.map(|(peer, _)| peer).ok_or(RawError::of_call(call, errno::EINVAL))
    }

    pub(crate) fn reject(
        &mut self,
        process: usize,
        request: u64,
        data: &[u8],
    ) -> Result<(), RawError> {
        let peer = self.take_request(process, request, Call::Reject)?;
        let here = End::new(self.processes[process].host, EndpointId::NONE);
        if self.hosts[here.host()].power_losses == 0 {
            self.turn_away(here, peer, BY_APPLICATION, data);
        }
        Ok(())
    }

    pub(crate) fn accept(
        &mut self,
        process: usize,
        request: u64,
        channel: HandleId,
        data: &[u8],
    ) -> Result<(), RawError> {
        let peer = self.take_request(process, request, Call::Accept)?;
        let id = self.add_endpoint(process, channel, peer, Stage::Accepting)?;
        if self.survives(id, FaultPoint::Accept) {
            self.send(id, Body::Accept(data.to_vec()));
            if !self.profile.has_queue_pairs() {
                self.establish(id, Vec::new());
            }
        }
        Ok(())
    }

    fn stage(&self, id: EndpointId) -> Option<Stage> {
        self.endpoints.get(id).map(|endpoint| endpoint.stage)
    }

    pub(super) fn on_accept(&mut self, from: End, to: End, data: Vec<u8>) {
        if self.stage(to.endpoint) == Some(Stage::Connecting) {
            self.endpoints[to.endpoint].peer = from;
            if self.establish(to.endpoint, data) && self.profile.has_queue_pairs() {
                self.send(to.endpoint, Body::Ready);
            }
        } else if self.profile.has_queue_pairs() {
            self.turn_away(to, from, GAVE_UP, &[]);
        } else {
            self.send_aside(to, from, Body::Reset);
        }
    }

    pub(super) fn on_ready(&mut self, id: EndpointId) {
        if self.stage(id) == Some(Stage::Accepting) {
            self.establish(id, Vec::new());
        }
    }

    fn establish(&mut self, id: EndpointId, data: Vec<u8>) -> bool {
        let survived = self.survives(id, FaultPoint::Handshake);
        if survived {
            let endpoint = &mut self.endpoints[id];
            endpoint.stage = Stage::Open;
            let (process, channel) = (endpoint.process, endpoint.channel);
            self.raise(process, Some(id), ControlEvent::Connected { channel, data });
        }
        survived
    }

    pub(super) fn on_reject(&mut self, id: EndpointId, raw: RawError, data: Vec<u8>) {
        if matches!(self.stage(id), Some(Stage::Connecting | Stage::Accepting)) {
            self.endpoints[id].disconnected = true;
            self.fail_with_event(id, raw, data);
        }
    }
}

fn unresolved(step: Step, detail: String) -> SetupError {
    Error::new(ErrorKind::Unresolved, step).explain(detail)
}
