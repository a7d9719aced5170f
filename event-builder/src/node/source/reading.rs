//! One round of a source: how far it may read, and where that goes.

use std::ops::Range;

use evfab_api::Time;

use super::routing::Route;
use super::{Pause, SourceRole, Tools};
use crate::Source;
use crate::node::record::Record;
use crate::readout::{Bounds, Packed, Read, SHORTEST_ROUND};

/// What a source needs to know of its links.
pub(in crate::node) trait Links {
    /// Whether a message that is not full may go. Half of the credits are kept for full ones, since
    /// a sink may keep blocks until it has enough events.
    fn has_spare_credit(&self, rank: usize) -> bool;
    /// Whether any message has yet to leave this host.
    fn is_sending(&self) -> bool;
}

impl SourceRole {
    /// Packs at most one message for each builder. Returns when it has more to do without an event.
    pub(in crate::node) fn read(
        &mut self,
        tools: &mut Tools<'_, impl Source>,
        links: &impl Links,
    ) -> Time {
        let mut due = Time::NEVER;
        if self.has_joined() {
            self.answer_retiring(tools);
            due = self.read_round(tools, links);
            let block = self.layout.block_of(tools.readout.position());
            self.routing.assignments.iter_mut().for_each(|heard| heard.forget_below(block));
            self.tell_retiring(tools);
        }
        self.publish(tools);
        due
    }

    /// Takes no more from the source. What is packed is still sent.
    pub(in crate::node) fn end(&mut self, tools: &mut Tools<'_, impl Source>) {
        if self.has_joined() && !tools.readout.has_ended() {
            let packed = tools.readout.end();
            self.dispatch(packed, tools);
            self.publish(tools);
        }
    }

    fn read_round(&mut self, tools: &mut Tools<'_, impl Source>, links: &impl Links) -> Time {
        let (now, builders) = (tools.now, self.routing.ranks.len() as u64);
        let before = self.pause.take();
        // No builder closes an id that it waits for, so this source has been left behind.
        if self.floor > tools.readout.position() && !tools.readout.has_ended() {
            let packed = tools.readout.skip_to(self.floor);
            self.dispatch(packed, tools);
        }
        let is_fixed = self.routing.assignments.is_none();
        if is_fixed && !tools.outbox.is_empty() {
            return self.hold();
        }
        if self.last_round_at == Some(now) {
            self.pause = before;
            return now + SHORTEST_ROUND;
        }
        let (horizon, is_final) = self.horizon();
        for _ in 0..builders {
            if tools.readout.has_ended() {
                return Time::NEVER;
            }
            let next_event = tools.readout.next_event();
            if (is_final && next_event >= horizon) || self.is_released_at(tools.readout.position())
            {
                self.end(tools);
                return now;
            }
            let bounds = self.bounds(horizon, before, tools, links);
            match tools.readout.read(bounds, tools.stats, now) {
                Read::Packed(packed) => self.dispatch(packed, tools),
                Read::NoBuffer => return self.hold(),
                Read::AtBounds(_) if is_final && tools.readout.next_event() >= horizon => {
                    return now;
                }
                Read::AtBounds(due) => return due,
                Read::Waiting { .. } if is_final && tools.readout.next_event() >= horizon => {
                    return now;
                }
                Read::Waiting { promised, due } => {
                    return due.min(self.wait(promised, tools, links));
                }
            }
            (self.last_round_at, self.pause) = (Some(now), None);
            let block = self.layout.block_of(tools.readout.position());
            if is_fixed && block.is_multiple_of(builders) {
                break;
            }
        }
        now
    }

    fn hold(&mut self) -> Time {
        self.pause = Some(Pause::Held);
        self.stopping.iter_mut().for_each(|stopping| stopping.on_held());
        Time::NEVER
    }

    /// While the run stops, ends a source that has nothing more. Returns when to look again.
    fn wait(
        &mut self,
        promised: Time,
        tools: &mut Tools<'_, impl Source>,
        links: &impl Links,
    ) -> Time {
        let Some(stopping) = &mut self.stopping else { return Time::NEVER };
        if tools.readout.is_attaching() && (!tools.outbox.is_empty() || links.is_sending()) {
            stopping.on_sending(tools.now);
            return Time::NEVER;
        }
        let ends_at = stopping.on_waiting(tools.readout.next_event(), promised, tools.now);
        if tools.now >= ends_at {
            self.end(tools);
        }
        ends_at
    }

    /// The id before which a stop ends the run, and whether all builders have given theirs.
    fn horizon(&self) -> (u64, bool) {
        let Some(stopping) = &self.stopping else { return (u64::MAX, false) };
        let builders = self.routing.running().iter();
        let given = builders.map(|builder| self.routing.status(*builder)?.horizon);
        given.fold((stopping.horizon, true), |(furthest, is_final), horizon| {
            (furthest.max(horizon.unwrap_or(0)), is_final && horizon.is_some())
        })
    }

