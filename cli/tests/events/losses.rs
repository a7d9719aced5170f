//! What the command makes of restarts, loss, and a parent that does not read.

use std::process::Output;
use std::time::Duration;

use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Signal, kill_process, pidfd_getfd, pidfd_open,
};
use serde_json::Value;

use crate::{
    LocalRun, RELAXED, account, await_blocks, await_whole_events, evfab, has_tcp, journal, result,
    totals,
};

fn simulate(options: &str, faults: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("plan"), format!("evfab-plan 1\n{faults}\n")).unwrap();
    let output =
        evfab(&format!("events --plan plan --journal . {options}")).current_dir(&folder).output();
    // This checks that no event was delivered twice.
    journal(folder.path(), 4);
    output.unwrap()
}

/// The summary of a run that ended with status 1 and this cause.
#[track_caller]
fn failed(output: Output, cause: &str) -> Value {
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && said.contains(cause), "{said}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn a_simulated_run_goes_on_after_all_nodes_were_down() {
    for nodes in [1, 3] {
        let crashes = (0..nodes).map(|rank| format!("crash node=node{rank} at=1ms for=5ms\n"));
        let options = format!("--nodes {nodes} --events 10000 --rate 1000000 --block-events 100");
        let summary = result(simulate(&options, &crashes.collect::<String>()));
        let [built, incomplete, _, lost] = account(&summary);
        assert!(built > 9500 && built + incomplete + lost == 10_000, "{summary}");
        assert_eq!(summary["nodes_died"], nodes);
    }
    failed(simulate("--nodes 1 --seconds 1", "crash node=node0 at=1ms"), "none restarts");
}

#[test]
fn loss_is_a_failure_with_the_flag_and_total_loss_without_it() {
    let (options, crash) = ("--seconds 0.01 --rate 1000000", "crash node=node1 at=5ms");
    let summary = result(simulate(options, crash));
    assert!(summary["fragments_lost"]["in_flight"].as_u64() > Some(0), "{summary}");
    assert_eq!(
        failed(simulate(&format!("{options} --fail-on-loss"), crash), "not every event"),
        summary
    );

    failed(simulate(options, &format!("{crash}\ncrash node=node2 at=5ms")), "too few nodes");
    let summary = failed(simulate("--events 100000 --sink-rate 0", ""), "built nothing");
    assert!(summary["fragments_lost"]["not_taken"].as_u64() > Some(0), "{summary}");
}

#[test]
fn a_journal_that_cannot_be_written_fails_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let script = format!(
        "trap '' XFSZ; ulimit -f 1; exec {} events --nodes 1 --journal .",
        env!("CARGO_BIN_EXE_evfab")
    );
    let output = std::process::Command::new("sh")
        .args(["-c", &format!("{script} --events 600000 --json")])
        .current_dir(&folder)
        .output();
    let summary = failed(output.unwrap(), "the sink failed: cannot write the journal");
    assert!(account(&summary)[3] >= 600, "{summary}");
}

#[test]
fn a_run_with_a_restarted_process_ends_when_its_time_is_up() {
    if !has_tcp() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let options =
        format!("--backend tcp --nodes 4 --seconds 6 --rate 2000 --restart-after 1 {RELAXED}");
    let mut run = LocalRun::start_with(&options, folder.path());
    await_blocks(folder.path(), 4, |blocks| !blocks.is_empty());
    kill_process(run.process_of(1), Signal::KILL).unwrap();
    let summary = result(run.wait());
    // A window is 57,600 events.
    assert!(
        summary["nodes_died"] == 1 && summary["events_total"].as_u64() < Some(30_000),
        "{summary}"
    );
}

#[test]
fn processes_that_are_all_killed_at_once_repeat_no_event() {
    if !has_tcp() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut run = LocalRun::start(3, folder.path(), RELAXED);
    let processes = [0, 1, 2].map(|rank| run.process_of(rank));
    await_whole_events(folder.path(), 3);
    for signal in [Signal::STOP, Signal::KILL] {
        processes.iter().for_each(|process| kill_process(*process, signal).unwrap());
    }
    run.process_of(2);
    let before = journal(folder.path(), 3).len();
    await_blocks(folder.path(), 3, |blocks| blocks.len() > before + 50);
    let summary = run.interrupt();
    let (blocks, [built, incomplete, _, lost]) = (journal(folder.path(), 3), account(&summary));
    assert_eq!(built + incomplete + lost, blocks.last().unwrap().ids.end, "{summary}");
    assert!(built <= totals(blocks.iter()).0 && summary["nodes_died"] == 3, "{summary}");
}

#[test]
fn a_paused_parent_does_not_hold_up_its_nodes() {
    if !has_tcp() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let options =
        format!("--backend tcp --sources 2 --builders 2 --rate 2000 --block-events 20 {RELAXED}");
    let mut run = LocalRun::start_with(&options, folder.path());
    let nodes = [0, 1, 2, 3].map(|rank| run.process_of(rank));
    await_blocks(folder.path(), 4, |blocks| !blocks.is_empty());
    run.signal(Signal::STOP);
    // Reports take half a minute to fill a node's socket, unless the system lets this test shrink it.
    let shrink = |node: &Pid| {
        let process = pidfd_open(*node, PidfdFlags::empty())?;
        set_socket_send_buffer_size(pidfd_getfd(process, 1, PidfdGetfdFlags::empty())?, 1)
    };
    std::thread::sleep(Duration::from_secs(if nodes.iter().try_for_each(shrink).is_ok() {
        2
    } else {
        40
    }));
    let before = journal(folder.path(), 4).len();
    await_blocks(folder.path(), 4, |blocks| blocks.len() > before + 100);
    run.signal(Signal::CONT);
    assert_eq!(account(&run.interrupt())[1..], [0, 0, 0]);
}
