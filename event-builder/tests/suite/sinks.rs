//! Sinks that keep blocks, stall, or fail late.

use std::cell::RefCell;
use std::rc::Rc;

use evfab_api::prelude::*;
use evfab_api::{Access, SharedMemory, Time};
use evfab_event_builder::{
    Account, Assignment, Block, Config, Drive, Error, Generator, Node, Packer, Phase, Supply,
};
use evfab_sim::{Network, SimTransport};

use crate::cluster::{Cluster, Habits};
use crate::control::{Slow, start_keeping};
use crate::{micros, millis};

#[test]
fn a_sink_that_keeps_the_only_credit_counts_as_hung() {
    let host = evfab_sim::Simulation::new(1).add_node("host");
    let config = Config::new(vec![host.address(7000)]).credits(1).sink_timeout(millis(5));
    let (mut kept, source) = (Vec::new(), Generator::default());
    let mut node =
        Node::new(host.open(), &config, 0, source, move |block| kept.push(block)).unwrap();
    let result = node.run();
    assert!(
        matches!(&result, Err(Error::Sink(cause)) if cause.to_string().contains("kept a block")),
        "{result:?}"
    );
}

#[test]
fn a_sink_can_keep_blocks_until_it_has_enough_events_of_a_slow_trigger() {
    for sources in [0, 1] {
        let cluster =
            Cluster::with_defaults(1, "sim", 1 + sources).with(|config| config.events(3001));
        let cluster = if sources > 0 { cluster.with_sources(sources) } else { cluster };
        let tasks = Vec::from_iter((0..=sources).map(|rank| {
            let mut batch = Vec::new();
            cluster.spawn(
                rank,
                |_| Generator::default().events_per_second(200),
                move |block| {
                    batch.push(block);
                    if batch.iter().map(Block::event_count).sum::<usize>() >= 1200 {
                        batch.clear();
                    }
                },
            )
        }));
        cluster.simulation.run_for(millis(15_100));
        assert!(tasks.iter().all(|task| task.has_ended()));
        assert_eq!(cluster.control(sources).stats().events_built, 3001);
    }
}

#[test]
fn a_source_that_lacks_credit_for_its_last_fragments_is_not_taken_for_idle() {
    let cluster = Cluster::new(1, "sim", 4)
        .with_sources(3)
        .with(|config| config.block_events(100).credits(2));
    // Rank 0 spends a credit on its first events, while the others are not ready.
    let trigger =
        Habits { trigger_period: Some(micros(100)), triggers: Some(20), ..Habits::default() };
    cluster.start_node(0, &trigger);
    for rank in [1, 2] {
        cluster.start_node(
            rank,
            &Habits { dry: Time::ZERO..Time::ZERO + millis(2), ..trigger.clone() },
        );
    }
    let builder =
        cluster.spawn(3, |_| Generator::default(), Slow(millis(0), Time::ZERO + millis(50)));
    cluster.simulation.run_for(millis(60));
    cluster.control(3).stop();
    let (_, stats) = cluster.simulation.block_on(builder).unwrap();
    assert!(stats.events_built == 20 && stats.is_lossless(), "{stats:?}");
}

#[test]
fn bare_payloads_reach_a_slow_sink_on_their_own_node() {
    let cluster = Cluster::new(1, "sim", 2)
        .with(|config| config.assignment(Assignment::ByLoad).block_events(50).events(500));
    let card = |transport: &SimTransport| {
        let region = transport
            .register_shared(&SharedMemory::from(b"payload".to_vec()), Access::SEND)
            .unwrap();
        move |packer: &mut Packer| {
            packer.attach_payload(packer.next_event(), region.slice(0..7).unwrap()).unwrap();
            Supply::More
        }
    };
    let tasks = [0, 1].map(|rank| cluster.spawn(rank, card, Slow(micros(50), Time::ZERO)));
    cluster.simulation.run_for(millis(40));
    assert!(tasks.iter().all(|task| task.has_ended()));
    let account = Account::of(&[0, 1].map(|rank| cluster.control(rank).stats()));
    assert!(account.is_lossless() && account.built == 500, "{account}");
}

