//! Reads one run file, and finds its way past damage.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::{Buf, Bytes};
use serde::Serialize;

use super::FileHeader;
use super::format::{
    EXTENSION, Kind, LONGEST_SETTINGS, MAGIC, PREFIX, RECORD_HEADER, RecordHeader, VERSION,
};
use crate::{Error, StoredBlock};

const SCAN_CHUNK: u64 = 64 << 10;

/// Something that is wrong with a run's files. The blocks around it still read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{path:?} at byte {offset}: {problem}")]
#[non_exhaustive]
pub struct Damage {
    /// The file.
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    /// Where it begins.
    pub offset: u64,
    /// How many blocks are known to be unreadable. A file that ends early may have had more.
    pub blocks: u64,
    /// What is wrong.
    pub problem: String,
}

fn lossy<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

/// The blocks of one run file, in order, and the [`Damage`] between them.
///
/// It checks every checksum and every fragment's header. It holds one block at a time, and believes
/// no length that the file has no room for.
#[derive(Debug)]
pub struct Reader {
    file: File,
    path: PathBuf,
    /// As it was opened; a file that is being written grows.
    size: u64,
    offset: u64,
    header: Option<FileHeader>,
    file_id: Option<u32>,
    next_number: u64,
    /// The run and the lowest id that the next block may have.
    next_id: (u64, u64),
    /// The header at `offset`, once it is read.
    peeked: Option<RecordHeader>,
    found: Option<Damage>,
    /// How the file ends, or `Block` if that has been reported as damage.
    ending: Option<Kind>,
    /// Bytes of damaged blocks that may still be searched for others.
    rereads: u64,
}

