//! The `Provider` trait, and with it the data path.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use evfab_api::provider::{
    Batch, ControlEvent, Dialect, Entry, OpId, OsSleeper, Polled, Provider, Quirks, Registered,
    RegistrationFailure, RemoteAddress, Segment, SendMode, Sleeper, errno,
};
use evfab_api::{
    Access, Address, Call, HandleId, Memory, RawError, SetupError, Time, TransportInfo,
};

use super::{Connected, Family, Listener, routes};
use crate::ffi::{Context, Endpoint, MemoryRegion, RawCompletion};

/// Odd, so that adding it visits every key before it repeats one.
const KEY_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

impl Connected {
    #[inline]
    fn endpoint(&self, channel: HandleId, call: Call) -> Result<&Endpoint, RawError> {
        let slot = self.slots.get(channel.index()).filter(|slot| slot.connected);
        slot.and_then(|slot| slot.endpoint.as_deref())
            .ok_or(RawError::of_call(call, errno::ENOTCONN))
    }

    /// Runs `post` with the endpoint, and with a context as the provider's mode requires.
    #[inline]
    fn post(
        &mut self,
        channel: HandleId,
        op: OpId,
        call: Call,
        post: impl FnOnce(&Endpoint, Context) -> Result<(), RawError>,
    ) -> Result<(), RawError> {
        let context = match &mut self.contexts {
            None => Context(op.0 as usize),
            Some(contexts) => contexts.take(op).ok_or(RawError::of_call(call, errno::EAGAIN))?,
        };
        let posted = self.endpoint(channel, call).and_then(|endpoint| post(endpoint, context));
        if let (Err(_), Some(contexts)) = (&posted, &mut self.contexts) {
            contexts.give_back(context);
        }
        posted
    }

    /// A key that was never used here, so that a stale handle cannot reach a new region.
    fn next_key(&mut self) -> u64 {
        self.last_key = self.last_key.wrapping_add(KEY_STEP);
        let bits = self.completions.domain.fabric.info.sizes().key_bytes.clamp(1, 8) * 8;
        // All ones means "no key", so the top bit stays clear.
        self.last_key & (u64::MAX >> (65 - bits))
    }
}

// SAFETY: libfabric uses an operation's memory until its completion or until `fi_close` of its
// endpoint returns, and `end_endpoint` succeeds only then, or for an endpoint that was never
// connected and so took no operation. Remote access obeys each region's rights, because remote
// rights are refused while a cache is on; the providers that finish an RMA after deregistration
// declare that quirk.
unsafe impl Provider for Connected {
    fn info(&self) -> TransportInfo {
        self.info.clone()
    }

    fn dialect(&self) -> Dialect {
        self.family.dialect()
    }

    fn quirks(&self) -> Quirks {
        self.family.quirks()
    }

    fn sleeper(&self) -> Rc<dyn Sleeper> {
        self.sleeper.clone()
    }

    #[inline]
    fn coarse_now(&self) -> Time {
        OsSleeper::coarse_now()
    }

    fn was_used(&self) -> bool {
        !self.slots.is_empty()
    }

    unsafe fn register(
        &mut self,
        memory: Segment,
        access: Access,
    ) -> Result<Registered, RegistrationFailure> {
        if self.rights_are_void && access.intersects(Access::REMOTE) {
            return Err(RegistrationFailure::RightsNotEnforced);
        }
        let (key, domain) = (self.next_key(), &self.completions.domain);
        // SAFETY: the caller's promise is passed on.
        let region = unsafe { MemoryRegion::register(domain, memory, access, key) }
            .map_err(|raw| RegistrationFailure::diagnose(raw, memory, access))?;
        let base = if domain.fabric.info.uses_virtual_addresses() {
            memory.start.addr() as u64
        } else {
            0
        };
        let (descriptor, key) = (region.descriptor(), region.key());
        Ok(Registered::new(self.regions.insert(region), descriptor, key, base))
    }

    unsafe fn deregister(&mut self, id: usize) -> Result<(), RawError> {
        self.regions.try_remove(id).map_or(Ok(()), MemoryRegion::close)
    }

    fn source_for(&self, peer: SocketAddr) -> Option<IpAddr> {
        routes::route(std::slice::from_ref(self), peer).1
    }

    fn listen(&mut self, listener: HandleId, address: &Address) -> Result<SocketAddr, SetupError> {
        routes::listen(std::slice::from_mut(self), listener, address)
    }

    fn close_listener(&mut self, listener: HandleId) {
        self.stop_listener(listener);
    }

    fn resolve(&mut self, channel: HandleId, host: &str, port: u16) {
        self.start_resolving(channel, host, port);
    }

    fn connect(
        &mut self,
        channel: HandleId,
        peer: SocketAddr,
        data: &[u8],
    ) -> Result<(), RawError> {
        let (_, source) = routes::route(std::slice::from_ref(self), peer);
        self.start_connecting(channel, source, peer, data)
    }

    fn accept(&mut self, request: u64, channel: HandleId, data: &[u8]) -> Result<(), RawError> {
        self.accept_request(request, channel, data)
    }

