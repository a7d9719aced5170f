//! What a run file says of itself and of its run.

use evfab_event_builder::Config;
use serde::{Deserialize, Serialize};

/// The JSON at the start of a run file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileHeader {
    /// The number of the run.
    pub run_number: u64,
    /// The rank that wrote the file.
    pub builder: usize,
    /// Counts that builder's files of the run, from 0.
    pub file_number: u64,
    /// When the file was made, in the form of RFC 3339.
    pub created: String,
    /// The run's settings.
    pub settings: RunSettings,
    /// The writer's [notes](super::Writer::notes).
    pub notes: String,
}

/// The part of a run's [`Config`] that shapes its data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunSettings {
    /// By ascending rank.
    pub sources: Vec<SourceSettings>,
    /// The builders' ranks.
    pub builders: Vec<usize>,
    /// [`Config::first_id`]
    pub first_id: u64,
    /// [`Config::block_events`]
    pub block_events: usize,
    /// [`Config::block_span`]
    pub block_span: Option<u64>,
    /// [`Config::checksums`]
    pub checksums: bool,
    /// [`Config::quorum`]
    pub quorum: Option<usize>,
}

/// One source of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SourceSettings {
    /// Its rank.
    pub rank: usize,
    /// Its longest fragment, with the header.
    pub max_fragment_size: usize,
    /// Whether events are whole without it.
    pub sparse: bool,
}

impl RunSettings {
    pub(super) fn of(config: &Config) -> Self {
        let ranks = || 0..config.addresses.len();
        let source = |rank| SourceSettings {
            rank,
            max_fragment_size: config.fragment_size_of(rank),
            sparse: config.sparse.contains(&rank),
        };
        Self {
            sources: ranks().filter(|rank| config.role(*rank).is_source()).map(source).collect(),
            builders: ranks().filter(|rank| config.role(*rank).is_builder()).collect(),
            first_id: config.first_id,
            block_events: config.block_events,
            block_span: config.block_span,
            checksums: config.checksums,
            quorum: config.quorum,
        }
    }

    /// Gives a replay these ids, sizes and checksums. Its sources must have the recorded ranks, and
    /// its builders may be any.
    pub fn apply_to(&self, mut config: Config) -> Config {
        (config.first_id, config.block_events) = (self.first_id, self.block_events);
        (config.block_span, config.checksums) = (self.block_span, self.checksums);
        let sources = || self.sources.iter();
        config.fragment_sizes =
            sources().map(|source| (source.rank, source.max_fragment_size)).collect();
        config.sparse =
            sources().filter(|source| source.sparse).map(|source| source.rank).collect();
        config
    }
}
