//! The polling traits over a handle, so that the conformance suite can check it.
//!
//! Operations take the same queues and slots as those of a future. Each call waits for the
//! transport's verdict, so this is slow. It is for evfab's own tests, and can change in any release.

mod channel;
mod gate;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

pub use channel::ProxyChannel;

use self::channel::Tracked;
use self::gate::Gate;
use super::service::Waiter;
use super::status::{NOTIFIED, Status};
use super::{AcceptorHandle, ChannelHandle, Driver, ThreadOptions, TransportHandle, acceptor};
use crate::sync::lock;
use crate::{
    AcceptOptions, Acceptor, Access, Address, Buffer, Capabilities, ConnectOptions, Connector,
    Error, Event, EventKind, HandleId, Memory, MemoryRegion, Pool, Refused, Region, RemoteHandle,
    Request, SetupError, SharedMemory, Slice, Time, TimerId, Transport, TransportCounters,
    TransportInfo,
};

/// Says that a poll may find something, and wakes the task that sleeps.
#[derive(Default)]
struct Signal(Mutex<(bool, Option<Waker>)>);

impl Signal {
    fn take(&self) -> bool {
        std::mem::take(&mut lock(&self.0).0)
    }

    fn poll(&self, cx: &Context<'_>) -> Poll<()> {
        let (is_raised, sleeper) = &mut *lock(&self.0);
        *sleeper = Some(cx.waker().clone()).filter(|_| !*is_raised);
        if *is_raised { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let (_, sleeper) = std::mem::replace(&mut *lock(&self.0), (true, None));
        sleeper.into_iter().for_each(Waker::wake);
    }
}

type Awaited = Pin<Box<dyn Future<Output = Option<EventKind>>>>;

struct Listening {
    acceptor: AcceptorHandle,
    waiter: Option<Waiter<acceptor::State>>,
    context: u64,
}

#[derive(Default)]
struct Watched {
    serial: u64,
    channels: BTreeMap<HandleId, Rc<RefCell<Tracked>>>,
    acceptors: BTreeMap<HandleId, Listening>,
    /// Timers and deregistrations, with their contexts, in the order in which timers fire.
    awaited: BTreeMap<TimerId, (u64, Awaited)>,
    notifications: Option<Waiter<Status>>,
}

struct Core {
    handle: TransportHandle,
    gate: Arc<Gate>,
    signal: Arc<Signal>,
    watched: RefCell<Watched>,
}

impl Core {
    fn raise(&self) {
        self.signal.wake_by_ref();
    }

    /// Waits for the driver, which does not poll meanwhile.
    fn call<F: Future>(&self, future: F) -> F::Output {
        self.gate.shut();
        self.raise();
        self.handle.block_on(future)
    }

    fn adopt(self: &Rc<Self>, channel: ChannelHandle, context: u64) -> ProxyChannel {
        let id = channel.0.id;
        let tracked = Rc::new(RefCell::new(Tracked::new(channel, context)));
        self.watched.borrow_mut().channels.insert(id, tracked.clone());
        ProxyChannel { id, tracked, core: self.clone() }
    }

    fn watch(&self, due: Time, context: u64, event: Awaited) -> TimerId {
        self.raise();
        let watched = &mut *self.watched.borrow_mut();
        watched.serial += 1;
        let id = TimerId::new(due, watched.serial);
        watched.awaited.insert(id, (context, event));
        id
    }
}

/// A [`Transport`] that passes every call through a [`TransportHandle`]. Dropping it shuts that down.
#[derive(derive_more::Debug)]
#[debug("Proxy({})", self.info)]
pub struct Proxy {
    core: Rc<Core>,
    info: TransportInfo,
}

impl Proxy {
    /// Like [`TransportHandle::new`].
    pub fn new(transport: impl Transport) -> (Self, Driver) {
        let gate = Arc::<Gate>::default();
        let (handle, driver) = TransportHandle::new(gate.around(transport));
        (Self::over(handle, gate), driver)
    }

    /// Like [`TransportHandle::spawn`].
    pub fn spawn<T: Transport>(
        open: impl FnOnce() -> Result<T, SetupError> + Send + 'static,
    ) -> Result<Self, SetupError> {
        let gate = Arc::<Gate>::default();
        let theirs = gate.clone();
        let handle =
            TransportHandle::spawn(&ThreadOptions::new(), move || Ok(theirs.around(open()?)))?;
        Ok(Self::over(handle, gate))
    }