    fn reject(&mut self, request: u64, data: &[u8]) -> Result<(), RawError> {
        self.reject_request(request, data)
    }

    fn disconnect(&mut self, channel: HandleId) {
        self.shut_down_endpoint(channel);
    }

    fn close_endpoint(&mut self, channel: HandleId) -> Result<(), RawError> {
        self.end_endpoint(channel)
    }

    #[inline]
    unsafe fn inject(&mut self, channel: HandleId, message: Segment) -> Result<(), RawError> {
        if message.len > self.info.limits.inject_size {
            return Err(RawError::of_call(Call::Send, errno::EMSGSIZE));
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { self.endpoint(channel, Call::Send)?.inject(message) }
    }

    #[inline]
    unsafe fn send(
        &mut self,
        channel: HandleId,
        message: &[Segment],
        mode: SendMode,
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: the caller's promise is passed on, and `post` gives a proper context.
        self.post(channel, op, Call::Send, |endpoint, context| unsafe {
            endpoint.send(message, mode, context)
        })
    }

    #[inline]
    unsafe fn receive(
        &mut self,
        channel: HandleId,
        space: &[Segment],
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: as in `send`.
        self.post(channel, op, Call::Recv, |endpoint, context| unsafe {
            endpoint.receive(space, context)
        })
    }

    unsafe fn write(
        &mut self,
        channel: HandleId,
        data: &[Segment],
        target: RemoteAddress,
        notification: Option<u32>,
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: as in `send`.
        self.post(channel, op, Call::Write, |endpoint, context| unsafe {
            endpoint.write(data, Some(target), notification, context)
        })
    }

    unsafe fn read(
        &mut self,
        channel: HandleId,
        space: &[Segment],
        source: RemoteAddress,
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: as in `send`.
        self.post(channel, op, Call::Read, |endpoint, context| unsafe {
            endpoint.read(space, source, context)
        })
    }

    fn fence(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError> {
        op.check_housekeeping()?;
        // SAFETY: the write has no memory, and `post` gives a proper context.
        self.post(channel, op, Call::Write, |endpoint, context| unsafe {
            endpoint.write(&[], None, None, context)
        })
    }

    fn peek(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError> {
        op.check_housekeeping()?;
        if self.family != Family::Sockets {
            return Err(RawError::of_call(Call::Recv, errno::ENOSYS));
        }
        // SAFETY: the provider is sockets, and `post` gives a proper context.
        self.post(channel, op, Call::Recv, |endpoint, context| unsafe { endpoint.peek(context) })
    }

    fn discard(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError> {
        op.check_housekeeping()?;
        if self.family != Family::Tcp {
            return Err(RawError::of_call(Call::Recv, errno::ENOSYS));
        }
        self.endpoint(channel, Call::Recv)?;
        let sink = match &mut self.sink {
            Some(sink) => sink,
            empty => empty.insert(
                Memory::allocate(self.info.limits.message_size)
                    .map_err(|_| RawError::of_call(Call::Recv, errno::ENOMEM))?,
            ),
        };
        let space = [Segment::new(sink.as_mut_ptr(), sink.size(), 0)];
        self.slots[channel.index()].uses_sink = true;
        // SAFETY: tcp needs no registration. Nothing reads the sink, which stays until every
        // endpoint that uses it has closed.
        unsafe { self.receive(channel, &space, op) }
    }

    #[inline(never)]
    fn read_completions(&mut self, batch: &mut Batch) -> Polled {
        let mut polled = Polled::Entries;
        let mut op_of = |context: Context| match &mut self.contexts {
            None => Some(OpId(context.0 as u64)).filter(|op| op.0 != 0),
            Some(contexts) => contexts.give_back(context),
        };
        let found = self.completions.read(|completion| match completion {
            RawCompletion::Done { context, len } => {
                batch.extend(op_of(context).map(|op| Entry::Done { op, len }))
            }
            RawCompletion::Notification { context, value } => {
                let consumed = self.notifications_use_receives.then(|| op_of(context)).flatten();
                batch.push(Entry::Notification { value, consumed });
            }
            RawCompletion::Failed { context, raw } => {
                polled = op_of(context).map_or(Polled::Entries, |op| Polled::Failed(op, raw));
            }
        });
        match found {
            Ok(true) => polled,
            Ok(false) => {
                self.contexts.iter_mut().for_each(|contexts| contexts.free_orphans());
                Polled::Empty
            }
            Err(raw) => Polled::Broken(raw),
        }
    }

    fn read_control(&mut self) -> Option<ControlEvent> {
        self.failures
            .pop_front()
            .or_else(|| self.read_finished())
            .or_else(|| self.read_endpoint_event())
            .or_else(|| self.read_listeners())
    }

    fn try_wait(&mut self) -> bool {
        let listeners = self.listeners.iter().filter_map(Listener::queue);
        !self.blocking_calls.has_results()
            && self.shutdown_due.is_none()
            && self.failures.is_empty()
            && (!self.wakes() || self.completions.try_wait(listeners.chain([&*self.events])))
    }
}
