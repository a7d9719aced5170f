use std::cell::RefMut;
use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Poll, ready};
use std::time::Duration;

use super::hub::{ChannelSlot, Hub, NO_TICKET, Ticket};
use super::line::Line;
use crate::error::cause;
use crate::{
    Buffer, Channel, Completion, Counters, Error, ErrorKind, EventKind, Parts, ReceivePool,
    Refused, RemoteHandle, Step, Transport,
};

/// An open channel. Several futures of one thread can use it at a time. Dropping it aborts it,
/// unless [`close`](Self::close) has begun.
///
/// # Order
///
/// Sends, feeds, writes and reads are posted in the order in which their futures are first polled,
/// also when they have to wait for room. So are the calls of
/// [`receive_parts`](Self::receive_parts) among themselves. A waiting future that is dropped gives
/// up its place. One that is kept but no longer polled holds up those behind it.
pub struct AsyncChannel<T: Transport> {
    channel: T::Channel,
    hub: Rc<Hub<T>>,
    key: usize,
    /// The futures that wait for room in each queue.
    send_line: Line,
    receive_line: Line,
}

/// Calls `post`, unless earlier futures wait for room: then the queue is full for this one too.
#[inline(always)]
fn post_in_turn<V>(
    line: &Line,
    value: V,
    post: impl FnOnce(V) -> Result<(), Refused<V>>,
) -> Result<(), Refused<V>> {
    if line.is_occupied() {
        std::hint::cold_path();
        return Err(Refused::new(value, cause::QUEUE_FULL.at(Step::Send)));
    }
    post(value)
}

impl<T: Transport> AsyncChannel<T> {
    /// Wraps the channel that `open` makes with the given context.
    pub(super) fn open(
        hub: &Rc<Hub<T>>,
        open: impl FnOnce(u64) -> Result<T::Channel, Error>,
    ) -> Result<Self, Error> {
        let key = hub.state.borrow().channels.vacant_key();
        let channel = open(key as u64)?;
        hub.state.borrow_mut().channels.insert(ChannelSlot::default());
        let (send_line, receive_line) = Default::default();
        Ok(Self { channel, hub: hub.clone(), key, send_line, receive_line })
    }

