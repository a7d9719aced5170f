//! Standard error, made so that no write to it waits or fails.
//!
//! Descriptor 2 becomes a pipe that one thread always empties, while another writes to where
//! standard error went before. That also covers libfabric's own log, panics and child processes.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::pipe::PIPE_BUF;

use crate::sync::lock;

/// Past this many bytes that wait for the reader, the oldest are dropped.
const MOST_WAITING: usize = 4 << 20;
/// A write that has taken this long has no reader.
const TIME_TO_WRITE: Duration = Duration::from_secs(2);
const TIME_TO_FLUSH: Duration = Duration::from_secs(10);

static RELAY: OnceLock<Relay> = OnceLock::new();

#[derive(Debug)]
struct Relay {
    pipe: PipeReader,
    target: File,
    backlog: Mutex<Backlog>,
    has_grown: Condvar,
}

#[derive(Debug, Default)]
struct Backlog {
    bytes: VecDeque<u8>,
    dropped: usize,
    writing_since: Option<Instant>,
}

impl Backlog {
    fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
        let excess = self.bytes.len().saturating_sub(MOST_WAITING);
        self.dropped += self.bytes.drain(..excess).len();
    }

    /// Whole lines that a pipe takes at once, so that the lines of several ranks do not mix.
    fn pop(&mut self) -> Vec<u8> {
        if let dropped @ 1.. = std::mem::take(&mut self.dropped) {
            return format!("\n[{dropped} bytes of this log were not read in time]\n").into();
        }
        let most = self.bytes.len().min(PIPE_BUF);
        let last_line_end = self.bytes.range(..most).rposition(|byte| *byte == b'\n');
        self.bytes.drain(..last_line_end.map_or(most, |end| end + 1)).collect()
    }
}

impl Relay {
    fn read(&self) {
        let mut bytes = vec![0; 64 << 10];
        loop {
            if poll(&mut [PollFd::new(&self.pipe, PollFlags::IN)], None).is_ok() {
                // Under the lock, so that a flush finds each byte in the pipe or in the backlog.
                let mut backlog = lock(&self.backlog);
                let Ok(len @ 1..) = (&self.pipe).read(&mut bytes) else { return };
                backlog.push(&bytes[..len]);
                self.has_grown.notify_one();
            }
        }
    }

    fn write(&self) {
        loop {
            let mut backlog = lock(&self.backlog);
            backlog.writing_since = None;
            let waited = self.has_grown.wait_while(backlog, |backlog| backlog.bytes.is_empty());
            let mut backlog = waited.unwrap_or_else(PoisonError::into_inner);
            backlog.writing_since = Some(Instant::now());
            let lines = backlog.pop();
            drop(backlog);
            let _ = (&self.target).write_all(&lines);
        }
    }

    fn is_worth_waiting_for(&self) -> bool {
        let backlog = lock(&self.backlog);
        let is_in_pipe = || rustix::io::ioctl_fionread(&self.pipe).is_ok_and(|len| len > 0);
        match backlog.writing_since {
            Some(since) => since.elapsed() < TIME_TO_WRITE,
            None => !backlog.bytes.is_empty() || is_in_pipe(),
        }
    }
}

/// Makes sure that no write to this process's standard error waits or fails. Call it once, early.
///
/// Up to 4 MiB wait for a slow reader, and past that the oldest are dropped. A file needs no reader,
/// and is left as it is, so that it gets the last words before a crash.
pub fn relay() -> io::Result<()> {
    let target = File::from(io::stderr().as_fd().try_clone_to_owned()?);
    if target.metadata()?.is_file() {
        return Ok(());
    }
    let ((pipe, inlet), (backlog, has_grown)) = (io::pipe()?, Default::default());
    let relay = RELAY.get_or_init(|| Relay { pipe, target, backlog, has_grown });
    std::thread::Builder::new().name("log-in".into()).spawn(|| relay.read())?;
    std::thread::Builder::new().name("log-out".into()).spawn(|| relay.write())?;
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        flush();
    }));
    Ok(rustix::stdio::dup2_stderr(inlet)?)
}

/// Waits until the log so far is written, unless nobody reads it.
pub fn flush() {
    let began = Instant::now();
    while RELAY.get().is_some_and(Relay::is_worth_waiting_for) && began.elapsed() < TIME_TO_FLUSH {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Where standard error went before [`relay`] replaced it, such as to learn a terminal's size.
pub fn original() -> Option<BorrowedFd<'static>> {
    RELAY.get().map(|relay| relay.target.as_fd())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_backlog_keeps_the_newest_lines_and_counts_the_rest() {
        let mut backlog = Backlog::default();
        backlog.push(&b"old\n".repeat(MOST_WAITING / 4));
        backlog.push(b"the end\n");
        assert_eq!(backlog.pop(), b"\n[8 bytes of this log were not read in time]\n");
        let writes = std::iter::repeat_with(|| backlog.pop()).take_while(|lines| !lines.is_empty());
        let writes: Vec<_> = writes.collect();
        assert!(writes.iter().all(|lines| lines.len() <= PIPE_BUF && lines.ends_with(b"\n")));
        assert!(writes.concat().len() == MOST_WAITING && writes.concat().ends_with(b"the end\n"));
    }
}
