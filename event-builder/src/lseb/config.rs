//! Reads LSEB's configuration files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;

use evfab_api::Address;

use super::json::{Json, is_placeholder};
use crate::{Config, Error};

const LONGEST_FILE: u64 = 8 << 20;
/// Characters of a user's text that an error repeats.
const SHOWN: usize = 64;
const LARGEST: u64 = i32::MAX as u64;

/// The settings in one of LSEB's JSON files.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LsebConfig {
    /// `GENERAL` and the addresses of `ENDPOINTS`, with evfab's defaults for the rest. There are
    /// no addresses if the file has no endpoints.
    pub config: Config,
    /// The name of each rank, in the order of `ENDPOINTS`.
    pub names: Vec<String>,
    /// `GENERATOR.MEAN`: payload bytes.
    pub mean: usize,
    /// `GENERATOR.STD_DEV`: payload bytes.
    pub std_dev: usize,
    /// `GENERATOR.FREQUENCY`: events a second.
    pub frequency: u64,
}

impl LsebConfig {
    /// Reads a file of at most 8 MiB. An error names the file and the key or line.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        let read =
            File::open(path).and_then(|file| file.take(LONGEST_FILE + 1).read_to_end(&mut bytes));
        let parsed = match read {
            Ok(len) if len as u64 > LONGEST_FILE => Err("the file is over 8 MiB".to_owned()),
            Ok(_) => parse(&bytes),
            Err(error) => Err(error.to_string()),
        };
        parsed.map_err(|problem| Error::Config(format!("{path:?}: {problem}")))
    }

    /// Reads the contents of a file.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        parse(bytes).map_err(Error::Config)
    }
}

fn parse(bytes: &[u8]) -> Result<LsebConfig, String> {
    let json = Json::parse(bytes)?;
    let root = Entry { path: String::new(), value: &json };
    let (generator, general) = (root.get("GENERATOR")?, root.get("GENERAL")?);
    let (names, addresses) = match root.find("ENDPOINTS")? {
        Some(endpoints) => read_endpoints(&endpoints)?,
        None => Default::default(),
    };
    let config = Config::new(addresses)
        .max_fragment_size(general.get("MAX_FRAGMENT_SIZE")?.number(24..=LARGEST)? as usize)
        .block_events(general.get("BULKED_EVENTS")?.number(1..=LARGEST)? as usize)
        .credits(general.get("CREDITS")?.number(1..=LARGEST)? as usize);
    Ok(LsebConfig {
        config,
        names,
        mean: generator.get("MEAN")?.number(0..=LARGEST)? as usize,
        std_dev: generator.get("STD_DEV")?.number(0..=LARGEST)? as usize,
        frequency: generator.get("FREQUENCY")?.number(1..=1 << 53)?,
    })
}

fn read_endpoints(endpoints: &Entry<'_>) -> Result<(Vec<String>, Vec<Address>), String> {
    let (mut names, mut addresses) = (Vec::new(), Vec::new());
    let (mut seen_names, mut seen_addresses) = (BTreeSet::new(), BTreeMap::new());
    for (name, value) in endpoints.entries()? {
        let node = endpoints.child(name, value);
        let (host, port) = (node.get("HOST")?, node.get("PORT")?.number(1..=65535)? as u16);
        let host_text = host.text()?;
        let bare = host_text.strip_prefix('[').and_then(|text| text.strip_suffix(']'));
        let address = Address::new(bare.unwrap_or(host_text), port)
            .map_err(|error| format!("{}: {error}", host.path))?;
        if !seen_names.insert(name) {
            return Err(format!("{} appears twice", node.path));
        }
        if let Some(other) = seen_addresses.insert(address.to_string(), node.path.clone()) {
            return Err(format!("{other} and {} have the same address, {address}", node.path));
        }
        names.push(name.clone());
        addresses.push(address);
    }
    Ok((names, addresses))
}

/// A value, and the keys that lead to it.
struct Entry<'a> {
    path: String,
    value: &'a Json,
}

impl<'a> Entry<'a> {
    fn child(&self, key: &str, value: &'a Json) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { path: format!("{}{dot}{}", self.path, shown(key)), value }
    }

    fn entries(&self) -> Result<&'a [(String, Json)], String> {
        match self.value {
            Json::Object(entries) => Ok(entries),
            Json::Text(text) if is_placeholder(text) => Err(self.unfilled(text)),
            _ if self.path.is_empty() => Err("the file must hold an object, in braces".to_owned()),
            _ => Err(format!("{} must be an object, in braces", self.path)),
        }
    }

    fn find(&self, key: &str) -> Result<Option<Self>, String> {
        let mut matches = self.entries()?.iter().filter(|(name, _)| name.eq_ignore_ascii_case(key));
        let found = matches.next().map(|(_, value)| self.child(key, value));
        match (found, matches.next()) {
            (Some(found), Some(_)) => Err(format!("{} appears twice", found.path)),
            (found, _) => Ok(found),
        }
    }

    fn get(&self, key: &str) -> Result<Self, String> {
        let missing = || format!("the key {} is missing", self.child(key, self.value).path);
        self.find(key)?.ok_or_else(missing)
    }

    fn text(&self) -> Result<&'a str, String> {
        match self.value {
            Json::Text(text) if is_placeholder(text) => Err(self.unfilled(text)),
            Json::Text(text) => Ok(text),
            _ => Err(format!("{} must be a number or a string", self.path)),
        }
    }

    /// Takes `600`, `600.0` and `4e7`. Not `40.000`, which may mean 40 or 40,000.
    fn number(&self, range: RangeInclusive<u64>) -> Result<u64, String> {
        let text = self.text()?;
        let may_be_grouped = text.split_once('.').is_some_and(|(_, rest)| {
            rest.len() == 3 && rest.bytes().all(|byte| byte.is_ascii_digit())
        });
        let whole =
            text.parse::<f64>().ok().filter(|number| number.fract() == 0.0 && *number >= 0.0);
        let number = whole.map(|number| number as u64).filter(|_| !may_be_grouped);
        number.filter(|number| range.contains(number)).ok_or_else(|| {
            let (path, text, (least, most)) = (&self.path, shown(text), range.into_inner());
            format!(
                "{path} is \"{text}\"; write a whole number from {least} to {most}, in plain digits"
            )
        })
    }

    fn unfilled(&self, text: &str) -> String {
        format!("{}: the placeholder {} is not filled in", self.path, shown(text))
    }
}

fn shown(text: &str) -> String {
    text.chars().take(SHOWN).flat_map(char::escape_debug).collect()
}
