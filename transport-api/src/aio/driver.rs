//! The loops that poll the transport on behalf of the futures.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::AsyncTransport;
use crate::{Time, Transport};

/// Rounds that one poll of a driver makes before it lets other tasks run.
pub(crate) const ROUNDS: usize = 32;

/// How long a loop polls on before it sleeps.
#[derive(Default)]
pub(crate) struct Spin {
    duration: Cell<Duration>,
    /// When the present run of empty polls began.
    idle_since: Cell<Option<Time>>,
}

impl Spin {
    pub(crate) fn set(&self, duration: Duration) {
        self.duration.set(duration);
    }

    /// Follows a poll that found work.
    #[inline]
    pub(crate) fn restart(&self) {
        self.idle_since.set(None);
    }

    /// Follows an empty poll, and says whether to poll again.
    pub(crate) fn goes_on(&self, transport: &impl Transport) -> bool {
        let duration = self.duration.get();
        if duration.is_zero() || duration == Duration::MAX {
            return !duration.is_zero();
        }
        let now = transport.now();
        let since = self.idle_since.get().unwrap_or(now);
        self.idle_since.set(Some(since));
        now - since < duration
    }
}

/// Sleeps in a task that only its executor polls.
pub(crate) fn poll_wait(transport: &impl Transport, cx: &mut Context<'_>) -> Poll<()> {
    let polled = transport.poll_wait(cx);
    if polled.is_pending() {
        transport.check_executor(cx.waker());
    }
    polled
}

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
        self.drive_with(future, |cx| poll_wait(&self.dispatcher.transport, cx)).await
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
        self.dispatcher.spin.goes_on(&self.dispatcher.transport)
    }
}
