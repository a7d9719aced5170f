//! A bad value is named once, before the run, with status 2.

use evfab_test_support::library;

use crate::common::{Folder, assert_refused};

#[track_caller]
fn assert_only_line(folder: &Folder, arguments: &str, words: &str) {
    let log = assert_refused(&mut folder.evfab(arguments), words);
    // clap adds a line that points to --help.
    let said = log.lines().filter(|line| !line.is_empty() && !line.contains("try '--help'"));
    assert_eq!(said.count(), 1, "{arguments}: {log}");
}

#[track_caller]
fn assert_check_and_run_refuse(cases: &[(&str, &str)]) {
    let folder = Folder::new();
    folder.write("plan", "evfab-plan 1\ncrash node=node9 at=1ms\n");
    for (options, words) in cases {
        for command in ["events --check", "events"] {
            assert_only_line(&folder, &format!("{command} {options}"), words);
        }
    }
}

#[test]
fn a_check_refuses_what_a_simulated_run_would() {
    assert_check_and_run_refuse(&[
        ("--plan absent", "\"absent\": No such file"),
        ("--plan plan", "node9"),
        ("--liveness 1e-6", "--liveness"),
        ("--peer-timeout 1us", "--peer-timeout"),
        ("--quorum-timeout 1e-6", "--quorum-timeout"),
        ("--seconds 1e-12", "--seconds"),
        ("--quorum 5", "a quorum of 5"),
        ("--journal plan/folder", "plan/folder"),
        ("--backend sim --listen 127.0.0.1:0", "cannot join two hosts"),
    ]);
}

#[test]
fn a_check_refuses_what_a_real_run_would() {
    if library().is_some() {
        let one_node = "--backend tcp --rank 1 --addresses";
        assert_check_and_run_refuse(&[
            ("--backend tcp --credits 1000", "1000 credits"),
            ("--backend tcp --nodes 257", "at most 256"),
            ("--backend nonesuch", "nonesuch"),
            ("--backend tcp --device nonesuch", "nonesuch"),
            ("--backend tcp --libfabric /no/such.so", "/no/such.so"),
            ("--backend tcp --journal plan", "\"plan\""),
            (&format!("{one_node} 127.0.0.1:1,127.0.0.1:0 --credits 1000"), "1000 credits"),
            (&format!("{one_node} 127.0.0.1:1,127.0.0.1:0 --credits 1000 --lseb"), "1000 credits"),
            (&format!("{one_node} 127.0.0.1:0,127.0.0.1:0"), "port 0"),
            (&format!("{one_node} 127.0.0.1:1,127.0.0.1:1"), "the same address"),
        ]);
    }
}

#[test]
fn a_check_leaves_no_file() {
    let folder = Folder::new();
    for journal in [".", "new/folder"] {
        let check = folder.evfab(&format!("events --check --journal {journal}")).output().unwrap();
        evfab_test_support::assert_success(&check);
    }
    assert_eq!(std::fs::read_dir(&folder.0).unwrap().count(), 0);
}

#[test]
fn the_other_commands_refuse_before_they_run() {
    let (folder, endless) = (Folder::new(), "torture --seeds 0..1000000000");
    for (arguments, words) in [
        (&*format!("{endless} --timeline absent/file"), "absent/file"),
        (&format!("{endless} --save-plan ."), "\".\""),
        (&format!("{endless} --save-plan same --timeline ./same"), "both be written"),
        ("conformance --junit same --html ./same", "both be written"),
        ("bench fragments --size 2MiB", "at most 1 MiB"),
        ("bench stream --cpu 100000", "CPU 100000"),
        ("bench stream --connect 127.0.0.1:0", "port 0"),
        ("ping 127.0.0.1:1 --timeout 1e-9", "--timeout"),
    ] {
        assert_only_line(&folder, arguments, words);
    }
}
