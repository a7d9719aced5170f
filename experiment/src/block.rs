//! A block outside its builder: in a file, or in another process.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;

use bytes::Bytes;
use evfab_event_builder::{Block, Fragment, FragmentHeader, Integrity};
use serde::{Deserialize, Serialize};

/// All of a block but its fragments.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Outline {
    pub(crate) run_number: u64,
    pub(crate) ids: Range<u64>,
    pub(crate) events: u64,
    /// How much lower than an event's id the one in its headers is. Only LSEB's ids wrap.
    pub(crate) id_offset: u64,
    /// By ascending source.
    pub(crate) shares: Vec<Share>,
    /// The events that lack a damaged fragment, ascending.
    pub(crate) corrupt: Vec<u64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Share {
    pub(crate) source: u32,
    pub(crate) is_required: bool,
    pub(crate) is_unheard: bool,
}

impl Outline {
    /// Also returns each share's sound fragments. They are copied only if some others are damaged.
    pub(crate) fn of(block: &Block) -> (Self, Vec<Cow<'_, [u8]>>) {
        let present: Vec<_> = block.messages().collect();
        let mut sources: Vec<_> = present.iter().map(|(source, _)| *source).collect();
        sources.extend(block.required().iter().chain(block.unheard()));
        sources.sort_unstable();
        sources.dedup();
        let message_of = |source: usize| {
            present
                .binary_search_by_key(&source, |(source, _)| *source)
                .map_or(&[][..], |at| present[at].1)
        };
        let with_header = |fragment: Fragment<'_>| {
            let message = message_of(fragment.source);
            let start = fragment.payload.as_ptr().addr() - message.as_ptr().addr();
            &message[start - FragmentHeader::SIZE..start + fragment.payload.len()]
        };
        let id_offset = block.events().find_map(|event| {
            Some(
                event.id()
                    - FragmentHeader::from_bytes(with_header(event.fragments().next()?))?.event,
            )
        });
        let mut corrupt = Vec::new();
        let messages = if block.is_sound() {
            sources.iter().map(|source| Cow::Borrowed(message_of(*source))).collect()
        } else {
            let mut copies = vec![Vec::new(); sources.len()];
            for event in block.events() {
                corrupt.extend((event.integrity() == Integrity::Corrupt).then_some(event.id()));
                for fragment in event.fragments() {
                    let at = sources.partition_point(|source| *source < fragment.source);
                    copies[at].extend_from_slice(with_header(fragment));
                }
            }
            copies.into_iter().map(Cow::Owned).collect()
        };
        let share = |source: &usize| Share {
            source: *source as u32,
            is_required: block.required().binary_search(source).is_ok(),
            is_unheard: block.unheard().binary_search(source).is_ok(),
        };
        let outline = Self {
            run_number: block.run_number(),
            ids: block.ids(),
            events: block.event_count() as u64,
            id_offset: id_offset.unwrap_or(0),
            shares: sources.iter().map(share).collect(),
            corrupt,
        };
        (outline, messages)
    }
}

/// The id and the payload of the fragment at the start of `bytes`.
pub(crate) fn split_fragment(bytes: &[u8]) -> Option<(FragmentHeader, &[u8])> {
    let header = FragmentHeader::from_bytes(bytes)?;
    Some((header, bytes.get(FragmentHeader::SIZE..usize::try_from(header.len).ok()?)?))
}

/// A fragment, or the mark of a corrupt event.
#[derive(Clone, Copy, Debug)]
struct Entry {
    id: u64,
    /// Past the last share for a mark.
    share: u32,
    start: u32,
    len: u32,
}

/// The events of one [`Block`], read from a run file or lent by a builder.
///
/// It has the same methods as a `Block`. Damaged fragments were left out when it was stored.
#[derive(Debug)]
pub struct StoredBlock {
    outline: Outline,
    /// One for each share.
    messages: Vec<Bytes>,
    required: usize,
    /// By id and source, and whether every message made sense to its end.
    index: OnceLock<(Vec<Entry>, bool)>,
}

impl StoredBlock {
    pub(crate) fn new(outline: Outline, messages: Vec<Bytes>) -> Self {
        let required = outline.shares.iter().filter(|share| share.is_required).count();
        Self { outline, messages, required, index: OnceLock::new() }
    }

    /// The number of its run.
    pub fn run_number(&self) -> u64 {
        self.outline.run_number
    }

    /// From the id of its first event to the id after its last.
    pub fn ids(&self) -> Range<u64> {
        self.outline.ids.clone()
    }

    /// How many events it has.
    pub fn event_count(&self) -> usize {
        self.outline.events as usize
    }

