//! What must have happened by the end of each phase. Nothing is polled for these checks, so a
//! lost wake-up shows as work that was left undone.

use evfab_api::Queue;

use super::Phase;
use super::model::{Model, require};

impl Model {
    pub(super) fn audit(&self, phase: Phase) {
        let living = (0..self.ends.len()).filter(|end| self.is_alive(self.ends[*end].life));
        for end in living {
            let state = &self.ends[end];
            if state.closed.is_none() {
                let may_live =
                    phase == Phase::Settle && state.connected && !state.closing && !state.aborted;
                require!(5, may_live, "{} has had no Closed", self.name(end));
                self.audit_open(end);
            } else if state.born >= Phase::Recover.start(self.setup.profile) {
                self.audit_recovered(end);
            }
        }
        if phase != Phase::Settle {
            self.audit_windows();
        }
        if phase == Phase::Recover {
            let recovered = self
                .ends
                .iter()
                .filter(|end| end.born >= Phase::Recover.start(self.setup.profile))
                .count();
            require!(
                13,
                recovered == 2 * self.setup.nodes,
                "{recovered} channels after the faults"
            );
        }
    }

    fn audit_open(&self, end: usize) {
        let (state, name) = (&self.ends[end], self.name(end));
        require!(13, !state.an_operation_failed, "{name} stays open after a failed operation");
        for queue in [Queue::Send, Queue::Receive] {
            let is_owed = state.room_owed[queue as usize] && self.has_room(end, queue);
            require!(
                4,
                !is_owed,
                "{name} was refused, has room in its {queue:?} queue, and was not told"
            );
        }
        let partner = self.partner(end).filter(|partner| {
            self.ends[*partner].closed.is_none() && self.is_alive(self.ends[*partner].life)
        });
        let Some(partner) = partner else {
            let is_excused = self.setup.tight || self.was_struck(end);
            return require!(5, is_excused, "{name} was never told that its peer is gone");
        };
        let can_receive =
            |end: usize| self.ends[end].borrows_receives || self.count(end, Queue::Receive) > 0;
        if can_receive(end) && can_receive(partner) {
            let (sent, received) = (state.sent.len(), self.ends[partner].received);
            require!(3, sent == received, "{name} sent {sent}, and {received} arrived");
            let stuck = self.count(end, Queue::Send);
            require!(1, stuck == 0, "{name} has {stuck} operations that never completed");
        }
    }

    fn has_room(&self, end: usize, queue: Queue) -> bool {
        let siblings = (0..self.ends.len()).filter(|e| self.ends[*e].life == self.ends[end].life);
        let in_flight: usize = siblings.map(|sibling| self.count(sibling, queue)).sum();
        // Short sends count against the shared limit for some time after their completion.
        let shared_limit = match queue {
            Queue::Send if self.setup.tight => 1,
            _ => self.setup.options.in_flight / 2,
        };
        self.count(end, queue) < self.depth(queue) && in_flight < shared_limit
    }

    fn audit_recovered(&self, end: usize) {
        let state = &self.ends[end];
        let is_well =
            if state.outgoing { state.closed == Some(Ok(())) } else { state.received > 0 };
        require!(
            13,
            is_well,
            "{} came after the faults, and ended in {:?}",
            self.name(end),
            state.closed
        );
    }
}
