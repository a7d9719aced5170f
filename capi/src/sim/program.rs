//! A C function as a task of the simulation.
//!
//! It blocks, so it needs a stack. It gets a thread, which sanitizers and debuggers understand. That
//! thread runs only while its task is being polled or dropped, and the poller waits meanwhile. So one
//! thread runs at a time, in the order that the seed decides.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Context, Poll, Waker};
use std::thread::JoinHandle;
use std::time::Duration;

use evfab_api::BoxTransport;
use evfab_sim::Node;

use super::World;
use crate::error::{EVFAB_KILLED, Result, evfab_error, evfab_status};

/// That of a process's main thread.
const STACK_SIZE: usize = 8 << 20;
/// Calls after its death, at which a program is left blocked for ever.
const MAX_CALLS_AFTER_DEATH: u32 = 10_000;

/// What a program says when it gives the turn back.
enum Report {
    Waits,
    Ended(Result<(), String>),
    IgnoresItsDeath,
}

/// A running program, as its own thread sees it.
pub(crate) struct Program {
    pub(super) world: Rc<World>,
    node: Node,
    /// Each turn comes with the task's waker. The sender is dropped to kill the program.
    turns: Receiver<Waker>,
    reports: Sender<Report>,
    /// `None` once it is killed.
    waker: RefCell<Option<Waker>>,
    calls_after_death: Cell<u32>,
}

thread_local! {
    static CURRENT: RefCell<Option<Rc<Program>>> = const { RefCell::new(None) };
}

impl Program {
    pub(crate) fn current() -> Option<Rc<Self>> {
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }

    pub(crate) fn node(&self) -> Result<&Node> {
        self.check_alive().map(|()| &self.node)
    }

    pub(crate) fn check_alive(&self) -> Result<()> {
        self.waker().map(drop)
    }

    fn waker(&self) -> Result<Waker> {
        if let Some(waker) = self.waker.borrow().clone() {
            return Ok(waker);
        }
        self.calls_after_death.update(|calls| calls + 1);
        if self.calls_after_death.get() > MAX_CALLS_AFTER_DEATH {
            let _ = self.reports.send(Report::IgnoresItsDeath);
            loop {
                std::thread::park();
            }
        }
        let why = format!("{} has crashed, or the simulation has stopped", self.node.name());
        Err(evfab_error::new(EVFAB_KILLED, why).advise("Free what you have, and return"))
    }

    /// Polls `future` in each of the task's turns.
    pub(crate) fn block_on<F: Future>(&self, future: F) -> Result<F::Output> {
        let mut future = pin!(future);
        loop {
            if let Poll::Ready(output) =
                future.as_mut().poll(&mut Context::from_waker(&self.waker()?))
            {
                return Ok(output);
            }
            // A callback of the future may have waited, and been killed.
            self.check_alive()?;
            let _ = self.reports.send(Report::Waits);
            let turn = self.turns.recv().ok();
            self.waker.replace(turn);
        }
    }

    pub(crate) fn let_others_run(&self) -> Result<()> {
        self.block_on(futures_lite::future::yield_now())
    }

    pub(crate) fn sleep(&self, duration: Duration) -> Result<()> {
        self.pause(self.world.simulation.sleep(duration))
    }

    /// Gives the turn away at least once, so that a loop of such calls holds up nobody.
    fn pause(&self, end: impl Future<Output = ()>) -> Result<()> {
        let (mut end, mut polls) = (pin!(end), 0);
        self.block_on(poll_fn(|cx| {
            polls += 1;
            end.as_mut().poll(cx)
        }))?;
        if polls > 1 { Ok(()) } else { self.let_others_run() }
    }

    pub(crate) fn wait(&self, transport: &BoxTransport, timeout: Duration) -> Result<()> {
        let mut has_slept = false;
        let woken = poll_fn(|cx| match std::mem::replace(&mut has_slept, true) {
            true => Poll::Ready(()),
            false => transport.poll_wait(cx),
        });
        self.pause(futures_lite::future::or(self.world.simulation.sleep(timeout), woken))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Function {
    pub(super) call: unsafe extern "C-unwind" fn(*mut c_void) -> evfab_status,
    pub(super) user: *mut c_void,
}

/// What a new thread starts with.
struct Start(Program, Function);

// SAFETY: it shares `Rc`s with the simulation, which is sound as their threads never run at the same
// time: a thread touches them only between getting a turn and reporting, and its task waits for that
// report, or joins it. The channels order the accesses.
unsafe impl Send for Start {}

impl Start {
    fn run(self) {
        let Self(program, Function { call, user }) = self;
        let reports = program.reports.clone();
        CURRENT.set(Some(Rc::new(program)));
        // SAFETY: the header's terms.
        let outcome = evfab_error::of_callback(unsafe { call(user) });
        let _ = reports.send(Report::Ended(outcome));
    }
}

struct Running {
    turns: Option<Sender<Waker>>,
    reports: Receiver<Report>,
    thread: JoinHandle<()>,
}

/// One life of a program. It starts at its first poll, and dropping it kills it.
pub(super) struct Task {
    world: Rc<World>,
    node: Node,
    function: Function,
    running: Option<Running>,
}

impl Task {
    pub(super) fn new(world: Rc<World>, node: Node, function: Function) -> Self {
        Self { world, node, function, running: None }
    }

    fn start(&self, waker: &Waker) -> std::io::Result<Running> {
        let ((give_turn, turns), (report, reports)) = (channel(), channel());
        let (world, node, waker) =
            (self.world.clone(), self.node.clone(), Some(waker.clone()).into());
        let program =
            Program { world, node, turns, reports: report, waker, calls_after_death: Cell::new(0) };
        let (thread, start) = (std::thread::Builder::new(), Start(program, self.function));
        let thread =
            thread.name(self.node.name().into()).stack_size(STACK_SIZE).spawn(|| start.run())?;
        Ok(Running { turns: Some(give_turn), reports, thread })
    }

    /// Waits until the program gives the turn back.
    fn hear(&mut self) -> Poll<Result<(), String>> {
        let report = self.running.as_ref().and_then(|running| running.reports.recv().ok());
        let outcome = match report {
            Some(Report::Waits) => return Poll::Pending,
            Some(Report::Ended(outcome)) => outcome,
            Some(Report::IgnoresItsDeath) => {
                self.running = None;
                self.world.fail(&self.node, "it does not return after EVFAB_KILLED");
                Ok(())
            }
            None => Err("its thread panicked".into()),
        };
        // Its thread-local variables are dropped only now, and find it killed.
        if let Some(Running { turns, thread, .. }) = self.running.take() {
            drop(turns);
            let _ = thread.join();
        }
        Poll::Ready(outcome)
    }
}

impl Future for Task {
    type Output = Result<(), String>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.running.as_ref().and_then(|running| running.turns.as_ref()) {
            Some(turns) => drop(turns.send(cx.waker().clone())),
            None => {
                self.running =
                    Some(self.start(cx.waker()).map_err(|it| format!("it got no thread: {it}"))?)
            }
        }
        self.hear()
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if let Some(running) = &mut self.running {
            running.turns = None;
            // What a killed program returns does not count.
            let _ = self.hear();
        }
    }
}
