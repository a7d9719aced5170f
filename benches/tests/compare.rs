//! The comparison still runs every program and fills the manual. No figure is judged.

use std::path::Path;
use std::process::Command;

use evfab_test_support::{assert_success, build, library, missing, not_here};

const COMPARE: &str = env!("CARGO_BIN_EXE_compare");

fn shell(line: &str) -> bool {
    Command::new("sh").args(["-c", line]).output().is_ok_and(|output| output.status.success())
}

fn can_run() -> bool {
    let tools = ["cc", "valgrind", "fi_pingpong", "ucx_perftest"];
    if let Some(tool) = tools.iter().find(|tool| !shell(&format!("command -v {tool}"))) {
        missing(format_args!("{tool} is not installed"));
    } else if !Path::new(COMPARE).with_file_name("evfab").exists() {
        missing("evfab is not built; test the whole workspace");
    } else if !shell("unshare --map-root-user --net ip link set lo up && [ $(nproc) -gt 1 ]") {
        not_here("this needs two CPUs, `ip` and the right to make a network namespace");
    } else {
        return library().is_some();
    }
    false
}

#[test]
fn every_program_runs_and_the_manual_is_rewritten() {
    if !can_run() {
        return;
    }
    let docs = tempfile::tempdir().unwrap();
    let page = docs.path().join("performance.md");
    std::fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/performance.md"), &page).unwrap();
    let compare = |arguments: &str| {
        let mut command = Command::new(COMPARE);
        command.current_dir(&docs).args(arguments.split(' '));
        command.args([
            "--seconds=0.002",
            "--tries=1",
            "--samples=samples",
            "--docs=.",
            "--libfabric",
        ]);
        let output = command.arg(build("2.6.0").unwrap_or("system".into())).output().unwrap();
        assert_success(&output);
        String::from_utf8(output.stdout).unwrap()
    };
    compare("--backend=tcp --rounds=1 --quick");
    let printed = compare("--backend=shm --rounds=0 --sweep-rounds=1 --size=1024");

    // The size, and a ratio for each of the five programs beside C.
    let pingpong = printed.lines().find(|line| line.starts_with("| 1 KiB |")).expect(&printed);
    assert_eq!(pingpong.matches('(').count(), 5, "{printed}");
    assert!(std::fs::read_to_string(page).unwrap().contains("| Over 1 rounds | Target | tcp "));
    for plot in ["plots/pingpong.svg", "plots/stream.svg"] {
        assert!(std::fs::read_to_string(docs.path().join(plot)).unwrap().contains("UCX"));
    }
}
