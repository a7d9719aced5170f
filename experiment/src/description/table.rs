//! Takes values out of a TOML table, with errors that have a line and a suggestion.

use std::collections::BTreeMap;
use std::fmt::Display;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::values::nearest;
use crate::Error;

/// What people are likely to type for a key, beyond slips of the finger.
const OTHER_NAMES: [(&str, &str); 12] = [
    ("provider", "backend"),
    ("duration", "seconds"),
    ("liveness", "peer_timeout"),
    ("deadline", "source_timeout"),
    ("assignment", "assign"),
    ("run", "run_number"),
    ("cpus", "cores"),
    ("host", "address"),
    ("port", "address"),
    ("folder", "output"),
    ("fragment_size", "size"),
    ("max_fragment_size", "max_fragment"),
];

pub(super) fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

pub(super) fn error_at(text: &str, offset: usize, problem: impl Display) -> Error {
    Error::Settings(format!("line {}: {problem}", line_at(text, offset)))
}

fn quoted(text: &str) -> String {
    let start: String = text.chars().take(60).collect();
    format!("{start:?}{}", if start.len() < text.len() { "..." } else { "" })
}

/// Numbers and strings are read alike, so `20` and `"20"` mean the same.
fn to_text(value: &DeValue<'_>) -> Option<String> {
    Some(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => {
            let parsed = i128::from_str_radix(number.as_str(), number.radix());
            parsed.map_or_else(|_| number.as_str().into(), |number| number.to_string())
        }
        DeValue::Float(number) => number.as_str().into(),
        DeValue::Boolean(is_on) => is_on.to_string(),
        DeValue::Array(items) => {
            let items = items
                .iter()
                .map(|item| Some(item.get_ref()).filter(|item| !item.is_array()).and_then(to_text));
            items.collect::<Option<Vec<_>>>()?.join(",")
        }
        DeValue::Datetime(time) => time.to_string(),
        DeValue::Table(_) => return None,
    })
}

pub(super) struct Table<'a> {
    text: &'a str,
    start: usize,
    /// What is not taken yet, each with the offset of its key.
    rest: BTreeMap<String, (usize, DeValue<'a>)>,
    /// The keys that were asked for, with the offsets of those that are there.
    pub(super) known: BTreeMap<&'static str, Option<usize>>,
}

impl<'a> Table<'a> {
    pub(super) fn new(text: &'a str, start: usize, table: DeTable<'a>) -> Self {
        let entry = |(key, value): (Spanned<std::borrow::Cow<'_, str>>, Spanned<DeValue<'a>>)| {
            (key.get_ref().to_string(), (key.span().start, value.into_inner()))
        };
        Self { text, start, rest: table.into_iter().map(entry).collect(), known: BTreeMap::new() }
    }

    /// An error on the line of `key`, or of the table if that is absent.
    pub(super) fn error(&self, key: &str, problem: impl Display) -> Error {
        error_at(self.text, self.known.get(key).copied().flatten().unwrap_or(self.start), problem)
    }

    pub(super) fn lines(&self) -> BTreeMap<&'static str, usize> {
        self.known
            .iter()
            .filter_map(|(key, offset)| Some((*key, line_at(self.text, (*offset)?))))
            .collect()
    }

    pub(super) fn has(&self, key: &str) -> bool {
        matches!(self.known.get(key), Some(Some(_)))
    }

    fn take(&mut self, key: &'static str) -> Option<DeValue<'a>> {
        let found = self.rest.remove(key);
        self.known.insert(key, found.as_ref().map(|(offset, _)| *offset));
        found.map(|(_, value)| value)
    }

    /// A value, or a list that `parse` gets with commas between its items.
    pub(super) fn list<T>(
        &mut self,
        key: &'static str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        let Some(value) = self.take(key) else { return Ok(None) };
        let text = to_text(&value).ok_or_else(|| {
            self.error(key, format!("{key} is no table: write {key} = and its value"))
        })?;
        parse(&text).map(Some).map_err(|advice| {
            self.error(key, format!("{key} cannot be {}: {advice}", quoted(&text)))
        })
    }

    pub(super) fn value<T>(
        &mut self,
        key: &'static str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        let is_list = self.rest.get(key).is_some_and(|(_, value)| value.is_array());
        self.list(key, |text| {
            if is_list { Err("give one value, and no list".into()) } else { parse(text) }
        })
    }

    pub(super) fn tables(&mut self, key: &'static str) -> Result<Vec<Self>, Error> {
        let (text, value) = (self.text, self.take(key));
        let table = |item: Spanned<DeValue<'a>>| match (item.span().start, item.into_inner()) {
            (start, DeValue::Table(table)) => Some(Self::new(text, start, table)),
            _ => None,
        };
        let tables = match value {
            None => Some(Vec::new()),
            Some(DeValue::Array(items)) => items.into_iter().map(table).collect(),
            Some(_) => None,
        };
        tables.ok_or_else(|| {
            self.error(key, format!("begin each {key} with [[{key}]], in double brackets"))
        })
    }

    /// Refuses the first key that was not asked for. `elsewhere` says where a key of another table belongs.
    pub(super) fn finish(
        &self,
        elsewhere: impl Fn(&str) -> Option<&'static str>,
    ) -> Result<(), Error> {
        let Some((key, (offset, value))) = self.rest.iter().min_by_key(|(_, (offset, _))| *offset)
        else {
            return Ok(());
        };
        let other_name = OTHER_NAMES
            .into_iter()
            .find(|(other, own)| other == key && self.known.contains_key(own));
        let meant =
            other_name.map(|(_, own)| own).or_else(|| nearest(key, self.known.keys().copied()));
        let advice = match (elsewhere(key), meant) {
            _ if value.is_table() => {
                "; the only tables are [[node]], and all other keys stand at the top".into()
            }
            (Some(place), _) => format!(" here; {place}"),
            (None, Some(meant)) => format!("; did you mean {meant}?"),
            (None, None) => format!(
                "; the keys are {}",
                self.known.keys().copied().collect::<Vec<_>>().join(", ")
            ),
        };
        Err(error_at(self.text, *offset, format!("there is no key {}{advice}", quoted(key))))
    }
}
