//! A channel's operations, as futures.

use std::cell::RefMut;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::dispatcher::{ChannelSlot, Dispatcher, NO_TOKEN};
use super::operation::Operation;
use super::wait_queue::WaitQueue;
use crate::error::cause;
use crate::memory::{Payload, Value};
use crate::{
    Buffer, Channel, Counters, Error, ErrorKind, Parts, Pool, ReceivePool, Refused, RemoteHandle,
    Step, Transport,
};

/// An open channel. Several futures of one thread can use it at a time. Dropping it aborts it,
/// unless [`close`](Self::close) has begun.
///
/// # Order
///
/// Sends, feeds, writes and reads are posted in the order in which their futures are first polled,
/// also when they have to wait for room. So are the calls of
/// [`receive_parts`](Self::receive_parts) among themselves. A waiting future that is dropped gives
/// up its position. One that is kept but no longer polled holds up those behind it.
#[derive(derive_more::Debug)]
#[debug("AsyncChannel({:?} to {:?})", self.channel.id(), self.peer())]
pub struct AsyncChannel<T: Transport> {
    pub(super) channel: T::Channel,
    pub(super) dispatcher: Rc<Dispatcher<T>>,
    key: usize,
    /// The futures that wait for room in each queue.
    send_waiters: WaitQueue,
    receive_waiters: WaitQueue,
}

/// Calls `post`, unless earlier futures wait for room: then the queue is full for this one too.
#[inline(always)]
fn post_in_turn<V>(
    queue: &WaitQueue,
    value: V,
    post: impl FnOnce(V) -> Result<(), Refused<V>>,
) -> Result<(), Refused<V>> {
    if queue.is_occupied() {
        std::hint::cold_path();
        return Err(Refused::new(value, cause::QUEUE_FULL.at(Step::Send)));
    }
    post(value)
}

impl<T: Transport> AsyncChannel<T> {
    /// Wraps the channel that `open` makes with the given context.
    pub(super) fn open(
        dispatcher: &Rc<Dispatcher<T>>,
        open: impl FnOnce(u64) -> Result<T::Channel, Error>,
    ) -> Result<Self, Error> {
        let key = dispatcher.state.borrow().channels.vacant_key();
        let channel = open(key as u64)?;
        dispatcher.state.borrow_mut().channels.insert(ChannelSlot::default());
        let (send_waiters, receive_waiters) = Default::default();
        Ok(Self { channel, dispatcher: dispatcher.clone(), key, send_waiters, receive_waiters })
    }

