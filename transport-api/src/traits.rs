//! The traits that an application is written against.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::{Buf, BufMut};

use crate::error::cause;
use crate::{
    AcceptOptions, Access, Address, Buffer, ConnectOptions, Counters, Error, Event, HandleId,
    Memory, MemoryRegion, Parts, Pool, ReceivePool, Refused, RemoteHandle, Request, SetupError,
    SharedMemory, Step, Time, TimerId, TransportCounters, TransportInfo,
};

/// One thread's way into a fabric: its queues, its clock and its registered memory.
///
/// Nothing moves unless [`poll`](Self::poll) is called. Dropping the transport aborts its
/// channels, stops its acceptors and ends its registrations; handles that remain refuse work.
#[doc(alias("fid_fabric", "fid_domain", "ibv_context", "ibv_pd"))]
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

    /// Listens at `address`. Port 0 picks a free port. Requests arrive as events with `context`.
    ///
    /// A host name is resolved before this returns.
    ///
    /// # Errors
    ///
    /// - [`AddressInUse`](crate::ErrorKind::AddressInUse) if something listens there already.
    /// - [`AddressNotAvailable`](crate::ErrorKind::AddressNotAvailable) if the address is not one of
    ///   this host's.
    /// - [`Unresolved`](crate::ErrorKind::Unresolved) if the host name has no address.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # let transport = evfab_test_support::examples::transport();
    /// use evfab::{AcceptOptions, ConnectOptions, EventKind};
    ///
    /// let address = "host0:7000".parse()?;
    /// let acceptor = transport.listen(&address, 0)?;
    /// let _outgoing = transport.connect(&address, &ConnectOptions::new())?;
    ///
    /// let mut events = Vec::new();
    /// transport.next_events(&mut events, None);
    /// let EventKind::Request(request) = events.remove(0).kind else { panic!() };
    /// let _incoming = acceptor.accept(request, &AcceptOptions::new())?;
    /// # Ok::<(), evfab::SetupError>(())
    /// ```
    #[doc(alias("fi_listen", "rdma_listen"))]
    fn listen(&self, address: &Address, context: u64) -> Result<Self::Acceptor, SetupError>;

    /// Like [`Memory::allocate`], for memory that will be registered here. On shm, whose large
    /// messages are much faster on huge pages, a transport's first few regions get one even if
    /// they are smaller.
    fn allocate(&self, len: usize) -> Result<Memory, SetupError> {
        Memory::allocate(len)
    }

    /// Registers memory for buffers. `access` has no remote rights; those need
    /// [`register_shared`](Self::register_shared).
    #[doc(alias("fi_mr_reg", "ibv_reg_mr"))]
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

    /// Makes progress, appends what happened to `events`, and returns how many it appended. It never
    /// blocks, and never fails: an error is part of the event that it concerns.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # let transport = evfab_test_support::examples::transport();
    /// transport.set_timer(transport.now() + std::time::Duration::from_millis(1), 42);
    /// let mut events = Vec::new();
    /// while transport.poll(&mut events) == 0 {
    ///     transport.wait(None); // leave this out to poll without sleeping
    /// }
    /// assert_eq!(events[0].context, 42);
    /// # Ok::<(), evfab::SetupError>(())
    /// ```
    #[doc(alias("fi_cq_read", "fi_eq_read", "ibv_poll_cq"))]
    fn poll(&self, events: &mut Vec<Event>) -> usize;

    /// Sleeps until [`poll`](Self::poll) may have something, the [`waker`](Self::waker) is used,
    /// or `timeout` passes. It may return early.
    #[doc(alias("fi_cq_sread", "ibv_get_cq_event"))]
    fn wait(&self, timeout: Option<Duration>);

    /// The one descriptor for your own epoll loop: watch it for input, level-triggered. It covers
    /// traffic, timers and the waker. `None` without
    /// [`Capabilities::WAIT_FD`](crate::Capabilities).
    fn wait_fd(&self) -> Option<BorrowedFd<'_>>;

    /// Call before each sleep on [`wait_fd`](Self::wait_fd). On `false`, poll again instead.
    #[must_use]
    #[doc(alias("fi_trywait", "ibv_req_notify_cq"))]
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

    /// What the engine refuses memory and messages by, so that other threads can check for that.
    #[doc(hidden)]
    fn checks(&self) -> Option<crate::engine::Properties> {
        None
    }

    /// The clock of a transport whose time passes only while somebody sleeps on it.
    #[doc(hidden)]
    fn virtual_clock(&self) -> Option<std::rc::Rc<dyn crate::provider::Sleeper>> {
        None
    }
}

