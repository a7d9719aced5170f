//! The public traits, as thin handles on the shared core.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::posting::Transfer;
use super::state::timers::Purpose;
use super::{Core, Properties};
use crate::error::cause;
use crate::provider::{Provider, Quirks, SendMode, Sleeper};
use crate::{
    AcceptOptions, Acceptor, Access, Address, Buffer, Capabilities, Channel, ConnectOptions,
    Connector, Counters, Error, Event, HandleId, Limits, Memory, MemoryRegion, Parts, ReceivePool,
    Refused, Region, RemoteHandle, Request, SetupError, SharedMemory, Step, Time, TimerId,
    Transport, TransportCounters, TransportInfo, TransportOptions,
};

type Shared<P> = Rc<RefCell<Core<P>>>;

/// The [`Transport`] over a [`Provider`].
#[derive(derive_more::Debug)]
#[debug("Transport({})", self.info)]
pub struct Engine<P: Provider> {
    core: Shared<P>,
    info: TransportInfo,
    sleeper: Rc<dyn Sleeper>,
}

/// The [`Connector`] of an [`Engine`].
#[derive(derive_more::Debug)]
#[debug("Connector")]
pub struct EngineConnector<P: Provider> {
    core: Shared<P>,
}

/// The [`Acceptor`] of an [`Engine`].
#[derive(derive_more::Debug)]
#[debug("Acceptor({:?} at {})", self.id, self.address)]
pub struct EngineAcceptor<P: Provider> {
    core: Shared<P>,
    id: HandleId,
    address: SocketAddr,
}

/// The [`Channel`] of an [`Engine`].
#[derive(derive_more::Debug)]
#[debug("Channel({:?})", self.id)]
pub struct EngineChannel<P: Provider> {
    core: Shared<P>,
    id: HandleId,
}

fn lowest_limits(offered: Limits, options: &TransportOptions) -> Limits {
    let most = Limits::default();
    Limits {
        message_size: offered.message_size.min(most.message_size),
        parts: offered.parts.min(most.parts),
        send_depth: offered.send_depth.min(options.send_depth).clamp(1, most.send_depth),
        receive_depth: offered
            .receive_depth
            .min(options.receive_depth)
            .clamp(1, most.receive_depth),
        in_flight: offered.in_flight.min(options.in_flight).clamp(8, most.in_flight),
        channels: offered.channels.min(most.channels),
        regions: offered.regions.min(options.regions),
        ..offered
    }
}

impl<P: Provider> Engine<P> {
    /// Takes over a provider. Its completion queue must hold [`Limits::in_flight`] entries, and two
    /// more for each channel.
    ///
    /// # Panics
    ///
    /// If the provider [was used](Provider::was_used).
    pub fn new(provider: P, options: &TransportOptions) -> Self {
        assert!(!provider.was_used(), "an engine needs a provider that has made no endpoint");
        let (mut info, sleeper) = (provider.info(), provider.sleeper());
        info.limits = lowest_limits(info.limits, options);
        info.capabilities.set(Capabilities::WAIT_FD, sleeper.fd().is_some());
        let outlives = provider.quirks().contains(Quirks::RMA_OUTLIVES_FENCE);
        info.capabilities.set(Capabilities::FINAL_DEREGISTRATION, !outlives);
        if !options.rma {
            info.capabilities.remove(Capabilities::RMA);
        }
        Self { core: Rc::new(RefCell::new(Core::new(provider, &info))), info, sleeper }
    }
}

impl<P: Provider> Transport for Engine<P> {
    type Connector = EngineConnector<P>;
    type Acceptor = EngineAcceptor<P>;
    type Channel = EngineChannel<P>;
    type Region = Region;

    fn info(&self) -> &TransportInfo {
        &self.info
    }

    fn connector(&self) -> EngineConnector<P> {
        EngineConnector { core: self.core.clone() }
    }

    fn listen(&self, address: &Address, context: u64) -> Result<EngineAcceptor<P>, SetupError> {
        let (id, address) = self.core.borrow_mut().listen(address, context)?;
        Ok(EngineAcceptor { core: self.core.clone(), id, address })
    }

    fn register(
        &self,
        memory: Memory,
        access: Access,
    ) -> Result<Region, Refused<Memory, SetupError>> {
        self.core.borrow_mut().registering().register(memory, access)
    }

    fn allocate(&self, len: usize) -> Result<Memory, SetupError> {
        self.core.borrow_mut().registering().allocate(len)
    }

    fn register_shared(&self, memory: &SharedMemory, access: Access) -> Result<Region, SetupError> {
        self.core.borrow_mut().registering().register_shared(memory, access)
    }

    #[inline(always)]
    fn poll(&self, events: &mut Vec<Event>) -> usize {
        self.core.borrow_mut().poll(events)
    }

    fn wait(&self, timeout: Option<Duration>) {
        let until = timeout.map_or(Time::NEVER, |timeout| self.now() + timeout);
        if self.core.borrow_mut().prepare_wait(until) {
            self.sleeper.block();
        }
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        self.sleeper.fd()
    }

    fn prepare_wait(&self) -> bool {
        self.core.borrow_mut().prepare_wait(Time::NEVER)
    }

    fn poll_wait(&self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.prepare_wait() {
            return Poll::Ready(());
        }
        self.sleeper.notify(cx.waker());
        Poll::Pending
    }

    fn check_executor(&self, waker: &Waker) {
        self.sleeper.check_executor(waker);
    }

    fn waker(&self) -> Waker {
        self.sleeper.waker()
    }

    fn now(&self) -> Time {
        self.sleeper.now()
    }

    fn set_timer(&self, due: Time, context: u64) -> TimerId {
        self.core.borrow_mut().set_timer(due, Purpose::User(context))
    }

