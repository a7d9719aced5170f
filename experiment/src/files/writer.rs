//! The sink that writes run files, and the queue to its thread.

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::Waker;
use std::time::Duration;

use evfab_api::Time;
use evfab_event_builder::{Block, BoxError, Config, Sink};

use super::output::Output;
use super::{FileHeader, RunSettings};
use crate::lockstep::block_until;
use crate::{Error, lock};

const FILE_SIZE: u64 = 1 << 30;
/// Enough to keep the disk busy, and little to lose at one that hangs.
const MOST_QUEUED: usize = 8;
/// How long a run that is cut short waits for the disk.
const LAST_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Stage {
    Writing,
    /// No more blocks come.
    Closing,
    #[default]
    Closed,
}

#[derive(Debug, Default)]
struct State {
    stage: Stage,
    /// The first stays here while it is written.
    blocks: VecDeque<Block>,
    failure: Option<Error>,
    /// Woken once the queue is this short, and when the files are closed.
    waiter: Option<(usize, Waker)>,
}

impl State {
    fn close(&mut self, result: Result<(), Error>) {
        self.stage = Stage::Closed;
        if let Err(error) = result {
            let error = self.failure.get_or_insert(error);
            self.blocks.drain(..).for_each(|block| block.fail(error.clone()));
        }
        self.wake();
    }

    fn wake(&mut self) {
        let len = self.blocks.len();
        self.waiter
            .take_if(|(short, _)| len <= *short)
            .into_iter()
            .for_each(|(_, waker)| waker.wake());
    }
}

#[derive(Debug, Default)]
struct Queue {
    state: Mutex<State>,
    has_work: Condvar,
}

impl Queue {
    /// The thread's work.
    fn write_all(&self, mut output: Output) -> Result<(), Error> {
        loop {
            let is_idle =
                |state: &mut State| state.blocks.is_empty() && state.stage == Stage::Writing;
            let state = self.has_work.wait_while(lock(&self.state), is_idle);
            let state = state.unwrap_or_else(PoisonError::into_inner);
            let (stage, next) = (state.stage, state.blocks.front().cloned());
            drop(state);
            match next {
                // Without an end, the file shows that its run had none.
                _ if stage == Stage::Closed => return Ok(()),
                Some(block) => output.write(&block)?,
                None => return output.close(),
            }
            let mut state = lock(&self.state);
            state.blocks.pop_front();
            state.wake();
        }
    }

    /// Whether it has at most `most` blocks. If not, `waker` is used when it has half as many.
    fn has_at_most(&self, most: usize, waker: &Waker) -> bool {
        let mut state = lock(&self.state);
        state.waiter = (state.blocks.len() > most).then(|| (most / 2, waker.clone()));
        state.waiter.is_none()
    }

    /// Returns whether the files are closed.
    fn close(&self, waker: &Waker) -> bool {
        let mut state = lock(&self.state);
        if state.stage != Stage::Closed {
            (state.stage, state.waiter) = (Stage::Closing, Some((0, waker.clone())));
            self.has_work.notify_one();
        }
        state.stage == Stage::Closed
    }
}

/// A [`Sink`] that writes a builder's events to run files, on a thread of its own.
///
/// Blocks go from the receive buffers straight to the file. While the disk is behind, the sink is not
/// ready, and under assignment by load the other builders get more. After a write error, the blocks
/// that are not in the file count as lost, and the node's run ends with that error.
#[derive(Debug)]
pub struct Writer {
    folder: PathBuf,
    header: FileHeader,
    file_size: u64,
    resumes: bool,
    is_lockstep: bool,
    most_queued: usize,
    queue: Arc<Queue>,
}

