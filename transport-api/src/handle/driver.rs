//! The loop that owns the transport, and serves its handles.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::inbox::{Inbox, Item};
use super::service::{Scope, Services};
use super::shared::Shared;
use super::status::Status;
use super::{Call, WeakHandle};
use crate::aio::{ROUNDS, Spin};
use crate::error::cause;
use crate::provider::{Armed, Sleep, Sleeper};
use crate::{BoxTransport, Error, Event, EventKind, Step, Time};

thread_local! {
    /// This thread's drivers, which its blocking calls must run.
    static DRIVERS: RefCell<Vec<Local>> = const { RefCell::new(Vec::new()) };
}

/// A driver of this thread, for as long as it has handles.
#[derive(Clone)]
pub(super) struct Local {
    inbox: std::sync::Weak<Inbox<Call>>,
    core: Weak<Core>,
    /// A simulation goes on after one of its transports has stopped.
    virtual_clock: Option<Rc<dyn Sleeper>>,
}

impl Local {
    pub(super) fn find(inbox: &Arc<Inbox<Call>>) -> Option<Self> {
        let is_it = |local: &&Self| local.inbox.as_ptr() == Arc::as_ptr(inbox);
        DRIVERS.try_with(|drivers| drivers.borrow().iter().find(is_it).cloned()).ok().flatten()
    }

    pub(super) fn now(&self) -> Option<Time> {
        let own = self.core.upgrade().and_then(|core| core.transport.upgrade());
        own.map(|transport| transport.now()).or_else(|| Some(self.virtual_clock.as_ref()?.now()))
    }

    /// Polls a future, and runs the driver or the simulation in between. `None` if there is neither.
    pub(super) fn block_on<R>(&self, mut poll: impl FnMut(&Waker) -> Poll<R>) -> Option<R> {
        if let Some(output) = self.core.upgrade().and_then(|core| core.block_on(&mut poll)) {
            return Some(output);
        }
        let clock = self.virtual_clock.as_ref()?;
        let waker = clock.waker();
        loop {
            if let Poll::Ready(output) = poll(&waker) {
                // A call further up the stack may sleep on the same clock.
                waker.wake();
                return Some(output);
            }
            if clock.arm(Sleep::until(Time::NEVER)) == Armed::Yes {
                clock.block();
            }
        }
    }
}

/// Owns a transport, and does the work of its [`TransportHandle`](super::TransportHandle)s. It
/// stays on the thread that made it.
///
/// It ends after [`shutdown`](super::TransportHandle::shutdown), or once all handles are dropped
/// and their channels have closed. Dropping it ends it at once, and every waiter gets an error.
#[derive(derive_more::Debug)]
#[debug("Driver")]
#[must_use = "a handle does nothing unless its driver runs"]
pub struct Driver(Rc<Core>);

struct Core {
    inbox: Arc<Inbox<Call>>,
    status: Arc<Shared<Status>>,
    handle: WeakHandle,
    transport: Weak<BoxTransport>,
    /// `None` once it has stopped.
    work: RefCell<Option<Work>>,
    spin: Spin,
    /// Blocking calls on this thread's stack. They run the driver, and its task stands aside.
    blocking_calls: Cell<usize>,
    task: Cell<Option<Waker>>,
}

struct Work {
    services: Services,
    transport: Rc<BoxTransport>,
    items: Vec<Item<Call>>,
    events: Vec<Event>,
    is_orphaned: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Busy,
    Idle,
    Stopped,
}

impl Driver {
    pub(super) fn new(
        transport: BoxTransport,
        inbox: Arc<Inbox<Call>>,
        status: Arc<Shared<Status>>,
        handle: WeakHandle,
    ) -> Self {
        let (virtual_clock, transport) = (transport.virtual_clock(), Rc::new(transport));
        let (services, items, events, spin, blocking_calls, task) = Default::default();
        let core = Rc::new(Core {
            inbox,
            status,
            handle,
            transport: Rc::downgrade(&transport),
            work: RefCell::new(Some(Work {
                services,
                transport,
                items,
                events,
                is_orphaned: false,
            })),
            spin,
            blocking_calls,
            task,
        });
        DRIVERS.with_borrow_mut(|drivers| {
            drivers.retain(|local| local.inbox.strong_count() > 0);
            let inbox = Arc::downgrade(&core.inbox);
            drivers.push(Local { inbox, core: Rc::downgrade(&core), virtual_clock });
        });
        Self(core)
    }

    /// Polls for this long after the last work before it sleeps, trading CPU for latency. The
    /// default is zero. With `Duration::MAX` it never sleeps.
    pub fn set_spin(&self, spin: Duration) {
        self.0.spin.set(spin);
    }

    /// Runs on this thread until it ends, and sleeps in the transport.
    pub fn run_blocking(self) {
        while self.0.step_or_sleep() {}
    }

    /// Runs as a task of any executor until it ends. On a real fabric a helper thread stands in for
    /// a reactor.
    ///
    /// # Panics
    ///
    /// If the transport is simulated and the executor does not run its simulation.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the transport.
    pub async fn run(self) {
        self.run_with(crate::aio::poll_wait).await;
    }

