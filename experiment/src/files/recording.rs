//! The files of all builders, merged by id.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::format::EXTENSION;
use super::output::parse_name;
use super::{Damage, Reader, RunSettings};
use crate::{Error, StoredBlock};

#[derive(Clone, Debug)]
pub(super) struct FileEntry {
    path: PathBuf,
    /// Its run, builder and number, if its header or its name tells.
    pub(super) place: Option<(u64, usize, u64)>,
    /// No block of it has a lower run and id.
    start: (u64, u64),
}

/// A run file, or a folder of them.
#[derive(Clone, Debug)]
pub struct Recording {
    path: PathBuf,
    pub(super) is_folder: bool,
    pub(super) files: Arc<[FileEntry]>,
    pub(super) settings: BTreeMap<u64, Arc<RunSettings>>,
}

impl Recording {
    /// Reads the start of the file, or of each `.evfab` file in the folder.
    ///
    /// # Errors
    ///
    /// If there is none, or as [`Reader::open`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let (path, mut paths) = (path.as_ref(), Vec::new());
        let is_folder = path.is_dir();
        if is_folder {
            for entry in path.read_dir().map_err(|error| Error::file("list", path, error))? {
                paths.push(entry.map_err(|error| Error::file("list", path, error))?.path());
            }
            paths.retain(|path| path.extension() == Some(EXTENSION.as_ref()));
            paths.sort();
        } else {
            paths.push(path.into());
        }
        if paths.is_empty() {
            return Err(Error::Unreadable {
                path: path.into(),
                problem: format!("has no run files, whose names end in .{EXTENSION}"),
            });
        }
        let mut settings = BTreeMap::new();
        let entry = |path: PathBuf| {
            let mut reader = Reader::open(&path)?;
            let place = reader.header().map(|header| {
                settings
                    .entry(header.run_number)
                    .or_insert_with(|| Arc::new(header.settings.clone()));
                (header.run_number, header.builder, header.file_number)
            });
            let start = reader.peek().and_then(Result::ok).unwrap_or_default();
            Ok(FileEntry { place: place.or_else(|| parse_name(&path)), path, start })
        };
        let files = paths.into_iter().map(entry).collect::<Result<_, Error>>()?;
        Ok(Self { path: path.into(), is_folder, files, settings })
    }

    /// The numbers of the runs that it has files of, ascending.
    pub fn runs(&self) -> Vec<u64> {
        let runs: BTreeSet<_> = self.files.iter().filter_map(|file| Some(file.place?.0)).collect();
        runs.into_iter().collect()
    }

    /// Leaves out the files of other runs.
    pub fn of_run(mut self, run_number: u64) -> Result<Self, Error> {
        let runs = self.runs();
        if !runs.contains(&run_number) {
            return Err(self.unreadable(format!("has no run {run_number}, but these: {runs:?}")));
        }
        let is_of_run = |file: &&FileEntry| file.place.is_none_or(|(run, ..)| run == run_number);
        self.files = self.files.iter().filter(is_of_run).cloned().collect();
        self.settings.retain(|run, _| *run == run_number);
        Ok(self)
    }

    /// The settings of its run.
    ///
    /// # Errors
    ///
    /// If it has several runs, or if no file has a header that is whole.
    pub fn settings(&self) -> Result<&RunSettings, Error> {
        match (&self.runs()[..], self.settings.values().next()) {
            (runs @ [_, _, ..], _) => {
                Err(self.unreadable(format!("has several runs, so choose one of {runs:?}")))
            }
            (_, Some(settings)) => Ok(settings),
            (_, None) => Err(self.unreadable("has no file whose header is whole".into())),
        }
    }

    /// The builders of its runs of which it has no file. Their events are elsewhere, or nowhere.
    pub fn absent_builders(&self) -> Vec<usize> {
        let present: BTreeSet<_> = self
            .files
            .iter()
            .filter_map(|file| file.place)
            .map(|(run, rank, _)| (run, rank))
            .collect();
        let all = self
            .settings
            .iter()
            .flat_map(|(run, settings)| settings.builders.iter().map(|rank| (*run, *rank)));
        let absent: BTreeSet<_> =
            all.filter(|builder| !present.contains(builder)).map(|(_, rank)| rank).collect();
        absent.into_iter().collect()
    }

    /// All blocks, by run and first id, and all damage. In a folder, a builder's missing file is damage too.
    pub fn blocks(&self) -> Blocks {
        Blocks::new(self, None)
    }

    pub(super) fn unreadable(&self, problem: String) -> Error {
        Error::Unreadable { path: self.path.clone(), problem }
    }
}

/// The blocks of a [`Recording`]. It has one file open for each builder, and holds no block.
#[derive(Debug)]
pub struct Blocks {
    files: Arc<[FileEntry]>,
    /// The places of a folder's files.
    places: Option<BTreeSet<(u64, usize, u64)>>,
    only: Option<usize>,
    /// Each file that is not read to its end, by where it goes on.
    queue: BinaryHeap<Reverse<((u64, u64), usize)>>,
    open: BTreeMap<usize, Reader>,
    found: VecDeque<Damage>,
}

impl Blocks {
    pub(super) fn new(recording: &Recording, only: Option<usize>) -> Self {
        let files = recording.files.clone();
        let places =
            recording.is_folder.then(|| files.iter().filter_map(|file| file.place).collect());
        let queue = files.iter().enumerate().map(|(at, file)| Reverse((file.start, at))).collect();
        Self { files, places, only, queue, open: BTreeMap::new(), found: VecDeque::new() }
    }

    fn note(&mut self, file: usize, problem: String) {
        self.found.push_back(Damage {
            path: self.files[file].path.clone(),
            offset: 0,
            blocks: 0,
            problem,
        });
    }

    /// Reports each gap among a builder's files once: at the file after it, or else at the last.
    fn check_neighbours(&mut self, file: usize, is_continued: bool) {
        let Some((places, (run, builder, number))) =
            self.places.as_ref().zip(self.files[file].place)
        else {
            return;
        };
        let lacks_earlier = number > 0 && !places.contains(&(run, builder, number - 1));
        let is_last =
            places.range((run, builder, number)..=(run, builder, u64::MAX)).nth(1).is_none();
        if lacks_earlier {
            self.note(file, "the builder's file before this one is missing".into());
        }
        if is_continued && is_last {
            self.note(file, "the builder's file after this one is missing".into());
        }
    }
}

impl Iterator for Blocks {
    type Item = Result<StoredBlock, Damage>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(damage) = self.found.pop_front() {
                return Some(Err(damage));
            }
            let Reverse((start, file)) = self.queue.pop()?;
            let mut reader = match self
                .open
                .remove(&file)
                .map_or_else(|| Reader::open(&self.files[file].path), Ok)
            {
                Ok(reader) => reader,
                Err(error) => {
                    self.note(file, error.to_string());
                    continue;
                }
            };
            let (next_start, item) = match reader.peek() {
                None => {
                    self.check_neighbours(file, reader.is_continued());
                    continue;
                }
                Some(Err(damage)) => (start, Some(Err(damage))),
                Some(Ok(later)) if later > start => (later, None),
                Some(Ok(_)) => (start, reader.read(self.only)),
            };
            self.queue.push(Reverse((next_start, file)));
            self.open.insert(file, reader);
            if item.is_some() {
                return item;
            }
        }
    }
}
