//! Producers, on threads that stand for their processes.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use evfab_event_builder::{Block, Config, Drive, Node};
use evfab_experiment::Error;
use evfab_experiment::producers::{Producer, RingSource};
use evfab_libfabric::LibfabricTransport;

use crate::detector::{FIRST_ID, on_tcp, payload};
use crate::{PATIENCE, assert_has, name};

type Fragments = Vec<(u64, Vec<u8>)>;

/// Its ring is so small that headers and payloads wrap at every offset.
fn node(
    name: &str,
    transport: LibfabricTransport,
    config: &Config,
) -> (Node<LibfabricTransport, RingSource, impl FnMut(Block) + use<>>, mpsc::Receiver<Fragments>) {
    let (source, (sender, receiver)) =
        (RingSource::with_size(name, &transport, config, 0, 1009).unwrap(), mpsc::channel());
    let sink = move |block: Block| {
        assert!(block.is_whole());
        let fragments = block
            .events()
            .flat_map(|event| event.fragments().map(move |it| (event.id(), it.payload.to_vec())));
        sender.send(fragments.collect()).unwrap();
    };
    (Node::new(transport, config, 0, source, sink).unwrap(), receiver)
}

fn connect(name: &str) -> Producer {
    Producer::connect(name, 0, PATIENCE).unwrap()
}

#[test]
fn every_fragment_is_built_although_the_first_producer_goes_without_finishing() {
    for (test, shortcut, span) in [("local", true, 11), ("wire", false, 11), ("slices", false, 100)]
    {
        let (name, Some((transport, config))) = (name(test), on_tcp()) else { return };
        let config = config
            .first_id(FIRST_ID)
            .block_events(11)
            .block_span(span)
            .max_fragment_size(48)
            .checksums(true)
            .local_shortcut(shortcut);
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut config = config;
        config.addresses = vec![address.into()];
        let all: Fragments = (FIRST_ID..FIRST_ID + 5003)
            .filter_map(|id| Some((id, payload(0, id, 5003)?)))
            .collect();
        let (mut node, built) = node(&name, transport, &config);
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut first = connect(&name);
                all[..1001].iter().for_each(|(id, payload)| first.push(*id, payload).unwrap());
                assert_has(Producer::connect(&name, 0, PATIENCE).unwrap_err(), "is its producer");
                drop(first);
                let mut second = connect(&name);
                assert_eq!(second.next_id(), all[1000].0 + 1);
                assert_has(second.push(all[1000].0, b"").unwrap_err(), "must ascend");
                assert_has(second.push(1 << 62, b"").unwrap_err(), "below 2^62");
                assert_has(second.push(all[1001].0, &[0; 25]).unwrap_err(), "over the source's 24");
                all[1001..].iter().for_each(|(id, payload)| second.push(*id, payload).unwrap());
                second.finish().unwrap();
            });
            node.run().unwrap();
        });
        assert!(node.stats().is_lossless() && built.try_iter().flatten().eq(all), "{test}");
    }
}

#[test]
fn a_lone_fragment_is_sent_without_waiting_for_its_block_to_fill() {
    let (name, Some((transport, config))) = (name("lone"), on_tcp()) else { return };
    let (mut node, built) = node(&name, transport, &config);
    let readout = thread::spawn(move || {
        let mut producer = connect(&name);
        for id in [5, 1 << 50] {
            producer.push(id, b"hit").unwrap();
            assert_eq!(built.recv_timeout(PATIENCE).unwrap(), [(id, b"hit".to_vec())]);
        }
        producer.finish()
    });
    node.run().unwrap();
    readout.join().unwrap().unwrap();
}

#[test]
fn a_producer_learns_what_its_run_left_in_the_ring_and_the_next_run_starts_clean() {
    let (name, Some((transport, config))) = (name("runs"), on_tcp()) else { return };
    let (node, built) = node(&name, transport, &config.block_events(10).events(25));
    let mut node = node.keep_links();
    let control = node.control();
    control.start_run(1);
    let readout = thread::spawn(move || {
        for run in [1, 2] {
            let mut producer = connect(&name);
            assert_eq!((producer.run_number(), producer.next_id()), (run, 0));
            let (pushed, error) =
                (0..).find_map(|id| Some((id, producer.push(id, &[run as u8]).err()?))).unwrap();
            assert!(
                matches!(error, Error::RunEnded { untaken, .. } if untaken == pushed - 25),
                "{pushed}: {error}"
            );
            assert_eq!(producer.finish().is_err(), pushed > 25);
            if run == 1 { control.start_run(2) } else { control.close() }
        }
    });
    while node.next_run().unwrap().is_some() {
        node.run().unwrap();
    }
    readout.join().unwrap();
    assert!(
        built
            .try_iter()
            .flatten()
            .eq([1, 2].into_iter().flat_map(|run| (0..25).map(move |id| (id, vec![run]))))
    );
}

#[test]
fn a_full_ring_can_be_waited_for_with_a_limit_and_a_node_that_dies_ends_the_wait() {
    let (name, Some((transport, config))) = (name("full"), on_tcp()) else { return };
    assert_has(
        RingSource::with_size(&name, &transport, &config, 0, 479).unwrap_err(),
        "no room for two fragments",
    );
    let (mut node, _built) = node(&name, transport, &config);
    while node.joined_at().is_none() {
        node.step().unwrap();
    }
    let mut producer = connect(&name);
    let fitted =
        (0..).take_while(|id| producer.push_within(*id, &[0; 76], Duration::ZERO).unwrap()).count();
    assert_eq!((fitted, producer.next_id()), (10, 10));
    drop(node);
    assert!(matches!(producer.push(10, &[0; 76]), Err(Error::NodeDied { rank: 0, .. })));
}
