//! Reads what evfab 0.1.0 wrote, and judges what today's evfab makes of it.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use evfab_libfabric::Library;
use serde_json::Value;

/// Long enough for a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// The installed libfabric. Without one a test is skipped, unless a full run requires it.
pub fn library() -> Option<Library> {
    let skip = |error| {
        assert!(std::env::var_os("EVFAB_REQUIRE_LIBFABRIC").is_none(), "{error}");
        say_skipped("no libfabric");
    };
    Library::load().map_err(skip).ok()
}

pub fn say_skipped(reason: &str) {
    let test = std::thread::current();
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: {reason}", test.name().unwrap());
}

/// Every package that includes this file is a folder beside `released`.
pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../released/v0.1.0").join(name)
}

pub fn bytes(name: &str) -> Vec<u8> {
    std::fs::read(path(name)).unwrap()
}

pub fn text(name: &str) -> String {
    String::from_utf8(bytes(name)).unwrap()
}

pub fn json(name: &str) -> Value {
    serde_json::from_str(&text(name)).unwrap()
}

/// The end that connects is `>` in a transcript, and the end that listens is `<`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Listener,
    Connector,
}

impl End {
    pub const BOTH: [Self; 2] = [Self::Listener, Self::Connector];

    pub fn other(self) -> Self {
        Self::BOTH[1 - self as usize]
    }
}

/// A file of `wire/`. Each line has the end that spoke, a label, and hexadecimal bytes or JSON.
#[derive(Clone)]
pub struct Transcript(pub Vec<Line>);

#[derive(Clone, Debug)]
pub struct Line {
    pub from: End,
    pub label: String,
    pub bytes: Vec<u8>,
}

impl Transcript {
    pub fn read(name: &str) -> Self {
        let line = |line: &str| {
            let (from, rest) = line.split_once(' ').unwrap();
            let (label, body) = rest.split_once(' ').unwrap();
            let byte = |at: usize| u8::from_str_radix(&body[at..at + 2], 16).unwrap();
            let is_json = body.starts_with(['{', '"']);
            Line {
                from: if from == ">" { End::Connector } else { End::Listener },
                label: label.into(),
                bytes: if is_json {
                    body.into()
                } else {
                    (0..body.len()).step_by(2).map(byte).collect()
                },
            }
        };
        let text = text(&format!("wire/{name}.txt"));
        Self(text.lines().filter(|line| !line.starts_with('#')).map(line).collect())
    }

    pub fn all(&self, from: End, label: &str) -> Vec<Vec<u8>> {
        let lines = self.0.iter().filter(|line| line.from == from && line.label == label);
        lines.map(|line| line.bytes.clone()).collect()
    }

    pub fn first(&self, from: End, label: &str) -> Option<Vec<u8>> {
        self.all(from, label).into_iter().next()
    }

    pub fn json(&self, from: End, label: &str) -> Vec<Value> {
        self.all(from, label).iter().map(|line| serde_json::from_slice(line).unwrap()).collect()
    }
}

/// How today's code met a recorded peer. Any third outcome fails the test.
#[derive(Debug, PartialEq)]
pub enum Meeting {
    Worked,
    Refused,
}

/// Checks that a refusal has both numbers, somewhere after the word "version" or "protocol".
#[track_caller]
pub fn refused(words: &str, theirs: u64, ours: u64) -> Meeting {
    assert_ne!(theirs, ours, "a peer of the same version was refused: {words}");
    let start = ["version", "protocol"].iter().filter_map(|word| words.find(word)).min();
    // The parts of an address are no numbers of their own.
    let tokens = words[start.unwrap_or(words.len())..]
        .split(|c: char| !c.is_alphanumeric() && !".:".contains(c))
        .map(|token| token.trim_matches(['.', ':']));
    let numbers: Vec<u64> = tokens.filter_map(|token| token.parse().ok()).collect();
    assert!(
        numbers.contains(&theirs) && numbers.contains(&ours),
        "the refusal does not name versions {theirs} and {ours}: {words}"
    );
    Meeting::Refused
}

/// What may differ between stored JSON and today's, besides keys that were added.
#[derive(Clone, Copy, PartialEq)]
pub enum Compare {
    Values,
    /// A value may change and its type may not. Each item of a list is like one of the stored items.
    Types,
}

/// The host decides whether these are null or empty.
const OPTIONAL: [&str; 7] =
    ["address", "device", "memlock_bytes", "open_files", "ports", "warnings", "outlier"];

/// Says what `today` has lost.
pub fn losses(stored: &Value, today: &Value, compare: Compare, place: &str) -> Vec<String> {
    let key = place.rsplit('.').next().unwrap();
    let is_exact = compare == Compare::Values || key == "version";
    let is_empty = today.is_null() || today.as_array().is_some_and(Vec::is_empty);
    match (stored, today) {
        _ if stored == today => Vec::new(),
        (Value::Object(stored), Value::Object(today)) => stored
            .iter()
            .flat_map(|(key, stored)| match today.get(key) {
                Some(today) => losses(stored, today, compare, &format!("{place}.{key}")),
                None => vec![format!("{place}.{key} is missing")],
            })
            .collect(),
        (Value::Array(stored), Value::Array(today)) if is_exact && stored.len() == today.len() => {
            let pairs = stored.iter().zip(today);
            pairs.flat_map(|(stored, today)| losses(stored, today, compare, place)).collect()
        }
        (Value::Array(stored), Value::Array(today)) if !is_exact && !is_empty => today
            .iter()
            .flat_map(|today| {
                let each = stored.iter().map(|stored| losses(stored, today, compare, place));
                each.min_by_key(Vec::len).unwrap_or_default()
            })
            .collect(),
        _ if !is_exact && (stored.is_null() || is_empty && OPTIONAL.contains(&key)) => Vec::new(),
        (Value::Bool(_), Value::Bool(_)) | (Value::String(_), Value::String(_)) if !is_exact => {
            Vec::new()
        }
        (Value::Number(stored), Value::Number(today))
            if !is_exact && (stored.is_f64() || !today.is_f64()) =>
        {
            Vec::new()
        }
        _ => vec![format!("{place} was {stored} and is {today}")],
    }
}

#[track_caller]
pub fn assert_keeps(stored: &Value, today: &Value, compare: Compare, name: &str) {
    let lost = losses(stored, today, compare, name);
    assert!(lost.is_empty(), "{lost:#?}\nin {today}");
}
