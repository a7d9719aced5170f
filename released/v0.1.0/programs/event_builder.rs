//! An experiment's event builder, with its own source, sink, schedule and driver.

use std::task::Waker;
use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{Address, Pool, Time};
use evfab_event_builder::lseb::LsebNode;
use evfab_event_builder::{
    Account, Block, Config, Drive, Error, Fragment, FragmentHeader, Generator, Integrity,
    LinearShift, Node, PackError, Packer, PeerStats, Progress, Schedule, Sink, Source, Stats,
    Supply,
};
use evfab_sim::{Fault, FaultKind, Simulation};

use super::Outcome;

const EVENTS: u64 = 3000;

fn energy(event: u64, source: usize) -> [u8; 8] {
    (event * 10 + source as u64).to_le_bytes()
}

#[derive(Default)]
struct Calorimeter {
    next_trigger: Time,
}

impl Source for Calorimeter {
    fn fill(&mut self, packer: &mut Packer) -> Supply {
        while !packer.is_full() {
            if packer.now() < self.next_trigger {
                return Supply::At(self.next_trigger);
            }
            self.next_trigger = packer.now() + Duration::from_micros(10);
            packer.push(&energy(packer.next_event(), packer.rank())).unwrap();
        }
        Supply::More
    }
}

/// Hands over blocks that are already packed.
struct Card(Pool);

impl Source for Card {
    fn fill(&mut self, packer: &mut Packer) -> Supply {
        let mut block = self.0.take().unwrap();
        for event in packer.next_event()..packer.next_event() + packer.wanted() {
            let payload = energy(event, packer.rank());
            let header =
                FragmentHeader::new(event, packer.rank(), &payload, packer.has_checksums());
            bytes::BufMut::put_slice(&mut block, &[&header.to_bytes()[..], &payload].concat());
        }
        packer.attach(block).unwrap();
        Supply::More
    }

    fn can_replay(&self) -> bool {
        false
    }
}

/// Counts whole, incomplete and corrupt events.
#[derive(Default)]
struct Analysis([u64; 3]);

impl Sink for Analysis {
    fn take(&mut self, block: Block) {
        assert!(block.events().map(|event| event.id()).eq(block.ids()));
        assert!(
            block
                .messages()
                .all(|(source, bytes)| source < 3 && bytes.len() >= FragmentHeader::SIZE)
        );
        for event in block.events() {
            for Fragment { source, payload, .. } in event.fragments() {
                assert_eq!(payload, energy(event.id(), source));
            }
            assert_eq!(event.fragments().count() + event.missing().count(), 3);
            assert!(!block.is_whole() || event.integrity() == Integrity::Whole);
            self.0[match event.integrity() {
                Integrity::Whole => 0,
                Integrity::Incomplete => 1,
                Integrity::Corrupt => 2,
            }] += 1;
        }
    }
}

/// Takes nothing in the first millisecond.
struct SlowStart(Analysis);

impl Sink for SlowStart {
    fn take(&mut self, block: Block) {
        self.0.take(block)
    }

    fn ready_at(&mut self, now: Time, _: &Waker) -> Time {
        now.max(Time::from_nanos(1_000_000))
    }
}

/// Serves the builders in the order of their ranks.
struct InOrder;

impl Schedule for InOrder {
    fn builder(&self, block: u64, nodes: usize, living: &[usize]) -> usize {
        LinearShift.builder(block, nodes, living)
    }

    fn turn(&self, _source: usize, builder: usize, _nodes: usize) -> usize {
        builder
    }
}

/// Counts the steps that did something.
struct Watched<D>(D, u64);

impl<D: Drive> Drive for Watched<D> {
    type Transport = D::Transport;

    fn transport(&self) -> &D::Transport {
        self.0.transport()
    }
    fn step(&mut self) -> Result<Progress, Error> {
        let progress = self.0.step()?;
        self.1 += match progress {
            Progress::Busy => 1,
            Progress::Idle | Progress::Finished => 0,
        };
        Ok(progress)
    }
    fn stop(&mut self) {
        self.0.stop()
    }
    fn joined_at(&self) -> Option<Time> {
        self.0.joined_at()
    }
    fn stats(&self) -> &Stats {
        self.0.stats()
    }
}

fn config(addresses: Vec<Address>) -> Config {
    Config::new(addresses).block_events(100).max_fragment_size(32).credits(4)
}

fn site(simulation: &Simulation) -> ([evfab_sim::Node; 3], Config) {
    let hosts = ["a", "b", "c"].map(|name| simulation.add_node(name));
    let config = config(hosts.iter().map(|host| host.address(7000)).collect());
    (hosts, config)
}

fn finish(host: &evfab_sim::Node, mut node: impl Drive + 'static) -> evfab_sim::Task<Stats> {
    host.spawn(async move {
        node.run_async().await.unwrap();
        node.stats().clone()
    })
}