impl Reader {
    /// Opens a file. Damage is no error here, not even in the file's header.
    ///
    /// # Errors
    ///
    /// If it cannot be opened, has a later version, or is no run file by its name and its first bytes.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let cannot_read = |error| Error::file("read", path, error);
        let unreadable = |problem: String| Err(Error::Unreadable { path: path.into(), problem });
        // Opening a pipe would wait for its writer.
        if !path.metadata().map_err(cannot_read)?.is_file() {
            return unreadable("is no regular file".into());
        }
        let file = File::open(path).map_err(cannot_read)?;
        let size = file.metadata().map_err(cannot_read)?.len();
        let (offset, header, file_id, next_number, next_id, peeked, found, ending) =
            Default::default();
        let path = path.to_owned();
        let mut reader = Self {
            file,
            path,
            size,
            offset,
            header,
            file_id,
            next_number,
            next_id,
            peeked,
            found,
            ending,
            rereads: size,
        };
        let prefix = reader.bytes(0, PREFIX).map_err(cannot_read)?;
        let has_magic = MAGIC.starts_with(&prefix[..prefix.len().min(MAGIC.len())]);
        if !has_magic && reader.path.extension() != Some(EXTENSION.as_ref()) {
            return unreadable("is no run file".into());
        }
        match reader.read_start(&prefix).map_err(cannot_read)? {
            Some((VERSION, id, settings)) => {
                (reader.offset, reader.file_id) = ((PREFIX + settings.len()) as u64, Some(id));
                reader.header = serde_json::from_slice(&settings).ok();
            }
            Some((version, ..)) => {
                return unreadable(format!(
                    "has version {version} of the format, and this evfab reads {VERSION}; update evfab"
                ));
            }
            None => reader.offset = reader.find_record(0).map_err(cannot_read)?.0,
        }
        if reader.header.is_none() {
            reader.ending = (reader.offset == size).then_some(Kind::Block);
            reader.found = Some(reader.damage(0, 0, "the file's header is cut short or damaged"));
        }
        Ok(reader)
    }

    /// What the file says of itself, unless that is damaged.
    pub fn header(&self) -> Option<&FileHeader> {
        self.header.as_ref()
    }

    /// Up to `len` bytes, as far as the file goes.
    fn bytes(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.size.saturating_sub(offset).min(len as u64) as usize];
        self.file.read_exact_at(&mut bytes, offset).map(|()| bytes)
    }

    /// The version, the file's id and the settings.
    fn read_start(&self, prefix: &[u8]) -> io::Result<Option<(u32, u32, Vec<u8>)>> {
        let Some(mut words) = prefix.strip_prefix(MAGIC).filter(|_| prefix.len() == PREFIX) else {
            return Ok(None);
        };
        let [checksum, version, len] = [(); 3].map(|()| words.get_u32_le());
        let mut checked =
            self.bytes(PREFIX as u64 - 8, 8 + (len as usize).min(LONGEST_SETTINGS))?;
        Ok((crc32fast::hash(&checked) == checksum)
            .then(|| (version, checksum, checked.split_off(8))))
    }

    fn damage(&self, offset: u64, blocks: u64, problem: impl Into<String>) -> Damage {
        Damage { path: self.path.clone(), offset, blocks, problem: problem.into() }
    }

    /// A header that may come next. One in a payload, or in the old contents of a disk, is another file's.
    fn parse(&self, bytes: &[u8]) -> Option<RecordHeader> {
        RecordHeader::from_bytes(bytes).filter(|header| {
            self.file_id.is_none_or(|id| id == header.file_id)
                && header.number >= self.next_number
                && (header.kind != Kind::Block
                    || (header.run_number, header.ids.start) >= self.next_id)
        })
    }

    /// The first record from `offset` on, or the end of the file.
    fn find_record(&self, mut offset: u64) -> io::Result<(u64, Option<RecordHeader>)> {
        while offset < self.size {
            let chunk = self.bytes(offset, SCAN_CHUNK as usize + RECORD_HEADER)?;
            let mut starts = (0..chunk.len()).filter(|at| chunk[*at] == b'E');
            if let Some((at, header)) = starts.find_map(|at| Some((at, self.parse(&chunk[at..])?)))
            {
                return Ok((offset + at as u64, Some(header)));
            }
            offset += SCAN_CHUNK;
        }
        Ok((self.size, None))
    }

    /// Goes on at the first record from `from`, and reports what lies between.
    fn skip(&mut self, from: u64, problem: &str) -> io::Result<Damage> {
        let (start, (offset, header)) = (self.offset, self.find_record(from)?);
        let blocks = header.as_ref().map_or(1, |header| header.number - self.next_number);
        (self.offset, self.next_number) = (offset, self.next_number + blocks);
        self.ending = header.is_none().then_some(Kind::Block);
        Ok(self.damage(
            start,
            blocks,
            format!("{problem}; {} bytes are unreadable", offset - start),
        ))
    }

    fn give_up(&mut self, error: &io::Error) -> Damage {
        let damage = self.damage(self.offset, 1, format!("the rest cannot be read: {error}"));
        (self.offset, self.ending) = (self.size, Some(Kind::Block));
        damage
    }

    /// The run and the first id of the next block, or the damage before it.
    pub(super) fn peek(&mut self) -> Option<Result<(u64, u64), Damage>> {
        while self.peeked.is_none() && self.found.is_none() {
            if self.offset == self.size && self.ending.is_some() {
                return None;
            }
            self.found = self.read_header().unwrap_or_else(|error| Some(self.give_up(&error)));
        }
        let start = || self.peeked.as_ref().map(|header| Ok((header.run_number, header.ids.start)));
        self.found.take().map(Err).or_else(start)
    }

    fn read_header(&mut self) -> io::Result<Option<Damage>> {
        let (offset, left) = (self.offset, self.size - self.offset);
        if self.ending.is_some() {
            self.offset = self.size;
            return Ok(Some(self.damage(offset, 0, format!("{left} bytes follow the file's end"))));
        }
        if left == 0 {
            self.ending = Some(Kind::Block);
            let problem =
                "the file has no end: it was cut, its builder died, or it is still being written";
            return Ok(Some(self.damage(offset, 0, problem)));
        }
        let Some(header) = self.parse(&self.bytes(offset, RECORD_HEADER)?) else {
            let problem = if left < RECORD_HEADER as u64 {
                "the file ends inside a header"
            } else {
                "a header is damaged"
            };
            return self.skip(offset + 1, problem).map(Some);
        };
        self.file_id = Some(header.file_id);
        if header.number > self.next_number {
            return self.skip(offset, "blocks are missing").map(Some);
        }
        match header.kind {
            Kind::Block if header.len > left => {
                return self.skip(offset + 1, "the file ends inside a block").map(Some);
            }
            Kind::Block => self.peeked = Some(header),
            ending => (self.ending, self.offset) = (Some(ending), offset + RECORD_HEADER as u64),
        }
        Ok(None)
    }

    /// The next block. With `only`, the other sources' messages are neither read nor checked.
    pub(super) fn read(&mut self, only: Option<usize>) -> Option<Result<StoredBlock, Damage>> {
        if let Err(damage) = self.peek()? {
            return Some(Err(damage));
        }
        let header = self.peeked.take()?;
        let end = self.offset + header.len;
        let damage = match self.read_body(&header, only) {
            Ok(Ok(block)) => {
                (self.offset, self.next_number) = (end, header.number + 1);
                self.next_id = (header.run_number, header.ids.end);
                return Some(Ok(block));
            }
            // If bytes are missing from it, the next block begins before its end.
            Ok(Err(problem)) => {
                let from = if self.rereads >= header.len { self.offset + 1 } else { end };
                self.rereads = self.rereads.saturating_sub(header.len);
                self.skip(from, &format!("the block of ids {:?} {problem}", header.ids))
            }
            Err(error) => Err(error),
        };
        Some(Err(damage.unwrap_or_else(|error| self.give_up(&error))))
    }

    fn read_body(
        &self,
        header: &RecordHeader,
        only: Option<usize>,
    ) -> io::Result<Result<StoredBlock, String>> {
        let mut offset = self.offset + RECORD_HEADER as u64;
        let Some((outline, table)) = header.read_table(&self.bytes(offset, header.table_len())?)
        else {
            return Ok(Err("has a damaged table".into()));
        };
        offset += header.table_len() as u64;
        let mut messages = vec![Bytes::new(); table.len()];
        for ((share, (len, checksum)), message) in
            outline.shares.iter().zip(table).zip(&mut messages)
        {
            if only.is_none_or(|source| source == share.source as usize) {
                *message = self.bytes(offset, len)?.into();
                if crc32fast::hash(message) != checksum {
                    return Ok(Err(format!("fails the checksum of source {}", share.source)));
                }
            }
            offset += len as u64;
        }
        let block = StoredBlock::new(outline, messages);
        Ok(if block.is_consistent(only.is_none()) {
            Ok(block)
        } else {
            Err("has wrong fragments".into())
        })
    }

    /// Once all is read: whether the file says that another follows it.
    pub(super) fn is_continued(&self) -> bool {
        self.ending == Some(Kind::Next)
    }
}

impl Iterator for Reader {
    type Item = Result<StoredBlock, Damage>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read(None)
    }
}
