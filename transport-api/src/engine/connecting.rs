//! Opening a channel: name resolution, attempts, pauses and the deadline.

use std::net::SocketAddr;
use std::time::Duration;

use super::Core;
use super::channel::{ChannelState, Phase};
use super::timers::Purpose;
use crate::error::cause;
use crate::provider::Provider;
use crate::{
    Address, ConnectOptions, Error, ErrorKind, EventKind, HandleId, RawError, SetupError, Step,
    Time,
};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
/// An attempt that the deadline cuts off this young says less than the failure before it.
const YOUNG_ATTEMPT: Duration = Duration::from_secs(1);

pub(super) struct Dial {
    address: Address,
    data: Vec<u8>,
    /// What the address resolved to; empty until it has.
    candidates: Vec<SocketAddr>,
    /// How many of them this round has tried.
    tried: usize,
    resolving: bool,
    longest_pause: Option<Duration>,
    pause: Duration,
    attempt_began: Time,
    /// The most telling failure of the latest round, and its peer.
    failure: Option<Error>,
}

impl<P: Provider> Core<P> {
    pub(super) fn check_connect_data(&self, data: &[u8], step: Step) -> Result<(), Error> {
        if data.len() > self.limits.connect_data {
            return Err(cause::DATA_TOO_LONG.at(step).sizes(data.len(), self.limits.connect_data));
        }
        Ok(())
    }

    /// Makes a channel that is `Opening`, with its deadline running.
    pub(super) fn add_channel(
        &mut self,
        context: u64,
        peer: Option<SocketAddr>,
        timeout: Duration,
        step: Step,
    ) -> Result<HandleId, Error> {
        if self.dropped {
            return Err(cause::TRANSPORT_CLOSED.at(step));
        }
        if self.channels.len() >= self.limits.channels {
            return Err(cause::TOO_MANY_CHANNELS.at(step).sizes(self.limits.channels, 0));
        }
        let id = self.new_id(self.channels.vacant_key());
        let mut channel = ChannelState::new(id, context, peer);
        channel.deadline = Some(self.start_timer(timeout, Purpose::Deadline(id.index())));
        self.channels.insert(channel);
        self.totals.channels += 1;
        self.pace.read_control_soon();
        self.stir();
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
            .check_connect_data(&options.data, Step::Connect)
            .and_then(|()| self.add_channel(options.context, peer, options.timeout, Step::Connect))
            .map_err(|error| error.with_peer(peer))?;
        tracing::debug!(channel = ?id, peer = %address, "connecting");
        self.channels[id.index()].dial = Some(Box::new(Dial {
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
        let Some(dial) = &mut channel.dial else { return };
        dial.attempt_began = self.sleeper.now();
        let Some(&peer) = dial.candidates.get(dial.tried) else {
            dial.resolving = true;
            let host = dial.address.host_name().unwrap_or_default();
            return self.provider.resolve(channel.id, host, dial.address.port());
        };
        dial.tried += 1;
        channel.peer = Some(peer);
        match self.provider.connect(channel.id, peer, &dial.data) {
            Ok(()) => channel.has_endpoint = true,
            Err(raw) => {
                self.on_opening_failed(index, self.dialect.decode_control(Step::Connect, raw, &[]));
            }
        }
    }

    pub(super) fn on_resolved(&mut self, id: HandleId, found: Result<Vec<SocketAddr>, SetupError>) {
        let Some(index) = self.find(id) else { return };
        let Some(dial) = self.channels[index].dial.as_mut().filter(|dial| dial.resolving) else {
            return;
        };
        dial.resolving = false;
        match found {
            Ok(addresses) if !addresses.is_empty() => {
                dial.candidates = addresses;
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
        let Some(index) = self.find(id) else { return };
        let channel = &mut self.channels[index];
        if channel.phase != Phase::Opening || !channel.has_endpoint {
            return;
        }
        tracing::debug!(channel = ?id, peer = ?channel.peer, "connected");
        channel.phase = Phase::Open;
        self.sources.on_connected(&self.provider, channel);
        if channel.dial.take().is_some() {
            channel.peer_data = data;
        }
        if let Some(deadline) = channel.deadline.take() {
            self.timers.cancel(deadline);
        }
        self.emit(index, EventKind::Connected);
        self.tend(index);
    }

    pub(super) fn on_channel_error(&mut self, index: usize, raw: RawError, data: Vec<u8>) {
        let channel = &mut self.channels[index];
        if channel.phase != Phase::Opening {
            return self.on_failure(index, self.dialect.decode_control(Step::Connected, raw, &[]));
        }
        let step = if channel.dial.is_some() { Step::Connect } else { Step::Accept };
        let error = self.dialect.decode_control(step, raw, &data);
        if error.kind() == ErrorKind::Rejected {
            channel.peer_data = data;
        }
        self.on_opening_failed(index, error);
    }

    pub(super) fn on_opening_failed(&mut self, index: usize, error: Error) {
        self.close_endpoint(index);
        let channel = &mut self.channels[index];
        let Some(dial) = &mut channel.dial else {
            return self.tear_down(index, Err(error.with_step(Step::Accept)));
        };
        tracing::debug!(channel = ?channel.id, peer = %dial.address, %error, "attempt failed");
        // Of a host's addresses, one that answered says more than one with no route.
        let earlier =
            dial.failure.filter(|_| dial.tried > 1 && error.kind() == ErrorKind::Unreachable);
        let failure = earlier.unwrap_or(error.with_peer(channel.peer));
        dial.failure = Some(failure);
        if let Some(timer) = channel.retry.take() {
            self.timers.cancel(timer);
        }
        if dial.resolving || channel.endpoint_lost || error.kind() == ErrorKind::Rejected {
            return self.give_up_connecting(index, failure);
        }
        if dial.tried < dial.candidates.len() {
            return self.attempt(index);
        }
        let Some(longest) = dial.longest_pause.filter(|_| failure.is_retryable()) else {
            return self.give_up_connecting(index, failure);
        };
        let pause = dial.pause.min(longest.max(Duration::from_millis(1)));
        (dial.tried, dial.pause) = (0, pause.saturating_mul(2));
        self.channels[index].retry = Some(self.start_timer(pause, Purpose::Retry(index)));
    }

    fn give_up_connecting(&mut self, index: usize, failure: Error) {
        let channel = &mut self.channels[index];
        channel.peer = failure.peer().or(channel.peer);
        self.tear_down(index, Err(failure));
    }

    pub(super) fn on_deadline(&mut self, index: usize) {
        let channel = &self.channels[index];
        let failure = match &channel.dial {
            Some(dial) => {
                let young = self.sleeper.now() - dial.attempt_began < YOUNG_ATTEMPT;
                let earlier = dial.failure.filter(|_| young || channel.retry.is_some());
                let silent =
                    if dial.resolving { &cause::RESOLVE_TIMEOUT } else { &cause::CONNECT_TIMEOUT };
                earlier.unwrap_or(silent.at(Step::Connect))
            }
            None if channel.phase == Phase::Opening => cause::CONNECT_TIMEOUT.at(Step::Accept),
            None => cause::CLOSE_TIMEOUT.at(Step::Close),
        };
        self.give_up_connecting(index, failure);
    }
}
