//! Sleeping in tokio's reactor.

use std::os::fd::OwnedFd;
use std::task::{Context, Poll};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::AsyncTransport;
use crate::Transport;

/// A transport's wait descriptor, in tokio's reactor.
pub(crate) struct Reactor(AsyncFd<OwnedFd>);

impl Reactor {
    /// `None` if the transport has no descriptor.
    pub(crate) fn new(transport: &impl Transport) -> Option<Self> {
        let fd = transport.wait_fd()?.try_clone_to_owned().ok()?;
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as the `AsyncFd` owns it.
        unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }.ok().map(Self)
    }

    pub(crate) fn poll_wait(&self, transport: &impl Transport, cx: &mut Context<'_>) -> Poll<()> {
        // Tokio reports edges. Old readiness is cleared first, so none after arming is missed.
        while let Poll::Ready(ready) = self.0.poll_read_ready(cx) {
            match ready {
                Ok(mut ready) => ready.clear_ready(),
                Err(_) => return transport.poll_wait(cx),
            }
        }
        if transport.prepare_wait() { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl<T: Transport> AsyncTransport<T> {
    /// Like [`drive`](Self::drive), but sleeps in tokio's reactor, with no helper thread.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime that has I/O enabled, and on a simulated transport as
    /// [`drive`](Self::drive) does.
    pub async fn drive_on_tokio<F: Future>(&self, future: F) -> F::Output {
        let transport = &self.dispatcher.transport;
        let Some(reactor) = Reactor::new(transport) else { return self.drive(future).await };
        self.drive_with(future, |cx| reactor.poll_wait(transport, cx)).await
    }
}
