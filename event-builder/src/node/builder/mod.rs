//! A node as a builder in one run: it decides how long to wait for sources, tells them where the run
//! stands, and may assign the blocks.

mod admission;
mod assigner;
mod assigning;
mod sources;
mod stage;

use std::time::Duration;

use evfab_api::{Buffer, Time};

use self::admission::Admission;
use self::assigner::{Assigner, Room};
use self::sources::{Reach, Sources};
pub(super) use self::stage::Circumstances;
use super::assignments::Assignments;
use super::record::{BuilderStage, BuilderStatus, Mail, Record, SourceStage};
use crate::builder::{Builder, Cover, Quorum};
use crate::config::Ranks;
use crate::layout::Layout;
use crate::{Config, Sink, Stats};

pub(super) struct BuilderRole {
    layout: Layout,
    nodes: usize,
    ranks: Ranks,
    /// Its index among the builders.
    index: usize,
    window: u64,
    deadline: Duration,
    sources: Sources,
    admission: Admission,
    /// By index, itself included.
    builders: Vec<Option<BuilderStatus>>,
    builder_reach: Vec<Reach>,
    /// `None` under a fixed schedule.
    assignments: Option<Assignments>,
    assigner: Option<Assigner>,
    could_assign_since: Option<Time>,
    room: Room,
    /// Once it retires: how far each source has routed.
    routed: Option<Vec<Option<u64>>>,
    /// The end of the furthest gap that other builders may not have been told of.
    short_gaps_end: u64,
    status: BuilderStatus,
    /// Something has happened that may change its stage.
    has_news: bool,
    /// Something has happened that matters to the assigner.
    has_room_changed: bool,
    assign_at: Time,
}

impl BuilderRole {
    pub(super) fn new(config: &Config, layout: Layout, rank: usize) -> Option<Self> {
        let (ranks, sources, room) =
            (Ranks::builders(config), Sources::new(config), Room::new(config.credits));
        Some(Self {
            layout,
            nodes: config.nodes(),
            index: ranks.index_of(rank)?,
            window: super::window(config),
            deadline: config.deadline,
            admission: Admission::new(sources.views.len()),
            sources,
            builders: vec![None; ranks.len()],
            builder_reach: vec![Reach::Unheard; ranks.len()],
            ranks,
            assignments: config.needs_assigner().then(Assignments::default),
            assigner: None,
            could_assign_since: None,
            routed: None,
            short_gaps_end: 0,
            status: BuilderStatus {
                stage: BuilderStage::Joining,
                is_under_way: false,
                floor: layout.first_id,
                front: layout.first_id,
                room: room.get(0),
                is_assigning: false,
                horizon: None,
                lacks: None,
            },
            room,
            has_news: true,
            has_room_changed: false,
            assign_at: Time::NEVER,
        })
    }

    pub(super) fn status(&self) -> BuilderStatus {
        self.status
    }

    pub(super) fn quorum(&self) -> &Quorum {
        &self.sources.quorum
    }

    /// Has the stage looked at again.
    pub(super) fn touch(&mut self) {
        self.has_news = true;
    }

    /// Tells a node that has come into reach what it has missed.
    pub(super) fn on_up(&mut self, rank: usize, mail: &mut Mail) {
        let table = self.assigner.iter().flat_map(Assigner::whole_table);
        table.for_each(|record| mail.send(rank, record));
        if self.ranks.index_of(rank).is_some() {
            for (source, voter) in self.sources.quorum.voters.iter().enumerate() {
                let ended =
                    voter.first_ended_at().map(|at| Record::Ended { source: source as u16, at });
                ended.into_iter().for_each(|record| mail.send(rank, record));
            }
        }
    }

    pub(super) fn on_down(&mut self, rank: usize) {
        if let Some(source) = self.sources.ranks.index_of(rank) {
            self.sources.set_reach(source, Reach::Down);
            self.admission.on_down(source);
        }
        if let Some(builder) = self.ranks.index_of(rank) {
            self.set_builder(builder, None);
        }
        self.has_news = true;
    }

