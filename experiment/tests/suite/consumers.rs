//! Workers and monitors, on threads that stand for their processes.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use evfab_event_builder::{Account, Config, Drive, Error, Generator, Node, Sink};
use evfab_experiment::consumers::{Monitor, Next, Publisher, TakenBlock, Worker};

use crate::detector::{self, events_of, on_tcp, simulate};
use crate::files::{damaging_source, events_with_damage};
use crate::{PATIENCE, assert_has, name};

fn publisher(name: &str) -> impl Fn(&Config, usize) -> Box<dyn Sink> {
    move |config, rank| Box::new(Publisher::new(name, config, rank).unwrap().lockstep(PATIENCE))
}

fn worker(name: &str) -> Worker {
    Worker::connect(name, PATIENCE).unwrap()
}

/// The line of `/proc/self/maps` that has the block's first message.
fn mapping_of(block: &TakenBlock) -> String {
    let address = block.messages().next().unwrap().1.as_ptr().addr();
    let holds = |line: &&str| {
        let mut ends = line.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16).unwrap());
        (ends.next().unwrap()..ends.next().unwrap()).contains(&address)
    };
    std::fs::read_to_string("/proc/self/maps").unwrap().lines().find(holds).unwrap().into()
}

#[test]
fn workers_get_each_event_of_two_builders_once_in_the_builders_own_memory() {
    let name = name("once");
    let mut events = thread::scope(|scope| {
        let take_all = || {
            let blocks = worker(&name).map(Result::unwrap);
            let blocks = blocks.inspect(|block| {
                assert!(mapping_of(block).contains("r--s") && block.builder() >= 3)
            });
            blocks.flat_map(|block| events_of(&block)).collect::<Vec<_>>()
        };
        let workers = [scope.spawn(take_all), scope.spawn(take_all)];
        let outcome =
            simulate(detector::config(2), |rank, _| detector::source(rank, 5003), publisher(&name));
        assert!(outcome.errors.is_empty() && outcome.account.lost == 0);
        workers.map(|worker| worker.join().unwrap()).concat()
    });
    events.sort_by_key(|event| event.0);
    assert_eq!(events, detector::events(5003));
}

#[test]
fn a_block_with_a_damaged_fragment_reaches_its_worker_without_it() {
    let name = name("damaged");
    thread::scope(|scope| {
        let events = scope.spawn(|| {
            worker(&name).flat_map(|block| events_of(&block.unwrap())).collect::<Vec<_>>()
        });
        simulate(detector::plain_config(1, 1).checksums(true), damaging_source, publisher(&name));
        assert_eq!(events.join().unwrap(), events_with_damage());
    });
}

#[test]
fn blocks_that_are_abandoned_or_dropped_by_a_panic_are_lost_and_the_run_goes_on() {
    let (name, Some((transport, config))) = (name("abandoned"), on_tcp()) else { return };
    let config = config.block_events(10).events(1003);
    let mut node = Node::new(
        transport,
        &config,
        0,
        Generator::default(),
        Publisher::new(&name, &config, 0).unwrap(),
    )
    .unwrap();
    let events = thread::spawn(move || {
        let mut first = worker(&name);
        first.next().unwrap().unwrap().abandon();
        let held = first.next().unwrap().unwrap();
        // It leaves with further blocks on offer, and with one that it still holds.
        drop(first);
        let rest = worker(&name);
        let fail = move || {
            let _held = held;
            std::panic::resume_unwind(Box::new(()))
        };
        assert!(thread::spawn(fail).join().is_err());
        rest.map(|block| block.unwrap().event_count()).sum::<usize>()
    });
    node.run().unwrap();
    let (account, stats) = (Account::of([node.stats()]), node.stats().clone());
    drop(node);
    assert_eq!(
        (account.built, account.lost, account.losses.abandoned, stats.events_abandoned),
        (983, 20, 20, 20)
    );
    assert_eq!((events.join().unwrap(), stats.settled().built), (983, 983));
}

#[test]
fn a_worker_that_hangs_costs_its_one_block_whose_bytes_never_change() {
    let (name, Some((transport, config))) = (name("hung"), on_tcp()) else { return };
    let config =
        config.block_events(10).events(5003).checksums(true).sink_timeout(Duration::from_secs(2));
    let sink = Publisher::new(&name, &config, 0).unwrap();
    let (mut hung, (held, holding)) = (worker(&name), mpsc::channel());
    let mut node =
        Node::new(transport, &config, 0, Generator::default(), sink).unwrap().keep_links();
    let others = thread::spawn(move || {
        let block = hung.next().unwrap().unwrap();
        held.send((events_of(&block), block, hung)).unwrap();
        worker(&name).map(|block| block.unwrap().event_count()).sum::<usize>()
    });
    node.run().unwrap();
    assert_eq!((node.stats().events_built, node.stats().events_abandoned), (4993, 10));
    drop(node);
    let (events, block, _hung) = holding.recv().unwrap();
    assert_eq!((others.join().unwrap(), events_of(&block)), (4993, events));
}

#[test]
fn a_monitor_gets_copies_and_a_run_waits_for_none_that_hangs() {
    let (name, Some((transport, config))) = (name("monitor"), on_tcp()) else { return };
    let sink = Publisher::new(&name, &config, 0).unwrap().samples_only();
    let mut node = Node::new(transport, &config, 0, Generator::default(), sink).unwrap();
    let control = node.control();
    let watcher = thread::spawn(move || {
        assert_has(worker(&name).next().unwrap().unwrap_err(), "serves only monitors");
        let mut monitor = Monitor::connect(&name, PATIENCE).unwrap();
        let samples: Vec<_> = monitor.by_ref().take(3).map(Result::unwrap).collect();
        assert!(
            samples.is_sorted_by(|a, b| a.ids().end <= b.ids().start)
                && samples.iter().all(|block| block.is_whole())
        );
        // It asks for one more, and holds all without looking again.
        monitor.next_within(Duration::ZERO).unwrap();
        let enough = control.stats().events_built + 100 * 600;
        while control.stats().events_built < enough {
            thread::sleep(Duration::from_millis(1));
        }
        control.stop();
        monitor
    });
    node.run().unwrap();
    assert!(node.stats().is_lossless());
    drop(node);
    let mut monitor = watcher.join().unwrap();
    assert!(
        monitor.by_ref().all(|sample| sample.is_ok())
            && matches!(monitor.next_within(PATIENCE), Ok(Next::End))
    );
}

#[test]
fn a_name_that_is_wrong_taken_or_unknown_is_refused_and_is_free_again_after_a_drop() {
    let (name, config) = (name("names"), detector::config(2));
    assert_has(Publisher::new("a/b", &config, 3).unwrap_err(), "is no name");
    assert_has(
        Worker::connect(&name, Duration::ZERO).unwrap_err(),
        "no builder on this host offered",
    );
    for _ in 0..20 {
        let _first = Publisher::new(&name, &config, 3).unwrap();
        assert_has(Publisher::new(&name, &config, 3).unwrap_err(), "a builder of rank 3 publishes");
    }
}

#[test]
fn a_publisher_that_was_not_asked_for_memory_fails_and_says_why() {
    let (name, Some((transport, config))) = (name("wrapped"), on_tcp()) else { return };
    let mut publisher = Publisher::new(&name, &config, 0).unwrap().lockstep(PATIENCE);
    let _worker = worker(&name);
    let mut node =
        Node::new(transport, &config, 0, Generator::default(), move |block| publisher.take(block))
            .unwrap();
    let Err(Error::Sink(cause)) = node.run() else { panic!("{:?}", node.stats()) };
    assert_has(cause, "Sink::allocate");
}
