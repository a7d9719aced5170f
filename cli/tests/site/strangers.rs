//! No stranger at a port that a command opens stops it, or keeps its real peers out.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Command, Stdio};

use evfab_api::ConnectOptions;
use evfab_api::aio::AsyncTransport;
use evfab_test_support::{assert_success, library, missing};
use serde_json::{Value, json};

use crate::at_once;
use crate::common::{EVFAB, Folder, Running, assert_has};

/// The next line that a running command prints as JSON, such as where it listens.
fn announcement(server: &mut Running) -> Value {
    let output = server.0.stdout.as_mut().unwrap();
    let mut byte = [0];
    let line = std::iter::from_fn(|| output.read_exact(&mut byte).ok().map(|()| byte[0]));
    serde_json::from_slice(&line.take_while(|byte| *byte != b'\n').collect::<Vec<_>>()).unwrap()
}

fn address(announcement: &Value) -> SocketAddr {
    announcement["listening"].as_str().unwrap().parse().unwrap()
}

/// Plain TCP clients that stay: one says nothing, and one speaks another protocol.
fn plain_clients(address: SocketAddr) -> [TcpStream; 2] {
    [&b""[..], b"GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n"].map(|words| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(words).unwrap();
        stream
    })
}

fn ping(folder: &Folder, address: SocketAddr) -> Running {
    Running::start(&mut folder.evfab(&format!("ping {address} --backend tcp --timeout 60")))
}

#[test]
fn a_serving_benchmark_waits_for_its_real_peer() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    at_once(["poll", "async"], |api| {
        let bench = format!("bench stream --backend tcp --api {api} --seconds 0.01 --json");
        let mut server =
            Running::start(&mut folder.evfab(&format!("{bench} --listen 127.0.0.1:0")));
        let address = address(&announcement(&mut server));
        let _staying = plain_clients(address);
        for mut stranger in [(); 3].map(|()| ping(&folder, address)) {
            assert_has(stranger.log_line_with("evfab: "), &["rejected"]);
        }
        Running::start(&mut folder.evfab(&format!("{bench} --connect {address}"))).expect_status(0);
        server.expect_status(0);
    });
}

#[test]
fn silent_clients_do_not_fill_an_echo_server() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let echo = "echo --backend tcp --listen 127.0.0.1:0 --json";
    let mut server = Running::start(&mut folder.limited_evfab("-n 64", echo));
    let address = address(&announcement(&mut server));
    let fabric =
        AsyncTransport::new(evfab_libfabric::Options::new().provider("tcp").open().unwrap());
    let options = ConnectOptions::new().timeout(std::time::Duration::from_secs(60));
    let connect = |_| fabric.block_on(fabric.connect(&address.into(), &options)).unwrap();
    let _silent: Vec<_> = (0..80).map(connect).collect();
    ping(&folder, address).expect_status(0);
    server.log_line_with("the idlest client is dropped");
}

#[test]
fn the_check_of_a_link_measures_its_real_peer() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let mut probes = [(); 2].map(|()| {
        Running::start(folder.evfab("probe-link --backend tcp --json").stdin(Stdio::piped()))
    });
    let [_, ready] = probes.each_mut().map(announcement);
    let cue = |probe: &mut Running, to: &Value| {
        let patience = json!({ "secs": 60, "nanos": 0 });
        let cue = json!({ "connect_to": to, "key": ready["key"], "patience": patience });
        writeln!(probe.0.stdin.as_ref().unwrap(), "{cue}").unwrap();
    };
    cue(&mut probes[1], &Value::Null);
    let _staying = plain_clients(address(&ready));
    assert_has(ping(&folder, address(&ready)).log_line_with("evfab: "), &["rejected"]);
    cue(&mut probes[0], &ready["listening"]);
    for probe in &mut probes {
        assert!(announcement(probe)["sent_gbit_per_s"].is_number());
    }
}

/// In a network of its own, so that every listener is the suite's.
#[test]
fn the_suite_passes_while_plain_clients_visit_its_listeners() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let isolated = |script: &str| {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net", "bash", "-c", script, EVFAB]);
        command.current_dir(&folder.0).output()
    };
    if !isolated("ip link set lo up && ss -V").is_ok_and(|output| output.status.success()) {
        return missing("this needs user namespaces and iproute2");
    }
    let script = r#"ip link set lo up; trap '' PIPE
        "$0" conformance --backend tcp --filter _request --patience 2 & suite=$!
        while kill -0 $suite; do
          for port in $(ss -Hltn | awk '{ sub(/.*:/, "", $4); print $4 }'); do
            [ -e $port ] && continue
            : >$port
            exec {silent}<>/dev/tcp/127.0.0.1/$port {talking}<>/dev/tcp/127.0.0.1/$port &&
              printf 'GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n' >&$talking && echo visited
          done
          sleep 0.02
        done 2>/dev/null
        wait $suite"#;
    let output = isolated(script).unwrap();
    assert_success(&output);
    assert_has(String::from_utf8_lossy(&output.stdout), &["visited", " 0 failed"]);
}
