//! What is known of a process, wherever it runs.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use serde::{Deserialize, Serialize};
use signal_hook::low_level::signal_name;

/// A running process. It is killed when this is dropped.
pub trait Process: Send {
    /// Writes to its standard input. One that does not read has ended or hangs, which its events show.
    fn send_line(&self, line: String);

    /// Its process id, if it runs on this host.
    fn id(&self) -> Option<u32> {
        None
    }
}

/// What comes from a process. The last event is always its end.
#[derive(Debug, Serialize, Deserialize)]
pub enum ProcessEvent {
    /// It printed this line.
    Line(String),
    /// It has ended, or could not be started.
    Ended(Exit),
}

/// Takes the events of one process, on any thread.
pub type Deliver = Box<dyn FnMut(ProcessEvent) + Send>;

/// How a process ended. It displays as the process's own error message, if there was one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exit {
    /// `None` if the process was killed, or was lost with its rank.
    pub code: Option<i32>,
    words: String,
}

impl Exit {
    pub(crate) fn without_status(words: impl fmt::Display) -> Self {
        Self { code: None, words: words.to_string() }
    }

    pub(super) fn new(status: ExitStatus, message: Option<String>) -> Self {
        let words = match status.signal() {
            Some(signal) => {
                format!("killed by signal {signal} ({})", signal_name(signal).unwrap_or("unknown"))
            }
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

/// Reports the end of a process that there never was.
pub(crate) fn never_started(why: impl fmt::Display, deliver: &mut Deliver) -> Box<dyn Process> {
    struct Nothing;
    impl Process for Nothing {
        fn send_line(&self, _: String) {}
    }
    deliver(ProcessEvent::Ended(Exit::without_status(why)));
    Box::new(Nothing)
}