    /// Whether all its events are [whole](Integrity::Whole).
    pub fn is_whole(&self) -> bool {
        self.events().all(|event| event.integrity() == Integrity::Whole)
    }

    /// Its events, in order. The first call finds the fragments.
    pub fn events(&self) -> impl Iterator<Item = StoredEvent<'_>> {
        let events = self.index().0.chunk_by(|a, b| a.id == b.id);
        events.map(|entries| StoredEvent { block: self, entries })
    }

    /// Each source's fragments end to end, headers included.
    pub fn messages(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let all = self.outline.shares.iter().zip(&self.messages);
        all.map(|(share, bytes)| (share.source as usize, &bytes[..]))
            .filter(|(_, bytes)| !bytes.is_empty())
    }

    /// The sources that gave the builder no word on these ids.
    pub fn unheard(&self) -> impl Iterator<Item = usize> {
        self.outline
            .shares
            .iter()
            .filter(|share| share.is_unheard)
            .map(|share| share.source as usize)
    }

    pub(crate) fn id_offset(&self) -> u64 {
        self.outline.id_offset
    }

    /// Whether its fragments are well formed, and with `has_all_sources` as many events as it says.
    pub(crate) fn is_consistent(&self, has_all_sources: bool) -> bool {
        let Outline { shares, corrupt, ids, events, .. } = &self.outline;
        shares.is_sorted_by(|a, b| a.source < b.source)
            && corrupt.is_sorted_by(|a, b| a < b)
            && corrupt.iter().all(|id| ids.contains(id))
            && self.index().1
            && (!has_all_sources || self.events().count() as u64 == *events)
    }

    fn index(&self) -> &(Vec<Entry>, bool) {
        self.index.get_or_init(|| {
            let (mut entries, mut is_sound) = (Vec::new(), true);
            for share in 0..self.messages.len() {
                is_sound &= self.walk(share, &mut entries);
            }
            let mark = |id: &u64| Entry { id: *id, share: u32::MAX, start: 0, len: 0 };
            entries.extend(self.outline.corrupt.iter().map(mark));
            // A stable sort merges the sources' runs, and keeps them in order.
            entries.sort_by_key(|entry| entry.id);
            (entries, is_sound)
        })
    }

    fn walk(&self, share: usize, entries: &mut Vec<Entry>) -> bool {
        let (message, source) = (&self.messages[share][..], self.outline.shares[share].source);
        let (mut at, mut ids) = (0, self.ids());
        while let Some((header, payload)) = split_fragment(&message[at..]) {
            let id = header.event.wrapping_add(self.outline.id_offset);
            if !ids.contains(&id) || header.source != source {
                break;
            }
            let start = at + FragmentHeader::SIZE;
            entries.push(Entry {
                id,
                share: share as u32,
                start: start as u32,
                len: payload.len() as u32,
            });
            (at, ids.start) = (start + payload.len(), id + 1);
        }
        at == message.len()
    }
}

/// One event of a [`StoredBlock`].
#[derive(Clone, Copy, Debug)]
pub struct StoredEvent<'a> {
    block: &'a StoredBlock,
    /// Never empty.
    entries: &'a [Entry],
}

impl<'a> StoredEvent<'a> {
    /// Its id.
    pub fn id(self) -> u64 {
        self.entries[0].id
    }

    /// Whether it has all its fragments.
    pub fn integrity(self) -> Integrity {
        let mut required = 0;
        for entry in self.entries {
            let Some(share) = self.block.outline.shares.get(entry.share as usize) else {
                return Integrity::Corrupt;
            };
            required += usize::from(share.is_required);
        }
        if required == self.block.required { Integrity::Whole } else { Integrity::Incomplete }
    }

    /// Its fragments, by ascending source.
    pub fn fragments(self) -> impl Iterator<Item = Fragment<'a>> {
        let StoredBlock { outline, messages, .. } = self.block;
        self.entries.iter().filter_map(|&Entry { share, start, len, .. }| {
            let payload = &messages.get(share as usize)?[start as usize..][..len as usize];
            Some(Fragment::new(outline.shares[share as usize].source as usize, payload))
        })
    }

    /// The sources that it has no fragment of, ascending. Sparse ones are never missing.
    pub fn missing(self) -> impl Iterator<Item = usize> + use<'a> {
        let shares = (0..).zip(&self.block.outline.shares);
        let is_absent =
            move |at: &u32| self.entries.binary_search_by_key(at, |entry| entry.share).is_err();
        shares
            .filter(move |(at, share)| share.is_required && is_absent(at))
            .map(|(_, share)| share.source as usize)
    }
}
