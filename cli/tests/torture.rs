//! `evfab torture` as a user runs it.

use std::process::{Command, Output};

use serde_json::Value;

fn torture(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_evfab")).arg("torture").args(arguments).output().unwrap()
}

fn report(arguments: &[&str]) -> Value {
    let output = torture(&[arguments, &["--json"]].concat());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn seeds_pass_and_every_kind_of_fault_strikes() {
    let report = report(&["--seeds", "0..200"]);
    assert_eq!((&report["seeds"], &report["failures"]), (&200.into(), &0.into()));
    let faults = report["faults"].as_object().unwrap();
    assert!(
        faults.len() >= 15 && faults.values().all(|count| count.as_u64() > Some(0)),
        "{report}"
    );
}

#[test]
fn the_hash_depends_on_the_seeds_and_the_profile_and_not_on_the_process() {
    let hash =
        |seeds, backend| report(&["--seeds", seeds, "--backend", backend])["trace_hash"].clone();
    assert_eq!(hash("5..15", "sim"), hash("5..=14", "sim"));
    assert_ne!(hash("5..15", "sim"), hash("6..16", "sim"));
    assert_ne!(hash("5..15", "sim"), hash("5..15", "sim:tcp"));
}

#[test]
fn a_saved_plan_replays_and_has_a_timeline() {
    let folder = tempfile::tempdir().unwrap();
    let [plan, timeline] =
        ["a.plan", "a.json"].map(|name| folder.path().join(name).display().to_string());
    let first = report(&["--seeds", "4", "--save-plan", &plan]);
    assert_eq!(first, report(&["--plan", &plan, "--timeline", &timeline]));
    let timeline: Value = serde_json::from_slice(&std::fs::read(timeline).unwrap()).unwrap();
    assert!(timeline["traceEvents"].as_array().unwrap().len() > 10);
}

#[test]
fn a_node_that_never_comes_back_fails_the_run() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "evfab-plan 1\nbusy node=node0 nth=2\ncrash node=node1 at=1ms\n")
        .unwrap();
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_evfab"));
    let output = command
        .args(["torture", "--plan"])
        .arg(file.path())
        .env("TMPDIR", folder.path())
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{stderr}");
    assert!(
        stderr.contains("from 2 fault(s) to 1") && stderr.contains("torture --plan"),
        "{stderr}"
    );
}

#[test]
fn bad_usage_names_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let plan = |name: &str, line: &str| {
        let path = folder.path().join(name);
        std::fs::write(&path, format!("evfab-plan 1\n{line}\n")).unwrap();
        path.display().to_string()
    };
    let (typo, stranger) = (plan("a", "crahs node=node0 at=1ms"), plan("b", "crash node=x at=1ms"));
    for (arguments, cause) in [
        (["--seeds", "9..3"], "A below B"),
        (["--seeds", "many"], "\"many\""),
        (["--backend", "tcp"], "in the simulator"),
        (["--backend", "sim:ib"], "sim:verbs"),
        (["--plan", "missing.plan"], "missing.plan"),
        (["--plan", &typo], "line 2"),
        (["--plan", &stranger], "no node \"x\""),
    ] {
        let output = torture(&arguments);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && stderr.contains(cause),
            "{arguments:?}: {stderr}"
        );
    }
}
