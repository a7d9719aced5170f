//! The server of metrics, and clients that misbehave.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use evfab_event_builder::{Block, Config, Drive, Generator, Node, Progress};
use evfab_experiment::metrics::{self, Server};

use crate::assert_has;

#[test]
fn counters_never_go_down_when_a_sink_abandons_what_it_held() {
    let host = evfab_sim::Simulation::new(1).add_node("host");
    let (config, mut held) =
        (Config::new(vec![host.address(7000)]).block_events(10).events(95), None::<Block>);
    let sink = move |block: Block| {
        held.replace(block).filter(|block| block.ids().start == 30).iter().for_each(Block::abandon)
    };
    let mut node = Node::new(host.open(), &config, 0, Generator::default(), sink).unwrap();
    let mut built = vec![0];
    while let progress @ (Progress::Busy | Progress::Idle) = node.step().unwrap() {
        built.push(node.stats().settled().built);
        (progress == Progress::Idle).then(|| evfab_api::Transport::wait(node.transport(), None));
    }
    assert!(built.is_sorted() && built.len() > 9, "{built:?}");
    // Two lives of one rank. The sink still holds the last block.
    let text = metrics::text([node.stats(), node.stats()]);
    for line in [
        "evfab_events_built_total{rank=\"0\"} 160\n",
        "evfab_events_in_sink{rank=\"0\"} 5\n",
        "evfab_free_room_messages{rank=\"0\"} 19\n",
        "evfab_events_lost_total{rank=\"0\",cause=\"abandoned\"} 20\n",
        "evfab_time_to_sink_seconds_count{rank=\"0\"} 190\n",
    ] {
        assert_has(&text, line);
    }
    let names = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    names.for_each(|name| {
        assert_has(include_str!("../../../docs/operating.md"), &format!("`{name}`"))
    });
}

#[test]
fn a_silent_or_wrong_client_holds_up_no_other_and_a_drop_frees_the_port() {
    let server = Server::start(TcpListener::bind("127.0.0.1:0").unwrap(), Vec::new).unwrap();
    let address = server.local_addr();
    let _silent = TcpStream::connect(address).unwrap();
    for (request, status) in [
        ("GET /metrics?a=1 HTTP/1.1\r\nHost: a\r\n\r\n", "200"),
        ("GET /<script> HTTP/1.0\r\n\r\n", "40"),
        ("DELETE /metrics HTTP/1.1\r\n\r\n", "501"),
        ("\x16\x03\x01", "400"),
        ("GET /met", "400"),
    ] {
        let (mut client, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
        client
            .write_all(request.as_bytes())
            .and_then(|()| client.shutdown(Shutdown::Write))
            .unwrap();
        client.read_to_string(&mut answer).unwrap();
        assert!(
            answer.starts_with(&format!("HTTP/1.1 {status}")) && !answer.contains("script"),
            "{answer}"
        );
    }
    drop(server);
    assert!(TcpStream::connect(address).is_err());
}
