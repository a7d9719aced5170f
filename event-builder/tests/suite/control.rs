//! Stopping, retiring, failing, and one run after another.

use std::cell::RefCell;
use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

use evfab_api::{Time, Transport};
use evfab_event_builder::{
    Account, Assignment, Block, BoxError, Control, Drive, Error, Generator, Node, Packer, Phase,
    Sink, Stats, Supply,
};
use evfab_sim::{Fault, FaultKind};

use crate::cluster::{Cluster, Habits, PROFILES};
use crate::{micros, millis};

fn paced() -> Habits {
    Habits { sink_time: micros(200), ..Habits::default() }
}

#[test]
fn a_stop_builds_the_common_events_of_sources_that_wait_for_a_trigger() {
    for deadline in [millis(2000), Duration::from_secs(1_000_000)] {
        for (odd, built, incomplete) in [(101, 100, 1), (99, 99, 1), (100, 100, 0)] {
            let cluster =
                Cluster::with_defaults(1, "sim", 4).with(|config| config.deadline(deadline));
            cluster.start_each(|rank| Habits {
                triggers: Some(if rank == 2 { odd } else { 100 }),
                ..Habits::default()
            });
            cluster.simulation.run_for(millis(5));
            cluster.control(1).stop();
            cluster.time_to_end(if odd == 100 { micros(500) } else { millis(11) });
            let account = cluster.record().account();
            assert_eq!((account.built, account.incomplete, account.lost), (built, incomplete, 0));
        }
    }
}

#[test]
fn sources_that_have_ended_do_not_count_against_the_majority() {
    for ended in 1..4 {
        let cluster = Cluster::with_defaults(1, "sim", 4).with(|config| config.events(100_001));
        cluster.start_each(|rank| Habits {
            triggers: (rank < ended).then_some(1000),
            says_end: true,
            ..Habits::default()
        });
        cluster.time_to_end(millis(100));
        let account = cluster.record().account();
        assert_eq!((account.built, account.incomplete, account.lost), (1000, 99_001, 0));
    }
}

/// Takes a block every so often.
pub struct Slow(pub Duration, pub Time);

impl Sink for Slow {
    fn take(&mut self, _: Block) {
        self.1 = self.1 + self.0;
    }

    fn ready_at(&mut self, now: Time, _: &Waker) -> Time {
        self.1 = self.1.max(now);
        self.1
    }
}

#[test]
fn new_nodes_at_the_same_addresses_do_not_join_the_run_that_a_slow_sink_still_drains() {
    for seed in 0..24 {
        let cluster = Cluster::with_defaults(seed, PROFILES[seed as usize % PROFILES.len()], 4)
            .with(|config| config.events(12_001));
        let cluster = if seed % 8 < 4 { cluster } else { cluster.with_sources(2) };
        let tasks = [0, 1, 2, 3].map(|rank| {
            let (host, config) = (cluster.hosts[rank].clone(), cluster.config.clone());
            cluster.hosts[rank].spawn(async move {
                let mut runs = Vec::new();
                for _ in 0..2 {
                    let sink = Slow(
                        if rank as u64 == seed % 4 { millis(300) } else { millis(0) },
                        Time::ZERO,
                    );
                    let mut node =
                        Node::new(host.open(), &config, rank, Generator::default(), sink).unwrap();
                    node.run_async().await.unwrap();
                    runs.push(node.stats().clone());
                }
                runs
            })
        });
        let hosts = tasks.map(|task| cluster.simulation.block_on(task).unwrap());
        for run in 0..2 {
            let account = Account::of(hosts.iter().map(|runs| &runs[run]));
            assert!(account.is_lossless() && account.built == 12_001, "seed {seed}: {account}");
        }
    }
}