    fn over(handle: TransportHandle, gate: Arc<Gate>) -> Self {
        let mut info = handle.info().clone();
        info.capabilities.remove(Capabilities::WAIT_FD);
        let (signal, watched) = (gate.user.clone(), RefCell::default());
        let core = Rc::new(Core { handle, gate, signal, watched });
        core.raise();
        Self { core, info }
    }

    fn region(&self, region: Region) -> ProxyRegion {
        let spent = Region::unregistered(Vec::new().into());
        ProxyRegion { region, spent: Some(spent), core: self.core.clone() }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.core.call(self.core.handle.shutdown());
        let watched = self.core.watched.take();
        watched.channels.values().for_each(|tracked| tracked.borrow_mut().forget_events());
    }
}

impl Transport for Proxy {
    type Connector = ProxyConnector;
    type Acceptor = ProxyAcceptor;
    type Channel = ProxyChannel;
    type Region = ProxyRegion;

    fn info(&self) -> &TransportInfo {
        &self.info
    }

    fn connector(&self) -> ProxyConnector {
        ProxyConnector(self.core.clone())
    }

    fn listen(&self, address: &Address, context: u64) -> Result<ProxyAcceptor, SetupError> {
        let acceptor = self.core.call(self.core.handle.listen(address))?;
        let (id, waiter) = (acceptor.0.id, Some(Waiter::new(acceptor::NEWS)));
        let local_addr = acceptor.local_addr();
        self.core
            .watched
            .borrow_mut()
            .acceptors
            .insert(id, Listening { acceptor, waiter, context });
        Ok(ProxyAcceptor { id, local_addr, core: self.core.clone() })
    }

    fn register(
        &self,
        memory: Memory,
        access: Access,
    ) -> Result<ProxyRegion, Refused<Memory, SetupError>> {
        let registered = self.core.call(self.core.handle.register(memory, access));
        registered.map(|region| self.region(region)).map_err(with_value)
    }

    fn register_shared(
        &self,
        memory: &SharedMemory,
        access: Access,
    ) -> Result<ProxyRegion, SetupError> {
        let handle = &self.core.handle;
        Ok(self.region(self.core.call(handle.register_shared(memory, access))?))
    }

    fn poll(&self, events: &mut Vec<Event>) -> usize {
        if !self.core.signal.take() {
            self.core.gate.open();
            return 0;
        }
        let (before, waker) = (events.len(), Waker::from(self.core.signal.clone()));
        let (cx, watched) =
            (&mut Context::from_waker(&waker), &mut *self.core.watched.borrow_mut());
        let waiter = watched.notifications.get_or_insert_with(|| Waiter::new(NOTIFIED));
        while let Poll::Ready(Ok(value)) =
            waiter
                .poll(&self.core.handle.0.status, cx, |status, _| Status::next_notification(status))
        {
            events.push(Event::new(HandleId::TRANSPORT, 0, EventKind::Notified(value)));
        }
        for (id, Listening { acceptor, waiter: place, context }) in &mut watched.acceptors {
            while let Some(waiter) = place
                && let Poll::Ready(next) = waiter
                    .poll(&acceptor.0.shared, cx, |state, _| acceptor::State::next_request(state))
            {
                place.take_if(|_| next.is_err());
                let kind = next.map_or_else(EventKind::AcceptorFailed, EventKind::Request);
                events.push(Event::new(*id, *context, kind));
            }
        }
        watched.channels.retain(|id, tracked| tracked.borrow_mut().poll(*id, cx, events));
        watched.awaited.retain(|_, (context, event)| {
            let Poll::Ready(kind) = event.as_mut().poll(cx) else { return true };
            events.extend(kind.map(|kind| Event::new(HandleId::TRANSPORT, *context, kind)));
            false
        });
        if events.len() > before {
            self.core.gate.shut()
        } else {
            self.core.gate.open()
        }
        events.len() - before
    }

