//! The main loop: tasks, then the next event, and a report if neither leads anywhere.

use std::cell::{Cell, RefCell};
use std::panic::Location;
use std::rc::Rc;
use std::time::{Duration, Instant};

use evfab_api::Time;

use crate::executor::{BoxFuture, Executor};
use crate::foreign_executor::ForeignWatch;
use crate::world::{Order, World, listing};

/// Rounds of tasks at one instant, after which they count as a busy loop and time passes.
const ROUNDS_PER_INSTANT: u32 = 256;
/// Turns of a busy loop with no traffic, about 1,000 virtual seconds, that make a livelock.
const LIVELOCK_SPINS: u64 = 1_000_000;

/// What a node runs each time that it starts.
pub(crate) struct Program {
    pub(crate) host: usize,
    pub(crate) start: Rc<dyn Fn() -> BoxFuture>,
    pub(crate) given_at: &'static Location<'static>,
}

pub(crate) struct Runtime {
    pub(crate) world: RefCell<World>,
    pub(crate) executor: Executor,
    pub(crate) foreign: ForeignWatch,
    pub(crate) programs: RefCell<Vec<Program>>,
    pub(crate) time_limit: Cell<Time>,
    /// How long a deadlock must last in real time, as another thread might still use a waker.
    pub(crate) patience: Cell<Duration>,
    /// Rounds in a row that left work ready at once.
    restless_rounds: Cell<u32>,
}

impl Runtime {
    pub(crate) fn new(world: World) -> Self {
        Self {
            world: RefCell::new(world),
            executor: Executor::default(),
            foreign: ForeignWatch::default(),
            programs: RefCell::default(),
            time_limit: Cell::new(Time::NEVER),
            patience: Cell::new(Duration::from_secs(1)),
            restless_rounds: Cell::new(0),
        }
    }

    /// Runs the simulation until `done`. The ready tasks get a turn even if that holds already.
    pub(crate) fn run_until(&self, done: impl Fn() -> bool) {
        self.foreign.on_run();
        loop {
            self.run_round(None);
            let finished = done();
            if finished || self.executor.has_ready() {
                self.count_fruitless_round();
            } else {
                self.restless_rounds.set(0);
                self.advance(&done);
            }
            if finished {
                return;
            }
        }
    }

    fn count_fruitless_round(&self) {
        let rounds = self.restless_rounds.get().saturating_add(1);
        self.restless_rounds.set(rounds);
        if let Some(turns) = rounds.checked_sub(ROUNDS_PER_INSTANT) {
            self.world.borrow_mut().spin(turns);
            self.check_limits();
        }
    }

    /// Runs events until one gives somebody something to do.
    fn advance(&self, done: &impl Fn() -> bool) {
        loop {
            let mut world = self.world.borrow_mut();
            if !world.orders.is_empty() {
                return;
            }
            if !world.has_future() {
                drop(world);
                return self.await_other_threads(done);
            }
            let due = world.next_due();
            world.run_until(due);
            let woke = std::mem::take(&mut world.alarm_rang);
            drop(world);
            if due > self.time_limit.get() {
                self.check_limits();
            }
            if woke {
                return;
            }
        }
    }

