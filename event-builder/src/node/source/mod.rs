//! A node as a source in one run: it reads out within its bounds, and routes each message.
//!
//! It stays less than a window ahead of the *front*, the id that a majority of the sources has
//! reached. So after a restart it can skip all that it may have sent, with nothing stored.

mod joining;
mod reading;
mod routing;
mod stopping;

use std::collections::VecDeque;
use std::time::Duration;

use evfab_api::Time;

use self::joining::{Entry, Joining};
pub(super) use self::reading::Links;
use self::routing::Routing;
use self::stopping::Stopping;
use super::record::{BuilderStage, BuilderStatus, Mail, Record, SourceStage, SourceStatus};
use crate::builder::Cover;
use crate::config::Ranks;
use crate::layout::Layout;
use crate::readout::{Outbox, Readout};
use crate::{Config, Schedule, Source, Stats};

/// What a source works with that outlasts a run.
pub(super) struct Tools<'a, S> {
    pub(super) readout: &'a mut Readout<S>,
    pub(super) outbox: &'a mut Outbox,
    pub(super) schedule: &'a dyn Schedule,
    pub(super) stats: &'a mut Stats,
    pub(super) mail: &'a mut Mail,
    pub(super) now: Time,
}

/// Why a source that has not ended reads nothing now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pause {
    /// It lacks a buffer, or the last round has not left.
    Held,
    Ahead,
    Unassigned,
    Other,
}

pub(super) struct SourceRole {
    layout: Layout,
    /// Its index among the sources.
    index: usize,
    window: u64,
    deadline: Duration,
    /// It is in its first run, and is not sparse. Sparse sources must be able to start with a gap.
    may_be_refounding: bool,
    routing: Routing,
    /// `None` once it has started.
    joining: Option<Joining>,
    stopping: Option<Stopping>,
    /// The furthest that any builder has reported.
    front: u64,
    floor: u64,
    /// After a restart, it reads nothing until the front has reached this id.
    rejoins_at: u64,
    /// The id after the last for which it has chosen a builder.
    routed: u64,
    /// By builder: the end and the fragments of each message that it has not closed yet.
    unconfirmed: Vec<VecDeque<(u64, u64)>>,
    /// The builders that retire and have yet to hear from this source, or that it has passed.
    owed: Vec<usize>,
    /// A builder has left in order, so having none is no failure.
    is_dismissed: bool,
    pause: Option<Pause>,
    /// The rank whose lack of credit keeps some fragments in the packer.
    unflushed_for: Option<usize>,
    waits: u8,
    last_round_at: Option<Time>,
    /// The status that it has now, and the last that all builders were told at once.
    status: SourceStatus,
    announced: SourceStatus,
    is_attaching: bool,
}

impl SourceRole {
    pub(super) fn new(
        config: &Config,
        layout: Layout,
        rank: usize,
        has_run_before: bool,
    ) -> Option<Self> {
        let routing = Routing::new(config, layout);
        let builders = routing.ranks.len();
        let status = SourceStatus {
            stage: SourceStage::Joining,
            position: layout.first_id,
            activity: 0,
            waits: 0,
            is_held: false,
            is_ahead: false,
            horizon: None,
        };
        Some(Self {
            layout,
            index: Ranks::sources(config).index_of(rank)?,
            window: super::window(config),
            deadline: config.deadline,
            may_be_refounding: !has_run_before && !config.sparse.contains(&rank),
            routing,
            joining: Some(Joining::new(builders, config.deadline)),
            stopping: None,
            front: layout.first_id,
            floor: layout.first_id,
            rejoins_at: 0,
            routed: layout.first_id,
            unconfirmed: vec![VecDeque::new(); builders],
            owed: Vec::new(),
            is_dismissed: false,
            pause: None,
            unflushed_for: None,
            waits: 0,
            last_round_at: None,
            status,
            announced: status,
            is_attaching: false,
        })
    }

    pub(super) fn has_joined(&self) -> bool {
        self.joining.is_none()
    }

    /// Whether it has sent all that it ever will.
    pub(super) fn has_ended(&self, outbox: &Outbox) -> bool {
        self.status.stage == SourceStage::Ended && outbox.is_empty()
    }

    /// Whether all builders in reach have had what they need of it, and the run is over here.
    pub(super) fn is_released(&self) -> bool {
        self.is_dismissed && !self.routing.has_builder_for(self.status.position)
    }

    pub(super) fn is_dismissed(&self) -> bool {
        self.is_dismissed
    }

    pub(super) fn is_stranded(&self) -> bool {
        !self.is_dismissed && !self.routing.has_builder_for(self.status.position)
    }

    /// The rank that a builder in reach waits for.
    pub(super) fn lacked_by(&self, rank: usize) -> Option<usize> {
        self.routing.status(self.routing.ranks.index_of(rank)?)?.lacks.map(usize::from)
    }

    /// What a builder is told. `queued` is the lowest id that still waits to be sent to it.
    pub(super) fn status_for(
        &self,
        rank: usize,
        queued: Option<u64>,
        is_any_queued: bool,
    ) -> SourceStatus {
        // A source that fills its own memory runs out of it while any message waits.
        let is_held = self.status.is_held
            || (is_any_queued && self.is_attaching)
            || self.unflushed_for == Some(rank);
        match queued {
            Some(position) => {
                SourceStatus { stage: SourceStage::Running, position, is_held: true, ..self.status }
            }
            None => SourceStatus { is_held, ..self.status },
        }
    }

    pub(super) fn on_sent(&mut self, rank: usize, cover: &Cover) {
        if let Some(builder) = self.routing.ranks.index_of(rank) {
            self.unconfirmed[builder].push_back((cover.ids.end, cover.count));
        }
    }

