use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::hub::Hub;
use crate::{Time, TimerId, Transport};

/// The future of [`AsyncTransport::sleep`](super::AsyncTransport::sleep).
#[must_use = "futures do nothing unless they are awaited"]
pub struct Sleep<T: Transport> {
    hub: Rc<Hub<T>>,
    due: Time,
    stage: Stage,
}

enum Stage {
    Unset,
    Running { timer: TimerId, ticket: u64 },
    Over,
}

impl<T: Transport> Sleep<T> {
    pub(super) fn new(hub: Rc<Hub<T>>, due: Time) -> Self {
        Self { hub, due, stage: Stage::Unset }
    }
}

impl<T: Transport> Future for Sleep<T> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if matches!(self.stage, Stage::Unset) {
            let ticket = self.hub.state.borrow_mut().new_ticket();
            self.stage =
                Stage::Running { timer: self.hub.transport.set_timer(self.due, ticket), ticket };
        }
        if let Stage::Running { ticket, .. } = self.stage {
            ready!(self.hub.state.borrow_mut().poll_ticket(ticket, cx));
            self.stage = Stage::Over;
        }
        Poll::Ready(())
    }
}

impl<T: Transport> Drop for Sleep<T> {
    fn drop(&mut self) {
        if let Stage::Running { timer, ticket } = self.stage {
            let fired = !self.hub.transport.cancel_timer(timer);
            self.hub.state.borrow_mut().abandon_ticket(ticket, fired);
        }
    }
}

impl<T: Transport> fmt::Debug for Sleep<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sleep(until {:?})", self.due)
    }
}

/// The time of [`AsyncTransport::timeout`](super::AsyncTransport::timeout) ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Elapsed(pub(super) Duration);

impl fmt::Display for Elapsed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "not done after {:?}", self.0)
    }
}

impl std::error::Error for Elapsed {}
