//! The keys of a run description, version 1, and the values that each takes.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use evfab_api::Address;
use evfab_event_builder::{Assignment, FragmentHeader, Role};
use toml::de::DeTable;

use super::table::{Table, error_at, line_at};
use super::values::{bytes, name, nearest, seconds, time_limit};
use super::{Description, NodeDescription};
use crate::{Error, os};

const VERSION: u64 = 1;
const LONGEST_FILE: u64 = 8 << 20;
const MOST_NODES: u64 = 1 << 16;
const ID_LIMIT: u64 = 1 << 62;
const ANY: RangeInclusive<u64> = 0..=u64::MAX;

/// Also `1e6`, where that is exact.
fn whole<T: TryFrom<u64>>(range: RangeInclusive<u64>) -> impl Fn(&str) -> Result<T, String> {
    move |text| {
        let exact = |number: &f64| {
            number.fract() == 0.0 && (0.0..9e15).contains(number) && text.contains(['e', 'E'])
        };
        let number = text
            .trim()
            .parse()
            .ok()
            .or_else(|| text.trim().parse().ok().filter(exact).map(|number| number as u64));
        let advice = || match (range.start(), *range.end()) {
            (least, u64::MAX) => format!("give a whole number, {least} or more"),
            (least, most) => format!("give a whole number from {least} to {most}"),
        };
        number
            .filter(|number| range.contains(number))
            .and_then(|number| number.try_into().ok())
            .ok_or_else(advice)
    }
}

fn one_of<T: Copy>(choices: &[(&str, T)]) -> impl Fn(&str) -> Result<T, String> {
    move |text| {
        let names = || choices.iter().map(|(name, _)| *name);
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        chosen.map(|(_, value)| *value).ok_or_else(|| match nearest(text, names()) {
            Some(meant) => format!("did you mean {meant}?"),
            None => format!("give {}", names().collect::<Vec<_>>().join(" or ")),
        })
    }
}

fn switch(text: &str) -> Result<bool, String> {
    one_of(&[("true", true), ("false", false)])(text)
}

fn word(text: &str) -> Result<String, String> {
    Some(text.trim())
        .filter(|text| !text.is_empty())
        .map(String::from)
        .ok_or_else(|| "leave the key out, or give it a value".into())
}

fn path(text: &str) -> Result<PathBuf, String> {
    if text.starts_with('~') {
        Err("write the home folder out".into())
    } else {
        word(text).map(PathBuf::from)
    }
}

fn parsed<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.trim().parse().map_err(|error: T::Err| error.to_string())
}

fn address(text: &str) -> Result<String, String> {
    parsed::<Address>(text).map(|address| address.to_string())
}

fn fragment_size(text: &str) -> Result<usize, String> {
    let size = Some(bytes(text)?).filter(|size| (FragmentHeader::SIZE..=1 << 30).contains(size));
    size.ok_or_else(|| "give from 24 bytes, for the header, to 1GiB".into())
}

fn numa_node(text: &str) -> Result<usize, String> {
    whole(0..=os::MOST_NUMA_NODES as u64 - 1)(text)
}

fn read_node(table: &mut Table<'_>) -> Result<NodeDescription, Error> {
    let roles = [("source", Role::Source), ("builder", Role::Builder), ("both", Role::Both)];
    Ok(NodeDescription {
        name: table.value("name", word)?,
        address: table.value("address", address)?,
        role: table.value("role", one_of(&roles))?,
        size: table.value("size", bytes)?,
        max_fragment: table.value("max_fragment", fragment_size)?,
        sparse: table.value("sparse", switch)?,
        device: table.value("device", word)?,
        cores: table.list("cores", parsed)?,
        numa_node: table.value("numa_node", numa_node)?,
        output: table.value("output", path)?,
    })
}

