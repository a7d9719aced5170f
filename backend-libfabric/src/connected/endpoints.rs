//! Connecting without blocking, the events of endpoints, and closing them.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use evfab_api::provider::{ControlEvent, OpId, errno};
use evfab_api::{Call, HandleId, RawError, Step};

use super::{Connected, Family};
use crate::ffi::{Endpoint, Info, Query, RawCompletion, RawEvent};
use crate::interpose::data_sockets::DataSockets;
use crate::interpose::sockets::{PortUse, guarding_ports};
use crate::interpose::type_of_service::marking;
use crate::os::{resolve, source_towards};

/// sockets needs a pass to see a connection's end, one to close it, and two to free its entries.
const PASSES_TO_FREE_ENTRIES: usize = 4;

/// What the provider has for one channel.
#[derive(Default)]
pub(super) struct Slot {
    /// Shared only with a thread that is still inside `fi_connect`.
    pub(super) endpoint: Option<Arc<Endpoint>>,
    /// The attempt whose result another thread will bring.
    attempt: Option<u64>,
    pub(super) connected: bool,
    /// Whether the peer hung up before it was accepted, which the provider may never report.
    pub(super) peer_left: bool,
    pub(super) uses_sink: bool,
    /// Only on sockets.
    pub(super) data_sockets: Option<DataSockets>,
}

impl Slot {
    pub(super) fn is_taken(&self) -> bool {
        self.endpoint.is_some() || self.attempt.is_some()
    }
}

/// The result of a blocking call.
pub(super) enum Finished {
    Resolved(ControlEvent),
    Routed {
        channel: HandleId,
        attempt: u64,
        route: Result<Info, RawError>,
        peer: SocketAddr,
        data: Vec<u8>,
    },
    Dialled {
        channel: HandleId,
        attempt: u64,
        outcome: Result<(), RawError>,
    },
}

impl Connected {
    fn slot(&mut self, channel: HandleId) -> &mut Slot {
        if self.slots.len() <= channel.index() {
            self.slots.resize_with(channel.index() + 1, Slot::default);
        }
        &mut self.slots[channel.index()]
    }

    pub(super) fn install(&mut self, channel: HandleId, endpoint: Arc<Endpoint>) {
        self.channel_of.insert(endpoint.id(), channel);
        self.slot(channel).endpoint = Some(endpoint);
    }

    pub(super) fn start_resolving(&self, channel: HandleId, host: &str, port: u16) {
        let host = host.to_owned();
        self.blocking_calls.run(move || {
            Finished::Resolved(ControlEvent::Resolved {
                channel,
                addresses: resolve(&host, port, Step::Connect),
            })
        });
    }

    fn new_endpoint(&self, mut info: Info) -> Result<Arc<Endpoint>, RawError> {
        info.set_depths(self.depths.0, self.depths.1);
        let endpoint = marking(self.type_of_service, || {
            Endpoint::open(&self.completions, &self.events, info).map_err(|(raw, _)| raw)
        })?;
        endpoint.enable().map(|()| Arc::new(endpoint))
    }

    fn dial(
        &mut self,
        channel: HandleId,
        info: Info,
        peer: SocketAddr,
        data: &[u8],
    ) -> Result<(), RawError> {
        let endpoint = self.new_endpoint(info)?;
        endpoint.connect(peer, data)?;
        self.install(channel, endpoint);
        Ok(())
    }

    pub(super) fn start_connecting(
        &mut self,
        channel: HandleId,
        source: Option<IpAddr>,
        peer: SocketAddr,
        data: &[u8],
    ) -> Result<(), RawError> {
        let offer = &self.completions.domain.fabric.info;
        let with_port = |ip| SocketAddr::new(ip, 0);
        let (attempt, data) = (self.last_serial + 1, data.to_vec());
        if self.family.connects_without_blocking(self.library.version()) {
            let info = offer.with_addresses(source.map(with_port), Some(peer))?;
            return self.dial(channel, info, peer, &data);
        }
        match self.family {
            // Its `fi_connect` blocks, and the peer connects back to the source address.
            Family::Sockets => {
                let source = source.map_or_else(|| source_towards(peer), Ok).map_err(|error| {
                    RawError::of_call(
                        Call::Connect,
                        error.raw_os_error().unwrap_or(errno::ENETUNREACH),
                    )
                })?;
                let info = offer.with_addresses(Some(with_port(source)), Some(peer))?;
                let (endpoint, data_sockets) = DataSockets::of(|| self.new_endpoint(info));
                let endpoint = endpoint?;
                self.install(channel, endpoint.clone());
                self.slot(channel).data_sockets = data_sockets;
                let (library, family) = (self.library, Some(self.family));
                self.blocking_calls.run(move || Finished::Dialled {
                    channel,
                    attempt,
                    outcome: guarding_ports(
                        library.file_and_version(),
                        family,
                        PortUse::Data,
                        || endpoint.connect(peer, &data),
                    ),
                });
            }
            // Finding the route takes seconds if the peer is down. Once the kernel knows it, the
            // same search inside `fi_endpoint` returns at once.
            _ => {
                let (api, provider, domain) =
                    (self.library.api(), offer.provider(), offer.domain());
                self.blocking_calls.run(move || {
                    let (source, destination) = (source.map(with_port), Some(peer));
                    let query = Query {
                        provider: &provider,
                        domain: Some(&domain),
                        source,
                        destination,
                        ..Query::default()
                    };
                    let route = api.query(&query).and_then(|offers| {
                        let ours = offers
                            .into_iter()
                            .find(|info| info.provider() == provider && info.domain() == domain);
                        ours.ok_or(RawError::of_call(Call::GetInfo, errno::ENODATA))
                    });
                    Finished::Routed { channel, attempt, route, peer, data }
                });
            }
        }
        self.last_serial = attempt;
        self.slot(channel).attempt = Some(attempt);
        Ok(())
    }

