//! A third party's transport, which implements the five traits outright around another one.

use std::cell::Cell;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use evfab_api::{
    AcceptOptions, Acceptor, Access, Address, Buffer, Channel, ConnectOptions, Connector, Counters,
    Error, Event, HandleId, Memory, MemoryRegion, Parts, Pool, ReceivePool, Refused, RemoteHandle,
    Request, SetupError, SharedMemory, Slice, Time, TimerId, Transport, TransportCounters,
    TransportInfo,
};
use evfab_sim::Simulation;

use super::{Outcome, asynchronous, polling};

/// Counts the handles that it makes.
#[derive(Debug)]
pub struct Counted<T>(T, Rc<Cell<usize>>);

impl<T> Counted<T> {
    pub fn new(inner: T) -> Self {
        Self(inner, Rc::default())
    }

    fn count<H>(&self, handle: H) -> Counted<H> {
        self.1.set(self.1.get() + 1);
        Counted(handle, self.1.clone())
    }
}

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        fn $name(&self, $($argument: $type),*) $(-> $output)? { self.0.$name($($argument),*) }
    )*};
}

impl<T: Transport> Transport for Counted<T> {
    type Connector = Counted<T::Connector>;
    type Acceptor = Counted<T::Acceptor>;
    type Channel = Counted<T::Channel>;
    type Region = Counted<T::Region>;

    fn connector(&self) -> Self::Connector {
        self.count(self.0.connector())
    }

    fn listen(&self, address: &Address, context: u64) -> Result<Self::Acceptor, SetupError> {
        Ok(self.count(self.0.listen(address, context)?))
    }

    fn register(
        &self,
        memory: Memory,
        access: Access,
    ) -> Result<Self::Region, Refused<Memory, SetupError>> {
        Ok(self.count(self.0.register(memory, access)?))
    }

    fn register_shared(
        &self,
        memory: &SharedMemory,
        access: Access,
    ) -> Result<Self::Region, SetupError> {
        Ok(self.count(self.0.register_shared(memory, access)?))
    }

    forward! {
        fn info() -> &TransportInfo;
        fn poll(events: &mut Vec<Event>) -> usize;
        fn wait(timeout: Option<Duration>);
        fn wait_fd() -> Option<BorrowedFd<'_>>;
        fn prepare_wait() -> bool;
        fn poll_wait(cx: &mut Context<'_>) -> Poll<()>;
        fn waker() -> Waker;
        fn now() -> Time;
        fn set_timer(due: Time, context: u64) -> TimerId;
        fn cancel_timer(timer: TimerId) -> bool;
        fn counters() -> TransportCounters;
    }
}

impl<C: Connector> Connector for Counted<C> {
    type Channel = Counted<C::Channel>;

    fn connect(&self, address: &Address, options: &ConnectOptions) -> Result<Self::Channel, Error> {
        Ok(self.count(self.0.connect(address, options)?))
    }
}

impl<A: Acceptor> Acceptor for Counted<A> {
    type Channel = Counted<A::Channel>;

    fn accept(
        &self,
        request: Request,
        options: &AcceptOptions,
    ) -> Result<Self::Channel, Refused<Request>> {
        Ok(self.count(self.0.accept(request, options)?))
    }

    forward! {
        fn id() -> HandleId;
        fn local_addr() -> SocketAddr;
        fn reject(request: Request, data: &[u8]) -> Result<(), Refused<Request>>;
    }
}

impl<C: Channel> Channel for Counted<C> {
    forward! {
        fn id() -> HandleId;
        fn peer() -> Option<SocketAddr>;
        fn peer_data() -> Vec<u8>;
        fn set_context(context: u64);
        fn send(buffer: Buffer, token: u64) -> Result<(), Refused<Buffer>>;
        fn send_parts(parts: Parts, token: u64) -> Result<(), Refused<Parts>>;
        fn send_batch(batch: &mut VecDeque<(Buffer, u64)>) -> Result<(), Error>;
        fn receive(buffer: Buffer, token: u64) -> Result<(), Refused<Buffer>>;
        fn receive_parts(parts: Parts, token: u64) -> Result<(), Refused<Parts>>;
        fn receive_from(pool: &ReceivePool) -> Result<(), Error>;
        fn write(parts: Parts, target: &RemoteHandle, offset: u64, notification: Option<u32>, token: u64)
            -> Result<(), Refused<Parts>>;
        fn read(parts: Parts, source: &RemoteHandle, offset: u64, token: u64) -> Result<(), Refused<Parts>>;
        fn close(timeout: Duration);
        fn abort();
        fn counters() -> Counters;
    }
}

impl<R: MemoryRegion> MemoryRegion for Counted<R> {
    fn deregister(&mut self, context: u64) {
        self.0.deregister(context)
    }

    forward! {
        fn size() -> usize;
        fn access() -> Access;
        fn pool(range: Range<usize>, buffer_size: usize) -> Result<Pool, Error>;
        fn buffer(range: Range<usize>) -> Result<Buffer, Error>;
        fn slice(range: Range<usize>) -> Result<Slice, Error>;
        fn remote_handle() -> Result<RemoteHandle, Error>;
    }
}

#[test]
fn it_carries_an_application_that_polls() -> Outcome {
    let transport = Counted::new(Simulation::new(1).add_node("host").open());
    polling::talk_to_itself(&transport)?;
    assert!(transport.1.get() >= 7);
    Ok(())
}

#[test]
fn it_carries_futures() -> Outcome {
    let transport = Counted::new(Simulation::new(1).add_node("host").open());
    let net = evfab_api::aio::AsyncTransport::new(transport);
    net.block_on(asynchronous::talk_to_itself(&net))
}
