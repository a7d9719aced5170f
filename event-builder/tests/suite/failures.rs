//! Deaths, silence and partitions, scripted and at random.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use evfab_api::Time;
use evfab_sim::{Chaos, Fault, FaultKind};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::cluster::{Cluster, Habits, PROFILES, any_profile};
use crate::record::Record;
use crate::{micros, millis};

fn at(ms: u64) -> Time {
    Time::ZERO + millis(ms)
}

fn paced() -> Habits {
    Habits { sink_time: micros(200), ..Habits::default() }
}

/// Asserts that between two times exactly these nodes built, and exactly these were missing.
#[track_caller]
fn assert_phase(record: &Record, from: Time, to: Time, builders: &[usize], missing: &[usize]) {
    let seen: BTreeSet<_> =
        record.between(from, to).map(|event| (event.builder, &event.missing[..])).collect();
    assert_eq!(seen, builders.iter().map(|builder| (*builder, missing)).collect());
}

/// Asserts that the events delivered in a time have no gap, but for those at its ragged ends.
#[track_caller]
fn assert_none_lost(record: &Record, from: Time, to: Time) {
    let middle = (from + (to - from) / 4)..(to - (to - from) / 4);
    let mut ids =
        record.delivered.iter().filter(|(_, event)| middle.contains(&event.at)).map(|(id, _)| *id);
    let (first, last) = (ids.next().unwrap(), ids.next_back().unwrap());
    assert_eq!((first..last).find(|id| !record.delivered.contains_key(id)), None);
}

#[test]
fn a_dead_nodes_share_moves_to_the_living_and_back_when_it_restarts() {
    for profile in PROFILES {
        for kind in [
            FaultKind::Crash,
            FaultKind::PowerLoss,
            FaultKind::Partition,
            FaultKind::OneWayPartition,
        ] {
            let cluster = Cluster::new(1, profile, 4);
            cluster.simulation.inject(Fault::new(kind, "n2").at(millis(10)).lasting(millis(30)));
            cluster.start(&paced());
            cluster.simulation.run_for(millis(80));
            let record = cluster.stop();
            assert_phase(&record, at(0), at(10), &[0, 1, 2, 3], &[]);
            assert_phase(&record, at(20), at(40), &[0, 1, 3], &[2]);
            assert_none_lost(&record, at(20), at(40));
            assert_phase(&record, at(60), Time::NEVER, &[0, 1, 2, 3], &[]);
            assert!(record.account().lost < 100, "{kind} on {profile}: {:?}", record.account());
            assert_eq!(record.errors, [""; 0]);
        }
    }
}

#[test]
fn a_dry_source_is_waited_for_once_and_then_named() {
    let cluster = Cluster::new(2, "sim", 3);
    cluster.start_node(0, &paced());
    cluster.start_node(1, &Habits { dry: at(10)..at(40), ..paced() });
    cluster.start_node(2, &paced());
    cluster.simulation.run_for(millis(70));
    let record = cluster.stop();
    let first_incomplete =
        record.delivered.values().find(|event| !event.missing.is_empty()).unwrap();
    assert!((at(12)..at(16)).contains(&first_incomplete.at), "{first_incomplete:?}");
    assert_phase(&record, at(20), at(40), &[0, 1, 2], &[1]);
    assert!(record.between(at(20), at(40)).count() > 800, "a deadline for each block is too slow");
    assert_phase(&record, at(50), Time::NEVER, &[0, 1, 2], &[]);
    assert_eq!(record.account().lost, 0);
}

#[test]
fn of_two_halves_neither_delivers_and_both_resume() {
    let cluster = Cluster::new(3, "sim", 4);
    for (node, peer) in [("n0", "n2"), ("n0", "n3"), ("n1", "n2"), ("n1", "n3")] {
        let cut = Fault::new(FaultKind::Partition, node).peer(peer);
        cluster.simulation.inject(cut.at(millis(10)).lasting(millis(20)));
    }
    cluster.start(&paced());
    cluster.simulation.run_for(millis(60));
    let record = cluster.stop();
    assert_phase(&record, at(16), at(30), &[], &[]);
    assert_phase(&record, at(45), Time::NEVER, &[0, 1, 2, 3], &[]);
    record.account();
}

#[test]
fn of_two_nodes_the_survivor_goes_on() {
    for (quorum, loses_half) in [(None, true), (Some(1), false)] {
        let mut cluster = Cluster::new(4, "sim", 2);
        cluster.config.quorum = quorum;
        cluster
            .simulation
            .inject(Fault::new(FaultKind::Crash, "n1").at(millis(5)).lasting(millis(30)));
        cluster.start(&paced());
        cluster.simulation.run_for(millis(60));
        let record = cluster.stop();
        assert_phase(&record, at(10), at(35), &[0], &[1]);
        assert_phase(&record, at(50), Time::NEVER, &[0, 1], &[]);
        let account = record.account();
        assert_eq!(account.lost > account.incomplete / 2, loses_half, "{account:?}");
    }
}