/// Makes outgoing channels.
pub trait Connector: Debug + 'static {
    /// The channel that it makes.
    type Channel: Channel;

    /// Starts to connect, and returns at once. A `Connected` or a `Closed` event follows by the
    /// time-out.
    ///
    /// # Errors
    ///
    /// Only for what is wrong locally. `Closed` has every other cause.
    ///
    /// - [`TooLong`](crate::ErrorKind::TooLong) if the connect data is over the backend's limit.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for port 0.
    /// - [`Exhausted`](crate::ErrorKind::Exhausted) if the transport has its limit of channels.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # let transport = evfab_test_support::examples::transport();
    /// use evfab::{ConnectOptions, ErrorKind, EventKind};
    ///
    /// let _channel = transport.connect(&"host0:7000".parse()?, &ConnectOptions::new())?;
    /// let mut events = Vec::new();
    /// transport.next_events(&mut events, None);
    /// let EventKind::Closed(Err(error)) = &events[0].kind else { panic!() };
    /// assert_eq!(error.kind(), ErrorKind::Refused);
    /// # Ok::<(), evfab::SetupError>(())
    /// ```
    #[doc(alias("fi_connect", "rdma_connect"))]
    fn connect(&self, address: &Address, options: &ConnectOptions) -> Result<Self::Channel, Error>;
}

