//! Runs whose nodes only read out or only build.

use serde_json::Value;

use crate::{RELAXED, account, evfab, has_tcp, result, run};

fn shares(summary: &Value) -> Vec<(u64, u64)> {
    let builders = summary["builders"].as_array().unwrap().iter();
    builders
        .map(|builder| (builder["rank"].as_u64().unwrap(), builder["events"].as_u64().unwrap()))
        .collect()
}

#[test]
fn twenty_three_simulated_sources_feed_five_builders() {
    let summary = run(
        "events --sources 23 --builders 5 --events 30001 --checksums --source-size 7=2KiB --first-id 99",
    );
    assert_eq!(account(&summary), [30_001, 0, 0, 0]);
    let (ranks, events): (Vec<_>, Vec<_>) = shares(&summary).into_iter().unzip();
    assert_eq!((ranks, events.iter().sum()), (vec![23, 24, 25, 26, 27], 30_001u64));
}

#[test]
fn three_processes_feed_two_and_end_without_a_warning() {
    let backends = has_tcp().then_some("tcp").into_iter();
    for backend in backends.chain(evfab_test_support::connectionless().iter().copied()) {
        for workload in ["--events 30001", "--events 301 --in-place --size 100000 --busy-poll"] {
            let line = format!(
                "events --backend {backend} --sources 3 --builders 2 {workload} --checksums --fail-on-loss {RELAXED}"
            );
            let output = evfab(&line).output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr).into_owned();
            let summary = result(output);
            assert!(
                workload.contains(&format!(" {}", account(&summary)[0]))
                    && summary["events_lost"] == 0,
                "{summary}"
            );
            assert!(!said.contains("WARN"), "{backend}: {said}");
        }
    }
}

#[test]
fn a_slow_or_hung_sink_costs_only_its_own_share() {
    for nodes in ["--sources 3 --builders 7", "--nodes 7"] {
        for (rates, capacity) in [("10000,100000", 610e3), ("100000,0,100000", 600e3)] {
            let summary = run(&format!("events {nodes} --seconds 1 --sink-rate {rates}"));
            let share = summary["events_per_s"].as_f64().unwrap() / capacity;
            assert!((0.95..1.02).contains(&share), "{nodes}, {rates}: {summary}");
            assert_eq!(summary["events_lost"], if capacity == 600e3 { 1200 } else { 0 });
        }
    }
}

#[test]
fn check_gives_the_memory_of_each_role() {
    let check = |more: &str| {
        run(&format!("events --check --sources 100 --builders 1 --block-events 60 {more}"))
    };
    let [even, uneven] = [check(""), check("--source-size 3=50000")];
    let growth = |key: &str| uneven[key].as_f64().unwrap() / even[key].as_f64().unwrap();
    assert!((3.0..5.0).contains(&growth("bytes_per_builder")), "{even} {uneven}");
    assert!(growth("bytes_per_source") > 200.0, "{even} {uneven}");
}

#[test]
fn a_very_large_source_shortens_the_block() {
    for (size, events) in [("48KiB", 600), ("1MiB", 49), ("64MiB", 1)] {
        let line =
            format!("events --check --sources 2 --builders 1 --credits 1 --source-size 0={size}");
        assert_eq!(run(&line)["block_events"], events, "{size}");
    }
}

#[test]
fn the_view_shows_no_link_as_down_while_slow_sinks_drain() {
    if has_tcp() {
        let line = "--sources 2 --builders 1 --block-events 10 --events 41 --sink-rate 15";
        let output = evfab(&format!("events --backend tcp {line} {RELAXED}")).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr).into_owned();
        assert_eq!(account(&result(output)), [41, 0, 0, 0]);
        let (_, last_view) = said.rsplit_once("on the wire;").unwrap();
        assert!(!last_view.contains("links down"), "{said}");
    }
}
