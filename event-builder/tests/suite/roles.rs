//! Sources that feed other nodes, builders that differ in speed, and sources that differ in size.

use evfab_api::Time;
use evfab_event_builder::{Assignment, Drive, Error, Generator, LinearShift, Node, Role, Schedule};
use evfab_sim::{Fault, FaultKind};

use crate::cluster::{Cluster, Habits, PROFILES};
use crate::{micros, millis};

#[test]
fn twenty_three_sources_feed_five_builders() {
    for (profile, assignment) in PROFILES.into_iter().zip([
        Assignment::ByLoad,
        Assignment::Fixed,
        Assignment::ByLoad,
        Assignment::ByLoad,
    ]) {
        let cluster = Cluster::new(1, profile, 28)
            .with_sources(23)
            .with(|config| config.events(1001).assignment(assignment));
        cluster.start(&Habits::default());
        let record = cluster.wait();
        assert!(record.account().is_lossless() && record.account().built == 1001);
        for life in &record.lives {
            let is_source = life.rank < Some(23);
            assert!(is_source || life.events_built > 100, "{life:?}");
            assert_eq!(life.fragments_read, if is_source { 1001 } else { 0 });
        }
    }
}

#[test]
fn sources_have_no_links_to_each_other() {
    let cluster = Cluster::new(1, "sim", 5).with_sources(3);
    cluster.start(&Habits { sink_time: micros(100), ..Habits::default() });
    cluster.simulation.run_for(millis(3));
    let links = |rank| {
        cluster.control(rank).stats().peers.iter().map(|peer| peer.is_up).collect::<Vec<_>>()
    };
    assert_eq!([links(1), links(3)], [[false, true, false, true, true], [true; 5]]);
}

/// The share of what the sinks could take that 7 builders took in 100 ms, with the time to stop.
fn share_of_capacity(roles: &[Role], odd_rank: usize, odd: &Habits, odd_speed: f64) -> f64 {
    let cluster = Cluster::new(1, "sim:verbs", roles.len()).with(|config| {
        config.roles(roles.iter().copied()).credits(20).liveness(millis(50)).deadline(millis(50))
    });
    let usual = Habits { sink_time: micros(100), ..Habits::default() };
    cluster.start_each(|rank| if rank == odd_rank { odd.clone() } else { usual.clone() });
    cluster.simulation.run_for(millis(100));
    cluster.control(0).stop_within(millis(5));
    let record = cluster.wait();
    let (account, last) = (record.account(), record.delivered.values().map(|event| event.at).max());
    assert_eq!(account.incomplete, 0);
    // What is lost was at the sink that hangs.
    assert_eq!(account.losses.total(), account.losses.not_taken);
    assert!(if odd.hangs_at.is_some() {
        (1..=60).contains(&account.lost)
    } else {
        account.lost == 0
    });
    let blocks = (last.unwrap() - Time::ZERO).div_duration_f64(usual.sink_time) * (6.0 + odd_speed);
    account.built as f64 / 3.0 / blocks
}

#[test]
fn a_slow_or_hung_builder_costs_only_its_own_share() {
    let apart = [[Role::Builder; 7].as_slice(), &[Role::Source; 3]].concat();
    let usual = Habits { sink_time: micros(100), ..Habits::default() };
    for roles in [&apart[..], &[Role::Both; 7]] {
        // Rank 0 is also the one that assigns.
        for rank in [0, 4] {
            for (habits, speed) in [
                (Habits { sink_time: millis(1), ..usual.clone() }, 0.1),
                (Habits { hangs_at: Some(Time::ZERO), ..usual.clone() }, 0.0),
                (Habits { hangs_at: Some(Time::ZERO + millis(50)), ..usual.clone() }, 0.5),
            ] {
                let share = share_of_capacity(roles, rank, &habits, speed);
                println!("{} nodes, rank {rank} at speed {speed}: {share:.3}", roles.len());
                assert!((0.95..1.01).contains(&share), "{share} with rank {rank} at {speed}");
            }
        }
    }
}

#[test]
fn a_hung_builder_does_not_stop_a_slow_trigger() {
    let cluster = Cluster::with_defaults(1, "sim", 6).with_sources(3);
    let usual = Habits { trigger_period: Some(millis(5)), ..Habits::default() };
    cluster
        .start_each(|rank| Habits { hangs_at: (rank == 4).then_some(Time::ZERO), ..usual.clone() });
    cluster.simulation.run_for(millis(60_000));
    cluster.control(0).stop_within(millis(100));
    let account = cluster.wait().account();
    assert!(account.total > 11_990 && account.lost == 1200 && account.incomplete == 0, "{account}");
}

#[test]
fn the_next_builder_assigns_when_the_first_dies_and_hands_back() {
    for kind in [FaultKind::Crash, FaultKind::PowerLoss, FaultKind::Partition] {
        let cluster = Cluster::new(1, "sim:tcp", 6).with_sources(3);
        cluster.simulation.inject(Fault::new(kind, "n3").at(millis(10)).lasting(millis(20)));
        cluster.start(&Habits { sink_time: micros(200), ..Habits::default() });
        cluster.simulation.run_for(millis(60));
        let record = cluster.stop();
        let built = |builder, from, to| {
            let events = record.between(Time::ZERO + millis(from), Time::ZERO + millis(to));
            events.filter(|event| event.builder == builder && event.missing.is_empty()).count()
        };
        assert!(
            built(4, 15, 30) > 200 && built(5, 15, 30) > 200 && built(3, 45, 60) > 200,
            "{kind}"
        );
        let account = record.account();
        assert!(account.total - account.built <= 3 * 3 * 3, "{kind}: {account}");
    }
}

