//! Every interleaving of the code that threads share. It is compiled here against loom's types.
#![allow(dead_code)]

#[path = "../src/memory/free_list.rs"]
mod free_list;
#[path = "../src/handle/inbox.rs"]
mod inbox;
#[path = "../src/engine/state/mailbox.rs"]
mod mailbox;
#[path = "../src/handle/reply.rs"]
mod reply;
#[path = "../src/handle/shared.rs"]
mod shared;
#[path = "../src/provider/wake_state.rs"]
mod wake_state;

mod memory {
    pub(crate) struct Released;
}

mod sync {
    pub(crate) use loom::sync::{Mutex, MutexGuard};

    /// loom takes `SeqCst` accesses for `AcqRel`, but has `SeqCst` fences. So these add those.
    pub(crate) mod atomic {
        pub(crate) use loom::sync::atomic::{AtomicU8, AtomicU32, Ordering};

        macro_rules! fenced {
            ($($name:ident($value:ty)),*) => {$(
                pub(crate) struct $name(loom::sync::atomic::$name);

                impl std::ops::Deref for $name {
                    type Target = loom::sync::atomic::$name;

                    fn deref(&self) -> &Self::Target {
                        &self.0
                    }
                }

                impl $name {
                    pub(crate) fn new(value: $value) -> Self {
                        Self(value.into())
                    }

                    pub(crate) fn load(&self, order: Ordering) -> $value {
                        if order == Ordering::SeqCst {
                            loom::sync::atomic::fence(order);
                        }
                        self.0.load(order)
                    }
                }
            )*};
        }

        fenced!(AtomicBool(bool), AtomicU64(u64));
    }

    pub(crate) fn lock<T>(mutex: &Mutex<T>) -> loom::sync::MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }
}

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use free_list::FreeList;
use inbox::{Inbox, Item};
use loom::cell::UnsafeCell;
use loom::sync::Condvar;
use loom::thread;
use mailbox::{Dropped, Mailbox};
use reply::Reply;
use shared::{Shared, Topic, Waiter};
use sync::{Mutex, lock};
use wake_state::WakeState;

/// The transport's sleeper, with a condition variable for its eventfd. A lost wake-up is a deadlock.
#[derive(Default)]
struct Sleeper {
    state: WakeState,
    signalled: Mutex<bool>,
    changed: Condvar,
}

impl Sleeper {
    fn sleep(&self) {
        if self.state.arm() {
            let mut signalled = lock(&self.signalled);
            while !std::mem::take(&mut *signalled) {
                signalled = self.changed.wait(signalled).unwrap();
            }
            drop(signalled);
            self.state.end_sleep();
        }
    }

    fn until<T>(&self, mut poll: impl FnMut() -> Option<T>) -> T {
        loop {
            match poll() {
                Some(value) => return value,
                None => self.sleep(),
            }
        }
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        if self.state.wake() {
            *lock(&self.signalled) = true;
            self.changed.notify_one();
        }
    }
}

fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(3));
    builder.check(model);
}

fn give_back(list: &FreeList, slot: u32) {
    if list.push(slot as usize) {
        list.wake_waiters();
    }
}

#[test]
fn a_buffer_has_one_user_at_a_time_and_none_is_lost() {
    explore(|| {
        // loom reports two accesses to a cell that nothing orders.
        let pool = loom::sync::Arc::new((FreeList::new(3), [(); 3].map(UnsafeCell::new)));
        let take = |pool: &(FreeList, [UnsafeCell<()>; 3])| {
            let slot = pool.0.pop().unwrap();
            pool.1[slot as usize].with_mut(|_| ());
            slot
        };
        let theirs = pool.clone();
        // Taking two and returning the first is what makes another thread's view of the top stale.
        let other = thread::spawn(move || {
            let (first, second) = (take(&theirs), take(&theirs));
            give_back(&theirs.0, first);
            second
        });
        let ours = take(&pool);
        let mut slots = vec![ours, other.join().unwrap()];
        slots.extend(std::iter::from_fn(|| pool.0.pop()).take(3));
        slots.sort_unstable();
        assert_eq!(slots, [0, 1, 2]);
    });
}

#[test]
fn buffers_that_return_from_other_threads_wake_the_one_that_waits() {
    explore(|| {
        let (list, sleeper) = (Arc::new(FreeList::new(2)), Arc::new(Sleeper::default()));
        for slot in [list.pop().unwrap(), list.pop().unwrap()] {
            let list = list.clone();
            thread::spawn(move || give_back(&list, slot));
        }
        let waker = Waker::from(sleeper.clone());
        let [one, other] = [(); 2].map(|()| sleeper.until(|| list.pop_or_wait(&waker)));
        assert_eq!(one + other, 1);
    });
}

