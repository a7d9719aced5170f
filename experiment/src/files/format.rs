//! The bytes of a run file, version 1. `docs/run-files.md` describes them.

use std::borrow::Cow;
use std::ops::Range;

use bytes::{Buf, BufMut};

use crate::block::{Outline, Share};

pub(super) const EXTENSION: &str = "evfab";
pub(super) const MAGIC: &[u8; 8] = b"EVFABRUN";
pub(super) const VERSION: u32 = 1;
/// The magic, the checksum, the version and the length of the settings.
pub(super) const PREFIX: usize = 20;
pub(super) const LONGEST_SETTINGS: usize = 16 << 20;

pub(super) const RECORD_HEADER: usize = 80;
const TABLE_ENTRY: usize = 16;
const MOST_SOURCES: u32 = 1 << 16;
const LONGEST_MESSAGE: u32 = 1 << 30;
const MOST_CORRUPT: u32 = 1 << 26;
const REQUIRED: u32 = 1;
const UNHEARD: u32 = 2;

/// The start of a file. Also returns its checksum, which marks the file's records as its own.
pub(super) fn file_header(settings: &[u8]) -> (Vec<u8>, u32) {
    let checked =
        [&VERSION.to_le_bytes()[..], &(settings.len() as u32).to_le_bytes(), settings].concat();
    let checksum = crc32fast::hash(&checked);
    ([&MAGIC[..], &checksum.to_le_bytes(), &checked].concat(), checksum)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Block,
    /// The file ends, and the builder's run goes on in the next.
    Next,
    /// The builder's run ends.
    End,
}

const KINDS: [(Kind, &[u8; 4]); 3] =
    [(Kind::Block, b"EVBK"), (Kind::Next, b"EVNX"), (Kind::End, b"EVND")];

#[derive(Clone, Debug)]
pub(super) struct RecordHeader {
    pub(super) kind: Kind,
    pub(super) file_id: u32,
    table_checksum: u32,
    /// How many blocks come before it in the file.
    pub(super) number: u64,
    /// Of the whole record.
    pub(super) len: u64,
    pub(super) run_number: u64,
    pub(super) ids: Range<u64>,
    events: u64,
    id_offset: u64,
    shares: u32,
    corrupt: u32,
}

impl RecordHeader {
    pub(super) fn ending(kind: Kind, file_id: u32, number: u64, run_number: u64) -> Self {
        let (table_checksum, ids, events, id_offset, shares, corrupt) = Default::default();
        let len = RECORD_HEADER as u64;
        Self {
            kind,
            file_id,
            table_checksum,
            number,
            len,
            run_number,
            ids,
            events,
            id_offset,
            shares,
            corrupt,
        }
    }

