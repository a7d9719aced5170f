//! The operations in flight on one queue of one channel, in the order of posting.

use crate::provider::OpId;
use crate::{Buffer, Completion, Error, EventKind, HandleId, Parts, Queue, RawError, Step};

const FEWEST_SLOTS: usize = 4;
/// No operation has this id.
const NO_ID: OpId = OpId(u64::MAX);

/// What an operation holds, and with that, what kind it is.
pub(crate) enum Payload {
    Buffer(Buffer),
    /// A receive that the engine posted from a shared pool.
    Pooled(Buffer),
    Parts(Parts),
    Write(Parts),
    Read(Parts),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Pending,
    /// With the message's length, for a receive.
    Done(usize),
    Failed(RawError),
    /// A notification used the receive up, so it must be posted again.
    Consumed,
}

pub(crate) struct Op {
    pub(crate) payload: Payload,
    pub(crate) token: u64,
    pub(crate) outcome: Outcome,
    /// What it holds of the transport's budget.
    pub(crate) charge: u8,
}

impl Payload {
    pub(crate) fn step(&self, queue: Queue) -> Step {
        match (self, queue) {
            (Self::Write(_), _) => Step::Write,
            (Self::Read(_), _) => Step::Read,
            (_, Queue::Send) => Step::Send,
            (_, Queue::Receive) => Step::Receive,
        }
    }

    /// The bytes of its contents.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Buffer(buffer) | Self::Pooled(buffer) => buffer.contents().len,
            Self::Parts(parts) | Self::Write(parts) | Self::Read(parts) => parts.total_len(),
        }
    }

    /// The most that it can receive.
    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        match self {
            Self::Buffer(buffer) | Self::Pooled(buffer) => buffer.capacity(),
            Self::Parts(parts) | Self::Write(parts) | Self::Read(parts) => {
                parts.iter().map(|part| part.whole().len).sum()
            }
        }
    }

    #[inline]
    pub(crate) fn set_received(&mut self, len: usize) {
        match self {
            Self::Buffer(buffer) | Self::Pooled(buffer) => buffer.set_len(len),
            Self::Parts(parts) | Self::Write(parts) | Self::Read(parts) => parts.set_received(len),
        }
    }

    #[inline]
    pub(crate) fn into_event(
        self,
        queue: Queue,
        token: u64,
        result: Result<(), Error>,
    ) -> EventKind {
        match (self, queue) {
            (Self::Buffer(buffer), Queue::Send) => {
                EventKind::Sent(Completion::new(buffer, token, result))
            }
            (Self::Buffer(buffer) | Self::Pooled(buffer), _) => {
                EventKind::Received(Completion::new(buffer, token, result))
            }
            (Self::Parts(parts), Queue::Send) => {
                EventKind::SentParts(Completion::new(parts, token, result))
            }
            (Self::Parts(parts), Queue::Receive) => {
                EventKind::ReceivedParts(Completion::new(parts, token, result))
            }
            (Self::Write(parts), _) => EventKind::Written(Completion::new(parts, token, result)),
            (Self::Read(parts), _) => EventKind::Read(Completion::new(parts, token, result)),
        }
    }
}

/// An operation is found by its sequence number, without a search. Outcomes leave in the order of
/// posting, whatever order the provider reports them in.
///
/// Operations are built in their slots and taken apart there. Going through a `VecDeque` copies
/// each several times, which costs more than the rest of a send.
pub(crate) struct OpQueue {
    /// None, or a power of two. The low bits of a sequence number are its slot.
    slots: Box<[Option<Op>]>,
    mask: u32,
    /// The id of sequence number 0.
    base: OpId,
    /// The id of the oldest operation, while its completion calls for nothing but its event.
    expected: OpId,
    first: u32,
    next: u32,
    /// Below this length, a post needs no check of its channel and no more slots.
    room: u32,
    /// How many operations have an outcome.
    ended: u32,
    /// An operation was refused for want of room, and no `Room` event has followed yet.
    pub(crate) wants_room: bool,
    /// It waits for the transport's budget.
    pub(crate) awaits_budget: bool,
}

/// The place of the next operation. Filling it cannot fail.
pub(crate) struct Vacancy<'a> {
    pub(crate) id: OpId,
    slot: &'a mut Option<Op>,
    next: &'a mut u32,
}

impl Vacancy<'_> {
    #[inline(always)]
    pub(crate) fn fill(self, payload: Payload, token: u64, charge: u8) {
        let op = Op { payload, token, outcome: Outcome::Pending, charge };
        // The slot was empty, so there is nothing to drop.
        std::mem::forget(self.slot.replace(op));
        *self.next = self.next.wrapping_add(1);
    }
}

/// The queue to ask whether it expects `id`.
///
/// This goes by the lowest bit above the sequence number. An expected id that counts past the last
/// sequence number flips that bit, and so matches nothing until it is set anew.
#[inline(always)]
pub(crate) fn queue_to_ask(id: OpId) -> Queue {
    if id.0 & (u64::from(OpId::SEQUENCE_MASK) + 1) != 0 { Queue::Send } else { Queue::Receive }
}