/// The source restarts at once, while some of its blocks wait at a builder that it cannot reach.
#[test]
fn a_restarted_source_repeats_no_block() {
    for seed in 0..20 {
        let cluster = Cluster::new(seed, "sim", 5);
        let cut = |peer| {
            Fault::new(FaultKind::Partition, "n0").peer(peer).at(millis(5)).lasting(millis(25))
        };
        for peer in ["n1", "n2", "n4"] {
            cluster.simulation.inject(cut(peer));
        }
        let crash =
            Fault::new(FaultKind::Crash, "n4").at(micros(4000 + 100 * seed)).lasting(micros(10));
        cluster.simulation.inject(crash);
        cluster.start(&paced());
        cluster.simulation.run_for(millis(60));
        let record = cluster.stop();
        assert_eq!(record.supplied_twice, 0);
        assert_phase(&record, at(50), Time::NEVER, &[0, 1, 2, 3, 4], &[]);
    }
}

/// Source 0 has all its events at once, and so is as far ahead of the others as it may be.
fn start_with_one_ahead(cluster: &Cluster) {
    let period = |rank| (rank > 0).then_some(micros(300));
    cluster.start_each(|rank| Habits { trigger_period: period(rank), ..Habits::default() });
}

#[test]
fn a_source_that_was_ahead_repeats_no_block_after_a_restart() {
    let cluster = Cluster::new(1, "sim", 5).with_sources(3);
    cluster.simulation.inject(Fault::new(FaultKind::Crash, "n0").at(millis(5)).lasting(micros(10)));
    start_with_one_ahead(&cluster);
    cluster.simulation.run_for(millis(60));
    let record = cluster.stop();
    assert_eq!(record.supplied_twice, 0);
    assert_phase(&record, at(50), at(60), &[3, 4], &[]);
}

#[test]
fn the_next_assigner_keeps_the_blocks_that_a_source_has_sent_ahead() {
    for seed in 0..6 {
        let cluster =
            Cluster::new(seed, "sim", 7).with_sources(3).with(|config| config.events(121));
        start_with_one_ahead(&cluster);
        cluster.simulation.run_for(micros(5000 + 700 * seed));
        cluster.control(3).retire();
        let account = cluster.wait().account();
        assert!(account.is_lossless() && account.built == 121, "seed {seed}: {account}");
    }
}

#[test]
fn a_node_without_a_quorum_gives_up_and_names_the_absent() {
    let mut cluster = Cluster::new(5, "sim", 3);
    cluster.config.quorum_timeout = millis(50);
    cluster.start_node(1, &paced());
    let errors = cluster.wait().errors.concat();
    assert!(errors.contains("rank 0: cannot connect to 10.0.0.1:7000"), "{errors}");
    assert!(errors.contains("rank 2: has not connected"), "{errors}");
}

/// One run with every kind of fault for 20 ms. Returns its trace hash and whether it cost events.
fn chaos_run(seed: u64) -> (u64, bool) {
    const FAULTY: Duration = millis(20);
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let nodes = random.random_range(2..=6);
    let mut cluster = Cluster::new(seed, &any_profile(&mut random), nodes);
    cluster.config.credits = random.random_range(1..=4);
    cluster.config.local_shortcut = random.random_bool(0.8);
    let chaos = Chaos::new(FAULTY).intensity(random.random_range(1..=2));
    let habits = if random.random() {
        // A detector never repeats an event, so any number of nodes may crash.
        cluster.simulation.unleash(chaos);
        Habits { trigger_period: Some(micros(50)), ..Habits::default() }
    } else {
        // A source that can replay relies on some node of each majority keeping its memory.
        let deaths = [FaultKind::Crash, FaultKind::PowerLoss];
        cluster.simulation.unleash(chaos.without(&deaths));
        let first = random.random_range(0..nodes);
        for mortal in (first..).take(if nodes == 2 { 0 } else { nodes / 2 }) {
            for _ in 0..random.random_range(0..=2) {
                let death =
                    Fault::new(deaths[random.random_range(0..2)], format!("n{}", mortal % nodes));
                let (start, length) =
                    (random.random_range(1..14_000), random.random_range(1..6000));
                cluster.simulation.inject(death.at(micros(start)).lasting(micros(length)));
            }
        }
        Habits { sink_time: micros(400), ..Habits::default() }
    };
    cluster.start(&habits);
    let check = || {
        cluster.simulation.run_for(millis(60));
        let record = cluster.stop();
        assert_eq!(record.errors, [""; 0]);
        assert_phase(&record, at(50), Time::NEVER, &Vec::from_iter(0..nodes), &[]);
        assert_none_lost(&record, at(50), at(60));
        assert_eq!(record.delivered.keys().last(), record.supplied.last().map(|(event, _)| event));
        record.account().built < record.account().total
    };
    let has_cost = catch_unwind(AssertUnwindSafe(check)).unwrap_or_else(|panic| {
        let (config, plan) = (&cluster.config, cluster.simulation.plan());
        eprintln!("replay with EVFAB_SEEDS={seed}..{}\n{config:?}\n{plan}", seed + 1);
        resume_unwind(panic)
    });
    (cluster.simulation.trace_hash(), has_cost)
}

/// `EVFAB_SEEDS=0..10000` makes it longer.
#[test]
fn under_random_faults_the_account_holds_and_building_resumes() {
    let seeds = crate::seeds(0..100);
    let costly = seeds.clone().filter(|seed| chaos_run(*seed).1).count();
    println!("faults cost events in {costly} of {} seeds", seeds.clone().count());
    assert!(costly >= seeds.count() / 3, "the faults are too mild to test anything");
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(chaos_run(7), chaos_run(7));
    assert_ne!(chaos_run(7).0, chaos_run(8).0);
}
