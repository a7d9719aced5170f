//! Sending on a link from any thread.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::{BufMut, Bytes};
use evfab_api::handle::service::Waiter;
use evfab_api::provider::Cause;
use evfab_api::{ErrorKind, Parts, Refused, Step};
use futures_sink::Sink;

use super::outbox::{ANY_ROOM, Frame, Outbox, PROGRESS, ROOM, State, Wish};
use super::owner::Owner;
use crate::link::{LinkError, PREFIX, SendError};

static TOO_MANY_PARTS: Cause = Cause::lasting(
    ErrorKind::TooLong,
    "the message has too many parts, as a link needs one for its header",
    "Join some of them",
);

/// The sending side of a link, for any thread. Clones share it, and keep the link open.
///
/// Messages go out in the order in which their futures are first polled. A message is *accepted*
/// once it is in the link's queue, where as many wait for credit as the link has credits of its
/// own. Only a finish confirms that the peer has had them. If only senders are left of a link or a mesh,
/// a message from the peer fails the link.
#[derive(Clone, derive_more::Debug)]
#[debug("LinkSender")]
pub struct LinkSender {
    pub(super) outbox: Arc<Outbox>,
    pub(super) owner: Arc<Owner>,
    /// A mesh finishes its links itself.
    pub(super) is_of_mesh: bool,
}

/// A flush that has begun: its place, and the frames that it waits for.
pub(super) type Flush = Option<(Waiter<State>, u64)>;

impl LinkSender {
    /// The longest message that the peer takes. One that is pushed must be 4 bytes shorter than
    /// this, and than this end's own message size.
    pub fn max_message(&self) -> usize {
        self.outbox.message_limit
    }

    /// Sends a buffer, or up to three parts, as one message without a copy. `tag` reaches the peer
    /// beside it. It waits while the queue is full, and returns once the message is accepted.
    ///
    /// # Errors
    ///
    /// The message was not posted, and the error has it.
    ///
    /// - [`SendError::TooLong`] if it is over [`max_message`](Self::max_message).
    /// - [`SendError::Channel`] if its memory is not registered with this transport.
    /// - [`SendError::Ended`] or [`SendError::Failed`] if the link takes no more messages.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the message was not sent.
    pub async fn send(
        &self,
        message: impl Into<Parts>,
        tag: u64,
    ) -> Result<(), Refused<Parts, SendError>> {
        let parts = message.into();
        if let Err(error) = self.check(&parts) {
            return Err(Refused::new(parts, error));
        }
        let (mut parts, mut waiter) = (Some(parts), Waiter::new(ROOM));
        poll_fn(|cx| {
            waiter.poll(&self.outbox.shared, cx, |state, is_first| {
                if let Some(error) = state.refusal() {
                    return Some(Err(Refused::new(parts.take()?, error)));
                }
                let has_room = is_first && state.accepted - state.posted < self.outbox.capacity;
                let parts = parts.take_if(|_| has_room)?;
                state.seal_batch();
                state.add(Frame { parts, tag: Some(tag) });
                state.wake(Some(self.outbox.waker.clone()));
                Some(Ok(()))
            })
        })
        .await
    }

    /// [`send`](Self::send) for a thread that blocks.
    pub fn blocking_send(
        &self,
        message: impl Into<Parts>,
        tag: u64,
    ) -> Result<(), Refused<Parts, SendError>> {
        self.owner.transport.block_on(self.send(message, tag))
    }

    fn check(&self, parts: &Parts) -> Result<(), SendError> {
        let (len, limit) = (parts.total_len(), self.outbox.message_limit);
        if len > limit {
            return Err(SendError::TooLong { len, limit });
        }
        if parts.len() >= self.owner.transport.info().limits.parts {
            return Err(SendError::Channel(TOO_MANY_PARTS.at(Step::Send)));
        }
        self.owner.transport.check_send(parts).map_err(SendError::Channel)
    }

    /// Copies a small message into a batch, which goes out when it is full, at a
    /// [`flush`](Self::flush), or after the link's `flush_after`. It waits while all batches are full.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send), and [`SendError::NoBatching`] if the link has no batch buffers.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the message was not sent.
    pub async fn push(&self, message: &[u8]) -> Result<(), SendError> {
        let mut waiter = Waiter::new(ROOM);
        poll_fn(|cx| self.poll_push(&mut waiter, cx, message, message.len()).map_ok(drop)).await
    }

    /// [`push`](Self::push) for a thread that blocks.
    pub fn blocking_push(&self, message: &[u8]) -> Result<(), SendError> {
        self.owner.transport.block_on(self.push(message))
    }

    /// Like [`push`](Self::push), but fails with [`SendError::Stalled`] if that would wait.
    pub fn try_push(&self, message: &[u8]) -> Result<(), SendError> {
        let cx = &Context::from_waker(Waker::noop());
        match self.poll_push(&mut Waiter::new(ROOM), cx, message, message.len()) {
            Poll::Ready(pushed) => pushed.map(drop),
            Poll::Pending => Err(SendError::Stalled),
        }
    }

