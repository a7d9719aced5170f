//! What is still to happen, in order of time, and then in order of being added.
//!
//! A large cluster has too many packets under way for one heap to stay in the cache. So they are
//! only appended to a slot of time, which is sorted when it begins.

use std::collections::{BTreeMap, VecDeque};

use evfab_api::Time;

use super::faults::Ending;
use super::packet::Packet;
use super::rdm::RdmAction;
use super::state::EndpointId;

const SLOT_NANOS: u64 = 64;
const MAX_SPARE_SLOTS: usize = 256;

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
    Rdm(Box<RdmAction>),
}

/// The actions of one slot of time, each with its nanosecond.
#[derive(Default)]
struct Slot {
    /// A bit for each nanosecond that has something left.
    occupied: u64,
    actions: Vec<(u8, Option<Action>)>,
}

pub(super) struct EventQueue {
    later: BTreeMap<u64, Slot>,
    /// The number of the slot that has begun, and its actions.
    number: u64,
    current: Slot,
    /// For each nanosecond of the current slot, its places in `current.actions`.
    queues: [VecDeque<u32>; SLOT_NANOS as usize],
    spare: Vec<Slot>,
    next_due: Time,
}

impl Default for EventQueue {
    fn default() -> Self {
        let (later, current, spare) = Default::default();
        let queues = std::array::from_fn(|_| Default::default());
        Self { later, number: 0, current, queues, spare, next_due: Time::NEVER }
    }
}

impl Slot {
    fn first_due(&self, number: u64) -> Option<Time> {
        let nanosecond = (self.occupied != 0).then(|| self.occupied.trailing_zeros())?;
        Some(Time::from_nanos(number * SLOT_NANOS + u64::from(nanosecond)))
    }
}

impl EventQueue {
    /// `due` is not in the past.
    #[inline]
    pub(super) fn add(&mut self, due: Time, action: Action) {
        let (number, nanosecond) = (due.as_nanos() / SLOT_NANOS, due.as_nanos() % SLOT_NANOS);
        let slot = if number == self.number {
            self.queues[nanosecond as usize].push_back(self.current.actions.len() as u32);
            &mut self.current
        } else {
            self.later.entry(number).or_insert_with(|| self.spare.pop().unwrap_or_default())
        };
        slot.occupied |= 1 << nanosecond;
        slot.actions.push((nanosecond as u8, Some(action)));
        self.next_due = self.next_due.min(due);
    }

    #[inline]
    pub(super) fn next_due(&self) -> Time {
        self.next_due
    }

    fn begin_next_slot(&mut self) -> Option<()> {
        let (number, slot) = self.later.pop_first()?;
        for (place, (nanosecond, _)) in slot.actions.iter().enumerate() {
            self.queues[usize::from(*nanosecond)].push_back(place as u32);
        }
        self.number = number;
        let mut spent = std::mem::replace(&mut self.current, slot);
        if self.spare.len() < MAX_SPARE_SLOTS {
            spent.actions.clear();
            self.spare.push(spent);
        }
        Some(())
    }

    #[inline]
    pub(super) fn pop_due(&mut self, now: Time) -> Option<Action> {
        if self.next_due > now {
            return None;
        }
        if self.current.occupied == 0 {
            self.begin_next_slot()?;
        }
        let nanosecond = self.current.occupied.trailing_zeros();
        let queue = &mut self.queues[nanosecond as usize];
        let place = queue.pop_front()?;
        if queue.is_empty() {
            self.current.occupied &= !(1 << nanosecond);
            let later =
                || self.later.iter().next().and_then(|(number, slot)| slot.first_due(*number));
            self.next_due =
                self.current.first_due(self.number).or_else(later).unwrap_or(Time::NEVER);
        }
        self.current.actions[place as usize].1.take()
    }

    /// The receiver of a packet that is `distance` places down the line, if that is easy to tell.
    #[inline]
    pub(super) fn upcoming(&self, distance: usize) -> Option<EndpointId> {
        let nanosecond = self.current.occupied.trailing_zeros() as usize;
        let (queue, next) = (self.queues.get(nanosecond)?, self.queues.get(nanosecond + 1));
        let place = queue.get(distance).or_else(|| next?.get(distance - queue.len()))?;
        match &self.current.actions[*place as usize].1 {
            Some(Action::ReachPort(packet) | Action::Arrive(packet)) => Some(packet.to.endpoint),
            _ => None,
        }
    }
}
