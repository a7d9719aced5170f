//! Where a future waits for the one event that carries its token.

use std::task::{Context, Poll, Waker};

use crate::{Buffer, Completion, EventKind};

/// The upper half of every token, so that a user's own context is not taken for one.
const TOKEN_MARK: u64 = 0xe7fa_b71c << 32;

fn key_of(token: u64) -> usize {
    (token ^ TOKEN_MARK) as usize
}

/// Each field stands alone, so that the usual send moves only its waker and its buffer.
#[derive(Default)]
struct Slot {
    waker: Option<Waker>,
    /// A successful `Sent`.
    sent: Option<Buffer>,
    /// Any other event.
    event: Option<EventKind>,
    /// A future waits here. A slot that is neither awaited nor free drops its event.
    is_awaited: bool,
    is_free: bool,
    next_free: usize,
}

#[derive(Default)]
pub(super) struct OpSlots {
    slots: Vec<Slot>,
    /// The length of `slots` if none is free.
    first_free: usize,
}

impl OpSlots {
    /// Reserves a slot for one event, and returns the token that leads to it.
    #[inline(always)]
    pub(super) fn add(&mut self, waker: Option<Waker>) -> u64 {
        let key = self.first_free;
        let slot = match self.slots.get_mut(key) {
            Some(slot) => slot,
            None => self.grow(),
        };
        (slot.is_awaited, slot.is_free) = (true, false);
        // A free slot has no waker to drop.
        std::mem::forget(std::mem::replace(&mut slot.waker, waker));
        self.first_free = slot.next_free;
        key as u64 | TOKEN_MARK
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) -> &mut Slot {
        let next_free = self.slots.len() + 1;
        self.slots.push_mut(Slot { next_free, ..Slot::default() })
    }

    #[inline(always)]
    fn free(&mut self, key: usize) {
        let slot = &mut self.slots[key];
        (slot.is_awaited, slot.is_free) = (false, true);
        slot.next_free = std::mem::replace(&mut self.first_free, key);
    }

    /// Stores a successful `Sent`, and returns whom to wake.
    #[inline(always)]
    pub(super) fn put_sent(&mut self, token: u64, buffer: Buffer) -> Option<Waker> {
        match self.slots.get_mut(key_of(token)) {
            Some(slot @ Slot { is_awaited: true, sent: None, .. }) => {
                slot.sent = Some(buffer);
                slot.waker.take()
            }
            _ => self.put(token, EventKind::Sent(Completion::new(buffer, token, Ok(())))),
        }
    }

    /// Stores any event, and returns whom to wake.
    #[inline(never)]
    pub(super) fn put(&mut self, token: u64, kind: EventKind) -> Option<Waker> {
        let slot = self.slots.get_mut(key_of(token)).filter(|slot| !slot.is_free)?;
        if !slot.is_awaited {
            self.free(key_of(token));
            return None;
        }
        slot.event = Some(kind);
        slot.waker.take()
    }

    /// Takes the buffer of a successful `Sent`, which frees the slot.
    #[inline(always)]
    pub(super) fn take_sent(&mut self, token: u64) -> Option<Buffer> {
        let buffer = self.slots.get_mut(key_of(token))?.sent.take()?;
        self.free(key_of(token));
        Some(buffer)
    }

    /// Takes any other event, which frees the slot.
    pub(super) fn poll(&mut self, token: u64, cx: &Context<'_>) -> Poll<EventKind> {
        let slot = &mut self.slots[key_of(token)];
        let Some(kind) = slot.event.take() else {
            slot.waker.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
            return Poll::Pending;
        };
        self.free(key_of(token));
        Poll::Ready(kind)
    }

    /// Gives up a slot. If its event is still `expected`, the slot stays until that comes. Returns
    /// what it held.
    pub(super) fn abandon(&mut self, token: u64, expected: bool) -> impl Sized + use<> {
        let slot = &mut self.slots[key_of(token)];
        let held = (slot.waker.take(), slot.sent.take(), slot.event.take());
        slot.is_awaited = false;
        if !expected || held.1.is_some() || held.2.is_some() {
            self.free(key_of(token));
        }
        held
    }
}