    fn wait(&self, timeout: Option<Duration>) {
        let (handle, woken) = (&self.core.handle, std::future::poll_fn(|cx| self.poll_wait(cx)));
        let _ = handle.block_on(handle.timeout(timeout.unwrap_or(Duration::MAX), woken));
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn prepare_wait(&self) -> bool {
        !lock(&self.core.signal.0).0
    }

    fn poll_wait(&self, cx: &mut Context<'_>) -> Poll<()> {
        let polled = self.core.signal.poll(cx);
        if polled.is_pending() {
            self.core.gate.open();
        }
        polled
    }

    fn waker(&self) -> Waker {
        self.core.signal.clone().into()
    }

    fn now(&self) -> Time {
        self.core.handle.now()
    }

    fn set_timer(&self, due: Time, context: u64) -> TimerId {
        let handle = self.core.handle.clone();
        let fired = async move { handle.sleep_until(due).await.ok().map(|()| EventKind::Timer) };
        self.core.watch(due, context, Box::pin(fired))
    }

    fn cancel_timer(&self, timer: TimerId) -> bool {
        self.core.watched.borrow_mut().awaited.remove(&timer).is_some()
    }

    fn counters(&self) -> TransportCounters {
        self.core.call(self.core.handle.counters()).unwrap_or_default()
    }
}

fn with_value<V, E>(failed: super::Failed<V, E>) -> Refused<V, E> {
    Refused::new(failed.value.expect("the transport stopped during the call"), failed.error)
}

/// The [`Connector`] of a [`Proxy`].
#[derive(derive_more::Debug)]
#[debug("ProxyConnector")]
pub struct ProxyConnector(Rc<Core>);

impl Connector for ProxyConnector {
    type Channel = ProxyChannel;

    fn connect(&self, address: &Address, options: &ConnectOptions) -> Result<ProxyChannel, Error> {
        let channel = self.0.call(self.0.handle.begin_connect(address, options))?;
        Ok(self.0.adopt(channel, options.context))
    }
}

/// The [`Acceptor`] of a [`Proxy`].
#[derive(derive_more::Debug)]
#[debug("ProxyAcceptor({})", self.local_addr)]
pub struct ProxyAcceptor {
    id: HandleId,
    local_addr: SocketAddr,
    core: Rc<Core>,
}

impl ProxyAcceptor {
    fn acceptor(&self, request: Request) -> Result<(AcceptorHandle, Request), Refused<Request>> {
        match self.core.watched.borrow().acceptors.get(&self.id) {
            Some(listening) => Ok((listening.acceptor.clone(), request)),
            None => Err(Refused::new(request, self.core.call(self.core.handle.stopped()))),
        }
    }
}

impl Acceptor for ProxyAcceptor {
    type Channel = ProxyChannel;

    fn id(&self) -> HandleId {
        self.id
    }

    fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    fn accept(
        &self,
        request: Request,
        options: &AcceptOptions,
    ) -> Result<ProxyChannel, Refused<Request>> {
        let (acceptor, request) = self.acceptor(request)?;
        let accepted = self.core.call(acceptor.begin_accept(request, options));
        Ok(self.core.adopt(accepted.map_err(with_value)?, options.context))
    }

    fn reject(&self, request: Request, data: &[u8]) -> Result<(), Refused<Request>> {
        let (acceptor, request) = self.acceptor(request)?;
        self.core.call(acceptor.reject(request, data)).map_err(with_value)
    }
}

impl Drop for ProxyAcceptor {
    fn drop(&mut self) {
        self.core.watched.borrow_mut().acceptors.remove(&self.id);
        // The port is free once a later call has been served.
        let _ = self.core.call(self.core.handle.counters());
    }
}

/// The [`MemoryRegion`] of a [`Proxy`].
#[derive(derive_more::Debug)]
#[debug("{:?}", self.region)]
pub struct ProxyRegion {
    region: Region,
    /// Takes the region's place when that is deregistered.
    spent: Option<Region>,
    core: Rc<Core>,
}

impl MemoryRegion for ProxyRegion {
    fn size(&self) -> usize {
        self.region.size()
    }

    fn access(&self) -> Access {
        self.region.access()
    }

    fn pool(&self, range: Range<usize>, buffer_size: usize) -> Result<Pool, Error> {
        self.region.pool(range, buffer_size)
    }

    fn buffer(&self, range: Range<usize>) -> Result<Buffer, Error> {
        self.region.buffer(range)
    }

    fn slice(&self, range: Range<usize>) -> Result<Slice, Error> {
        self.region.slice(range)
    }

    fn remote_handle(&self) -> Result<RemoteHandle, Error> {
        self.region.remote_handle()
    }

    fn share(&self) -> Option<Region> {
        self.region.share()
    }

    fn deregister(&mut self, context: u64) {
        let Some(mut spent) = self.spent.take() else { return };
        spent.deregister(context);
        let (region, handle) =
            (std::mem::replace(&mut self.region, spent), self.core.handle.clone());
        let event =
            async move { handle.deregister(region).await.ok().map(EventKind::Deregistered) };
        self.core.watch(Time::NEVER, context, Box::pin(event));
    }
}