    pub(super) fn on_record(
        &mut self,
        rank: usize,
        record: &Record,
        unit: &mut Builder<impl Sink>,
        mail: &mut Mail,
    ) {
        match (record, self.sources.ranks.index_of(rank), self.ranks.index_of(rank)) {
            (&Record::Source(status), Some(source), _) => {
                self.has_news |= self.sources.on_status(source, status);
                let limit = || self.layout.blocks_after(self.status.front, self.window);
                if status.is_ahead && status.position < limit() {
                    mail.announce(rank);
                }
                self.status.is_under_way |= status.stage != SourceStage::Joining;
            }
            (&Record::Gap { start, end }, Some(source), _) if start < end => {
                unit.insert_gap(source, start..end, self.sources.passed());
                if self.layout.is_short_gap(&(start..end), self.ranks.len()) {
                    self.short_gaps_end = self.short_gaps_end.max(end);
                }
            }
            (&Record::Answer { question, position }, Some(source), _) => {
                self.admission.on_answer(source, question, position);
                self.has_news = true;
            }
            (&Record::Routed(id), Some(source), _) => {
                self.routed.iter_mut().for_each(|routed| routed[source] = Some(id));
                self.has_news = true;
            }
            (&Record::Builder(status), _, Some(builder)) if builder != self.index => {
                self.set_builder(builder, Some(status));
            }
            (Record::Assign { first, builders }, _, Some(builder)) => {
                self.assignments
                    .iter_mut()
                    .for_each(|heard| heard.insert(builder, *first, builders));
            }
            (&Record::Ended { source, at }, _, Some(_)) => {
                self.sources.on_ended_elsewhere(source.into(), at);
                self.has_news = true;
            }
            _ => {}
        }
    }

    /// Returns whether the message came in time.
    pub(super) fn on_message(
        &mut self,
        rank: usize,
        (cover, buffer): (&Cover, Buffer),
        unit: &mut Builder<impl Sink>,
        stats: &mut Stats,
        now: Time,
    ) -> bool {
        let Some(source) = self.sources.ranks.index_of(rank) else {
            stats.messages_dropped += 1;
            return false;
        };
        self.sources.on_activity(source);
        unit.insert(source, cover, buffer, stats, now)
    }

    /// Delivers what is ready. Returns when it has more to do without an event.
    pub(super) fn advance(
        &mut self,
        unit: &mut Builder<impl Sink>,
        circumstances: Circumstances<'_>,
        stats: &mut Stats,
        mail: &mut Mail,
        now: Time,
    ) -> Time {
        let before = self.status;
        let is_reviewed = now >= self.sources.review_at();
        if is_reviewed {
            self.sources.review(self.status.is_under_way, now);
            self.has_news |=
                self.status.stage != BuilderStage::Running || self.sources.is_anyone_out();
        }
        if std::mem::take(&mut self.has_news) {
            self.update_stage(unit.highest(), circumstances, mail);
        }
        let passed = self.sources.passed();
        let built = unit.advance(passed, &self.sources.quorum, stats, now);
        unit.raise_floor(passed.min(self.sources.front()));
        if self.assignments.is_some() {
            if let Some(waited) = built.waited {
                self.room.on_wait(waited, unit.backlog(passed));
            } else if built.taken_at_once > 0 && std::mem::take(&mut self.sources.have_waited) {
                self.room.grow();
            }
        }
        (self.status.floor, self.status.front) = (unit.floor(), self.sources.front());
        self.status.room = self.room.get(unit.kept());
        self.set_builder(self.index, Some(self.status));
        if std::mem::take(&mut self.has_room_changed) || is_reviewed || now >= self.assign_at {
            self.assign_at = self.assign(mail, now);
            self.status.is_assigning = self.assigner.is_some();
        }
        self.announce(before, mail);
        let due = built.due.min(self.sources.review_at()).min(self.assign_at);
        if self.has_news { now } else { due }
    }

    /// Tells those that wait for what has changed since `before`. The others hear with the next frame.
    fn announce(&self, before: BuilderStatus, mail: &mut Mail) {
        let milestones = |s: BuilderStatus| (s.stage, s.is_assigning, s.horizon, s.lacks.is_some());
        if milestones(before) != milestones(self.status) {
            return (0..self.nodes).for_each(|rank| mail.announce(rank));
        }
        if before.front != self.status.front {
            let limits =
                [before, self.status].map(|s| self.layout.blocks_after(s.front, self.window));
            self.sources.ahead_in(limits[0]..limits[1]).for_each(|rank| mail.announce(rank));
        }
        let room = |status: BuilderStatus| (self.layout.block_of(status.floor), status.room);
        if self.assignments.is_some() && room(before) != room(self.status) {
            let builders = self.builders.iter().zip(self.ranks.iter());
            let assigners = builders.filter(|(status, _)| status.is_some_and(|s| s.is_assigning));
            assigners.for_each(|(_, rank)| mail.announce(*rank));
        }
    }
}
