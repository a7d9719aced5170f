//! Under MPICH's mpiexec, on four hosts that are network namespaces.

use std::path::Path;
use std::process::Command;

use evfab_test_support::{library, missing};
use serde_json::json;

use crate::{ALL_REPORTS, EVFAB, Folder, assert_has, column, having};

/// `launch ARGUMENTS` runs evfab on all hosts, and leaves the files `out`, `log`, `status` and
/// `pidRANK`. The rank in `$absent` does not start. `after WORDS` waits for them in the log.
const PRELUDE: &str = r#"
launch() {
  status=0
  timeout 300 mpiexec -disable-auto-cleanup -n 4 -hosts host0,host1,host2,host3 sh -c \
    '[ $PMI_RANK = "$absent" ] && exit 1; echo $$ >pid$PMI_RANK; exec evfab "$@"' rank "$@" >out 2>log || status=$?
  echo $status >status
}
after() { until grep -qs "$1" log || [ -e status ]; do sleep 0.05; done; }
drop() {
  on $1 nft add table ip lab
  on $1 "nft 'add chain ip lab in { type filter hook input priority 0; }'"
  on $1 nft add rule ip lab in ip saddr $2 drop
}
"#;
/// Cases that take a second each.
const SOME_CASES: &str = "conformance --backend tcp --filter _sleeps";

pub(crate) fn in_lab(script: &str) -> Option<Folder> {
    in_lab_with(Folder::new(), script)
}

pub(crate) fn in_lab_with(folder: Folder, script: &str) -> Option<Folder> {
    library()?;
    let run = |script: &str| {
        let path =
            format!("{}:{}", Path::new(EVFAB).parent()?.display(), std::env::var("PATH").ok()?);
        let mut lab = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cluster/lab"));
        lab.arg(folder.0.path()).arg(format!("{PRELUDE}\n{script}")).env("PATH", path);
        lab.output().ok()
    };
    if !run("command -v nft && command -v tc").is_some_and(|output| output.status.success()) {
        missing("this needs user namespaces, and Debian's mpich, iproute2 and nftables");
        return None;
    }
    let output = run(script).unwrap();
    let log = std::fs::read_to_string(folder.0.path().join("log")).unwrap_or_default();
    println!("{log}\n{}", std::fs::read_to_string(folder.0.path().join("out")).unwrap_or_default());
    evfab_test_support::assert_success(&output);
    Some(folder)
}

#[test]
fn the_suite_passes_on_four_hosts() {
    let Some(lab) = in_lab(&format!("launch conformance --strict {ALL_REPORTS}")) else { return };
    assert_eq!(lab.text("status"), "0\n");
    assert_has(lab.text("log"), &["using tcp"]);
    let report = lab.json("report.json");
    assert_eq!((&report["passed"], &report["launcher"]), (&json!(true), &json!("mpich")));
    assert_eq!(column(&report["hosts"], "name"), json!(["host0", "host1", "host2", "host3"]));
    assert_eq!(report["hosts"][2]["backends"][0]["address"], "10.77.0.12");
    assert_eq!(column(&report["links"], "status"), json!(vec!["passed"; 6]));
    assert_eq!(column(&report["runs"], "ranks"), json!([[0, 1], [2, 3]]));
    let all_but_the_known_gap = evfab_conformance::cases().len() - 1;
    assert_eq!(column(&report["runs"], "passed"), json!(vec![all_but_the_known_gap; 2]));
    assert!(lab.junit_failures().is_empty());
}

#[test]
fn connectionless_endpoints_cross_hosts() {
    let script = "launch conformance --strict --backend tcp:rdm --filter killed_peer --json";
    let Some(lab) = in_lab(script) else { return };
    assert_eq!(lab.text("status"), "0\n");
    let report = lab.json("out");
    assert_eq!(report["hosts"][2]["backends"][0]["address"], "10.77.0.12");
    assert_eq!(column(&report["links"], "status"), json!(vec!["passed"; 6]));
    assert_eq!(column(&report["runs"], "backend"), json!(vec!["tcp:rdm"; 2]));
}

