//! Where a source starts, from the builders' answers.

use std::time::Duration;

use evfab_api::Time;

use super::routing::Routing;
use crate::node::record::{BuilderStage, Start};

#[derive(Debug)]
pub(super) struct Joining {
    /// By the builder's index.
    pub(super) answers: Vec<Option<Start>>,
    first_answered_at: Option<Time>,
    deadline: Duration,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Entry {
    Founder,
    /// No majority has ever been beyond this id.
    Latecomer(u64),
}

impl Joining {
    pub(super) fn new(builders: usize, deadline: Duration) -> Self {
        Self { answers: vec![None; builders], first_answered_at: None, deadline }
    }

    /// How to enter the run, or else when to look again. `is_awaited` tells which builders count.
    pub(super) fn entry(
        &mut self,
        routing: &Routing,
        is_awaited: impl Fn(usize) -> bool,
        now: Time,
    ) -> Result<Entry, Time> {
        let answers = || self.answers.iter().flatten();
        if answers().next().is_none() {
            return Err(Time::NEVER);
        }
        // A builder's status says where it stands only after its answer.
        let has_answered = |builder: usize| {
            self.answers[builder].is_some()
                && routing
                    .status(builder)
                    .is_some_and(|status| status.stage != BuilderStage::Joining)
        };
        let awaited = || (0..self.answers.len()).filter(|index| is_awaited(routing.ranks[*index]));
        let have_all_answered = awaited().all(has_answered);
        let is_under_way = routing.in_reach().any(|(_, status)| status.is_under_way);
        if !have_all_answered && !is_under_way {
            return Err(Time::NEVER);
        }
        let is_founder = answers().any(|answer| *answer == Start::Found);
        let is_sure = answers().any(|answer| matches!(answer, Start::Sure(_)));
        let go_on_at = *self.first_answered_at.get_or_insert(now) + self.deadline;
        // A founder that lacked a builder would send that builder's blocks elsewhere.
        if !have_all_answered && (is_founder || !is_sure) && now < go_on_at {
            return Err(go_on_at);
        }
        let fronts = answers().filter_map(|answer| match answer {
            Start::Found => None,
            Start::Sure(front) | Start::Likely(front) => Some(*front),
        });
        Ok(fronts.max().filter(|_| !is_founder).map_or(Entry::Founder, Entry::Latecomer))
    }
}
