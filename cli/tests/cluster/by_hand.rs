//! Ranks that are started by hand, on loopback, and what else may come to the control port.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;

use evfab_test_support::{build, library};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::{ALL_REPORTS, Folder, Running, assert_has, assert_refused, column};

const LISTEN: &str = "conformance --backend tcp --listen 127.0.0.1:0";

/// Rank 0, and what it told the others to run.
struct Leader {
    process: Running,
    token: String,
    arguments: String,
}

impl Leader {
    fn start(folder: &Folder, arguments: &str) -> Self {
        Self::of(&mut folder.evfab(arguments))
    }

    fn of(command: &mut Command) -> Self {
        let mut process = Running::start(command);
        let line = process.log_line_with("EVFAB_TOKEN=");
        let (token, arguments) =
            line.split_once("EVFAB_TOKEN=").unwrap().1.split_once(" evfab ").unwrap();
        Self { token: token.into(), arguments: arguments.into(), process }
    }

    fn address(&self) -> &str {
        self.arguments.split(' ').find(|word| word.contains(':')).unwrap()
    }

    fn follower(&self, folder: &Folder, rank: usize) -> Command {
        let mut command =
            folder.evfab(&self.arguments.replace("--rank N", &format!("--rank {rank}")));
        command.env("EVFAB_TOKEN", &self.token);
        command
    }
}

#[test]
fn two_hosts_both_get_the_report_whatever_strangers_do() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let mut leader = Leader::start(&folder, &format!("{LISTEN} --filter killed_peer --json"));
    let connect = || TcpStream::connect(leader.address()).unwrap();
    let _silent: Vec<_> = (0..300).map(|_| connect()).collect();
    for noise in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"{\"nonce\":", &[0xff; 100_000]] {
        let _ = connect().write_all(noise);
    }
    assert_refused(leader.follower(&folder, 1).env("EVFAB_TOKEN", "guess"), "the tokens differ");

    let mut other =
        Running::start(leader.follower(&folder, 1).args(["--json", "--junit", "report.xml"]));
    let [theirs, ours]: [Value; 2] = [other.expect_status(0), leader.process.expect_status(0)]
        .map(|text| serde_json::from_str(&text).unwrap());
    for report in [ours, theirs] {
        assert_eq!(
            (&report["runs"][0]["passed"], &report["links"][0]["status"]),
            (&json!(1), &json!("passed"))
        );
    }
    assert!(folder.junit_failures().is_empty());
}

#[test]
fn strangers_do_not_use_up_the_descriptors_of_rank_0() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let arguments = format!("{LISTEN} --links-only --patience 4");
    let mut leader = Leader::of(&mut folder.limited_evfab("-n 128", &arguments));
    let _silent: Vec<_> = (0..150).map(|_| TcpStream::connect(leader.address()).unwrap()).collect();
    let mut other = Running::start(&mut leader.follower(&folder, 1));
    other.expect_status(0);
    // Had it run out, a warning would come first.
    assert_has(leader.process.log_line_with(""), &["checking the links"]);
    assert_has(leader.process.expect_status(0), &["tcp links: 1 passed"]);
}

#[test]
fn a_value_that_no_node_can_run_with_is_named_once() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let arguments =
        "events --backend tcp --credits 1000 --rendezvous 127.0.0.1:0 --rank 0 --ranks 2";
    let mut leader = Leader::start(&folder, arguments);
    assert_eq!(assert_refused(&mut leader.follower(&folder, 1), ""), "");
    assert_has(leader.process.log_line_with("allows 1 to"), &["evfab: rank", "1000 credits"]);
    assert_eq!(leader.process.expect_status(2), "");
}

#[test]
fn another_version_is_refused_and_its_words_stay_text() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let mut leader = Leader::start(&folder, &format!("{LISTEN} {ALL_REPORTS}"));
    let mut stream = TcpStream::connect(leader.address()).unwrap();
    let mut lines = BufReader::new(stream.try_clone().unwrap()).lines().map(Result::unwrap);
    let greeting: Value = serde_json::from_str(&lines.next().unwrap()).unwrap();
    let nonces: [Vec<u8>; 2] =
        [serde_json::from_value(greeting["nonce"].clone()).unwrap(), vec![7; 16]];
    let proof = hmac_sha256::HMAC::mac([b"rank", &nonces.concat()[..]].concat(), &leader.token);
    let identity = json!({
        "version": "9.9.9", "rank": 1, "ranks": 2, "host": "<script>\"&\u{1b}[2J\u{0}\u{ffff}",
        "command": "conformance", "backends": []
    });
    writeln!(stream, "{}", json!({ "nonce": nonces[1], "proof": proof, "identity": identity }))
        .unwrap();
    let versions = ["it is evfab 9.9.9", env!("CARGO_PKG_VERSION")];
    assert_has(lines.next().unwrap(), &versions);

    let (text, page) = (leader.process.expect_status(1), folder.text("report.html"));
    assert_eq!(column(&folder.json("report.json")["hosts"], "status"), json!(["ok", "refused"]));
    assert_has(&text, &versions);
    assert_has(&folder.junit_failures()[0], &["<script>\"&"]);
    assert_has(&page, &["&lt;script&gt;&quot;&amp;"]);
    assert!(!page.contains("<script") && !(text + &page).contains(['\u{1b}', '\0']));
}

