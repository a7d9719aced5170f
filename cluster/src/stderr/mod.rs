//! Standard error, for the person who started a run.

mod relay;

use std::fmt::Display;
use std::io::{self, Write};

pub use self::relay::{flush, original, relay};

/// Prints progress or a remark.
pub fn note(text: impl Display) {
    // In one write, so that the lines of several ranks do not mix.
    let _ = io::stderr().write_all((printable(text) + "\n").as_bytes());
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
