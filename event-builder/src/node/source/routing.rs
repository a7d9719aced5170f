//! A source's view of the builders, and its choice of one for each id.

use crate::config::Ranks;
use crate::layout::Layout;
use crate::node::assignments::Assignments;
use crate::node::record::{BuilderStage, BuilderStatus};
use crate::{Config, LinearShift, Schedule};

/// Where an id goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    To(usize),
    /// Its block has no builder yet.
    Unassigned,
    /// The assigner has passed over its block, and goes on at this id.
    PassedOver(u64),
    NoBuilder,
}

pub(super) struct Routing {
    layout: Layout,
    pub(super) ranks: Ranks,
    /// By index, for the builders in reach.
    statuses: Vec<Option<BuilderStatus>>,
    /// `None` under a fixed schedule.
    pub(super) assignments: Option<Assignments>,
    running: Vec<usize>,
    /// Each builder that retires, and the id before which it still takes messages.
    retiring: Vec<(usize, Option<u64>)>,
}

impl Routing {
    pub(super) fn new(config: &Config, layout: Layout) -> Self {
        let ranks = Ranks::builders(config);
        Self {
            layout,
            statuses: vec![None; ranks.len()],
            ranks,
            assignments: config.needs_assigner().then(Assignments::default),
            running: Vec::new(),
            retiring: Vec::new(),
        }
    }

    pub(super) fn status(&self, builder: usize) -> Option<&BuilderStatus> {
        self.statuses[builder].as_ref()
    }

    pub(super) fn in_reach(&self) -> impl Iterator<Item = (usize, &BuilderStatus)> {
        self.statuses
            .iter()
            .enumerate()
            .filter_map(|(index, status)| Some((index, status.as_ref()?)))
    }

    /// `None` for a builder that is out of reach. Returns whether its stage has changed.
    pub(super) fn set_status(&mut self, builder: usize, status: Option<BuilderStatus>) -> bool {
        let before = std::mem::replace(&mut self.statuses[builder], status);
        let is_assigning = |status: Option<BuilderStatus>| status.is_some_and(|s| s.is_assigning);
        if let Some(assignments) = &mut self.assignments {
            if is_assigning(before) && !is_assigning(status) {
                assignments.on_stopped(builder);
            }
            assignments.follow(|index| is_assigning(self.statuses.get(index).copied().flatten()));
        }
        let stage = status.map(|status| status.stage);
        if before.map(|before| before.stage) == stage {
            return false;
        }
        self.running.retain(|index| *index != builder);
        self.retiring.retain(|(index, _)| *index != builder);
        match stage {
            Some(BuilderStage::Running) => {
                self.running
                    .insert(self.running.partition_point(|index| *index < builder), builder);
            }
            Some(BuilderStage::Retiring { until }) => self.retiring.push((builder, until)),
            _ => {}
        }
        true
    }

    pub(super) fn running(&self) -> &[usize] {
        &self.running
    }

    pub(super) fn retiring(&self) -> &[(usize, Option<u64>)] {
        &self.retiring
    }

    /// Whether some builder takes `id`.
    pub(super) fn has_builder_for(&self, id: u64) -> bool {
        !self.running.is_empty() || self.retiring_for(id).next().is_some()
    }

    fn retiring_for(&self, id: u64) -> impl Iterator<Item = usize> {
        let takes = self.retiring.iter().filter(move |(_, until)| until.is_none_or(|end| id < end));
        takes.map(|(builder, _)| *builder)
    }

    /// The next id after `id` at which the set of builders changes.
    pub(super) fn next_change(&self, id: u64) -> u64 {
        let ends = self.retiring.iter().filter_map(|(_, until)| *until);
        ends.filter(|end| *end > id).min().unwrap_or(u64::MAX)
    }

    pub(super) fn route(&self, id: u64, schedule: &dyn Schedule) -> Route {
        let with_retiring: Vec<_>;
        let living = if self.retiring.is_empty() {
            &self.running
        } else {
            let mut all: Vec<_> =
                self.running.iter().copied().chain(self.retiring_for(id)).collect();
            all.sort_unstable();
            with_retiring = all;
            &with_retiring
        };
        if living.is_empty() {
            return Route::NoBuilder;
        }
        let (block, builders) = (self.layout.block_of(id), self.ranks.len());
        let Some(assignments) = &self.assignments else {
            return Route::To(schedule.builder(block, builders, living).min(builders - 1));
        };
        match assignments.next_from(block) {
            None => Route::Unassigned,
            Some((next, _)) if next > block => Route::PassedOver(self.layout.start_of(next)),
            Some((_, builder)) if living.binary_search(&builder).is_ok() => Route::To(builder),
            Some(_) => Route::To(LinearShift.builder(block, builders, living)),
        }
    }
}