impl OpQueue {
    pub(crate) fn new(channel: HandleId, queue: Queue) -> Self {
        Self {
            slots: Box::default(),
            base: OpId::new(channel, Some(queue), 0),
            expected: NO_ID,
            room: 0,
            mask: 0,
            first: 0,
            next: 0,
            ended: 0,
            wants_room: false,
            awaits_budget: false,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.next.wrapping_sub(self.first) as usize
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.next == self.first
    }

    #[inline]
    pub(crate) fn next_sequence(&self) -> u32 {
        self.next
    }

    #[inline]
    fn id(&self, sequence: u32) -> OpId {
        OpId(self.base.0 | u64::from(sequence & OpId::SEQUENCE_MASK))
    }

    #[inline]
    fn slot_of(&self, sequence: u32) -> usize {
        (sequence & self.mask) as usize
    }

    /// The next place, if some of the room that was granted is left.
    #[inline(always)]
    pub(crate) fn granted_vacancy(&mut self) -> Option<Vacancy<'_>> {
        if self.next.wrapping_sub(self.first) >= self.room {
            return None;
        }
        let (id, slot) = (self.id(self.next), self.slot_of(self.next));
        Some(Vacancy { id, slot: self.slots.get_mut(slot)?, next: &mut self.next })
    }

    /// Grants room for one more operation, and for `depth` in all as far as there are slots.
    pub(crate) fn grant_room(&mut self, depth: usize) {
        if self.len() >= self.slots.len() {
            self.grow();
        }
        self.room = depth.clamp(self.len() + 1, self.slots.len()) as u32;
    }

    #[inline]
    pub(crate) fn revoke_room(&mut self) {
        self.room = 0;
    }

