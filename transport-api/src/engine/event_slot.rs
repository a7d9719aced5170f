//! Builds an event in its place in a list. `Vec::push` builds it on the stack and then copies it,
//! which stalls the processor and doubles the cost of a completion.

use crate::Event;

/// EventSlot for one more event in a list.
pub(super) struct EventSlot<'a>(&'a mut Vec<Event>);

impl<'a> EventSlot<'a> {
    #[inline(always)]
    pub(super) fn make(events: &'a mut Vec<Event>) -> Self {
        if events.len() == events.capacity() {
            grow(events);
        }
        Self(events)
    }

    #[inline(always)]
    pub(super) fn fill(self, event: Event) -> &'a mut Event {
        let len = self.0.len();
        // SAFETY: `make` left capacity for one more, and has held the only reference since.
        unsafe {
            let place = self.0.as_mut_ptr().add(len);
            place.write(event);
            self.0.set_len(len + 1);
            &mut *place
        }
    }
}

#[cold]
#[inline(never)]
fn grow(events: &mut Vec<Event>) {
    events.reserve(1);
}
