//! Makes futures that wait for the same thing take it in the order of their first poll.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

#[derive(Debug, Default)]
pub(super) struct WaitQueue {
    /// Whether `places` has any. Every send asks, and this needs no borrow.
    is_occupied: Cell<bool>,
    /// In the order of their numbers.
    places: RefCell<VecDeque<(u64, Option<Waker>)>>,
}

/// A future's position in a queue. Dropping it lets the next one have its turn.
pub(super) struct Position<'a> {
    queue: &'a WaitQueue,
    number: u64,
}

impl WaitQueue {
    #[inline(always)]
    pub(super) fn is_occupied(&self) -> bool {
        self.is_occupied.get()
    }

    pub(super) fn join(&self) -> Position<'_> {
        let mut places = self.places.borrow_mut();
        let number = places.back().map_or(0, |(last, _)| last + 1);
        places.push_back((number, None));
        self.is_occupied.set(true);
        Position { queue: self, number }
    }
}

impl Position<'_> {
    fn position(&self, places: &VecDeque<(u64, Option<Waker>)>) -> usize {
        places.partition_point(|(number, _)| *number < self.number)
    }

    /// Ready once all who came earlier have left.
    pub(super) fn poll_turn(&self, cx: &Context<'_>) -> Poll<()> {
        let mut places = self.queue.places.borrow_mut();
        let position = self.position(&places);
        if position == 0 {
            return Poll::Ready(());
        }
        let earlier = places[position].1.replace(cx.waker().clone());
        // Dropping a waker can drop a task, which may have a position here.
        drop((places, earlier));
        Poll::Pending
    }
}

impl Drop for Position<'_> {
    fn drop(&mut self) {
        let mut places = self.queue.places.borrow_mut();
        let position = self.position(&places);
        let own = places.remove(position);
        self.queue.is_occupied.set(!places.is_empty());
        let next = places.front_mut().filter(|_| position == 0).and_then(|next| next.1.take());
        drop((places, own));
        next.into_iter().for_each(Waker::wake);
    }
}