    /// Takes up the results of other threads until one gives an event.
    pub(super) fn read_finished(&mut self) -> Option<ControlEvent> {
        loop {
            let (channel, outcome) = match self.blocking_calls.next_result()? {
                Finished::Resolved(event) => return Some(event),
                Finished::Routed { channel, attempt, route, peer, data }
                    if self.slot(channel).attempt == Some(attempt) =>
                {
                    (channel, route.and_then(|info| self.dial(channel, info, peer, &data)))
                }
                Finished::Dialled { channel, attempt, outcome }
                    if self.slot(channel).attempt == Some(attempt) =>
                {
                    (channel, outcome)
                }
                Finished::Routed { .. } | Finished::Dialled { .. } => continue,
            };
            if let Err(raw) = outcome {
                return Some(ControlEvent::Error { source: channel, raw, data: Vec::new() });
            }
        }
    }

    pub(super) fn read_endpoint_event(&mut self) -> Option<ControlEvent> {
        if let Some(channel) = self.shutdown_due.take() {
            return Some(ControlEvent::Shutdown { channel });
        }
        loop {
            let event = match self.events.read() {
                Ok(event) => event?,
                Err(raw) => {
                    return Some(ControlEvent::Error {
                        source: HandleId::TRANSPORT,
                        raw,
                        data: Vec::new(),
                    });
                }
            };
            let (RawEvent::Connected(object, _)
            | RawEvent::Shutdown(object)
            | RawEvent::Error(object, ..)) = &event
            else {
                continue;
            };
            let Some(&channel) = self.channel_of.get(object) else { continue };
            return Some(match event {
                RawEvent::Connected(_, data) => {
                    self.slot(channel).connected = true;
                    self.shutdown_due = self.slot(channel).peer_left.then_some(channel);
                    ControlEvent::Connected { channel, data }
                }
                RawEvent::Error(_, raw, data) => ControlEvent::Error { source: channel, raw, data },
                _ => ControlEvent::Shutdown { channel },
            });
        }
    }

    /// On verbs this puts the queue pair into its error state, and returns once it is there.
    pub(super) fn shut_down_endpoint(&mut self, channel: HandleId) {
        // On sockets, `fi_shutdown` closes a descriptor that `fi_close` then closes again.
        let (is_safe, slot) = (self.family != Family::Sockets, self.slot(channel));
        if is_safe && std::mem::take(&mut slot.connected) {
            slot.endpoint.iter().for_each(|endpoint| endpoint.shut_down());
        }
    }

    /// Has sockets end the operations of a channel that is about to close. See [`DataSockets`].
    fn free_entries(&mut self, channel: HandleId, sockets: &DataSockets) {
        sockets.shut_down();
        for _ in 0..PASSES_TO_FREE_ENTRIES {
            while let Some(RawCompletion::Failed { context, raw }) = self.completions.progress() {
                // sockets needs no scratch memory, so a context is the operation's id.
                let op = OpId(context.0 as u64);
                if op.0 != 0 && !op.belongs_to(channel) {
                    self.failures.push_back(ControlEvent::OperationFailed { op, raw });
                }
            }
        }
    }

    pub(super) fn end_endpoint(&mut self, channel: HandleId) -> Result<(), RawError> {
        self.shut_down_endpoint(channel);
        let slot = std::mem::take(self.slot(channel));
        let Some(mut shared) = slot.endpoint else { return Ok(()) };
        self.channel_of.remove(&shared.id());
        let endpoint = loop {
            match Arc::try_unwrap(shared) {
                Ok(endpoint) => break endpoint,
                // It has no operations. The thread that is blocked in `fi_connect` will close it.
                Err(_) if !slot.connected => return Ok(()),
                // That thread is past its last blocking call.
                Err(still_shared) => shared = still_shared,
            }
            std::thread::yield_now();
        };
        slot.data_sockets.iter().for_each(|sockets| self.free_entries(channel, sockets));
        endpoint.close().inspect_err(|_| std::mem::forget(self.sink.take()))?;
        self.contexts.iter_mut().for_each(|contexts| contexts.orphan(channel));
        if slot.uses_sink && !self.slots.iter().any(|slot| slot.uses_sink) {
            self.sink = None;
        }
        Ok(())
    }
}