    pub(super) fn to_bytes(&self) -> [u8; RECORD_HEADER] {
        let mut bytes = [0; RECORD_HEADER];
        let (start, mut rest) = bytes.split_at_mut(8);
        start[..4].copy_from_slice(KINDS[self.kind as usize].1);
        rest.put_u32_le(self.file_id);
        rest.put_u32_le(self.table_checksum);
        let Self { number, len, run_number, events, id_offset, .. } = *self;
        for word in [number, len, run_number, self.ids.start, self.ids.end, events, id_offset] {
            rest.put_u64_le(word);
        }
        rest.put_u32_le(self.shares);
        rest.put_u32_le(self.corrupt);
        let checksum = Self::checksum(&bytes);
        bytes[4..8].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    fn checksum(bytes: &[u8; RECORD_HEADER]) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&bytes[..4]);
        hasher.update(&bytes[8..]);
        hasher.finalize()
    }

    /// `None` unless `bytes` begin with a header that is undamaged and within the limits.
    pub(super) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let bytes = bytes.first_chunk()?;
        let (kind, _) = KINDS.into_iter().find(|(_, magic)| bytes.starts_with(*magic))?;
        let mut rest = &bytes[4..];
        if rest.get_u32_le() != Self::checksum(bytes) {
            return None;
        }
        let header = Self {
            kind,
            file_id: rest.get_u32_le(),
            table_checksum: rest.get_u32_le(),
            number: rest.get_u64_le(),
            len: rest.get_u64_le(),
            run_number: rest.get_u64_le(),
            ids: rest.get_u64_le()..rest.get_u64_le(),
            events: rest.get_u64_le(),
            id_offset: rest.get_u64_le(),
            shares: rest.get_u32_le(),
            corrupt: rest.get_u32_le(),
        };
        let is_within_limits = header.shares <= MOST_SOURCES
            && header.corrupt <= MOST_CORRUPT
            && header.number < 1 << 48
            && (kind != Kind::Block || (!header.ids.is_empty() && header.ids.end <= 1 << 62));
        (is_within_limits && header.len >= (RECORD_HEADER + header.table_len()) as u64)
            .then_some(header)
    }

    pub(super) fn table_len(&self) -> usize {
        self.shares as usize * TABLE_ENTRY + self.corrupt as usize * size_of::<u64>()
    }

    /// The block's outline, and the length and the checksum of each message. `None` if the table is
    /// damaged, or does not add up to the record's length.
    pub(super) fn read_table(&self, mut table: &[u8]) -> Option<(Outline, Vec<(usize, u32)>)> {
        if crc32fast::hash(table) != self.table_checksum {
            return None;
        }
        let (mut shares, mut messages) = (Vec::new(), Vec::new());
        for _ in 0..self.shares {
            let [source, flags, len, checksum] = [(); 4].map(|()| table.get_u32_le());
            shares.push(Share {
                source,
                is_required: flags & REQUIRED != 0,
                is_unheard: flags & UNHEARD != 0,
            });
            messages.push(((len <= LONGEST_MESSAGE).then_some(len as usize)?, checksum));
        }
        let corrupt = (0..self.corrupt).map(|_| table.get_u64_le()).collect();
        let len =
            RECORD_HEADER + self.table_len() + messages.iter().map(|(len, _)| len).sum::<usize>();
        let Self { run_number, events, id_offset, .. } = *self;
        let outline =
            Outline { run_number, ids: self.ids.clone(), events, id_offset, shares, corrupt };
        (len as u64 == self.len).then_some((outline, messages))
    }
}

pub(super) fn block_len(outline: &Outline, messages: &[Cow<'_, [u8]>]) -> u64 {
    let table = outline.shares.len() * TABLE_ENTRY + size_of_val(&outline.corrupt[..]);
    (RECORD_HEADER + table + messages.iter().map(|message| message.len()).sum::<usize>()) as u64
}

/// All that stands before a block's messages.
pub(super) fn block_start(
    outline: &Outline,
    messages: &[Cow<'_, [u8]>],
    file_id: u32,
    number: u64,
) -> Vec<u8> {
    let mut bytes = vec![0; RECORD_HEADER];
    for (share, message) in outline.shares.iter().zip(messages) {
        let flags =
            (u32::from(share.is_required) * REQUIRED) | (u32::from(share.is_unheard) * UNHEARD);
        for word in [share.source, flags, message.len() as u32, crc32fast::hash(message)] {
            bytes.put_u32_le(word);
        }
    }
    outline.corrupt.iter().for_each(|id| bytes.put_u64_le(*id));
    let header = RecordHeader {
        kind: Kind::Block,
        file_id,
        table_checksum: crc32fast::hash(&bytes[RECORD_HEADER..]),
        number,
        len: block_len(outline, messages),
        run_number: outline.run_number,
        ids: outline.ids.clone(),
        events: outline.events,
        id_offset: outline.id_offset,
        shares: outline.shares.len() as u32,
        corrupt: outline.corrupt.len() as u32,
    };
    bytes[..RECORD_HEADER].copy_from_slice(&header.to_bytes());
    bytes
}
