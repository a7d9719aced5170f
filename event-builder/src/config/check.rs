//! The ranges of the settings.

use super::{Config, Ranks};
use crate::layout::EVENT_ID_LIMIT;
use crate::mesh::MeshOptions;
use crate::{Error, FragmentHeader};

const LONGEST_MESSAGE: usize = 1 << 30;
const MOST_CREDITS: usize = 1 << 16;

impl Config {
    /// Names the first setting that is out of range.
    pub fn check(&self) -> Result<(), Error> {
        let problem = self.problem_with_nodes().or_else(|| self.problem_with_sizes());
        problem.or_else(|| self.problem_with_ids()).map_or(Ok(()), |text| Err(Error::Config(text)))
    }

    fn problem_with_nodes(&self) -> Option<String> {
        let (nodes, roles) = (self.nodes(), self.roles.len());
        if !(1..=MeshOptions::MAX_RANKS).contains(&nodes) {
            return Some(format!("{nodes} nodes: a run has 1 to {}", MeshOptions::MAX_RANKS));
        }
        if roles != 0 && roles != nodes {
            return Some(format!("{roles} roles for {nodes} addresses: each node needs one"));
        }
        let sources = Ranks::sources(self);
        let is_no_source = |rank: &&usize| sources.index_of(**rank).is_none();
        Some(if sources.is_empty() || Ranks::builders(self).is_empty() {
            "a run needs at least one source and one builder".to_owned()
        } else if let Some(rank) = self.fragment_sizes.keys().find(is_no_source) {
            format!("rank {rank} has a size of its own, and no source has that rank")
        } else if let Some(rank) = self.sparse.iter().find(is_no_source) {
            format!("rank {rank} is sparse, and no source has that rank")
        } else if let Some(quorum) = self.quorum.filter(|n| !(1..=sources.len()).contains(n)) {
            format!(
                "a quorum of {quorum}: it must be 1 to the number of sources, {}",
                sources.len()
            )
        } else if self.liveness.is_zero() || self.deadline.is_zero() {
            "the liveness time and the deadline must be above zero".to_owned()
        } else if self.flush_after.is_zero() {
            "the time after which a block leaves must be above zero".to_owned()
        } else {
            return None;
        })
    }

    fn problem_with_sizes(&self) -> Option<String> {
        let Self { block_events, credits, .. } = *self;
        let sizes = || self.fragment_sizes.values().chain([&self.max_fragment_size]);
        let is_too_long = |size: &&usize| size.saturating_mul(block_events) > LONGEST_MESSAGE;
        Some(if block_events == 0 {
            "a message must hold at least 1 event".to_owned()
        } else if let Some(size) = sizes().find(|size| **size < FragmentHeader::SIZE) {
            format!("fragments of at most {size} bytes have no room for the 24-byte header")
        } else if let Some(size) = sizes().find(is_too_long) {
            format!("{block_events} fragments of {size} bytes are over a message's 1 GiB")
        } else if !(1..=MOST_CREDITS).contains(&credits) {
            format!("{credits} credits: there must be 1 to {MOST_CREDITS}")
        } else {
            return None;
        })
    }

    fn problem_with_ids(&self) -> Option<String> {
        let first = self.first_id;
        Some(if first >= EVENT_ID_LIMIT {
            format!("a first id of {first}: ids are below 2^62")
        } else if let Some(end) = self.events.filter(|end| *end < first) {
            format!("the run would end before id {end}, and starts at id {first}")
        } else if self.block_span == Some(0) {
            "a block must span at least 1 id".to_owned()
        } else {
            return None;
        })
    }
}
