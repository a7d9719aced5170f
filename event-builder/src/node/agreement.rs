//! The settings that all nodes of a run must share, as they travel.

use super::record::PROTOCOL_VERSION;
use crate::config::Ranks;
use crate::layout::Layout;
use crate::mesh::MeshOptions;
use crate::{Config, Schedule};

/// A schedule's answers for this many blocks, and a round more, stand for all.
const SAMPLED_BLOCKS: u64 = 1024;

pub(super) fn mesh_options(config: &Config, rank: usize) -> MeshOptions {
    let ranks = 0..config.nodes();
    MeshOptions::new(rank, config.addresses.clone())
        .run_id(config.run_id)
        .link(config.link_options())
        .links(ranks.clone().map(|peer| config.link_between(rank, peer)).collect())
        .link_to_self(!config.local_shortcut)
        .agree("event protocol version", PROTOCOL_VERSION)
        .agree("number of events in a message", config.block_events as u32)
        .agree("longest fragment", config.max_fragment_size as u32)
        .agree("number of credits", config.credits as u32)
        .agree("checksum switch", config.checksums.into())
        .agree("quorum (0 for a majority)", config.quorum.unwrap_or(0) as u32)
        .agree("digest of the roles", digest(ranks.map(|rank| config.role(rank) as usize)))
}

/// Those that the mesh has no room for, in the order of their names in `peers`.
pub(super) fn further_settings(config: &Config, schedule: &dyn Schedule) -> [u64; 7] {
    let (layout, sources) = (Layout::new(config), Ranks::sources(config));
    let builders = Ranks::builders(config).len();
    [
        digest(sources.iter().map(|rank| config.fragment_size_of(*rank))).into(),
        digest(config.sparse.iter().copied()).into(),
        layout.first_id,
        layout.span(),
        layout.end_id,
        config.needs_assigner().into(),
        if config.needs_assigner() { 0 } else { schedule_digest(schedule, builders).into() },
    ]
}

/// With all builders, and without the first.
fn schedule_digest(schedule: &dyn Schedule, builders: usize) -> u32 {
    let all: Vec<_> = (0..builders).collect();
    let cases = [&all[..], &all[1..]].into_iter().filter(|living| !living.is_empty());
    digest(cases.flat_map(|living| {
        (0..SAMPLED_BLOCKS + builders as u64).map(|block| schedule.builder(block, builders, living))
    }))
}

fn digest(values: impl Iterator<Item = usize>) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    values.for_each(|value| hasher.update(&(value as u64).to_le_bytes()));
    hasher.finalize()
}