#[test]
fn a_stop_after_a_restart_does_not_wait_for_the_window() {
    let cluster = Cluster::with_defaults(1, "sim", 4);
    cluster
        .simulation
        .inject(Fault::new(FaultKind::Crash, "n2").at(millis(3000)).lasting(millis(1000)));
    for (rank, host) in cluster.hosts.iter().enumerate().skip(1) {
        let config = cluster.config.clone();
        host.boot(move |host| {
            let source = Generator::default().events_per_second(2000);
            let mut node = Node::new(host.open(), &config, rank, source, drop).unwrap();
            async move { node.run_async().await.unwrap() }
        });
    }
    let first = cluster.spawn(0, |_| Generator::default().events_per_second(2000), drop);
    cluster.simulation.run_for(millis(15_000));
    cluster.control(0).stop();
    let (result, stats) = cluster.simulation.block_on(first).unwrap();
    assert!(result.is_ok() && cluster.simulation.now() < Time::ZERO + millis(15_002));
    assert!((29_800..=30_001).contains(&stats.fragments_read), "{stats:?}");
}

#[test]
fn stop_within_ends_a_run_whose_sink_hangs_and_says_what_that_cost() {
    let cluster = Cluster::new(1, "sim", 3).with(|config| config.fail_on_loss(true));
    cluster.start_each(|rank| Habits {
        hangs_at: (rank == 1).then_some(Time::ZERO + millis(2)),
        ..paced()
    });
    cluster.simulation.run_for(millis(10));
    cluster.control(0).stop();
    cluster.simulation.run_for(millis(100));
    assert_eq!(cluster.control(1).phase(), Phase::Stopping);
    cluster.control(2).stop_within(millis(5));
    assert!(cluster.time_to_end(millis(6)) >= millis(5));
    let record = cluster.record();
    let losses = record.account().losses;
    assert!(losses.not_taken > 0 && losses.unsent > 0, "{losses}");
    assert!(
        record.errors.iter().any(|error| error.starts_with("1: the run lost data")
            && error.contains("not taken by their sink")),
        "{:?}",
        record.errors
    );
}

#[test]
fn a_sink_that_hangs_past_its_time_out_leaves_the_run_to_the_others() {
    for assignment in [Assignment::Fixed, Assignment::ByLoad] {
        let cluster = Cluster::new(1, "sim", 3)
            .with(|config| config.sink_timeout(millis(5)).events(1000).assignment(assignment));
        cluster
            .start_each(|rank| Habits { hangs_at: (rank == 0).then_some(Time::ZERO), ..paced() });
        let account = cluster.wait().account();
        assert!(account.built > 980 && account.built + account.lost == 1000, "{account}");
        assert_eq!(account.losses.not_taken, 3 * account.lost);
    }
}

#[test]
fn a_stop_without_a_majority_is_a_failure() {
    let cluster = Cluster::new(1, "sim", 4);
    for node in ["n2", "n3"] {
        cluster.simulation.inject(Fault::new(FaultKind::Crash, node).at(millis(5)));
    }
    cluster.start(&paced());
    cluster.simulation.run_for(millis(20));
    cluster.control(0).stop();
    cluster.time_to_end(millis(1));
    let record = cluster.record();
    assert!(
        record.errors.len() == 2
            && record.errors.iter().all(|error| error.contains("too few nodes")),
        "{:?}",
        record.errors
    );
    assert!(!record.account().is_lossless());
}

#[test]
fn builders_retire_one_by_one_without_loss_and_the_last_ends_the_run() {
    for (seed, assignment) in
        (0..12).zip([Assignment::Fixed, Assignment::ByLoad].into_iter().cycle())
    {
        let cluster = Cluster::new(seed, PROFILES[seed as usize % PROFILES.len()], 6)
            .with_sources(3)
            .with(|config| config.assignment(assignment));
        cluster.start(&if seed < 6 {
            paced()
        } else {
            Habits { trigger_period: Some(micros(300)), ..Habits::default() }
        });
        cluster.simulation.run_for(millis(5));
        for builder in 3..6 {
            assert_eq!(cluster.control(0).phase(), Phase::Running);
            cluster.control(builder).retire();
            cluster.simulation.run_for(millis(5));
            assert_eq!(cluster.control(builder).phase(), Phase::Closed);
        }
        let record = cluster.wait();
        assert!(
            record.account().is_lossless() && record.errors.is_empty(),
            "{} {:?}",
            record.account(),
            record.errors
        );
    }
}

