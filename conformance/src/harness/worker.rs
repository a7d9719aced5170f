//! The thread or process that plays one side of case after case.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver};

use evfab_api::provider::{OsSleeper, Sleeper};
use evfab_api::{SetupError, Time, TransportOptions};
use evfab_cluster::lines::{self, Lines};
use rustix::process::{Signal, getpid, kill_process, set_parent_process_death_signal};

use super::protocol::{self, Facts, Order, Reply};
use super::run_side::{describe_panic, run_side};
use crate::side::Opener;
use crate::side_runtime::{Clock, Note, SideRuntime};
use crate::{Role, Subject, case};

struct Worker {
    clock: Clock,
    stream: UnixStream,
    orders: Receiver<Option<Order>>,
    cancelled: Cell<bool>,
    /// Read while looking for the end of the stream.
    notes: RefCell<VecDeque<Note>>,
    own_process: bool,
}

impl Worker {
    fn reply(&self, reply: &Reply) {
        if lines::write(&self.stream, reply).is_err() {
            self.cancelled.set(true);
        }
    }

    fn read_orders(&self) {
        for order in self.orders.try_iter() {
            match order {
                Some(Order::Note(note)) => self.notes.borrow_mut().push_back(note),
                _ => self.cancelled.set(true),
            }
        }
    }
}

impl SideRuntime for Worker {
    fn clock(&self) -> &Clock {
        &self.clock
    }

    fn send(&self, note: Note) {
        self.reply(&Reply::Note(note));
    }

    fn receive(&self) -> Option<Note> {
        self.read_orders();
        self.notes.borrow_mut().pop_front()
    }

    fn waiting_for(&self, what: &str) {
        self.reply(&Reply::Waiting(what.into()));
    }

    fn is_cancelled(&self) -> bool {
        self.read_orders();
        self.cancelled.get()
    }

    fn has_own_process(&self) -> bool {
        self.own_process
    }

    fn crash(&self) {
        if self.own_process {
            self.send(Note::Finished);
            self.reply(&Reply::Crashing);
            let _ = kill_process(getpid(), Signal::KILL);
        }
    }
}

/// The whole work of a process that [`Harness::processes`](super::Harness::processes) started. It
/// talks to the harness over standard input, and returns when the harness is done.
pub fn serve(
    open: impl Fn(Role, &TransportOptions) -> Result<Subject, SetupError> + 'static,
) -> io::Result<()> {
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    stream
        .peer_addr()
        .map_err(|_| io::Error::other("standard input is not a conformance harness"))?;
    // A side that hangs inside a provider must not outlive the harness.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    work(stream, Rc::new(open), true)
}

pub(super) fn work(stream: UnixStream, open: Rc<Opener>, own_process: bool) -> io::Result<()> {
    let sleeper = Rc::new(OsSleeper::new()?);
    let ((sender, orders), waker) = (mpsc::channel(), sleeper.waker());
    let mut lines = Lines::new(stream.try_clone()?, protocol::MAX_LINE);
    std::thread::Builder::new().name("evfab-notes".into()).spawn(move || {
        let all = std::iter::from_fn(|| lines.message().ok()).map(Some).chain([None]);
        for order in all {
            let _ = sender.send(order);
            waker.wake_by_ref();
        }
    })?;
    let (cancelled, notes) = Default::default();
    let worker = Rc::new(Worker {
        clock: Clock::new(sleeper),
        stream,
        orders,
        cancelled,
        notes,
        own_process,
    });
    while !worker.cancelled.get()
        && let Ok(Some(order)) = worker.orders.recv()
    {
        match order {
            Order::Describe { protocol: protocol::VERSION } => {
                worker.reply(&Reply::Facts(Facts::gather(&*open)))
            }
            Order::Describe { protocol } => {
                let mismatch = format!(
                    "the harness speaks version {protocol}, this side {}",
                    protocol::VERSION
                );
                worker.reply(&Reply::Facts(Err(mismatch)));
            }
            Order::Play { case, role } => {
                worker.reply(&Reply::Ended(run_case(&worker, &case, role, &open)))
            }
            Order::Note(_) => {}
        }
    }
    Ok(())
}

fn run_case(worker: &Rc<Worker>, name: &str, role: Role, open: &Rc<Opener>) -> Result<(), String> {
    let case = case(name).ok_or_else(|| format!("{role}: there is no case {name:?}"))?;
    let run =
        || worker.clock.run(vec![run_side(case, role, worker.clone(), open.clone())], Time::NEVER);
    match catch_unwind(AssertUnwindSafe(run)) {
        Ok(verdict) => verdict.unwrap_or(Ok(())).map_err(|failure| failure.0),
        Err(panic) => Err(format!("{role}: {}", describe_panic(&*panic))),
    }
}
