//! One source's message: where its fragments are, and which of them are damaged.

use std::ops::Range;

use crate::FragmentHeader;
use crate::layout::Layout;

/// What a source says of a message: it has `count` fragments, and no others in this range of ids.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Cover {
    pub(crate) ids: Range<u64>,
    pub(crate) count: u64,
}

impl Cover {
    fn is_dense(&self) -> bool {
        self.count == self.ids.end - self.ids.start
    }
}

/// A *position* counts the fragments of the message from 0.
#[derive(Debug)]
pub(super) struct Index {
    pub(super) covered: Range<u64>,
    /// The ids by position, or `None` if every covered id has a fragment.
    pub(super) listed: Option<Vec<u64>>,
    /// Where each readable fragment ends.
    ends: Vec<u32>,
    bad_checksums: Vec<u32>,
    /// What follows the readable fragments makes no sense.
    is_garbled: bool,
}

impl Index {
    /// Walks a message. Nothing after a wrong header can be trusted, so the walk ends there.
    pub(super) fn new(
        message: &[u8],
        cover: &Cover,
        layout: &Layout,
        source: usize,
        longest: usize,
    ) -> Self {
        if cover.is_dense() && !layout.checksums {
            Self::walk::<true>(message, cover, layout, source, longest)
        } else {
            Self::walk::<false>(message, cover, layout, source, longest)
        }
    }

    /// `IS_PLAIN` leaves gaps and checksums out of the loop.
    fn walk<const IS_PLAIN: bool>(
        message: &[u8],
        cover: &Cover,
        layout: &Layout,
        source: usize,
        longest: usize,
    ) -> Self {
        let (is_dense, offset) =
            (IS_PLAIN || cover.is_dense(), layout.wire_offset(cover.ids.start));
        let mut ends = Vec::with_capacity(cover.count as usize);
        let mut ids = Vec::with_capacity(if is_dense { 0 } else { cover.count as usize });
        let (mut bad_checksums, mut rest) = (Vec::new(), message);
        let (mut next, end) = (cover.ids.start - offset, cover.ids.end - offset);
        for _ in 0..cover.count {
            let Some(header) = FragmentHeader::from_bytes(rest) else { break };
            let sizes = FragmentHeader::SIZE as u64..=longest.min(rest.len()) as u64;
            let is_in_turn =
                if is_dense { header.event == next } else { (next..end).contains(&header.event) };
            if !is_in_turn || header.source as usize != source || !sizes.contains(&header.len) {
                break;
            }
            let (fragment, after) = rest.split_at(header.len as usize);
            if !IS_PLAIN
                && layout.checksums
                && crc32fast::hash(&fragment[FragmentHeader::SIZE..]) != header.checksum
            {
                bad_checksums.push(ends.len() as u32);
            }
            (rest, next) = (after, header.event + 1);
            ends.push((message.len() - rest.len()) as u32);
            if !is_dense {
                ids.push(header.event + offset);
            }
        }
        let is_garbled = !rest.is_empty();
        let listed = match is_dense {
            true if is_garbled || ends.len() as u64 == cover.count => None,
            true => Some((cover.ids.start..).take(ends.len()).collect()),
            false => Some(ids),
        };
        if is_garbled {
            // The wrong bytes may be the last fragment's, cut off by a damaged length.
            ends.pop();
        }
        Self { covered: cover.ids.clone(), listed, ends, bad_checksums, is_garbled }
    }

    pub(super) fn is_sound(&self) -> bool {
        !self.is_garbled && self.bad_checksums.is_empty()
    }

    /// How many of its fragments have a lower id.
    pub(super) fn count_below(&self, id: u64) -> usize {
        match &self.listed {
            Some(ids) => ids.partition_point(|listed| *listed < id),
            None => (id.clamp(self.covered.start, self.covered.end) - self.covered.start) as usize,
        }
    }

    fn position(&self, id: u64) -> Option<usize> {
        match &self.listed {
            Some(ids) => ids.binary_search(&id).ok(),
            None => self.covered.contains(&id).then(|| (id - self.covered.start) as usize),
        }
    }

