use std::collections::VecDeque;
use std::fmt::Debug;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::{Buf, BufMut};

use crate::error::cause;
use crate::{
    AcceptOptions, Access, Address, Buffer, ConnectOptions, Counters, Error, Event, HandleId,
    Memory, Parts, Pool, ReceivePool, Refused, RemoteHandle, Request, SetupError, SharedMemory,
    Slice, Step, Time, TimerId, TransportCounters, TransportInfo,
};

/// One thread's way into a fabric: its queues, its clock and its registered memory.
///
/// Nothing moves unless [`poll`](Self::poll) is called. Dropping the transport aborts its
/// channels, stops its acceptors and ends its registrations; handles that remain refuse work.
pub trait Transport: Debug + 'static {
    /// Makes outgoing channels.
    type Connector: Connector<Channel = Self::Channel>;
    /// Makes incoming channels.
    type Acceptor: Acceptor<Channel = Self::Channel>;
    /// A connection to one peer.
    type Channel: Channel;
    /// Registered memory.
    type Region: MemoryRegion;

    /// The backend, its limits and its capabilities.
    fn info(&self) -> &TransportInfo;

    /// A handle that connects.
    fn connector(&self) -> Self::Connector;

    /// Listens at `address`; port 0 picks a free port. Requests arrive as events with `context`.
    ///
    /// A host name is resolved before this returns.
    fn listen(&self, address: &Address, context: u64) -> Result<Self::Acceptor, SetupError>;

    /// Registers memory for buffers. `access` has no remote rights; those need
    /// [`register_shared`](Self::register_shared).
    fn register(
        &self,
        memory: Memory,
        access: Access,
    ) -> Result<Self::Region, Refused<Memory, SetupError>>;

    /// Registers memory that peers, devices, other threads or other processes may also use.
    fn register_shared(
        &self,
        memory: &SharedMemory,
        access: Access,
    ) -> Result<Self::Region, SetupError>;

    /// Makes progress, appends what happened to `events`, and returns how many. Never blocks.
    fn poll(&self, events: &mut Vec<Event>) -> usize;

    /// Sleeps until [`poll`](Self::poll) may have something, the [`waker`](Self::waker) is used,
    /// or `timeout` passes. It may return early.
    fn wait(&self, timeout: Option<Duration>);

    /// The one descriptor for your own epoll loop: watch it for input, level-triggered. It covers
    /// traffic, timers and the waker. `None` without
    /// [`Capabilities::WAIT_FD`](crate::Capabilities).
    fn wait_fd(&self) -> Option<BorrowedFd<'_>>;

    /// Call before each sleep on [`wait_fd`](Self::wait_fd). On `false`, poll again instead.
    #[must_use]
    fn prepare_wait(&self) -> bool;

    /// [`wait`](Self::wait) for any executor: `Pending` wakes the task when it should poll.
    fn poll_wait(&self, cx: &mut Context<'_>) -> Poll<()>;

    /// Follows a `Pending` of [`poll_wait`](Self::poll_wait) in a future that relies on its
    /// executor alone to be polled again, as [`drive`](crate::aio::AsyncTransport::drive) does. It
    /// may use `waker` at once. A transport that wraps another passes this on.
    ///
    /// # Panics
    ///
    /// If the transport finds that it can never wake a task of this executor, as a simulated one
    /// cannot under tokio.
    fn check_executor(&self, waker: &Waker) {
        let _ = waker;
    }

    /// Ends the current or the next wait, from any thread.
    fn waker(&self) -> Waker;

    /// The time on this transport's clock.
    fn now(&self) -> Time;

    /// Asks for a `Timer` event with `context` at `due`.
    fn set_timer(&self, due: Time, context: u64) -> TimerId;

    /// Stops a timer. Returns `false` if it has fired already.
    fn cancel_timer(&self, timer: TimerId) -> bool;

    /// Totals over all channels, and the state of the transport.
    fn counters(&self) -> TransportCounters;
}

