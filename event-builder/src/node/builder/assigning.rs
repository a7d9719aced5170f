//! Which builder assigns, and how it hands over to another.

use evfab_api::Time;

use super::BuilderRole;
use super::assigner::Assigner;
use super::sources::Reach;
use crate::node::record::{BuilderStage, BuilderStatus, Mail, Record};

impl BuilderRole {
    /// Takes over or hands over, and assigns what it can. Returns when to look again.
    pub(super) fn assign(&mut self, mail: &mut Mail, now: Time) -> Time {
        let passed = self.sources.passed().min(self.sources.front());
        let Some(heard) = &mut self.assignments else { return Time::NEVER };
        heard.forget_below(self.layout.block_of(passed));
        let stage_of = |status: &Option<BuilderStatus>| status.map(|status| status.stage);
        let lower = || self.builders[..self.index].iter().map(stage_of);
        if self.status.stage != BuilderStage::Running
            || lower().any(|s| s == Some(BuilderStage::Running))
        {
            self.assigner = None;
            return Time::NEVER;
        }
        if self.assigner.is_none() {
            let others = self.builders.iter().enumerate().filter(|(index, _)| *index != self.index);
            if lower().any(|stage| stage == Some(BuilderStage::Joining))
                || others.filter_map(|(_, status)| *status).any(|status| status.is_assigning)
            {
                return Time::NEVER;
            }
            // After a restart, the builder that assigns now may not be in reach yet.
            let go_on_at = *self.could_assign_since.get_or_insert(now) + self.deadline;
            if self.builder_reach.contains(&Reach::Unheard) && now < go_on_at {
                return go_on_at;
            }
            let table = heard.table().cloned().unwrap_or_default();
            let assigner = Assigner::new(self.layout, self.builders.len(), table);
            self.tell_all(&assigner.whole_table(), mail);
            self.assigner = Some(assigner);
        }
        let assigned =
            self.assigner.as_mut().map(|assigner| assigner.assign(&self.builders, passed));
        self.tell_all(&assigned.unwrap_or_default(), mail);
        Time::NEVER
    }

    fn tell_all(&self, records: &[Record], mail: &mut Mail) {
        for record in records {
            (0..self.nodes).for_each(|rank| mail.send(rank, record.clone()));
        }
    }

    /// `None` for a builder that is out of reach.
    pub(super) fn set_builder(&mut self, builder: usize, status: Option<BuilderStatus>) {
        let before = std::mem::replace(&mut self.builders[builder], status);
        self.builder_reach[builder] = if status.is_some() { Reach::Running } else { Reach::Down };
        let is_assigning = |status: Option<BuilderStatus>| status.is_some_and(|s| s.is_assigning);
        if let Some(heard) = &mut self.assignments {
            if is_assigning(before) && !is_assigning(status) {
                heard.on_stopped(builder);
            }
            heard.follow(|index| is_assigning(self.builders.get(index).copied().flatten()));
        }
        let is_under_way = status.is_some_and(|status| status.is_under_way);
        if before.map(|old| old.stage) != status.map(|new| new.stage)
            || (is_under_way && !self.status.is_under_way)
        {
            self.status.is_under_way |= is_under_way;
            self.has_news = true;
        }
        self.has_room_changed |= before != status;
    }
}
