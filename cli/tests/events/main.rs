//! `evfab events` and `evfab bench fragments`, as a user runs them.

mod losses;
mod roles;

use std::io::{BufRead, BufReader, Lines, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::ops::Range;
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// Long enough that a busy machine is not taken for a dead node.
const RELAXED: &str = "--liveness 30 --deadline 30";
const LSEB_FILE: &str = r#"{
  "GENERATOR": { "MEAN": "100", "STD_DEV": "5", "FREQUENCY": "1000000" },
  "GENERAL": { "MAX_FRAGMENT_SIZE": "144", "BULKED_EVENTS": "50", "CREDITS": "4" },
  "ENDPOINTS": {
    "a": { "HOST": "127.0.0.1", "PORT": "7001" },
    "b": { "HOST": "127.0.0.1", "PORT": "7002" },
    "c": { "HOST": "127.0.0.1", "PORT": "7003" }
  }
}"#;

fn evfab(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_evfab"));
    command.args(arguments.split_whitespace()).arg("--json");
    command
}

#[track_caller]
fn result(output: Output) -> Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn run(arguments: &str) -> Value {
    result(evfab(arguments).output().unwrap())
}

/// Built, incomplete, corrupt and lost.
fn account(summary: &Value) -> [u64; 4] {
    ["built", "incomplete", "corrupt", "lost"]
        .map(|kind| summary[format!("events_{kind}")].as_u64().unwrap())
}

fn has_tcp() -> bool {
    let Err(error) = evfab_libfabric::Options::new().provider("tcp").open() else { return true };
    assert!(std::env::var_os("EVFAB_REQUIRE_LIBFABRIC").is_none(), "{error}");
    let _ = writeln!(std::io::stderr(), "SKIPPED: {error}");
    false
}

#[test]
fn a_lone_simulated_node_that_never_sends_is_no_livelock() {
    assert_eq!(
        account(&run("events --nodes 1 --block-events 1 --events 1200000")),
        [1_200_000, 0, 0, 0]
    );
}

#[test]
fn with_no_arguments_a_short_simulated_run_builds_every_event_and_replays() {
    let summary = run("events");
    assert_eq!(account(&summary), [240_000, 0, 0, 0]);
    assert_eq!(run("events")["trace_hash"], summary["trace_hash"]);
    assert_ne!(run("events --seed 1")["trace_hash"], summary["trace_hash"]);
}

#[test]
fn options_override_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("lseb.json");
    std::fs::write(&path, format!("\u{feff}{}", LSEB_FILE.replace('\n', "\r\n"))).unwrap();
    let with_file =
        |options: &str| result(evfab(options).arg("--config").arg(&path).output().unwrap());
    let summary = with_file("events --seconds 0.01");
    assert_eq!(summary["nodes"], 3);
    assert!((9900..=10_100).contains(&account(&summary)[0]), "{summary}");
    let summary = with_file("events --seconds 0.01 --nodes 2 --rate 100000");
    assert_eq!(summary["nodes"], 2);
    assert!((950..=1050).contains(&account(&summary)[0]), "{summary}");
}

#[test]
fn bad_settings_are_named_before_anything_starts() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("good"), LSEB_FILE).unwrap();
    std::fs::write(folder.path().join("keyless"), LSEB_FILE.replace("CREDITS", "X")).unwrap();
    std::fs::write(folder.path().join("plan"), "evfab-plan 1\ncrash node=node9 at=1ms\n").unwrap();
    for (options, cause) in [
        ("--config absent", "No such file"),
        ("--config keyless", "GENERAL.CREDITS is missing"),
        ("--config good --name d", "no node \"d\""),
        ("--config good --rank 3", "ranks are 0 to 2"),
        ("--config good --size 500", "over the longest fragment, 144"),
        ("--rank 0", "give the nodes' addresses"),
        ("--nodes 60000", "of memory on this host"),
        ("--credits 0", "0 credits"),
        ("--sources 2", "--builders"),
        ("--sources 2 --builders 1 --nodes 3", "cannot be used with"),
        ("--sources 2 --builders 2 --config good --rank 0", "add up to the run's 3 nodes"),
        ("--sources 2 --builders 1 --source-size 2=100", "rank 2 has a size of its own"),
        ("--source-size 1=100 --source-size 1=200", "a rank twice"),
        ("--source-size 100", "as in 0=48KiB"),
        ("--source-size 0=1GiB", "over a message's 1 GiB"),
        ("--sources 1 --builders 2 --sink-rate 1,2,3", "3 values, and the run has 2 builders"),
        ("--sink-rate 5,fast", "whole numbers"),
        ("--first-id 18446744073709551615 --events 5", "below 2^62"),
        ("--first-id 4611686018427387900 --events 5", "5 events from id 4611686018427387900 on"),
        ("--plan plan", "node9"),
        ("--plan plan --backend tcp", "for the simulator"),
    ] {
        let output = evfab(&format!("events {options}")).current_dir(&folder).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && said.contains(cause), "{options}: {said}");
    }
}

