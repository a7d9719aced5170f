//! Sending in place from a ring that something else fills.

use std::collections::VecDeque;
use std::task::{Context, Poll};

use super::{Parts, Slice};
use crate::error::cause;
use crate::{Error, Step};

/// The most pieces that a ring can have in flight.
const MAX_IN_FLIGHT: usize = 1 << 20;

/// The consumer's side of a ring that a card or another process fills.
///
/// [`take`](Self::take) hands out the next bytes to be sent in place. Pieces may go to different
/// peers and be dropped in any order; [`free_position`](Self::free_position) passes a piece only
/// when it and all before it are dropped. Positions count bytes from the start and never wrap.
/// How far the producer has written is for the caller to know.
#[derive(Debug)]
pub struct Ring {
    memory: Slice,
    max_in_flight: usize,
    taken: u64,
    free: u64,
    /// Where each piece in flight ends, oldest first.
    ends: VecDeque<u64>,
    oldest_lease: usize,
}

impl Ring {
    /// A ring over `memory` at position 0, with at most `max_in_flight` pieces out at a time
    /// (1 to 1,048,576).
    pub fn new(memory: Slice, max_in_flight: usize) -> Result<Self, Error> {
        if memory.is_empty() {
            return Err(cause::EMPTY_MEMORY.at(Step::UseMemory));
        }
        if !(1..=MAX_IN_FLIGHT).contains(&max_in_flight) {
            return Err(cause::RING_PIECES.at(Step::UseMemory).sizes(max_in_flight, MAX_IN_FLIGHT));
        }
        Ok(Self {
            memory: memory.with_leases(max_in_flight),
            max_in_flight,
            taken: 0,
            free: 0,
            ends: VecDeque::with_capacity(max_in_flight),
            oldest_lease: 0,
        })
    }

    /// Starts at `position` instead, to join a producer that is already running. Pieces taken
    /// before this no longer hold the free position back.
    #[must_use]
    pub fn starting_at(self, position: u64) -> Self {
        let memory = self.memory.with_leases(self.max_in_flight);
        let ends = VecDeque::with_capacity(self.max_in_flight);
        Self { memory, taken: position, free: position, ends, ..self }
    }

    /// The ring's size in bytes.
    pub fn size(&self) -> usize {
        self.memory.len()
    }

    /// The position of the next byte that `take` gives.
    pub fn taken_position(&self) -> u64 {
        self.taken
    }

    /// The position up to which the producer may reuse the memory.
    pub fn free_position(&mut self) -> u64 {
        while let Some(&end) = self.ends.front() {
            if self.memory.is_held(self.oldest_lease) {
                break;
            }
            self.free = end;
            self.ends.pop_front();
            self.oldest_lease = (self.oldest_lease + 1) % self.max_in_flight;
        }
        self.free
    }

    /// Waits until the free position is past `seen`, and returns it.
    pub fn poll_free_position(&mut self, seen: u64, cx: &mut Context<'_>) -> Poll<u64> {
        if self.free_position() <= seen {
            self.memory.await_lease(cx.waker());
        }
        Some(self.free_position()).filter(|free| *free > seen).map_or(Poll::Pending, Poll::Ready)
    }

    /// The next `len` bytes: one part, or two where they wrap. Drop them unsent to skip them.
    ///
    /// The error is retryable while earlier pieces are in the way.
    pub fn take(&mut self, len: usize) -> Result<Parts, Error> {
        self.take_overlapping(len, 0)
    }

    /// Like [`take`](Self::take), with `overlap` more bytes at the end, with which the next piece
    /// begins again. Time slices overlap like this, so that no signal is cut in two.
    pub fn take_overlapping(&mut self, step: usize, overlap: usize) -> Result<Parts, Error> {
        let (size, len) = (self.size(), step.saturating_add(overlap));
        if len > size {
            return Err(cause::OUT_OF_RANGE.at(Step::UseMemory).sizes(size, 0));
        }
        let free = self.free_position();
        let used = self.taken.wrapping_sub(free) as usize;
        if len > size - used || self.ends.len() == self.max_in_flight {
            return Err(cause::RING_FULL.at(Step::UseMemory));
        }
        let lease = (self.oldest_lease + self.ends.len()) % self.max_in_flight;
        let start = (self.taken % size as u64) as usize;
        let before_wrap = len.min(size - start);
        let mut parts = Parts::from(self.memory.leased(start..start + before_wrap, lease));
        if before_wrap < len {
            parts.push(self.memory.leased(0..len - before_wrap, lease));
        }
        self.taken = self.taken.wrapping_add(step as u64);
        self.ends.push_back(self.taken);
        Ok(parts)
    }
}
