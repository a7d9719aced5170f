//! The released `evfab` and today's as each other's peer. `scripts/check-mixed` runs these.
//!
//! Where a protocol has the version that it was released with, the two must work together. The
//! cluster's and the event-building node's have a later one, so their refusal is tested instead.

use std::path::PathBuf;

use crate::v0_1_0::process::{Process, TODAY, free_address};

/// The two programs, in both orders.
fn pairs() -> [[PathBuf; 2]; 2] {
    let released = std::env::var_os("EVFAB_RELEASED").expect("EVFAB_RELEASED names no program");
    [[released.clone().into(), TODAY.into()], [TODAY.into(), released.into()]]
}

#[test]
#[ignore = "needs the released evfab"]
fn ping_reaches_echo() {
    for [server, client] in pairs() {
        for backend in ["tcp", "tcp:rdm", "shm"] {
            let common = format!("--json --backend {backend}");
            let mut echo = Process::start(&server, &format!("echo {common} --listen 127.0.0.1:0"));
            // One frame, several, and on shm a read from the sender's process.
            for size in ["0", "6KiB", "1MiB"] {
                let address = echo.listening();
                let line = format!("ping {address} {common} --size {size} --count 3 --timeout 60");
                assert_eq!(Process::start(&client, &line).expect(0).json()["received"], 3);
            }
            echo.interrupt().expect(0);
        }
    }
}

#[test]
#[ignore = "needs the released evfab"]
fn every_benchmark_runs() {
    for [server, client] in pairs() {
        for (kind, count) in
            [("pingpong", "round_trips"), ("stream", "messages"), ("fragments", "messages")]
        {
            let common = format!("bench {kind} --json --backend tcp");
            let mut serving = Process::start(&server, &format!("{common} --listen 127.0.0.1:0"));
            let line = format!("{common} --seconds 0.1 --connect {}", serving.listening());
            assert!(Process::start(&client, &line).expect(0).json()[count].as_u64() > Some(0));
            serving.expect(0);
        }
    }
}

#[test]
#[ignore = "needs the released evfab"]
fn two_nodes_refuse_each_other_and_name_both_versions() {
    for programs in pairs() {
        for backend in ["tcp", "tcp:rdm", "shm"] {
            let line = format!(
                "events --backend {backend} --addresses {},{} --quorum-timeout 5",
                free_address(),
                free_address()
            );
            let start =
                |rank: usize| Process::start(&programs[rank], &format!("{line} --rank {rank}"));
            for (mut node, status) in [0, 1].map(start).into_iter().zip([1, 2]) {
                let words = node.expect(status).text("stderr");
                let names = |[theirs, ours]: [u8; 2]| {
                    words.contains(&format!("version is {theirs} and this node's is {ours}"))
                };
                assert!(names([1, 2]) || names([2, 1]), "on {backend}: {words}");
            }
        }
    }
}

/// Ranks work together only if their suites have the same cases.
#[test]
#[ignore = "needs the released evfab"]
fn two_ranks_pass_a_case_or_name_both_versions() {
    let common = "conformance --json --filter sends_complete_once";
    for programs in pairs() {
        let versions = programs.each_ref().map(|program| {
            let report = Process::start(program, &format!("{common} --backend sim")).json();
            report["hosts"][0]["evfab"].as_str().unwrap().to_owned()
        });
        let line = format!("{common} --backend tcp --patience 10 --token t --rank-timeout 120");
        let address = free_address();
        let mut leader = Process::start(&programs[0], &format!("{line} --listen {address}"));
        let mut follower = Process::start(&programs[1], &format!("{line} --connect {address}"));
        if versions[0] == versions[1] {
            assert_eq!(leader.expect(0).json()["runs"][0]["passed"], 1);
            follower.expect(0);
            continue;
        }
        for words in [leader.expect(1).text("stderr"), follower.expect(2).text("stderr")] {
            assert!(versions.iter().all(|version| words.contains(version)), "{words}");
        }
    }
}
