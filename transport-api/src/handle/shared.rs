//! State under a lock, with the tasks that wait for it to change.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use smallvec::SmallVec;

use crate::sync::{Mutex, MutexGuard, lock};

/// One of the things that tasks wait for in a [`Shared`]. They are numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Topic(pub usize);

/// Those who wait for a topic, by their rising tickets.
type Line = VecDeque<(u64, Option<Waker>)>;

struct Inner<S> {
    state: S,
    lines: Vec<Line>,
}

impl<S> Inner<S> {
    fn line(&mut self, Topic(topic): Topic) -> &mut Line {
        if self.lines.len() <= topic {
            self.lines.resize_with(topic + 1, Line::new);
        }
        &mut self.lines[topic]
    }
}

/// A value that threads share, and can wait for.
#[derive(derive_more::Debug)]
#[debug("Shared")]
pub struct Shared<S>(Mutex<Inner<S>>);

impl<S> Shared<S> {
    /// Shares `state`.
    pub fn new(state: S) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Inner { state, lines: Vec::new() })))
    }

    /// Locks it. Drop no buffer, and nothing else that may use a waker, before the guard.
    pub fn lock(&self) -> Guard<'_, S> {
        Guard { inner: lock(&self.0), deferred: Deferred::default() }
    }

    /// Waits until `check` gives something. It runs at once, and after each wake-up for `topic`.
    pub async fn until<R>(
        self: &Arc<Self>,
        topic: Topic,
        mut check: impl FnMut(&mut Guard<'_, S>) -> Option<R>,
    ) -> R {
        let mut waiter = Waiter::new(topic);
        poll_fn(|cx| waiter.poll(self, cx, |state, _| check(state))).await
    }
}

/// What must wait until the lock is free, as using or dropping a waker can run any code.
#[derive(Default)]
struct Deferred {
    woken: SmallVec<[Waker; 4]>,
    replaced: Option<Waker>,
}

impl Drop for Deferred {
    fn drop(&mut self) {
        self.woken.drain(..).for_each(Waker::wake);
    }
}

/// A locked [`Shared`]. The wake-ups that it is asked for follow when it is dropped.
#[derive(derive_more::Debug)]
#[debug("Guard")]
pub struct Guard<'a, S> {
    // Fields drop in this order.
    inner: MutexGuard<'a, Inner<S>>,
    deferred: Deferred,
}

impl<S> Guard<'_, S> {
    /// Wakes all who wait for `topic`.
    pub fn wake_all(&mut self, topic: Topic) {
        self.wake_up_to(usize::MAX, topic);
    }

    /// Wakes the one who has waited longest for `topic`. When it leaves, it wakes the next.
    pub fn wake_first(&mut self, topic: Topic) {
        self.wake_up_to(1, topic);
    }

    fn wake_up_to(&mut self, count: usize, Topic(topic): Topic) {
        if let Some(line) = self.inner.lines.get_mut(topic) {
            let wakers = line.iter_mut().take(count).filter_map(|(_, waker)| waker.take());
            self.deferred.woken.extend(wakers);
        }
    }

    /// Uses a waker that the state holds itself.
    pub fn wake(&mut self, waker: Option<Waker>) {
        self.deferred.woken.extend(waker);
    }

    /// Drops such a waker unused. There is room for one.
    pub fn discard(&mut self, waker: Option<Waker>) {
        self.deferred.replaced = waker;
    }

    fn leave(&mut self, topic: Topic, ticket: u64) {
        let line = self.inner.line(topic);
        let position = line.partition_point(|(earlier, _)| *earlier < ticket);
        let own = line.remove(position).and_then(|(_, waker)| waker);
        self.discard(own);
        if position == 0 {
            self.wake_first(topic);
        }
    }
}

impl<S> Deref for Guard<'_, S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.inner.state
    }
}

impl<S> DerefMut for Guard<'_, S> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.inner.state
    }
}

/// One future's place among those who wait for a topic. Dropping it gives the place up.
#[derive(derive_more::Debug)]
#[debug("Waiter({:?})", self.topic)]
pub struct Waiter<S> {
    topic: Topic,
    place: Option<(Arc<Shared<S>>, u64)>,
}

impl<S> Waiter<S> {
    /// One that has no place yet.
    pub fn new(topic: Topic) -> Self {
        Self { topic, place: None }
    }

    /// What it waits for.
    pub fn topic(&self) -> Topic {
        self.topic
    }

    /// Runs `check`, and waits in line if that gives nothing. `check` is told whether nobody waits
    /// ahead of this one. `shared` must be the same in every call.
    pub fn poll<R>(
        &mut self,
        shared: &Arc<Shared<S>>,
        cx: &Context<'_>,
        check: impl FnOnce(&mut Guard<'_, S>, bool) -> Option<R>,
    ) -> Poll<R> {
        let mut guard = shared.lock();
        let ticket = self.place.as_ref().map(|(_, ticket)| *ticket);
        let first = guard.inner.line(self.topic).front().map(|(ticket, _)| *ticket);
        if let Some(found) = check(&mut guard, first == ticket) {
            if let Some((_, ticket)) = self.place.take() {
                guard.leave(self.topic, ticket);
            }
            return Poll::Ready(found);
        }
        let (line, waker) = (guard.inner.line(self.topic), Some(cx.waker().clone()));
        if let Some(ticket) = ticket {
            let position = line.partition_point(|(earlier, _)| *earlier < ticket);
            let earlier = std::mem::replace(&mut line[position].1, waker);
            guard.discard(earlier);
        } else {
            let ticket = line.back().map_or(0, |(last, _)| last + 1);
            line.push_back((ticket, waker));
            self.place = Some((shared.clone(), ticket));
        }
        Poll::Pending
    }
}

impl<S> Drop for Waiter<S> {
    fn drop(&mut self) {
        if let Some((shared, ticket)) = self.place.take() {
            shared.lock().leave(self.topic, ticket);
        }
    }
}