fn read_top(table: &mut Table<'_>) -> Result<Description, Error> {
    let is_known = |version| match version {
        VERSION => Ok(()),
        _ => Err(format!("this evfab reads version {VERSION}; update it")),
    };
    table.value("version", |text| whole(1..=u64::MAX)(text).and_then(is_known))?;
    let rates = |text: &str| text.split(',').filter(|_| !text.is_empty()).map(whole(ANY)).collect();
    Ok(Description {
        backend: table.value("backend", word)?,
        device: table.value("device", word)?,
        traffic_class: table.value("traffic_class", word)?,
        busy_poll: table.value("busy_poll", switch)?,
        cores: table.list("cores", parsed)?,
        numa_node: table.value("numa_node", numa_node)?,
        nodes: table.value("nodes", |text| {
            whole(1..=MOST_NODES)(text)
                .map_err(|advice| advice + ", or begin each node with [[node]]")
        })?,
        sources: table.value("sources", whole(1..=MOST_NODES - 1))?,
        builders: table.value("builders", whole(1..=MOST_NODES - 1))?,
        node: Vec::new(),
        assign: table.value(
            "assign",
            one_of(&[("load", Assignment::ByLoad), ("fixed", Assignment::Fixed)]),
        )?,
        run_number: table.value("run_number", whole(ANY))?,
        run_id: table.value("run_id", whole(ANY))?,
        seconds: table.value("seconds", seconds)?,
        events: table.value("events", whole(0..=ID_LIMIT))?,
        first_id: table.value("first_id", whole(0..=ID_LIMIT - 1))?,
        fail_on_loss: table.value("fail_on_loss", switch)?,
        size: table.value("size", bytes)?,
        std_dev: table.value("std_dev", bytes)?,
        max_fragment: table.value("max_fragment", fragment_size)?,
        block_events: table
            .value("block_events", whole(1..=(1 << 30) / FragmentHeader::SIZE as u64))?,
        block_span: table.value("block_span", whole(1..=ID_LIMIT))?,
        credits: table.value("credits", whole(1..=1 << 16))?,
        flush_after: table.value("flush_after", seconds)?,
        checksums: table.value("checksums", switch)?,
        local_shortcut: table.value("local_shortcut", switch)?,
        peer_timeout: table.value("peer_timeout", time_limit)?,
        source_timeout: table.value("source_timeout", seconds)?,
        quorum_timeout: table.value("quorum_timeout", time_limit)?,
        sink_timeout: table.value("sink_timeout", seconds)?,
        quorum: table.value("quorum", whole(1..=MOST_NODES))?,
        restart_after: table.value("restart_after", seconds)?,
        seed: table.value("seed", whole(ANY))?,
        rate: table.value("rate", whole(ANY))?,
        in_place: table.value("in_place", switch)?,
        input: table.value("input", path)?,
        input_run: table.value("input_run", whole(ANY))?,
        producers: table.value("producers", name)?,
        ring_size: table.value("ring_size", bytes)?,
        sink_rate: table.list("sink_rate", rates)?.unwrap_or_default(),
        output: table.value("output", path)?,
        file_size: table.value("file_size", bytes)?,
        notes: table.value("notes", |text| Ok(text.into()))?,
        publish: table.value("publish", name)?,
        samples_only: table.value("samples_only", switch)?,
        metrics: table.value("metrics", address)?,
        lines: table.lines(),
    })
}

/// Keys that contradict each other, or lack one that they need.
fn check_top(run: &Description, top: &Table<'_>) -> Result<(), Error> {
    for (first, second) in
        [("seconds", "events"), ("nodes", "sources"), ("nodes", "builders"), ("input", "producers")]
    {
        if top.has(first) && top.has(second) {
            return Err(top.error(second, format!("give {first} or {second}, and not both")));
        }
    }
    let needs = [("sources", "builders"), ("builders", "sources")];
    if let Some((key, needed)) = needs
        .into_iter()
        .find(|(key, needed)| top.has(key) && !top.has(needed) && !top.has("input"))
    {
        return Err(top.error(key, format!("{key} needs {needed} too")));
    }
    let (Some(count), listed) = (run.node_count(), run.node.len()) else { return Ok(()) };
    if listed > 0 && listed != count {
        let key = if top.has("nodes") { "nodes" } else { "sources" };
        return Err(top.error(
            key,
            format!("this makes {count} nodes, and {listed} are listed; list all, or none"),
        ));
    }
    let sources = (0..count).filter(|rank| run.role(*rank).is_source()).count();
    if sources == 0 || (0..count).all(|rank| !run.role(rank).is_builder()) {
        return Err(top.error("node", "a run needs at least one source and one builder"));
    }
    match run.quorum.filter(|quorum| *quorum > sources) {
        Some(quorum) => Err(
            top.error("quorum", format!("a quorum of {quorum} is more than the {sources} sources"))
        ),
        None => Ok(()),
    }
}

