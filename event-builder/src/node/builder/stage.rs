//! A builder's way through a run: founding it, being cut off, retiring and draining.

use super::BuilderRole;
use super::sources::Reach;
use crate::Sink;
use crate::builder::Builder;
use crate::node::peers::Peers;
use crate::node::record::{BuilderStage, Mail, Record, Start};

/// What a builder must know of its node.
#[derive(Clone, Copy)]
pub(in crate::node) struct Circumstances<'a> {
    pub(in crate::node) peers: &'a Peers,
    pub(in crate::node) is_stopping: bool,
}

impl BuilderRole {
    /// Takes no new blocks, once the sources have agreed from which id on.
    pub(in crate::node) fn retire(&mut self) {
        if self.routed.is_none() {
            (self.routed, self.has_news) = (Some(vec![None; self.sources.views.len()]), true);
        }
    }

    /// Whether it has delivered all that it will get.
    pub(in crate::node) fn is_done(&self, unit: &Builder<impl Sink>) -> bool {
        unit.is_empty()
            && match self.status.stage {
                BuilderStage::Retiring { until } => {
                    until.is_some_and(|end| self.sources.passed() >= end)
                }
                stage => stage == BuilderStage::Draining,
            }
    }

    pub(super) fn update_stage(&mut self, highest: u64, node: Circumstances<'_>, mail: &mut Mail) {
        let is_sourcing = |rank: &usize| {
            self.sources
                .ranks
                .index_of(*rank)
                .is_none_or(|at| self.sources.views[at].status.is_some())
        };
        let is_building = |rank: &usize| {
            self.ranks
                .index_of(*rank)
                .is_none_or(|at| at == self.index || self.builders[at].is_some())
        };
        let lacks = (0..self.nodes)
            .find(|rank| node.peers.is_awaited(*rank) && !(is_sourcing(rank) && is_building(rank)));
        if self.status.is_under_way {
            self.admission.advance(&self.sources, highest, mail);
        } else if lacks.is_none() {
            self.found(node.peers, mail);
        }
        let has_quorum = self.sources.have_quorum(node.is_stopping);
        self.status.stage = match self.status.stage {
            BuilderStage::Draining => BuilderStage::Draining,
            _ if self.sources.have_all_ended() || self.sources.are_too_few_left() => {
                BuilderStage::Draining
            }
            BuilderStage::Retiring { until: None } => {
                BuilderStage::Retiring { until: self.last_routed().map(|id| id.max(highest)) }
            }
            stage @ BuilderStage::Retiring { .. } => stage,
            BuilderStage::Joining if !has_quorum && !self.status.is_under_way => {
                BuilderStage::Joining
            }
            _ if self.routed.is_some() => {
                self.has_news = true;
                BuilderStage::Retiring { until: None }
            }
            _ if has_quorum => BuilderStage::Running,
            _ => BuilderStage::Stranded,
        };
        let is_waiting =
            matches!(self.status.stage, BuilderStage::Joining | BuilderStage::Stranded);
        let absent = || lacks.or_else(|| self.sources.first_absent());
        self.status.lacks = is_waiting.then(absent).flatten().map(|rank| rank as u16);
        self.status.horizon = self.sources.horizon().filter(|_| node.is_stopping);
    }

    /// All nodes are there and none has started, so all start at the first id.
    fn found(&mut self, peers: &Peers, mail: &mut Mail) {
        for source in 0..self.sources.views.len() {
            match self.sources.views[source].reach {
                Reach::Joining => {
                    mail.send(self.sources.ranks[source], Record::Start(Start::Found));
                    self.sources.set_reach(source, Reach::Running);
                }
                Reach::Unheard => self.sources.set_reach(source, Reach::Down),
                Reach::Running | Reach::Down => {}
            }
        }
        for (reach, rank) in self.builder_reach.iter_mut().zip(self.ranks.iter()) {
            if !peers.is_awaited(*rank) {
                *reach = Reach::Down;
            }
        }
    }

    /// The furthest that a source has routed, once all that still send have said. One that has ended
    /// says nothing, but its gaps are here.
    fn last_routed(&self) -> Option<u64> {
        let mut sending = self
            .sources
            .views
            .iter()
            .zip(self.routed.as_ref()?)
            .filter(|(view, _)| view.is_sending());
        sending.try_fold(self.short_gaps_end, |furthest: u64, (_, routed)| {
            Some(furthest.max((*routed)?))
        })
    }
}