    fn slot(&self) -> RefMut<'_, ChannelSlot> {
        RefMut::map(self.hub.state.borrow_mut(), |state| &mut state.channels[self.key])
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
    async fn persist<V>(
        &self,
        line: &Line,
        refused: Refused<V>,
        post: impl Fn(V) -> Result<(), Refused<V>>,
    ) -> Result<(), Refused<V>> {
        let must_queue = line.is_occupied();
        let place = line.join();
        let (mut first, mut value) = (Some(refused), None);
        if must_queue {
            value = first.take().map(|refused| refused.value);
            poll_fn(|cx| place.poll_turn(cx)).await;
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

    /// Puts the channel's cause, where it is known, in place of a bare "closed" or "cancelled".
    fn explain(&self, error: Error) -> Error {
        match (error.kind(), self.slot().closed) {
            (ErrorKind::Closed | ErrorKind::Cancelled, Some(Err(cause))) => cause,
            _ => error,
        }
    }

    /// Posts `value` with a ticket as its token, and waits for the completion.
    async fn complete<V>(
        &self,
        line: &Line,
        value: V,
        post: impl Fn(V, u64) -> Result<(), Refused<V>>,
        unwrap: impl Fn(EventKind) -> Option<Completion<V>>,
    ) -> Result<V, Refused<V>> {
        let ticket = Ticket::new(&self.hub);
        if let Err(refused) = post_in_turn(line, value, |value| post(value, ticket.number())) {
            self.persist(line, refused, |value| post(value, ticket.number())).await?;
        }
        let mut ticket = ticket.issued();
        poll_fn(|cx| {
            let done = unwrap(ready!(ticket.poll(cx)));
            let done = done.expect("a transport returns each token with its own operation");
            Poll::Ready(match done.result {
                Ok(()) => Ok(done.buffer),
                Err(error) => Err(Refused::new(done.buffer, self.explain(error))),
            })
        })
        .await
    }

    /// Sends one message, and gives the buffer back when the send has completed.
    ///
    /// Cancel safety: the message is sent whole or not at all, and the buffer returns to its pool.
    pub async fn send(&self, buffer: Buffer) -> Result<Buffer, Refused<Buffer>> {
        let sent = |kind| if let EventKind::Sent(done) = kind { Some(done) } else { None };
        let send = |buffer, token| self.channel.send(buffer, token);
        self.complete(&self.send_line, buffer, send, sent).await
    }

    /// Like [`send`](Self::send), for several pieces of memory as one message.
    pub async fn send_parts(&self, parts: Parts) -> Result<Parts, Refused<Parts>> {
        let send = |parts, token| self.channel.send_parts(parts, token);
        self.complete(&self.send_line, parts, send, with_parts).await
    }

    /// Sends one message, and returns as soon as it is accepted, which keeps many in flight. The
    /// buffer returns to its pool by itself. [`flush`](Self::flush) reports a later failure.
    ///
    /// Cancel safety: if the future is dropped, the message was not sent.
    pub async fn feed(&self, buffer: Buffer) -> Result<(), Refused<Buffer>> {
        let send = |buffer| self.channel.send(buffer, NO_TICKET);
        if let Err(refused) = post_in_turn(&self.send_line, buffer, send) {
            self.persist(&self.send_line, refused, send).await?;
        }
        self.slot().fed += 1;
        Ok(())
    }

    /// Like [`feed`](Self::feed), for several pieces of memory as one message.
    pub async fn feed_parts(&self, parts: Parts) -> Result<(), Refused<Parts>> {
        let send = |parts| self.channel.send_parts(parts, NO_TICKET);
        if let Err(refused) = post_in_turn(&self.send_line, parts, send) {
            self.persist(&self.send_line, refused, send).await?;
        }
        self.slot().fed += 1;
        Ok(())
    }

    /// Waits until every fed message has completed. Cancel safe.
    pub async fn flush(&self) -> Result<(), Error> {
        let failure = self.until(|slot| (slot.fed == 0).then_some(slot.feed_failure)).await;
        failure.map_or(Ok(()), |error| Err(self.explain(error)))
    }

    /// Offers a buffer for a message that [`receive`](Self::receive) will return.
    #[inline]
    pub fn post_receive(&self, buffer: Buffer) -> Result<(), Refused<Buffer>> {
        self.channel.receive(buffer, NO_TICKET)
    }

    /// Keeps receives posted from `pool`. Messages that nobody takes from
    /// [`receive`](Self::receive) keep their buffers, so read every channel that shares a pool.
    pub fn receive_from(&self, pool: &ReceivePool) -> Result<(), Error> {
        self.channel.receive_from(pool)
    }

    /// The next message, in a buffer from [`post_receive`](Self::post_receive) or
    /// [`receive_from`](Self::receive_from). After the last one, the cause of the channel's end.
    ///
    /// Cancel safe: no message is lost.
    pub async fn receive(&self) -> Result<Buffer, Error> {
        poll_fn(|cx| {
            let mut slot = self.slot();
            match (slot.messages.values.pop_front(), &slot.closed) {
                (Some(message), _) => Poll::Ready(Ok(message)),
                (None, Some(cause)) => Poll::Ready(Err(self.ended(*cause, Step::Receive))),
                (None, None) => slot.messages.waiters.add(cx),
            }
        })
        .await
    }

    /// Receives one message into these parts, behind the receives that are posted already.
    ///
    /// Not cancel safe: once posted, the parts take a message, which is then dropped.
    pub async fn receive_parts(&self, parts: Parts) -> Result<Parts, Refused<Parts>> {
        let receive = |parts, token| self.channel.receive_parts(parts, token);
        self.complete(&self.receive_line, parts, receive, with_parts).await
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
        let write = |parts, token| self.channel.write(parts, target, offset, notification, token);
        self.complete(&self.send_line, parts, write, with_parts).await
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
        let read = |parts, token| self.channel.read(parts, source, offset, token);
        self.complete(&self.send_line, parts, read, with_parts).await
    }

    /// Delivers what was accepted, then closes. See [`Channel::close`]. A future that still waits
    /// for room was not accepted, and fails.
    ///
    /// Cancel safety: once polled, the close goes on without the future.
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

fn with_parts(kind: EventKind) -> Option<Completion<Parts>> {
    match kind {
        EventKind::SentParts(done)
        | EventKind::ReceivedParts(done)
        | EventKind::Written(done)
        | EventKind::Read(done) => Some(done),
        _ => None,
    }
}

impl<T: Transport> Drop for AsyncChannel<T> {
    fn drop(&mut self) {
        let channels = &mut self.hub.state.borrow_mut().channels;
        if channels[self.key].closed.is_some() {
            channels.remove(self.key);
        } else {
            channels[self.key].orphaned = true;
            channels[self.key].messages.values.clear();
        }
    }
}

impl<T: Transport> fmt::Debug for AsyncChannel<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AsyncChannel({:?} to {:?})", self.channel.id(), self.peer())
    }
}