    /// Whether the fragment of `id` failed its check, or may be in the part that is unreadable.
    pub(super) fn is_damaged(&self, id: u64) -> bool {
        (self.is_garbled && self.count_below(id) >= self.ends.len())
            || self.position(id).is_some_and(|at| self.has_bad_checksum(at))
    }

    fn has_bad_checksum(&self, position: usize) -> bool {
        self.bad_checksums.binary_search(&(position as u32)).is_ok()
    }

    /// Where the fragment at a position starts, or the unreadable part if it is in there.
    pub(super) fn offset(&self, position: usize) -> usize {
        position.min(self.ends.len()).checked_sub(1).map_or(0, |before| self.ends[before] as usize)
    }

    /// Where the payload of a sound fragment is.
    pub(super) fn payload(&self, id: u64) -> Option<Range<usize>> {
        let position = self.position(id).filter(|at| !self.has_bad_checksum(*at))?;
        let end = *self.ends.get(position)?;
        Some(self.offset(position) + FragmentHeader::SIZE..end as usize)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Config;
    use crate::testing::{damage, seeded};

    const SOURCE: usize = 1;
    const IDS: Range<u64> = 15..20;

    type Fragments = Vec<(u64, Vec<u8>)>;

    fn index(message: &[u8], ids: Range<u64>, count: usize, source: usize) -> Index {
        let config = Config::new(Vec::new()).block_events(5).checksums(true);
        Index::new(message, &Cover { ids, count: count as u64 }, &Layout::new(&config), source, 40)
    }

    fn pack(fragments: &[(u64, Vec<u8>)]) -> Vec<u8> {
        let packed = fragments.iter().flat_map(|(id, payload)| {
            [&FragmentHeader::new(*id, SOURCE, payload, true).to_bytes()[..], payload].concat()
        });
        packed.collect()
    }

    fn fragments(share: f64) -> impl Strategy<Value = Fragments> {
        let payload = prop::option::weighted(share, prop::collection::vec(any::<u8>(), 0..=16));
        prop::collection::vec(payload, 5)
            .prop_map(|all| IDS.zip(all).filter_map(|(id, payload)| Some((id, payload?))).collect())
    }

    fn found(message: &[u8], index: &Index) -> Fragments {
        (0..30).filter_map(|id| Some((id, message[index.payload(id)?].to_vec()))).collect()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_payload_is_found(fragments in fragments(0.8)) {
            let message = pack(&fragments);
            let index = index(&message, IDS, fragments.len(), SOURCE);
            prop_assert_eq!(found(&message, &index), fragments);
            prop_assert!(index.is_sound());
        }

        #[test]
        fn damage_never_passes_as_a_sound_fragment(
            (fragments, message) in fragments(0.8)
                .prop_flat_map(|fragments| (Just(fragments.clone()), damage(Just(pack(&fragments)))))
        ) {
            let index = index(&message, IDS, fragments.len(), SOURCE);
            for (found, packed) in found(&message, &index).iter().zip(0..) {
                // Between gaps, a changed id that still ascends cannot be told from a true one.
                let is_same = |(id, payload): &(u64, Vec<u8>)| {
                    *payload == found.1 && (*id == found.0 || fragments.len() < 5)
                };
                prop_assert!(fragments[packed..].iter().any(is_same) && IDS.contains(&found.0));
            }
            let is_dense = fragments.len() == 5;
            prop_assert!(!is_dense || !index.is_sound() || pack(&fragments).starts_with(&message));
        }
    }

    #[test]
    fn a_wrong_id_source_or_size_garbles_the_message() {
        let message = pack(&[(15, vec![1; 16])]);
        assert!(index(&message, 20..25, 1, SOURCE).is_damaged(20));
        assert!(index(&message, IDS, 1, SOURCE + 1).is_damaged(15));
        assert!(index(&pack(&[(15, vec![1; 17])]), IDS, 1, SOURCE).is_damaged(15));
        assert!(index(&pack(&[(17, vec![]), (16, vec![])]), IDS, 2, SOURCE).is_damaged(17));
    }
}
