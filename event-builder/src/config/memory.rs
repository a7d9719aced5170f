//! The buffers that the settings lead to.

use super::Config;
use crate::link::{LinkMemory, LinkOptions};

/// Receives at the end of a link that gets only records.
const RECORD_RECEIVES: usize = 6;

impl Config {
    /// The bytes of registered memory that the node of `rank` takes. A builder's share follows the
    /// sum of the sources' sizes.
    pub fn bytes_of(&self, rank: usize) -> u64 {
        // A link to itself has both ends here.
        let ends = (0..self.nodes()).chain([rank]).filter_map(|peer| self.link_between(rank, peer));
        let receiving = ends.map(|options| LinkMemory::bytes_needed(&options) as u64);
        let buffers = if self.role(rank).is_source() { self.send_buffers(rank) } else { 0 };
        receiving.fold(
            (self.message_size(rank) as u64).saturating_mul(buffers as u64),
            u64::saturating_add,
        )
    }

    /// The bytes of registered memory that the largest node takes.
    pub fn bytes_per_node(&self) -> u64 {
        // Nodes of one role and one size take the same.
        let kinds =
            (0..self.nodes()).map(|rank| ((self.role(rank), self.message_size(rank)), rank));
        let kinds: std::collections::HashMap<_, _> = kinds.collect();
        kinds.into_values().map(|rank| self.bytes_of(rank)).max().unwrap_or(0)
    }

    pub(crate) fn message_size(&self, source: usize) -> usize {
        self.block_events.saturating_mul(self.fragment_size_of(source))
    }

    pub(crate) fn send_bytes(&self, source: usize) -> usize {
        self.message_size(source).saturating_mul(self.send_buffers(source))
    }

    /// A round, a builder's credits in flight, and as many again at the node's own builder.
    pub(crate) fn send_buffers(&self, source: usize) -> usize {
        let shares = if self.role(source).is_builder() { 2 } else { 1 };
        super::Ranks::builders(self).len().saturating_add(self.credits.saturating_mul(shares))
    }

    /// What all links share.
    pub(crate) fn link_options(&self) -> LinkOptions {
        let options = LinkOptions::new().liveness(self.liveness).heartbeat(self.deadline / 3);
        LinkOptions {
            has_records: true,
            ..options.message_size(0).credits(self.credits).batch_buffers(0)
        }
    }

    /// The end at `rank` of its link to `peer`. Two nodes that only read out have no link.
    pub(crate) fn link_between(&self, rank: usize, peer: usize) -> Option<LinkOptions> {
        let (own, theirs) = (self.role(rank), self.role(peer));
        let (receives, sends) =
            (own.is_builder() && theirs.is_source(), own.is_source() && theirs.is_builder());
        let is_needed = if rank == peer {
            receives && !self.local_shortcut
        } else {
            own.is_builder() || theirs.is_builder()
        };
        let options = LinkOptions {
            sends: Some(if sends { self.credits } else { 0 }),
            ..self.link_options()
        };
        is_needed.then(|| match receives {
            true => options.message_size(self.message_size(peer)),
            false => options.credits(self.credits.min(RECORD_RECEIVES)),
        })
    }
}
