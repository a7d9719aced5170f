//! [`mockall`] mocks of the public traits, and heap buffers to build events with.
//!
//! ```
//! use evfab_api::mock::{self, MockChannel};
//! use evfab_api::ChannelExt;
//!
//! let mut channel = MockChannel::new();
//! channel.expect_send().withf(|buffer, _| &buffer[..] == b"hello").once().returning(|_, _| Ok(()));
//! channel.send_copy(&mock::pool(1, 64), &b"hello"[..], 0)?;
//! # Ok::<(), evfab_api::Error>(())
//! ```
#![allow(missing_docs)]

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use async_trait::async_trait;
use bytes::{BufMut, Bytes};
pub use mockall;
use mockall::mock;

use crate::aio::ConnectError;
use crate::aio::boxed::{MessageAcceptor, MessageChannel, MessageNetwork};
use crate::provider::{Armed, Sleep, Sleeper};

#[allow(unsafe_code)]
mod provider;
use crate::{
    AcceptOptions, Acceptor, Access, Address, Buffer, Channel, Completion, ConnectOptions,
    Connector, Counters, Error, Event, EventKind, HandleId, Memory, MemoryRegion, Parts, Pool,
    ReceivePool, Refused, Region, RemoteHandle, Request, SetupError, SharedMemory, Slice, Time,
    TimerId, Transport, TransportCounters, TransportInfo,
};
pub use provider::MockProvider;

/// A pool on the heap, which no real transport accepts.
///
/// # Panics
///
/// If `count` or `buffer_size` is zero.
pub fn pool(count: usize, buffer_size: usize) -> Pool {
    let size = count * buffer_size;
    let region = Region::unregistered(vec![0; size].into());
    region.pool(0..size, buffer_size).expect("a pool has buffers, and they have bytes")
}

/// A buffer on the heap with these contents.
pub fn buffer(contents: &[u8]) -> Buffer {
    let mut buffer = pool(1, contents.len().max(1)).take().expect("the pool is new");
    buffer.put_slice(contents);
    buffer
}

/// The event of a message that arrived.
pub fn received(channel: HandleId, context: u64, message: &[u8]) -> Event {
    Event::new(channel, context, EventKind::Received(Completion::new(buffer(message), 0, Ok(()))))
}

mock! {
    #[derive(Debug)]
    pub Transport {}

    impl Transport for Transport {
        type Connector = MockConnector;
        type Acceptor = MockAcceptor;
        type Channel = MockChannel;
        type Region = MockMemoryRegion;

        fn info(&self) -> &TransportInfo;
        fn connector(&self) -> MockConnector;
        fn listen(&self, address: &Address, context: u64) -> Result<MockAcceptor, SetupError>;
        fn register(&self, memory: Memory, access: Access)
            -> Result<MockMemoryRegion, Refused<Memory, SetupError>>;
        fn register_shared(&self, memory: &SharedMemory, access: Access)
            -> Result<MockMemoryRegion, SetupError>;
        fn poll(&self, events: &mut Vec<Event>) -> usize;
        fn wait(&self, timeout: Option<Duration>);
        fn wait_fd(&self) -> Option<BorrowedFd<'static>>;
        fn prepare_wait(&self) -> bool;
        fn poll_wait<'a>(&self, cx: &mut Context<'a>) -> Poll<()>;
        fn waker(&self) -> Waker;
        fn now(&self) -> Time;
        fn set_timer(&self, due: Time, context: u64) -> TimerId;
        fn cancel_timer(&self, timer: TimerId) -> bool;
        fn counters(&self) -> TransportCounters;
    }
}

mock! {
    #[derive(Debug)]
    pub Connector {}

    impl Connector for Connector {
        type Channel = MockChannel;

        fn connect(&self, address: &Address, options: &ConnectOptions) -> Result<MockChannel, Error>;
    }
}

mock! {
    #[derive(Debug)]
    pub Acceptor {}

    impl Acceptor for Acceptor {
        type Channel = MockChannel;

        fn id(&self) -> HandleId;
        fn local_addr(&self) -> SocketAddr;
        fn accept(&self, request: Request, options: &AcceptOptions)
            -> Result<MockChannel, Refused<Request>>;
        fn reject(&self, request: Request, data: &[u8]) -> Result<(), Refused<Request>>;
    }
}

mock! {
    #[derive(Debug)]
    pub Channel {}

    impl Channel for Channel {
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
        fn write(
            &self, parts: Parts, target: &RemoteHandle, offset: u64, notification: Option<u32>,
            token: u64,
        ) -> Result<(), Refused<Parts>>;
        fn read(&self, parts: Parts, source: &RemoteHandle, offset: u64, token: u64)
            -> Result<(), Refused<Parts>>;
        fn close(&self, timeout: Duration);
        fn abort(&self);
        fn counters(&self) -> Counters;
    }
}

mock! {
    #[derive(Debug)]
    pub MemoryRegion {}

    impl MemoryRegion for MemoryRegion {
        fn size(&self) -> usize;
        fn access(&self) -> Access;
        fn pool(&self, range: Range<usize>, buffer_size: usize) -> Result<Pool, Error>;
        fn buffer(&self, range: Range<usize>) -> Result<Buffer, Error>;
        fn slice(&self, range: Range<usize>) -> Result<Slice, Error>;
        fn remote_handle(&self) -> Result<RemoteHandle, Error>;
        fn deregister(&mut self, context: u64);
    }
}

mock! {
    #[derive(Debug)]
    pub MessageNetwork {}

    #[async_trait(?Send)]
    impl MessageNetwork for MessageNetwork {
        async fn connect(&self, address: &Address, options: &ConnectOptions)
            -> Result<Box<dyn MessageChannel>, ConnectError>;
        fn listen(&self, address: &Address) -> Result<Box<dyn MessageAcceptor>, SetupError>;
    }
}

mock! {
    #[derive(Debug)]
    pub MessageAcceptor {}

    #[async_trait(?Send)]
    impl MessageAcceptor for MessageAcceptor {
        fn local_addr(&self) -> SocketAddr;
        async fn accept(&self) -> Result<Box<dyn MessageChannel>, SetupError>;
    }
}

mock! {
    #[derive(Debug)]
    pub MessageChannel {}

    #[async_trait(?Send)]
    impl MessageChannel for MessageChannel {
        fn peer(&self) -> Option<SocketAddr>;
        async fn send_copy(&self, message: Bytes) -> Result<(), Error>;
        async fn receive(&self) -> Result<Bytes, Error>;
        async fn close(&self, timeout: Duration) -> Result<(), Error>;
    }
}

mock! {
    #[derive(Debug)]
    pub Sleeper {}

    impl Sleeper for Sleeper {
        fn now(&self) -> Time;
        fn waker(&self) -> Waker;
        fn fd(&self) -> Option<BorrowedFd<'static>>;
        fn is_signalled(&self) -> bool;
        fn arm(&self, sleep: Sleep) -> Armed;
        fn block(&self);
        fn notify(&self, waker: &Waker);
    }
}
