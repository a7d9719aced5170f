//! What is still to happen, in order of time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use evfab_api::Time;
use slab::Slab;

use super::faults::Ending;
use super::packet::Packet;
use super::state::EndpointId;

pub(super) enum Action {
    /// The packet's last bit is at the switch port of its receiver.
    ReachPort(Packet),
    Arrive(Packet),
    /// The second half of a write is there.
    Resume(EndpointId),
    /// The retries that began at this time are used up.
    GiveUp(EndpointId, Time),
    ReleaseLate(usize),
    End(Ending),
}

#[derive(Default)]
pub(super) struct Agenda {
    /// The time and then a serial number, so that ties keep their order; and a key to `actions`.
    order: BinaryHeap<Reverse<(u128, usize)>>,
    actions: Slab<Action>,
    last_serial: u64,
}

impl Agenda {
    #[inline]
    pub(super) fn add(&mut self, due: Time, action: Action) {
        self.last_serial += 1;
        let rank = u128::from(due.as_nanos()) << 64 | u128::from(self.last_serial);
        self.order.push(Reverse((rank, self.actions.insert(action))));
    }

    #[inline]
    pub(super) fn next_due(&self) -> Time {
        self.order.peek().map_or(Time::NEVER, |next| Time::from_nanos((next.0.0 >> 64) as u64))
    }

    #[inline]
    pub(super) fn pop_due(&mut self, now: Time) -> Option<Action> {
        if self.next_due() > now {
            return None;
        }
        self.order.pop().map(|Reverse((_, key))| self.actions.remove(key))
    }
}