    #[inline(always)]
    pub(crate) fn vacancy(&mut self) -> Vacancy<'_> {
        if self.len() >= self.slots.len() {
            self.grow();
        }
        let (id, slot) = (self.id(self.next), self.slot_of(self.next));
        Vacancy { id, slot: &mut self.slots[slot], next: &mut self.next }
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        let size = (2 * self.slots.len()).max(FEWEST_SLOTS);
        let mut slots: Box<[_]> = std::iter::repeat_with(|| None).take(size).collect();
        for sequence in (0..self.len() as u32).map(|age| self.first.wrapping_add(age)) {
            slots[sequence as usize & (size - 1)] = self.slots[self.slot_of(sequence)].take();
        }
        (self.slots, self.mask) = (slots, size as u32 - 1);
    }

    /// Adds an operation that has succeeded already, to leave in its turn.
    #[inline]
    pub(crate) fn push_done(&mut self, payload: Payload, token: u64) {
        let vacancy = self.vacancy();
        let id = vacancy.id;
        vacancy.fill(payload, token, 0);
        self.end(id, Outcome::Done(0));
    }

    /// The operation that is `back` from the end, where 1 is the newest.
    pub(crate) fn nth_newest(&self, back: usize) -> (OpId, &Op) {
        let sequence = self.next.wrapping_sub(back as u32);
        let op = self.slots[self.slot_of(sequence)].as_ref();
        (self.id(sequence), op.expect("the queue has that many"))
    }

    /// The operation `id`, if it is here and has no outcome yet.
    #[inline]
    pub(crate) fn pending(&self, id: OpId) -> Option<&Op> {
        let age = id.sequence().wrapping_sub(self.first) & OpId::SEQUENCE_MASK;
        let op = self.slots.get(self.slot_of(id.sequence()))?.as_ref();
        op.filter(|op| (age as usize) < self.len() && matches!(op.outcome, Outcome::Pending))
    }

    /// Gives a [`pending`](Self::pending) operation its outcome.
    #[inline]
    pub(crate) fn end(&mut self, id: OpId, outcome: Outcome) {
        if let Some(op) = &mut self.slots[self.slot_of(id.sequence())] {
            op.outcome = outcome;
            self.ended += 1;
            self.expected = NO_ID;
        }
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Op> {
        let op = self.slots.get_mut(self.slot_of(self.first))?.take()?;
        self.first = self.first.wrapping_add(1);
        self.ended -= u32::from(!matches!(op.outcome, Outcome::Pending));
        self.expected = NO_ID;
        Some(op)
    }

    /// Takes back a pending operation that the provider never had.
    pub(crate) fn pop_newest(&mut self) -> Option<Op> {
        let newest = self.next.wrapping_sub(1);
        let op = self.slots.get_mut(self.slot_of(newest))?.take()?;
        self.next = newest;
        Some(op)
    }

    /// Lets operations leave through `pop_expected`, unless one has an outcome.
    #[inline]
    pub(crate) fn expect_in_order(&mut self, allowed: bool) {
        self.expected = if allowed && self.ended == 0 { self.id(self.first) } else { NO_ID };
    }

    /// The buffer of `id`, if it is expected and holds a plain one.
    #[inline(always)]
    pub(crate) fn expected_buffer(&self, id: OpId) -> Option<&Buffer> {
        if id != self.expected {
            return None;
        }
        match self.slots.get(self.slot_of(id.0 as u32))? {
            Some(Op { payload: Payload::Buffer(buffer), .. }) => Some(buffer),
            _ => None,
        }
    }

    /// Takes the [`expected_buffer`](Self::expected_buffer), with its token and charge.
    #[inline(always)]
    pub(crate) fn pop_expected(&mut self, id: OpId) -> (Buffer, u64, u8) {
        match self.slots[self.slot_of(id.0 as u32)].take() {
            Some(Op { payload: Payload::Buffer(buffer), token, charge, .. }) => {
                self.first = self.first.wrapping_add(1);
                self.expected = OpId(self.expected.0.wrapping_add(1));
                (buffer, token, charge)
            }
            other => {
                std::mem::forget(other);
                unreachable!("it was a buffer a moment ago")
            }
        }
    }

    /// Whether the oldest operation has an outcome.
    #[inline]
    pub(crate) fn is_ready(&self) -> bool {
        self.ended > 0 && self.pending(self.id(self.first)).is_none()
    }

    pub(crate) fn all_done(&self) -> bool {
        self.slots.iter().flatten().all(|op| matches!(op.outcome, Outcome::Done(_)))
    }

    /// Forgets the operations, so that their memory is never freed or reused.
    pub(crate) fn leak(&mut self) {
        std::iter::from_fn(|| self.pop()).for_each(std::mem::forget);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{MemoryRegion, Region};

    fn push(queue: &mut OpQueue, token: u64) -> OpId {
        let vacancy = queue.vacancy();
        let id = vacancy.id;
        vacancy.fill(Payload::Parts(Parts::new()), token, 1);
        id
    }

    #[test]
    fn order_survives_growth_and_the_wrap_of_sequence_numbers() {
        for first in [3, OpId::SEQUENCE_MASK - 2, u32::MAX - 2] {
            let empty = OpQueue::new(HandleId::new(1, 1), Queue::Send);
            let mut queue = OpQueue { first, next: first, ..empty };
            let ids: Vec<_> = (0..20).map(|token| push(&mut queue, token)).collect();
            for (token, id) in ids.iter().enumerate().rev() {
                assert!(!queue.is_ready());
                assert_eq!(queue.pending(*id).map(|op| op.token), Some(token as u64));
                queue.end(*id, Outcome::Done(0));
                assert!(queue.pending(*id).is_none());
            }
            let left = std::iter::from_fn(|| queue.is_ready().then(|| queue.pop()).flatten());
            assert!(left.map(|op| op.token).eq(0..20));
            assert!(queue.is_empty());
        }
    }

    #[test]
    fn no_id_is_expected_by_mistake_when_sequence_numbers_wrap() {
        let first = OpId::SEQUENCE_MASK;
        for kind in [Queue::Send, Queue::Receive] {
            let mut queue =
                OpQueue { first, next: first, ..OpQueue::new(HandleId::new(1, 1), kind) };
            let pool = Region::unregistered(vec![0; 2].into()).pool(0..2, 1).unwrap();
            let [last, wrapped] = [(); 2].map(|()| {
                let vacancy = queue.vacancy();
                let id = vacancy.id;
                vacancy.fill(Payload::Buffer(pool.take().unwrap()), 0, 1);
                id
            });
            assert_eq!([last, wrapped].map(queue_to_ask), [kind; 2]);
            queue.expect_in_order(true);
            assert!(queue.expected_buffer(wrapped).is_none());
            assert!(queue.expected_buffer(last).is_some());
            queue.pop_expected(last);
            assert_ne!(queue_to_ask(queue.expected), kind);
            assert!(queue.pending(wrapped).is_some());
            queue.expect_in_order(true);
            assert!(queue.expected_buffer(wrapped).is_some());
        }
    }

    #[test]
    fn granted_room_ends_at_the_depth_and_when_it_is_revoked() {
        let mut queue = OpQueue::new(HandleId::new(1, 1), Queue::Send);
        assert!(queue.granted_vacancy().is_none());
        queue.grant_room(3);
        while let Some(vacancy) = queue.granted_vacancy() {
            vacancy.fill(Payload::Parts(Parts::new()), 0, 1);
        }
        assert_eq!(queue.len(), 3);
        queue.pop();
        assert!(queue.granted_vacancy().is_some());
        queue.revoke_room();
        assert!(queue.granted_vacancy().is_none());
    }

    #[test]
    fn an_operation_that_has_left_is_not_taken_for_the_next_in_its_slot() {
        let mut queue = OpQueue::new(HandleId::new(1, 1), Queue::Send);
        let gone = push(&mut queue, 0);
        queue.pop();
        (1..=FEWEST_SLOTS as u64).for_each(|token| _ = push(&mut queue, token));
        assert!(queue.pending(gone).is_none());
    }
}