#[test]
fn three_kinds_of_source_build_every_event() -> Outcome {
    let simulation = Simulation::new(1);
    let (hosts, config) = site(&simulation);
    let config = config.checksums(true).events(EVENTS).run_id(5);
    let closure = |packer: &mut Packer| {
        let (payload, limit) = (energy(packer.next_event(), packer.rank()), packer.max_payload());
        let _: &Waker = packer.waker();
        assert_eq!(packer.push(&[0; 99]), Err(PackError::TooLong { len: 99, limit }));
        packer.push_with(8, |space| space.copy_from_slice(&payload)).unwrap();
        Supply::More
    };
    let b = Node::new(hosts[1].open(), &config, 1, closure, SlowStart(Analysis::default()))?;
    let transport = hosts[2].open();
    let (card, acceptor) =
        (Card(transport.pool(64, 3200)?), transport.listen(&config.addresses[2], 0)?);
    let c = Node::with_acceptor(transport, acceptor, &config, 2, card, |block: Block| {
        assert!(block.is_whole())
    })?;
    let tasks = [finish(&hosts[1], b.schedule(InOrder)), finish(&hosts[2], c.schedule(InOrder))];
    let a = Node::new(hosts[0].open(), &config, 0, Calorimeter::default(), Analysis::default())?;
    let mut a = Watched(a.schedule(InOrder), 0);
    a.run()?;
    assert!(a.1 > 0 && a.joined_at().is_some() && a.0.source_mut().next_trigger > Time::ZERO);
    assert_eq!(a.0.sink_mut().0, [EVENTS / 3, 0, 0]);

    let [b, c] = tasks.map(|task| simulation.block_on(task).unwrap());
    let Account { total, built, incomplete, corrupt, lost, .. } = Account::of([a.stats(), &b, &c]);
    assert_eq!([total, built, incomplete, corrupt, lost], [EVENTS, EVENTS, 0, 0, 0]);
    assert_eq!(
        [b.events_incomplete, b.events_corrupt, b.messages_dropped, b.messages_unsent],
        [0u64; 4]
    );
    assert!(b.events_built == EVENTS / 3 && b.events_read == Some(0..EVENTS) && b.wire_bytes > 0);
    let PeerStats { is_up, failures, bytes_sent, bytes_received, stalls, stalled_for, .. } =
        b.peers[0];
    let _: (bool, u64, Duration) = (is_up, stalls, stalled_for);
    assert_eq!((failures, bytes_sent, bytes_received), (0, EVENTS / 3 * 32, EVENTS / 3 * 32));
    Ok(())
}

#[test]
fn the_run_outlives_a_crash() {
    let simulation = Simulation::new(1);
    let (hosts, config) = site(&simulation);
    let config = config.events(2 * EVENTS);
    simulation.inject(Fault::new(FaultKind::Crash, "c").at(Duration::from_millis(30)));
    let tasks = [0, 1, 2].map(|rank| {
        let node = Node::new(
            hosts[rank].open(),
            &config,
            rank,
            Calorimeter::default(),
            Analysis::default(),
        );
        finish(&hosts[rank], node.unwrap())
    });
    let stats: Vec<_> = tasks.into_iter().filter_map(|task| simulation.block_on(task)).collect();
    let account = Account::of(&stats);
    assert!(
        stats.len() == 2 && account.built > 0 && account.incomplete > 0 && account.corrupt == 0
    );
}

#[test]
fn a_generator_feeds_nodes_of_lseb_until_they_stop() -> Outcome {
    let simulation = Simulation::new(1);
    let (hosts, config) = site(&simulation);
    let tasks = [0, 1, 2].map(|rank| {
        let source = Generator::new(8, 0, 1).events_per_second(100_000);
        let mut node =
            LsebNode::new(hosts[rank].open(), &config, rank, source, |_: Block| {}).unwrap();
        hosts[rank].spawn(async move {
            while node.stats().events_built < 200 {
                assert!(
                    !node
                        .run_until(node.transport().now() + Duration::from_millis(1))
                        .await
                        .unwrap()
                );
            }
            node
        })
    });
    for mut node in tasks.map(|task| simulation.block_on(task).unwrap()) {
        node.stop();
        assert_eq!(node.stats().events_corrupt, 0);
    }
    Ok(())
}

#[test]
fn settings_are_checked_and_errors_name_their_kind() -> Outcome {
    let simulation = Simulation::new(1);
    let (hosts, config) = site(&simulation);
    let second = Duration::from_secs(1);
    let config = config
        .liveness(second)
        .deadline(second)
        .quorum_timeout(second)
        .quorum(3)
        .local_shortcut(false);
    config.check()?;
    assert!(config.bytes_per_node() > 0u64);
    let Config {
        run_id,
        block_events,
        max_fragment_size,
        credits,
        checksums,
        events,
        liveness,
        deadline,
        quorum_timeout,
        quorum,
        local_shortcut,
        ..
    } = config.clone();
    assert_eq!(
        (run_id, [block_events, max_fragment_size, credits], events),
        (0u64, [100usize, 32, 4], None::<u64>)
    );
    assert_eq!(
        ([liveness, deadline, quorum_timeout], quorum, checksums, local_shortcut),
        ([second; 3], Some(3), false, false)
    );
    assert!(matches!(config.clone().block_events(0).check(), Err(Error::Config(_))));

    let node = |rank: usize, config: &Config| {
        Node::new(hosts[rank].open(), config, rank, |_: &mut Packer| Supply::End, |_: Block| {})
    };
    let mut first = node(0, &config)?;
    assert!(matches!(node(0, &config), Err(Error::Transport(_))));
    let first = hosts[0].spawn(async move { first.run_async().await });
    assert!(matches!(
        node(1, &config.run_id(1))?.run(),
        Err(Error::Refused { rank: 0, refusal: _, .. })
    ));
    let Some(Err(Error::TooFewNodes { waited, absent, .. })) = simulation.block_on(first) else {
        panic!()
    };
    assert!(waited >= second && absent.iter().any(|(rank, _)| *rank == 2));
    let _ = (
        Error::LsebRunEnded(String::new()),
        Supply::JumpTo(1),
        PackError::Full,
        PackError::Misplaced,
    );
    Ok(())
}
