//! The loops that poll the transport on behalf of the futures.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::AsyncTransport;
use crate::Transport;

/// Rounds that one poll of a driver makes before it lets other tasks run.
const ROUNDS: usize = 32;

impl<T: Transport> AsyncTransport<T> {
    /// Runs `future` on this thread, with no executor, and sleeps in the transport when there is
    /// nothing to do.
    ///
    /// # Panics
    ///
    /// On a simulated transport, if nothing is left that could complete `future`. The message says
    /// who waits for what.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # let transport = evfab_test_support::examples::transport();
    /// let net = evfab::aio::AsyncTransport::new(transport);
    /// let start = net.transport().now();
    /// net.block_on(net.sleep(std::time::Duration::from_millis(5)));
    /// assert!(net.transport().now() > start);
    /// # Ok::<(), evfab::SetupError>(())
    /// ```
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        let waker = self.dispatcher.transport.waker();
        let (mut future, mut cx) = (pin!(future), Context::from_waker(&waker));
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut cx) {
                return output;
            }
            if !self.dispatcher.poll_transport() && !self.is_spinning() {
                self.dispatcher.transport.wait(None);
            }
        }
    }

    /// Runs `future` on any executor, and drives the transport until it ends. On a real fabric a
    /// helper thread stands in for a reactor.
    ///
    /// Cancel safety: that of `future`. Other tasks stall until the transport is driven again.
    ///
    /// # Panics
    ///
    /// If the transport is simulated and the executor does not run its simulation. Use the
    /// simulation's `block_on` or `spawn`, or [`block_on`](Self::block_on).
    pub async fn drive<F: Future>(&self, future: F) -> F::Output {
        let transport = &self.dispatcher.transport;
        self.drive_with(future, |cx| {
            let polled = transport.poll_wait(cx);
            if polled.is_pending() {
                transport.check_executor(cx.waker());
            }
            polled
        })
        .await
    }

    pub(super) async fn drive_with<F: Future>(
        &self,
        future: F,
        mut poll_wait: impl FnMut(&mut Context<'_>) -> Poll<()>,
    ) -> F::Output {
        let mut future = pin!(future);
        poll_fn(|cx| {
            for _ in 0..ROUNDS {
                if let Poll::Ready(output) = future.as_mut().poll(cx) {
                    return Poll::Ready(output);
                }
                if !self.dispatcher.poll_transport()
                    && !self.is_spinning()
                    && poll_wait(cx).is_pending()
                {
                    return Poll::Pending;
                }
            }
            cx.waker().wake_by_ref();
            Poll::Pending
        })
        .await
    }

    fn is_spinning(&self) -> bool {
        let spin = self.dispatcher.spin.get();
        if spin.is_zero() || spin == Duration::MAX {
            return !spin.is_zero();
        }
        let now = self.dispatcher.transport.now();
        let since = self.dispatcher.idle_since.get().unwrap_or(now);
        self.dispatcher.idle_since.set(Some(since));
        now - since < spin
    }
}
