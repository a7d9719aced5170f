//! Every released command line keeps its exit status and the keys of its JSON.

use std::net::TcpListener;

use super::process::{Process, free_address};
use super::stored::{self, Compare, assert_keeps, library};

fn lines(name: &str) -> Vec<String> {
    let text = stored::text(&format!("command/{name}.txt"));
    text.lines().filter(|line| !line.starts_with('#')).map(String::from).collect()
}

fn run_all(name: &str) {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    for mut line in lines(name) {
        line = line.replace("{taken}", &taken.local_addr().unwrap().to_string());
        for place in ["{a}", "{b}", "{closed}"] {
            if line.contains(place) {
                line = line.replace(place, &free_address());
            }
        }
        let [status, report, commands] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let mut processes: Vec<_> = commands.split(" & ").map(Process::today).collect();
        for process in &mut processes {
            process.expect(status.parse().unwrap());
        }
        if report != "-" {
            let compare = if report.starts_with('=') { Compare::Values } else { Compare::Types };
            let stored = stored::json(&format!("reports/{}.json", report.trim_start_matches('=')));
            assert_keeps(&stored, &processes[0].json(), compare, report);
        }
    }
}

/// Options are read in order, so `--help` is reached only if the one before it is sound.
#[test]
fn every_option_is_accepted() {
    Process::today("events --no-such-option --help").expect(2);
    Process::today("events --seconds=soon --help").expect(2);
    for line in lines("flags") {
        let (command, options) = line.split_once(": ").unwrap();
        for option in options.split(' ') {
            Process::today(&format!("{command} {option} --help")).expect(0);
        }
    }
}

#[test]
fn commands_without_libfabric_keep_their_status_and_keys() {
    run_all("without-libfabric");
}

#[test]
fn commands_on_one_host_keep_their_status_and_keys() {
    let Some(_) = library() else { return };
    run_all("on-one-host");
}

#[test]
fn commands_as_two_hosts_keep_their_status_and_keys() {
    let Some(_) = library() else { return };
    run_all("as-two-hosts");
}
