//! Builds an event in its place in a list. `Vec::push` builds it on the stack and then copies it,
//! which stalls the processor and doubles the cost of a completion.

use crate::Event;

/// Room for one more event in a list.
pub(super) struct EventSlot<'a> {
    events: &'a mut Vec<Event>,
    len: usize,
}

impl<'a> EventSlot<'a> {
    #[inline(always)]
    pub(super) fn make(events: &'a mut Vec<Event>) -> Self {
        if events.len() == events.capacity() {
            grow(events);
        }
        Self { len: events.len(), events }
    }

    /// Like `make`, but never grows the list.
    #[inline(always)]
    pub(super) fn spare(events: &'a mut Vec<Event>) -> Option<Self> {
        (events.len() != events.capacity()).then_some(Self { len: events.len(), events })
    }

    #[inline(always)]
    pub(super) fn fill(self, event: Event) {
        let Self { events, len } = self;
        // SAFETY: there was capacity for one more, and this has held the only reference since.
        unsafe {
            events.as_mut_ptr().add(len).write(event);
            events.set_len(len + 1);
        }
    }
}

#[cold]
#[inline(never)]
fn grow(events: &mut Vec<Event>) {
    events.reserve(1);
}
