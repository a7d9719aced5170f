//! Listening, and answering requests.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use evfab_api::provider::{ControlEvent, errno};
use evfab_api::{Address, Call, HandleId, RawError, SetupError, Step};

use super::{Connected, Family};
use crate::ffi::{Endpoint, PassiveEndpoint, RawEvent, RawRequest};
use crate::host;
use crate::os::{has_hung_up, listening_address, os_error, watch};

/// Bounds the clearing up of a listener that strangers keep connecting to.
const CLOSING_ROUNDS: usize = 4096;
const LONGEST_CALL: Duration = Duration::from_secs(1);

pub(super) struct Listener {
    id: HandleId,
    address: SocketAddr,
    pub(super) endpoint: PassiveEndpoint,
    watch: Option<usize>,
    requests: BTreeMap<u64, RawRequest>,
}

impl Listener {
    /// tcp needs one read to accept a socket, and another to get its request.
    fn read(&self) -> Result<Option<RawEvent>, RawError> {
        self.endpoint
            .queue
            .read()?
            .map_or_else(|| self.endpoint.queue.read(), |event| Ok(Some(event)))
    }

    fn turn_everyone_away(&mut self, family: Family) {
        for request in std::mem::take(&mut self.requests).into_values() {
            let _ = self.endpoint.reject(request, &[]);
        }
        for _ in 0..CLOSING_ROUNDS {
            match self.read() {
                Ok(Some(RawEvent::Request(request, _))) => drop(self.endpoint.reject(request, &[])),
                Ok(Some(_)) => {}
                Ok(None)
                    if family == Family::Tcp
                        && host::end_handshakes(self.endpoint.queue.wait_fd()) > 0 => {}
                Ok(None) | Err(_) => return,
            }
        }
    }
}

/// sockets sends rejections from the listener's thread, which closing stops with its work undone.
/// That thread also hangs up on a caller who says nothing, and looks for rejections in between. So
/// after two such calls, every earlier rejection has left.
fn await_rejections(listener: SocketAddr) {
    let call = || {
        let mut stream = TcpStream::connect_timeout(&listener, LONGEST_CALL)?;
        stream.shutdown(Shutdown::Write)?;
        stream.set_read_timeout(Some(LONGEST_CALL))?;
        stream.read(&mut [0])
    };
    if let Err(error) = call().and_then(|_| call()) {
        tracing::debug!(%error, "a rejection may not have left");
    }
}

impl Connected {
    pub(super) fn start_listener(
        &mut self,
        id: HandleId,
        address: &Address,
    ) -> Result<SocketAddr, SetupError> {
        let address = listening_address(address, self.source)?;
        self.bind(id, address).map_err(|raw| {
            // sockets gives EINVAL whatever went wrong, so the kernel is asked for the reason.
            let hidden = self.family == Family::Sockets && raw.err == errno::EINVAL;
            let reason = hidden.then(|| TcpListener::bind(address).err()).flatten();
            let cause = reason.map_or(raw, |error| os_error(&error));
            let error = self.family.dialect().decode_control(Step::Listen, cause, &[]);
            error.with_raw(raw).with_peer(address).into()
        })
    }

    fn bind(&mut self, id: HandleId, address: SocketAddr) -> Result<SocketAddr, RawError> {
        let fabric = &self.completions.domain.fabric;
        let endpoint =
            PassiveEndpoint::open(fabric, fabric.info.with_addresses(Some(address), None)?)?;
        let address = endpoint.listen()?;
        if self.family == Family::Tcp {
            host::bound_handshakes(endpoint.queue.wait_fd());
        }
        let watch =
            self.wakes().then(|| watch(&self.sleeper, endpoint.queue.wait_fd())).transpose()?;
        self.listeners.push(Listener { id, address, endpoint, watch, requests: BTreeMap::new() });
        Ok(address)
    }

    pub(super) fn stop_listener(&mut self, id: HandleId) {
        for mut listener in self.listeners.extract_if(.., |listener| listener.id == id) {
            // The first round brings the requests that are on their way into the queue.
            for _ in 0..2 {
                listener.turn_everyone_away(self.family);
                if self.family == Family::Sockets {
                    await_rejections(listener.address);
                }
            }
            listener.watch.into_iter().for_each(|key| self.sleeper.unwatch(key));
        }
    }

    pub(super) fn read_listeners(&mut self) -> Option<ControlEvent> {
        (0..self.listeners.len()).find_map(|position| self.read_listener(position))
    }

    fn read_listener(&mut self, position: usize) -> Option<ControlEvent> {
        let serial = self.next_serial();
        let listener = &mut self.listeners[position];
        let raw = loop {
            match listener.read() {
                Ok(None) => return None,
                Ok(Some(RawEvent::Request(request, data))) => {
                    let peer = request.peer().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
                    listener.requests.insert(serial, request);
                    return Some(ControlEvent::Request {
                        listener: listener.id,
                        request: serial,
                        peer,
                        data,
                    });
                }
                Ok(Some(RawEvent::Error(_, raw, _)))
                    if matches!(raw.err, errno::ENODEV | errno::EADDRNOTAVAIL) =>
                {
                    break raw;
                }
                // Anything else concerns a single request, and the listener goes on.
                Ok(Some(RawEvent::Error(_, raw, _))) => {
                    tracing::info!(%raw, "a connection request failed")
                }
                Ok(Some(_)) => {}
                Err(raw) => break raw,
            }
        };
        Some(ControlEvent::Error { source: listener.id, raw, data: Vec::new() })
    }

    fn take_request(&mut self, serial: u64, call: Call) -> Result<(usize, RawRequest), RawError> {
        let mut listeners = self.listeners.iter_mut().enumerate();
        let found = listeners
            .find_map(|(position, listener)| Some((position, listener.requests.remove(&serial)?)));
        found.ok_or(RawError::of_call(call, errno::EINVAL))
    }

    pub(super) fn accept_request(
        &mut self,
        serial: u64,
        channel: HandleId,
        data: &[u8],
    ) -> Result<(), RawError> {
        let (position, mut request) = self.take_request(serial, Call::Accept)?;
        request.set_depths(self.depths.0, self.depths.1);
        let frees_request = self.family == Family::Sockets;
        // sockets loses a hang-up that comes before `fi_accept` has returned.
        let socket = self.listeners[position].endpoint.socket_of(&request);
        match Endpoint::accept(&self.completions, &self.events, request, data, frees_request) {
            Ok(endpoint) => {
                self.install(channel, Arc::new(endpoint));
                self.slots[channel.index()].peer_left = socket.is_some_and(has_hung_up);
                Ok(())
            }
            Err((raw, request)) => {
                let _ =
                    request.map(|request| self.listeners[position].endpoint.reject(request, &[]));
                Err(raw)
            }
        }
    }

    pub(super) fn reject_request(&mut self, serial: u64, data: &[u8]) -> Result<(), RawError> {
        let (position, request) = self.take_request(serial, Call::Reject)?;
        self.listeners[position].endpoint.reject(request, data)
    }
}