/// Makes outgoing channels.
pub trait Connector: Debug + 'static {
    /// The channel that it makes.
    type Channel: Channel;

    /// Starts to connect, and returns at once. `Connected` or `Closed` follows by the timeout.
    ///
    /// Only what is wrong locally, such as too much connect data, is an error here.
    fn connect(&self, address: &Address, options: &ConnectOptions) -> Result<Self::Channel, Error>;
}

/// A listening port. Dropping it rejects the requests that are still unanswered, and leaves
/// accepted channels open.
pub trait Acceptor: Debug + 'static {
    /// The channel that it makes.
    type Channel: Channel;

    /// The source of its events.
    fn id(&self) -> HandleId;

    /// The address that it listens at, with the real port.
    fn local_addr(&self) -> SocketAddr;

    /// Accepts a request of this acceptor. `Connected` or `Closed` follows by the timeout.
    fn accept(
        &self,
        request: Request,
        options: &AcceptOptions,
    ) -> Result<Self::Channel, Refused<Request>>;

    /// Rejects a request of this acceptor, and tells the peer `data`.
    fn reject(&self, request: Request, data: &[u8]) -> Result<(), Refused<Request>>;
}

/// Reliable, ordered messages to one peer.
///
/// No call blocks. An accepted operation ends in exactly one event, which returns its buffer and
/// token; a refused one returns its buffer at once. After
/// [`QueueFull`](crate::ErrorKind::QueueFull), a `Room` event says when to try again.
///
/// Dropping a channel aborts it, unless it is closing gracefully. Either way its remaining events
/// still arrive, so reuse its context only after `Closed`.
pub trait Channel: Debug + 'static {
    /// The source of its events.
    fn id(&self) -> HandleId;

    /// The peer's address; `None` while a host name is unresolved.
    fn peer(&self) -> Option<SocketAddr>;

    /// What the peer said when connecting: its connect, accept or reject data.
    fn peer_data(&self) -> Vec<u8>;

    /// Changes the context of later events, for instance once the peer has said who it is.
    fn set_context(&self, context: u64);

    /// Sends the buffer's contents as one message. The channel must be connected.
    fn send(&self, buffer: Buffer, token: u64) -> Result<(), Refused<Buffer>>;

    /// Sends several pieces of memory as one message, without copying them.
    fn send_parts(&self, parts: Parts, token: u64) -> Result<(), Refused<Parts>>;

    /// Sends each buffer as a message with its token, and lets the provider combine the work. On
    /// an error, the refused message and all after it stay in `batch`.
    fn send_batch(&self, batch: &mut VecDeque<(Buffer, u64)>) -> Result<(), Error>;

    /// Offers the buffer's whole capacity for one message. Allowed before `Connected`.
    fn receive(&self, buffer: Buffer, token: u64) -> Result<(), Refused<Buffer>>;

    /// Offers several pieces of memory for one message, which fills them in order.
    fn receive_parts(&self, parts: Parts, token: u64) -> Result<(), Refused<Parts>>;

    /// Lets the transport keep receives posted from a pool that channels share. Messages arrive
    /// as `Received` with token 0, and buffers that were not filled go back without an event.
    fn receive_from(&self, pool: &ReceivePool) -> Result<(), Error>;

    /// What this channel's peer needs to read or write `region`.
    ///
    /// Each adapter has its own keys. So on a host with several, this can differ from
    /// [`MemoryRegion::remote_handle`], which is right for only one of them.
    fn handle_for_peer(&self, region: &dyn MemoryRegion) -> Result<RemoteHandle, Error> {
        region.remote_handle()
    }

    /// Writes `parts` to the peer's memory at `offset` in `target`. With a `notification`, the
    /// peer's transport gets `Notified` once the data is there.
    fn write(
        &self,
        parts: Parts,
        target: &RemoteHandle,
        offset: u64,
        notification: Option<u32>,
        token: u64,
    ) -> Result<(), Refused<Parts>>;

    /// Fills `parts` from the peer's memory at `offset` in `source`. A buffer takes as many bytes
    /// as its length, so set that first.
    fn read(
        &self,
        parts: Parts,
        source: &RemoteHandle,
        offset: u64,
        token: u64,
    ) -> Result<(), Refused<Parts>>;

    /// Delivers what was accepted, then closes. `Closed(Ok)` confirms that, and `TimedOut` says
    /// that `timeout` passed first.
    ///
    /// No new operation is accepted. Receives already posted can still be filled; messages
    /// beyond those are dropped.
    fn close(&self, timeout: Duration);

    /// Closes at once. What is in flight may be lost.
    fn abort(&self);

    /// This channel's traffic.
    fn counters(&self) -> Counters;
}

