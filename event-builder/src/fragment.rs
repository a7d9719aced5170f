//! The fragment format, and the check of a message full of fragments.

use std::ops::Range;

use crate::Config;

/// What stands before each payload: three little-endian words of 8 bytes, as in LSEB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FragmentHeader {
    /// The event's id.
    pub event: u64,
    /// The fragment's length with this header.
    pub len: u64,
    /// The rank that read it: the lower half of the third word.
    pub source: u32,
    /// The payload's CRC-32, or 0 without checksums: the upper half of the third word.
    pub checksum: u32,
}

impl FragmentHeader {
    /// Its length in bytes.
    pub const SIZE: usize = 24;

    /// The header of a fragment, for a source that packs its own messages.
    pub fn new(event: u64, source: usize, payload: &[u8], with_checksum: bool) -> Self {
        let checksum = if with_checksum { crc32fast::hash(payload) } else { 0 };
        Self { event, len: (Self::SIZE + payload.len()) as u64, source: source as u32, checksum }
    }

    /// The header as it is sent.
    #[inline]
    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        bytes[..8].copy_from_slice(&self.event.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.len.to_le_bytes());
        bytes[16..20].copy_from_slice(&self.source.to_le_bytes());
        bytes[20..].copy_from_slice(&self.checksum.to_le_bytes());
        bytes
    }

    /// The header at the start of `bytes`, such as a [stored message](crate::Block::messages), or
    /// `None` if they are too few. Its fields are not checked.
    #[inline]
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (event, rest) = bytes.split_first_chunk()?;
        let (len, rest) = rest.split_first_chunk()?;
        let (source, rest) = rest.split_first_chunk()?;
        Some(Self {
            event: u64::from_le_bytes(*event),
            len: u64::from_le_bytes(*len),
            source: u32::from_le_bytes(*source),
            checksum: u32::from_le_bytes(*rest.first_chunk()?),
        })
    }
}

/// One source's part of an event, in the buffer that received it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fragment<'a> {
    /// The rank that read it.
    pub source: usize,
    /// What the source pushed.
    pub payload: &'a [u8],
}

/// How events are cut into blocks, and what a block's messages must look like.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) nodes: usize,
    pub(crate) block_events: u64,
    pub(crate) max_fragment_size: usize,
    pub(crate) checksums: bool,
    /// The ids in headers start over after this many blocks.
    pub(crate) id_period: u64,
    pub(crate) event_limit: u64,
}

/// Event ids stay below this, so that sums of them cannot overflow.
pub(crate) const EVENT_ID_LIMIT: u64 = 1 << 62;

impl Layout {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            nodes: config.nodes(),
            block_events: config.block_events as u64,
            max_fragment_size: config.max_fragment_size,
            checksums: config.checksums,
            id_period: u64::MAX,
            event_limit: config.events.unwrap_or(u64::MAX).min(EVENT_ID_LIMIT),
        }
    }

    pub(crate) fn first_event(&self, block: u64) -> u64 {
        block.saturating_mul(self.block_events).min(EVENT_ID_LIMIT)
    }

    pub(crate) fn first_id_on_wire(&self, block: u64) -> u64 {
        self.first_event(block % self.id_period)
    }

    /// The events of a block that belong to the run.
    pub(crate) fn events(&self, block: u64) -> Range<u64> {
        let bound = |block| self.first_event(block).min(self.event_limit);
        bound(block)..bound(block.saturating_add(1))
    }

    /// Walks a message. Nothing after a wrong header can be trusted, so the walk ends there.
    pub(crate) fn index(&self, message: &[u8], block: u64, source: usize) -> Index {
        let most = self.events(block).count();
        let mut index = Index { ends: Vec::with_capacity(most), ..Index::default() };
        let first_id = self.first_id_on_wire(block);
        let mut rest = message;
        for event in first_id..first_id + most as u64 {
            let Some(header) = FragmentHeader::from_bytes(rest) else { break };
            let sizes = FragmentHeader::SIZE as u64..=self.max_fragment_size.min(rest.len()) as u64;
            if header.event != event
                || header.source as usize != source
                || !sizes.contains(&header.len)
            {
                break;
            }
            let (fragment, after) = rest.split_at(header.len as usize);
            if self.checksums
                && crc32fast::hash(&fragment[FragmentHeader::SIZE..]) != header.checksum
            {
                index.bad_checksums.push(index.ends.len() as u32);
            }
            rest = after;
            index.ends.push((message.len() - rest.len()) as u32);
        }
        if !rest.is_empty() {
            // The wrong bytes may be the last fragment's, cut off by a damaged length.
            index.ends.pop();
            index.is_garbled = true;
        }
        index
    }
}