#[test]
fn a_source_that_fails_has_its_events_built_and_its_error_returned() {
    let cluster = Cluster::new(1, "sim", 3).with(|config| config.events(100));
    let failing = |packer: &mut Packer| match packer.next_event() {
        50 => packer.fail(std::io::Error::other("the card is on fire")),
        _ => packer.push(b"ok").map_or(Supply::End, |()| Supply::More),
    };
    let tasks = [
        cluster.spawn(0, |_| failing, drop),
        cluster.spawn(1, |_| Generator::new(8, 0, 0), drop),
        cluster.spawn(2, |_| Generator::new(8, 0, 0), drop),
    ];
    let ends = tasks.map(|task| cluster.simulation.block_on(task).unwrap());
    let [(Err(Error::Source(cause)), _), (Ok(()), _), (Ok(()), _)] = &ends else {
        panic!("{ends:?}")
    };
    assert_eq!(
        cause.error().downcast_ref::<std::io::Error>().unwrap().to_string(),
        "the card is on fire"
    );
    let account = Account::of(ends.iter().map(|(_, stats)| stats));
    assert_eq!(account.to_string(), "50 built, 50 incomplete, 0 corrupt, 0 lost, of 100");
}

/// Fails at one step of its life, and counts the events that it has written.
struct Disk(&'static str, Rc<RefCell<u64>>);

impl Sink for Disk {
    fn start_run(&mut self, _: u64) -> Result<(), BoxError> {
        if self.0 == "open" { Err("cannot open".into()) } else { Ok(()) }
    }

    fn take(&mut self, block: Block) {
        if self.0 == "write" && block.ids().start > 50 {
            return block.fail("cannot write");
        }
        *self.1.borrow_mut() += block.event_count() as u64;
    }

    fn end_run(&mut self) -> Result<(), BoxError> {
        if self.0 == "close" { Err("cannot close".into()) } else { Ok(()) }
    }
}

#[test]
fn a_sink_that_fails_has_its_error_returned_and_the_other_builder_goes_on() {
    for step in ["open", "write", "close"] {
        let cluster = Cluster::new(1, "sim", 3).with_sources(1).with(|config| config.events(1000));
        let written = Rc::new(RefCell::new(0));
        let tasks = [(0, ""), (1, step), (2, "")].map(|(rank, step)| {
            cluster.spawn(rank, |_| Generator::new(8, 0, 0), Disk(step, written.clone()))
        });
        let ends = tasks.map(|task| cluster.simulation.block_on(task).unwrap());
        let [(Ok(()), _), (Err(error), _), (Ok(()), _)] = &ends else { panic!("{ends:?}") };
        assert_eq!(error.to_string(), format!("the sink failed: cannot {step}"));
        let account = Account::of(ends.iter().map(|(_, stats)| stats));
        assert_eq!(
            (account.built, account.total, account.losses.not_taken),
            (*written.borrow(), 1000, account.lost)
        );
        assert!(account.lost <= 12 && (step != "write" || account.lost > 0), "{account}");
    }
}

type Shared<T> = Rc<RefCell<Vec<T>>>;

/// Nodes that keep their links, and note the counts of each run.
pub fn start_keeping(
    cluster: &Cluster,
    time_per_rank: Duration,
) -> (Shared<Control>, Shared<Stats>) {
    let (controls, runs) = (Rc::new(RefCell::new(Vec::new())), Rc::new(RefCell::new(Vec::new())));
    for (rank, host) in cluster.hosts.iter().enumerate() {
        let (config, controls, runs) = (cluster.config.clone(), controls.clone(), runs.clone());
        host.boot(move |host| {
            let source = Generator::new(8, 0, 0).events_per_second(200_000);
            let sink = Slow(time_per_rank * rank as u32, Time::ZERO);
            let mut node =
                Node::new(host.open(), &config, rank, source, sink).unwrap().keep_links();
            controls.borrow_mut().push(node.control());
            let runs = runs.clone();
            async move {
                let mut channels = None;
                while node.next_run_async().await.unwrap().is_some() {
                    node.run_async().await.unwrap();
                    runs.borrow_mut().push(node.stats().clone());
                    let counters = node.transport().counters();
                    assert_eq!(
                        *channels.get_or_insert(counters.registered_bytes),
                        counters.registered_bytes
                    );
                }
            }
        });
    }
    cluster.simulation.run_for(micros(1));
    (controls, runs)
}

#[test]
fn a_thousand_runs_on_the_same_links_lose_nothing() {
    for (profile, sources) in PROFILES.into_iter().zip([3, 0, 1, 2]) {
        let cluster = Cluster::new(1, profile, 5)
            .with(|config| config.liveness(millis(100)).deadline(millis(100)));
        let cluster = if sources > 0 { cluster.with_sources(sources) } else { cluster };
        let (controls, runs) = start_keeping(&cluster, micros(10));
        cluster.simulation.run_for(millis(1));
        let mut built = 0;
        for number in 1..=1000 {
            let control = |turn: u64| controls.borrow()[(turn % 5) as usize].clone();
            control(number).start_run(number);
            cluster.simulation.run_for(micros(number * 37 % 400));
            control(number).stop();
            cluster.simulation.run_for(millis(1));
            let lives = runs.take();
            let account = Account::of(&lives);
            assert!(account.is_lossless(), "run {number}: {account}");
            assert!(lives.iter().all(|life| life.run_number == number
                && life.peers.iter().all(|peer| peer.failures == 0)));
            assert!(
                controls.borrow().iter().all(|control| control.phase() == Phase::BetweenRuns),
                "run {number}"
            );
            built += account.built;
        }
        assert!(built > 20_000, "{built}");
        controls.borrow()[2].close();
        cluster.simulation.run_for(millis(1));
        assert!(controls.borrow().iter().all(|control| control.phase() == Phase::Closed));
    }
}

#[test]
fn later_runs_go_on_without_a_dead_node_and_take_it_in_when_it_restarts() {
    let cluster = Cluster::new(1, "sim", 5).with_sources(3);
    cluster.simulation.inject(Fault::new(FaultKind::Crash, "n1").at(millis(5)).lasting(millis(20)));
    let (controls, runs) = start_keeping(&cluster, micros(10));
    let control = controls.borrow()[0].clone();
    for number in [10, 20, 30, 40] {
        control.start_run(number);
        cluster.simulation.run_for(millis(10));
    }
    control.close();
    cluster.simulation.run_for(millis(1));
    let account =
        |number| Account::of(runs.borrow().iter().filter(|life| life.run_number == number));
    assert!(
        account(20).built == 0 && account(20).incomplete > 1500 && account(20).lost == 0,
        "{}",
        account(20)
    );
    assert!(account(30).built > 500 && account(30).incomplete > 500, "{}", account(30));
    assert!(account(40).is_lossless() && account(40).built > 1500, "{}", account(40));
}

#[test]
fn a_run_that_cannot_start_says_why() {
    let cluster = Cluster::new(1, "sim", 1).with(|config| config.events(5));
    let new = || {
        Node::new(cluster.hosts[0].open(), &cluster.config, 0, Generator::default(), drop).unwrap()
    };
    let mut node = new().keep_links();
    node.start_run(7).unwrap();
    assert!(node.start_run(8).unwrap_err().to_string().contains("run 7 has not ended"));
    node.run().unwrap();
    assert!(node.start_run(7).unwrap_err().to_string().contains("above the last, 7"));
    drop(node);
    let mut node = new();
    node.run().unwrap();
    assert!(node.start_run(1).unwrap_err().to_string().contains("keep_links"));
}
