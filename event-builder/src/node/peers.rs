//! Which of the linked nodes take part in this node's run.

use super::record::{Greeting, NodeStage};
use crate::Config;
use crate::mesh::{Refusal, Trouble};

/// The names of the settings in a [`Greeting`].
const SETTINGS: [&str; 7] = [
    "digest of the sources' sizes",
    "digest of the sparse sources",
    "first id",
    "number of ids in a block",
    "number of events (the id before which the run ends, or 2^62)",
    "assignment (0 for fixed, 1 for by load)",
    "digest of the schedule",
];

#[derive(Clone, Copy, Debug, Default)]
struct Peer {
    needs_link: bool,
    /// While its link is up: the stage that this node was in when it last greeted it.
    greeted: Option<NodeStage>,
    greeting: Option<Greeting>,
    is_member: bool,
    /// Outlasts the link.
    refusal: Option<Refusal>,
}

#[derive(Debug)]
pub(super) struct Peers {
    peers: Vec<Peer>,
    /// Some node has taken part in an earlier run, so this one does not wait for the dead.
    is_later_run: bool,
    stopped_run: Option<u64>,
}

impl Peers {
    pub(super) fn new(config: &Config, rank: usize) -> Self {
        let needs_link = |peer| peer == rank || config.link_between(rank, peer).is_some();
        let peer = |peer| Peer { needs_link: needs_link(peer), ..Peer::default() };
        Self {
            peers: (0..config.nodes()).map(peer).collect(),
            is_later_run: false,
            stopped_run: None,
        }
    }

    pub(super) fn is_member(&self, rank: usize) -> bool {
        self.peers[rank].is_member
    }

    /// Whether it has greeted this node with the same settings.
    pub(super) fn is_admitted(&self, rank: usize) -> bool {
        self.peers[rank].greeting.is_some() && self.peers[rank].refusal.is_none()
    }

    pub(super) fn is_linked(&self, rank: usize) -> bool {
        self.peers[rank].greeted.is_some()
    }

    /// Whether the run cannot be founded without it.
    pub(super) fn is_awaited(&self, rank: usize) -> bool {
        self.peers[rank].needs_link && (!self.is_later_run || self.is_linked(rank))
    }

    pub(super) fn are_all_linked(&self) -> bool {
        (0..self.peers.len()).all(|rank| self.is_linked(rank) || !self.is_awaited(rank))
    }

    /// A node that is not in this one's run has stopped its own.
    pub(super) fn on_stop_elsewhere(&mut self, rank: usize) {
        self.stopped_run =
            self.stopped_run.max(self.peers[rank].greeting.map(|theirs| theirs.run_number));
    }

    /// Whether a run was stopped before this node had entered it.
    pub(super) fn was_stopped(&self, run_number: u64) -> bool {
        self.stopped_run == Some(run_number)
    }

    pub(super) fn needs_link(&self, rank: usize) -> bool {
        self.peers[rank].needs_link
    }

    /// The highest run that a linked node with the same settings has started and not ended.
    pub(super) fn latest_run(&self) -> Option<u64> {
        let admitted = self.peers.iter().filter(|peer| peer.refusal.is_none());
        let greetings = admitted.filter_map(|peer| peer.greeting);
        greetings
            .filter(|theirs| theirs.stage != NodeStage::Ended)
            .map(|theirs| theirs.run_number)
            .max()
    }

    pub(super) fn on_greeted(&mut self, rank: usize, ours: &Greeting) {
        self.peers[rank].greeted = Some(ours.stage);
        self.is_later_run |= ours.has_run_before;
    }

    /// Returns how its settings differ.
    pub(super) fn on_greeting(
        &mut self,
        rank: usize,
        theirs: Greeting,
        ours: &[u64; 7],
    ) -> Option<Refusal> {
        let settings = SETTINGS.into_iter().zip(theirs.settings.into_iter().zip(*ours));
        let refusal = settings
            .filter(|(_, (theirs, ours))| theirs != ours)
            .map(|(setting, (theirs, ours))| Refusal::Mismatch { setting, theirs, ours })
            .next();
        (self.peers[rank].greeting, self.peers[rank].refusal) = (Some(theirs), refusal);
        self.is_later_run |= theirs.has_run_before && refusal.is_none();
        refusal
    }

    pub(super) fn on_link_down(&mut self, rank: usize) {
        (self.peers[rank].greeted, self.peers[rank].greeting) = (None, None);
    }

    /// Decides anew whether `rank` takes part in this run. Returns the answer if it has changed.
    ///
    /// Both ends decide from the same two greetings. A node that joins never meets one that is
    /// ending, as it may have come for the next run at the same addresses.
    pub(super) fn judge(&mut self, rank: usize, run_number: u64) -> Option<bool> {
        let peer = &mut self.peers[rank];
        let is_member = peer.greeted.zip(peer.greeting).is_some_and(|(ours, theirs)| {
            let do_meet = !matches!(
                (ours, theirs.stage),
                (NodeStage::Joining, NodeStage::Ending)
                    | (NodeStage::Ending, NodeStage::Joining)
                    | (NodeStage::Ended, _)
                    | (_, NodeStage::Ended)
            );
            do_meet && theirs.run_number == run_number && peer.refusal.is_none()
        });
        (std::mem::replace(&mut peer.is_member, is_member) != is_member).then_some(is_member)
    }

    /// Why a rank takes no part, if that is not for lack of a link. `joined` is the number of the
    /// run that this node has joined, if any.
    pub(super) fn trouble(&self, rank: usize, joined: Option<u64>) -> Option<Trouble> {
        let peer = &self.peers[rank];
        let by_run = |theirs: Greeting| match theirs.stage {
            NodeStage::Ended if Some(theirs.run_number) == joined => Trouble::Left,
            _ => Trouble::EarlierRun,
        };
        peer.refusal.map(Trouble::Refused).or(peer.greeting.map(by_run))
    }
}
