//! The log and the progress bars on standard error.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use evfab_cluster::stderr;
use indicatif::{ProgressBar, ProgressDrawTarget};
use signal_hook::consts::SIGXFSZ;
use tracing_subscriber::EnvFilter;

const DRAWS_PER_SECOND: u8 = 20;

pub(crate) const FORMAT_VARIABLE: &str = "EVFAB_LOG_FORMAT";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    /// For people
    Text,
    /// One object a line
    Json,
}

/// With a handler, a write past `ulimit -f` fails. Without one, it kills the process.
pub(crate) fn survive_file_limit() {
    let _ = signal_hook::flag::register(SIGXFSZ, Arc::default());
}

/// Sends `tracing`'s events to standard error.
pub(crate) fn trace(format: Format, is_child: bool) {
    let filter = EnvFilter::try_from_env("EVFAB_LOG").unwrap_or_else(|_| EnvFilter::new("warn"));
    // It would report a failed write with `eprintln!`, which then panics.
    let quiet = tracing_subscriber::fmt().log_internal_errors(false).with_ansi(false);
    let log = quiet.with_env_filter(filter).with_writer(io::stderr);
    match format {
        Format::Text => log.init(),
        Format::Json => log.json().flatten_event(true).init(),
    }
    // A parent looks for its child's error among plain lines, and turns the others into JSON itself.
    if format == Format::Json && !is_child {
        stderr::use_json();
    }
}

/// Takes its size from the terminal, and is drawn on through the pipe.
#[derive(Debug)]
struct Screen(BorrowedFd<'static>);

impl AsRawFd for Screen {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Write for Screen {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        io::stderr().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A bar that is hidden unless the log goes to a terminal.
pub(crate) fn progress_bar(length: Option<u64>) -> ProgressBar {
    let terminal = stderr::original().filter(|_| !stderr::is_json());
    let target = terminal.map_or_else(ProgressDrawTarget::hidden, |original| {
        let terminal = console::Term::read_write_pair(io::stdin(), Screen(original));
        ProgressDrawTarget::term(terminal, DRAWS_PER_SECOND)
    });
    ProgressBar::with_draw_target(length, target)
}
