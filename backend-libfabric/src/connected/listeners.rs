//! Listening, and answering requests.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use evfab_api::provider::{ControlEvent, errno};
use evfab_api::{Call, HandleId, RawError, SetupError, Step};

use super::{Connected, Family};
use crate::ffi::{Endpoint, EventQueue, PassiveEndpoint, RawEvent, RawRequest};
use crate::interpose::data_sockets::DataSockets;
use crate::interpose::sockets::{PortUse, guarding_ports};
use crate::interpose::type_of_service::marking;
use crate::os::{has_hung_up, os_error, watch};
use crate::workarounds::sockets_request::socket_of;
use crate::workarounds::tcp_handshakes::end_handshakes;

/// Bounds the clearing up of a listener that strangers keep connecting to.
const CLOSING_ROUNDS: usize = 4096;
const LONGEST_CALL: Duration = Duration::from_secs(1);

/// One address of an acceptor.
pub(super) struct Listener {
    id: HandleId,
    address: SocketAddr,
    endpoint: PassiveEndpoint,
    has_failed: bool,
    watch: Option<usize>,
    requests: BTreeMap<u64, RawRequest>,
}

impl Listener {
    pub(super) fn queue(&self) -> Option<&EventQueue> {
        (!self.has_failed).then_some(&self.endpoint.queue)
    }

    /// tcp needs one read to accept a socket, and another to get its request.
    fn read(&self) -> Result<Option<RawEvent>, RawError> {
        self.endpoint
            .queue
            .read()?
            .map_or_else(|| self.endpoint.queue.read(), |event| Ok(Some(event)))
    }

    fn turn_everyone_away(&mut self) {
        for request in std::mem::take(&mut self.requests).into_values() {
            let _ = self.endpoint.reject(request, &[]);
        }
        for _ in 0..CLOSING_ROUNDS {
            match self.read() {
                Ok(Some(RawEvent::Request(request, _))) => drop(self.endpoint.reject(request, &[])),
                Ok(Some(_)) => {}
                Ok(None) if end_handshakes(&self.endpoint) > 0 => {}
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
        address: SocketAddr,
    ) -> Result<SocketAddr, SetupError> {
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
        let info = fabric.info.with_addresses(Some(address), None)?;
        let endpoint = marking(self.type_of_service, || PassiveEndpoint::open(fabric, info))?;
        let address = guarding_ports(
            self.library.file_and_version(),
            Some(self.family),
            PortUse::Requests,
            || endpoint.listen(),
        )?;
        let watch =
            self.wakes().then(|| watch(&self.sleeper, endpoint.queue.wait_fd())).transpose()?;
        let (has_failed, requests) = Default::default();
        self.listeners.push(Listener { id, address, endpoint, has_failed, watch, requests });
        Ok(address)
    }

    pub(super) fn stop_listener(&mut self, id: HandleId) {
        for mut listener in self.listeners.extract_if(.., |listener| listener.id == id) {
            // The first round brings the requests that are on their way into the queue.
            for _ in 0..2 {
                listener.turn_everyone_away();
                if self.family == Family::Sockets {
                    await_rejections(listener.address);
                }
            }
            listener.watch.into_iter().for_each(|key| self.sleeper.unwatch(key));
        }
    }

    pub(super) fn listens_for(&self, id: HandleId) -> bool {
        self.listeners.iter().any(|listener| listener.id == id && !listener.has_failed)
    }

    pub(super) fn read_listeners(&mut self) -> Option<ControlEvent> {
        (0..self.listeners.len()).find_map(|position| self.read_listener(position))
    }

    fn read_listener(&mut self, position: usize) -> Option<ControlEvent> {
        let serial = self.next_serial();
        let listener = self.listeners.get_mut(position).filter(|listener| !listener.has_failed)?;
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
        tracing::warn!(address = %listener.address, %raw, "no longer listening");
        listener.has_failed = true;
        listener.watch.take().into_iter().for_each(|key| self.sleeper.unwatch(key));
        // The acceptor goes on while any of its addresses does.
        let source = listener.id;
        (!self.listens_for(source)).then_some(ControlEvent::Error { source, raw, data: Vec::new() })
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
        let socket = socket_of(&self.listeners[position].endpoint, &request);
        let accept =
            || Endpoint::accept(&self.completions, &self.events, request, data, frees_request);
        let guarded = || {
            guarding_ports(
                self.library.file_and_version(),
                Some(self.family),
                PortUse::Data,
                accept,
            )
        };
        let (accepted, data_sockets) = DataSockets::of(guarded);
        match accepted {
            Ok(endpoint) => {
                self.install(channel, Arc::new(endpoint));
                let slot = &mut self.slots[channel.index()];
                slot.peer_left = socket.is_some_and(has_hung_up);
                slot.data_sockets = data_sockets.filter(|_| self.family == Family::Sockets);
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
