//! Metrics of live nodes, as Prometheus sees them.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use evfab_test_support::{library, missing};
use rustix::process::Signal;

use crate::common::{Folder, Running, assert_refused};
use crate::{TCP, count, finish, free_addresses, signal, start};

fn address_of(running: &mut Running) -> String {
    running.log_line_with("metrics at http://").split('/').nth(2).unwrap().into()
}

fn scrape(address: &str) -> String {
    let (mut client, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    client
        .write_all(b"GET /metrics HTTP/1.1\r\n\r\n")
        .and_then(|()| client.read_to_string(&mut answer))
        .unwrap();
    answer.split_once("\r\n\r\n").unwrap().1.into()
}

/// Over the series of that name which have the label.
fn sum(text: &str, name: &str, label: &str) -> u64 {
    let series = text
        .lines()
        .filter(|line| line.starts_with(&format!("evfab_{name}{{")) && line.contains(label));
    let values: Vec<u64> =
        series.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
    assert!(!values.is_empty(), "{name} with {label} in {text}");
    values.iter().sum()
}

fn check_with_promtool(text: &str) {
    let program = std::env::var_os("EVFAB_PROMTOOL").unwrap_or("promtool".into());
    match Command::new(program).args(["check", "metrics"]).stdin(Stdio::piped()).spawn() {
        Ok(mut promtool) => {
            promtool.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
            assert!(promtool.wait().unwrap().success(), "{text}");
        }
        Err(error) => missing(format_args!("promtool: {error}")),
    }
}

#[test]
fn promtool_accepts_a_live_run_and_the_last_counters_are_the_reports() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let line = format!(
        "{TCP} --sources 2 --builders 2 --rate 50000 --seconds 3 --sink-rate 1000000,0 --sink-timeout 0.5 --metrics 127.0.0.1:0 --linger 100"
    );
    let mut running = start(folder.evfab(&line));
    let address = address_of(&mut running);
    running.log_line_with("the sink hangs");
    let live = scrape(&address);
    check_with_promtool(&live);
    assert!(sum(&live, "peer_up", "") > 0 && sum(&live, "free_room_messages", "rank=\"2\"") > 0);
    running.log_line_with("serving the final metrics");
    let last = scrape(&address);
    signal(&running, Signal::TERM);
    let summary = finish(&mut running, 0);

    assert!(
        sum(&live, "events_built_total", "") <= count(&summary, "events_built")
            && count(&summary, "events_lost") > 0
    );
    for (name, key) in [
        ("events_built_total", "events_built"),
        ("events_incomplete_total", "events_incomplete"),
        ("events_lost_total", "events_lost"),
        ("time_to_sink_seconds_count", "events_built"),
    ] {
        assert_eq!(sum(&last, name, ""), count(&summary, key), "{name}");
    }
    for (cause, lost) in summary["fragments_lost"].as_object().unwrap() {
        assert_eq!(sum(&last, "fragments_lost_total", cause), *lost);
    }
    for (name, key) in [("peer_sent_bytes_total", "bytes_sent"), ("peer_stalls_total", "stalls")] {
        assert_eq!(sum(&last, name, "peer=\"2\""), count(&summary["peers"][2], key));
    }
}

#[test]
fn nodes_of_one_host_take_neighbouring_ports_and_a_strangers_port_is_refused() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let [a, b] = free_addresses();
    // Below the ports that the system hands out.
    let first = format!("{}:9471", a.ip());
    let node = |rank| {
        start(folder.evfab(&format!(
            "{TCP} --addresses {a},{b} --rank {rank} --rate 1000 --metrics {first}"
        )))
    };
    let mut nodes = [0, 1].map(node);
    let mut served = nodes.each_mut().map(address_of);
    nodes.iter_mut().for_each(|node| drop(node.log_line_with(" built, ")));
    assert!((0..2).all(|rank| {
        scrape(&served[rank]).contains(&format!("evfab_run_number{{rank=\"{rank}\"}}"))
    }));
    served.sort();
    assert_eq!(served, [first.clone(), format!("{}:9472", a.ip())]);

    let stranger = TcpListener::bind("127.0.0.1:0").unwrap();
    assert_refused(
        &mut folder.evfab(&format!("events --metrics {}", stranger.local_addr().unwrap())),
        "cannot serve metrics",
    );
}
