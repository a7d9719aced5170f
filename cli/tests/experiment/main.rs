//! A run as an experiment has it: described in a file, written to disk, consumed and watched.

#[path = "../common/mod.rs"]
mod common;
mod described;
mod files;
#[cfg(feature = "metrics")]
mod metrics;
mod processes;

use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::common::Running;

/// Long enough that a busy machine is not taken for a dead node.
const TCP: &str = "events --backend tcp --peer-timeout 30 --source-timeout 30";

/// The result of a command that ends with `status`, and its log.
#[track_caller]
fn run(mut command: Command, status: i32) -> (Value, String) {
    let output = command.arg("--json").output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(status), "{command:?}: {log}");
    (serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{command:?}: {log}")), log)
}

fn start(mut command: Command) -> Running {
    Running::start(command.arg("--json"))
}

#[track_caller]
fn finish(running: &mut Running, status: i32) -> Value {
    serde_json::from_str(&running.expect_status(status)).unwrap()
}

#[track_caller]
fn count(result: &Value, key: &str) -> u64 {
    result[key].as_u64().unwrap_or_else(|| panic!("{key} in {result}"))
}

fn signal(running: &Running, signal: Signal) {
    kill_process(Pid::from_child(&running.0), signal).unwrap();
}

/// Ports that were free a moment ago, at an address of this process's own.
fn free_addresses<const N: usize>() -> [std::net::SocketAddr; N] {
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let listeners = [(); N].map(|()| {
        std::net::TcpListener::bind((std::net::Ipv4Addr::new(127, a | 64, b, c), 0)).unwrap()
    });
    listeners.map(|listener| listener.local_addr().unwrap())
}
