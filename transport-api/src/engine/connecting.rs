//! Opening a channel: name resolution, attempts, pauses and the deadline.

use std::net::SocketAddr;
use std::time::Duration;

use super::Core;
use super::state::channel::{Connecting, Phase};
use super::state::timers::Purpose;
use crate::error::cause;
use crate::provider::Provider;
use crate::{
    Address, ConnectOptions, Error, ErrorKind, EventKind, HandleId, RawError, SetupError, Step,
    Time,
};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
/// An attempt that the deadline cuts off this young says less than the failure before it.
const YOUNG_ATTEMPT: Duration = Duration::from_secs(1);

impl<P: Provider> Core<P> {
    /// Makes a channel that is `Opening`, with its deadline running.
    pub(super) fn add_channel(
        &mut self,
        context: u64,
        peer: Option<SocketAddr>,
        timeout: Duration,
        step: Step,
    ) -> Result<HandleId, Error> {
        let id = self.channels.add(context, peer, self.properties.limits.channels, step)?;
        self.channels[id.index()].deadline =
            Some(self.start_timer(timeout, Purpose::Deadline(id.index())));
        self.schedule.read_control_soon();
        self.schedule.wake_if_armed();
        Ok(id)
    }

    pub(super) fn connect(
        &mut self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<HandleId, Error> {
        let peer = address.socket_addr();
        if address.port() == 0 {
            return Err(cause::PORT_ZERO.at(Step::Connect).with_peer(peer));
        }
        let id = self
            .properties
            .check_connect_data(&options.data, Step::Connect)
            .and_then(|()| self.add_channel(options.context, peer, options.timeout, Step::Connect))
            .map_err(|error| error.with_peer(peer))?;
        tracing::debug!(channel = ?id, peer = %address, "connecting");
        self.channels[id.index()].connecting = Some(Box::new(Connecting {
            address: address.clone(),
            data: options.data.clone(),
            candidates: peer.into_iter().collect(),
            tried: 0,
            resolving: false,
            longest_pause: options.retry,
            pause: FIRST_PAUSE,
            attempt_began: Time::ZERO,
            failure: None,
        }));
        self.attempt(id.index());
        Ok(id)
    }

    /// Tries the next address, or first has the name resolved.
    pub(super) fn attempt(&mut self, index: usize) {
        let channel = &mut self.channels[index];
        let Some(connecting) = &mut channel.connecting else { return };
        connecting.attempt_began = self.schedule.now();
        let Some(&peer) = connecting.candidates.get(connecting.tried) else {
            connecting.resolving = true;
            let host = connecting.address.host_name().unwrap_or_default();
            return self.provider.resolve(channel.id, host, connecting.address.port());
        };
        connecting.tried += 1;
        channel.peer = Some(peer);
        match self.provider.connect(channel.id, peer, &connecting.data) {
            Ok(()) => channel.has_endpoint = true,
            Err(raw) => {
                self.on_opening_failed(
                    index,
                    self.properties.dialect.decode_control(Step::Connect, raw, &[]),
                );
            }
        }
    }

    pub(super) fn on_resolved(&mut self, id: HandleId, found: Result<Vec<SocketAddr>, SetupError>) {
        let Some(index) = self.channels.find(id) else { return };
        let Some(connecting) =
            self.channels[index].connecting.as_mut().filter(|connecting| connecting.resolving)
        else {
            return;
        };
        connecting.resolving = false;
        match found {
            Ok(addresses) if !addresses.is_empty() => {
                connecting.candidates = addresses;
                self.attempt(index);
            }
            Ok(_) => self.on_opening_failed(index, cause::UNRESOLVED.at(Step::Connect)),
            Err(error) => {
                tracing::debug!(channel = ?id, %error, "not resolved");
                self.on_opening_failed(index, *error);
            }
        }
    }

    pub(super) fn on_connected(&mut self, id: HandleId, data: Vec<u8>) {
        let Some(index) = self.channels.find(id) else { return };
        let channel = &mut self.channels[index];
        if channel.phase() != Phase::Opening || !channel.has_endpoint {
            return;
        }
        tracing::debug!(channel = ?id, peer = ?channel.peer, "connected");
        channel.enter(Phase::Open);
        self.local_addresses.on_connected(&self.provider, channel);
        if channel.connecting.take().is_some() {
            channel.peer_data = data;
        }
        if let Some(deadline) = channel.deadline.take() {
            self.timers.cancel(deadline);
        }
        self.emit(index, EventKind::Connected);
        self.advance(index);
    }

    pub(super) fn on_channel_error(&mut self, index: usize, raw: RawError, data: Vec<u8>) {
        let channel = &mut self.channels[index];
        if channel.phase() != Phase::Opening {
            return self.on_failure(
                index,
                self.properties.dialect.decode_control(Step::Connected, raw, &[]),
            );
        }
        let step = if channel.connecting.is_some() { Step::Connect } else { Step::Accept };
        let error = self.properties.dialect.decode_control(step, raw, &data);
        if error.kind() == ErrorKind::Rejected {
            channel.peer_data = data;
        }
        self.on_opening_failed(index, error);
    }

    pub(super) fn on_opening_failed(&mut self, index: usize, error: Error) {
        self.close_endpoint(index);
        let channel = &mut self.channels[index];
        let Some(connecting) = &mut channel.connecting else {
            return self.tear_down(index, Err(error.with_step(Step::Accept)));
        };
        tracing::debug!(channel = ?channel.id, peer = %connecting.address, %error, "attempt failed");
        // Of a host's addresses, one that answered says more than one with no route.
        let earlier = connecting
            .failure
            .filter(|_| connecting.tried > 1 && error.kind() == ErrorKind::Unreachable);
        let failure = earlier.unwrap_or(error.with_peer(channel.peer));
        connecting.failure = Some(failure);
        if let Some(timer) = channel.retry.take() {
            self.timers.cancel(timer);
        }
        if connecting.resolving || channel.endpoint_lost || error.kind() == ErrorKind::Rejected {
            return self.give_up_connecting(index, failure);
        }
        if connecting.tried < connecting.candidates.len() {
            return self.attempt(index);
        }
        let Some(longest) = connecting.longest_pause.filter(|_| failure.is_retryable()) else {
            return self.give_up_connecting(index, failure);
        };
        let pause = connecting.pause.min(longest.max(Duration::from_millis(1)));
        (connecting.tried, connecting.pause) = (0, pause.saturating_mul(2));
        self.channels[index].retry = Some(self.start_timer(pause, Purpose::Retry(index)));
    }

    fn give_up_connecting(&mut self, index: usize, failure: Error) {
        let channel = &mut self.channels[index];
        channel.peer = failure.peer().or(channel.peer);
        self.tear_down(index, Err(failure));
    }

    pub(super) fn on_deadline(&mut self, index: usize) {
        let channel = &self.channels[index];
        let failure = match &channel.connecting {
            Some(connecting) => {
                let young = self.schedule.now() - connecting.attempt_began < YOUNG_ATTEMPT;
                let earlier = connecting.failure.filter(|_| young || channel.retry.is_some());
                let silent = if connecting.resolving {
                    &cause::RESOLVE_TIMEOUT
                } else {
                    &cause::CONNECT_TIMEOUT
                };
                earlier.unwrap_or(silent.at(Step::Connect))
            }
            None if channel.phase() == Phase::Opening => cause::CONNECT_TIMEOUT.at(Step::Accept),
            None => cause::CLOSE_TIMEOUT.at(Step::Close),
        };
        self.give_up_connecting(index, failure);
    }
}