impl Writer {
    /// Makes `folder` if it is missing. Each run then gets files there, which are named after the
    /// run's number and `rank`.
    pub fn new(folder: impl AsRef<Path>, config: &Config, rank: usize) -> Result<Self, Error> {
        let folder = folder.as_ref();
        std::fs::create_dir_all(folder)
            .map_err(|error| Error::file("make the folder", folder, error))?;
        let (run_number, file_number, created, notes) = Default::default();
        let settings = RunSettings::of(config);
        Ok(Self {
            folder: folder.into(),
            header: FileHeader { run_number, builder: rank, file_number, created, settings, notes },
            file_size: FILE_SIZE,
            resumes: false,
            is_lockstep: false,
            // With credits to spare, the node notices a disk that hangs.
            most_queued: (config.credits / 2).clamp(1, MOST_QUEUED),
            queue: Arc::default(),
        })
    }

    /// Starts a new file before one would pass this size. A file has at least one block. Default 1 GiB.
    #[must_use]
    pub fn file_size(mut self, bytes: u64) -> Self {
        self.file_size = bytes;
        self
    }

    /// Stores any text in each file, such as the detector's settings. A file's header has at most 16 MiB.
    #[must_use]
    pub fn notes(mut self, text: impl Into<String>) -> Self {
        self.header.notes = text.into();
        self
    }

    /// With `true`, it adds files to a run of which this builder has some, as it must after a restart.
    #[must_use]
    pub fn resume(mut self, resumes: bool) -> Self {
        self.resumes = resumes;
        self
    }

    /// For the simulator, whose time does not wait for a disk: it blocks until each block is
    /// written, so the same seed gives the same run.
    #[must_use]
    pub fn lockstep(mut self) -> Self {
        self.is_lockstep = true;
        self
    }
}

impl Sink for Writer {
    fn start_run(&mut self, run_number: u64) -> Result<(), BoxError> {
        let state = Mutex::new(State { stage: Stage::Writing, ..State::default() });
        let (queue, folder) =
            (Arc::new(Queue { state, has_work: Condvar::new() }), self.folder.clone());
        let header = FileHeader { run_number, ..self.header.clone() };
        let (file_size, resumes) = (self.file_size, self.resumes);
        self.queue = queue.clone();
        crate::spawn("run-files", move || {
            let result = Output::create(folder, header, file_size, resumes)
                .and_then(|output| queue.write_all(output));
            lock(&queue.state).close(result);
        })?;
        Ok(())
    }

    fn ready_at(&mut self, now: Time, waker: &Waker) -> Time {
        if self.queue.has_at_most(self.most_queued - 1, waker) { now } else { Time::NEVER }
    }

    fn take(&mut self, block: Block) {
        let mut state = lock(&self.queue.state);
        match (state.stage, state.failure.clone()) {
            (Stage::Writing, _) => state.blocks.push_back(block.clone()),
            (_, Some(error)) => return block.fail(error),
            (_, None) => return block.fail("the writer has no run: pass Sink::start_run on to it"),
        }
        drop(state);
        self.queue.has_work.notify_one();
        if self.is_lockstep {
            // The last clone is this one, so the buffers come back on the simulation's thread.
            block_until(Duration::MAX, |waker| self.queue.has_at_most(0, waker));
        }
    }

    fn flushed_at(&mut self, now: Time, waker: &Waker) -> Time {
        let is_closed = match self.is_lockstep {
            true => block_until(Duration::MAX, |waker| self.queue.close(waker)),
            false => self.queue.close(waker),
        };
        if is_closed { now } else { Time::NEVER }
    }

    fn end_run(&mut self) -> Result<(), BoxError> {
        if !block_until(LAST_WAIT, |waker| self.queue.close(waker)) {
            let error = io::Error::new(
                io::ErrorKind::TimedOut,
                "the disk has not finished, and the run is over",
            );
            lock(&self.queue.state).close(Err(Error::file("write to", &self.folder, error)));
        }
        lock(&self.queue.state).failure.clone().map_or(Ok(()), |error| Err(error.into()))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let error = Error::Settings("the writer was dropped before the end of its run".into());
        lock(&self.queue.state).close(Err(error));
        self.queue.has_work.notify_one();
    }
}
