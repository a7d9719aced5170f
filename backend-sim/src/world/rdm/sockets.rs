//! TCP sockets, which carry the control messages.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use evfab_api::provider::connectionless::Ready;
use evfab_api::provider::errno;
use evfab_api::{Call, HandleId, RawError, Time};

use super::{RdmAction, RdmPacket};
use crate::fault::FaultPoint;
use crate::world::World;

/// As the libfabric backend sets them: a silent peer is given up after half a minute.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(10);
const KEEPALIVE_EVERY: Duration = Duration::from_secs(5);
const KEEPALIVE_TRIES: u32 = 4;
const RESET: RawError = RawError::new(errno::ECONNRESET, 0);

pub(super) struct Socket {
    process: usize,
    /// Its own, and its peer's.
    hosts: (usize, usize),
    addresses: (SocketAddr, SocketAddr),
    /// Known once it is connected.
    peer: Option<usize>,
    inbox: VecDeque<u8>,
    /// What a read gives after the inbox: the end of the stream, or an error.
    end: Option<Result<(), RawError>>,
    /// It was accepted, and has not written yet.
    owes_answer: bool,
    /// Something from the peer was lost for good.
    is_cut: bool,
    last_arrival: Time,
    unanswered_keepalives: u32,
}

impl World {
    fn add_socket(
        &mut self,
        process: usize,
        hosts: (usize, usize),
        addresses: (SocketAddr, SocketAddr),
        peer: Option<usize>,
    ) -> usize {
        let (key, owes_answer) = (self.next_serial() as usize, peer.is_some());
        let (inbox, end, last_arrival, unanswered_keepalives) = Default::default();
        let socket = Socket {
            process,
            hosts,
            addresses,
            peer,
            inbox,
            end,
            owes_answer,
            is_cut: false,
            last_arrival,
            unanswered_keepalives,
        };
        self.rdm.sockets.insert(key, socket);
        self.processes[process].sockets.insert(key);
        key
    }

    fn socket(&mut self, key: usize) -> Result<&mut Socket, RawError> {
        self.rdm.sockets.get_mut(&key).ok_or(RawError::new(errno::ENODEV, 0))
    }

    fn make_ready(&mut self, key: usize) {
        let process = self.rdm.sockets[&key].process;
        // A caller's bytes wait until it is accepted.
        if !self.processes[process].backlog.iter().any(|(_, waiting)| *waiting == key) {
            self.processes[process].ready_sockets.insert(key);
        }
        self.witness(process, u64::MAX);
        self.signal(process);
    }

    fn send_in_order(&mut self, key: usize, packet: RdmPacket) {
        let Socket { hosts, last_arrival, .. } = self.rdm.sockets[&key];
        let due = self.send_rdm(hosts, packet, last_arrival);
        self.socket(key).into_iter().for_each(|socket| socket.last_arrival = due);
    }

    fn refuse(&mut self, (from, to): (usize, usize), socket: usize, raw: RawError) {
        self.send_rdm((to, from), RdmPacket::Reset { to: socket, raw }, Time::ZERO);
    }

    pub(super) fn fail_socket(&mut self, key: usize, raw: RawError) {
        if let Some(socket) = self.rdm.sockets.get_mut(&key).filter(|it| it.end.is_none()) {
            socket.end = Some(Err(raw));
            self.make_ready(key);
        }
    }

    pub(in crate::world) fn cut_socket(&mut self, lost: &RdmPacket) {
        if let RdmPacket::Connected { to, .. } | RdmPacket::Bytes { to, .. } = lost {
            self.socket(*to).into_iter().for_each(|socket| socket.is_cut = true);
        }
    }

    /// Fails a socket, and resets its peer.
    pub(in crate::world) fn break_socket(&mut self, key: usize, raw: RawError) {
        self.fail_socket(key, raw);
        if let Some(to) = self.rdm.sockets[&key].peer {
            self.send_in_order(key, RdmPacket::Reset { to, raw: RESET });
        }
    }

    /// The connected sockets of a host, each with its peer's host.
    pub(in crate::world) fn sockets_on(&self, host: usize) -> impl Iterator<Item = (usize, usize)> {
        let processes = self.processes.iter().filter(move |(_, process)| process.host == host);
        let all = processes.flat_map(|(_, process)| &process.sockets);
        let all = all.map(|key| (*key, &self.rdm.sockets[key]));
        all.filter(|(_, it)| it.peer.is_some() && it.end.is_none())
            .map(|(key, it)| (key, it.hosts.1))
    }