#[test]
fn a_builders_memory_follows_the_sum_of_the_sizes() {
    let cluster = Cluster::with_defaults(1, "sim", 103).with_sources(100);
    let (even, uneven) = (cluster.config.clone(), cluster.config.fragment_size(7, 50_024));
    assert!(uneven.bytes_of(100) <= 4 * even.bytes_of(100));
    assert_eq!(uneven.bytes_of(8), even.bytes_of(8));
    assert_eq!(uneven.bytes_per_node(), uneven.bytes_of(7).max(uneven.bytes_of(100)));
}

#[test]
fn a_node_registers_the_bytes_that_the_settings_say() {
    let cluster = Cluster::new(1, "sim", 3).with(|config| {
        config
            .roles([Role::Source, Role::Both, Role::Builder])
            .fragment_size(0, 5000)
            .local_shortcut(false)
    });
    for rank in 0..3 {
        let node = Node::new(
            cluster.hosts[rank].open(),
            &cluster.config,
            rank,
            Generator::default(),
            drop,
        )
        .unwrap();
        let registered = evfab_api::Transport::counters(node.transport()).registered_bytes;
        let stated = cluster.config.bytes_of(rank);
        assert!((stated..stated + 8192).contains(&registered), "{registered} and {stated}");
    }
}

struct Backwards;

impl Schedule for Backwards {
    fn builder(&self, block: u64, nodes: usize, living: &[usize]) -> usize {
        living[living.len() - 1 - block as usize % nodes % living.len()]
    }

    fn turn(&self, source: usize, builder: usize, nodes: usize) -> usize {
        LinearShift.turn(source, builder, nodes)
    }
}

#[test]
fn a_node_that_differs_is_refused_with_the_name_of_the_setting() {
    let base = Cluster::new(1, "sim", 4).config.events(100).quorum_timeout(millis(20));
    for (odd, setting) in [
        (base.clone(), "schedule"),
        (base.clone().assignment(Assignment::ByLoad), "assignment"),
        (base.clone().roles([Role::Both, Role::Both, Role::Both, Role::Source]), "roles"),
        (base.clone().fragment_size(0, 100), "sizes"),
        (base.clone().sparse(3), "sparse"),
        (base.clone().first_id(5), "first id is 0 and this node's is 5"),
        (base.clone().block_span(5), "ids in a block"),
        (base.clone().events(100 + (1 << 32)), "number of events"),
    ] {
        let cluster = Cluster::new(1, "sim", 4).with(|_| base.clone());
        (0..3).for_each(|rank| cluster.start_node(rank, &Habits::default()));
        let node = Node::new(cluster.hosts[3].open(), &odd, 3, Generator::default(), drop).unwrap();
        let mut node = if setting == "schedule" { node.schedule(Backwards) } else { node };
        let error = node.run().unwrap_err();
        assert!(
            matches!(error, Error::Refused { .. }) && error.to_string().contains(setting),
            "{error}"
        );
        let record = cluster.wait();
        assert!(record.delivered.is_empty() && record.errors.len() == 3);
        assert!(
            record.errors.concat().contains(setting.split(" is ").next().unwrap()),
            "{:?}",
            record.errors
        );
    }
}

#[test]
fn a_source_names_the_source_that_its_builders_wait_for() {
    let cluster = Cluster::new(1, "sim", 3).with_sources(2);
    let patient = cluster.config.clone().quorum_timeout(millis(50));
    let cluster = cluster.with(|_| patient.clone());
    cluster.start_node(2, &Habits::default());
    let config = patient.quorum_timeout(millis(10));
    let mut node =
        Node::source_only(cluster.hosts[0].open(), &config, 0, Generator::default()).unwrap();
    let error = node.run().unwrap_err().to_string();
    assert!(error.contains("rank 2: it waits for rank 1"), "{error}");
    let error = Node::builder_only(cluster.hosts[1].open(), &config, 1, drop).unwrap_err();
    assert_eq!(error.to_string(), "rank 1 has the role Source, and not Builder");
}

#[test]
fn a_source_does_not_take_a_builder_that_gave_up_for_one_of_an_earlier_run() {
    let errors = |seed| {
        let cluster = Cluster::new(seed, "sim", 3)
            .with_sources(2)
            .with(|config| config.quorum(2).quorum_timeout(millis(20)));
        cluster.start(&Habits { trigger_period: Some(micros(300)), ..Habits::default() });
        cluster.simulation.run_for(millis(5));
        cluster.hosts[1].crash();
        cluster.simulation.run_for(millis(200));
        cluster.record().errors.concat()
    };
    let errors: String = (0..10).map(errors).collect();
    assert!(errors.contains("rank 2: it has left the run"), "{errors}");
    assert!(!errors.contains("the run before"), "{errors}");
}