    /// Like [`run`](Self::run), but sleeps in tokio's reactor, with no helper thread. The future is
    /// not `Send`, so give it to `spawn_local` or `join!`.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime that has I/O enabled, and as [`run`](Self::run) does.
    #[cfg(feature = "tokio")]
    pub async fn run_on_tokio(self) {
        let reactor = self.0.transport.upgrade().and_then(|it| crate::aio::Reactor::new(&*it));
        match reactor {
            Some(reactor) => self.run_with(|transport, cx| reactor.poll_wait(transport, cx)).await,
            None => self.run().await,
        }
    }

    async fn run_with(self, poll_wait: impl Fn(&BoxTransport, &mut Context<'_>) -> Poll<()>) {
        let core = &self.0;
        poll_fn(|cx| {
            core.task.set(Some(cx.waker().clone()));
            if core.blocking_calls.get() > 0 {
                return Poll::Pending;
            }
            for _ in 0..ROUNDS {
                match (core.step(), core.transport.upgrade()) {
                    (Outcome::Stopped, _) | (_, None) => return Poll::Ready(()),
                    (Outcome::Idle, Some(transport)) => {
                        if !core.spin.goes_on(&*transport) && poll_wait(&transport, cx).is_pending()
                        {
                            return Poll::Pending;
                        }
                    }
                    (Outcome::Busy, _) => {}
                }
            }
            cx.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.stop(end_cause(std::thread::panicking()));
    }
}

fn end_cause(has_panicked: bool) -> Error {
    if has_panicked { &cause::DRIVER_PANICKED } else { &cause::DRIVER_ENDED }.at(Step::Wait)
}

impl Core {
    /// Polls a future and runs the driver in turn. `None` if the driver has stopped first.
    fn block_on<R>(&self, mut poll: impl FnMut(&Waker) -> Poll<R>) -> Option<R> {
        struct Blocking<'a>(&'a Core, Waker);
        impl Drop for Blocking<'_> {
            /// Whoever slept on the transport before must arm it anew.
            fn drop(&mut self) {
                self.0.blocking_calls.update(|calls| calls - 1);
                self.0.task.take().into_iter().for_each(Waker::wake);
                self.1.wake_by_ref();
            }
        }
        let blocking = Blocking(self, self.transport.upgrade()?.waker());
        self.blocking_calls.update(|calls| calls + 1);
        loop {
            if let Poll::Ready(output) = poll(&blocking.1) {
                return Some(output);
            }
            if !self.step_or_sleep() {
                return None;
            }
        }
    }

    fn step_or_sleep(&self) -> bool {
        let outcome = self.step();
        if outcome == Outcome::Idle
            && let Some(transport) = self.transport.upgrade()
            && !self.spin.goes_on(&*transport)
        {
            transport.wait(None);
        }
        outcome != Outcome::Stopped
    }

    fn step(&self) -> Outcome {
        let mut work = self.work.try_borrow_mut().expect("a waker made a blocking call of evfab");
        let stepped = catch_unwind(AssertUnwindSafe(|| {
            work.as_mut().map_or(Outcome::Stopped, |work| self.serve(work))
        }));
        drop(work);
        match stepped {
            Ok(Outcome::Busy) => self.spin.restart(),
            Ok(Outcome::Idle) => {}
            Ok(Outcome::Stopped) | Err(_) => self.stop(end_cause(stepped.is_err())),
        }
        stepped.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn serve(&self, work: &mut Work) -> Outcome {
        let Work { services, transport, items, events, is_orphaned } = work;
        let mut scope = Scope { transport, services, inbox: &self.inbox, handle: &self.handle };
        let has_items = self.inbox.has_items();
        if has_items {
            self.inbox.take(items);
        }
        for item in items.drain(..) {
            match item {
                Item::Woken(id) => scope.on_woken(id),
                Item::Call(call) => call(&mut scope),
                Item::Orphaned => *is_orphaned = true,
                Item::Stop => return Outcome::Stopped,
            }
            scope.advance_touched();
        }
        let has_events = transport.poll(events) > 0;
        for event in events.drain(..) {
            match event.kind {
                EventKind::Notified(value) => Status::notify(&self.status, value),
                _ => scope.deliver(event),
            }
        }
        scope.advance_touched();
        match has_items || has_events {
            _ if *is_orphaned && services.is_empty() => Outcome::Stopped,
            true => Outcome::Busy,
            false => Outcome::Idle,
        }
    }

    fn stop(&self, cause: Error) {
        /// Tells those who wait for the end, also if dropping the transport panics.
        struct Ending<'a>(&'a Core, Error);
        impl Drop for Ending<'_> {
            fn drop(&mut self) {
                Status::stop(&self.0.status, self.1);
                self.0.task.take().into_iter().for_each(Waker::wake);
            }
        }
        let Some(work) = self.work.try_borrow_mut().ok().and_then(|mut work| work.take()) else {
            return;
        };
        let (_ending, mut work) = (Ending(self, cause), work);
        self.inbox.close();
        work.services.stop(cause);
        // A blocking call may sleep in the transport.
        work.transport.waker().wake();
    }
}