/// Registered memory, usable on all channels of its transport.
///
/// A region of [`Memory`] gives buffers and pools. A region of [`SharedMemory`] gives slices and a
/// remote handle. The registration lasts until the region and all that it gave are dropped.
pub trait MemoryRegion: Debug + 'static {
    /// The size in bytes.
    fn size(&self) -> usize;

    /// The rights that it was registered with.
    fn access(&self) -> Access;

    /// Cuts `range` into as many buffers of `buffer_size` bytes as fit. Refused if the range
    /// overlaps a live pool or buffer.
    fn pool(&self, range: Range<usize>, buffer_size: usize) -> Result<Pool, Error>;

    /// One buffer that covers `range`, with the bytes that are there as its contents.
    fn buffer(&self, range: Range<usize>) -> Result<Buffer, Error>;

    /// A piece of shared memory to send from or receive into. Slices may overlap.
    fn slice(&self, range: Range<usize>) -> Result<Slice, Error>;

    /// What a peer needs to read or write the region. Needs a remote right.
    fn remote_handle(&self) -> Result<RemoteHandle, Error>;

    /// Gives up this handle, and asks for a `Deregistered` event with `context`. The event comes
    /// once everything carved from the region is dropped and no RMA on it is under way.
    fn deregister(&mut self, context: u64);
}

/// Conveniences for every [`Transport`].
pub trait TransportExt: Transport {
    /// Allocates and registers `count` buffers of `buffer_size` bytes, for sending and receiving.
    ///
    /// The first buffer starts on a page and the others follow without gaps.
    fn pool(&self, count: usize, buffer_size: usize) -> Result<Pool, SetupError> {
        let size = count.saturating_mul(buffer_size);
        let region = self.register(Memory::allocate(size)?, Access::LOCAL)?;
        Ok(region.pool(0..size, buffer_size)?)
    }

    /// Shorthand for [`Connector::connect`].
    fn connect(&self, address: &Address, options: &ConnectOptions) -> Result<Self::Channel, Error> {
        self.connector().connect(address, options)
    }

    /// Polls, sleeping in between, until there are events or `timeout` passes. Returns how many
    /// it appended. The waker alone does not end it; for that, call `poll` and `wait` yourself.
    fn next_events(&self, events: &mut Vec<Event>, timeout: Option<Duration>) -> usize {
        let deadline = timeout.map(|timeout| self.now() + timeout);
        loop {
            let count = self.poll(events);
            if count > 0 {
                return count;
            }
            let left = deadline.map(|deadline| deadline - self.now());
            if left == Some(Duration::ZERO) {
                return 0;
            }
            self.wait(left);
        }
    }
}

impl<T: Transport + ?Sized> TransportExt for T {}

/// Conveniences for every [`Channel`].
pub trait ChannelExt: Channel {
    /// Copies `data`, such as `Bytes` or `&[u8]`, into a buffer from `pool` and sends that.
    fn send_copy(&self, pool: &Pool, data: impl Buf, token: u64) -> Result<(), Error> {
        if data.remaining() > pool.buffer_size() {
            return Err(cause::COPY_TOO_LONG
                .at(Step::Send)
                .sizes(data.remaining(), pool.buffer_size()));
        }
        let mut buffer = pool.take().ok_or(cause::POOL_EMPTY.at(Step::Send))?;
        buffer.put(data);
        Ok(self.send(buffer, token)?)
    }
}

impl<C: Channel + ?Sized> ChannelExt for C {}
