//! Logs and timelines.

use std::sync::Arc;

use evfab_sim::{Fault, FaultKind, Simulation};
use serde_json::Value;

use crate::{MILLI, pair};

#[test]
fn log_events_carry_their_node_and_virtual_time() {
    evfab_test_support::alone(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let subscriber =
            tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_ansi(false);
        subscriber.with_writer(Arc::new(file.reopen().unwrap())).init();
        let sim = Simulation::new(0);
        let (node, pause) = (sim.add_node("builder"), sim.sleep(5 * MILLI));
        sim.block_on(node.clone().spawn(async move {
            pause.await;
            drop(evfab_api::Transport::listen(&node.open(), &node.address(1), 0));
        }));
        let log = std::fs::read_to_string(file).unwrap();
        let line = log.lines().find(|line| line.contains("listening")).unwrap();
        assert!(line.contains("sim{node=builder time=5ms}"), "{log}");
    });
}

#[test]
fn a_timeline_has_nodes_transfers_and_faults() {
    let sim = Simulation::new(0);
    assert!(sim.write_timeline(Vec::new()).is_err());
    sim.record_timeline();
    sim.inject(Fault::new(FaultKind::Crash, "b").at(MILLI));
    let (a, _b) = pair(&sim);
    sim.block_on(a.channel.feed(a.message(125_000 - 64))).unwrap();
    sim.run_for(MILLI);
    let mut json = Vec::new();
    sim.write_timeline(&mut json).unwrap();
    let timeline: Value = serde_json::from_slice(&json).unwrap();
    let events = timeline["traceEvents"].as_array().unwrap();
    let times = |pid: u64, name: &str| -> Vec<f64> {
        let found = events.iter().filter(|event| event["pid"] == pid && event["name"] == name);
        found.map(|event| event["ts"].as_f64().unwrap()).collect()
    };
    assert_eq!((&events[1]["pid"], &events[1]["args"]["name"]), (&2.into(), &"b".into()));
    assert_eq!(times(2, "fault: crash node=b at=1ms"), [1000.0]);
    for span in [times(1, "message to b"), times(2, "message from a")] {
        assert_eq!((span[1] - span[0]).round(), 10.0, "a megabit at 100 Gbit/s");
    }
}
