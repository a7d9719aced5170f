//! The traits behind boxes, so that a program picks its backend at run time.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::{
    AcceptOptions, Acceptor, Access, Address, Buffer, Channel, ConnectOptions, Connector, Counters,
    Error, Event, HandleId, Memory, MemoryRegion, Parts, Pool, ReceivePool, Refused, Region,
    RemoteHandle, Request, SetupError, SharedMemory, Slice, Time, TimerId, Transport,
    TransportCounters, TransportInfo,
};

/// A [`Channel`] of any backend.
pub type BoxChannel = Box<dyn Channel>;
/// A [`Connector`] of any backend.
pub type BoxConnector = Box<dyn Connector<Channel = BoxChannel>>;
/// An [`Acceptor`] of any backend.
pub type BoxAcceptor = Box<dyn Acceptor<Channel = BoxChannel>>;
/// A [`MemoryRegion`] of any backend.
pub type BoxRegion = Box<dyn MemoryRegion>;
/// A [`Transport`] of any backend, from [`erase`].
pub type BoxTransport = Box<
    dyn Transport<
            Connector = BoxConnector,
            Acceptor = BoxAcceptor,
            Channel = BoxChannel,
            Region = BoxRegion,
        >,
>;

/// Hides a transport's type. Each call then costs one indirect jump, and no allocation.
pub fn erase(transport: impl Transport) -> BoxTransport {
    Box::new(Erased(transport))
}

/// Boxes every handle that the wrapped one makes.
struct Erased<T>(T);

impl<T: std::fmt::Debug> std::fmt::Debug for Erased<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// Defines methods that call their namesakes on the field `0` or on a box's contents.
macro_rules! forward {
    ($via:tt: $(fn $name:ident(&self $(, $arg:ident: $type:ty)*) $(-> $output:ty)?;)*) => {$(
        #[inline]
        fn $name(&self $(, $arg: $type)*) $(-> $output)? {
            forward!(@target self $via).$name($($arg),*)
        }
    )*};
    (@target $this:ident field) => { $this.0 };
    (@target $this:ident boxed) => { (**$this) };
}

pub(crate) use forward;

