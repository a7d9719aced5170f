//! Which ranks read out and which build.

use serde::{Deserialize, Serialize};

use super::Config;

/// What a node does in a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// It only reads out a [`Source`](crate::Source).
    Source,
    /// It only builds events, for a [`Sink`](crate::Sink).
    Builder,
    /// It does both.
    #[default]
    Both,
}

impl Role {
    /// Whether it reads out.
    pub fn is_source(self) -> bool {
        self != Self::Builder
    }

    /// Whether it builds.
    pub fn is_builder(self) -> bool {
        self != Self::Source
    }
}

/// How a block gets its builder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Assignment {
    /// It goes to a builder that has room, so a slow builder holds up no other.
    ByLoad,
    /// The [`Schedule`](crate::Schedule) names it, so the slowest builder sets the pace.
    Fixed,
}

/// The ranks that have one role, ascending. An *index* is a place in this list.
#[derive(Clone, Debug)]
pub(crate) struct Ranks(Vec<usize>);

impl Ranks {
    pub(crate) fn sources(config: &Config) -> Self {
        Self((0..config.nodes()).filter(|rank| config.role(*rank).is_source()).collect())
    }

    pub(crate) fn builders(config: &Config) -> Self {
        Self((0..config.nodes()).filter(|rank| config.role(*rank).is_builder()).collect())
    }

    pub(crate) fn index_of(&self, rank: usize) -> Option<usize> {
        self.0.binary_search(&rank).ok()
    }
}

impl std::ops::Deref for Ranks {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
    }
}
