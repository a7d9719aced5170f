//! Reads a plan from text.

use std::str::FromStr;
use std::time::Duration;

use super::{HEADER, Plan, PlanError, VERSION};
use crate::{Fault, FaultKind, RegistrationCause};

/// Each with its power of ten in nanoseconds.
const UNITS: [(&str, usize); 6] = [("ns", 0), ("us", 3), ("µs", 3), ("μs", 3), ("ms", 6), ("s", 9)];

impl FromStr for Plan {
    type Err = PlanError;

    fn from_str(text: &str) -> Result<Self, PlanError> {
        let text = text.replace("\r\n", "\n").replace(['\u{feff}', '\u{200b}', '\u{1a}'], "");
        let mut plan = None;
        for (index, line) in text.split(['\n', '\r']).enumerate() {
            let words = words(line);
            let Some((first, rest)) = words.split_first() else { continue };
            let first = first.to_ascii_lowercase();
            let read = match &mut plan {
                None => header(&first, rest).map(|()| plan = Some(Plan::default())),
                Some(plan) => plan.read_line(&first, rest),
            };
            read.map_err(|problem| PlanError::Syntax { line: index + 1, problem })?;
        }
        let problem = format!("it is empty; a plan starts with `{HEADER} {VERSION}`");
        plan.ok_or(PlanError::Syntax { line: 1, problem })
    }
}

/// Splits at spaces, except those around `=` and before a unit.
fn words(line: &str) -> Vec<String> {
    let mut words = Vec::<String>::new();
    for word in line.split('#').next().unwrap_or_default().split_whitespace() {
        let belongs = word.starts_with('=') || UNITS.iter().any(|(unit, _)| *unit == word);
        match words.last_mut() {
            Some(last) if belongs || last.ends_with('=') => last.push_str(word),
            _ => words.push(word.to_owned()),
        }
    }
    words
}

fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(64).collect::<String>())
}

fn header(first: &str, rest: &[String]) -> Result<(), String> {
    match (first, rest) {
        (HEADER, [version]) if version.parse() == Ok(VERSION) => Ok(()),
        (HEADER, [version]) => Err(format!(
            "this is version {}, and this evfab reads version {VERSION}",
            quoted(version)
        )),
        _ => Err(format!("a plan starts with `{HEADER} {VERSION}`, not {}", quoted(first))),
    }
}

impl Plan {
    fn read_line(&mut self, first: &str, rest: &[String]) -> Result<(), String> {
        let twice = match (first, rest) {
            ("seed", [seed]) => self.seed.replace(number(first, seed)?).is_some(),
            ("profile", [name]) => {
                self.profile.replace(name.parse().map_err(|error| format!("{error}"))?).is_some()
            }
            ("seed" | "profile", _) => return Err(format!("`{first}` takes one value")),
            _ => return fault(first, rest).map(|fault| self.faults.push(fault)),
        };
        if twice { Err(format!("`{first}` is given twice")) } else { Ok(()) }
    }
}

fn fault(name: &str, settings: &[String]) -> Result<Fault, String> {
    let Some(&kind) = FaultKind::ALL.iter().find(|kind| kind.name() == name) else {
        let names: Vec<_> = FaultKind::ALL.iter().map(|kind| kind.name()).collect();
        return Err(format!(
            "{} is not seed, profile or a fault: {}",
            quoted(name),
            names.join(", ")
        ));
    };
    let moments: &[&str] = match kind.point() {
        None => &["at"],
        Some(_) if kind == FaultKind::RegistrationError => &["at", "nth", "addresses"],
        Some(_) => &["at", "nth"],
    };
    let allowed = [&["node"], moments, kind.settings()].concat();
    let (mut fault, mut seen) = (Fault::new(kind, ""), Vec::new());
    for setting in settings {
        let (key, value) = setting
            .split_once('=')
            .ok_or_else(|| format!("{} is not of the form key=value", quoted(setting)))?;
        let Some(&key) = allowed.iter().find(|known| known.eq_ignore_ascii_case(key)) else {
            return Err(format!("{kind} has no {}; it has {}", quoted(key), allowed.join(", ")));
        };
        if seen.contains(&key) {
            return Err(format!("`{key}` is given twice"));
        }
        seen.push(key);
        fault = apply(fault, key, value.trim_matches(['"', '\'']))?;
    }
    if !seen.contains(&"node") {
        return Err(format!("{kind} needs node=NAME"));
    }
    if seen.contains(&"prov_errno") && !seen.contains(&"err") {
        return Err("`prov_errno` needs `err`".into());
    }
    if seen.iter().filter(|key| moments.contains(key)).count() != 1 {
        return Err(format!("{kind} needs exactly one of: {}", moments.join(", ")));
    }
    Ok(fault)
}

