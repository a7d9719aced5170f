//! Other programs, and the network namespace that they run in.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use evfab_cluster::process::{ProcessEvent, Supervisor};

use crate::Result;

const ISOLATED: &str = "EVFAB_COMPARE_IS_ISOLATED";
const PATIENCE: Duration = Duration::from_secs(60);

/// Starts this program again in a network namespace that has only loopback. The servers of
/// `fi_pingpong` and `ucx_perftest` listen on every address, and there they meet no one else.
pub fn isolate(congestion_control: &str) -> Result<()> {
    if std::env::var_os(ISOLATED).is_some() {
        let chosen =
            std::fs::write("/proc/sys/net/ipv4/tcp_congestion_control", congestion_control);
        return Ok(chosen.map_err(|error| format!("cannot use {congestion_control:?}: {error}"))?);
    }
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--net", "sh", "-c", r#"ip link set lo up && exec "$@""#]);
    unshare.arg("sh").arg(std::env::current_exe()?).args(std::env::args_os().skip(1));
    Err(format!("cannot run unshare: {}", unshare.env(ISOLATED, "1").exec()).into())
}

/// A program that is ended when this is dropped.
pub struct Process {
    supervisor: Supervisor,
    name: String,
    output: String,
}

impl Process {
    pub fn start(command: Command) -> Self {
        let (mut supervisor, name) = (Supervisor::new(), format!("{command:?}"));
        supervisor.spawn(0, command);
        Self { supervisor, name, output: String::new() }
    }

    /// Waits a moment. Returns whether the program has ended in success.
    fn has_succeeded(&mut self) -> Result<bool> {
        match self.supervisor.next_event() {
            Some((_, ProcessEvent::Line(line))) => self.output += &(line + "\n"),
            Some((_, ProcessEvent::Ended(exit))) if exit.code == Some(0) => return Ok(true),
            Some((_, ProcessEvent::Ended(exit))) => {
                return Err(format!("{} failed, {exit}: {}", self.name, self.output).into());
            }
            None if self.supervisor.elapsed() > PATIENCE => {
                return Err(format!("{} is not done after {PATIENCE:?}", self.name).into());
            }
            None => {}
        }
        Ok(false)
    }

    /// Waits until something listens at the TCP `port`.
    pub fn until_listening(mut self, port: u16) -> Result<Self> {
        let listening = format!(":{port:04X} 00000000:0000 0A");
        while !std::fs::read_to_string("/proc/net/tcp")?.contains(&listening) {
            if self.has_succeeded()? {
                return Err(format!("{} did not listen: {}", self.name, self.output).into());
            }
        }
        Ok(self)
    }

    /// Waits for its success, and returns what it printed.
    pub fn finish(mut self) -> Result<String> {
        while !self.has_succeeded()? {}
        Ok(self.output)
    }
}

pub fn output(command: Command) -> Result<String> {
    Process::start(command).finish()
}
