//! Results on standard output, as text or as JSON.

use std::fmt::Display;
use std::io::{self, Write};

use evfab_cluster::{Failure, stderr};
use serde::Serialize;

#[derive(Clone, Copy)]
pub(crate) struct Output {
    json: bool,
}

/// Fields may be added within a version.
#[derive(Serialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    fields: T,
}

impl Output {
    pub(crate) fn new(json: bool) -> Self {
        Self { json }
    }

    /// Prints a result: as one line of JSON if that was asked for, and else as `text`.
    pub(crate) fn result(self, fields: &impl Serialize, text: impl Display) -> Result<(), Failure> {
        self.verbatim(&Versioned { version: 1, fields }, text)
    }

    pub(crate) fn listening(self, address: std::net::SocketAddr) -> Result<(), Failure> {
        self.result(
            &serde_json::json!({ "listening": address }),
            format_args!("listening on {address}"),
        )
    }

    /// Like `result`, for a value that has a version of its own or goes to a parent process.
    pub(crate) fn verbatim(
        self,
        value: &impl Serialize,
        text: impl Display,
    ) -> Result<(), Failure> {
        let line = if self.json {
            serde_json::to_string(value).map_err(Failure::run)?
        } else {
            stderr::printable(text)
        };
        // On a terminal, the result belongs below the log.
        stderr::flush();
        match writeln!(io::stdout(), "{line}") {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Failure::run(format_args!("cannot write the result: {error}")))
            }
            _ => Ok(()),
        }
    }
}
