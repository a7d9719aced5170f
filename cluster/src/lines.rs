//! Lines to and from another process: a rank, a child, a parent or a launcher.

use std::fmt;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Writes one JSON value as a line.
pub fn write(mut out: impl Write, value: &impl Serialize) -> io::Result<()> {
    out.write_all(&[serde_json::to_vec(value)?, vec![b'\n']].concat())
}

/// Why nothing more can be read.
#[derive(Debug)]
#[non_exhaustive]
pub enum End {
    /// The other side has gone.
    Closed,
    /// The source's read timeout has passed.
    Silent,
    /// A line is not the JSON that was expected.
    Malformed(serde_json::Error),
    /// Reading failed.
    Failed(io::Error),
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed => f.write_str("it closed the connection"),
            Self::Silent => f.write_str("it did not answer in time"),
            Self::Malformed(_) => f.write_str("it does not speak evfab's protocol"),
            Self::Failed(error) => error.fmt(f),
        }
    }
}

impl From<End> for io::Error {
    fn from(end: End) -> Self {
        Self::other(end.to_string())
    }
}

/// A line that is longer than the limit comes in pieces, so no sender can fill the memory.
#[derive(Debug)]
pub struct Lines<R> {
    reader: BufReader<R>,
    longest: u64,
}

impl<R: Read> Lines<R> {
    /// Reads lines of up to `longest` bytes.
    pub fn new(source: R, longest: u64) -> Self {
        Self { reader: BufReader::new(source), longest }
    }

    /// Takes nothing from `source` beyond the lines that are asked for.
    pub(crate) fn unbuffered(source: R, longest: u64) -> Self {
        Self { reader: BufReader::with_capacity(1, source), longest }
    }

    pub(crate) fn source(&self) -> &R {
        self.reader.get_ref()
    }

    fn bytes(&mut self) -> Result<Vec<u8>, End> {
        let mut line = Vec::new();
        match (&mut self.reader).take(self.longest).read_until(b'\n', &mut line) {
            Ok(0) => Err(End::Closed),
            Ok(_) => Ok(line),
            Err(error) => Err(match error.kind() {
                ErrorKind::WouldBlock => End::Silent,
                ErrorKind::ConnectionReset => End::Closed,
                _ => End::Failed(error),
            }),
        }
    }

    pub(crate) fn text(&mut self) -> Result<String, End> {
        Ok(String::from_utf8_lossy(&self.bytes()?).trim_end().into())
    }

    /// The next JSON value. Empty lines are heartbeats, and are skipped.
    pub fn message<M: DeserializeOwned>(&mut self) -> Result<M, End> {
        loop {
            return match &self.bytes()?[..] {
                b"\n" => continue,
                line if line.ends_with(b"\n") || line.len() as u64 == self.longest => {
                    serde_json::from_slice(line).map_err(End::Malformed)
                }
                _ => Err(End::Closed),
            };
        }
    }
}

impl<R: Read> Iterator for Lines<R> {
    type Item = String;

    fn next(&mut self) -> Option<String> {
        self.text().ok()
    }
}

/// What a parent process writes to this one.
pub fn from_parent() -> Lines<io::Stdin> {
    Lines::new(io::stdin(), u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sender_that_dies_within_a_message_is_told_from_one_that_sends_nonsense() {
        let read = |bytes: &[u8]| Lines::new(bytes, 8).message::<Vec<u8>>();
        assert_eq!(read(b"\n\n[1,2]\n").unwrap(), [1, 2]);
        assert!(matches!(read(b"[1,2"), Err(End::Closed)));
        assert!(matches!(read(b"GET /\n"), Err(End::Malformed(_))));
        assert!(matches!(read(b"[1,2,3,4,5]\n"), Err(End::Malformed(_))));
    }

    #[test]
    fn text_is_cut_at_the_limit_and_an_unbuffered_reader_leaves_the_rest() {
        let mut source = &b"abcdef\n\xff\nrest"[..];
        let lines: Vec<_> = Lines::unbuffered(&mut source, 4).take(3).collect();
        assert_eq!(lines, ["abcd", "ef", "\u{fffd}"]);
        assert_eq!(source, b"rest");
    }
}