/// Where the fragments of one message are, and which are damaged.
#[derive(Debug, Default)]
pub(crate) struct Index {
    ends: Vec<u32>,
    bad_checksums: Vec<u32>,
    /// What follows the indexed fragments is unreadable.
    pub(crate) is_garbled: bool,
}

impl Index {
    pub(crate) fn fragments(&self) -> usize {
        self.ends.len()
    }

    pub(crate) fn is_sound(&self) -> bool {
        !self.is_garbled && self.bad_checksums.is_empty()
    }

    pub(crate) fn is_damaged(&self, position: usize) -> bool {
        (self.is_garbled && position >= self.ends.len())
            || self.bad_checksums.binary_search(&(position as u32)).is_ok()
    }

    /// Where the payload of a sound fragment is.
    pub(crate) fn payload(&self, position: usize) -> Option<Range<usize>> {
        let end = *self.ends.get(position).filter(|_| !self.is_damaged(position))?;
        let start = position.checked_sub(1).map_or(0, |before| self.ends[before]);
        Some(start as usize + FragmentHeader::SIZE..end as usize)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{damage, seeded};

    const BLOCK: u64 = 3;
    const SOURCE: usize = 1;

    fn layout() -> Layout {
        let config = Config::new(vec!["a:1".parse().unwrap(); 2]);
        Layout::new(&config.block_events(5).max_fragment_size(40).checksums(true))
    }

    fn pack(payloads: &[Vec<u8>]) -> Vec<u8> {
        let fragments = payloads.iter().zip(BLOCK * 5..).flat_map(|(payload, event)| {
            [&FragmentHeader::new(event, SOURCE, payload, true).to_bytes()[..], payload].concat()
        });
        fragments.collect()
    }

    fn payloads() -> impl Strategy<Value = Vec<Vec<u8>>> {
        prop::collection::vec(prop::collection::vec(any::<u8>(), 0..=16), 0..=5)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_payload_is_found(payloads in payloads()) {
            let message = pack(&payloads);
            let index = layout().index(&message, BLOCK, SOURCE);
            let found = (0..6).filter_map(|at| Some(message[index.payload(at)?].to_vec()));
            prop_assert_eq!(found.collect::<Vec<_>>(), payloads);
            prop_assert!(index.is_sound());
        }

        #[test]
        fn damage_never_passes_as_a_sound_fragment(
            (payloads, message) in payloads()
                .prop_flat_map(|payloads| (Just(payloads.clone()), damage(Just(pack(&payloads)))))
        ) {
            let index = layout().index(&message, BLOCK, SOURCE);
            for (at, range) in (0..6).filter_map(|at| Some((at, index.payload(at)?))) {
                prop_assert_eq!(&message[range], &payloads[at][..]);
            }
            prop_assert!(!index.is_sound() || pack(&payloads).starts_with(&message));
        }
    }

    #[test]
    fn a_wrong_block_source_or_size_garbles_the_message() {
        let message = pack(&[vec![1; 16]]);
        assert!(layout().index(&message, BLOCK + 1, SOURCE).is_damaged(0));
        assert!(layout().index(&message, BLOCK, SOURCE + 1).is_damaged(0));
        assert!(layout().index(&pack(&[vec![1; 17]]), BLOCK, SOURCE).is_damaged(0));
    }
}
