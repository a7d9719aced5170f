//! Standard error, for the person who started a run.

mod relay;

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

pub use self::relay::{flush, original, relay};

static IS_JSON: AtomicBool = AtomicBool::new(false);

/// From now on, each note and the message of a [`Failure`](crate::Failure) is a line of JSON with
/// `timestamp`, `level` and `message`.
pub fn use_json() {
    IS_JSON.store(true, Ordering::Relaxed);
}

/// Whether [`use_json`] was called.
pub fn is_json() -> bool {
    IS_JSON.load(Ordering::Relaxed)
}

/// Prints progress or a remark.
pub fn note(text: impl Display) {
    print("INFO", text);
}

pub(crate) fn print(level: &str, text: impl Display) {
    let mut line = printable(text);
    // A child process has written its own JSON.
    if is_json() && serde_json::from_str::<serde_json::Map<_, _>>(&line).is_err() {
        let timestamp = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        line = serde_json::json!({ "timestamp": timestamp, "level": level, "message": line })
            .to_string();
    }
    // In one write, so that the lines of several ranks do not mix.
    let _ = io::stderr().write_all((line + "\n").as_bytes());
}

/// Escapes control characters, so that text from a peer or a file cannot command the terminal.
pub fn printable(text: impl Display) -> String {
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
