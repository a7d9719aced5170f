//! Many seeds, replay, shrinking, and the reports of failed runs.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::time::Duration;

use evfab_api::prelude::*;
use evfab_sim::{Campaign, Chaos, Fault, FaultKind, Profile, Simulation, parse_seeds, torture};
use evfab_test_support as support;

use crate::{MILLI, pair};

fn report(test: impl Fn(&Simulation)) -> String {
    Campaign::new(5..6).profile(Profile::Strict).check(test).unwrap_err().to_string()
}

#[track_caller]
fn assert_says(report: &str, phrases: &[&str]) {
    phrases.iter().for_each(|phrase| assert!(report.contains(phrase), "no {phrase:?} in {report}"));
}

#[test]
fn torture_passes_with_every_kind_of_fault() {
    for campaign in [Campaign::new(0..1000), Campaign::new(0..300).profile(Profile::Rdm)] {
        let summary = campaign.run(torture::run);
        assert!(summary.faults.keys().eq(FaultKind::ALL), "{summary:?}");
    }
}

#[test]
fn seeds_that_found_bugs_pass() {
    for seed in [17926, 21166] {
        assert_eq!(Campaign::new(0..1).run_seed(seed, torture::run).failure(), None);
    }
    let rdm = Campaign::new(0..1).profile(Profile::Rdm);
    assert_eq!(rdm.run_seed(13145, torture::run).failure(), None);
}

#[test]
fn seeds_differ_and_each_plan_replays_exactly_from_its_text() {
    let mut hashes = BTreeSet::new();
    for seed in 0..300 {
        let campaign =
            Campaign::new(0..1).profile(Profile::ALL[seed as usize % Profile::ALL.len()]);
        let run = campaign.run_seed(seed, torture::run);
        let again = campaign.run_plan(&run.plan().to_string().parse().unwrap(), torture::run);
        assert_eq!((run.trace_hash(), run.plan()), (again.trace_hash(), again.plan()));
        assert!(hashes.insert(run.trace_hash()));
    }
}

#[test]
fn chaos_switches_kinds_off_and_ends_in_time() {
    let mut kinds_used = BTreeSet::new();
    for seed in 0..50 {
        let sim = Simulation::new(seed);
        sim.unleash(Chaos::new(MILLI).intensity(20).sparing("spared"));
        let nodes = ["a", "b", "spared"].map(|name| sim.add_node(name));
        sim.run_for(MILLI);
        assert!(nodes.iter().all(|node| node.is_up()));
        let plan = sim.plan();
        assert!(plan.faults().iter().all(|fault| fault.node() != "spared"));
        kinds_used.insert(plan.faults().iter().map(Fault::kind).collect::<BTreeSet<_>>());
        let (a, b) = crate::link(&sim, &nodes[0], &nodes[1]);
        b.post_receive();
        drop(sim.block_on(a.channel.send(a.message(5000))).unwrap());
        assert_eq!(sim.plan(), plan);
    }
    assert!(kinds_used.len() > 10, "{kinds_used:?}");
}

#[test]
fn a_failure_shrinks_to_the_faults_that_it_needs() {
    let report = report(|sim| {
        (1..=9).for_each(|nth| sim.inject(Fault::new(FaultKind::RegistrationError, "a").nth(nth)));
        let transport = sim.add_node("a").open();
        let failed = [(); 9].map(|()| transport.pool(1, 64).is_err());
        assert!(failed.contains(&true), "another failure, which shrinking must not drift to");
        assert!(!(failed[2] && failed[6]), "both failed");
    });
    assert_says(&report, &["seed 5", "both failed", "from 9 fault(s) to 2", "nth=3", "nth=7"]);
}

#[test]
fn a_deadlock_is_reported_at_once_although_transports_nap() {
    let report = report(|sim| {
        let (a, _b) = pair(sim);
        drop(sim.block_on(a.channel.send(a.message(5000))));
    });
    let waits = ["to b waits for the peer to take 1", "to a has a message waiting, and no receive"];
    assert_says(&report, &[&waits[..], &["deadlock at", "µs with seed 5", "main.rs"]].concat());
}

#[test]
fn livelocks_are_reported() {
    let spinning = report(|sim| {
        let transport = sim.add_node("a").open();
        while transport.poll(&mut Vec::new()) == 0 {}
    });
    assert_says(&spinning, &["livelock"]);
    let yielding = report(|sim| {
        sim.set_time_limit(Duration::MAX);
        sim.block_on(std::future::poll_fn(|cx| {
            cx.waker().wake_by_ref();
            std::task::Poll::<()>::Pending
        }));
    });
    assert_says(&yielding, &["livelock", "nothing is sent or received"]);
    let ticking = report(|sim| {
        loop {
            sim.run_for(Duration::from_secs(1));
        }
    });
    assert_says(&ticking, &["time limit of 600s"]);
}

#[test]
fn leaks_fail_a_run() {
    let buffer =
        report(|sim| std::mem::forget(sim.add_node("a").open().pool(2, 50).unwrap().take()));
    assert_says(&buffer, &["leak", "a: a buffer, pool or region of the 100 bytes"]);
    let transport = report(|sim| std::mem::forget(sim.add_node("b").open()));
    assert_says(&transport, &["leak", "b: a transport"]);
}

#[test]
fn a_fault_for_no_node_fails_a_run() {
    let report = report(|sim| {
        sim.add_node("builder");
        sim.inject(Fault::new(FaultKind::Crash, "bilder"));
    });
    assert_says(&report, &["no node \"bilder\"", "its nodes are builder"]);
}

#[test]
fn a_failure_that_does_not_replay_says_so() {
    let is_first = Cell::new(true);
    assert_says(&report(|_| assert!(!is_first.replace(false))), &["does not replay"]);
}

#[test]
fn the_printed_commands_replay_a_failure() {
    if support::is_alone() {
        Campaign::new(0..20).run(|sim| {
            println!("trying seed {}", sim.seed());
            assert_ne!(sim.seed(), 13);
        });
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let run = |setting: Option<&str>| {
        let mut command = support::this_test_alone();
        command.env("TMPDIR", folder.path()).envs(setting.and_then(|text| text.split_once('=')));
        let output = command.output().unwrap();
        assert!(!output.status.success());
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    let first = run(None);
    assert_says(&first, &["trying seed 12", "seed 13 failed"]);
    let settings: Vec<_> =
        first.split([' ', ',', '\n']).filter(|word| word.starts_with("EVFAB_")).collect();
    assert_eq!(settings.len(), 2, "{first}");
    for again in settings.into_iter().map(Some).map(run) {
        assert!(again.contains("seed 13 failed") && !again.contains("trying seed 12"), "{again}");
    }
}

#[test]
fn seeds_are_read_as_in_rust() {
    for (text, seeds) in [("7", 7..8), ("0..100_000", 0..100_000), (" 3 ..= 4", 3..5)] {
        assert_eq!(parse_seeds(text), Ok(seeds));
    }
    for text in ["", "..", "5..5", "1..", "-1", "=4", "1...3", "18446744073709551615"] {
        assert!(parse_seeds(text).is_err(), "{text}");
    }
}
