//! A lock-free stack of slot numbers. Last in, first out keeps buffers warm in the cache.

use std::task::Waker;

use crate::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use crate::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use crate::sync::{Mutex, lock};

/// Added to the head by every pop, so that a stale compare-and-swap fails.
const TAG_STEP: u64 = 1 << 32;

pub(super) struct FreeList {
    /// A tag in the upper half and the top slot in the lower. `next.len()` ends the stack.
    head: AtomicU64,
    next: Box<[AtomicU32]>,
    awaited: AtomicBool,
    waiters: Mutex<Vec<Waker>>,
}

fn with_top(head: u64, slot: u32) -> u64 {
    head & !u64::from(u32::MAX) | u64::from(slot)
}

impl FreeList {
    /// A list in which the slots `0..count` are free.
    pub(super) fn new(count: u32) -> Self {
        Self {
            head: AtomicU64::new(0),
            next: (1..=count).map(AtomicU32::new).collect(),
            awaited: AtomicBool::new(false),
            waiters: Mutex::default(),
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.next.len()
    }

    #[inline]
    pub(super) fn pop(&self) -> Option<u32> {
        let mut head = self.head.load(SeqCst);
        loop {
            let below = self.next.get(head as u32 as usize)?.load(Relaxed);
            let popped = with_top(head, below).wrapping_add(TAG_STEP);
            match self.head.compare_exchange_weak(head, popped, SeqCst, SeqCst) {
                Ok(_) => return Some(head as u32),
                Err(current) => head = current,
            }
        }
    }

    /// Frees a slot that `pop` gave. Returns whether `wake_waiters` must follow.
    #[inline]
    #[must_use]
    pub(super) fn push(&self, slot: u32) -> bool {
        let Some(link) = self.next.get(slot as usize) else { return false };
        let mut head = self.head.load(Relaxed);
        loop {
            link.store(head as u32, Relaxed);
            match self.head.compare_exchange_weak(head, with_top(head, slot), SeqCst, Relaxed) {
                Ok(_) => break,
                Err(current) => head = current,
            }
        }
        self.awaited.load(SeqCst)
    }

    pub(super) fn wake_waiters(&self) {
        self.awaited.store(false, SeqCst);
        // One at a time: the list keeps its allocation, and no waker runs under the lock.
        let waiting = lock(&self.waiters).len();
        for _ in 0..waiting {
            let waiter = {
                let mut waiters = lock(&self.waiters);
                (!waiters.is_empty()).then(|| waiters.remove(0))
            };
            waiter.into_iter().for_each(Waker::wake);
        }
    }

    /// Pops, or else has the next push wake `waker`.
    pub(super) fn pop_or_wait(&self, waker: &Waker) -> Option<u32> {
        self.pop().or_else(|| {
            let mut waiters = lock(&self.waiters);
            if !waiters.iter().any(|waiter| waiter.will_wake(waker)) {
                waiters.push(waker.clone());
            }
            self.awaited.store(true, SeqCst);
            self.pop()
        })
    }

    /// Walks the stack, so it is exact only while no other thread uses it.
    pub(super) fn len(&self) -> usize {
        let top = self.next.get(self.head.load(Acquire) as u32 as usize);
        std::iter::successors(top, |link| self.next.get(link.load(Relaxed) as usize))
            .take(self.capacity())
            .count()
    }
}