#[test]
fn a_block_that_fails_after_its_run_still_reaches_the_caller() {
    let cluster = Cluster::new(1, "sim", 1).with(|config| config.events(3));
    let kept = Rc::new(RefCell::new(None));
    let keeper = kept.clone();
    let sink = move |block| *keeper.borrow_mut() = Some(block);
    let node = Node::new(cluster.hosts[0].open(), &cluster.config, 0, Generator::default(), sink);
    let mut node = node.unwrap().keep_links();
    node.run().unwrap();
    kept.take().unwrap().fail("the disk is full");
    node.control().start_run(1);
    assert!(
        matches!(node.next_run(), Err(Error::Sink(cause)) if cause.to_string() == "the disk is full")
    );
    assert_eq!((node.stats().events_built, node.stats().losses.not_taken), (0, 3));
}

#[test]
fn what_a_limit_cuts_off_in_flight_shows_at_one_end() {
    for stop_at in (0..40).map(|step| micros(8000 + 100 * step)) {
        let cluster = Cluster::new(1, "sim", 2)
            .with_sources(1)
            .with(|config| config.liveness(millis(100)).fail_on_loss(true));
        cluster.simulation.set_network(Network::default().latency(micros(500)));
        cluster.start(&Habits { trigger_period: Some(micros(400)), ..Habits::default() });
        cluster.simulation.run_for(stop_at);
        cluster.control(1).stop_within(micros(100));
        let record = cluster.wait();
        assert_eq!(
            record.account().is_lossless(),
            record.errors.is_empty(),
            "{}",
            record.account()
        );
    }
}

#[test]
fn a_chosen_quorum_holds_when_sources_end() {
    for (quorum, incomplete) in [(4, 0), (3, 30)] {
        let cluster = Cluster::new(1, "sim", 4).with(|config| config.quorum(quorum));
        cluster.start_each(|rank| Habits {
            triggers: (rank < 2).then_some(30 + 30 * rank as u64),
            says_end: true,
            ..Habits::default()
        });
        let record = cluster.wait();
        assert_eq!((record.account().built, record.account().incomplete), (30, incomplete));
        assert_eq!(record.errors, [""; 0]);
    }
}

#[test]
fn a_node_that_still_drains_follows_a_close() {
    for (nodes, sources) in [(2, 1), (8, 2)] {
        let cluster = Cluster::new(1, "sim", nodes)
            .with_sources(sources)
            .with(|config| config.events(100).liveness(millis(4000)).deadline(millis(4000)));
        let (controls, runs) = start_keeping(&cluster, micros(300));
        let source = controls.borrow()[0].clone();
        source.start_run(1);
        while runs.borrow().iter().all(|life| life.rank != Some(0)) {
            cluster.simulation.run_for(micros(1));
        }
        assert!(runs.borrow().len() < nodes, "no builder is still draining");
        source.close();
        cluster.simulation.run_for(millis(20));
        assert!(controls.borrow().iter().all(|control| control.phase() == Phase::Closed));
    }
}

#[test]
fn a_watched_node_sleeps_while_it_waits_for_the_others() {
    let cluster = Cluster::new(1, "sim", 8).with_sources(2);
    let config =
        cluster.config.liveness(millis(4000)).deadline(millis(4000)).quorum_timeout(millis(500));
    let mut alone =
        Node::new(cluster.hosts[0].open(), &config, 0, Generator::default(), drop).unwrap();
    let _watcher = alone.control();
    assert!(alone.run().is_err() && alone.transport().counters().sleeps < 20);
}

#[test]
fn a_limit_ends_the_run_that_keeps_the_next_from_starting() {
    let cluster = Cluster::new(1, "sim", 1);
    let node = Node::new(
        cluster.hosts[0].open(),
        &cluster.config,
        0,
        Generator::default(),
        Slow(millis(0), Time::NEVER),
    );
    let mut node = node.unwrap().keep_links();
    let control = node.control();
    assert!(!cluster.simulation.block_on(node.run_until(Time::ZERO + millis(1))).unwrap());
    control.start_run(1);
    control.stop_within(millis(1));
    assert!(cluster.simulation.block_on(node.run_until(Time::ZERO + millis(3))).unwrap());
    assert_eq!(node.next_run().unwrap(), Some(1));
}
