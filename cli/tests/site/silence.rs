//! Every wait for a child or a peer has a deadline, and the error says who did not answer.

use std::path::Path;
use std::time::Duration;

use evfab_test_support::{compile_c, library};
use rustix::process::{Pid, Signal, kill_process};

use crate::at_once;
use crate::common::{Folder, Running, assert_has};

/// A child of the command, once it has computed for a third of a second.
fn busy_child(command: &mut Running) -> Option<Pid> {
    let parent = command.0.id();
    let look = || {
        let children = std::fs::read_to_string(format!("/proc/{parent}/task/{parent}/children"));
        let child: i32 = children.ok()?.split_whitespace().next()?.parse().ok()?;
        let status = std::fs::read_to_string(format!("/proc/{child}/stat")).ok()?;
        let ticks = status.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap());
        Pid::from_raw(child).filter(|_| ticks.sum::<u64>() > 33)
    };
    while command.0.try_wait().unwrap().is_none() {
        if let Some(child) = look() {
            return Some(child);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    None
}

#[track_caller]
fn assert_fails(command: &mut Running, words: &[&str]) {
    assert_has(command.log_line_with("evfab: "), words);
    command.expect_status(1);
}

#[test]
fn a_benchmark_names_its_stopped_child() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    for options in ["pingpong", "stream --api async", "fragments"] {
        let arguments = format!("bench {options} --backend tcp --seconds 600 --timeout 2");
        let mut bench = Running::start(&mut folder.evfab(&arguments));
        // On a loaded machine it may give up sooner, and must then say the same.
        if let Some(child) = busy_child(&mut bench) {
            kill_process(child, Signal::STOP).unwrap();
        }
        assert_fails(&mut bench, &["the serving side (process "]);
    }
}

#[test]
fn a_serving_side_gives_up_when_nobody_comes() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    for api in ["poll", "async"] {
        let serve = "bench stream --backend tcp --listen 127.0.0.1:0 --start-timeout 0.1";
        let mut bench = Running::start(&mut folder.evfab(&format!("{serve} --api {api}")));
        assert_fails(&mut bench, &["no driving side connected to 127.0.0.1:", "100ms"]);
    }
}

#[test]
fn a_child_that_hangs_at_its_start_is_named() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/site/stop_at_start.c");
    let Some(preload) = compile_c(&source, &folder.0, &["-shared", "-fPIC"]) else { return };
    let cases = [
        ("bench stream --timeout 0.5", "the serving side (process"),
        ("events --nodes 1 --start-timeout 0.5", "rank 0 did not answer"),
    ];
    at_once(cases, |(arguments, who)| {
        let mut command = folder.evfab(&format!("{arguments} --backend tcp"));
        command.env("LD_PRELOAD", &preload).env("STOP_AT", "--end-with-parent");
        assert_fails(&mut Running::start(&mut command), &[who, "did not answer within 500ms"]);
    });
}

#[test]
fn a_run_whose_nodes_all_hang_ends_and_names_them() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let arguments = "events --backend tcp --rate 60000 --liveness 5 --quorum-timeout 5";
    let mut run = Running::start(&mut folder.evfab(arguments));
    let nodes = [(); 2].map(|()| run.log_line_with(" is process "));
    while run.log_line_with(" built").contains(" 0 built") {}
    for line in nodes {
        let node = Pid::from_raw(line.rsplit(' ').next().unwrap().parse().unwrap()).unwrap();
        kill_process(node, Signal::STOP).unwrap();
    }
    assert_fails(&mut run, &["rank 0 did not answer within 5s", "rank 1 did not answer within 5s"]);
}
