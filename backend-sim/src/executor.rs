//! Keeps the tasks, and knows which of them are ready.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::panic::Location;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use evfab_api::{Event, Transport};
use rand::Rng;
use rand::seq::SliceRandom;

use crate::runtime::Runtime;
use crate::sync::lock;

pub(crate) type BoxFuture = Pin<Box<dyn Future<Output = ()>>>;

#[derive(Default)]
struct ReadyList {
    any: AtomicBool,
    tasks: Mutex<Vec<usize>>,
}

struct TaskWaker {
    key: usize,
    queued: AtomicBool,
    ready: Arc<ReadyList>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.queued.swap(true, SeqCst) {
            lock(&self.ready.tasks).push(self.key);
            self.ready.any.store(true, SeqCst);
        }
    }
}

struct Slot {
    /// `None` while it is being polled.
    future: Option<BoxFuture>,
    waker: Arc<TaskWaker>,
    /// The node whose crash ends it.
    owner: Option<usize>,
    /// The owner, or else the node whose transport it last polled.
    host: Option<usize>,
    spawned_at: &'static Location<'static>,
    /// Its turn came while it was blocked further up the stack.
    missed_turn: bool,
}

#[derive(Default)]
pub(crate) struct Executor {
    slots: RefCell<slab::Slab<Slot>>,
    ready: Arc<ReadyList>,
    /// The rest of this round.
    line: RefCell<Vec<usize>>,
    /// How many polls are on the stack.
    depth: Cell<usize>,
    current_host: Cell<Option<usize>>,
}

impl Executor {
    pub(crate) fn add(
        &self,
        future: BoxFuture,
        owner: Option<usize>,
        spawned_at: &'static Location<'static>,
    ) {
        let mut slots = self.slots.borrow_mut();
        let (key, ready) = (slots.vacant_key(), self.ready.clone());
        let waker = Arc::new(TaskWaker { key, queued: AtomicBool::new(false), ready });
        waker.wake_by_ref();
        let future = Some(future);
        slots.insert(Slot { future, waker, owner, host: owner, spawned_at, missed_turn: false });
    }

    #[inline]
    pub(crate) fn set_current_host(&self, host: usize) {
        self.current_host.set(Some(host));
    }

    pub(crate) fn is_in_task(&self) -> bool {
        self.depth.get() > 0
    }

    #[inline]
    pub(crate) fn has_ready(&self) -> bool {
        self.ready.any.load(SeqCst) || !self.line.borrow().is_empty()
    }

    /// Lines up the ready tasks. A task that blocks goes on with the same line.
    pub(crate) fn start_round(&self, random: &mut impl Rng) {
        self.ready.any.store(false, SeqCst);
        let mut line = self.line.borrow_mut();
        line.append(&mut lock(&self.ready.tasks));
        line.shuffle(random);
    }

    pub(crate) fn next_in_line(&self) -> Option<usize> {
        self.line.borrow_mut().pop()
    }

    pub(crate) fn put_off(&self, key: usize) {
        lock(&self.ready.tasks).push(key);
        self.ready.any.store(true, SeqCst);
    }

    pub(crate) fn host_of(&self, key: usize) -> Option<usize> {
        self.slots.borrow().get(key)?.host
    }

    pub(crate) fn poll(&self, key: usize) {
        let mut slots = self.slots.borrow_mut();
        let Some(slot) = slots.get_mut(key) else { return };
        slot.waker.queued.store(false, SeqCst);
        let Some(mut future) = slot.future.take() else { return slot.missed_turn = true };
        let identity = slot.waker.clone();
        drop(slots);

        self.current_host.set(None);
        let waker = Waker::from(identity.clone());
        let polled = self.nested(|| future.as_mut().poll(&mut Context::from_waker(&waker)));

        let mut slots = self.slots.borrow_mut();
        match slots.get_mut(key).filter(|slot| Arc::ptr_eq(&slot.waker, &identity)) {
            Some(slot) if polled.is_pending() => {
                slot.future = Some(future);
                slot.host = slot.owner.or(self.current_host.get()).or(slot.host);
                if std::mem::take(&mut slot.missed_turn) {
                    waker.wake();
                }
                return;
            }
            Some(_) => drop(slots.remove(key)),
            None => {}
        }
        // The future's destructor may spawn.
        drop(slots);
    }

