//! Waiting for a time on the transport's clock.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::dispatcher::Dispatcher;
use crate::{Time, TimerId, Transport};

/// The future of [`AsyncTransport::sleep`](super::AsyncTransport::sleep).
#[derive(derive_more::Debug)]
#[must_use = "futures do nothing unless they are awaited"]
#[debug("Sleep(until {:?})", self.due)]
pub struct Sleep<T: Transport> {
    dispatcher: Rc<Dispatcher<T>>,
    due: Time,
    stage: Stage,
}

enum Stage {
    Unset,
    Running { timer: TimerId, op: u64 },
    Over,
}

impl<T: Transport> Sleep<T> {
    pub(super) fn new(dispatcher: Rc<Dispatcher<T>>, due: Time) -> Self {
        Self { dispatcher, due, stage: Stage::Unset }
    }
}

impl<T: Transport> Future for Sleep<T> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if matches!(self.stage, Stage::Unset) {
            let op = self.dispatcher.state.borrow_mut().ops.add(None);
            self.stage =
                Stage::Running { timer: self.dispatcher.transport.set_timer(self.due, op), op };
        }
        if let Stage::Running { op, .. } = self.stage {
            ready!(self.dispatcher.state.borrow_mut().ops.poll(op, cx));
            self.stage = Stage::Over;
        }
        Poll::Ready(())
    }
}

impl<T: Transport> Drop for Sleep<T> {
    fn drop(&mut self) {
        if let Stage::Running { timer, op } = self.stage {
            let fired = !self.dispatcher.transport.cancel_timer(timer);
            self.dispatcher.abandon(op, fired);
        }
    }
}

/// The time of [`AsyncTransport::timeout`](super::AsyncTransport::timeout) ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
#[display("not done after {:?}", self.0)]
pub struct Elapsed(pub(super) Duration);

impl std::error::Error for Elapsed {}
