//! LSEB's configuration files and its wire format.

use bytes::{Buf, BufMut};
use evfab_api::prelude::*;
use evfab_api::{AcceptOptions, ConnectOptions, EventKind};
use evfab_event_builder::lseb::{LsebConfig, LsebNode};
use evfab_event_builder::{Config, Drive, Generator};
use evfab_sim::Simulation;

use crate::micros;

const FILE: &str = r#"{
  "GENERAL": { "MAX_FRAGMENT_SIZE": "288", "BULKED_EVENTS": "500", "CREDITS": "12" },
  "GENERATOR": { "MEAN": "150", "STD_DEV": "30", "FREQUENCY": "1000000" },
  "ENDPOINTS": {
    "zeta": { "HOST": "127.0.0.1", "PORT": "7001" },
    "alpha": { "HOST": "localhost", "PORT": "7000" }
  }
}"#;

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let plain = LsebConfig::parse(FILE.as_bytes()).unwrap();
    let addresses = ["127.0.0.1:7001", "localhost:7000"].map(|address| address.parse().unwrap());
    assert_eq!(
        plain.config,
        Config::new(addresses.into()).max_fragment_size(288).block_events(500).credits(12)
    );
    assert_eq!((plain.mean, plain.std_dev, plain.frequency), (150, 30, 1_000_000));
    assert_eq!(plain.names, ["zeta", "alpha"]);
    let with_mark = format!("\u{feff}{FILE}");
    for variant in [
        with_mark.clone().into_bytes(),
        with_mark.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        with_mark.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        FILE.replace('\n', "\r\n").into(),
        FILE.replace("\"500\"", "500")
            .replace("\"7000\"", "7000.0")
            .replace("\"1000000\"", "1e6")
            .into(),
        FILE.replace("\"12\"", "\" 12 \"").replace("HOST\": \"", "HOST \": \" ").into(),
        FILE.replace("  ", "\u{a0}\t").into(),
        FILE.replace("GENERAL", "general").into(),
    ] {
        assert_eq!(LsebConfig::parse(&variant).unwrap(), plain);
    }
}

#[test]
fn a_wrong_file_names_its_fault() {
    let unfilled = FILE.replace("\"zeta\"", "__ENDPOINTS__");
    for (text, fault) in [
        (FILE.replace("CREDITS", "CREDIT"), "the key GENERAL.CREDITS is missing"),
        (FILE.replace(", \"PORT\": \"7000\"", ""), "the key ENDPOINTS.alpha.PORT is missing"),
        (unfilled, "line 5: the placeholder __ENDPOINTS__ is not filled in"),
        (FILE.replace("localhost", "__HOST__"), "ENDPOINTS.alpha.HOST: the placeholder __HOST__"),
        (FILE.replace("\"12\"", "\"0\""), "GENERAL.CREDITS is \"0\""),
        (FILE.replace("\"12\"", "-3"), "GENERAL.CREDITS is \"-3\""),
        (FILE.replace("\"12\"", "[12]"), "GENERAL.CREDITS must be a number"),
        (FILE.replace("1000000", "40.000"), "FREQUENCY is \"40.000\""),
        (FILE.replace("1000000", "1,000"), "FREQUENCY is \"1,000\""),
        (FILE.replace("7001", "70000"), "from 1 to 65535"),
        (FILE.replace("\"MEAN\"", "\"MEAN\": 1, \"MEAN\""), "GENERATOR.MEAN appears twice"),
        (FILE.replace("zeta", "alpha"), "ENDPOINTS.alpha appears twice"),
        (FILE.replace("localhost", "127.0.0.1").replace("7001", "7000"), "have the same address"),
        (FILE.replace("\"150\"", "\"\\u001b[2J\""), "is \"\\u{1b}[2J\""),
        (FILE.replace("\"12\" }", "\"12\", }"), "trailing comma at line 2"),
        (format!("// test run\n{FILE}"), "line 1 column 1; JSON has no comments"),
        ("[".repeat(100_000), "not valid JSON"),
        (" \n".to_owned(), "empty"),
    ] {
        let error = LsebConfig::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
    }
}

