//! A mesh's ranks, and what they must agree on.

use evfab_api::Address;

use crate::Error;
use crate::link::LinkOptions;

/// Who belongs to a mesh, and what all of them must agree on.
#[derive(Clone, Debug)]
pub struct MeshOptions {
    pub(super) rank: usize,
    pub(super) addresses: Vec<Address>,
    pub(super) run_id: u64,
    pub(super) settings: Vec<(&'static str, u32)>,
    pub(super) link: LinkOptions,
    /// By rank, where links differ from `link` or are left out.
    pub(super) links: Option<Vec<Option<LinkOptions>>>,
    pub(super) link_to_self: bool,
    pub(super) first_context: u64,
}

impl MeshOptions {
    /// The most ranks in a mesh.
    pub const MAX_RANKS: usize = 1 << 16;
    /// The most settings that the ranks can be made to [`agree`](Self::agree) on.
    pub const MAX_SETTINGS: usize = 7;

    /// This is `rank`, and each rank listens at its place in `addresses`.
    pub fn new(rank: usize, addresses: Vec<Address>) -> Self {
        Self {
            rank,
            addresses,
            run_id: 0,
            settings: Vec::new(),
            link: LinkOptions::new(),
            links: None,
            link_to_self: false,
            first_context: 0,
        }
    }

    /// Admits only ranks with this run id. Default 0. It guards against mix-ups, not attackers.
    #[must_use]
    pub fn run_id(self, run_id: u64) -> Self {
        Self { run_id, ..self }
    }

    /// Admits only ranks that have the same value, and names the setting to the others. All
    /// ranks must list their settings in the same order.
    #[must_use]
    pub fn agree(mut self, setting: &'static str, value: u32) -> Self {
        self.settings.push((setting, value));
        self
    }

    /// Sets the options of every link.
    #[must_use]
    pub fn link(self, link: LinkOptions) -> Self {
        Self { link, ..self }
    }

    /// Also makes a link from this rank to itself, through the network.
    #[must_use]
    pub fn link_to_self(self, link_to_self: bool) -> Self {
        Self { link_to_self, ..self }
    }

    /// The mesh's channels use one context for each rank and one more, from `first` on. Default 0.
    #[must_use]
    pub fn first_context(self, first: u64) -> Self {
        Self { first_context: first, ..self }
    }

    /// Gives the link to each rank its own sizes, and makes none where there is `None`.
    pub(crate) fn links(self, links: Vec<Option<LinkOptions>>) -> Self {
        Self { links: Some(links), ..self }
    }

    pub(crate) fn holding_finish(self) -> Self {
        Self { link: self.link.holding_finish(), ..self }
    }

    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    pub(crate) fn ranks(&self) -> usize {
        self.addresses.len()
    }

    pub(crate) fn own_address(&self) -> Result<Address, Error> {
        self.problem()
            .map_or_else(|| Ok(self.addresses[self.rank].clone()), |it| Err(Error::Config(it)))
    }

    pub(crate) fn links_to(&self, rank: usize) -> bool {
        rank < self.ranks() && self.link_to(rank).is_some()
    }

    pub(super) fn link_to(&self, rank: usize) -> Option<LinkOptions> {
        let options = self.links.as_ref().map_or(Some(self.link), |links| links[rank]);
        options.filter(|_| rank != self.rank || self.link_to_self)
    }

    pub(super) fn problem(&self) -> Option<String> {
        let ranks = self.addresses.len();
        if !(1..=Self::MAX_RANKS).contains(&ranks) {
            Some(format!("{ranks} nodes: a run has 1 to {}", Self::MAX_RANKS))
        } else if self.rank >= ranks {
            Some(format!("rank {}: the {ranks} nodes have ranks 0 to {}", self.rank, ranks - 1))
        } else if self.settings.len() > Self::MAX_SETTINGS {
            Some(format!("a mesh agrees on at most {} settings", Self::MAX_SETTINGS))
        } else {
            None
        }
    }
}
