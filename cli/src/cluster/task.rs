//! What rank 0 can ask of a rank. Each task is a process of its own, so a provider that crashes or
//! hangs does not take the rank with it.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::wire::MAX_LINE;
use super::{Deliver, lock};
use crate::backend::{BackendArgs, has_ip_addresses};
use crate::lines::Lines;
use crate::{bench, output};

const TIME_TO_WRITE: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Task {
    DescribeHost,
    ConformanceSide,
    ProbeLink,
    Bench(bench::Part),
    EventNode { address: SocketAddr },
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub(crate) task: Task,
    pub(crate) providers: Vec<String>,
    /// For a provider that would otherwise stay on loopback.
    pub(crate) device: Option<IpAddr>,
}

/// What comes from a task's process.
#[derive(Serialize, Deserialize)]
pub(crate) enum Heard {
    Line(String),
    Ended(Exit),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Exit {
    /// None if the process was killed, or was lost with its rank.
    pub(crate) code: Option<i32>,
    /// Its own error message, or else how it ended.
    words: String,
}

impl Exit {
    fn without_status(words: impl fmt::Display) -> Self {
        Self { code: None, words: words.to_string() }
    }

    pub(super) fn lost() -> Self {
        Self::without_status("lost")
    }

    fn new(status: ExitStatus, message: Option<String>) -> Self {
        let words = match status.signal() {
            Some(signal) => format!("killed by signal {signal}"),
            None => message.unwrap_or_else(|| status.to_string()),
        };
        Self { code: status.code(), words }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.words)
    }
}

impl Assignment {
    /// Starts it on this host, and also returns its process id. The last that `deliver` gets is its
    /// end, even if it cannot be started.
    pub(crate) fn start_here(
        &self,
        backend: &BackendArgs,
        deliver: Deliver,
    ) -> (Box<dyn Process>, Option<u32>) {
        let deliver = Arc::new(Mutex::new(deliver));
        let shared = deliver.clone();
        match LocalProcess::start(self, backend, move |heard| lock(&shared)(heard)) {
            Ok(process) => {
                let id = lock(&process.child).id();
                (Box::new(process), Some(id))
            }
            Err(error) => {
                let why = format!("cannot start a process: {error}");
                (never_started(why, &mut *lock(&deliver)), None)
            }
        }
    }

    fn command(&self, backend: &BackendArgs) -> Command {
        let mut command = backend.this_program();
        command.args(self.providers.iter().map(|provider| format!("--backend={provider}")));
        let is_device = self.providers.iter().all(|provider| has_ip_addresses(provider));
        let flag = if is_device { "device" } else { "local-ip" };
        command.args(self.device.map(|address| format!("--{flag}={address}")));
        command.args(["--json", "--end-with-parent"]);
        match &self.task {
            Task::DescribeHost => command.arg("describe-host"),
            Task::ConformanceSide => command.arg("conformance-side"),
            Task::ProbeLink => command.arg("probe-link"),
            Task::Bench(part) => command.args(part.arguments()),
            Task::EventNode { address } => {
                command.args(["events", &format!("--child-at={address}")])
            }
        };
        command
    }
}

/// A task's process on this host. It is killed when this is dropped, and does not outlast the
/// thread that started it.
struct LocalProcess {
    child: Arc<Mutex<Child>>,
    stream: Arc<UnixStream>,
}

/// Short enough to fit into a line of the control connection, however it is escaped.
fn lines<R: Read>(source: R) -> Lines<R> {
    Lines::new(source, MAX_LINE / 8)
}

/// Passes a process's logs on, and returns its error message.
fn relay_logs(logs: impl Read) -> Option<String> {
    let mut message = None;
    for line in lines(logs) {
        match line.strip_prefix("evfab: ") {
            Some(words) => message = Some(words.into()),
            None => output::note(line),
        }
    }
    message
}

impl LocalProcess {
    fn start(
        assignment: &Assignment,
        backend: &BackendArgs,
        mut deliver: impl FnMut(Heard) + Send + 'static,
    ) -> io::Result<Self> {
        let (stream, theirs) = UnixStream::pair()?;
        stream.set_write_timeout(Some(TIME_TO_WRITE))?;
        let mut command = assignment.command(backend);
        // A side answers on its standard input, where a provider's prints must not mix in.
        command.stdout(match assignment.task {
            Task::ConformanceSide => Stdio::null(),
            _ => OwnedFd::from(theirs.try_clone()?).into(),
        });
        // A group of its own, so that Ctrl-C reaches the parent alone.
        command.stdin(OwnedFd::from(theirs)).stderr(Stdio::piped()).process_group(0);
        let mut child = command.spawn()?;
        let logs = child.stderr.take();
        let process = Self { child: Arc::new(Mutex::new(child)), stream: Arc::new(stream) };
        let (child, stream) = (process.child.clone(), process.stream.clone());
        let message = std::thread::Builder::new().spawn(move || relay_logs(logs?))?;
        std::thread::Builder::new().spawn(move || {
            lines(&*stream).for_each(|line| deliver(Heard::Line(line)));
            let message = message.join().unwrap_or_default();
            // A blocking wait would hold the lock that a kill needs.
            let status = loop {
                if let Some(status) = lock(&child).try_wait().transpose() {
                    break status;
                }
                std::thread::sleep(Duration::from_millis(2));
            };
            let exit =
                status.map_or_else(Exit::without_status, |status| Exit::new(status, message));
            deliver(Heard::Ended(exit));
        })?;
        Ok(process)
    }
}

/// It is killed when this is dropped.
pub(crate) trait Process: Send {
    /// A process that does not listen has ended or hangs, which shows in what is heard of it.
    fn send_line(&self, line: String);
}

/// Reports the end of a process that there never was.
pub(super) fn never_started(why: String, mut deliver: impl FnMut(Heard)) -> Box<dyn Process> {
    struct Nothing;
    impl Process for Nothing {
        fn send_line(&self, _: String) {}
    }
    deliver(Heard::Ended(Exit::without_status(why)));
    Box::new(Nothing)
}

impl Process for LocalProcess {
    fn send_line(&self, line: String) {
        let _ = (&*self.stream).write_all((line + "\n").as_bytes());
    }
}

impl Drop for LocalProcess {
    fn drop(&mut self) {
        let _ = lock(&self.child).kill();
    }
}