#[test]
fn shared_memory_is_not_chosen_even_when_there_is_nothing_else() {
    let script = "export FI_PROVIDER=shm
        evfab conformance --filter a_batch --json >alone.json
        launch conformance";
    let Some(lab) = in_lab(script) else { return };
    assert_eq!(column(&lab.json("alone.json")["runs"], "backend"), json!(["sim", "shm"]));
    assert_eq!(lab.text("status"), "2\n");
    assert_has(lab.text("log"), &["no rank has a provider to run on"]);
}

#[test]
fn a_pair_whose_traffic_is_dropped_is_named_and_can_be_rerun() {
    let script = format!(
        r#"drop host2 10.77.0.13
        launch {SOME_CASES} {ALL_REPORTS}
        on host2 nft flush ruleset
        timeout 100 sh -c "$(sed -n 's/^  rerun: *//p' out)" >rerun"#
    );
    let Some(lab) = in_lab(&script) else { return };
    assert_eq!(lab.text("status"), "1\n");
    let (report, pair) = (lab.json("report.json"), "rank 2 (host2) and rank 3 (host3)");
    assert_eq!(report["problems"], json!([format!("the tcp link between {pair} failed")]));
    let failed = having(&report["links"], "status", "failed");
    assert_eq!(column(&failed, "ranks"), json!([[2, 3]]));
    assert_has(&failed[0]["reason"], &["10.77.0.13", "no answer"]);
    assert_eq!(column(&report["runs"], "ranks"), json!([[0, 2], [1, 3]]));
    assert_eq!(lab.junit_failures(), [pair]);
    assert_has(
        lab.text("report.html"),
        &[&format!("class=\"dead\" title=\"{pair}"), "-hosts host2,host3"],
    );
    assert_has(lab.text("rerun"), &["tcp links: 1 passed, 0 failed"]);
}

#[test]
fn a_rank_that_is_cut_off_from_rank_0_is_told_from_one_that_never_starts() {
    let script = "export absent=3; drop host2 10.77.0.10
        launch conformance --links-only --start-timeout 5 --json";
    let Some(lab) = in_lab(script) else { return };
    assert_eq!(lab.text("status"), "1\n");
    let report = lab.json("out");
    assert_has(&report["problems"][0], &["rank 2 (host2) started", "reach rank 0 (host0)"]);
    assert_has(&report["problems"][1], &["rank 3 did not join"]);
    assert_eq!(column(&having(&report["links"], "status", "passed"), "ranks"), json!([[0, 1]]));
}

#[test]
fn a_link_that_fails_during_the_suite_ends_that_suite_only() {
    let script = format!(
        "launch conformance --backend tcp --filter retries_end {ALL_REPORTS} &
        after 'running the suite'; kill -STOP $(cat pid0)
        drop host2 10.77.0.13; kill -CONT $(cat pid0); wait"
    );
    let Some(lab) = in_lab(&script) else { return };
    let report = lab.json("report.json");
    assert_eq!(column(&having(&report["links"], "status", "failed"), "ranks"), json!([[2, 3]]));
    assert_eq!(column(&report["runs"], "unfinished"), json!([null, "the link failed", null, null]));
}

#[test]
fn a_slow_host_is_an_outlier_and_fails_only_a_stated_bound() {
    let script = "on host1 tc qdisc add dev eth0 root tbf rate 30mbit burst 128k latency 50ms
        launch conformance --links-only --json-file lenient.json; cp status lenient
        launch conformance --links-only --min-bandwidth 0.06 --json-file bounded.json";
    let Some(lab) = in_lab(script) else { return };
    assert_eq!([lab.text("lenient"), lab.text("status")], ["0\n", "1\n"]);
    let [lenient, bounded] = ["lenient.json", "bounded.json"].map(|name| lab.json(name));
    assert_has(&lenient["warnings"], &["3 of the 3 tcp links of rank 1 (host1) are bad"]);
    for ranks in [[0, 1], [1, 2], [1, 3]] {
        assert_has(&having(&lenient["links"], "ranks", ranks)[0]["outlier"], &["from rank 1"]);
        assert_eq!(
            having(&bounded["links"], "ranks", ranks)[0]["expected"],
            "at least 0.06 Gb/s each way"
        );
    }
}

