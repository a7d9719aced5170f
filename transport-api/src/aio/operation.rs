//! The future of an operation that ends in a completion.
//!
//! It is written by hand, as nested `async` functions move its buffer at every level.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::AsyncChannel;
use super::dispatcher::NO_TOKEN;
use super::wait_queue::{Position, WaitQueue};
use crate::{Buffer, Completion, Error, ErrorKind, EventKind, Parts, Refused, Transport};

/// [`Buffer`] or [`Parts`].
pub(super) trait Posted: Sized + Unpin {
    /// The completion in an event of this type of memory.
    fn completion(kind: EventKind) -> Option<Completion<Self>>;

    /// The short way for a plain send that went well.
    fn take_sent<T: Transport>(_: &AsyncChannel<T>, _token: u64) -> Option<Self> {
        None
    }
}

impl Posted for Buffer {
    fn completion(kind: EventKind) -> Option<Completion<Self>> {
        if let EventKind::Sent(done) = kind { Some(done) } else { None }
    }

    #[inline(always)]
    fn take_sent<T: Transport>(channel: &AsyncChannel<T>, token: u64) -> Option<Self> {
        channel.dispatcher.state.borrow_mut().ops.take_sent(token)
    }
}

impl Posted for Parts {
    fn completion(kind: EventKind) -> Option<Completion<Self>> {
        match kind {
            EventKind::SentParts(done)
            | EventKind::ReceivedParts(done)
            | EventKind::Written(done)
            | EventKind::Read(done) => Some(done),
            _ => None,
        }
    }
}

/// Posts `value` in its turn once there is room, and waits for the completion.
pub(super) struct Operation<'a, T: Transport, V, P> {
    channel: &'a AsyncChannel<T>,
    queue: &'a WaitQueue,
    post: P,
    /// Until it is posted.
    value: Option<V>,
    position: Option<Position<'a>>,
    /// From then until its completion is taken.
    token: u64,
}

impl<'a, T, V, P> Operation<'a, T, V, P>
where
    T: Transport,
    V: Posted,
    P: Fn(&T::Channel, V, u64) -> Result<(), Refused<V>> + Unpin,
{
    #[inline(always)]
    pub(super) fn new(
        channel: &'a AsyncChannel<T>,
        queue: &'a WaitQueue,
        value: V,
        post: P,
    ) -> Self {
        Self { channel, queue, post, value: Some(value), position: None, token: NO_TOKEN }
    }

    #[inline(always)]
    fn post(&mut self, value: V, cx: &Context<'_>) -> Poll<Result<V, Refused<V>>> {
        self.token = self.channel.dispatcher.state.borrow_mut().ops.add(Some(cx.waker().clone()));
        match (self.post)(&self.channel.channel, value, self.token) {
            Ok(()) => Poll::Pending,
            Err(refused) => self.on_refused(refused, cx),
        }
    }

    #[cold]
    #[inline(never)]
    fn post_in_turn(&mut self, cx: &Context<'_>) -> Poll<Result<V, Refused<V>>> {
        ready!(self.position.get_or_insert_with(|| self.queue.join()).poll_turn(cx));
        let polled = self.value.take().map_or(Poll::Pending, |value| self.post(value, cx));
        self.position.take_if(|_| self.value.is_none());
        polled
    }

    #[cold]
    #[inline(never)]
    fn on_refused(&mut self, refused: Refused<V>, cx: &Context<'_>) -> Poll<Result<V, Refused<V>>> {
        let token = std::mem::replace(&mut self.token, NO_TOKEN);
        self.channel.dispatcher.abandon(token, false);
        if refused.error.kind() != ErrorKind::QueueFull {
            return Poll::Ready(Err(self.failed(refused.value, refused.error)));
        }
        self.value = Some(refused.value);
        self.position.get_or_insert_with(|| self.queue.join());
        self.channel.slot().waiters.add(cx)
    }

    #[inline(never)]
    fn poll_completion(&mut self, cx: &Context<'_>) -> Poll<Result<V, Refused<V>>> {
        assert!(self.token != NO_TOKEN, "a future was polled after it had ended");
        let kind = ready!(self.channel.dispatcher.state.borrow_mut().ops.poll(self.token, cx));
        self.token = NO_TOKEN;
        let done =
            V::completion(kind).expect("a transport returns each token with its own operation");
        Poll::Ready(match done.result {
            Ok(()) => Ok(done.buffer),
            Err(error) => Err(self.failed(done.buffer, error).posted()),
        })
    }

    fn failed(&self, value: V, error: Error) -> Refused<V> {
        Refused::new(value, self.channel.explain(error))
    }
}

impl<T, V, P> Future for Operation<'_, T, V, P>
where
    T: Transport,
    V: Posted,
    P: Fn(&T::Channel, V, u64) -> Result<(), Refused<V>> + Unpin,
{
    type Output = Result<V, Refused<V>>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if this.value.is_some() && this.queue.is_occupied() {
            return this.post_in_turn(cx);
        }
        if let Some(value) = this.value.take() {
            return this.post(value, cx);
        }
        let Some(value) = V::take_sent(this.channel, this.token) else {
            return this.poll_completion(cx);
        };
        this.token = NO_TOKEN;
        Poll::Ready(Ok(value))
    }
}

impl<T: Transport, V, P> Drop for Operation<'_, T, V, P> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.token != NO_TOKEN {
            self.channel.dispatcher.abandon(self.token, true);
        }
    }
}
