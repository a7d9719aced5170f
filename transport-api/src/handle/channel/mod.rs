//! A channel's operations, from any thread.

mod adapters;
pub(super) mod operation;
mod service;
pub(super) mod state;

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

pub use adapters::{ChannelSink, ChannelStream};

use self::service::ChannelService;
use self::state::{ANY_ROOM, ARRIVAL, Action, PHASE, Payload, ROOM, Report, State, Wish};
use super::acceptor::Handshake;
use super::service::{Registration, Scope, Shared, Waiter};
use super::{Failed, TransportHandle};
use crate::aio::{CLOSE_TIMEOUT, ConnectError};
use crate::error::cause;
use crate::{
    Address, BoxChannel, Buffer, ConnectOptions, Counters, Error, HandleId, MemoryRegion, Parts,
    Pool, ReceivePool, Refused, Region, RemoteHandle, Step,
};

/// An open channel that any thread can use. Clones share it.
///
/// Dropping the last clone closes it in the background: what it has accepted gets 10 seconds to be
/// delivered, but nobody hears whether it was. [`close`](Self::close) does tell.
///
/// # Order
///
/// Sends, feeds, writes and reads go out in the order in which their futures are first polled. They
/// pass through a queue of [`Limits::send_depth`](crate::Limits) places, and are *accepted* once
/// they are in it. A future that waits for a place and is dropped sends nothing. One that is kept
/// but no longer polled holds up those behind it.
#[derive(Clone, derive_more::Debug)]
#[debug("ChannelHandle(to {:?})", self.peer())]
pub struct ChannelHandle(pub(super) Arc<Front>);

pub(super) struct Front {
    pub(super) id: HandleId,
    pub(super) shared: Arc<Shared<State>>,
    own: Registration,
    transport: TransportHandle,
}

impl Front {
    fn wish(&self, wish: Wish) {
        let mut state = self.shared.lock();
        if state.wish == Wish::Open || wish == Wish::Abort {
            state.wish = wish;
            state.wake_all(ROOM);
            state.wake_all(ANY_ROOM);
            state.wake(Some(self.own.waker.clone()));
        }
    }

    pub(super) fn begin_close(&self, timeout: Duration) {
        self.wish(Wish::Close(timeout));
    }
}

impl Drop for Front {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        state.has_handles = false;
        let unread = std::mem::take(&mut state.arrivals);
        drop((state, unread));
        self.begin_close(CLOSE_TIMEOUT);
    }
}