#[test]
fn different_libfabrics_are_recorded_and_only_what_both_can_do_is_asked() {
    let (Some((here, old)), folder) = (library().zip(build("1.15.2")), Folder::new()) else {
        return;
    };
    let mut leader = Leader::start(
        &folder,
        &format!("{LISTEN} --strict --filter rejections_bring {ALL_REPORTS}"),
    );
    Running::start(leader.follower(&folder, 1).env("EVFAB_LIBFABRIC", old)).expect_status(0);
    leader.process.expect_status(0);
    let (report, (major, minor)) = (folder.json("report.json"), here.version());
    assert_eq!(column(&report["hosts"], "libfabric"), json!([format!("{major}.{minor}"), "1.15"]));
    assert_has(&report["runs"][0]["cases"][0]["reason"], &["lacks REJECT_DATA"]);
}

#[test]
fn of_five_ranks_one_is_unfit_one_is_refused_and_the_odd_three_are_covered() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let arguments = "conformance --backend tcp --filter a_batch --json --rendezvous 127.0.0.1:0 --rank 0 --ranks 5";
    let mut leader = Leader::start(&folder, arguments);
    assert_refused(
        leader.follower(&folder, 2).args(["--backend", "verbs"]),
        "rank 0 has --backend tcp",
    );
    let mut others = [1, 3, 4].map(|rank| {
        let mut command = leader.follower(&folder, rank);
        Running::start(command.args((rank == 3).then_some("--libfabric=/no/such/file.so")))
    });
    let report: Value = serde_json::from_str(&leader.process.expect_status(1)).unwrap();
    assert_eq!(column(&report["hosts"], "status"), json!(["ok", "ok", "refused", "unfit", "ok"]));
    assert_has(&report["hosts"][3]["problem"], &["/no/such/file.so"]);
    assert_eq!(column(&report["runs"], "ranks"), json!([[0, 1], [0, 4]]));
    others.iter_mut().for_each(|other| assert_eq!(other.expect_status(1), ""));
}

#[test]
fn an_interrupted_rank_0_still_writes_its_report() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let mut leader = Leader::start(&folder, &format!("{LISTEN} {ALL_REPORTS}"));
    let mut other = Running::start(&mut leader.follower(&folder, 1));
    leader.process.log_line_with("running the suite");
    kill_process(Pid::from_child(&leader.process.0), Signal::TERM).unwrap();
    leader.process.expect_status(1);
    assert_has(other.expect_status(1), &["the run was interrupted"]);
    assert_eq!(folder.junit_failures(), ["the remaining cases"]);
}

#[test]
fn an_interruption_of_the_wait_for_ranks_blames_no_library() {
    let folder = Folder::new();
    for (command, words) in [
        ("conformance", "; the run was interrupted"),
        ("bench stream", "interrupted before it began"),
        ("events", "interrupted before it began"),
    ] {
        let arguments = format!("{command} --rendezvous 127.0.0.1:0 --rank 0 --ranks 2");
        let mut leader = Leader::start(&folder, &arguments);
        // It greets only once it is waiting, and watches for signals.
        let stream = TcpStream::connect(leader.address()).unwrap();
        BufReader::new(stream).lines().next().unwrap().unwrap();
        kill_process(Pid::from_child(&leader.process.0), Signal::INT).unwrap();
        let verdict = leader.process.log_line_with("evfab: ");
        assert_has(&verdict, &["evfab: rank 1 had not joined when the run was interrupted", words]);
        leader.process.expect_status(1);
    }
}

#[test]
fn two_hosts_build_events() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let arguments =
        "events --backend tcp --listen 127.0.0.1:0 --events 6000 --liveness 30 --deadline 30";
    let mut leader = Leader::start(&folder, arguments);
    let mut other = Running::start(&mut leader.follower(&folder, 1));
    assert_has(other.expect_status(0), &["2 nodes on tcp", "6000 built"]);
    assert_has(leader.process.expect_status(0), &["6000 built"]);
}

#[test]
fn bad_usage_is_refused_before_anything_waits() {
    let folder = Folder::new();
    for (arguments, words) in [
        ("conformance --connect 127.0.0.1:1", "set EVFAB_TOKEN"),
        ("conformance --connect 127.0.0.1:0 --token a", "port 0"),
        ("conformance --listen 127.0.0.1:0 --backend sim", "cannot join two hosts"),
        ("conformance --listen 127.0.0.1:0 --backend shm", "cannot join two hosts"),
        ("events --listen 127.0.0.1:0 --backend SHM:rdm", "cannot join two hosts"),
        ("conformance --listen 127.0.0.1:0 --html no/such/folder", "no/such/folder"),
        ("conformance --rendezvous 127.0.0.1:1", "no launcher"),
        ("conformance --rank 0", "needs --ranks"),
        ("conformance --rank 0 --ranks 2", "give --rendezvous"),
        ("bench stream --rank 2 --ranks 2", "0 to 1"),
        ("events --rank 0 --ranks 1025", "2 to 1024"),
        ("conformance --links-only", "between hosts"),
        ("conformance --junit same --html same", "two reports"),
    ] {
        assert_refused(&mut folder.evfab(arguments), words);
    }
}