#[test]
fn a_killed_rank_is_named_and_its_partner_gets_another() {
    let script = format!(
        "launch {SOME_CASES} {ALL_REPORTS} & after 'running the suite'; kill -KILL $(cat pid2); wait"
    );
    let Some(lab) = in_lab(&script) else { return };
    assert_ne!(lab.text("status"), "0\n");
    let report = lab.json("report.json");
    assert_eq!(column(&report["hosts"], "status"), json!(["ok", "ok", "lost", "ok"]));
    assert_has(&report["problems"][0], &["rank 2 (host2) died"]);
    let finished = having(&report["runs"], "unfinished", ());
    assert_eq!(
        (column(&finished, "ranks"), column(&finished, "failed")),
        (json!([[0, 1], [0, 3]]), json!([0, 0]))
    );
    assert_eq!(lab.junit_failures()[0], "rank 2 (host2)");
}

#[test]
fn when_rank_0_is_killed_the_others_say_so_and_exit() {
    let script =
        format!("launch {SOME_CASES} & after 'running the suite'; kill -KILL $(cat pid0); wait");
    let Some(lab) = in_lab(&script) else { return };
    assert!(!["0\n", "124\n"].contains(&&*lab.text("status")));
    for rank in 1..4 {
        assert_has(lab.text("log"), &[&format!("rank {rank} gives up, as rank 0 (host0) died")]);
    }
}

#[test]
fn a_rank_that_hangs_and_one_that_never_starts_are_named_and_no_link_is_blamed() {
    let script = format!(
        "export absent=3
        launch {SOME_CASES} {ALL_REPORTS} --start-timeout 5 --rank-timeout 4 &
        after 'checking the links'; kill -STOP $(cat pid1)
        after 'evfab: '; kill -CONT $(cat pid1); wait"
    );
    let Some(lab) = in_lab(&script) else { return };
    assert_eq!(lab.text("status"), "1\n");
    let report = lab.json("report.json");
    assert_eq!(column(&report["hosts"], "status"), json!(["ok", "lost", "ok", "absent"]));
    assert_has(&report["problems"], &["rank 1 (host1) hangs", "rank 3 did not join within 5s"]);
    assert_eq!(having(&report["links"], "status", "failed"), json!([]));
    assert_eq!(column(&report["runs"], "ranks"), json!([[0, 2]]));
}

#[test]
fn benchmarks_and_the_event_builder_start_the_same_way() {
    let script = "launch bench stream --seconds 0.2 --json; cp out bench.json
        launch events --events 24000 --checksums --liveness 30 --deadline 30 --json";
    let Some(lab) = in_lab(script) else { return };
    let (bench, events) = (lab.json("bench.json"), lab.json("out"));
    assert_eq!(column(&bench["pairs"], "hosts"), json!([["host0", "host1"], ["host2", "host3"]]));
    let [first, second] = [0, 1].map(|pair| bench["pairs"][pair]["messages"].as_u64().unwrap());
    assert!(first > 0 && second > 0 && bench["messages"] == first + second, "{bench}");
    assert_eq!(lab.text("status"), "0\n");
    assert_eq!([&events["nodes"], &events["events_built"], &events["events_lost"]], [4, 24000, 0]);
}

#[test]
fn the_event_builder_goes_on_without_a_killed_rank_and_stops_on_a_signal_to_any() {
    let script = "launch events --rate 60000 --json &
        after ' [1-9][0-9]* built'; kill -KILL $(cat pid1)
        after ' [1-9][0-9]* incomplete'; kill -INT $(cat pid3); wait
        grep '^{' out >summary.json";
    let Some(lab) = in_lab(script) else { return };
    let summary = lab.json("summary.json");
    assert_eq!([&summary["nodes_died"], &summary["events_corrupt"]], [1, 0]);
    assert_has(lab.text("log"), &["evfab: rank 1 (host1) died"]);
}

#[test]
fn with_fixed_addresses_the_launcher_gives_each_node_its_rank() {
    let script = "launch events --backend tcp --events 24000 --liveness 30 --deadline 30 --json \
        --addresses host0:7000,host1:7000,host2:7000,host3:7000";
    let Some(lab) = in_lab(script) else { return };
    let summaries = lab
        .text("out")
        .lines()
        .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap())
        .collect();
    assert_eq!(column(&summaries, "events_built"), json!(vec![6000; 4]));
}