fn apply(fault: Fault, key: &str, value: &str) -> Result<Fault, String> {
    let (err, prov_errno) = fault.raw.map_or((0, 0), |raw| (raw.err, raw.prov_errno));
    let wrong = |expected: &str| format!("`{key}` is {expected}, not {}", quoted(value));
    let positive = || value.parse().ok().filter(|n| *n > 0).ok_or_else(|| wrong("a number from 1"));
    let time = || duration(value).ok_or_else(|| wrong("a time such as 5ms, in ns, us, ms or s"));
    let name =
        || crate::node::is_host_name(value).then_some(value).ok_or_else(|| wrong("a node's name"));
    Ok(match key {
        "node" => Fault { node: name()?.into(), ..fault },
        "peer" => fault.peer(name()?),
        "at" => fault.at(time()?),
        "for" => fault.lasting(time()?),
        "delay" => fault.delay(time()?),
        "nth" => fault.nth(positive()?),
        "count" => fault.count(positive()?),
        "err" => fault.error(number(key, value)?, prov_errno),
        "prov_errno" => fault.error(err, number(key, value)?),
        "data" => fault.data(hex_bytes(value).ok_or_else(|| wrong("pairs of hex digits"))?),
        "addresses" => {
            let address = |text: &str| usize::from_str_radix(text.strip_prefix("0x")?, 16).ok();
            let range = value.split_once("..").and_then(|(a, b)| Some(address(a)?..address(b)?));
            fault.addresses(range.ok_or_else(|| wrong("a range such as 0x1000..0x2000"))?)
        }
        _ => {
            let causes = RegistrationCause::NAMES;
            let found = causes.iter().find(|(_, name)| name.eq_ignore_ascii_case(value));
            let names = causes.map(|(_, name)| name).join(", ");
            fault.cause(found.ok_or_else(|| wrong(&format!("one of {names}")))?.0)
        }
    })
}

fn number<T: FromStr>(key: &str, value: &str) -> Result<T, String> {
    value.parse().map_err(|_| format!("`{key}` is a whole number in range, not {}", quoted(value)))
}

/// Exact, where a float would round.
fn duration(text: &str) -> Option<Duration> {
    if text == "0" {
        return Some(Duration::ZERO);
    }
    let (number, digits) =
        UNITS.iter().find_map(|(unit, digits)| Some((text.strip_suffix(unit)?, *digits)))?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let fraction = fraction.trim_end_matches('0');
    let valid = number.contains(|c: char| c.is_ascii_digit()) && fraction.len() <= digits;
    format!("{whole}{fraction:0<digits$}").parse().ok().filter(|_| valid).map(Duration::from_nanos)
}

fn hex_bytes(text: &str) -> Option<Vec<u8>> {
    let (pairs, []) = text.as_bytes().as_chunks::<2>() else { return None };
    let digit = |byte: u8| char::from(byte).to_digit(16);
    pairs.iter().map(|[high, low]| Some((digit(*high)? * 16 + digit(*low)?) as u8)).collect()
}
