//! Three ways to keep a node going: blocking, async, or step by step.

use std::task::Poll;

use evfab_api::{Time, TimerId, Transport};

use crate::{Error, Stats};

/// What one [`step`](Drive::step) came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// There may be more to do at once.
    Busy,
    /// Nothing is to do until the transport wakes its sleeper.
    Idle,
    /// The run is over on this node.
    Finished,
}

/// Runs a [`Node`](crate::Node) or an [`LsebNode`](crate::lseb::LsebNode).
pub trait Drive {
    /// What the node runs on.
    type Transport: Transport;

    /// The node's transport, to sleep on. Only the node may poll it.
    fn transport(&self) -> &Self::Transport;

    /// Does a bounded amount of work, and never blocks. The node sets the timers that it needs.
    fn step(&mut self) -> Result<Progress, Error>;

    /// Ends the run. Keep stepping until [`Progress::Finished`].
    fn stop(&mut self);

    /// When the node found its place in the run and began to read its source.
    fn joined_at(&self) -> Option<Time>;

    /// The counts so far.
    fn stats(&self) -> &Stats;

    /// Steps and sleeps until the run is over.
    fn run(&mut self) -> Result<(), Error> {
        loop {
            match self.step()? {
                Progress::Busy => {}
                Progress::Idle => self.transport().wait(None),
                Progress::Finished => return Ok(()),
            }
        }
    }

    /// [`run`](Self::run) for any executor, the simulator's included. Cancel safe.
    fn run_async(&mut self) -> impl Future<Output = Result<(), Error>> {
        async { self.run_until(Time::NEVER).await.map(drop) }
    }

    /// Like [`run_async`](Self::run_async), but returns at `until` on the transport's clock at
    /// the latest, with whether the run is over. Cancel safe: at worst the node wakes at `until`
    /// for nothing.
    fn run_until(&mut self, until: Time) -> impl Future<Output = Result<bool, Error>> {
        let timer = (until != Time::NEVER).then(|| self.transport().set_timer(until, 0));
        std::future::poll_fn(move |cx| {
            let progress = self.step();
            let transport = self.transport();
            match progress {
                Ok(Progress::Idle)
                    if transport.now() < until && transport.poll_wait(cx).is_pending() =>
                {
                    Poll::Pending
                }
                Ok(Progress::Busy | Progress::Idle) if transport.now() < until => {
                    cx.waker().wake_by_ref();
                    Poll::Pending
                }
                _ => {
                    timer.map(|timer| transport.cancel_timer(timer));
                    Poll::Ready(progress.map(|progress| progress == Progress::Finished))
                }
            }
        })
    }
}

/// One timer of the transport, kept at or before the time that a node needs to run again.
#[derive(Debug, Default)]
pub(crate) struct Alarm(Option<TimerId>);

impl Alarm {
    /// Says whether the node should step again at once or may sleep.
    pub(crate) fn set(&mut self, transport: &impl Transport, due: Time, now: Time) -> Progress {
        if due <= now {
            return Progress::Busy;
        }
        let armed = self.0.map(TimerId::due).filter(|armed| *armed > now);
        if due < armed.unwrap_or(Time::NEVER) {
            let replaced = self.0.replace(transport.set_timer(due, 0));
            replaced.map(|timer| transport.cancel_timer(timer));
        }
        Progress::Idle
    }
}
