//! The transport's clock, from any thread.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::TransportHandle;
use super::driver::Local;
use super::service::{Scope, Service, Shared, Topic};
use crate::error::cause;
use crate::{Error, Event, Step, Time};

const OVER: Topic = Topic(0);

type Outcome = Arc<Shared<Option<Result<(), Error>>>>;

struct Timer {
    due: Time,
    outcome: Outcome,
}

/// Ends the timer when its future is dropped.
struct Sleeping {
    outcome: Outcome,
    timer: Waker,
}

impl Timer {
    fn end(&self, result: Result<(), Error>) {
        let mut outcome = self.outcome.lock();
        *outcome = Some(result);
        outcome.wake_all(OVER);
    }
}

impl Service for Timer {
    fn handle(&mut self, _: Event, _: &mut Scope<'_>) {}

    fn advance(&mut self, scope: &mut Scope<'_>) -> ControlFlow<(), Time> {
        if self.outcome.lock().is_none() && scope.transport().now() < self.due {
            return ControlFlow::Continue(self.due);
        }
        self.end(Ok(()));
        ControlFlow::Break(())
    }

    fn stop(&mut self, cause: Error) {
        self.end(Err(cause));
    }
}

impl Drop for Sleeping {
    fn drop(&mut self) {
        if self.outcome.lock().replace(Ok(())).is_none() {
            self.timer.wake_by_ref();
        }
    }
}

impl TransportHandle {
    /// The time on the transport's clock. A simulated clock can be read only on the simulation's
    /// thread; other threads get the real time since the handle was made.
    pub fn now(&self) -> Time {
        let (instant, time) = self.0.epoch;
        let local = Local::find(&self.0.inbox).and_then(|local| local.now());
        local.unwrap_or_else(|| time + instant.elapsed())
    }

    /// Waits for `duration` on the transport's clock, counted from when the driver hears of it.
    ///
    /// # Errors
    ///
    /// [`Closed`](crate::ErrorKind::Closed) if the transport stops first.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future cancels its timer.
    pub async fn sleep(&self, duration: Duration) -> Result<(), Error> {
        self.sleep_to(move |now| now + duration).await
    }

    /// Like [`sleep`](Self::sleep), until `due`.
    pub async fn sleep_until(&self, due: Time) -> Result<(), Error> {
        self.sleep_to(move |_| due).await
    }

    async fn sleep_to(&self, due: impl FnOnce(Time) -> Time + Send + 'static) -> Result<(), Error> {
        let started = self.call(|scope| {
            let (due, outcome) = (due(scope.transport().now()), Shared::new(None));
            let timer = Timer { due, outcome: outcome.clone() };
            scope.start(|own| Ok::<_, Error>((timer, Sleeping { outcome, timer: own.waker })))
        });
        let sleeping = started.await??;
        sleeping.outcome.until(OVER, |outcome| **outcome).await
    }

    /// Runs `future` for at most `duration` on the transport's clock.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if the time passes first, and
    /// [`Closed`](crate::ErrorKind::Closed) if the transport stops first. `future` is then dropped.
    ///
    /// # Cancel safety
    ///
    /// That of `future`.
    ///
    /// # Examples
    ///
    /// ```
    /// # evfab_test_support::examples::with_handles(async |net, channel, peer, pool| {
    /// let silence = net.timeout(std::time::Duration::from_secs(1), channel.receive()).await;
    /// assert_eq!(silence.unwrap_err().kind(), evfab::ErrorKind::TimedOut);
    /// # Ok(()) });
    /// ```
    pub async fn timeout<F: Future>(
        &self,
        duration: Duration,
        future: F,
    ) -> Result<F::Output, Error> {
        let (mut future, mut sleep) = (pin!(future), pin!(self.sleep(duration)));
        let elapsed = |slept: Result<(), Error>| slept.and(Err(cause::ELAPSED.at(Step::Wait)));
        poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => sleep.as_mut().poll(cx).map(elapsed),
        })
        .await
    }
}
