//! Runs without faults: nothing may be lost or incomplete.

use std::cell::RefCell;
use std::rc::Rc;

use evfab_api::prelude::*;
use evfab_api::{Access, Ring, SharedMemory, Time};
use evfab_event_builder::{
    Block, Config, Drive, FragmentHeader, Generator, Integrity, Node, PackError, Packer, Role,
    Schedule, Sink, Source, Stats, Supply,
};
use evfab_sim::{SimTransport, Task};

use crate::cluster::{Cluster, Habits, PROFILES};
use crate::record::payload;
use crate::{micros, millis};

#[test]
fn every_event_is_built_once_by_the_node_that_the_schedule_names() {
    for profile in PROFILES {
        for (nodes, credits, local_shortcut) in
            [(1, 1, true), (1, 2, false), (2, 1, true), (3, 4, false), (9, 2, true)]
        {
            let mut cluster = Cluster::new(1, profile, nodes);
            cluster.config =
                cluster.config.clone().events(1000).credits(credits).local_shortcut(local_shortcut);
            cluster.start(&Habits::default());
            let record = cluster.wait();
            assert_eq!((record.account().built, record.account().total), (1000, 1000));
            assert!(
                record
                    .delivered
                    .iter()
                    .all(|(id, event)| event.builder == *id as usize / 3 % nodes)
            );
            for stats in &record.lives {
                assert!(stats.peers.iter().all(|peer| peer.failures == 0), "{profile}: {stats:?}");
                let sent: u64 = stats.peers.iter().map(|peer| peer.bytes_sent).sum();
                assert_eq!(stats.wire_bytes < sent, local_shortcut);
            }
        }
    }
}

#[test]
fn nodes_start_in_any_order_and_a_stop_ends_all_at_one_event() {
    for seed in 0..30 {
        let cluster = Cluster::new(seed, PROFILES[seed as usize % PROFILES.len()], 5);
        let trigger_period = (seed % 2 == 0).then_some(micros(170));
        for turn in 0..5 {
            let rank = (turn * (1 + seed as usize % 4) + seed as usize) % 5;
            cluster.start_node(
                rank,
                &Habits { trigger_period, sink_time: micros(100), ..Habits::default() },
            );
            cluster.simulation.run_for(if trigger_period.is_some() {
                micros(0)
            } else {
                millis(4)
            });
        }
        cluster.simulation.run_for(millis(10));
        let account = cluster.stop().account();
        assert!(account.built > 40 && account.built == account.total, "seed {seed}: {account:?}");
    }
}

#[test]
fn a_sink_far_slower_than_the_deadline_slows_the_sources_and_costs_nothing() {
    let cluster = Cluster::new(1, "sim", 4);
    (0..3).for_each(|rank| cluster.start_node(rank, &Habits::default()));
    cluster.start_node(3, &Habits { sink_time: millis(20), ..Habits::default() });
    for _ in 0..20 {
        cluster.simulation.run_for(millis(10));
        let record = cluster.record();
        let in_flight = record.supplied.last().unwrap().0 + 1 - record.delivered.len() as u64;
        assert!(in_flight <= (3 + 2) * 4 * 3, "{in_flight} events are more than the credits allow");
    }
    let record = cluster.stop();
    assert_eq!(record.account().built, record.account().total);
    let waited = |rank: usize| record.lives.iter().map(|life| life.peers[rank].stalled_for).sum();
    assert!(millis(600) < waited(3) && millis(600) > waited(0));
}

fn spawn<S: Source + 'static>(
    cluster: &Cluster,
    rank: usize,
    source: impl FnOnce(&SimTransport) -> S,
    sink: impl Sink + 'static,
) -> Task<Stats> {
    let task = cluster.spawn(rank, source, sink);
    cluster.hosts[rank].spawn(async move {
        let (result, stats) = task.await.unwrap();
        result.map(|()| stats).unwrap()
    })
}