/// A line of a journal.
#[derive(Debug)]
struct Block {
    builder: usize,
    ids: Range<u64>,
    whole: u64,
    missing: Vec<u64>,
}

#[test]
fn check_prints_the_settings_and_runs_nothing() {
    if !has_tcp() {
        return;
    }
    let settings = run("events --check --addresses a:1,b:2 --rank 0 --liveness 1.5");
    assert_eq!(settings["addresses"], serde_json::json!(["a:1", "b:2"]));
    assert!(settings["version"] == 1 && settings["liveness_s"] == 1.5, "{settings}");
}

/// The blocks of all nodes in order, after checking that no event is in two.
fn journal(folder: &Path, nodes: usize) -> Vec<Block> {
    let mut blocks = Vec::new();
    for builder in 0..nodes {
        let text =
            std::fs::read_to_string(folder.join(format!("node-{builder}.log"))).unwrap_or_default();
        for line in
            text.split_inclusive('\n').filter(|line| line.ends_with('\n') && !line.starts_with('#'))
        {
            let numbers: Vec<u64> =
                line.split_whitespace().map(|word| word.parse().unwrap()).collect();
            let (ids, missing) = (numbers[0]..numbers[1], numbers[3..].to_vec());
            blocks.push(Block { builder, ids, whole: numbers[2], missing });
        }
    }
    blocks.sort_by_key(|block| block.ids.start);
    for pair in blocks.windows(2) {
        assert!(pair[0].ids.end <= pair[1].ids.start, "delivered twice: {pair:?}");
    }
    blocks
}

/// Whole and incomplete events.
fn totals<'a>(blocks: impl Iterator<Item = &'a Block>) -> (u64, u64) {
    blocks.fold((0, 0), |(whole, others), block| {
        (whole + block.whole, others + block.ids.end - block.ids.start - block.whole)
    })
}

#[test]
fn a_fault_plan_strikes_and_the_summary_matches_the_journal() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("plan"), "evfab-plan 1\ncrash node=node2 at=20ms for=30ms\n")
        .unwrap();
    let mut command =
        evfab("events --plan plan --journal . --seconds 0.3 --rate 1000000 --block-events 100");
    let summary = result(command.current_dir(&folder).output().unwrap());
    let blocks = journal(folder.path(), 4);
    let ((whole, incomplete), last) = (totals(blocks.iter()), blocks.last().unwrap());
    assert_eq!(account(&summary), [whole, incomplete, 0, last.ids.end - whole - incomplete]);
    assert!(incomplete >= 29_000 && last.whole > 0 && summary["nodes_died"] == 1, "{summary}");
}

#[test]
fn eight_processes_build_every_event_with_checksums() {
    if has_tcp() {
        let summary =
            run(&format!("events --backend tcp --nodes 8 --events 100001 --checksums {RELAXED}"));
        assert_eq!(account(&summary), [100_001, 0, 0, 0]);
    }
}

/// A run on this host, which is killed if the test fails; its children then end by themselves.
struct LocalRun {
    parent: Option<Child>,
    notes: Lines<BufReader<ChildStderr>>,
}

impl LocalRun {
    fn start(nodes: usize, folder: &Path, times: &str) -> Self {
        Self::start_on("tcp", nodes, folder, times)
    }

    fn start_on(backend: &str, nodes: usize, folder: &Path, times: &str) -> Self {
        let workload = "--checksums --rate 20000 --block-events 100 --credits 4 --restart-after 1";
        Self::start_with(&format!("--backend {backend} --nodes {nodes} {workload} {times}"), folder)
    }

