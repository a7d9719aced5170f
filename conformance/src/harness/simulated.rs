//! Both sides on one thread and one virtual clock, watched from another thread in real time.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use evfab_api::provider::Sleeper;

use super::Runner;
use super::protocol::Facts;
use super::run_side::{describe_hang, describe_panic, run_side};
use crate::side::Opener;
use crate::side_runtime::{Clock, Note, SideRuntime};
use crate::{Case, Role};

type World = dyn Fn() -> (Rc<dyn Sleeper>, Rc<Opener>) + Send + Sync;

struct Shared {
    clock: Clock,
    inboxes: RefCell<[VecDeque<Note>; 2]>,
    waits: RefCell<[String; 2]>,
}

struct SimulatedRuntime(Rc<Shared>, Role);

impl SideRuntime for SimulatedRuntime {
    fn clock(&self) -> &Clock {
        &self.0.clock
    }

    fn send(&self, note: Note) {
        self.0.inboxes.borrow_mut()[1 - self.1 as usize].push_back(note);
        self.waker().wake();
    }

    fn receive(&self) -> Option<Note> {
        self.0.inboxes.borrow_mut()[self.1 as usize].pop_front()
    }

    fn waiting_for(&self, what: &str) {
        what.clone_into(&mut self.0.waits.borrow_mut()[self.1 as usize]);
    }

    fn is_cancelled(&self) -> bool {
        false
    }

    fn has_own_process(&self) -> bool {
        false
    }

    fn crash(&self) {}
}

pub(super) struct Simulated(Arc<World>);

impl Simulated {
    pub(super) fn new(world: Arc<World>) -> Self {
        Self(world)
    }
}

fn run_case(world: &World, case: &Case) -> Result<(), String> {
    let (sleeper, open) = world();
    let end = sleeper.now() + case.deadline();
    let (inboxes, waits) = Default::default();
    let shared = Rc::new(Shared { clock: Clock::new(sleeper), inboxes, waits });
    let sides = Role::BOTH.map(|role| {
        run_side(case, role, Rc::new(SimulatedRuntime(shared.clone(), role)), open.clone())
    });
    match shared.clock.run(sides.into(), end) {
        Some(verdict) => verdict.map_err(|failure| failure.0),
        None => Err(describe_hang(case.deadline(), &shared.waits.borrow())),
    }
}

impl Runner for Simulated {
    fn facts(&mut self, _: Duration) -> Result<Facts, String> {
        Facts::gather(&*self.0().1)
    }

    fn run(&mut self, case: &'static Case, deadline: Duration) -> Result<(), String> {
        let (world, (sender, outcome)) = (self.0.clone(), mpsc::channel());
        let run = move || {
            let caught = catch_unwind(AssertUnwindSafe(|| run_case(&*world, case)));
            sender.send(caught.unwrap_or_else(|panic| Err(describe_panic(&*panic))))
        };
        let thread = std::thread::Builder::new().name(case.name().into());
        thread.spawn(run).map_err(|error| format!("cannot start a thread: {error}"))?;
        outcome
            .recv_timeout(deadline)
            .unwrap_or_else(|_| Err(format!("not done after {deadline:?} of real time")))
    }
}
