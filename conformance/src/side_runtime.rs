//! What a side needs from the place where it runs, and the executor that runs it.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use evfab_api::Time;
use evfab_api::provider::{Armed, Sleep, Sleeper};
use serde::{Deserialize, Serialize};

use crate::verdict::Verdict;

pub(crate) type LocalFuture<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// What one side tells the other.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    Value(serde_json::Value),
    Finished,
}

pub(crate) trait SideRuntime {
    fn clock(&self) -> &Clock;
    fn send(&self, note: Note);
    fn receive(&self) -> Option<Note>;
    /// Records what the side waits for, for the report of a hang.
    fn waiting_for(&self, what: &str);
    fn is_cancelled(&self) -> bool;
    fn has_own_process(&self) -> bool;
    /// Does not return if the side has its own process.
    fn crash(&self);

    fn now(&self) -> Time {
        self.clock().sleeper.now()
    }

    fn waker(&self) -> Waker {
        self.clock().sleeper.waker()
    }

    /// If the time has not come, the side is polled again when it does.
    fn has_reached(&self, time: Time) -> bool {
        let (clock, reached) = (self.clock(), self.now() >= time);
        if !reached {
            clock.alarm.set(clock.alarm.get().min(time));
        }
        reached
    }
}

/// The harness's own clock, so that no case depends on the timers that it checks.
pub(crate) struct Clock {
    pub(crate) sleeper: Rc<dyn Sleeper>,
    alarm: Cell<Time>,
}

impl Clock {
    pub(crate) fn new(sleeper: Rc<dyn Sleeper>) -> Self {
        Self { sleeper, alarm: Cell::new(Time::NEVER) }
    }

    /// Runs the sides until all have passed or one fails. `None` means that the deadline passed.
    pub(crate) fn run(
        &self,
        mut sides: Vec<LocalFuture<'_, Verdict>>,
        deadline: Time,
    ) -> Option<Verdict> {
        let waker = self.sleeper.waker();
        let mut cx = Context::from_waker(&waker);
        while self.sleeper.now() < deadline {
            self.alarm.set(deadline);
            let mut failure = None;
            sides.retain_mut(|side| match side.as_mut().poll(&mut cx) {
                Poll::Ready(verdict) => {
                    failure = failure.take().or(verdict.err());
                    false
                }
                Poll::Pending => true,
            });
            if failure.is_some() || sides.is_empty() {
                return Some(failure.map_or(Ok(()), Err));
            }
            if self.sleeper.arm(Sleep::until(self.alarm.get())) == Armed::Yes {
                self.sleeper.block();
            }
        }
        None
    }
}
