//! A channel and an acceptor of one thread, as streams and as a sink.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_core::Stream;
use futures_lite::stream;
use futures_sink::Sink;

use super::dispatcher::NO_TOKEN;
use super::{AsyncAcceptor, AsyncChannel};
use crate::{Buffer, Channel, Error, ErrorKind, Transport};

/// How long closing a sink may take to deliver what was accepted.
pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

impl<T: Transport> AsyncAcceptor<T> {
    /// [`accept_next`](Self::accept_next) as a stream, which ends after an error. Taking its next
    /// item is cancel safe, as the stream keeps the handshake.
    pub fn incoming(&self) -> impl Stream<Item = Result<AsyncChannel<T>, Error>> + Unpin {
        Box::pin(stream::unfold(Some(self), async |acceptor| {
            let next = acceptor?.accept_next().await;
            let rest = acceptor.filter(|_| next.is_ok());
            Some((next, rest))
        }))
    }
}

impl<T: Transport> AsyncChannel<T> {
    /// [`receive`](Self::receive) as a stream. Its last item is the error that ended the channel,
    /// unless this side has closed it gracefully. Taking its next item is cancel safe.
    pub fn messages(&self) -> impl Stream<Item = Result<Buffer, Error>> + Unpin {
        let mut has_ended = false;
        stream::poll_fn(move |cx| {
            if has_ended {
                return Poll::Ready(None);
            }
            let next = ready!(self.poll_receive(cx));
            has_ended = next.is_err();
            let is_closed = next.as_ref().is_err_and(|error| error.kind() == ErrorKind::Closed);
            let is_clean_end = is_closed && self.slot().closed == Some(Ok(()));
            Poll::Ready(Some(next).filter(|_| !is_clean_end))
        })
    }

    /// [`feed`](Self::feed) and [`flush`](Self::flush) as a sink. It holds one message while the
    /// queue is full, so flush or close it before you drop it. Its messages may pass futures that
    /// wait. Closing it closes the channel, with a timeout of 10 seconds.
    pub fn sink(&self) -> impl Sink<Buffer, Error = Error> + Unpin {
        ChannelSink { channel: self, held: None }
    }
}

/// It takes no place in line, as it keeps its message when its future is dropped.
struct ChannelSink<'a, T: Transport> {
    channel: &'a AsyncChannel<T>,
    held: Option<Buffer>,
}

impl<T: Transport> Sink<Buffer> for ChannelSink<'_, T> {
    type Error = Error;

    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if let Some(buffer) = self.held.take() {
            self.as_mut().start_send(buffer)?;
        }
        if self.held.is_some() { self.channel.slot().waiters.add(cx) } else { Poll::Ready(Ok(())) }
    }

    fn start_send(mut self: Pin<&mut Self>, buffer: Buffer) -> Result<(), Error> {
        assert!(self.held.is_none(), "start_send needs a poll_ready that succeeded");
        match self.channel.channel.send(buffer, NO_TOKEN) {
            Ok(()) => self.channel.slot().fed += 1,
            Err(full) if full.error.kind() == ErrorKind::QueueFull => self.held = Some(full.value),
            Err(refused) => return Err(self.channel.explain(refused.error)),
        }
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        ready!(self.as_mut().poll_ready(cx))?;
        // These futures keep nothing between polls.
        std::pin::pin!(self.channel.flush()).poll(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        ready!(self.as_mut().poll_ready(cx))?;
        std::pin::pin!(self.channel.close(CLOSE_TIMEOUT)).poll(cx)
    }
}