/// Rank 0 is played here on bare channels, by the rules of LSEB's wire format.
#[test]
fn the_wire_mode_sends_and_takes_lsebs_messages() {
    const EVENTS: u64 = 4;
    const CREDITS: u64 = 2;
    const ROUNDS: u64 = 12;
    let first_id = |message: u64| message % (2 * CREDITS + 1) * EVENTS;
    let simulation = Simulation::new(1);
    let hosts = ["lseb", "evfab"].map(|name| simulation.add_node(name));
    let config = Config::new(hosts.iter().map(|host| host.address(1)).collect());
    let config = config.block_events(EVENTS as usize).credits(CREDITS as usize);
    let mut node = LsebNode::new(hosts[1].open(), &config, 1, Generator::default(), drop).unwrap();

    let peer = hosts[0].open();
    let (acceptor, pool) =
        (peer.listen(&hosts[0].address(1), 0).unwrap(), peer.pool(32, 960).unwrap());
    let outgoing = peer.connect(&hosts[1].address(1), &ConnectOptions::new().context(1)).unwrap();
    let (mut incoming, mut received, mut events) = (None, 0, Vec::new());
    for _ in 0..500 {
        node.step().unwrap();
        peer.poll(&mut events);
        for event in events.drain(..) {
            match event.kind {
                EventKind::Request(request) => {
                    assert_eq!(request.data(), b"");
                    let channel =
                        incoming.insert(acceptor.accept(request, &AcceptOptions::new()).unwrap());
                    (0..ROUNDS).for_each(|_| channel.receive(pool.take().unwrap(), 0).unwrap());
                }
                EventKind::Connected if event.context == 1 => {
                    for round in 0..ROUNDS {
                        let mut message = pool.take().unwrap();
                        for id in (first_id(2 * round + 1)..).take(EVENTS as usize) {
                            [id, 32, 0, 0].into_iter().for_each(|word| message.put_u64_ne(word));
                        }
                        outgoing.send(message, 0).unwrap();
                    }
                }
                EventKind::Received(completion) => {
                    let mut message = completion.into_result().unwrap();
                    for id in (first_id(2 * received)..).take(EVENTS as usize) {
                        let [event, len, rank] = [(); 3].map(|()| message.get_u64_ne());
                        assert_eq!((event, len % 32, rank), (id, 0, 1));
                        message.advance(len as usize - 24);
                    }
                    assert!(message.is_empty());
                    received += 1;
                }
                _ => {}
            }
        }
        simulation.run_for(micros(10));
    }
    assert_eq!((received, node.stats().events_built), (ROUNDS, ROUNDS * EVENTS));
    drop(peer);
    let error = simulation.block_on(node.run_async()).unwrap_err().to_string();
    assert!(error.contains("the LSEB run has ended"), "{error}");
}

#[test]
fn strangers_neither_end_a_run_in_the_wire_mode_nor_keep_a_node_out() {
    let simulation = Simulation::new(1);
    let hosts = ["first", "second", "stranger"].map(|name| simulation.add_node(name));
    let config = Config::new(hosts[..2].iter().map(|host| host.address(1)).collect());
    let config = config.block_events(4).credits(2);
    let start = |rank: usize| {
        LsebNode::new(hosts[rank].open(), &config, rank, Generator::default(), drop).unwrap()
    };
    let stranger = hosts[2].open();
    let run = |nodes: &mut [LsebNode<_, _, _>], steps: usize| {
        for _ in 0..steps {
            for node in &mut *nodes {
                node.step().unwrap();
            }
            stranger.poll(&mut Vec::new());
            simulation.run_for(micros(100));
        }
    };
    let visit = || stranger.connect(&hosts[0].address(1), &ConnectOptions::new()).unwrap();
    let mut nodes = vec![start(0)];

    let (leaving, talking, pool) = (visit(), visit(), stranger.pool(1, 64).unwrap());
    run(&mut nodes, 10);
    talking.send_copy(&pool, &[0xff; 64][..], 0).unwrap();
    drop(leaving);
    run(&mut nodes, 10);
    // More than the node keeps channels for.
    let silent = std::iter::repeat_with(visit).inspect(|_| run(&mut nodes, 3));
    let _silent: Vec<_> = silent.take(100).collect();

    nodes.push(start(1));
    run(&mut nodes, 1500);
    for stats in nodes.iter().map(Drive::stats) {
        assert!(stats.events_built >= 100 && stats.events_corrupt == 0, "{stats:?}");
    }
}