    #[inline(always)]
    pub(super) fn slot(&self) -> RefMut<'_, ChannelSlot> {
        RefMut::map(self.dispatcher.state.borrow_mut(), |state| &mut state.channels[self.key])
    }

    /// Waits until `outcome` gives something.
    async fn until<R>(&self, outcome: impl Fn(&mut ChannelSlot) -> Option<R>) -> R {
        poll_fn(|cx| {
            let mut slot = self.slot();
            outcome(&mut slot).map_or_else(|| slot.waiters.add(cx), Poll::Ready)
        })
        .await
    }

    /// What `step` fails with on a channel that closed with `cause`.
    fn ended(&self, cause: Result<(), Error>, step: Step) -> Error {
        cause.err().unwrap_or_else(|| cause::CHANNEL_CLOSED.at(step).with_peer(self.peer()))
    }

    pub(super) async fn connected(&self) -> Result<(), Error> {
        let outcome =
            self.until(|slot| if slot.connected { Some(None) } else { slot.closed.map(Some) });
        outcome.await.map_or(Ok(()), |cause| Err(self.ended(cause, Step::Connect)))
    }

    /// The peer's address.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.channel.peer()
    }

    /// The peer's connect or accept data.
    pub fn peer_data(&self) -> Vec<u8> {
        self.channel.peer_data()
    }

    /// What the peer needs to read or write `region`, as [`Channel::handle_for_peer`] gives it.
    pub fn handle_for_peer(&self, region: &dyn crate::MemoryRegion) -> Result<RemoteHandle, Error> {
        self.channel.handle_for_peer(region)
    }

    /// This channel's traffic.
    pub fn counters(&self) -> Counters {
        self.channel.counters()
    }

    /// Follows a refusal: waits for its turn and for room, and posts again, as often as it takes.
    async fn post_when_room<V>(
        &self,
        queue: &WaitQueue,
        refused: Refused<V>,
        post: impl Fn(V) -> Result<(), Refused<V>>,
    ) -> Result<(), Refused<V>> {
        let must_queue = queue.is_occupied();
        let position = queue.join();
        let (mut first, mut value) = (Some(refused), None);
        if must_queue {
            value = first.take().map(|refused| refused.value);
            poll_fn(|cx| position.poll_turn(cx)).await;
        }
        poll_fn(|cx| match first.take().map_or_else(|| value.take().map_or(Ok(()), &post), Err) {
            Err(refused) if refused.error.kind() == ErrorKind::QueueFull => {
                value = Some(refused.value);
                self.slot().waiters.add(cx)
            }
            Err(mut refused) => {
                refused.error = self.explain(refused.error);
                Poll::Ready(Err(refused))
            }
            Ok(()) => Poll::Ready(Ok(())),
        })
        .await
    }

    pub(super) fn explain(&self, error: Error) -> Error {
        error.or_cause(self.slot().closed)
    }

    /// Sends the buffer's contents as one message, and gives the buffer back when the send has
    /// completed. It waits if the queue is full.
    ///
    /// A completed send does not say that the peer has the message. [`close`](Self::close) does.
    ///
    /// # Errors
    ///
    /// The error has the buffer, and [says](Refused::was_posted) whether the message may have
    /// reached the peer.
    ///
    /// - [`TooLong`](crate::ErrorKind::TooLong) if the message is over
    ///   [`Limits::message_size`](crate::Limits).
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the buffer is not from this transport,
    ///   or lacks the right.
    /// - The cause of the channel's end, such as [`PeerClosed`](crate::ErrorKind::PeerClosed), if it
    ///   has ended.
    ///
    /// # Cancel safety
    ///
    /// The message is sent whole or not at all, and the buffer returns to its pool.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # evfab_test_support::examples::connected(async |net, channel, peer, pool| {
    /// let mut buffer = pool.acquire().await;
    /// buffer.put_slice(b"event 1");
    /// let buffer = channel.send(buffer).await?;
    /// assert_eq!(&buffer[..], b"event 1");
    /// # Ok(()) });
    /// ```
    #[inline(always)]
    pub fn send(&self, buffer: Buffer) -> impl Future<Output = Result<Buffer, Refused<Buffer>>> {
        Operation::new(
            self,
            &self.send_waiters,
            buffer,
            #[inline(always)]
            |channel: &T::Channel, buffer, token| channel.send(buffer, token),
        )
    }

    /// Like [`send`](Self::send), also in its cancel safety, for several pieces of memory as one
    /// message.
    pub async fn send_parts(&self, parts: Parts) -> Result<Parts, Refused<Parts>> {
        Operation::new(self, &self.send_waiters, parts, T::Channel::send_parts).await
    }

    /// Sends one message, and returns as soon as it is accepted, which keeps many in flight. The
    /// buffer returns to its pool by itself.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send). [`flush`](Self::flush) reports a failure that comes later.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the message was not sent.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # evfab_test_support::examples::connected(async |net, channel, peer, pool| {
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
        let send = |buffer| self.channel.send(buffer, NO_TOKEN);
        if let Err(refused) = post_in_turn(&self.send_waiters, buffer, send) {
            self.post_when_room(&self.send_waiters, refused, send).await?;
        }
        self.slot().fed += 1;
        Ok(())
    }

    /// Like [`feed`](Self::feed), also in its cancel safety, for several pieces of memory as one
    /// message.
    pub async fn feed_parts(&self, parts: Parts) -> Result<(), Refused<Parts>> {
        let send = |parts| self.channel.send_parts(parts, NO_TOKEN);
        if let Err(refused) = post_in_turn(&self.send_waiters, parts, send) {
            self.post_when_room(&self.send_waiters, refused, send).await?;
        }
        self.slot().fed += 1;
        Ok(())
    }

    /// Waits until every fed message has completed. Cancel safe.
    pub async fn flush(&self) -> Result<(), Error> {
        let failure = self.until(|slot| (slot.fed == 0).then_some(slot.feed_failure)).await;
        failure.map_or(Ok(()), |error| Err(self.explain(error)))
    }

    /// Offers a buffer for one message, which [`receive`](Self::receive) will return. A message waits
    /// until a buffer is posted for it. One that is longer than its buffer ends the channel.
    ///
    /// # Errors
    ///
    /// The error has the buffer.
    ///
    /// - [`QueueFull`](crate::ErrorKind::QueueFull) if [`Limits::receive_depth`](crate::Limits)
    ///   buffers are posted already.
    /// - [`Closed`](crate::ErrorKind::Closed) if the channel is closing or has ended.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the buffer is not from this transport,
    ///   or lacks the right.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # evfab_test_support::examples::connected(async |net, channel, peer, pool| {
    /// peer.post_receive(pool.acquire().await)?;
    ///
    /// let mut buffer = pool.acquire().await;
    /// buffer.put_slice(b"event 1");
    /// channel.send(buffer).await?;
    ///
    /// assert_eq!(&peer.receive().await?[..], b"event 1");
    /// # Ok(()) });
    /// ```
    #[inline]
    pub fn post_receive(&self, buffer: Buffer) -> Result<(), Refused<Buffer>> {
        self.channel.receive(buffer, NO_TOKEN)
    }

    /// Like [`post_receive`](Self::post_receive), for pieces of memory that one message fills in
    /// order. [`next_parts`](Self::next_parts) returns them.
    pub fn post_receive_parts(&self, parts: Parts) -> Result<(), Refused<Parts>> {
        self.channel.receive_parts(parts, NO_TOKEN)
    }

    /// Keeps receives posted from `pool`. Messages that nobody takes from
    /// [`receive`](Self::receive) keep their buffers, so read every channel that shares a pool.
    pub fn receive_from(&self, pool: &ReceivePool) -> Result<(), Error> {
        self.channel.receive_from(pool)
    }

    /// Waits for the next message. It arrives in a buffer from [`post_receive`](Self::post_receive)
    /// or [`receive_from`](Self::receive_from), so call one of those first.
    ///
    /// # Errors
    ///
    /// After the last message, the cause of the channel's end:
    ///
    /// - [`PeerClosed`](crate::ErrorKind::PeerClosed) if the peer has closed it, or has died.
    /// - [`Truncated`](crate::ErrorKind::Truncated) if a message was longer than its buffer.
    /// - [`Closed`](crate::ErrorKind::Closed) or [`Aborted`](crate::ErrorKind::Aborted) if this side
    ///   ended it.
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the next message is in parts; it then
    /// stays for [`next_parts`](Self::next_parts).
    ///
    /// # Cancel safety
    ///
    /// No message is lost if the future is dropped.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # evfab_test_support::examples::connected(async |net, channel, peer, pool| {
    /// peer.post_receive(pool.acquire().await)?;
    ///
    /// let mut buffer = pool.acquire().await;
    /// buffer.put_slice(b"event 1");
    /// channel.send(buffer).await?;
    ///
    /// assert_eq!(&peer.receive().await?[..], b"event 1");
    /// drop(channel);
    /// assert_eq!(peer.receive().await.unwrap_err().kind(), evfab::ErrorKind::PeerClosed);
    /// # Ok(()) });
    /// ```
    #[inline(always)]
    pub fn receive(&self) -> impl Future<Output = Result<Buffer, Error>> {
        poll_fn(
            #[inline(always)]
            |cx| self.poll_receive(cx),
        )
    }

    #[inline(always)]
    pub(super) fn poll_receive(&self, cx: &Context<'_>) -> Poll<Result<Buffer, Error>> {
        let mut slot = self.slot();
        if let Some(message) = slot.first_message.take() {
            return Poll::Ready(Ok(message));
        }
        if slot.messages.values.is_empty() && slot.closed.is_none() {
            return slot.messages.waiters.add(cx);
        }
        drop(slot);
        self.poll_next_message(cx)
    }

    #[inline(never)]
    fn poll_next_message<V: Payload>(&self, cx: &Context<'_>) -> Poll<Result<V, Error>> {
        let mut slot = self.slot();
        let first = slot.first_message.take().map(Value::Buffer);
        let next = first.or_else(|| slot.messages.values.pop_front_if(|next| next.suits::<V>()));
        Poll::Ready(match (next.and_then(V::from_value), slot.closed) {
            (Some(message), _) => Ok(message),
            _ if !slot.messages.values.is_empty() => {
                Err(cause::MESSAGE_IN_PARTS.at(Step::Receive).with_peer(self.peer()))
            }
            (None, Some(cause)) => Err(self.ended(cause, Step::Receive)),
            (None, None) => return slot.messages.waiters.add(cx),
        })
    }

    /// Like [`receive`](Self::receive), also in its cancel safety, for a message in a buffer or in
    /// parts from [`post_receive_parts`](Self::post_receive_parts).
    pub async fn next_parts(&self) -> Result<Parts, Error> {
        poll_fn(|cx| self.poll_next_message(cx)).await
    }

    /// Receives one message into these parts, behind the receives that are posted already.
    ///
    /// Not cancel safe: once posted, the parts take a message, which is then dropped. Where the
    /// future may be dropped, use [`post_receive_parts`](Self::post_receive_parts) instead.
    pub async fn receive_parts(&self, parts: Parts) -> Result<Parts, Refused<Parts>> {
        Operation::new(self, &self.receive_waiters, parts, T::Channel::receive_parts).await
    }

    /// Gives the peer the handles of `regions`, and returns those that the peer gives. Both sides
    /// call it as the first thing on a new channel; either may give none. It takes two buffers of
    /// `pool`, which need at most 7 bytes and 26 for each handle.
    ///
    /// Unlike connect data, this carries any number of handles up to
    /// [`RemoteHandle::MAX_IN_LIST`], and each has the key for this channel's adapter.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if a region has no remote right.
    /// - [`RemoteAccess`](crate::ErrorKind::RemoteAccess) if the peer's first message is no list.
    /// - [`TooLong`](crate::ErrorKind::TooLong) or [`Exhausted`](crate::ErrorKind::Exhausted) if the
    ///   pool's buffers are too small, or not free.
    /// - The cause of the channel's end.
    ///
    /// # Cancel safety
    ///
    /// None: if the future is dropped, drop the channel too.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # evfab_test_support::examples::connected(async |net, channel, peer, pool| {
    /// use evfab::{Access, SharedMemory};
    ///
    /// let ring = net.transport().register_shared(&SharedMemory::allocate(4096)?, Access::REMOTE)?;
    /// let head = net.transport().register_shared(&SharedMemory::allocate(8)?, Access::REMOTE)?;
    /// let regions = [&ring, &head];
    /// let both = (channel.exchange_handles(&regions, &pool), peer.exchange_handles(&[], &pool));
    /// let (_, handles) = evfab::aio::try_join(both.0, both.1).await?;
    /// assert_eq!((handles[0].size(), handles[1].size()), (4096, 8));
    /// # Ok(()) });
    /// ```
    pub async fn exchange_handles(
        &self,
        regions: &[&T::Region],
        pool: &Pool,
    ) -> Result<Vec<RemoteHandle>, Error> {
        let own: Result<Vec<_>, _> = regions.iter().map(|it| self.handle_for_peer(*it)).collect();
        let (outgoing, incoming) = RemoteHandle::buffers_to_exchange(&own?, pool)?;
        self.post_receive(incoming).map_err(|refused| self.explain(refused.error))?;
        self.send(outgoing).await?;
        RemoteHandle::decode_list(&self.receive().await?)
    }

    /// Writes to the peer's memory, and ends when the data is there. See [`Channel::write`].
    ///
    /// Cancel safety: once posted, the write goes on without the future.
    pub async fn write(
        &self,
        parts: Parts,
        target: &RemoteHandle,
        offset: u64,
        notification: Option<u32>,
    ) -> Result<Parts, Refused<Parts>> {
        let write = |channel: &T::Channel, parts, token| {
            channel.write(parts, target, offset, notification, token)
        };
        Operation::new(self, &self.send_waiters, parts, write).await
    }

    /// Reads from the peer's memory. See [`Channel::read`].
    ///
    /// Cancel safety: once posted, the read goes on without the future.
    pub async fn read(
        &self,
        parts: Parts,
        source: &RemoteHandle,
        offset: u64,
    ) -> Result<Parts, Refused<Parts>> {
        let read = |channel: &T::Channel, parts, token| channel.read(parts, source, offset, token);
        Operation::new(self, &self.send_waiters, parts, read).await
    }

    /// Delivers every message that was accepted, and then closes. A future that still waits for room
    /// was not accepted, and fails.
    ///
    /// # Errors
    ///
    /// An error means that some messages may not have arrived:
    ///
    /// - [`TimedOut`](crate::ErrorKind::TimedOut) if `timeout` passed first, such as when the peer
    ///   posts no receives.
    /// - [`PeerClosed`](crate::ErrorKind::PeerClosed) if the peer left first.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the close goes on without the future.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # evfab_test_support::examples::connected(async |net, channel, peer, pool| {
    /// peer.post_receive(pool.acquire().await)?;
    /// channel.feed(pool.acquire().await).await?;
    /// channel.close(std::time::Duration::from_secs(5)).await?;
    /// assert!(peer.receive().await.is_ok());
    /// # Ok(()) });
    /// ```
    pub async fn close(&self, timeout: Duration) -> Result<(), Error> {
        self.channel.close(timeout);
        self.closed().await
    }

    /// Closes at once. What is in flight may be lost.
    pub fn abort(&self) {
        self.channel.abort();
    }

    /// Waits for the channel's end, and gives its cause. Cancel safe.
    pub async fn closed(&self) -> Result<(), Error> {
        self.until(|slot| slot.closed).await
    }
}

impl<T: Transport> Drop for AsyncChannel<T> {
    fn drop(&mut self) {
        let channels = &mut self.dispatcher.state.borrow_mut().channels;
        if channels[self.key].closed.is_some() {
            channels.remove(self.key);
        } else {
            channels[self.key].orphaned = true;
            channels[self.key].messages.values.clear();
            channels[self.key].first_message = None;
        }
    }
}