/// A listening port. Dropping it rejects the requests that are still unanswered, and leaves
/// accepted channels open.
#[doc(alias("fid_pep", "passive_endpoint"))]
pub trait Acceptor: Debug + 'static {
    /// The channel that it makes.
    type Channel: Channel;

    /// The source of its events.
    fn id(&self) -> HandleId;

    /// The address that it listens at, with the real port.
    fn local_addr(&self) -> SocketAddr;

    /// Accepts a request of this acceptor. A `Connected` or a `Closed` event follows by the time-out.
    /// [`Transport::listen`] has an example.
    ///
    /// # Errors
    ///
    /// The error has the request.
    ///
    /// - [`TooLong`](crate::ErrorKind::TooLong) if the accept data is over the backend's limit.
    /// - [`Exhausted`](crate::ErrorKind::Exhausted) if the transport has its limit of channels.
    #[doc(alias("fi_accept", "rdma_accept"))]
    fn accept(
        &self,
        request: Request,
        options: &AcceptOptions,
    ) -> Result<Self::Channel, Refused<Request>>;

    /// Rejects a request of this acceptor, and tells the peer `data`.
    #[doc(alias("fi_reject", "rdma_reject"))]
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
#[doc(alias("fid_ep", "endpoint", "ibv_qp", "queue_pair"))]
pub trait Channel: Debug + 'static {
    /// The source of its events.
    fn id(&self) -> HandleId;

    /// The peer's address; `None` while a host name is unresolved.
    fn peer(&self) -> Option<SocketAddr>;

    /// What the peer said when connecting: its connect, accept or reject data.
    fn peer_data(&self) -> Vec<u8>;

    /// Changes the context of later events, for instance once the peer has said who it is.
    fn set_context(&self, context: u64);

    /// Sends the buffer's contents as one message. A `Sent` event gives the buffer back, with
    /// `token`.
    ///
    /// # Errors
    ///
    /// The error has the buffer.
    ///
    /// - [`TooLong`](crate::ErrorKind::TooLong) if the message is over
    ///   [`Limits::message_size`](crate::Limits).
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the buffer is not from this transport,
    ///   or lacks the right.
    /// - [`QueueFull`](crate::ErrorKind::QueueFull) if the queue is full. A `Room` event says when to
    ///   try again.
    /// - [`NotConnected`](crate::ErrorKind::NotConnected) before the `Connected` event, and
    ///   [`Closed`](crate::ErrorKind::Closed) once the channel is closing.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # let transport = evfab_test_support::examples::transport();
    /// # use evfab::{AcceptOptions, ConnectOptions, EventKind};
    /// # let (address, pool) = ("host0:1".parse()?, transport.pool(4, 4096)?);
    /// # let acceptor = transport.listen(&address, 0)?;
    /// # let (channel, mut events) = (transport.connect(&address, &ConnectOptions::new())?, Vec::new());
    /// # transport.next_events(&mut events, None);
    /// # let EventKind::Request(request) = events.remove(0).kind else { panic!() };
    /// # let peer = acceptor.accept(request, &AcceptOptions::new())?;
    /// # while events.len() < 2 { transport.next_events(&mut events, None); }
    /// # events.clear();
    /// let mut buffer = pool.take().unwrap();
    /// buffer.put_slice(b"event 1");
    /// channel.send(buffer, 17)?;
    ///
    /// transport.next_events(&mut events, None);
    /// let EventKind::Sent(done) = &events[0].kind else { panic!() };
    /// assert_eq!((done.token, done.result), (17, Ok(())));
    /// # Ok::<(), evfab::SetupError>(())
    /// ```
    #[doc(alias("fi_send", "fi_inject", "ibv_post_send"))]
    fn send(&self, buffer: Buffer, token: u64) -> Result<(), Refused<Buffer>>;

    /// Sends several pieces of memory as one message, without copying them.
    fn send_parts(&self, parts: Parts, token: u64) -> Result<(), Refused<Parts>>;

    /// Sends each buffer as a message with its token, and lets the provider combine the work. On
    /// an error, the refused message and all after it stay in `batch`.
    fn send_batch(&self, batch: &mut VecDeque<(Buffer, u64)>) -> Result<(), Error>;

    /// Offers the buffer's whole capacity for one message. A `Received` event gives the buffer back,
    /// with `token`. This is allowed before the `Connected` event.
    ///
    /// # Errors
    ///
    /// The error has the buffer.
    ///
    /// - [`QueueFull`](crate::ErrorKind::QueueFull) if the queue is full. A `Room` event says when to
    ///   try again.
    /// - [`Closed`](crate::ErrorKind::Closed) once the channel is closing.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the buffer is not from this transport,
    ///   or lacks the right.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # let transport = evfab_test_support::examples::transport();
    /// # use evfab::{AcceptOptions, ConnectOptions, EventKind};
    /// # let (address, pool) = ("host0:1".parse()?, transport.pool(4, 4096)?);
    /// # let acceptor = transport.listen(&address, 0)?;
    /// # let (channel, mut events) = (transport.connect(&address, &ConnectOptions::new())?, Vec::new());
    /// # transport.next_events(&mut events, None);
    /// # let EventKind::Request(request) = events.remove(0).kind else { panic!() };
    /// # let peer = acceptor.accept(request, &AcceptOptions::new())?;
    /// # while events.len() < 2 { transport.next_events(&mut events, None); }
    /// # events.clear();
    /// channel.receive(pool.take().unwrap(), 0)?;
    /// peer.send_copy(&pool, &b"event 1"[..], 0)?;
    ///
    /// while !events.iter().any(|event| event.source == channel.id()) {
    ///     transport.next_events(&mut events, None);
    /// }
    /// let EventKind::Received(done) = &events.last().unwrap().kind else { panic!() };
    /// assert_eq!(&done.buffer[..], b"event 1");
    /// # Ok::<(), evfab::SetupError>(())
    /// ```
    #[doc(alias("fi_recv", "ibv_post_recv"))]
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
    #[doc(alias("fi_write", "fi_writedata"))]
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
    #[doc(alias("fi_read"))]
    fn read(
        &self,
        parts: Parts,
        source: &RemoteHandle,
        offset: u64,
        token: u64,
    ) -> Result<(), Refused<Parts>>;

    /// Delivers what was accepted, and then closes. A `Closed(Ok)` event confirms that. `Closed` with
    /// `TimedOut` says that `timeout` passed first.
    ///
    /// No new operation is accepted. Receives that are posted already can still be filled, and
    /// messages beyond those are dropped.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # let transport = evfab_test_support::examples::transport();
    /// # use evfab::{AcceptOptions, ConnectOptions, EventKind};
    /// # let (address, pool) = ("host0:1".parse()?, transport.pool(4, 4096)?);
    /// # let acceptor = transport.listen(&address, 0)?;
    /// # let (channel, mut events) = (transport.connect(&address, &ConnectOptions::new())?, Vec::new());
    /// # transport.next_events(&mut events, None);
    /// # let EventKind::Request(request) = events.remove(0).kind else { panic!() };
    /// # let peer = acceptor.accept(request, &AcceptOptions::new())?;
    /// # while events.len() < 2 { transport.next_events(&mut events, None); }
    /// # events.clear();
    /// channel.close(std::time::Duration::from_secs(5));
    /// transport.next_events(&mut events, None);
    /// assert!(matches!(events[0].kind, EventKind::Closed(Ok(()))));
    /// # Ok::<(), evfab::SetupError>(())
    /// ```
    fn close(&self, timeout: Duration);

    /// Closes at once. What is in flight may be lost.
    #[doc(alias("fi_shutdown", "rdma_disconnect"))]
    fn abort(&self);

    /// This channel's traffic.
    fn counters(&self) -> Counters;
}

/// Conveniences for every [`Transport`].
pub trait TransportExt: Transport {
    /// Allocates and registers `count` buffers of `buffer_size` bytes, for sending and receiving.
    /// Registering is slow, so make pools at the start.
    ///
    /// The first buffer starts on a page, and the others follow without gaps.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if either number is 0.
    /// - [`Exhausted`](crate::ErrorKind::Exhausted) if the memory cannot be allocated, or is over a
    ///   limit such as memlock. The message says which.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # let transport = evfab_test_support::examples::transport();
    /// let pool = transport.pool(16, 4096)?;
    /// assert_eq!((pool.count(), pool.buffer_size()), (16, 4096));
    /// # Ok::<(), evfab::SetupError>(())
    /// ```
    fn pool(&self, count: usize, buffer_size: usize) -> Result<Pool, SetupError> {
        let size = count.saturating_mul(buffer_size);
        let region = self.register(self.allocate(size)?, Access::LOCAL)?;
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
