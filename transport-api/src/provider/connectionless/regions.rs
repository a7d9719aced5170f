//! The user's regions. The fabric has no key to them: the target of an RMA checks it here.

use crate::Access;
use slab::Slab;

use super::frame::Reach;
use super::user_memory::Spans;
use crate::provider::Segment;

/// A key has the region's index in its low bits, and above them a number that is never used twice.
const INDEX_BITS: u32 = 20;
/// Odd above the index, so that adding it visits every number before it repeats one.
const KEY_STEP: u64 = 0x9e3_779b_97f5 << INDEX_BITS;

struct Region {
    key: u64,
    access: Access,
    memory: Spans,
}

pub(super) struct Regions {
    live: Slab<Region>,
    last_key: u64,
}

impl Regions {
    pub(super) const LIMIT: usize = 1 << INDEX_BITS;

    pub(super) fn new(random: u64) -> Self {
        Self { live: Slab::new(), last_key: random << INDEX_BITS }
    }

    /// The id that the next region gets.
    pub(super) fn next_id(&self) -> usize {
        self.live.vacant_key()
    }

    /// Returns its id and its key.
    pub(super) fn add(&mut self, memory: Spans, access: Access) -> (usize, u64) {
        self.last_key = self.last_key.wrapping_add(KEY_STEP);
        let key = self.last_key | self.live.vacant_key() as u64;
        (self.live.insert(Region { key, access, memory }), key)
    }

    pub(super) fn get(&self, id: usize) -> Option<(Segment, Access)> {
        let region = self.live.get(id)?;
        Some((region.memory.first(), region.access))
    }

    pub(super) fn remove(&mut self, id: usize) {
        self.live.try_remove(id);
    }

    /// The memory and the offset in it, if the key, the whole range and the right are good.
    pub(super) fn admit(&self, reach: &Reach, right: Access) -> Option<(&Spans, usize)> {
        let region = self.live.get(reach.place.key as usize % Self::LIMIT)?;
        let end = reach.place.address.checked_add(reach.len)?;
        let good = region.key == reach.place.key
            && region.access.contains(right)
            && end <= region.memory.len() as u64;
        good.then_some((&region.memory, reach.place.address as usize))
    }
}
