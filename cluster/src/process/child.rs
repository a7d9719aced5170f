//! A process of this host, on a socket.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::event::{Deliver, Exit, Process, ProcessEvent, never_started};
use crate::lines::Lines;
use crate::stderr;
use crate::sync::lock;

const TIME_TO_WRITE: Duration = Duration::from_secs(5);
/// Short enough to fit into a line of the control connection, however it is escaped.
const LONGEST_LINE: u64 = 2 << 20;

/// A command whose standard input and output become one socket to its parent.
///
/// Its standard error goes to the parent's. A line there that begins with `evfab: ` is its error
/// message, and becomes part of its [`Exit`] instead.
#[derive(Debug)]
pub struct ChildCommand {
    command: Command,
    discards_stdout: bool,
}

impl From<Command> for ChildCommand {
    fn from(command: Command) -> Self {
        Self { command, discards_stdout: false }
    }
}

impl ChildCommand {
    /// For a child that answers on its standard input, so that no library's prints mix in.
    #[must_use]
    pub fn discarding_stdout(self) -> Self {
        Self { discards_stdout: true, ..self }
    }

    /// Starts it. If that fails, `deliver` gets its end at once.
    pub fn spawn(self, deliver: Deliver) -> Box<dyn Process> {
        start(deliver, |process| {
            let (Self { mut command, discards_stdout }, (ours, theirs)) =
                (self, UnixStream::pair()?);
            let theirs = OwnedFd::from(theirs);
            command.stdout(if discards_stdout {
                Stdio::null()
            } else {
                theirs.try_clone()?.into()
            });
            // A group of its own, so that Ctrl-C reaches the parent alone.
            *process = Some(command.stdin(theirs).stderr(Stdio::piped()).process_group(0).spawn()?);
            Ok(ours)
        })
    }
}

/// Treats whatever is at the other end of the stream that `open` makes as a process. It ends with
/// the stream.
pub fn attach(open: impl FnOnce() -> io::Result<UnixStream>, deliver: Deliver) -> Box<dyn Process> {
    start(deliver, |_| open())
}

struct LocalProcess {
    child: Arc<Mutex<Option<Child>>>,
    stream: Arc<UnixStream>,
}

fn start(
    deliver: Deliver,
    open: impl FnOnce(&mut Option<Child>) -> io::Result<UnixStream>,
) -> Box<dyn Process> {
    let (deliver, mut child) = (Arc::new(Mutex::new(deliver)), None);
    let started = open(&mut child).and_then(|stream| {
        let process = LocalProcess { child: Arc::new(Mutex::new(child)), stream: Arc::new(stream) };
        process.watch(deliver.clone()).map(|()| Box::new(process) as _)
    });
    started.unwrap_or_else(|error| {
        never_started(format_args!("cannot start a process: {error}"), &mut lock(&deliver))
    })
}

/// Passes a process's log on, and returns its error message.
fn relay_log(log: impl Read) -> Option<String> {
    let mut message = None;
    for line in Lines::new(log, LONGEST_LINE) {
        match line.strip_prefix("evfab: ") {
            Some(words) => message = Some(words.into()),
            None => stderr::note(line),
        }
    }
    message
}

impl LocalProcess {
    fn watch(&self, deliver: Arc<Mutex<Deliver>>) -> io::Result<()> {
        self.stream.set_write_timeout(Some(TIME_TO_WRITE))?;
        let (child, stream) = (self.child.clone(), self.stream.clone());
        let log = lock(&child).as_mut().and_then(|child| child.stderr.take());
        let message = std::thread::Builder::new().spawn(move || relay_log(log?))?;
        let read = move || {
            Lines::new(&*stream, LONGEST_LINE)
                .for_each(|line| lock(&deliver)(ProcessEvent::Line(line)));
            let message = message.join().unwrap_or_default();
            // A blocking wait would hold the lock that a kill needs.
            let exit = loop {
                let status = lock(&child).as_mut().map(Child::try_wait);
                match status {
                    Some(Ok(None)) => std::thread::sleep(Duration::from_millis(2)),
                    Some(Ok(Some(status))) => break Exit::new(status, message),
                    Some(Err(error)) => break Exit::without_status(error),
                    None => break Exit::without_status("its stream has ended"),
                }
            };
            lock(&deliver)(ProcessEvent::Ended(exit));
        };
        std::thread::Builder::new().spawn(read).map(drop)
    }
}

impl Process for LocalProcess {
    fn send_line(&self, line: String) {
        let _ = (&*self.stream).write_all((line + "\n").as_bytes());
    }

    fn id(&self) -> Option<u32> {
        lock(&self.child).as_ref().map(Child::id)
    }
}

impl Drop for LocalProcess {
    fn drop(&mut self) {
        let _ = lock(&self.child).as_mut().map(Child::kill);
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}