impl TransportHandle {
    /// Connects to `address`, and waits until the channel is open. The context in `options` is not
    /// used.
    ///
    /// # Errors
    ///
    /// Those of [`AsyncTransport::connect`](crate::aio::AsyncTransport::connect).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future ends the attempt.
    pub async fn connect(
        &self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<ChannelHandle, ConnectError> {
        let opening = self.begin_connect(address, options).await;
        let channel = opening.map_err(|error| ConnectError::to(address, error, Vec::new()))?;
        match channel.connected(Step::Connect).await {
            Ok(()) => Ok(channel),
            Err(error) => Err(ConnectError::to(address, error, channel.peer_data())),
        }
    }

    /// [`connect`](Self::connect) for a thread that blocks.
    pub fn blocking_connect(
        &self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<ChannelHandle, ConnectError> {
        self.block_on(self.connect(address, options))
    }

    pub(super) async fn begin_connect(
        &self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<ChannelHandle, Error> {
        let (address, options, transport) = (address.clone(), options.clone(), self.clone());
        self.call(move |scope| {
            let connector = scope.transport().connector();
            let open = |context| connector.connect(&address, &options.context(context));
            ChannelHandle::open(scope, transport, open, |_| None)
        })
        .await?
    }
}

impl ChannelHandle {
    /// Serves the channel that `open` makes with the given context.
    pub(super) fn open<E>(
        scope: &mut Scope<'_>,
        transport: TransportHandle,
        open: impl FnOnce(u64) -> Result<BoxChannel, E>,
        handshake: impl FnOnce(&Self) -> Option<Handshake>,
    ) -> Result<Self, E> {
        scope.start(|own| {
            let channel = open(own.context)?;
            let (id, mut state) = (channel.id(), State::default());
            (state.has_handles, state.peer) = (true, channel.peer());
            state.peer_data = channel.peer_data();
            let shared = Shared::new(state);
            let mut service = ChannelService::new(channel, shared.clone());
            let handle = Self(Arc::new(Front { id, shared, own, transport }));
            service.handshake = handshake(&handle);
            Ok((service, handle))
        })
    }

    pub(super) async fn connected(&self, step: Step) -> Result<(), Error> {
        let outcome = self.0.shared.until(PHASE, |state| match state.is_connected {
            true => Some(Ok(())),
            false => state.end.map(|_| Err(state.explain(cause::CHANNEL_CLOSED.at(step)))),
        });
        outcome.await
    }

    /// Runs `work` on the transport's thread, unless the channel has ended.
    async fn with_service<R: Send + 'static>(
        &self,
        step: Step,
        work: impl FnOnce(&mut ChannelService, &mut Scope<'_>) -> Option<R> + Send + 'static,
    ) -> Result<R, Error> {
        let context = self.0.own.context;
        let result = self.0.transport.call(move |scope| scope.with(context, work)).await?;
        result.flatten().ok_or_else(|| self.0.shared.lock().explain(cause::CHANNEL_CLOSED.at(step)))
    }

    /// Gives the channel to `work` on the transport's thread. Its clones then refuse work.
    #[doc(hidden)]
    pub async fn hand_over<R: Send + 'static>(
        &self,
        work: impl FnOnce(BoxChannel, &mut Scope<'_>) -> R + Send + 'static,
    ) -> Result<R, Error> {
        self.with_service(Step::Connected, |service, scope| {
            Some(service.hand_over().map(|channel| work(channel, scope)))
        })
        .await?
    }

    /// The transport that it belongs to.
    pub fn transport(&self) -> &TransportHandle {
        &self.0.transport
    }

    /// The peer's address.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.0.shared.lock().peer
    }

    /// The peer's connect or accept data.
    pub fn peer_data(&self) -> Vec<u8> {
        self.0.shared.lock().peer_data.clone()
    }

    /// This channel's traffic, as far as the transport has taken it. After the channel's end, these
    /// are its last counts. Cancel safe.
    pub async fn counters(&self) -> Counters {
        let live = self.with_service(Step::Connected, |service, _| {
            service.channel.as_ref().map(|channel| channel.counters())
        });
        live.await.unwrap_or_else(|_| self.0.shared.lock().last_counters)
    }

    /// Sends the buffer's contents as one message, and gives the buffer back when the send has
    /// completed. That does not say that the peer has the message; [`close`](Self::close) does.
    ///
    /// Each call waits for a round trip to the transport's thread. To keep many messages in
    /// flight, use [`feed`](Self::feed).
    ///
    /// # Errors
    ///
    /// Those of [`AsyncChannel::send`](crate::aio::AsyncChannel::send), as a [`Failed`].
    ///
    /// # Cancel safety
    ///
    /// The message is sent whole or not at all, and the buffer returns to its pool.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # evfab_test_support::examples::with_handles(async |net, channel, peer, pool| {
    /// let mut buffer = pool.acquire().await;
    /// buffer.put_slice(b"event 1");
    /// let buffer = channel.send(buffer).await?;
    ///
    /// channel.abort();
    /// let failed = channel.send(buffer).await.unwrap_err();
    /// assert!(!failed.was_posted());
    /// assert_eq!(failed.value.as_deref(), Some(&b"event 1"[..]));
    /// # Ok(()) });
    /// ```
    pub async fn send(&self, buffer: Buffer) -> Result<Buffer, Failed<Buffer>> {
        self.complete(buffer, Action::Send).await
    }

    /// [`send`](Self::send) for a thread that blocks.
    pub fn blocking_send(&self, buffer: Buffer) -> Result<Buffer, Failed<Buffer>> {
        self.0.transport.block_on(self.send(buffer))
    }

    /// Like [`send`](Self::send), also in its cancel safety, for several pieces of memory as one
    /// message.
    pub async fn send_parts(&self, parts: Parts) -> Result<Parts, Failed<Parts>> {
        self.complete(parts, Action::Send).await
    }

    /// Sends one message, and returns as soon as it is accepted, which keeps many in flight. The
    /// buffer returns to its pool by itself.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send); the message was not posted. [`flush`](Self::flush) and
    /// [`close`](Self::close) report a failure that comes later.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the message was not sent.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # evfab_test_support::examples::with_handles(async |net, channel, peer, pool| {
    /// for number in 0..4 {
    ///     peer.post_receive(pool.acquire().await)?;
    ///     let mut buffer = pool.acquire().await;
    ///     buffer.put_u32_le(number);
    ///     channel.feed(buffer).await?;
    /// }
    /// channel.flush().await?;
    /// assert_eq!(peer.receive().await?.get_u32_le(), 0);
    /// # Ok(()) });
    /// ```
    pub async fn feed(&self, buffer: Buffer) -> Result<(), Refused<Buffer>> {
        self.feed_value(buffer).await
    }

    /// [`feed`](Self::feed) for a thread that blocks.
    pub fn blocking_feed(&self, buffer: Buffer) -> Result<(), Refused<Buffer>> {
        self.0.transport.block_on(self.feed(buffer))
    }

    /// Like [`feed`](Self::feed), but does not wait.
    ///
    /// # Errors
    ///
    /// Also [`QueueFull`](crate::ErrorKind::QueueFull), if `feed` would wait.
    pub fn try_feed(&self, buffer: Buffer) -> Result<(), Refused<Buffer>> {
        let (mut value, cx) =
            (Some(buffer.into_value()), Context::from_waker(std::task::Waker::noop()));
        let feed = (Action::Send, Report::Fed);
        let error = match self.poll_enqueue(&mut Waiter::new(ROOM), &cx, feed, &mut value) {
            Poll::Ready(Ok(_)) => return Ok(()),
            Poll::Ready(Err(error)) => error,
            Poll::Pending => cause::SENDS_FULL.at(Step::Send).with_peer(self.peer()),
        };
        Err(self.explained(Refused::new(operation::unchanged(value), error)))
    }

    /// Like [`feed`](Self::feed), also in its cancel safety, for several pieces of memory as one
    /// message.
    pub async fn feed_parts(&self, parts: Parts) -> Result<(), Refused<Parts>> {
        self.feed_value(parts).await
    }

    async fn feed_value<V: Payload>(&self, value: V) -> Result<(), Refused<V>> {
        let queued = self.enqueue(value, Action::Send, Report::Fed).await;
        queued.map(drop).map_err(|refused| self.explained(refused))
    }

    /// Waits until every message that was fed before has completed.
    ///
    /// # Errors
    ///
    /// The cause for which a fed message failed. It, and any later one, may not have arrived.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn flush(&self) -> Result<(), Error> {
        let mut waiter = None;
        poll_fn(|cx| self.poll_flush(&mut waiter, cx)).await
    }

    /// [`feed`](Self::feed) and [`flush`](Self::flush) as a sink. Closing the sink closes the
    /// channel, with a timeout of 10 seconds.
    pub fn sink(&self) -> ChannelSink {
        ChannelSink::new(self.clone())
    }

    /// Offers a buffer for one message, which [`receive`](Self::receive) will return. A message waits
    /// until a buffer is posted for it. One that is longer than its buffer ends the channel.
    ///
    /// # Errors
    ///
    /// Those of [`AsyncChannel::post_receive`](crate::aio::AsyncChannel::post_receive). If the
    /// channel has ended, the error is its cause.
    pub fn post_receive(&self, buffer: Buffer) -> Result<(), Refused<Buffer>> {
        self.enqueue_receive(buffer, 0).map_err(|refused| self.explained(refused))
    }

    /// Like [`post_receive`](Self::post_receive), for pieces of memory that one message fills in
    /// order. [`next_parts`](Self::next_parts) returns them.
    pub fn post_receive_parts(&self, parts: Parts) -> Result<(), Refused<Parts>> {
        self.enqueue_receive(parts, 0).map_err(|refused| self.explained(refused))
    }

    /// Has the transport keep receives posted from `pool`, which is the simplest and fastest way to
    /// receive. Messages that nobody takes keep their buffers, so read every channel that shares a
    /// pool.
    ///
    /// # Errors
    ///
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if the pool serves all the channels that it was
    /// made for, or the cause of the channel's end.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the channel may or may not use the pool.
    ///
    /// # Examples
    ///
    /// ```
    /// # evfab_test_support::examples::with_handles(async |net, channel, peer, pool| {
    /// peer.receive_from(&evfab::ReceivePool::new(net.pool(16, 4096).await?, 1)?).await?;
    /// channel.feed(pool.acquire().await).await?;
    /// assert!(peer.receive().await?.is_empty());
    /// # Ok(()) });
    /// ```
    pub async fn receive_from(&self, pool: &ReceivePool) -> Result<(), Error> {
        let pool = pool.clone();
        self.with_service(Step::Receive, move |service, _| {
            service.channel.as_ref().map(|channel| channel.receive_from(&pool))
        })
        .await?
    }

    /// Waits for the next message. It arrives in a buffer from [`post_receive`](Self::post_receive)
    /// or [`receive_from`](Self::receive_from), so call one of those first. Each message goes to
    /// one caller.
    ///
    /// # Errors
    ///
    /// After the last message, those of [`AsyncChannel::receive`](crate::aio::AsyncChannel::receive).
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the next message is in parts; it then
    /// stays for [`next_parts`](Self::next_parts).
    ///
    /// # Cancel safety
    ///
    /// No message is lost if the future is dropped.
    pub async fn receive(&self) -> Result<Buffer, Error> {
        let mut waiter = Waiter::new(ARRIVAL);
        poll_fn(|cx| self.poll_receive(&mut waiter, cx)).await
    }

    /// [`receive`](Self::receive) for a thread that blocks.
    pub fn blocking_receive(&self) -> Result<Buffer, Error> {
        self.0.transport.block_on(self.receive())
    }

    /// Like [`receive`](Self::receive), but gives `None` if that would wait.
    pub fn try_receive(&self) -> Result<Option<Buffer>, Error> {
        Self::next_message(&mut self.0.shared.lock()).transpose()
    }

    /// Like [`receive`](Self::receive), also in its cancel safety, for a message in parts or in a
    /// buffer.
    pub async fn next_parts(&self) -> Result<Parts, Error> {
        self.0.shared.until(ARRIVAL, |state| Self::next_message(state)).await
    }

    /// [`receive`](Self::receive) as a stream. Its last item is the error that ended the channel,
    /// unless this side has closed it gracefully.
    pub fn messages(&self) -> ChannelStream {
        ChannelStream::new(self.clone())
    }

    fn poll_receive(
        &self,
        waiter: &mut Waiter<State>,
        cx: &Context<'_>,
    ) -> Poll<Result<Buffer, Error>> {
        waiter.poll(&self.0.shared, cx, |state, _| Self::next_message(state))
    }

    fn next_message<V: Payload>(state: &mut State) -> Option<Result<V, Error>> {
        if let Some(done) = state.arrivals.pop_front_if(|done| done.buffer.suits::<V>()) {
            return V::from_value(done.buffer).map(Ok);
        }
        let cause = match state.arrivals.is_empty() {
            true => state.end.map(|_| &cause::CHANNEL_CLOSED)?,
            false => &cause::MESSAGE_IN_PARTS,
        };
        Some(Err(state.explain(cause.at(Step::Receive).with_peer(state.peer))))
    }

    /// Writes to the peer's memory, and ends when the data is there. See
    /// [`Channel::write`](crate::Channel::write).
    ///
    /// # Cancel safety
    ///
    /// Once accepted, the write goes on without the future.
    pub async fn write(
        &self,
        parts: Parts,
        target: &RemoteHandle,
        offset: u64,
        notification: Option<u32>,
    ) -> Result<Parts, Failed<Parts>> {
        self.complete(parts, Action::Write { target: *target, offset, notification }).await
    }

    /// Reads from the peer's memory. See [`Channel::read`](crate::Channel::read).
    ///
    /// # Cancel safety
    ///
    /// Once accepted, the read goes on without the future.
    pub async fn read(
        &self,
        parts: Parts,
        source: &RemoteHandle,
        offset: u64,
    ) -> Result<Parts, Failed<Parts>> {
        self.complete(parts, Action::Read { source: *source, offset }).await
    }

    /// What the peer needs to read or write `region`, as
    /// [`Channel::handle_for_peer`](crate::Channel::handle_for_peer) gives it. Cancel safe.
    pub async fn handle_for_peer(&self, region: &Region) -> Result<RemoteHandle, Error> {
        let region = region.share().ok_or(cause::REGION_CLOSED.at(Step::UseMemory))?;
        self.with_service(Step::UseMemory, move |service, _| {
            service.channel.as_ref().map(|channel| channel.handle_for_peer(&region))
        })
        .await?
    }

    /// Gives the peer the handles of `regions`, and returns those that the peer gives. See
    /// [`AsyncChannel::exchange_handles`](crate::aio::AsyncChannel::exchange_handles), which the
    /// peer may use instead.
    ///
    /// # Cancel safety
    ///
    /// None: if the future is dropped, drop the channel too.
    pub async fn exchange_handles(
        &self,
        regions: &[&Region],
        pool: &Pool,
    ) -> Result<Vec<RemoteHandle>, Error> {
        let mut own = Vec::new();
        for region in regions {
            own.push(self.handle_for_peer(region).await?);
        }
        let (outgoing, incoming) = RemoteHandle::buffers_to_exchange(&own, pool)?;
        self.post_receive(incoming)?;
        self.send(outgoing).await?;
        RemoteHandle::decode_list(&self.receive().await?)
    }

    /// Delivers every message that was accepted, and then closes. A future that still waits for a
    /// place was not accepted, and fails. If several call this, the first timeout counts.
    ///
    /// # Errors
    ///
    /// Those of [`AsyncChannel::close`](crate::aio::AsyncChannel::close): some messages may not
    /// have arrived.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the close goes on without the future.
    pub async fn close(&self, timeout: Duration) -> Result<(), Error> {
        self.0.begin_close(timeout);
        self.closed().await
    }

    /// [`close`](Self::close) for a thread that blocks.
    pub fn blocking_close(&self, timeout: Duration) -> Result<(), Error> {
        self.0.transport.block_on(self.close(timeout))
    }

    /// Closes at once. What is in flight may be lost.
    pub fn abort(&self) {
        self.0.wish(Wish::Abort);
    }

    /// Waits for the channel's end, and gives its cause. Cancel safe.
    pub async fn closed(&self) -> Result<(), Error> {
        self.0.shared.until(PHASE, |state| state.end).await
    }
}