    /// Runs code during which a busy loop must not poll tasks, as they may share its transport.
    pub(crate) fn nested<T>(&self, code: impl FnOnce() -> T) -> T {
        struct Leave<'a>(&'a Cell<usize>);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                self.0.set(self.0.get() - 1);
            }
        }
        self.depth.set(self.depth.get() + 1);
        let _leave = Leave(&self.depth);
        code()
    }

    /// Drops the tasks of a node, or all. Returns how many.
    pub(crate) fn cancel(&self, owner: Option<usize>) -> usize {
        let mut doomed = Vec::new();
        self.slots.borrow_mut().retain(|_, slot| {
            let stays = owner.is_some() && slot.owner != owner;
            if !stays {
                doomed.push(slot.future.take());
            }
            stays
        });
        doomed.len()
    }

    /// The node of each task, and where it was spawned.
    pub(crate) fn tasks(&self) -> Vec<(Option<usize>, &'static Location<'static>)> {
        self.slots.borrow().iter().map(|(_, slot)| (slot.host, slot.spawned_at)).collect()
    }
}

struct Outcome<T> {
    ended: Cell<bool>,
    value: Cell<Option<T>>,
    waiter: Cell<Option<Waker>>,
    runtime: Weak<Runtime>,
}

/// Marks the end of a task, whether it finished or was dropped.
struct EndGuard<T>(Rc<Outcome<T>>);

impl<T> Drop for EndGuard<T> {
    fn drop(&mut self) {
        self.0.ended.set(true);
        self.0.waiter.take().into_iter().for_each(Waker::wake);
    }
}

/// A task's result as a future: `None` if its node crashed first. Dropping this lets it run on.
#[derive(derive_more::Debug)]
#[debug("Task(ended {:?})", self.0.ended.get())]
pub struct Task<T>(Rc<Outcome<T>>);

impl<T: 'static> Task<T> {
    pub(crate) fn wrap(
        runtime: &Rc<Runtime>,
        future: impl Future<Output = T> + 'static,
    ) -> (Self, BoxFuture) {
        let outcome = Rc::new(Outcome {
            ended: Cell::new(false),
            value: Cell::new(None),
            waiter: Cell::new(None),
            runtime: Rc::downgrade(runtime),
        });
        let end_guard = EndGuard(outcome.clone());
        let wrapped = async move {
            let end_guard = end_guard;
            end_guard.0.value.set(Some(future.await));
        };
        (Self(outcome), Box::pin(wrapped))
    }

    /// Whether it has finished or was killed.
    pub fn has_ended(&self) -> bool {
        self.0.ended.get()
    }
}

impl<T> Future for Task<T> {
    type Output = Option<T>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        if self.0.ended.get() {
            return Poll::Ready(self.0.value.take());
        }
        self.0.waiter.set(Some(cx.waker().clone()));
        self.0.runtime.upgrade().inspect(|runtime| runtime.check_executor(cx.waker()));
        Poll::Pending
    }
}

/// [`TransportExt::next_events`](evfab_api::TransportExt::next_events) for a task: polls until
/// there are events, lets other nodes run in between, and returns how many it appended.
///
/// This is all that poll-style code needs to run on many nodes. Cancel safe.
pub async fn wait_for_events<T: Transport + ?Sized>(
    transport: &T,
    events: &mut Vec<Event>,
) -> usize {
    poll_fn(|cx| match transport.poll(events) {
        0 => {
            if transport.poll_wait(cx).is_ready() {
                cx.waker().wake_by_ref();
            } else {
                transport.check_executor(cx.waker());
            }
            Poll::Pending
        }
        count => Poll::Ready(count),
    })
    .await
}