    /// A link has ended. After a clean finish, all its messages have arrived.
    pub(super) fn confirm(&mut self, rank: usize, is_clean: bool, stats: &mut Stats) {
        let Some(builder) = self.routing.ranks.index_of(rank) else { return };
        let unconfirmed: u64 = self.unconfirmed[builder].drain(..).map(|(_, count)| count).sum();
        stats.losses.in_flight += if is_clean { 0 } else { unconfirmed };
    }

    /// The node gives up, and will not hear of its last messages.
    pub(super) fn confirm_none(&mut self, stats: &mut Stats) {
        for builder in 0..self.unconfirmed.len() {
            self.confirm(self.routing.ranks[builder], false, stats);
        }
    }

    pub(super) fn on_down(&mut self, rank: usize) {
        let Some(builder) = self.routing.ranks.index_of(rank) else { return };
        self.is_dismissed |=
            self.routing.running().is_empty() && !self.routing.retiring().is_empty();
        self.routing.set_status(builder, None);
        self.owed.retain(|index| *index != builder);
    }

    pub(super) fn on_record(
        &mut self,
        rank: usize,
        record: &Record,
        position: u64,
        mail: &mut Mail,
    ) {
        let Some(builder) = self.routing.ranks.index_of(rank) else { return };
        match *record {
            Record::Builder(status) => self.on_status(builder, status),
            Record::Start(start) => {
                self.joining.iter_mut().for_each(|joining| joining.answers[builder] = Some(start));
            }
            Record::Ask(question) if self.has_joined() => {
                mail.send(rank, Record::Answer { question, position });
            }
            Record::Assign { first, ref builders } => {
                if let Some(assignments) = &mut self.routing.assignments {
                    assignments.insert(builder, first, builders);
                }
            }
            _ => {}
        }
    }

    fn on_status(&mut self, builder: usize, status: BuilderStatus) {
        (self.front, self.floor) = (self.front.max(status.front), self.floor.max(status.floor));
        let has_all = |end: u64| end <= status.floor || status.stage == BuilderStage::Draining;
        while self.unconfirmed[builder].pop_front_if(|(end, _)| has_all(*end)).is_some() {}
        if self.routing.set_status(builder, Some(status)) {
            match status.stage {
                BuilderStage::Retiring { .. } => self.owed.push(builder),
                BuilderStage::Draining => self.is_dismissed = true,
                _ => {}
            }
        }
    }

    /// Starts once the builders have said where. Returns when to try again.
    pub(super) fn join(
        &mut self,
        tools: &mut Tools<'_, impl Source>,
        is_awaited: impl Fn(usize) -> bool,
    ) -> Time {
        let Some(joining) = &mut self.joining else { return Time::NEVER };
        let entry = match joining.entry(&self.routing, is_awaited, tools.now) {
            Ok(entry) => entry,
            Err(due) => return due,
        };
        let (source, first_id) = (&tools.readout.source, self.layout.first_id);
        let stored = source.resume_at().map(|id| id.clamp(first_id, self.layout.end_id));
        let (position, unknown_below) = match (entry, stored) {
            (Entry::Founder, Some(stored)) => (stored, None),
            // After all nodes were down at once, a run looks new. What a detector skips then may
            // have been built, and another may still have its fragments of that.
            (Entry::Founder, None) if self.may_be_refounding && !source.can_replay() => {
                (first_id, Some(first_id))
            }
            (Entry::Founder, None) => (first_id, None),
            (Entry::Latecomer(front), stored) => {
                let past_window = self.layout.blocks_after(front, self.window);
                let is_safe = stored.is_some() || !source.can_replay();
                let position = if is_safe { front.max(stored.unwrap_or(0)) } else { past_window };
                // It waits for the others, so that a stop need not wait for them to catch up.
                let round = self.routing.ranks.len() as u64;
                self.rejoins_at = match is_safe {
                    true => 0,
                    false => self.layout.blocks_after(front, self.window - round),
                };
                (position, Some(past_window))
            }
        };
        tracing::debug!(source = self.index, ?entry, position, "joined the run");
        tools.readout.start(tools.stats.run_number, position, unknown_below);
        self.joining = None;
        Time::NEVER
    }

    pub(super) fn begin_stop(&mut self, stats: &Stats) {
        let horizon = stats.events_read.as_ref().map_or(0, |read| read.end);
        self.stopping.get_or_insert_with(|| Stopping::new(horizon, self.deadline));
    }

    /// Takes up the readout's state, and tells all builders of what they may be waiting for.
    fn publish(&mut self, tools: &mut Tools<'_, impl Source>) {
        let readout = &tools.readout;
        self.is_attaching = readout.is_attaching();
        self.unflushed_for = self.unflushed_for.filter(|_| readout.has_fragments());
        self.status = SourceStatus {
            stage: match (self.has_joined(), readout.has_ended()) {
                (false, _) => SourceStage::Joining,
                (true, false) => SourceStage::Running,
                (true, true) => SourceStage::Ended,
            },
            position: readout.position(),
            activity: readout.activity(),
            waits: self.waits,
            is_held: self.pause == Some(Pause::Held),
            is_ahead: self.pause == Some(Pause::Ahead),
            horizon: self.stopping.as_ref().map(|stopping| stopping.horizon),
        };
        let (now, told) = (self.status, self.announced);
        let needs_front = now.is_ahead && (!told.is_ahead || now.position != told.position);
        let has_skipped_unheard = readout.is_resuming() && now.position != told.position;
        if needs_front
            || has_skipped_unheard
            || (now.stage, now.horizon) != (told.stage, told.horizon)
        {
            self.announced = now;
            self.routing.ranks.iter().for_each(|rank| tools.mail.announce(*rank));
        }
    }
}