/// The methods of [`Transport`] that mention none of its associated types.
macro_rules! forward_transport {
    ($via:tt) => {
        forward! { $via:
            fn info(&self) -> &TransportInfo;
            fn allocate(&self, len: usize) -> Result<Memory, SetupError>;
            fn poll(&self, events: &mut Vec<Event>) -> usize;
            fn wait(&self, timeout: Option<Duration>);
            fn wait_fd(&self) -> Option<BorrowedFd<'_>>;
            fn prepare_wait(&self) -> bool;
            fn poll_wait(&self, cx: &mut Context<'_>) -> Poll<()>;
            fn check_executor(&self, waker: &Waker);
            fn waker(&self) -> Waker;
            fn now(&self) -> Time;
            fn set_timer(&self, due: Time, context: u64) -> TimerId;
            fn cancel_timer(&self, timer: TimerId) -> bool;
            fn counters(&self) -> TransportCounters;
            fn virtual_clock(&self) -> Option<Rc<dyn crate::provider::Sleeper>>;
            fn checks(&self) -> Option<crate::engine::Properties>;
        }
    };
}

impl<T: Transport> Transport for Erased<T> {
    type Connector = BoxConnector;
    type Acceptor = BoxAcceptor;
    type Channel = BoxChannel;
    type Region = BoxRegion;

    forward_transport!(field);

    fn connector(&self) -> BoxConnector {
        Box::new(Erased(self.0.connector()))
    }

    fn listen(&self, address: &Address, context: u64) -> Result<BoxAcceptor, SetupError> {
        Ok(Box::new(Erased(self.0.listen(address, context)?)))
    }

    fn register(
        &self,
        memory: Memory,
        access: Access,
    ) -> Result<BoxRegion, Refused<Memory, SetupError>> {
        Ok(Box::new(self.0.register(memory, access)?))
    }

    fn register_shared(
        &self,
        memory: &SharedMemory,
        access: Access,
    ) -> Result<BoxRegion, SetupError> {
        Ok(Box::new(self.0.register_shared(memory, access)?))
    }
}

impl<C: Connector> Connector for Erased<C> {
    type Channel = BoxChannel;

    fn connect(&self, address: &Address, options: &ConnectOptions) -> Result<BoxChannel, Error> {
        Ok(Box::new(self.0.connect(address, options)?))
    }
}

impl<A: Acceptor> Acceptor for Erased<A> {
    type Channel = BoxChannel;

    forward! { field:
        fn id(&self) -> HandleId;
        fn local_addr(&self) -> SocketAddr;
        fn reject(&self, request: Request, data: &[u8]) -> Result<(), Refused<Request>>;
    }

    fn accept(
        &self,
        request: Request,
        options: &AcceptOptions,
    ) -> Result<BoxChannel, Refused<Request>> {
        Ok(Box::new(self.0.accept(request, options)?))
    }
}

macro_rules! transport_behind {
    ($($pointer:ident),*) => {$(
        impl<T: Transport + ?Sized> Transport for $pointer<T> {
            type Connector = T::Connector;
            type Acceptor = T::Acceptor;
            type Channel = T::Channel;
            type Region = T::Region;

            forward_transport!(boxed);

            forward! { boxed:
                fn connector(&self) -> T::Connector;
                fn listen(&self, address: &Address, context: u64) -> Result<T::Acceptor, SetupError>;
                fn register(&self, memory: Memory, access: Access)
                    -> Result<T::Region, Refused<Memory, SetupError>>;
                fn register_shared(&self, memory: &SharedMemory, access: Access)
                    -> Result<T::Region, SetupError>;
            }
        }
    )*};
}

transport_behind!(Box, Rc);

impl<C: Connector + ?Sized> Connector for Box<C> {
    type Channel = C::Channel;

    forward! { boxed:
        fn connect(&self, address: &Address, options: &ConnectOptions) -> Result<C::Channel, Error>;
    }
}

impl<A: Acceptor + ?Sized> Acceptor for Box<A> {
    type Channel = A::Channel;

    forward! { boxed:
        fn id(&self) -> HandleId;
        fn local_addr(&self) -> SocketAddr;
        fn accept(&self, request: Request, options: &AcceptOptions)
            -> Result<A::Channel, Refused<Request>>;
        fn reject(&self, request: Request, data: &[u8]) -> Result<(), Refused<Request>>;
    }
}

impl<C: Channel + ?Sized> Channel for Box<C> {
    forward! { boxed:
        fn id(&self) -> HandleId;
        fn peer(&self) -> Option<SocketAddr>;
        fn peer_data(&self) -> Vec<u8>;
        fn set_context(&self, context: u64);
        fn send(&self, buffer: Buffer, token: u64) -> Result<(), Refused<Buffer>>;
        fn send_parts(&self, parts: Parts, token: u64) -> Result<(), Refused<Parts>>;
        fn send_batch(&self, batch: &mut VecDeque<(Buffer, u64)>) -> Result<(), Error>;
        fn receive(&self, buffer: Buffer, token: u64) -> Result<(), Refused<Buffer>>;
        fn receive_parts(&self, parts: Parts, token: u64) -> Result<(), Refused<Parts>>;
        fn receive_from(&self, pool: &ReceivePool) -> Result<(), Error>;
        fn handle_for_peer(&self, region: &dyn MemoryRegion) -> Result<RemoteHandle, Error>;
        fn write(
            &self, parts: Parts, target: &RemoteHandle, offset: u64, notification: Option<u32>,
            token: u64
        ) -> Result<(), Refused<Parts>>;
        fn read(&self, parts: Parts, source: &RemoteHandle, offset: u64, token: u64)
            -> Result<(), Refused<Parts>>;
        fn close(&self, timeout: Duration);
        fn abort(&self);
        fn counters(&self) -> Counters;
    }
}

impl<R: MemoryRegion + ?Sized> MemoryRegion for Box<R> {
    forward! { boxed:
        fn size(&self) -> usize;
        fn access(&self) -> Access;
        fn pool(&self, range: Range<usize>, buffer_size: usize) -> Result<Pool, Error>;
        fn buffer(&self, range: Range<usize>) -> Result<Buffer, Error>;
        fn slice(&self, range: Range<usize>) -> Result<Slice, Error>;
        fn remote_handle(&self) -> Result<RemoteHandle, Error>;
        fn share(&self) -> Option<Region>;
    }

    fn deregister(&mut self, context: u64) {
        (**self).deregister(context);
    }
}
