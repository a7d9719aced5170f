//! Each stored file opens with nothing lost.

use std::time::Duration;

use evfab_api::{Access, RemoteHandle};
use evfab_conformance::Run;
use evfab_event_builder::lseb::LsebConfig;
use evfab_event_builder::{FragmentHeader, Stats};
use evfab_sim::{Plan, Profile, Simulation};
use serde_json::{Value, json};

use super::programs;
use super::stored::{self, Compare, assert_keeps};

#[test]
fn a_plan_keeps_every_word_of_every_fault() {
    for name in ["files/every-fault.plan", "files/torture.plan"] {
        let (plan, text) = (Plan::load(stored::path(name)).unwrap(), stored::text(name));
        assert!(plan.seed().is_some_and(|seed| text.contains(&format!("seed {seed}\n"))));
        assert_eq!(
            (plan.profile(), plan.faults().len()),
            (Some(Profile::Verbs), text.lines().count() - 3)
        );
        for (fault, line) in plan.faults().iter().zip(text.lines().skip(3)) {
            let printed = fault.to_string();
            assert!(
                line.split(' ').all(|word| printed.split(' ').any(|kept| kept == word)),
                "{line} became {printed}"
            );
        }
        assert_eq!(plan.to_string().parse::<Plan>().unwrap(), plan);
    }
}

#[test]
fn a_remote_handle_opens() {
    let handle = RemoteHandle::from_bytes(&stored::bytes("files/remote-handle.bin")).unwrap();
    assert_eq!(
        handle,
        RemoteHandle::new(0x1122_3344_5566_7788, 0x7f00_0000_1000, 1 << 33, Access::REMOTE_WRITE)
    );
}

#[test]
fn a_message_of_fragments_opens_and_is_written_the_same() {
    let message = stored::bytes("files/fragments.bin");
    let mut rest = &message[..];
    for (event, payload) in (3..).zip(["", "a", "fragment"]) {
        let header = FragmentHeader::from_bytes(rest).unwrap();
        assert_eq!(
            (header.event, header.source, header.len),
            (event, 1, 24 + payload.len() as u64)
        );
        assert_eq!(header, FragmentHeader::new(event, 1, payload.as_bytes(), true));
        rest = rest
            .strip_prefix(&header.to_bytes())
            .unwrap()
            .strip_prefix(payload.as_bytes())
            .unwrap();
    }
    assert!(rest.is_empty());
}

#[test]
fn a_configuration_of_lseb_opens() {
    let LsebConfig { config, names, mean, std_dev, frequency, .. } =
        LsebConfig::read(&stored::path("files/lseb.json")).unwrap();
    assert_eq!(
        config.addresses,
        ["127.0.0.1:7001", "localhost:7000"].map(|text| text.parse().unwrap())
    );
    assert_eq!((config.max_fragment_size, config.block_events, config.credits), (288, 50, 12));
    assert_eq!(names, ["zeta", "alpha"]);
    assert_eq!((mean, std_dev, frequency), (150, 30, 1_000_000));
}

#[test]
fn the_stats_of_a_node_open() {
    let stored = stored::json("files/stats.json");
    let stats: Stats = serde_json::from_value(stored.clone()).unwrap();
    assert_keeps(&stored, &json!(stats), Compare::Values, "stats");
}

#[test]
fn the_run_in_a_report_opens() {
    let mut stored = stored::json("reports/conformance-ranks.json")["runs"][0].take();
    let run: Run = serde_json::from_value(stored.clone()).unwrap();
    // The command adds these two.
    stored.as_object_mut().unwrap().retain(|key, _| key != "ranks" && key != "unfinished");
    assert_keeps(&stored, &json!(run), Compare::Values, "run");
}

/// evfab only writes timelines, so it is their readers that must keep working.
#[test]
fn a_timeline_keeps_its_keys() {
    let simulation = Simulation::new(1);
    simulation.record_timeline();
    let hosts = ["a", "b"].map(|name| simulation.add_node(name));
    let addresses: Vec<_> = hosts.iter().map(|host| host.address(7000)).collect();
    let mut links = [0, 1].map(|rank| programs::link(hosts[rank].open(), rank, addresses.clone()));
    for _ in 0..100 {
        links.iter_mut().for_each(|link| drop(link()));
        simulation.run_for(Duration::from_millis(1));
    }
    let mut text = Vec::new();
    simulation.write_timeline(&mut text).unwrap();
    let (mut stored, mut today) =
        (stored::json("files/timeline.json"), serde_json::from_slice::<Value>(&text).unwrap());
    let [old, new] = [&mut stored, &mut today].map(|file| file["traceEvents"].take());
    assert_keeps(&stored, &today, Compare::Values, "timeline");
    for phase in ["M", "b", "e", "i"] {
        let [old, new] = [&old, &new].map(|events| {
            events.as_array().unwrap().iter().find(|event| event["ph"] == phase).unwrap()
        });
        assert_keeps(old, new, Compare::Types, phase);
    }
}
