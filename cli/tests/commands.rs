//! The command line as a user meets it: results, messages and exit statuses.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use evfab_test_support::{assert_success, compile_c, in_guest, library, not_here, providers};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

const EVFAB: &str = env!("CARGO_BIN_EXE_evfab");

fn evfab(arguments: &str) -> Command {
    let mut command = Command::new(EVFAB);
    command.args(arguments.split_whitespace());
    command
}

#[track_caller]
fn json(arguments: &str) -> Value {
    let output = evfab(arguments).arg("--json").output().unwrap();
    assert_success(&output);
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_ends(command: &mut Command, status: i32, words: &[&str]) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    assert!(words.iter().all(|word| stderr.contains(word)), "{words:?} are not all in: {stderr}");
}

/// A command that listens, and the address that it printed.
struct Server(Child, String);

impl Server {
    fn start(arguments: &str, provider: &str) -> Self {
        let host = if in_guest() { "192.0.2.1" } else { "127.0.0.1" };
        let mut command = evfab(&format!("{arguments} --backend {provider} --listen {host}:0"));
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self(child, line.rsplit(' ').next().unwrap().into())
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn bad_usage_names_its_cause_and_exits_with_2() {
    for (arguments, words) in [
        ("ping nowhere", "the port is missing"),
        ("ping host:99999", "0 to 65535"),
        ("ping 127.0.0.1:0", "port 0"),
        ("echo --listen ::1:80", "brackets"),
        ("ping 127.0.0.1:1 --size 2MiB", "1048576"),
        ("ping 127.0.0.1:1 --timeout 0", "above 0"),
        ("ping 127.0.0.1:1 --backend sim", "needs a real provider"),
        ("bench stream --size 0", "from 1 byte"),
        ("bench fragments --api async", "--api poll"),
        ("conformance --backend sim:nonesuch", "sim:verbs"),
        ("conformance --filter nonesuch", "no case"),
        ("conformance --libfabric /no/such/file.so", "/no/such/file.so"),
        ("ping 127.0.0.1:1 --libfabric /etc/passwd", "/etc/passwd"),
    ] {
        assert_ends(&mut evfab(arguments), 2, &[words]);
    }
    assert_ends(
        evfab("echo --listen 127.0.0.1:0").env("EVFAB_LIBFABRIC", "/no/such/file.so"),
        2,
        &["/no/such/file.so"],
    );
    if library().is_some() {
        assert_ends(
            &mut evfab("conformance --backend nonesuch"),
            2,
            &["\"nonesuch\" is not among", "tcp"],
        );
    }
}

/// Runs a shell line, with evfab as `$0`, in namespaces of its own.
fn isolated(namespace: &str, line: &str) -> Option<Command> {
    let unshare = |line: &str| {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", namespace, "sh", "-c", line, EVFAB]);
        command
    };
    if !unshare("true").output().is_ok_and(|output| output.status.success()) {
        not_here("this needs `unshare`");
        return None;
    }
    Some(unshare(line))
}

#[test]
fn without_libfabric_the_simulator_runs_and_the_remedy_is_named() {
    let layer = tempfile::tempdir().unwrap();
    let without = |arguments: &str| {
        let Ok(installed) = evfab_libfabric::Library::load() else { return Some(evfab(arguments)) };
        // The library is removed from a private overlay of its folder, which only this command sees.
        let (folder, name) = (installed.path().parent()?.canonicalize().ok()?, "libfabric.so.1");
        let hide = format!(
            "layer={1} && mount -t tmpfs none $layer && mkdir $layer/upper $layer/work && \
             mount -t overlay none -o lowerdir={0},upperdir=$layer/upper,workdir=$layer/work {0} && rm {0}/{name}",
            folder.display(),
            layer.path().display()
        );
        let works = isolated("--mount", &hide)?.output().ok()?.status.success();
        let mut command =
            isolated("--mount", &format!("{hide} && exec $0 {arguments}")).filter(|_| works)?;
        command.env_remove("EVFAB_LIBFABRIC");
        Some(command)
    };
    let Some(mut lenient) = without("conformance --filter every_size") else {
        return not_here("libfabric is installed, and cannot be hidden");
    };
    let remedy = ["libfabric.so.1", "apt install libfabric1"];
    assert_ends(&mut lenient, 0, &remedy);
    assert_ends(&mut without("conformance --strict --filter every_size").unwrap(), 1, &remedy);
    assert_ends(&mut without("ping 127.0.0.1:1").unwrap(), 2, &remedy);
    let doctor = without("doctor --json").unwrap().output().unwrap();
    let diagnosis: Value = serde_json::from_slice(&doctor.stdout).unwrap();
    assert_eq!((doctor.status.code(), &diagnosis["libfabric"]), (Some(1), &Value::Null));
}

#[test]
fn a_name_without_an_address_is_named() {
    // With no network in the namespace, the lookup fails without leaving the machine.
    let Some(mut ping) = library().and_then(|_| {
        isolated("--net", "ip link set lo up; exec $0 ping nonesuch.invalid:1 --backend tcp")
    }) else {
        return;
    };
    assert_ends(&mut ping, 1, &["nonesuch.invalid", "has no address"]);
}

#[test]
fn conformance_reports_the_simulator_and_every_provider() {
    let report = json("conformance --filter rejection_without_data");
    let runs = report["runs"].as_array().unwrap();
    let run_on = |backend: &str| runs.iter().find(|run| run["backend"] == backend).unwrap();
    assert_eq!(
        (&run_on("sim")["passed"], &run_on("sim")["cases"][0]["status"]),
        (&1.into(), &"passed".into())
    );
    for provider in providers() {
        let (run, skipped) = (run_on(provider), provider == "tcp");
        assert_eq!((&run["failed"], &run["skipped"]), (&0.into(), &u8::from(skipped).into()));
        assert_eq!(run["cases"][0]["reason"].is_string(), skipped);
    }
    serde_json::from_value::<Vec<evfab_conformance::Run>>(report["runs"].clone()).unwrap();
}

#[test]
fn doctor_tests_each_provider() {
    for provider in providers() {
        let diagnosis = json(&format!("doctor --backend {provider}"));
        assert!(diagnosis["version"] == 1 && diagnosis["libfabric"].is_string());
        assert_eq!(diagnosis["providers"][0]["name"], provider);
        assert_eq!(diagnosis["providers"][0]["self_test_passed"], true);
        assert!(!in_guest() || diagnosis["host"]["ports"][0]["state"] == "ACTIVE");
    }
}

#[test]
fn doctor_tells_connectionless_providers_apart() {
    if library().is_none() || in_guest() {
        return;
    }
    for (name, is_connectionless) in [("tcp", false), ("tcp:rdm", true), ("shm", true)] {
        let provider = &json(&format!("doctor --backend {name}"))["providers"][0];
        assert_eq!(provider["connectionless"], is_connectionless, "{provider}");
        assert!(provider["devices"][0]["name"].is_string(), "{provider}");
    }
}

#[test]
fn ping_and_echo_talk_and_explain_their_failures() {
    for provider in providers() {
        let mut echo = Server::start("echo", provider);
        let ping = format!("ping {} --backend {provider}", echo.1);
        let clients = ["0", "64", "1MiB"].map(|size| {
            let line = format!("{ping} --timeout 60 --count 5 --size {size}");
            std::thread::spawn(move || json(&line))
        });
        for client in clients {
            let tally = client.join().unwrap();
            assert_eq!((&tally["sent"], &tally["received"]), (&5.into(), &5.into()));
        }
        assert_ends(
            &mut evfab(&format!("echo --backend {provider} --listen {}", echo.1)),
            1,
            &[&echo.1, "already in use"],
        );

        echo.signal(Signal::STOP);
        assert_ends(&mut evfab(&format!("{ping} --timeout 0.5")), 1, &[&echo.1, "no answer"]);
        echo.signal(Signal::CONT);
        echo.signal(Signal::INT);
        assert!(echo.0.wait().unwrap().success());
        assert_ends(&mut evfab(&ping), 1, &[&echo.1, "nothing listens"]);
    }
}

#[test]
fn a_plain_c_program_talks_to_echo() {
    let folder = tempfile::tempdir().unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../benches/c/echo_client.c");
    let Some(client) = compile_c(&source, &folder, &["-lfabric"]) else { return };
    for provider in providers() {
        let echo = Server::start("echo", provider);
        let (host, port) = echo.1.rsplit_once(':').unwrap();
        let output = Command::new(&client).args([provider, host, port]).output().unwrap();
        assert_success(&output);
        assert!(String::from_utf8_lossy(&output.stdout).ends_with("1048576 bytes came back\n"));
    }
}

#[test]
fn each_api_is_a_peer_of_the_others_in_a_benchmark() {
    for provider in providers().into_iter().take(1) {
        for (kind, count) in [("pingpong", "round_trips"), ("stream", "messages")] {
            for [serving, driving] in [["async", "erased"], ["poll", "async"]] {
                let mut server = Server::start(&format!("bench {kind} --api {serving}"), provider);
                let peer = format!("--backend {provider} --connect {}", server.1);
                let report = json(&format!("bench {kind} {peer} --api {driving} --seconds 0.05"));
                assert!(report["api"] == driving && report[count].as_u64() > Some(0), "{report}");
                assert!(server.0.wait().unwrap().success());
            }
        }
    }
}

#[test]
fn the_shortest_benchmark_still_measures_something() {
    for provider in providers().into_iter().take(1) {
        for (kind, count) in [("pingpong", "round_trips"), ("stream", "messages")] {
            for api in ["poll", "async"] {
                let run = format!("bench {kind} --backend {provider} --api {api}");
                let report = json(&format!("{run} --size 1048576 --seconds 0.000001"));
                assert!(report[count].as_u64() > Some(0), "{report}");
            }
        }
    }
}

#[test]
fn a_benchmark_on_shared_memory_lets_its_peer_leave() {
    if library().is_none() || in_guest() {
        return;
    }
    let bench = "mount -t tmpfs none /dev/shm && $0 bench stream --backend shm --seconds 0.05 >&2";
    let Some(mut run) = isolated("--mount", &format!("{bench} && ls /dev/shm")) else { return };
    let output = run.output().unwrap();
    assert_success(&output);
    assert_eq!(String::from_utf8_lossy(&output.stdout), "");
}

#[test]
fn benchmarks_run_here_and_between_two_commands() {
    for provider in providers().into_iter().take(1) {
        let latency = json(&format!("bench pingpong --backend {provider} --size 64 --seconds 0.2"));
        assert!(
            latency["half_rtt_us"].as_f64() > Some(0.0)
                && latency["p99_us"].as_f64() >= latency["p50_us"].as_f64()
        );

        let mut server = Server::start("bench stream", provider);
        let peer = format!("--backend {provider} --connect {}", server.1);
        assert_ends(&mut evfab(&format!("bench pingpong {peer}")), 1, &["this host serves stream"]);
        let rate = json(&format!("bench stream {peer} --size 1000 --seconds 0.2"));
        let [messages, gigabits] =
            ["msgs_per_s", "gbit_per_s"].map(|key| rate[key].as_f64().unwrap());
        assert!(messages > 0.0 && (gigabits / messages / 8e-6 - 1.0).abs() < 1e-6, "{rate}");
        assert!(server.0.wait().unwrap().success());
    }
}
