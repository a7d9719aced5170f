//! One builder's files of one run, as they are written.

use std::fs::{self, File};
use std::io::{self, IoSlice, Write};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use evfab_event_builder::Block;
use rustix::fs::Advice;

use super::FileHeader;
use super::format::{self, EXTENSION, Kind, LONGEST_SETTINGS, RECORD_HEADER, RecordHeader};
use crate::Error;
use crate::block::Outline;

/// The kernel is told to start on the disk after this many bytes, so that closing a file does not
/// wait for all of it.
const WRITE_BACK_EVERY: u64 = 16 << 20;

fn file_name(run_number: u64, builder: usize, file_number: u64) -> String {
    format!("run{run_number:06}-builder{builder:03}-{file_number:04}.{EXTENSION}")
}

/// The run, the builder and the file's number.
pub(super) fn parse_name(path: &Path) -> Option<(u64, usize, u64)> {
    let name = path.file_name()?.to_str()?.strip_suffix(EXTENSION)?.strip_suffix('.')?;
    let (run, rest) = name.strip_prefix("run")?.split_once("-builder")?;
    let (builder, number) = rest.split_once('-')?;
    Some((run.parse().ok()?, builder.parse().ok()?, number.parse().ok()?))
}

fn last_file(
    folder: &Path,
    run_number: u64,
    builder: Option<usize>,
) -> Result<Option<(u64, PathBuf)>, Error> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        entries => entries.map_err(|error| Error::file("list", folder, error))?,
    };
    let files = entries.flatten().map(|entry| entry.path()).filter_map(|path| {
        let (run, rank, number) = parse_name(&path)?;
        (run == run_number && builder.is_none_or(|builder| builder == rank))
            .then_some((number, path))
    });
    Ok(files.max())
}

/// Refuses a run of which `folder` has a file: from this builder, or with `None` from any. A
/// [`Writer`](super::Writer) does so too, but only once its run has begun.
pub fn check_unused(
    folder: impl AsRef<Path>,
    run_number: u64,
    builder: Option<usize>,
) -> Result<(), Error> {
    let found = last_file(folder.as_ref(), run_number, builder)?;
    found.map_or(Ok(()), |(_, path)| Err(Error::RunExists { run_number, path }))
}

struct OpenFile {
    file: File,
    path: PathBuf,
    id: u32,
    blocks: u64,
    len: u64,
    written_back: u64,
}

impl OpenFile {
    fn create(folder: &Path, header: &mut FileHeader) -> Result<Self, Error> {
        let path = folder.join(file_name(header.run_number, header.builder, header.file_number));
        header.created = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let settings =
            serde_json::to_vec(header).ok().filter(|json| json.len() <= LONGEST_SETTINGS);
        let settings = settings
            .ok_or_else(|| Error::Settings("the notes are over a run file's 16 MiB".into()))?;
        let file = File::create_new(&path).map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => {
                Error::RunExists { run_number: header.run_number, path: path.clone() }
            }
            _ => Error::file("create", &path, error),
        })?;
        let (start, id) = format::file_header(&settings);
        let mut file = Self { file, path, id, blocks: 0, len: 0, written_back: 0 };
        file.append(&mut [IoSlice::new(&start)])?;
        Ok(file)
    }

    fn append(&mut self, mut parts: &mut [IoSlice<'_>]) -> Result<(), Error> {
        while !parts.is_empty() {
            let len = match self.file.write_vectored(parts) {
                Ok(0) => Err(io::ErrorKind::WriteZero.into()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(0),
                result => result,
            };
            let len = len.map_err(|error| Error::file("write", &self.path, error))?;
            self.len += len as u64;
            IoSlice::advance_slices(&mut parts, len);
        }
        if self.len - self.written_back >= WRITE_BACK_EVERY {
            // This starts to write what is dirty, and frees the cache of what is on the disk by now.
            let _ = rustix::fs::fadvise(&self.file, 0, NonZeroU64::new(self.len), Advice::DontNeed);
            self.written_back = self.len;
        }
        Ok(())
    }

    fn close(&mut self, kind: Kind, run_number: u64) -> Result<(), Error> {
        let ending = RecordHeader::ending(kind, self.id, self.blocks, run_number).to_bytes();
        self.append(&mut [IoSlice::new(&ending)])?;
        self.file.sync_all().map_err(|error| Error::file("write", &self.path, error))?;
        // Some file systems cannot sync a folder.
        let _ = File::open(self.path.with_file_name(".")).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

pub(super) struct Output {
    folder: PathBuf,
    header: FileHeader,
    file_size: u64,
    file: OpenFile,
}

impl Output {
    pub(super) fn create(
        folder: PathBuf,
        mut header: FileHeader,
        file_size: u64,
        resumes: bool,
    ) -> Result<Self, Error> {
        let FileHeader { run_number, builder, .. } = header;
        header.file_number = match last_file(&folder, run_number, Some(builder))? {
            Some((number, _)) if resumes => number.saturating_add(1),
            Some((_, path)) => return Err(Error::RunExists { run_number, path }),
            None => 0,
        };
        let file = OpenFile::create(&folder, &mut header)?;
        Ok(Self { folder, header, file_size, file })
    }

    /// After an error the block is not whole in the file.
    pub(super) fn write(&mut self, block: &Block) -> Result<(), Error> {
        let (outline, messages) = Outline::of(block);
        let len = format::block_len(&outline, &messages) + RECORD_HEADER as u64;
        if self.file.blocks > 0 && self.file.len + len > self.file_size {
            self.file.close(Kind::Next, self.header.run_number)?;
            self.header.file_number += 1;
            self.file = OpenFile::create(&self.folder, &mut self.header)?;
        }
        let start = format::block_start(&outline, &messages, self.file.id, self.file.blocks);
        let parts = [&start[..]].into_iter().chain(messages.iter().map(|message| &message[..]));
        self.file.append(&mut parts.map(IoSlice::new).collect::<Vec<_>>())?;
        self.file.blocks += 1;
        Ok(())
    }

    pub(super) fn close(mut self) -> Result<(), Error> {
        self.file.close(Kind::End, self.header.run_number)
    }
}
