//! A builder's view of the sources: how far they have come, and which it still waits for.

use std::ops::Range;
use std::time::Duration;

use evfab_api::Time;

use crate::Config;
use crate::builder::Quorum;
use crate::config::Ranks;
use crate::layout::EVENT_ID_LIMIT;
use crate::node::record::{SourceStage, SourceStatus};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reach {
    /// No link to it has come up yet.
    Unheard,
    /// In reach, and it does not know where to start.
    Joining,
    /// In reach, and it has started or is about to found the run.
    Running,
    Down,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct SourceView {
    pub(super) reach: Reach,
    pub(super) status: Option<SourceStatus>,
    position: u64,
    /// Since when it has been behind the front, and shown no life.
    quiet_since: Option<Time>,
    /// It missed a deadline, and is not waited for until it shows life.
    is_idle: bool,
}

impl SourceView {
    pub(super) fn has_started(&self) -> bool {
        self.status.is_some_and(|status| status.stage != SourceStage::Joining)
    }

    pub(super) fn is_sending(&self) -> bool {
        self.reach == Reach::Running && self.status.is_none_or(|s| s.stage != SourceStage::Ended)
    }

    fn is_awaited(&self) -> bool {
        !self.is_idle && (self.is_sending() || self.reach == Reach::Unheard)
    }
}

pub(super) struct Sources {
    pub(super) ranks: Ranks,
    pub(super) views: Vec<SourceView>,
    pub(super) quorum: Quorum,
    deadline: Duration,
    /// The id that a majority has reached.
    front: u64,
    /// No source that is waited for sends an id below this any more.
    passed: u64,
    /// How many of them are at `passed`. It is worked out anew when the last has moved on.
    laggards: usize,
    /// How many wait for the front to move.
    ahead: usize,
    review_at: Time,
    /// Some source has waited for an assignment.
    pub(super) have_waited: bool,
    positions: Vec<u64>,
}

impl Sources {
    pub(super) fn new(config: &Config) -> Self {
        let (ranks, first_id) = (Ranks::sources(config), config.first_id);
        let view = SourceView {
            reach: Reach::Unheard,
            status: None,
            position: first_id,
            quiet_since: None,
            is_idle: false,
        };
        Self {
            views: vec![view; ranks.len()],
            ranks,
            quorum: Quorum::new(config),
            deadline: config.deadline,
            front: first_id,
            passed: first_id,
            laggards: 0,
            ahead: 0,
            review_at: Time::ZERO,
            have_waited: false,
            positions: Vec::new(),
        }
    }

    pub(super) fn front(&self) -> u64 {
        self.front
    }

    pub(super) fn passed(&self) -> u64 {
        self.passed
    }

    pub(super) fn review_at(&self) -> Time {
        self.review_at
    }

    pub(super) fn review_now(&mut self) {
        self.review_at = Time::ZERO;
    }

    pub(super) fn set_reach(&mut self, source: usize, reach: Reach) {
        let view = &mut self.views[source];
        (view.reach, view.quiet_since, view.is_idle) = (reach, None, false);
        if reach == Reach::Down {
            (view.status, view.position) = (None, 0);
        }
        self.review_now();
    }

    /// Returns whether more than its position and its signs of life have changed.
    pub(super) fn on_status(&mut self, source: usize, status: SourceStatus) -> bool {
        let before = self.views[source].status.replace(status);
        let is_news =
            before.is_none_or(|old| (old.stage, old.horizon) != (status.stage, status.horizon));
        let position = status.position.min(EVENT_ID_LIMIT);
        if is_news {
            let voter = &mut self.quorum.voters[source];
            match status.stage {
                SourceStage::Joining => {}
                SourceStage::Running => voter.ended_at = None,
                SourceStage::Ended => voter.end_at(position),
            }
            let reach = match status.stage {
                SourceStage::Joining if before.is_some() => self.views[source].reach,
                SourceStage::Joining => Reach::Joining,
                _ => Reach::Running,
            };
            self.set_reach(source, reach);
        }
        let before = before.unwrap_or(status);
        self.have_waited |= before.waits != status.waits;
        if status.is_ahead && !before.is_ahead {
            self.review_now();
        }
        if before.activity != status.activity || before.is_held || status.is_held {
            self.on_activity(source);
        }
        if status.stage != SourceStage::Joining {
            self.on_position(source, position);
        }
        is_news
    }

    /// Another builder has seen a source end. It may have come back since.
    pub(super) fn on_ended_elsewhere(&mut self, source: usize, at: u64) {
        let Some(voter) = self.quorum.voters.get_mut(source) else { return };
        if voter.first_ended_at().is_none() {
            let at = at.min(EVENT_ID_LIMIT);
            voter.first_end_at(at);
            if !self.views[source].has_started() {
                voter.end_at(at);
            }
            if self.views[source].reach == Reach::Unheard {
                self.set_reach(source, Reach::Down);
            }
            self.review_now();
        }
    }

    pub(super) fn on_activity(&mut self, source: usize) {
        self.views[source].quiet_since = None;
        if std::mem::take(&mut self.views[source].is_idle) {
            self.review_now();
        }
    }

    pub(super) fn on_position(&mut self, source: usize, position: u64) {
        let view = &mut self.views[source];
        if position > view.position {
            let was_laggard = view.is_awaited() && view.position == self.passed;
            view.position = position;
            self.laggards = self.laggards.saturating_sub(was_laggard.into());
            if self.laggards == 0 || self.ahead > 0 {
                self.review_now();
            }
        }
    }

    /// Works out the front, which sources are idle, and how far the others have all come.
    pub(super) fn review(&mut self, is_under_way: bool, now: Time) {
        self.front = self.front.max(self.majority_position().unwrap_or(0));
        (self.passed, self.laggards, self.ahead) = (u64::MAX, 0, 0);
        self.review_at = now + self.deadline / 4;
        for (view, rank) in self.views.iter_mut().zip(self.ranks.iter()) {
            self.ahead += usize::from(view.status.is_some_and(|status| status.is_ahead));
            // Until a majority has passed it, going on without a source would only lose events.
            let is_behind =
                view.position < self.front || (view.reach == Reach::Unheard && is_under_way);
            // Back-pressure from some slow sink may last any time, and must cost no event.
            let is_held = view.status.is_some_and(|status| status.is_held);
            if view.is_awaited() && is_behind && !is_held {
                let idle_at = *view.quiet_since.get_or_insert(now) + self.deadline;
                view.is_idle = now >= idle_at;
                match view.is_idle {
                    true => tracing::warn!(source = rank, "a source missed its deadline"),
                    false => self.review_at = self.review_at.min(idle_at),
                }
            } else {
                view.quiet_since = None;
            }
            if view.is_awaited() && view.position <= self.passed {
                self.laggards = if view.position < self.passed { 1 } else { self.laggards + 1 };
                self.passed = view.position;
            }
        }
    }

    /// Whether any source has ended, is out of reach or has not started.
    pub(super) fn is_anyone_out(&self) -> bool {
        !self.views.iter().all(SourceView::is_sending)
    }

    /// The rank of a source that is out of reach, and has not ended.
    pub(super) fn first_absent(&self) -> Option<usize> {
        let source =
            self.electorate().find(|source| self.views[*source].reach != Reach::Running)?;
        Some(self.ranks[source])
    }

    /// The ranks of the sources that wait for the front at one of these ids.
    pub(super) fn ahead_in(&self, ids: Range<u64>) -> impl Iterator<Item = usize> {
        let views = self.views.iter().zip(self.ranks.iter()).filter(|_| self.ahead > 0);
        let waits = |view: &SourceView| view.status.is_some_and(|status| status.is_ahead);
        views
            .filter(move |(view, _)| waits(view) && ids.contains(&view.position))
            .map(|(_, rank)| *rank)
    }

    /// The sources whose majority decides from now on.
    pub(super) fn electorate(&self) -> impl Iterator<Item = usize> + Clone {
        let voters = &self.quorum.voters;
        let any_counts = voters.iter().any(|voter| voter.counts_at(u64::MAX));
        (0..voters.len()).filter(move |source| match any_counts {
            true => voters[*source].counts_at(u64::MAX),
            false => voters[*source].ended_at.is_none(),
        })
    }

    /// The sources whose majority decided when the run began.
    fn founders(&self) -> impl Iterator<Item = usize> + Clone {
        let voters = &self.quorum.voters;
        let are_all_sparse = voters.iter().all(|voter| voter.is_sparse);
        (0..voters.len()).filter(move |source| are_all_sparse || !voters[*source].is_sparse)
    }

    fn majority_position(&mut self) -> Option<u64> {
        let mut positions = std::mem::take(&mut self.positions);
        let mut reached = self.reached_by(self.electorate(), &mut positions);
        if self.last_end().is_some() {
            reached = reached.max(self.reached_by(self.founders(), &mut positions));
        }
        self.positions = positions;
        reached
    }

    fn reached_by(
        &self,
        voters: impl Iterator<Item = usize>,
        positions: &mut Vec<u64>,
    ) -> Option<u64> {
        positions.clear();
        positions.extend(voters.map(|source| {
            self.quorum.voters[source].ended_at.unwrap_or(self.views[source].position)
        }));
        let needed = self.quorum.needed_of(positions.len());
        nth_highest(positions, needed)
    }

    /// The furthest id at which a source has ended.
    pub(super) fn last_end(&self) -> Option<u64> {
        self.quorum
            .voters
            .iter()
            .filter_map(|voter| voter.ended_at.max(voter.first_ended_at()))
            .max()
    }

    fn is_majority(
        &self,
        voters: impl Iterator<Item = usize> + Clone,
        counts: impl Fn(usize) -> bool,
    ) -> bool {
        voters.clone().filter(|source| counts(*source)).count()
            >= self.quorum.needed_of(voters.count())
    }

    fn has_ended(&self, source: usize) -> bool {
        self.quorum.voters[source].first_ended_at().is_some()
    }

    /// Whether enough sources are in reach for events to be delivered.
    pub(super) fn have_quorum(&self, is_stopping: bool) -> bool {
        let is_in_reach = |source: usize| self.views[source].reach == Reach::Running;
        let do_ended_count = is_stopping || self.last_end().is_some_and(|end| self.passed < end);
        self.is_majority(self.electorate(), is_in_reach)
            || do_ended_count
                && self.is_majority(self.founders(), |source| {
                    is_in_reach(source) || self.has_ended(source)
                })
    }

    /// Whether a majority has ended, and no other source is in reach or on its way.
    pub(super) fn have_all_ended(&self) -> bool {
        !self.views.iter().any(|view| view.is_sending() || view.is_awaited())
            && self.is_majority(self.founders(), |source| self.has_ended(source))
    }

    /// Whether so many have ended that the quorum which the user chose can never be met again.
    pub(super) fn are_too_few_left(&self) -> bool {
        !self.quorum.can_be_met() && self.last_end().is_some_and(|end| self.passed >= end)
    }

    /// The furthest horizon, once every source in reach has given one.
    pub(super) fn horizon(&self) -> Option<u64> {
        let mut running = self.views.iter().filter(|view| view.reach == Reach::Running);
        running.try_fold(0, |furthest: u64, view| Some(furthest.max(view.status?.horizon?)))
    }
}

/// Counted from 1.
pub(super) fn nth_highest(values: &mut [u64], nth: usize) -> Option<u64> {
    let below = values.len().checked_sub(nth)?;
    Some(*values.select_nth_unstable(below).1)
}