#[test]
fn a_wake_up_that_is_postponed_is_not_lost() {
    explore(|| {
        let (list, sleeper) = (Arc::new(FreeList::new(2)), Arc::new(Sleeper::default()));
        let (slots, theirs) = ([list.pop().unwrap(), list.pop().unwrap()], list.clone());
        thread::spawn(move || {
            let must_wake = theirs.postpone_waking();
            slots.into_iter().for_each(|slot| give_back(&theirs, slot));
            if must_wake {
                theirs.wake_waiters();
            }
        });
        let waker = Waker::from(sleeper.clone());
        let [one, other] = [(); 2].map(|()| sleeper.until(|| list.pop_or_wait(&waker)));
        assert_eq!(one + other, 1);
    });
}

#[test]
fn values_dropped_on_other_threads_reach_a_transport_that_sleeps() {
    explore(|| {
        let sleeper = Arc::new(Sleeper::default());
        let mailbox = Arc::new(Mailbox::new(sleeper.clone().into()));
        for id in [1, 2] {
            let post = mailbox.sender();
            thread::spawn(move || post(Dropped::Request(id)));
        }
        let mut received = Vec::new();
        while received.len() < 2 {
            received.extend(sleeper.until(|| mailbox.has_messages().then(|| mailbox.take())));
        }
        let id = |message: &Dropped| if let Dropped::Request(id) = message { *id } else { 0 };
        assert_eq!(received.iter().map(id).sum::<u64>(), 3);
    });
}

/// An executor that sleeps between polls, so that a lost wake-up is a deadlock.
fn block_on<F: Future>(future: F) -> F::Output {
    let sleeper = Arc::new(Sleeper::default());
    let (mut future, waker) = (pin!(future), Waker::from(sleeper.clone()));
    sleeper.until(|| match future.as_mut().poll(&mut Context::from_waker(&waker)) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    })
}

/// What a driver that sleeps finds in its inbox next.
fn next_items<C: Send + 'static>(inbox: &Inbox<C>, driver: &Sleeper) -> Vec<Item<C>> {
    let mut items = Vec::new();
    driver.until(|| inbox.has_items().then(|| inbox.take(&mut items)));
    items
}

const ROOM: Topic = Topic(0);

/// Adds to a queue of one place in its turn, as a channel's handle does.
async fn enqueue(queue: &Arc<Shared<VecDeque<u32>>>, value: u32) {
    let mut waiter = Waiter::new(ROOM);
    poll_fn(|cx| {
        waiter.poll(queue, cx, |queue, is_first| {
            (is_first && queue.is_empty()).then(|| queue.push_back(value))
        })
    })
    .await;
}

#[test]
fn what_two_threads_queue_reaches_a_driver_that_sleeps() {
    explore(|| {
        let (driver, queue) = (Arc::new(Sleeper::default()), Shared::new(VecDeque::new()));
        let inbox = Inbox::<()>::new(driver.clone().into());
        let service = inbox.service_waker(7);
        for value in [1, 2] {
            let (queue, service) = (queue.clone(), Waker::from(service.clone()));
            thread::spawn(move || {
                block_on(enqueue(&queue, value));
                service.wake();
            });
        }
        let mut sum = 0;
        while sum < 3 {
            assert!(matches!(next_items(&inbox, &driver)[..], [Item::Woken(7)]));
            service.rearm();
            let mut queue = queue.lock();
            sum += queue.pop_front().unwrap_or(0);
            queue.wake_first(ROOM);
        }
    });
}

#[test]
fn a_waiter_that_is_dropped_passes_its_wake_up_on() {
    explore(|| {
        let queue = Shared::new(VecDeque::from([0]));
        let mut first = Box::pin(enqueue(&queue, 1));
        assert!(first.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        let (theirs, drivers) = (queue.clone(), queue.clone());
        let second = thread::spawn(move || block_on(enqueue(&theirs, 2)));
        thread::spawn(move || {
            let mut queue = drivers.lock();
            queue.pop_front();
            queue.wake_first(ROOM);
        });
        drop(first);
        second.join().unwrap();
        assert_eq!(*queue.lock(), [2]);
    });
}

#[test]
fn a_call_is_answered_or_fails_when_the_driver_stops() {
    explore(|| {
        let inbox = Inbox::<Reply<u32>>::new(Waker::noop().clone());
        let theirs = inbox.clone();
        let caller = thread::spawn(move || {
            let (reply, replied) = Reply::new();
            block_on(theirs.call(reply));
            block_on(replied)
        });
        let mut items = Vec::new();
        inbox.take(&mut items);
        let answered = items.pop().map(|item| {
            let Item::Call(reply) = item else { unreachable!() };
            reply.send(5);
            5
        });
        inbox.close();
        assert_eq!(caller.join().unwrap(), answered);
    });
}
