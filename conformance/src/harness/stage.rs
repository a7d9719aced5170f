//! What a side needs from the place where it runs, and the executor that runs it.

use std::any::Any;
use std::cell::Cell;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use evfab_api::Time;
use evfab_api::provider::{Armed, Sleep, Sleeper};
use serde::{Deserialize, Serialize};

use crate::case::{Case, LocalFuture};
use crate::side::{Opener, Role, Side};
use crate::verdict::{Failure, Verdict};

/// What one side tells the other.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    Value(serde_json::Value),
    Finished,
}

pub(crate) trait Stage {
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
    pub(super) sleeper: Rc<dyn Sleeper>,
    alarm: Cell<Time>,
}

impl Clock {
    pub(super) fn new(sleeper: Rc<dyn Sleeper>) -> Self {
        Self { sleeper, alarm: Cell::new(Time::NEVER) }
    }

    /// Runs the sides until all have passed or one fails. `None` means that the deadline passed.
    pub(super) fn run(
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

/// One whole side of a case.
pub(super) fn play(
    case: &Case,
    role: Role,
    stage: Rc<dyn Stage>,
    open: Rc<Opener>,
) -> LocalFuture<'_, Verdict> {
    Box::pin(async move {
        let mut side = Side::new(role, stage, open, case.options);
        let played = async {
            side.reopen()?;
            case.body(&mut side).await?;
            side.finish().await
        };
        played.await.map_err(|Failure(reason)| Failure(format!("{role}: {reason}")))
    })
}

pub(super) fn describe_panic(payload: &(dyn Any + Send)) -> String {
    let text =
        payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
    format!("panicked: {}", text.unwrap_or("with no message"))
}

/// `waits` has what the client and the server last waited for.
pub(super) fn describe_hang(deadline: Duration, waits: &[String; 2]) -> String {
    let [client, server] =
        waits.each_ref().map(|what| if what.is_empty() { "nothing" } else { what });
    format!(
        "not done after {deadline:?}; the client last waited for {client}, and the server for {server}"
    )
}
