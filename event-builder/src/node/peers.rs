//! What a node knows of the others, and the rules that keep an event from being delivered twice.
//!
//! 1. A source sends each block once, to one builder.
//! 2. A builder delivers a block only with the messages of a majority. So only one builder can.
//! 3. A source stays less than a window ahead of the position that a majority has reached.
//! 4. A restarted source asks enough others that one of them was in that majority, and resumes a
//!    window past it. So rule 1 holds across restarts, with nothing stored.

use std::time::Duration;

use evfab_api::Time;

use super::status::{Stage, Status};
use crate::Config;
use crate::builder::Sources;

/// Rounds in the window beyond the credits, so that rule 3 never slows a healthy run.
const SPARE_ROUNDS: u64 = 4;

#[derive(Clone, Copy, Debug, Default)]
struct Peer {
    is_up: bool,
    /// A link to it has ended, and there is no new one.
    is_down: bool,
    /// From the current link.
    status: Option<Status>,
    /// The first status on the current link said that it was joining.
    came_joining: bool,
    /// Outlasts the link.
    has_ended: bool,
    last_active: Time,
    /// It missed a deadline, and is not waited for until it shows life.
    is_idle: bool,
}

pub(super) struct Peers {
    peers: Vec<Peer>,
    rank: usize,
    quorum: usize,
    /// Two nodes have no majority but both. So that either can go on alone, the message of node
    /// k mod 2 counts as the majority for block k.
    is_pair: bool,
    window: u64,
    deadline: Duration,
    /// The last result of `lead_limit`.
    lead_limit: u64,
}

impl Peers {
    pub(super) fn new(config: &Config, rank: usize, now: Time) -> Self {
        let nodes = config.nodes();
        let is_pair = nodes == 2 && config.quorum.is_none();
        Self {
            peers: vec![Peer { last_active: now, ..Peer::default() }; nodes],
            rank,
            quorum: config.quorum.unwrap_or(if is_pair { 1 } else { nodes / 2 + 1 }),
            is_pair,
            window: (config.credits as u64 + SPARE_ROUNDS) * nodes as u64,
            deadline: config.deadline,
            lead_limit: 0,
        }
    }

    pub(super) fn on_up(&mut self, rank: usize, now: Time) {
        let peer = &mut self.peers[rank];
        (peer.is_up, peer.is_down) = (true, false);
        self.on_activity(rank, now);
    }

    pub(super) fn on_down(&mut self, rank: usize) {
        let has_ended = self.peers[rank].has_ended;
        self.peers[rank] = Peer { is_down: true, has_ended, ..Peer::default() };
        self.lead_limit = 0;
    }

    pub(super) fn on_activity(&mut self, rank: usize, now: Time) {
        (self.peers[rank].last_active, self.peers[rank].is_idle) = (now, false);
    }

    pub(super) fn on_status(&mut self, rank: usize, status: Status, now: Time) {
        let peer = &mut self.peers[rank];
        let before = peer.status.replace(status);
        peer.has_ended = status.has_ended;
        peer.came_joining |= before.is_none() && status.stage == Stage::Joining;
        let is_active = before.is_none_or(|before| {
            before.is_held
                || (before.blocks_packed, before.stage) != (status.blocks_packed, status.stage)
        });
        if is_active || status.is_held {
            self.on_activity(rank, now);
        }
    }

    pub(super) fn is_up(&self, rank: usize) -> bool {
        self.peers[rank].is_up
    }

    pub(super) fn living(&self) -> Vec<usize> {
        (0..self.peers.len()).filter(|rank| self.is_up(*rank)).collect()
    }

    /// The other nodes in reach.
    fn others(&self) -> impl Iterator<Item = (&Peer, Status)> {
        let others = self.peers.iter().enumerate().filter(|(rank, _)| *rank != self.rank);
        others.filter_map(|(_, peer)| Some((peer, peer.status?)))
    }

    /// The positions of the others that have joined.
    fn positions(&self) -> Vec<u64> {
        let running = self.others().filter(|(_, status)| status.stage != Stage::Joining);
        running.map(|(_, status)| status.position).collect()
    }