#[test]
fn blocks_that_a_sink_keeps_hold_the_sources_back() {
    let mut cluster = Cluster::new(1, "sim", 2);
    cluster.config.events = Some(600);
    let kept = Rc::new(RefCell::new(Vec::new()));
    let keeper = kept.clone();
    let keeping = spawn(
        &cluster,
        0,
        |_| Generator::new(8, 0, 0),
        move |block| keeper.borrow_mut().push(block),
    );
    let dropping = spawn(&cluster, 1, |_| Generator::new(8, 0, 0), drop::<Block>);
    let mut blocks = 0;
    while !(keeping.has_ended() && dropping.has_ended()) {
        cluster.simulation.run_for(millis(10));
        assert!(kept.borrow().len() <= cluster.config.credits);
        blocks += kept.take().iter().filter(|block| block.is_whole()).count();
        assert!(cluster.simulation.now() < Time::ZERO + millis(400));
    }
    assert_eq!(blocks, 100);
}

/// A card's ring, with one payload byte of event 7 and the length of event 10 spoilt if `faulty`.
fn ring_source(transport: &SimTransport, faulty: bool) -> impl Source + use<> {
    let memory = SharedMemory::allocate(1000).unwrap();
    let region = transport.register_shared(&memory, Access::SEND).unwrap();
    let mut ring = Ring::new(region.slice(0..1000).unwrap(), 16).unwrap();
    move |packer: &mut Packer| {
        let mut bytes = Vec::new();
        for event in packer.next_event()..packer.next_event() + packer.wanted() {
            let mut payload = payload(event, packer.rank());
            let mut header = FragmentHeader::new(event, packer.rank(), &payload, true);
            match event {
                7 if faulty => payload[0] ^= 1,
                10 if faulty => header.len = 1 << 40,
                _ => {}
            }
            bytes.extend([&header.to_bytes()[..], &payload].concat());
        }
        let start = ring.taken_position() as usize;
        let Ok(parts) = ring.take(bytes.len()) else { return Supply::At(packer.now() + micros(5)) };
        for (at, byte) in (start..).zip(bytes) {
            memory.write_at(at % 1000, &[byte]).unwrap();
        }
        packer.attach(parts).unwrap();
        Supply::More
    }
}

#[test]
fn a_ring_is_sent_in_place_and_damage_in_it_is_pinned_on_its_source() {
    let mut cluster = Cluster::new(1, "sim", 2);
    cluster.config.events = Some(200);
    let corrupt = Rc::new(RefCell::new(Vec::new()));
    let tasks = [0, 1].map(|rank| {
        let corrupt = corrupt.clone();
        spawn(
            &cluster,
            rank,
            |transport| ring_source(transport, rank == 1),
            move |block: Block| {
                for event in block.events() {
                    assert!(
                        event
                            .fragments()
                            .all(|part| part.payload == payload(event.id(), part.source))
                    );
                    if event.integrity() != Integrity::Whole {
                        assert_eq!(
                            (event.integrity(), event.missing().collect()),
                            (Integrity::Corrupt, vec![1])
                        );
                        corrupt.borrow_mut().push(event.id());
                    }
                }
            },
        )
    });
    let [first, second] = tasks.map(|task| cluster.simulation.block_on(task).unwrap());
    corrupt.borrow_mut().sort_unstable();
    // A wrong header spoils the rest of its message, and casts doubt on the fragment before it.
    assert_eq!(*corrupt.borrow(), [7, 9, 10, 11]);
    assert_eq!(first.events_corrupt + second.events_corrupt, 4);
    assert_eq!(first.events_built + second.events_built, 196);
}

