//! Sleeping in tokio's reactor.

use std::os::fd::OwnedFd;
use std::task::Poll;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::AsyncTransport;
use crate::Transport;

fn register(fd: OwnedFd) -> Option<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as the `AsyncFd` owns it.
    unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }.ok()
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
        let copy = transport.wait_fd().and_then(|fd| fd.try_clone_to_owned().ok());
        let Some(fd) = copy.and_then(register) else { return self.drive(future).await };
        self.drive_with(future, |cx| {
            // Tokio reports edges. Old readiness is cleared first, so none after arming is missed.
            while let Poll::Ready(ready) = fd.poll_read_ready(cx) {
                match ready {
                    Ok(mut ready) => ready.clear_ready(),
                    Err(_) => return transport.poll_wait(cx),
                }
            }
            if transport.prepare_wait() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await
    }
}
