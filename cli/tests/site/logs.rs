//! A log that cannot be written, or that nobody reads, never ends or stalls a run.

use std::fs::File;
use std::io::{self, Write};
use std::process::{Command, Stdio};

use evfab_test_support::library;

use crate::common::{Folder, assert_has};

/// Each with words of its result. All start child processes, which log too.
const RUNS: [(&str, &str); 3] = [
    ("events --backend tcp --events 6000 --liveness 30 --deadline 30", "6000 built"),
    ("conformance --backend tcp --filter a_batch", "1 passed, 0 failed"),
    ("bench stream --backend tcp --seconds 0.01", "messages a second"),
];

fn assert_all_run(command: impl Fn(&Folder, &str) -> Command, log: impl Fn() -> Stdio) {
    for (arguments, words) in RUNS.iter().filter(|_| library().is_some()) {
        let folder = Folder::new();
        let mut command = command(&folder, arguments);
        command.env("EVFAB_LOG", "debug").env("FI_LOG_LEVEL", "info").stderr(log());
        let output = command.output().unwrap();
        assert!(output.status.success(), "{arguments}: {output:?}");
        assert_has(String::from_utf8_lossy(&output.stdout), &[words]);
    }
}

#[test]
fn a_full_device() {
    assert_all_run(Folder::evfab, || File::create("/dev/full").unwrap().into());
}

#[test]
fn a_file_at_its_limit() {
    let command = |folder: &Folder, arguments: &str| folder.limited_evfab("-f 0", arguments);
    assert_all_run(command, || tempfile::tempfile().unwrap().into());
}

#[test]
fn a_closed_pipe() {
    assert_all_run(Folder::evfab, || io::pipe().unwrap().1.into());
}

#[test]
fn a_pipe_that_nobody_reads() {
    let (_reader, mut writer) = io::pipe().unwrap();
    let room = rustix::pipe::fcntl_getpipe_size(&writer).unwrap();
    writer.write_all(&vec![b'\n'; room]).unwrap();
    assert_all_run(Folder::evfab, || writer.try_clone().unwrap().into());
}

#[test]
fn a_failure_keeps_its_status() {
    let mut command = Folder::new().evfab("events --credits 0");
    command.current_dir("/").stderr(File::create("/dev/full").unwrap());
    assert_eq!(command.status().unwrap().code(), Some(2));
}