    /// The fabric knows no more of a channel than its socket.
    pub(in crate::world) fn describe_sockets(&self) -> impl Iterator<Item = String> {
        self.rdm.sockets.values().map(|socket| {
            let [here, peer] = <[_; 2]>::from(socket.hosts).map(|host| &self.hosts[host].name);
            match socket.peer.map(|peer| self.rdm.sockets.contains_key(&peer)) {
                None => format!("{here}: a channel to {peer} waits for the handshake"),
                Some(true) => format!("{here}: has a channel to {peer}"),
                Some(false) => format!("{here}: has a channel to {peer}; the other end is gone"),
            }
        })
    }

    pub(crate) fn connect_socket(
        &mut self,
        process: usize,
        target: SocketAddr,
    ) -> Result<usize, RawError> {
        let host = self.living_host(process, Call::Connect)?;
        let (peer, source) = self.route(host, target)?;
        let source = SocketAddr::new(source, self.free_port(host).unwrap_or(0));
        let from = self.add_socket(process, (host, peer.unwrap_or(host)), (source, target), None);
        match self.pass(host, FaultPoint::Connect) {
            Some(fault) => self.fail_socket(from, fault.raw.unwrap_or(RESET)),
            None if peer.is_none() => {
                self.refuse((host, host), from, RawError::new(errno::EHOSTUNREACH, 0));
            }
            None => self.send_in_order(from, RdmPacket::Connect { from, source, target }),
        }
        Ok(from)
    }

    pub(super) fn on_connect(
        &mut self,
        hosts: (usize, usize),
        to: usize,
        source: SocketAddr,
        target: SocketAddr,
    ) {
        let Some(listener) = self.listener_for(hosts, target) else {
            return self.refuse(hosts, to, RawError::new(errno::ECONNREFUSED, 0));
        };
        let from =
            self.add_socket(listener.process, (hosts.1, hosts.0), (target, source), Some(to));
        self.processes[listener.process].backlog.push_back((listener.id, from));
        self.make_ready(from);
        self.send_in_order(from, RdmPacket::Connected { from, to });
    }

    pub(super) fn on_connected(&mut self, hosts: (usize, usize), from: usize, to: usize) {
        let Ok(socket) = self.socket(to) else { return self.refuse(hosts, from, RESET) };
        socket.peer = Some(from);
        self.make_ready(to);
    }

    pub(super) fn on_bytes(&mut self, hosts: (usize, usize), from: usize, to: usize, bytes: &[u8]) {
        match self.rdm.sockets.get_mut(&to) {
            None if bytes.is_empty() => {}
            None => self.refuse(hosts, from, RESET),
            Some(socket) if socket.end.is_some() || socket.is_cut => {}
            Some(socket) => {
                socket.inbox.extend(bytes);
                socket.end = bytes.is_empty().then_some(Ok(()));
                self.make_ready(to);
            }
        }
    }

    pub(crate) fn accept_socket(&mut self, process: usize, listener: HandleId) -> Option<usize> {
        let state = &mut self.processes[process];
        let place = state.backlog.iter().position(|(id, _)| *id == listener)?;
        let (_, key) = state.backlog.remove(place)?;
        state.ready_sockets.insert(key);
        Some(key)
    }

    pub(crate) fn close_backlog(&mut self, process: usize, listener: HandleId) {
        while let Some(key) = self.accept_socket(process, listener) {
            self.close_socket(key);
        }
    }

    fn settle_readiness(&mut self, key: usize) {
        let socket = &self.rdm.sockets[&key];
        if socket.inbox.is_empty() && socket.end.is_none() {
            self.processes[socket.process].ready_sockets.remove(&key);
        }
    }

    pub(crate) fn is_socket_connected(&mut self, key: usize) -> Result<bool, RawError> {
        let socket = self.socket(key)?;
        socket.end.unwrap_or(Ok(()))?;
        let is_connected = socket.peer.is_some();
        self.settle_readiness(key);
        Ok(is_connected)
    }

    pub(crate) fn socket_addresses(
        &mut self,
        key: usize,
    ) -> Result<(SocketAddr, SocketAddr), RawError> {
        Ok(self.socket(key)?.addresses)
    }

