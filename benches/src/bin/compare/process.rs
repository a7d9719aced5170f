//! Other programs, and the network namespace that they run in.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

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
    child: Child,
    name: String,
    started: Instant,
}

impl Process {
    /// What it prints must fit a pipe.
    pub fn start(command: &mut Command) -> Result<Self> {
        let name = format!("{command:?}");
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let child = child.map_err(|error| format!("cannot run {name}: {error}"))?;
        Ok(Self { child, name, started: Instant::now() })
    }

    /// Looks seldom, so as not to disturb a run. Returns whether the program still runs.
    fn runs_after(&mut self, pause: Duration) -> Result<bool> {
        if self.started.elapsed() > PATIENCE {
            return Err(format!("{} is not done after {PATIENCE:?}", self.name).into());
        }
        std::thread::sleep(pause);
        Ok(self.child.try_wait()?.is_none())
    }

    /// Waits until something listens at the TCP `port`.
    pub fn until_listening(mut self, port: u16) -> Result<Self> {
        let listening = format!(":{port:04X} 00000000:0000 0A");
        while !std::fs::read_to_string("/proc/net/tcp")?.contains(&listening) {
            if !self.runs_after(Duration::from_millis(5))? {
                let name = self.name.clone();
                return Err(format!("{name} did not listen: {}", self.finish()?).into());
            }
        }
        Ok(self)
    }

    /// Waits for its success, and returns what it printed.
    pub fn finish(mut self) -> Result<String> {
        while self.child.try_wait()?.is_none() && self.runs_after(Duration::from_millis(20))? {}
        let said = self.child.stdout.take().map(std::io::read_to_string).transpose()?;
        let (said, status) = (said.unwrap_or_default(), self.child.wait()?);
        if status.success() {
            return Ok(said);
        }
        let log = self.child.stderr.take().map(std::io::read_to_string).transpose()?;
        Err(format!("{} failed, {status}: {said}{}", self.name, log.unwrap_or_default()).into())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn output(command: &mut Command) -> Result<String> {
    Process::start(command)?.finish()
}