    /// Whether the builders have all left in order.
    fn is_released_at(&mut self, id: u64) -> bool {
        let has_none = !self.routing.has_builder_for(id);
        self.is_dismissed |= has_none && !self.routing.retiring().is_empty();
        has_none && self.is_dismissed
    }

    fn bounds(
        &mut self,
        horizon: u64,
        before: Option<Pause>,
        tools: &mut Tools<'_, impl Source>,
        links: &impl Links,
    ) -> Bounds {
        let mut route = self.routing.route(tools.readout.position(), tools.schedule);
        if let Route::PassedOver(id) = route {
            let packed = tools.readout.skip_to(id);
            self.dispatch(packed, tools);
            route = self.routing.route(tools.readout.position(), tools.schedule);
        }
        let position = tools.readout.position();
        let is_ahead = position >= self.layout.blocks_after(self.front, self.window);
        self.pause = match route {
            _ if is_ahead => Some(Pause::Ahead),
            _ if self.front < self.rejoins_at && self.stopping.is_none() => Some(Pause::Other),
            _ if self.routing.retiring().iter().any(|(_, until)| until.is_none()) => {
                Some(Pause::Other)
            }
            Route::To(_) => None,
            Route::Unassigned => Some(Pause::Unassigned),
            Route::PassedOver(_) | Route::NoBuilder => Some(Pause::Other),
        };
        let is_new_wait = self.pause == Some(Pause::Unassigned) && self.pause != before;
        self.waits = self.waits.wrapping_add(is_new_wait.into());
        let rank =
            if let Route::To(builder) = route { Some(self.routing.ranks[builder]) } else { None };
        let has_credit =
            |rank| links.has_spare_credit(rank) && tools.outbox.first_for(rank).is_none();
        self.unflushed_for = rank.filter(|rank| !has_credit(*rank));
        Bounds {
            end: if self.pause.is_some() { 0 } else { horizon },
            cut: self.routing.next_change(position),
            may_flush: rank.is_some() && self.unflushed_for.is_none(),
            is_stopping: self.stopping.is_some(),
        }
    }

    fn dispatch(&mut self, packed: Packed, tools: &mut Tools<'_, impl Source>) {
        if let Some((cover, message)) = packed.message {
            self.routed = self.routed.max(cover.ids.end);
            if let Route::To(builder) = self.routing.route(cover.ids.start, tools.schedule) {
                let builders = self.routing.ranks.len();
                let turn = tools.schedule.turn(self.index % builders, builder, builders);
                tools.outbox.push(self.routing.ranks[builder], turn, cover, message);
            } else {
                tools.stats.messages_unsent += 1;
                tools.stats.losses.unsent += cover.count;
            }
        }
        if !packed.gap.is_empty() {
            self.tell_gap(packed.gap, tools);
        }
    }

    /// A short gap goes to the builders of its blocks, and any other to all builders.
    fn tell_gap(&mut self, gap: Range<u64>, tools: &mut Tools<'_, impl Source>) {
        let blocks = self.layout.block_of(gap.start)..self.layout.block_of(gap.end - 1) + 1;
        let is_short = self.layout.is_short_gap(&gap, self.routing.ranks.len());
        let builder_of = |block| match self
            .routing
            .route(self.layout.start_of(block).max(gap.start), tools.schedule)
        {
            Route::To(builder) => Some(self.routing.ranks[builder]),
            _ => None,
        };
        let is_routed = is_short && self.routing.retiring().is_empty();
        let ranks: Option<Vec<_>> = is_routed.then(|| blocks.map(builder_of).collect()).flatten();
        if ranks.is_some() {
            self.routed = self.routed.max(gap.end);
        }
        for rank in ranks.as_deref().unwrap_or(&self.routing.ranks) {
            tools.mail.send(*rank, Record::Gap { start: gap.start, end: gap.end });
        }
    }

    /// Tells each builder that begins to retire how far this source has routed.
    fn answer_retiring(&mut self, tools: &mut Tools<'_, impl Source>) {
        for builder in self.owed.clone() {
            if self.routing.retiring().contains(&(builder, None)) {
                let packed = tools.readout.close();
                self.dispatch(packed, tools);
                tools.mail.send(self.routing.ranks[builder], Record::Routed(self.routed));
                self.owed.retain(|index| *index != builder);
            }
        }
    }

    /// Tells each builder that retires when this source has passed its last id.
    fn tell_retiring(&mut self, tools: &mut Tools<'_, impl Source>) {
        let position = tools.readout.position();
        self.is_released_at(position);
        self.owed.retain(|builder| {
            let until = self.routing.retiring().iter().find(|(index, _)| index == builder);
            let has_passed =
                until.is_none_or(|(_, until)| until.is_some_and(|end| position >= end));
            if has_passed {
                tools.mail.announce(self.routing.ranks[*builder]);
            }
            !has_passed
        });
    }
}
