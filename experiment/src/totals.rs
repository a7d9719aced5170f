//! Sums over events that do not depend on their order.

use std::fmt;
use std::iter::Sum;

use evfab_event_builder::{Fragment, Integrity};
use serde::{Serialize, Serializer};
use twox_hash::XxHash3_64;

use crate::StoredBlock;

/// A hash of the ids, sources and payloads of events, whatever their order, builder or file. It
/// finds accidents, and is no defence against forgery.
///
/// It displays as 16 hexadecimal digits, and the digests of the parts of a run sum to the whole's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Digest(u64);

impl Digest {
    /// Adds a fragment of the event `id`.
    pub fn add(&mut self, id: u64, fragment: Fragment<'_>) {
        let words = [id, fragment.source as u64, XxHash3_64::oneshot(fragment.payload)];
        self.0 =
            self.0.wrapping_add(XxHash3_64::oneshot(words.map(u64::to_le_bytes).as_flattened()));
    }
}

impl Sum for Digest {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        Self(parts.fold(0, |sum, part| sum.wrapping_add(part.0)))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// What some blocks hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// The blocks.
    pub blocks: u64,
    /// Their events, whole or not.
    pub events: u64,
    /// Those that lack some source.
    pub incomplete: u64,
    /// Those that lack a damaged fragment.
    pub corrupt: u64,
    /// Their fragments.
    pub fragments: u64,
    /// The bytes of those, with their headers.
    pub bytes: u64,
    /// The digest of them all.
    pub digest: Digest,
}

impl Totals {
    /// Adds a block, and reads all its payloads for that.
    pub fn add(&mut self, block: &StoredBlock) {
        self.blocks += 1;
        self.bytes += block.messages().map(|(_, bytes)| bytes.len() as u64).sum::<u64>();
        for event in block.events() {
            self.events += 1;
            match event.integrity() {
                Integrity::Whole => {}
                Integrity::Incomplete => self.incomplete += 1,
                Integrity::Corrupt => self.corrupt += 1,
            }
            for fragment in event.fragments() {
                self.fragments += 1;
                self.digest.add(event.id(), fragment);
            }
        }
    }
}