    /// The bytes arrive in two pieces.
    pub(crate) fn write_socket(&mut self, from: usize, bytes: &[u8]) -> Result<(), RawError> {
        let socket = self.socket(from)?;
        let (host, is_answer) = (socket.hosts.0, std::mem::take(&mut socket.owes_answer));
        if is_answer && let Some(fault) = self.pass(host, FaultPoint::Accept) {
            self.break_socket(from, fault.raw.unwrap_or(RESET));
        }
        let socket = self.socket(from)?;
        socket.end.unwrap_or(Ok(()))?;
        let to = socket.peer.ok_or(RawError::new(errno::ENOTCONN, 0))?;
        for bytes in bytes.chunks(bytes.len().div_ceil(2).max(1)) {
            self.send_in_order(from, RdmPacket::Bytes { from, to, bytes: bytes.to_vec() });
        }
        Ok(())
    }

    pub(crate) fn read_socket(&mut self, key: usize, space: &mut [u8]) -> Result<usize, RawError> {
        let socket = self.socket(key)?;
        let len = space.len().min(socket.inbox.len());
        space.iter_mut().zip(socket.inbox.drain(..len)).for_each(|(place, byte)| *place = byte);
        let end = socket.end.unwrap_or(Err(RawError::new(errno::EAGAIN, 0)));
        self.settle_readiness(key);
        if len > 0 { Ok(len) } else { end.map(|()| 0) }
    }

    pub(crate) fn close_socket(&mut self, from: usize) {
        let Some(socket) = self.rdm.sockets.get(&from) else { return };
        let is_silent = self.hosts[socket.hosts.0].power_losses > 0;
        let state = &mut self.processes[socket.process];
        state.sockets.remove(&from);
        state.ready_sockets.remove(&from);
        if let Some(to) = socket.peer.filter(|_| !is_silent) {
            // Closing a socket with unread bytes resets it.
            let last = match socket.inbox.is_empty() {
                true => RdmPacket::Bytes { from, to, bytes: Vec::new() },
                false => RdmPacket::Reset { to, raw: RESET },
            };
            self.send_in_order(from, last);
        }
        self.rdm.sockets.remove(&from);
    }

    pub(super) fn close_sockets_of(&mut self, process: usize) {
        self.processes[process].backlog.clear();
        for key in self.processes[process].sockets.clone() {
            self.close_socket(key);
        }
    }

    pub(crate) fn ready_sockets(&mut self, process: usize) -> Vec<Ready> {
        let state = &mut self.processes[process];
        state.alarm_rang = false;
        let listeners =
            state.backlog.iter().take(1).map(|(listener, _)| Ready::Listener(*listener));
        listeners.chain(state.ready_sockets.iter().take(64).copied().map(Ready::Socket)).collect()
    }

    /// An outage has begun. Keepalives are simulated only until all sockets have outlived it.
    pub(in crate::world) fn expect_keepalives(&mut self) {
        if self.profile.is_connectionless()
            && !std::mem::replace(&mut self.rdm.keepalive_is_due, true)
        {
            self.schedule(self.now + KEEPALIVE_AFTER, RdmAction::Keepalive);
        }
    }

    pub(super) fn send_keepalives(&mut self) {
        self.rdm.keepalive_is_due = false;
        let open = self.rdm.sockets.iter().filter(|(_, it)| it.end.is_none());
        let open: Vec<_> = open.filter_map(|(key, it)| Some((*key, it.peer?, it.hosts))).collect();
        for (key, peer, (here, there)) in open {
            let is_cut = self.blocks(here, there) || self.blocks(there, here);
            let Ok(socket) = self.socket(key) else { continue };
            socket.unanswered_keepalives =
                if is_cut { socket.unanswered_keepalives + 1 } else { 0 };
            if socket.unanswered_keepalives > KEEPALIVE_TRIES {
                self.fail_socket(key, RawError::new(errno::ETIMEDOUT, 0));
            } else if is_cut {
                self.rdm.keepalive_is_due = true;
            } else if self.rdm.sockets.get(&peer).is_none_or(|it| matches!(it.end, Some(Err(_)))) {
                self.refuse((here, there), key, RESET);
            }
        }
        if self.rdm.keepalive_is_due {
            self.schedule(self.now + KEEPALIVE_EVERY, RdmAction::Keepalive);
        }
    }
}
