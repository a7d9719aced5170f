//! Which endpoint each channel uses. An endpoint stays open while any channel uses it.

use std::net::IpAddr;

use evfab_api::RawError;

use super::{Plan, Port, Route, Sender};
use crate::connectionless::frame::Mark;
use crate::connectionless::shm;

/// A channel's share in an endpoint, and then also in an entry of its address vector.
pub(in crate::connectionless) struct Assignment {
    port: usize,
    peer: Option<usize>,
}

impl Assignment {
    pub(in crate::connectionless) fn port(&self) -> usize {
        self.port
    }

    pub(in crate::connectionless) fn has_peer(&self) -> bool {
        self.peer.is_some()
    }
}

pub(in crate::connectionless) struct Ports {
    pub(in crate::connectionless) plan: Plan,
    open: Vec<Option<Port>>,
}

impl Ports {
    pub(in crate::connectionless) fn new(plan: Plan) -> Self {
        let ports = Self { plan, open: Vec::new() };
        ports.sweep();
        ports
    }

    fn sweep(&self) {
        if self.plan.is_shm {
            shm::sweep();
        }
    }

    /// Fails now, and not at the first channel, if `/dev/shm` cannot take even one endpoint.
    pub(in crate::connectionless) fn check_room(&self) -> Result<(), RawError> {
        if self.plan.is_shm && shm::is_nearly_full() {
            Port::open(&self.plan, None)?;
        }
        Ok(())
    }

    /// One more than the highest index of an endpoint.
    #[inline]
    pub(in crate::connectionless) fn count(&self) -> usize {
        self.open.len()
    }

    #[inline]
    fn port(&mut self, seat: &Assignment) -> &mut Port {
        self.open[seat.port].as_mut().expect("a seat keeps its port open")
    }

    /// For a channel whose TCP connection has this local address. Returns the endpoint's name too.
    pub(in crate::connectionless) fn assign_endpoint(
        &mut self,
        local: IpAddr,
    ) -> Result<(Assignment, Vec<u8>), RawError> {
        let ip = Some(local.to_canonical()).filter(|ip| self.plan.local_ips.contains(*ip));
        let fits = |port: &Port| port.ip == ip && port.has_free_slot();
        let port = match self.open.iter().position(|port| port.as_ref().is_some_and(fits)) {
            Some(index) => index,
            None => {
                let port = Port::open(&self.plan, ip)?;
                let index = self.open.iter().take_while(|port| port.is_some()).count();
                self.open.resize_with(self.open.len().max(index + 1), || None);
                self.open[index] = Some(port);
                index
            }
        };
        let seat = Assignment { port, peer: None };
        let port = self.port(&seat);
        port.seats += 1;
        port.slots_used += 1;
        Ok((seat, port.name.clone()))
    }

    /// Puts the peer of a seat into the address vector, unless it is there.
    pub(in crate::connectionless) fn join(
        &mut self,
        seat: &mut Assignment,
        name: &[u8],
    ) -> Result<(), RawError> {
        let port = self.port(seat);
        let known = port.by_name.get(name).copied();
        let peer = known.map_or_else(|| port.add_peer(name), Ok)?;
        port.slots_used -= usize::from(known.is_some());
        port.peers[peer].seats += 1;
        seat.peer = Some(peer);
        Ok(())
    }

    pub(in crate::connectionless) fn leave(&mut self, seat: Assignment) {
        let port = self.port(&seat);
        port.frames.endpoint().log_errors();
        port.seats -= 1;
        if let Some(peer) = seat.peer {
            port.peers[peer].seats -= 1;
            if port.peers[peer].seats == 0 {
                port.remove_unused_peers();
            }
        }
        if port.seats == 0 {
            self.open[seat.port] = None;
            while self.open.pop_if(|port| port.is_none()).is_some() {}
        }
    }

    /// A peer hung up without a word, so its process may have left a file.
    pub(in crate::connectionless) fn remove_stale_files(&self) {
        self.sweep();
    }

    /// `channel` comes back if a frame fails later.
    #[inline]
    pub(in crate::connectionless) fn route(
        &mut self,
        seat: &Assignment,
        channel: Mark,
    ) -> Option<Route<'_>> {
        let (port, key) = (self.get(seat.port)?, seat.peer?);
        let sender = Sender { peer: key, channel };
        Some(Route { frames: &mut port.frames, peer: port.peers.get_mut(key)?, sender })
    }

    #[inline]
    pub(in crate::connectionless) fn get(&mut self, index: usize) -> Option<&mut Port> {
        self.open.get_mut(index)?.as_mut()
    }

    /// The endpoint, if there is exactly one.
    #[inline]
    pub(in crate::connectionless) fn only(&mut self) -> Option<&mut Port> {
        match &mut self.open[..] {
            [only] => only.as_mut(),
            _ => None,
        }
    }

    /// Whether it is safe to sleep on the queues.
    pub(in crate::connectionless) fn try_wait(&mut self) -> bool {
        self.open.iter_mut().flatten().all(|port| {
            port.frames.post_receives().is_ok()
                && (port.watch.is_none()
                    || port.frames.endpoint().completions().try_wait(std::iter::empty()))
        })
    }
}

impl Drop for Ports {
    fn drop(&mut self) {
        self.open.clear();
        self.sweep();
    }
}
