//! Run descriptions as people write them.

use std::time::Duration;

use evfab_event_builder::{Assignment, Role};
use evfab_experiment::description::Description;

use crate::assert_has;

const RUN: &str = r#"version = 1
events = 1_000_000
size = "4KiB"
peer_timeout = "500ms"
cores = "0-1"
output = "data"

[[node]]
address = "builder:7000"
role = "builder"

[[node]]
address = "tracker:7000"
role = "source"
size = 50000
sparse = true
"#;

#[test]
fn the_settings_follow_from_the_file_however_it_is_saved_or_spelled() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.toml");
    let respelled = RUN
        .replace("1_000_000", "1e6")
        .replace("\"0-1\"", "[0, 1]")
        .replace("\"500ms\"", "0.5")
        .replace("50000", "'50000'");
    for text in [
        RUN.into(),
        format!("\u{feff}{}", RUN.replace('\n', "\r\n")),
        respelled.replace("\"source", "\"Source"),
    ] {
        std::fs::write(&path, text).unwrap();
        let run = Description::read(&path).unwrap();
        let config = run.config(run.addresses());
        assert_eq!(
            (&config.roles[..], config.assignment),
            (&[Role::Builder, Role::Source][..], Some(Assignment::ByLoad))
        );
        assert_eq!((config.events, config.liveness), (Some(1_000_000), Duration::from_millis(500)));
        assert_eq!(
            (config.max_fragment_size, config.fragment_size_of(1), config.sparse.len()),
            (5347, 65024, 1)
        );
        assert_eq!((run.output(0), run.output(1)), (Some(&*folder.path().join("data")), None));
        assert_eq!(run.cores.unwrap().to_string(), "0-1");
    }
    std::fs::write(&path, b"\xff\xfes\0").unwrap();
    assert_has(Description::read(&path).unwrap_err(), "UTF-8");
    assert_has(Description::read("/dev/null").unwrap_err(), "is empty");
    assert_has(Description::read("/dev/zero").unwrap_err(), "8 MiB");
}

#[test]
fn each_mistake_gets_its_line_and_what_to_write() {
    for (right, wrong, line, advice) in [
        ("version = 1", "version = 2", 1, "reads version 1"),
        ("events", "evnets", 2, "did you mean events?"),
        ("events", "zzz", 2, "the keys are assign, "),
        ("1_000_000", "-5", 2, "give a whole number"),
        ("1_000_000", "1.000", 2, "give a whole number"),
        ("1_000_000", "[1, 2]", 2, "no list"),
        ("\"4KiB\"", "\"4kB\"", 3, "as in 64, 128KiB"),
        ("\"4KiB\"", "4KiB", 3, "no TOML"),
        ("\"4KiB\"", "“4KiB”", 3, "with a plain space or quote"),
        ("peer_timeout", "peer-timeout", 4, "did you mean peer_timeout?"),
        ("peer_timeout", "liveness", 4, "did you mean peer_timeout?"),
        ("cores = \"0-1\"", "seconds = 5", 2, "not both"),
        ("cores = \"0-1\"", "sources = 1", 5, "needs builders"),
        ("cores = \"0-1\"", "nodes = 3", 5, "2 are listed"),
        ("cores = \"0-1\"", "quorum = 2", 5, "more than the 1 sources"),
        ("cores = \"0-1\"", "role = \"both\"", 5, "under a [[node]]"),
        ("cores = \"0-1\"", "[detector]", 5, "the only tables"),
        ("cores = \"0-1\"", "publish = \"a b\"", 5, "is no name"),
        ("cores = \"0-1\"", "size = 5", 5, "duplicate key"),
        ("\"data\"", "\"~/data\"", 6, "home folder"),
        ("\"builder:7000\"", "\"builder\"", 9, "port"),
        ("role = \"builder\"", "role = \"biulder\"", 10, "did you mean builder?"),
        ("role = \"builder\"", "role = \"source\"", 8, "one builder"),
        ("address = \"tracker:7000\"", "", 12, "every node an address"),
        ("tracker", "builder", 13, "rank 0 has this address too"),
        ("sparse = true", "sparse = \"yes\"", 16, "give true or false"),
        ("sparse = true", "credits = 4", 16, "above the first [[node]]"),
        ("sparse = true", "output = \"here\"", 16, "no builder"),
    ] {
        let error = RUN.replace(right, wrong).parse::<Description>().unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("line {line}: ")) && error.contains(advice),
            "{wrong}: {error}"
        );
    }
    assert_has("[node]\nrole = 'both'".parse::<Description>().unwrap_err(), "double brackets");
}

#[test]
fn the_manual_lists_every_key_and_its_descriptions_are_valid() {
    let page = include_str!("../../../docs/run-description.md");
    let examples: Vec<_> =
        page.split("```toml\n").skip(1).chain([include_str!("../../../deploy/run.toml")]).collect();
    assert!(examples.len() >= 3);
    for example in examples {
        let run: Description = example.split("```").next().unwrap().parse().unwrap();
        run.config(vec!["host:1".parse().unwrap(); run.node_count().unwrap()]).check().unwrap();
    }
    for text in ["zzz = 1", "[[node]]\nzzz = 1"] {
        let error = text.parse::<Description>().unwrap_err().to_string();
        let keys =
            error.split_once("the keys are ").unwrap().1.split(", ").filter(|key| *key != "node");
        keys.for_each(|key| assert!(page.contains(&format!("`{key}`")), "{key}"));
    }
}
