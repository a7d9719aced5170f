//! A channel as a stream and as a sink.

use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use futures_core::{FusedStream, Stream};
use futures_sink::Sink;

use super::ChannelHandle;
use super::state::{ANY_ROOM, ARRIVAL, Action, PHASE, Report, State, Value};
use crate::aio::CLOSE_TIMEOUT;
use crate::handle::service::Waiter;
use crate::{Buffer, Error};

/// The stream of [`ChannelHandle::messages`]. Taking its next item is cancel safe.
#[derive(Debug)]
#[must_use = "streams do nothing unless they are polled"]
pub struct ChannelStream {
    channel: ChannelHandle,
    waiter: Waiter<State>,
    has_ended: bool,
}

impl ChannelStream {
    pub(super) fn new(channel: ChannelHandle) -> Self {
        Self { channel, waiter: Waiter::new(ARRIVAL), has_ended: false }
    }
}

impl Stream for ChannelStream {
    type Item = Result<Buffer, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { channel, waiter, has_ended: has_ended @ false } = &mut *self else {
            return Poll::Ready(None);
        };
        let next = ready!(channel.poll_receive(waiter, cx));
        *has_ended = next.is_err();
        let is_clean_end = *has_ended && {
            let state = channel.0.shared.lock();
            state.end == Some(Ok(())) && state.arrivals.is_empty()
        };
        Poll::Ready(Some(next).filter(|_| !is_clean_end))
    }
}

impl FusedStream for ChannelStream {
    fn is_terminated(&self) -> bool {
        self.has_ended
    }
}

/// The sink of [`ChannelHandle::sink`]. It holds one message while the channel's queue is full, so
/// flush or close it before you drop it. Its messages keep their order, but may pass futures that wait.
#[derive(Debug)]
#[must_use = "sinks do nothing unless they are polled"]
pub struct ChannelSink {
    channel: ChannelHandle,
    held: Option<Value>,
    room: Waiter<State>,
    flush: Option<(Waiter<State>, u64)>,
    end: Waiter<State>,
}

impl ChannelSink {
    pub(super) fn new(channel: ChannelHandle) -> Self {
        Self {
            channel,
            held: None,
            room: Waiter::new(ANY_ROOM),
            flush: None,
            end: Waiter::new(PHASE),
        }
    }

    fn poll_held(&mut self, cx: &Context<'_>) -> Poll<Result<(), Error>> {
        if self.held.is_some() {
            let feed = (Action::Send, Report::Fed);
            let queued =
                ready!(self.channel.poll_enqueue(&mut self.room, cx, feed, &mut self.held));
            self.held = None;
            queued.map_err(|error| self.channel.0.shared.lock().explain(error))?;
        }
        Poll::Ready(Ok(()))
    }
}

impl Sink<Buffer> for ChannelSink {
    type Error = Error;

    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.poll_held(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, buffer: Buffer) -> Result<(), Error> {
        assert!(self.held.is_none(), "start_send needs a poll_ready that succeeded");
        (self.held, self.flush) = (Some(Value::Buffer(buffer)), None);
        let queued = self.poll_held(&Context::from_waker(Waker::noop()));
        if let Poll::Ready(result) = queued { result } else { Ok(()) }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        ready!(self.poll_held(cx))?;
        let Self { channel, flush, .. } = &mut *self;
        channel.poll_flush(flush, cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        ready!(self.poll_held(cx))?;
        let Self { channel, end, .. } = &mut *self;
        channel.0.begin_close(CLOSE_TIMEOUT);
        end.poll(&channel.0.shared, cx, |state, _| state.end)
    }
}