    fn start_with(options: &str, folder: &Path) -> Self {
        let mut command = evfab(&format!("events {options}"));
        command.arg("--journal").arg(folder).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut parent = command.spawn().unwrap();
        Self { notes: BufReader::new(parent.stderr.take().unwrap()).lines(), parent: Some(parent) }
    }

    fn process_of(&mut self, rank: usize) -> Pid {
        let start = format!("rank {rank} is process ");
        let id = self.notes.find_map(|line| line.unwrap().strip_prefix(&start)?.parse().ok());
        Pid::from_raw(id.unwrap()).unwrap()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.parent.as_ref().unwrap()), signal).unwrap();
    }

    fn interrupt(self) -> Value {
        self.signal(Signal::INT);
        let output = self.wait();
        assert!(String::from_utf8_lossy(&output.stderr).contains("stopping once the sinks"));
        result(output)
    }

    fn wait(mut self) -> Output {
        let notes: Vec<_> = self.notes.by_ref().map(Result::unwrap).collect();
        let output = self.parent.take().unwrap().wait_with_output().unwrap();
        Output { stderr: notes.join("\n").into(), ..output }
    }
}

impl Drop for LocalRun {
    fn drop(&mut self) {
        if let Some(mut parent) = self.parent.take() {
            let _ = parent.kill();
            let _ = parent.wait();
        }
    }
}

