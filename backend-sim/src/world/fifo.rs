//! A queue that seldom allocates.

use std::collections::VecDeque;

/// A queue that holds its first item in place. Most of an endpoint's queues never have a second.
pub(super) struct Fifo<T> {
    /// `None` only if the queue is empty.
    first: Option<T>,
    rest: VecDeque<T>,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { first: None, rest: VecDeque::new() }
    }
}

impl<T> Fifo<T> {
    pub(super) fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.rest.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    pub(super) fn front(&self) -> Option<&T> {
        self.first.as_ref()
    }

    #[inline]
    pub(super) fn push_back(&mut self, item: T) {
        if self.first.is_none() { self.first = Some(item) } else { self.rest.push_back(item) }
    }

    pub(super) fn push_front(&mut self, item: T) {
        self.first.replace(item).into_iter().for_each(|second| self.rest.push_front(second));
    }

    #[inline]
    pub(super) fn pop_front(&mut self) -> Option<T> {
        std::mem::replace(&mut self.first, self.rest.pop_front())
    }

    pub(super) fn take_all(&mut self) -> impl Iterator<Item = T> + use<T> {
        self.first.take().into_iter().chain(std::mem::take(&mut self.rest))
    }
}
