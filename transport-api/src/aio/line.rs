//! Makes futures that wait for the same thing take it in the order of their first poll.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

#[derive(Debug, Default)]
pub(super) struct Line {
    /// Whether `places` has any. Every send asks, and this needs no borrow.
    is_occupied: Cell<bool>,
    /// In the order of their numbers.
    places: RefCell<VecDeque<(u64, Option<Waker>)>>,
}

/// A future's place in a line. Dropping it lets the next one have its turn.
pub(super) struct Place<'a> {
    line: &'a Line,
    number: u64,
}

impl Line {
    #[inline(always)]
    pub(super) fn is_occupied(&self) -> bool {
        self.is_occupied.get()
    }

    pub(super) fn join(&self) -> Place<'_> {
        let mut places = self.places.borrow_mut();
        let number = places.back().map_or(0, |(last, _)| last + 1);
        places.push_back((number, None));
        self.is_occupied.set(true);
        Place { line: self, number }
    }
}

impl Place<'_> {
    fn position(&self, places: &VecDeque<(u64, Option<Waker>)>) -> usize {
        places.partition_point(|(number, _)| *number < self.number)
    }

    /// Ready once all who came earlier have left.
    pub(super) fn poll_turn(&self, cx: &Context<'_>) -> Poll<()> {
        let mut places = self.line.places.borrow_mut();
        let position = self.position(&places);
        if position == 0 {
            return Poll::Ready(());
        }
        let earlier = places[position].1.replace(cx.waker().clone());
        // Dropping a waker can drop a task, which may have a place here.
        drop((places, earlier));
        Poll::Pending
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut places = self.line.places.borrow_mut();
        let position = self.position(&places);
        let own = places.remove(position);
        self.line.is_occupied.set(!places.is_empty());
        let next = places.front_mut().filter(|_| position == 0).and_then(|next| next.1.take());
        drop((places, own));
        next.into_iter().for_each(Waker::wake);
    }
}