    fn await_other_threads(&self, done: &impl Fn() -> bool) {
        let began = Instant::now();
        while !(done() || self.executor.has_ready()) {
            if began.elapsed() >= self.patience.get() {
                self.fail_as_deadlock();
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub(crate) fn fail_as_deadlock(&self) -> ! {
        self.fail("deadlock", "every task waits, and nothing is left to happen")
    }

    /// One turn of a loop that polls a transport and never sleeps.
    pub(crate) fn spin(&self, host: usize, process: usize, empty_polls: u32) {
        if std::thread::panicking() {
            return;
        }
        self.foreign.on_run();
        if !self.executor.is_in_task() {
            self.run_round(Some(host));
        }
        self.world.borrow_mut().spin_for(process, empty_polls);
        self.check_limits();
    }

    fn check_limits(&self) {
        let world = self.world.borrow();
        let (now, spins) = (world.now, world.idle_spins);
        drop(world);
        if spins > LIVELOCK_SPINS {
            self.world.borrow_mut().idle_spins = 0;
            self.fail("livelock", "code keeps running, but nothing is sent or received");
        }
        if now > self.time_limit.get() {
            let limit = self.time_limit.replace(Time::NEVER);
            self.fail("livelock", &format!("the run has not ended by its time limit of {limit:?}"));
        }
    }

    #[track_caller]
    fn fail(&self, what: &str, why: &str) -> ! {
        let world = self.world.borrow();
        let tasks = self.executor.tasks().into_iter().map(|(host, place)| match host {
            Some(host) => {
                format!("{}: the task from {place} has not ended", world.hosts[host].name)
            }
            None => format!("the task from {place} has not ended"),
        });
        let (now, seed, profile) = (world.now, world.seed, world.profile);
        let waits = world.describe_waits() + &listing(tasks);
        drop(world);
        panic!("{what} at {now:?} with seed {seed} on {profile}: {why}{waits}");
    }

    /// Polls each ready task once, in the seed's order, except those of `busy_host`.
    fn run_round(&self, busy_host: Option<usize>) {
        self.follow_orders(busy_host);
        if !self.executor.has_ready() {
            return;
        }
        self.executor.start_round(&mut self.world.borrow_mut().random);
        while let Some(key) = self.executor.next_in_line() {
            let host = self.executor.host_of(key);
            if host.is_some() && host == busy_host {
                self.executor.put_off(key);
            } else {
                self.span(host).in_scope(|| self.executor.poll(key));
                self.follow_orders(busy_host);
            }
        }
    }

    /// Gives the `tracing` events inside it their node and virtual time.
    pub(crate) fn span(&self, host: Option<usize>) -> tracing::Span {
        let world = self.world.borrow();
        let name = |host: usize| tracing::field::display(&world.hosts[host].name);
        tracing::error_span!("sim", node = host.map(name), time = ?world.now)
    }

    pub(crate) fn follow_orders(&self, busy_host: Option<usize>) {
        loop {
            let mut world = self.world.borrow_mut();
            let is_due = |(Order::Kill(host) | Order::Boot(host)): &Order| Some(*host) != busy_host;
            let Some(place) = world.orders.iter().position(is_due) else { return };
            let order = world.orders.remove(place);
            drop(world);
            self.executor.nested(|| match order {
                Order::Kill(host) => {
                    _ = self.span(Some(host)).in_scope(|| self.executor.cancel(Some(host)))
                }
                Order::Boot(host) => self.boot(host),
            });
        }
    }

    fn boot(&self, host: usize) {
        let programs = self.programs.borrow();
        let own = programs.iter().filter(|program| program.host == host);
        let starts: Vec<_> = own.map(|program| (program.start.clone(), program.given_at)).collect();
        drop(programs);
        for (start, given_at) in starts {
            self.executor.add(start(), Some(host), given_at);
        }
    }

    /// Drops every task and program, which hold the runtime in a cycle.
    pub(crate) fn stop(&self) {
        drop(self.programs.take());
        while self.executor.nested(|| self.executor.cancel(None)) > 0 {}
    }
}

/// The steps of [`run_until`](Self::run_until), for a loop that shares the time with tokio.
#[cfg(feature = "tokio")]
impl Runtime {
    pub(crate) fn now(&self) -> Time {
        self.world.borrow().now
    }

    /// When there is something to do next.
    pub(crate) fn next_work(&self) -> Option<Time> {
        let world = self.world.borrow();
        if self.executor.has_ready() || !world.orders.is_empty() {
            return Some(world.now);
        }
        world.has_future().then(|| world.next_due())
    }

    /// Gives the ready tasks a turn, or else runs the next events, up to `limit` at the most.
    pub(crate) fn run_instant(&self, limit: Time) {
        if self.executor.has_ready() || !self.world.borrow().orders.is_empty() {
            self.run_round(None);
            return self.count_fruitless_round();
        }
        let due = self.world.borrow().next_due();
        self.pass_time(due.min(limit));
    }

    pub(crate) fn pass_time(&self, until: Time) {
        self.restless_rounds.set(0);
        self.world.borrow_mut().run_until(until);
        self.check_limits();
    }
}