#[track_caller]
fn await_blocks(folder: &Path, nodes: usize, are_there: impl Fn(&[Block]) -> bool) {
    let start = Instant::now();
    while !are_there(&journal(folder, nodes)) {
        assert!(start.elapsed() < Duration::from_secs(60), "{:?}", journal(folder, nodes).last());
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Waits until the newest blocks are whole, and come from all nodes.
#[track_caller]
fn await_whole_events(folder: &Path, nodes: usize) {
    await_blocks(folder, nodes, |blocks| {
        let newest = || blocks.iter().rev().take(20);
        newest().all(|block| block.missing.is_empty())
            && (0..nodes).all(|builder| newest().any(|block| block.builder == builder))
    });
}

#[test]
fn ctrl_c_ends_a_run_with_nothing_lost() {
    if has_tcp() {
        let folder = tempfile::tempdir().unwrap();
        let run = LocalRun::start(3, folder.path(), RELAXED);
        await_whole_events(folder.path(), 3);
        let summary = run.interrupt();
        assert_eq!(account(&summary), [journal(folder.path(), 3).last().unwrap().ids.end, 0, 0, 0]);
    }
}

#[test]
fn three_processes_carry_on_after_a_sigkill_and_the_fourth_rejoins() {
    if !has_tcp() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut run = LocalRun::start(4, folder.path(), RELAXED);
    await_whole_events(folder.path(), 4);
    kill_process(run.process_of(1), Signal::KILL).unwrap();
    run.process_of(1);
    let first_life = totals(journal(folder.path(), 4).iter().filter(|block| block.builder == 1));
    await_blocks(folder.path(), 4, |blocks| blocks.iter().any(|block| block.missing == [1]));
    await_whole_events(folder.path(), 4);
    let summary = run.interrupt();

    let blocks = journal(folder.path(), 4);
    let ([built, incomplete, corrupt, lost], recorded) = (account(&summary), totals(blocks.iter()));
    assert_eq!((built + incomplete + lost, corrupt), (blocks.last().unwrap().ids.end, 0));
    // What the killed process delivered after its last report counts as lost.
    assert!((recorded.0 - first_life.0..=recorded.0).contains(&built), "{summary} {recorded:?}");
    assert!(
        (recorded.1 - first_life.1..=recorded.1).contains(&incomplete),
        "{summary} {recorded:?}"
    );
    let is_its_share = |block: &Block| block.ids.start / 100 % 4 == 1;
    assert!(blocks.iter().any(|block| is_its_share(block) && block.builder != 1));
}

#[test]
fn nodes_on_shared_memory_survive_a_sigkill_and_leave_no_file() {
    if !evfab_test_support::connectionless().contains(&"shm") {
        return;
    }
    let files_of = |process: Pid| {
        let start = format!("evfab-{}-", process.as_raw_nonzero());
        let names = std::fs::read_dir("/dev/shm").unwrap().map(|entry| entry.unwrap().file_name());
        names.filter(|name| name.to_string_lossy().starts_with(&start)).count()
    };
    let folder = tempfile::tempdir().unwrap();
    let mut run = LocalRun::start_on("shm", 4, folder.path(), RELAXED);
    let mut processes: Vec<_> = (0..4).map(|rank| run.process_of(rank)).collect();
    await_whole_events(folder.path(), 4);
    assert!(processes.iter().all(|process| files_of(*process) == 1));
    kill_process(processes[1], Signal::KILL).unwrap();
    processes.push(run.process_of(1));
    await_blocks(folder.path(), 4, |blocks| blocks.iter().any(|block| block.missing == [1]));
    await_whole_events(folder.path(), 4);
    let summary = run.interrupt();
    assert!(summary["nodes_died"] == 1 && summary["events_corrupt"] == 0, "{summary}");
    assert_eq!(processes.into_iter().map(files_of).sum::<usize>(), 0);
}

#[test]
fn a_process_that_hangs_is_left_out_and_does_not_keep_the_run_from_ending() {
    if has_tcp() {
        let folder = tempfile::tempdir().unwrap();
        let mut run = LocalRun::start(3, folder.path(), "--liveness 4");
        await_whole_events(folder.path(), 3);
        kill_process(run.process_of(2), Signal::STOP).unwrap();
        await_blocks(folder.path(), 3, |blocks| blocks.iter().any(|block| block.missing == [2]));
        assert_eq!(run.interrupt()["nodes_died"], 1);
    }
}

/// The TCP ports at which a process listens on 127.0.0.1.
fn loopback_ports_of(process: Pid) -> Vec<u16> {
    let folder = format!("/proc/{}", process.as_raw_nonzero());
    let files = std::fs::read_dir(format!("{folder}/fd")).unwrap();
    let own: Vec<_> = files.filter_map(|file| file.ok()?.path().read_link().ok()).collect();
    let table = std::fs::read_to_string(format!("{folder}/net/tcp")).unwrap();
    let loopback = format!("{:08X}:", u32::from_ne_bytes(Ipv4Addr::LOCALHOST.octets()));
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[3] == "0A" && own.contains(&format!("socket:[{}]", row[9]).into()))
        .filter_map(|row| u16::from_str_radix(row[1].strip_prefix(&loopback)?, 16).ok())
        .collect()
}

#[test]
fn strangers_at_every_port_of_a_node_cost_no_event() {
    if !evfab_test_support::connectionless().contains(&"tcp:rdm") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut run = LocalRun::start_on("tcp:rdm", 2, folder.path(), RELAXED);
    let node = run.process_of(0);
    await_whole_events(folder.path(), 2);
    let ports = loopback_ports_of(node);
    assert!(ports.len() >= 2, "evfab and libfabric each listen: {ports:?}");
    // The header of a connection request, which promises data that never comes.
    let header = [&[3, 0, 0, 0x40][..], &[0; 28]].concat();
    let visit = |port: &u16| {
        let mut stranger = TcpStream::connect((Ipv4Addr::LOCALHOST, *port)).unwrap();
        stranger.write_all(&header).unwrap();
        stranger
    };
    let _staying: Vec<_> = ports.iter().map(visit).collect();
    let before = journal(folder.path(), 2).len();
    await_blocks(folder.path(), 2, |blocks| blocks.len() > before + 100);
    let summary = run.interrupt();
    assert_eq!(account(&summary), [journal(folder.path(), 2).last().unwrap().ids.end, 0, 0, 0]);
}

#[test]
fn the_fragments_benchmark_counts_messages_at_the_receiver() {
    if has_tcp() {
        let report = run("bench fragments --backend tcp --size 200 --seconds 0.5");
        let rate = report["msgs_per_s"].as_f64().unwrap();
        assert!(report["messages"].as_u64().unwrap() > 0, "{report}");
        assert!((report["gbit_per_s"].as_f64().unwrap() / rate / 1600e-9 - 1.0).abs() < 1e-6);
    }
}