    /// Where a joining node may start (rule 4), if it has heard enough.
    pub(super) fn start(&self, can_replay: bool) -> Option<(Stage, u64)> {
        let nodes = self.peers.len();
        // One that was joining when its link came up may be founding this very run.
        let witnesses = self.others().filter(|(peer, status)| match status.stage {
            Stage::Joining => false,
            Stage::Founder => !peer.came_joining,
            Stage::Latecomer => true,
        });
        let (witnesses, heard_all) = (witnesses.count(), self.others().count() == nodes - 1);
        if !self.is_up(self.rank) || (!heard_all && witnesses <= nodes - self.quorum) {
            return None;
        }
        if witnesses == 0 {
            return Some((Stage::Founder, 0));
        }
        // Even if all unheard nodes were in the leading majority, this many of the heard were too.
        let mut positions = self.positions();
        let surely_there = self.quorum.saturating_sub(nodes - positions.len()).max(1);
        let reached = nth_highest(&mut positions, surely_there)?;
        let gap = if can_replay { self.window } else { 0 };
        Some((Stage::Latecomer, reached + gap))
    }

    /// The block before which this node's readout must stay (rule 3). It is worked out anew only
    /// when the readout comes within a round of it.
    pub(super) fn lead_limit(&mut self, own_position: u64, next_block: u64) -> u64 {
        if next_block + self.peers.len() as u64 > self.lead_limit {
            let mut positions = self.positions();
            positions.push(own_position);
            if let Some(reached) = nth_highest(&mut positions, self.quorum) {
                self.lead_limit = self.lead_limit.max(reached + self.window);
            }
        }
        self.lead_limit
    }

    /// The position of a majority, if that is further ahead of `next_block` than a healthy run or
    /// a restart explains. `heard` is the position that has just changed.
    pub(super) fn distant_front(&self, heard: u64, next_block: u64) -> Option<u64> {
        let distant = next_block.saturating_add(2 * self.window);
        let front = (heard > distant).then(|| nth_highest(&mut self.positions(), self.quorum));
        front.flatten().filter(|front| *front > distant)
    }

    pub(super) fn has_quorum(&self) -> bool {
        self.positions().len() + 1 >= self.quorum
    }

    /// Whether so many sources have ended that no further event can be delivered.
    pub(super) fn too_many_have_ended(&self) -> bool {
        self.peers.iter().filter(|peer| !peer.has_ended).count() < self.quorum
    }

    /// Whether no source in reach, this node's included, sends any more.
    pub(super) fn all_have_ended(&self) -> bool {
        self.peers.iter().all(|peer| peer.has_ended || !peer.is_up)
    }

    /// The furthest horizon of the others, and whether all have given theirs.
    pub(super) fn horizon(&self) -> (u64, bool) {
        self.others().fold((0, true), |(furthest, is_final), (_, status)| {
            (furthest.max(status.horizon), is_final && status.is_stopping)
        })
    }
}

/// Counted from 1.
fn nth_highest(values: &mut [u64], nth: usize) -> Option<u64> {
    let below = values.len().checked_sub(nth)?;
    Some(*values.select_nth_unstable(below).1)
}

impl Sources for Peers {
    fn wait_until(&mut self, source: usize, block: u64, opened: Time, now: Time) -> Time {
        let peer = &mut self.peers[source];
        let status = peer.status.unwrap_or_default();
        if peer.is_down || peer.is_idle || status.has_ended || status.position > block {
            return Time::ZERO;
        }
        // Back-pressure from some slow sink may last any time, and must cost no event.
        if status.is_held {
            return Time::NEVER;
        }
        let until = opened.max(peer.last_active) + self.deadline;
        if now >= until {
            peer.is_idle = true;
            tracing::warn!(rank = self.rank, source, "a source missed its deadline");
        }
        until
    }

    fn is_quorum(&self, block: u64, mut sources: impl ExactSizeIterator<Item = usize>) -> bool {
        if self.is_pair {
            sources.any(|source| source as u64 == block % 2)
        } else {
            sources.len() >= self.quorum
        }
    }
}