    /// Pushes as much of `bytes` as fits the batch, but no less than `least`. Returns how much.
    pub(super) fn poll_push(
        &self,
        waiter: &mut Waiter<State>,
        cx: &Context<'_>,
        bytes: &[u8],
        least: usize,
    ) -> Poll<Result<usize, SendError>> {
        let Outbox { shared, waker, batches, on_free_batch, batch_limit, .. } = &*self.outbox;
        let batches = batches.as_ref().ok_or(SendError::NoBatching)?;
        let needed = least.saturating_add(PREFIX);
        if needed > *batch_limit {
            let limit = batch_limit.saturating_sub(PREFIX);
            return Poll::Ready(Err(SendError::TooLong { len: least, limit }));
        }
        let skips_line = waiter.topic() == ANY_ROOM;
        waiter.poll(shared, cx, |state, is_first| {
            if let Some(error) = state.refusal() {
                return Some(Err(error));
            }
            if !is_first && !skips_line {
                return None;
            }
            if state.batch.as_ref().is_none_or(|(batch, _)| batch_limit - batch.len() < needed) {
                let was_sealed = state.seal_batch();
                if let Poll::Ready(batch) =
                    batches.poll_take(&mut Context::from_waker(on_free_batch))
                {
                    state.batch = Some((batch, None));
                }
                let has_news = was_sealed || state.batch.is_some();
                state.wake(has_news.then(|| waker.clone()));
            }
            let (batch, _) = state.batch.as_mut()?;
            let len = bytes.len().min(batch_limit - batch.len() - PREFIX);
            batch.put_u32_le(len as u32);
            batch.put_slice(&bytes[..len]);
            Some(Ok(len))
        })
    }

    /// Sends the batch now, and waits until the transport has taken all that was accepted before.
    /// That needs the peer's credit, but does not say that the peer has the messages.
    ///
    /// # Errors
    ///
    /// The cause for which the link has failed.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the batch goes out without the future.
    pub async fn flush(&self) -> Result<(), LinkError> {
        let mut flush = None;
        poll_fn(|cx| self.poll_flush(&mut flush, cx)).await
    }

    pub(super) fn poll_flush(
        &self,
        flush: &mut Flush,
        cx: &Context<'_>,
    ) -> Poll<Result<(), LinkError>> {
        let Outbox { shared, waker, .. } = &*self.outbox;
        let (waiter, frames) = flush.get_or_insert_with(|| {
            let mut state = shared.lock();
            if state.seal_batch() {
                state.wake(Some(waker.clone()));
            }
            (Waiter::new(PROGRESS), state.accepted)
        });
        let flushed = waiter
            .poll(shared, cx, |state, _| state.end.or((state.posted >= *frames).then_some(Ok(()))));
        flush.take_if(|_| flushed.is_ready());
        flushed
    }

    /// Waits for the link's end. `Ok` means that it has finished, and so that all messages have
    /// arrived, in both directions. Cancel safe.
    pub async fn closed(&self) -> Result<(), LinkError> {
        self.outbox.shared.until(PROGRESS, |state| state.end).await
    }

    /// [`push`](Self::push) and [`flush`](Self::flush) as a sink. Closing the sink finishes the
    /// link; on a link of a mesh it only flushes.
    pub fn sink(&self) -> LinkSink {
        let (room, end) = (Waiter::new(ANY_ROOM), Waiter::new(PROGRESS));
        LinkSink { sender: self.clone(), held: None, room, flush: None, end }
    }
}

/// The sink of [`LinkSender::sink`]. It holds one message while the link's batches are full, so
/// flush or close it before you drop it. Its messages keep their order, but may pass futures that wait.
#[derive(Debug)]
#[must_use = "sinks do nothing unless they are polled"]
pub struct LinkSink {
    sender: LinkSender,
    held: Option<Bytes>,
    room: Waiter<State>,
    flush: Flush,
    end: Waiter<State>,
}

impl Sink<Bytes> for LinkSink {
    type Error = SendError;

    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), SendError>> {
        let Self { sender, held, room, .. } = &mut *self;
        let Some(message) = held else { return Poll::Ready(Ok(())) };
        let pushed = ready!(sender.poll_push(room, cx, message, message.len()));
        *held = None;
        Poll::Ready(pushed.map(drop))
    }

    fn start_send(mut self: Pin<&mut Self>, message: Bytes) -> Result<(), SendError> {
        assert!(self.held.is_none(), "start_send needs a poll_ready that succeeded");
        self.flush = None;
        match self.sender.try_push(&message) {
            Err(SendError::Stalled) => self.held = Some(message),
            pushed => pushed?,
        }
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), SendError>> {
        ready!(self.as_mut().poll_ready(cx))?;
        let Self { sender, flush, .. } = &mut *self;
        sender.poll_flush(flush, cx).map_err(SendError::Failed)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), SendError>> {
        if self.sender.is_of_mesh {
            return self.poll_flush(cx);
        }
        ready!(self.as_mut().poll_ready(cx))?;
        let Self { sender, end, .. } = &mut *self;
        sender.outbox.wish(Wish::Finish);
        end.poll(&sender.outbox.shared, cx, |state, _| state.end).map_err(SendError::Failed)
    }
}
