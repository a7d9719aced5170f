//! Launchers that cannot be installed here, played by the variables and files that they provide.

use std::process::Command;

use serde_json::json;

use crate::launched::in_lab_with;
use crate::{Folder, Running, assert_has, assert_refused, column};

const COMMANDS: [&str; 3] = ["conformance", "bench pingpong", "events"];

/// The file in which PALS describes a launch: a header of five tables, of which the third has the
/// node of each rank and the fourth the nodes' names.
fn apinfo(version: u64, nodes: &[&str], node_of_rank: &[i32]) -> Vec<u8> {
    let rank = |node: &i32| [0, 0, *node].map(i32::to_ne_bytes).concat();
    let ranks: Vec<u8> = node_of_rank.iter().flat_map(rank).collect();
    let names: String = nodes.iter().map(|name| format!("\0\0\0\0{name:\0<64}")).collect();
    let start = 8 * (2 + 5 * 3);
    let [middle, end] = [start + ranks.len(), start + ranks.len() + names.len()];
    let tables = [
        [52, start, 0],
        [12, start, 0],
        [12, start, node_of_rank.len()],
        [68, middle, nodes.len()],
        [48, end, 0],
    ];
    let header =
        [version, end as u64].into_iter().chain(tables.concat().into_iter().map(|n| n as u64));
    [header.flat_map(u64::to_le_bytes).collect(), ranks, names.into()].concat()
}

fn with(mut command: Command, variables: &str) -> Command {
    command.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
    command
}

#[test]
fn under_pals_the_ranks_find_each_other_with_no_option() {
    let folder = Folder::new();
    folder.write("apinfo", apinfo(5, &["host3", "host2", "host1"], &[2, 0, 1]));
    let script = "export PALS_APINFO=$PWD/apinfo PALS_APID=8c1f-4e2a PMI_SHARED_SECRET=1234567
        rank() { PALS_RANKID=$1 on $2 evfab conformance --filter a_batch --patience 4 --json; }
        rank 1 host3 & rank 2 host2 & rank 0 host1 >out 2>log; wait";
    let Some(lab) = in_lab_with(folder, script) else { return };
    let report = lab.json("out");
    assert_eq!((&report["passed"], &report["launcher"]), (&json!(true), &json!("pals")));
    assert_eq!(column(&report["hosts"], "name"), json!(["host1", "host3", "host2"]));
    assert_eq!(column(&report["links"], "status"), json!(vec!["passed"; 3]));
    assert!(!lab.text("log").contains("no EVFAB_TOKEN"));
}

#[test]
fn under_pals_a_rank_whose_peer_never_starts_fails() {
    let folder = Folder::new();
    folder.write("apinfo", apinfo(1, &["host2"], &[0, 0]));
    let script = "export PALS_APINFO=$PWD/apinfo PALS_APID=8c1f-4e2a
        for rank in 0 1; do
          PALS_RANKID=$rank on host2 evfab conformance --start-timeout 0.1 >>out 2>>log || echo $? >>status
        done";
    let Some(lab) = in_lab_with(folder, script) else { return };
    assert_eq!(lab.text("status"), "1\n1\n");
    assert_has(lab.text("log"), &["rank 1 did not join", "rank 1 did not reach rank 0"]);
}

#[test]
fn a_file_of_pals_that_cannot_be_read_starts_no_run() {
    let (folder, whole) = (Folder::new(), apinfo(5, &["a", "b"], &[1, 0]));
    let damaged =
        [apinfo(6, &["a"], &[0, 0]), apinfo(5, &["a"], &[1, 0]), apinfo(5, &["a"], &[-1])];
    let cut = [0, 70, 140, whole.len() - 1].map(|len| whole[..len].to_vec());
    for file in damaged.into_iter().chain(cut).chain([vec![0xff; 500]]) {
        folder.write("apinfo", file);
        let variables = "PALS_APINFO=apinfo PALS_APID=a PALS_RANKID=0";
        assert_refused(&mut with(folder.evfab("events"), variables), "--ranks N --rendezvous");
    }
}

#[test]
fn no_rank_of_a_launcher_that_says_too_little_runs_alone() {
    let folder = Folder::new();
    for (variables, words) in [
        ("PALS_RANKID=0", "how many ranks"),
        ("PALS_RANKID=1 PMI_SIZE=2", "where rank 0 is"),
        ("PMIX_RANK=0", "PMIX_RANK=0"),
        ("ALPS_APP_PE=3", "ALPS_APP_PE=3"),
        ("PMI_RANK=0 PMI_SIZE=4", "where rank 0 is"),
        ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2", "FLUX_TASK_RANK"),
        ("SLURM_PROCID=1", "SLURM_PROCID=1"),
        ("NEXT_YEARS_RANK=0", "NEXT_YEARS_RANK=0 looks like a rank"),
    ] {
        for command in COMMANDS {
            let log = assert_refused(&mut with(folder.evfab(command), variables), words);
            assert_has(log, &["--alone"]);
        }
    }
    assert_refused(&mut folder.evfab("conformance --ranks 2"), "no launcher");
    let alone = folder.evfab("events --alone --events 2400");
    let summary = Running::start(&mut with(alone, "NEXT_YEARS_RANK=1")).expect_status(0);
    assert_has(summary, &["4 nodes on sim"]);
}

#[test]
fn options_supply_what_a_launcher_does_not_say() {
    let script = "export EVFAB_TOKEN=secret
        rank() { PMIX_RANK=$1 on host$1 evfab bench stream --seconds 0.05 --json --ranks 2 --rendezvous host0:7000; }
        rank 1 & rank 0 >out 2>log; wait";
    let Some(lab) = in_lab_with(Folder::new(), script) else { return };
    assert_eq!(column(&lab.json("out")["pairs"], "hosts"), json!([["host0", "host1"]]));
}
