//! A lock-free stack of slot numbers. Last in, first out keeps buffers warm in the cache.

use std::task::Waker;

use crate::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use crate::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use crate::sync::{Mutex, lock};

pub(super) struct FreeList {
    /// The lower half is the top slot, and `links.len()` ends the stack. Every change adds to the
    /// whole, so the same top comes back with another upper half, and a stale swap fails.
    head: AtomicU64,
    /// For each free slot, the wrapping distance to the one below it.
    links: Box<[AtomicU32]>,
    awaited: AtomicBool,
    waiters: Mutex<Vec<Waker>>,
}

impl FreeList {
    /// A list in which the slots `0..count` are free.
    pub(super) fn new(count: u32) -> Self {
        Self {
            head: AtomicU64::new(0),
            links: (0..count).map(|_| AtomicU32::new(1)).collect(),
            awaited: AtomicBool::new(false),
            waiters: Mutex::default(),
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.links.len()
    }

    #[inline]
    pub(super) fn pop(&self) -> Option<u32> {
        let mut head = self.head.load(SeqCst);
        loop {
            let distance = self.links.get(head as u32 as usize)?.load(Relaxed);
            let popped = head.wrapping_add(distance.into());
            match self.head.compare_exchange_weak(head, popped, SeqCst, SeqCst) {
                Ok(_) => return Some(head as u32),
                Err(current) => head = current,
            }
            std::hint::cold_path();
        }
    }

    /// Frees a slot that `pop` gave. Returns whether `wake_waiters` must follow.
    #[inline]
    #[must_use]
    pub(super) fn push(&self, slot: usize) -> bool {
        let Some(link) = self.links.get(slot) else { return false };
        let mut head = self.head.load(Relaxed);
        loop {
            let distance = (head as u32).wrapping_sub(slot as u32);
            link.store(distance, Relaxed);
            let pushed = head.wrapping_add(distance.wrapping_neg().into());
            match self.head.compare_exchange_weak(head, pushed, SeqCst, Relaxed) {
                Ok(_) => break,
                Err(current) => head = current,
            }
            std::hint::cold_path();
        }
        self.awaited.load(SeqCst)
    }

    /// Keeps pushes from waking those who wait now. Returns whether `wake_waiters` must follow.
    #[must_use]
    pub(super) fn postpone_waking(&self) -> bool {
        self.awaited.load(Relaxed) && self.awaited.swap(false, SeqCst)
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
        let mut slot = self.head.load(Acquire) as u32;
        let below = || {
            slot = slot.wrapping_add(self.links.get(slot as usize)?.load(Relaxed));
            Some(slot)
        };
        std::iter::from_fn(below).take(self.capacity()).count()
    }
}