#[test]
fn a_schedule_of_ones_own_decides_the_builders() {
    struct AllToTheLast;
    impl Schedule for AllToTheLast {
        fn builder(&self, _: u64, _: usize, living: &[usize]) -> usize {
            living[living.len() - 1]
        }

        fn turn(&self, _: usize, builder: usize, _: usize) -> usize {
            builder
        }
    }
    let cluster = Cluster::new(1, "sim", 3);
    let config = cluster.config.clone().events(300).credits(1);
    let tasks = [0, 1, 2].map(|rank| {
        let node =
            Node::new(cluster.hosts[rank].open(), &config, rank, Generator::new(8, 0, 0), drop);
        let mut node = node.unwrap().schedule(AllToTheLast);
        cluster.hosts[rank]
            .spawn(async move { node.run_async().await.map(|()| node.stats().events_built) })
    });
    assert_eq!(tasks.map(|task| cluster.simulation.block_on(task).unwrap().unwrap()), [0, 0, 300]);
}

#[test]
fn the_generator_keeps_its_rate_and_lsebs_lengths() {
    let mut cluster = Cluster::new(1, "sim", 1);
    cluster.config = Config::new(cluster.config.addresses.clone()).events(6000);
    let lengths = Rc::new(RefCell::new(Vec::new()));
    let seen = lengths.clone();
    let task = spawn(
        &cluster,
        0,
        |_| Generator::default().events_per_second(1_000_000),
        move |block: Block| {
            let fragments = block.events().flat_map(|event| event.fragments());
            seen.borrow_mut()
                .extend(fragments.map(|fragment| fragment.payload.len() + FragmentHeader::SIZE));
        },
    );
    cluster.simulation.block_on(task);
    assert!((millis(6)..micros(6100)).contains(&(cluster.simulation.now() - Time::ZERO)));
    assert!(lengths.borrow().iter().all(|len| len % 32 == 0 && *len <= 240));
    // LSEB's messages of 600 have about 124 kB.
    assert!((123_000..125_000).contains(&(lengths.borrow().iter().sum::<usize>() / 10)));
}

#[test]
fn a_source_that_overfills_is_told_and_one_that_ends_gets_its_last_events_built() {
    let cluster = Cluster::new(1, "sim", 1);
    let source = |packer: &mut Packer| {
        assert_eq!(packer.push(&[0; 25]), Err(PackError::TooLong { len: 25, limit: 24 }));
        while packer.next_event() < 10 {
            if let Err(error) = packer.push(b"data") {
                assert_eq!(error, PackError::Full);
                return Supply::More;
            }
        }
        Supply::End
    };
    let stats = cluster.simulation.block_on(spawn(&cluster, 0, |_| source, drop::<Block>)).unwrap();
    assert_eq!(stats.events_built, 10);
}

#[test]
fn settings_out_of_range_are_named() {
    let cluster = Cluster::new(1, "sim", 2);
    let base = || cluster.config.clone();
    for (config, rank, cause) in [
        (base(), 2, "ranks 0 to 1"),
        (base().block_events(0), 0, "at least 1 event"),
        (base().max_fragment_size(23), 0, "24-byte header"),
        (base().block_events(usize::MAX), 0, "1 GiB"),
        (base().credits(0), 0, "0 credits"),
        (base().credits(127), 0, "receive depth of 128"),
        (base().quorum(3), 0, "quorum of 3"),
        (base().roles([Role::Both]), 0, "1 roles for 2 addresses"),
        (base().roles([Role::Source; 2]), 0, "one source and one builder"),
        (base().roles([Role::Source, Role::Builder]).sparse(1), 0, "rank 1 is sparse"),
        (base().fragment_size(2, 100), 0, "rank 2 has a size"),
        (base().fragment_size(1, 1 << 29), 0, "1 GiB"),
        (base().first_id(1 << 62), 0, "below 2^62"),
        (base().first_id(10).events(5), 0, "end before id 5"),
        (base().block_span(0), 0, "at least 1 id"),
        (base().flush_after(millis(0)), 0, "above zero"),
    ] {
        let error = Node::new(cluster.hosts[0].open(), &config, rank, Generator::default(), drop)
            .unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