    fn cancel_timer(&self, timer: TimerId) -> bool {
        self.core.borrow_mut().timers.cancel_users(timer)
    }

    fn counters(&self) -> TransportCounters {
        self.core.borrow_mut().counters()
    }

    fn virtual_clock(&self) -> Option<Rc<dyn Sleeper>> {
        self.sleeper.fd().is_none().then(|| self.sleeper.clone())
    }

    fn checks(&self) -> Option<Properties> {
        Some(self.core.borrow().properties.clone())
    }
}

impl<P: Provider> Drop for Engine<P> {
    fn drop(&mut self) {
        self.core.borrow_mut().shut_down();
    }
}

impl<P: Provider> Connector for EngineConnector<P> {
    type Channel = EngineChannel<P>;

    fn connect(&self, address: &Address, options: &ConnectOptions) -> Result<Self::Channel, Error> {
        let id = self.core.borrow_mut().connect(address, options)?;
        Ok(EngineChannel { core: self.core.clone(), id })
    }
}

impl<P: Provider> Clone for EngineConnector<P> {
    fn clone(&self) -> Self {
        Self { core: self.core.clone() }
    }
}

impl<P: Provider> Acceptor for EngineAcceptor<P> {
    type Channel = EngineChannel<P>;

    fn id(&self) -> HandleId {
        self.id
    }

    fn local_addr(&self) -> SocketAddr {
        self.address
    }

    fn accept(
        &self,
        request: Request,
        options: &AcceptOptions,
    ) -> Result<Self::Channel, Refused<Request>> {
        let accepted = self.core.borrow_mut().accept(self.id, &request, options);
        match accepted {
            Ok(id) => Ok(EngineChannel { core: self.core.clone(), id }),
            Err(error) => Err(refuse(request, error)),
        }
    }

    fn reject(&self, request: Request, data: &[u8]) -> Result<(), Refused<Request>> {
        let rejected = self.core.borrow_mut().reject(self.id, &request, data);
        rejected.map_err(|error| refuse(request, error))
    }
}

fn refuse(request: Request, error: Error) -> Refused<Request> {
    let error = error.with_peer(request.peer());
    Refused::new(request, error)
}

impl<P: Provider> Drop for EngineAcceptor<P> {
    fn drop(&mut self) {
        let core = &mut *self.core.borrow_mut();
        core.listeners.remove(&mut core.provider, self.id);
    }
}

impl<P: Provider> Channel for EngineChannel<P> {
    #[inline]
    fn id(&self) -> HandleId {
        self.id
    }

    fn peer(&self) -> Option<SocketAddr> {
        self.core.borrow().channels[self.id.index()].peer
    }

    fn peer_data(&self) -> Vec<u8> {
        self.core.borrow().channels[self.id.index()].peer_data.clone()
    }

    fn set_context(&self, context: u64) {
        let core = &mut *self.core.borrow_mut();
        core.channels[self.id.index()].context = context;
        let queued = core.events.iter_mut().filter(|event| event.source == self.id);
        queued.for_each(|event| event.context = context);
    }

    #[inline(always)]
    fn send(&self, buffer: Buffer, token: u64) -> Result<(), Refused<Buffer>> {
        self.core.borrow_mut().send(self.id.index(), buffer, token, SendMode::Alone)
    }

    fn send_parts(&self, parts: Parts, token: u64) -> Result<(), Refused<Parts>> {
        self.core.borrow_mut().transfer(self.id.index(), parts, &Transfer::Send, token)
    }

    fn send_batch(&self, batch: &mut VecDeque<(Buffer, u64)>) -> Result<(), Error> {
        self.core.borrow_mut().send_batch(self.id.index(), batch)
    }

    #[inline(always)]
    fn receive(&self, buffer: Buffer, token: u64) -> Result<(), Refused<Buffer>> {
        self.core.borrow_mut().receive(self.id.index(), buffer, token)
    }

    fn receive_parts(&self, parts: Parts, token: u64) -> Result<(), Refused<Parts>> {
        self.core.borrow_mut().receive_parts(self.id.index(), parts, token)
    }

    fn receive_from(&self, pool: &ReceivePool) -> Result<(), Error> {
        self.core.borrow_mut().receive_from(self.id.index(), pool)
    }

    fn handle_for_peer(&self, region: &dyn MemoryRegion) -> Result<RemoteHandle, Error> {
        let handle = region.remote_handle()?;
        let core = self.core.borrow();
        if !core.channels[self.id.index()].has_endpoint {
            return Err(cause::NO_ENDPOINT.at(Step::UseMemory));
        }
        Ok(core.provider.handle_on(self.id, handle))
    }

    fn write(
        &self,
        parts: Parts,
        target: &RemoteHandle,
        offset: u64,
        notification: Option<u32>,
        token: u64,
    ) -> Result<(), Refused<Parts>> {
        let write = Transfer::Write { target, offset, notification };
        self.core.borrow_mut().transfer(self.id.index(), parts, &write, token)
    }

    fn read(
        &self,
        parts: Parts,
        source: &RemoteHandle,
        offset: u64,
        token: u64,
    ) -> Result<(), Refused<Parts>> {
        let read = Transfer::Read { source, offset };
        self.core.borrow_mut().transfer(self.id.index(), parts, &read, token)
    }

    fn close(&self, timeout: Duration) {
        self.core.borrow_mut().close(self.id.index(), timeout);
    }

    fn abort(&self) {
        self.core.borrow_mut().abort(self.id.index());
    }

    fn counters(&self) -> Counters {
        self.core.borrow().channels[self.id.index()].counters()
    }
}

impl<P: Provider> Drop for EngineChannel<P> {
    fn drop(&mut self) {
        self.core.borrow_mut().drop_handle(self.id.index());
    }
}
