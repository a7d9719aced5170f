//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

use crate::failure::Failure;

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

    /// Like `result`, for a value that has a version of its own or goes to a parent process.
    pub(crate) fn verbatim(
        self,
        value: &impl Serialize,
        text: impl Display,
    ) -> Result<(), Failure> {
        let line = if self.json {
            serde_json::to_string(value).map_err(Failure::run)?
        } else {
            printable(text)
        };
        // On a terminal, the result belongs below the log.
        crate::log::flush();
        match writeln!(io::stdout(), "{line}") {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Failure::run(format_args!("cannot write the result: {error}")))
            }
            _ => Ok(()),
        }
    }
}

/// Prints progress or a remark.
pub(crate) fn note(text: impl Display) {
    // In one write, so that the lines of several ranks do not mix.
    let _ = io::stderr().write_all((printable(text) + "\n").as_bytes());
}

/// Escapes control characters, so that text from a peer or a file cannot command the terminal.
pub(crate) fn printable(text: impl Display) -> String {
    let mut safe = String::new();
    for character in text.to_string().chars() {
        match character {
            '\n' => safe.push('\n'),
            _ if character.is_control() => safe.extend(character.escape_default()),
            _ => safe.push(character),
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_escape_sequence_stays_text() {
        assert_eq!(super::printable("a\x1b[2J\r\nß"), "a\\u{1b}[2J\\r\nß");
    }
}
