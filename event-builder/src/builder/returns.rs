//! What comes back from the sink, on any thread.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;

use super::block::Contents;
use crate::{Cause, EventCounts};

#[derive(Debug)]
pub(super) enum Loss {
    Failed(Cause),
    Abandoned,
}

#[derive(Debug)]
pub(super) struct GivenBack {
    /// `None` if the block was given back before.
    pub(super) contents: Option<Contents>,
    pub(super) run_number: u64,
    pub(super) loss: Loss,
}

#[derive(Debug)]
pub(super) struct Returns {
    /// Something has come back since the node last looked.
    pub(super) pending: AtomicBool,
    /// Blocks that the sink has not dropped yet.
    pub(super) kept: AtomicUsize,
    /// Their events by integrity. Those of a block that was given back stay until the node sees that.
    events: [AtomicU64; 3],
    given_back: Mutex<Vec<GivenBack>>,
    pub(super) waker: Waker,
}

impl Returns {
    pub(super) fn new(waker: Waker) -> Self {
        let (pending, kept, events, given_back) = Default::default();
        Self { pending, kept, events, given_back, waker }
    }

    pub(super) fn take_given_back(&self) -> Vec<GivenBack> {
        std::mem::take(&mut self.given_back.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(super) fn in_sink(&self) -> EventCounts {
        let [built, incomplete, corrupt] =
            self.events.each_ref().map(|n| n.load(Ordering::Relaxed));
        EventCounts { built, incomplete, corrupt }
    }

    pub(super) fn leave_sink(&self, counts: [u64; 3]) {
        for (events, count) in self.events.iter().zip(counts).filter(|(_, count)| *count > 0) {
            events.fetch_sub(count, Ordering::Relaxed);
        }
    }

    fn wake(&self) {
        self.pending.store(true, Ordering::Release);
        self.waker.wake_by_ref();
    }
}

/// Tells the node what becomes of one block.
#[derive(Debug)]
pub(super) struct Ticket {
    returns: Arc<Returns>,
    counts: [u64; 3],
    pub(super) run_number: u64,
    is_lost: AtomicBool,
}

impl Ticket {
    pub(super) fn new(returns: &Arc<Returns>, counts: [u64; 3], run_number: u64) -> Self {
        returns.kept.fetch_add(1, Ordering::Relaxed);
        for (events, count) in returns.events.iter().zip(counts).filter(|(_, count)| *count > 0) {
            events.fetch_add(count, Ordering::Relaxed);
        }
        Self { returns: returns.clone(), counts, run_number, is_lost: AtomicBool::new(false) }
    }

    pub(super) fn give_back(&self, contents: &Contents, loss: Loss) {
        let contents = (!self.is_lost.swap(true, Ordering::Relaxed)).then(|| contents.clone());
        let given_back = GivenBack { contents, run_number: self.run_number, loss };
        self.returns.given_back.lock().unwrap_or_else(PoisonError::into_inner).push(given_back);
        self.returns.wake();
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !*self.is_lost.get_mut() {
            self.returns.leave_sink(self.counts);
        }
        self.returns.kept.fetch_sub(1, Ordering::Relaxed);
        self.returns.wake();
    }
}