fn check_nodes(run: &Description, tables: &[Table<'_>]) -> Result<(), Error> {
    let mut seen = HashMap::new();
    for (rank, (node, table)) in run.node.iter().zip(tables).enumerate() {
        if node.address.is_some() != run.node[0].address.is_some() {
            return Err(table.error("address", "give every node an address, or none"));
        }
        for (key, value) in [("name", &node.name), ("address", &node.address)] {
            if let Some(other) = value.as_ref().and_then(|value| seen.insert((key, value), rank)) {
                return Err(table.error(
                    key,
                    format!("rank {other} has this {key} too; each node needs its own"),
                ));
            }
        }
        let role = run.role(rank);
        let (unused, is_not) = match role {
            Role::Builder => (&["size", "max_fragment", "sparse"][..], "no source"),
            Role::Source => (&["output"][..], "no builder"),
            Role::Both => (&[][..], ""),
        };
        if let Some(key) = unused.iter().find(|key| table.has(key)) {
            return Err(table.error(key, format!("this node is {is_not}, so {key} has no meaning; if it is for all nodes, put it above the first [[node]]")));
        }
        if run.sources.is_some_and(|sources| {
            role != if rank < sources { Role::Source } else { Role::Builder }
        }) {
            return Err(table
                .error("role", "this contradicts sources and builders, which you can leave out"));
        }
    }
    Ok(())
}

impl FromStr for Description {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let table = DeTable::parse(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            // A word processor's spaces and quotes look right.
            let line = text.split('\n').nth(line_at(text, offset) - 1).unwrap_or_default();
            let odd = line.chars().find(|c| "\u{a0}\u{200b}“”‘’".contains(*c));
            let hint = odd
                .map(|c| format!("; replace {} with a plain space or quote", c.escape_unicode()));
            error_at(
                text,
                offset,
                format!("this is no TOML: {}{}", error.message(), hint.unwrap_or_default()),
            )
        })?;
        let mut top = Table::new(text, 0, table.into_inner());
        let (mut run, mut tables) = (read_top(&mut top)?, top.tables("node")?);
        let is_of_node = |key: &str| ["name", "address", "role", "sparse"].contains(&key);
        top.finish(|key| is_of_node(key).then_some("it belongs under a [[node]]"))?;
        if tables.len() as u64 > MOST_NODES {
            return Err(top.error("node", format!("a run has at most {MOST_NODES} nodes")));
        }
        for table in &mut tables {
            run.node.push(read_node(table)?);
            table.finish(|key| {
                top.known.contains_key(key).then_some("move it above the first [[node]]")
            })?;
        }
        check_top(&run, &top).and_then(|()| check_nodes(&run, &tables)).map(|()| run)
    }
}

impl Description {
    /// The line of a key at the top of the file, for your own messages about its value.
    pub fn line_of(&self, key: &str) -> Option<usize> {
        self.lines.get(key).copied()
    }

    /// Reads a file of up to 8 MiB of UTF-8. Relative paths in it start at its own folder.
    ///
    /// # Errors
    ///
    /// [`Error::Settings`] names the file and the line, and says what to write there.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let (path, mut text) = (path.as_ref(), String::new());
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(LONGEST_FILE + 1).read_to_string(&mut text));
        if read.map_err(|error| Error::file("read", path, error))? as u64 > LONGEST_FILE {
            return Err(Error::Settings(format!("{path:?} is over a run description's 8 MiB")));
        }
        let mut run: Self =
            text.parse().map_err(|error| Error::Settings(format!("{path:?}, {error}")))?;
        if run == Self::default() {
            return Err(Error::Settings(format!("{path:?} is empty, or has only comments")));
        }
        let paths = run
            .node
            .iter_mut()
            .map(|node| &mut node.output)
            .chain([&mut run.input, &mut run.output]);
        paths.flatten().for_each(|relative| *relative = path.with_file_name(&*relative));
        Ok(run)
    }
}
