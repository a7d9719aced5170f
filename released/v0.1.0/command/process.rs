//! Runs an evfab in a folder of its own, with a time limit.

use std::fs::File;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

use super::stored::{self, PATIENCE};

pub const TODAY: &str = env!("CARGO_BIN_EXE_evfab");

/// Its port is below those that the system hands out, so it stays free.
pub fn free_address() -> String {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next =
        || 20_000 + (std::process::id() * 101 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 10_000;
    let mut addresses = std::iter::repeat_with(next).map(|port| format!("127.0.0.1:{port}"));
    addresses.find(|address| TcpListener::bind(address).is_ok()).unwrap()
}

pub fn wait_for<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = found() {
            return found;
        }
        assert!(began.elapsed() < 2 * PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// It is killed when dropped.
pub struct Process {
    child: Child,
    line: String,
    folder: TempDir,
}

impl Process {
    pub fn today(line: &str) -> Self {
        Self::start(Path::new(TODAY), line)
    }

    /// Words such as `EVFAB_TOKEN=t` set variables, and `{files}` is the folder of stored files.
    pub fn start(program: &Path, line: &str) -> Self {
        let (folder, mut command) = (tempfile::tempdir().unwrap(), Command::new(program));
        for name in ["EVFAB_TOKEN", "EVFAB_RENDEZVOUS", "EVFAB_LOG"] {
            command.env_remove(name);
        }
        for word in line.split_whitespace() {
            match word.split_once('=').filter(|_| word.starts_with("EVFAB_")) {
                Some((name, value)) => command.env(name, value),
                None => {
                    command.arg(word.replace("{files}", stored::path("files").to_str().unwrap()))
                }
            };
        }
        let [stdout, stderr] =
            ["stdout", "stderr"].map(|name| File::create(folder.path().join(name)).unwrap());
        let child =
            command.current_dir(&folder).stdin(Stdio::null()).stdout(stdout).stderr(stderr).spawn();
        Self { child: child.unwrap(), line: line.into(), folder }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A file that it wrote, or `stdout` or `stderr`.
    pub fn text(&self, name: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.path(name)).unwrap()).into()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn status(&mut self) -> Option<i32> {
        wait_for(&self.line, || self.child.try_wait().unwrap()).code()
    }

    #[track_caller]
    pub fn expect(&mut self, status: i32) -> &mut Self {
        assert_eq!(self.status(), Some(status), "evfab {}\n{}", self.line, self.text("stderr"));
        self
    }

    /// Waits for the first line of its output.
    pub fn json(&mut self) -> Value {
        let line = self.line.clone();
        wait_for(&line, || (self.has_ended() || self.text("stdout").contains('\n')).then_some(()));
        let parsed = serde_json::from_str(&self.text("stdout"));
        parsed.unwrap_or_else(|error| panic!("evfab {line}: {error}\n{}", self.text("stderr")))
    }

    pub fn listening(&mut self) -> String {
        self.json()["listening"].as_str().unwrap().into()
    }

    pub fn interrupt(&mut self) -> &mut Self {
        Command::new("sh")
            .args(["-c", &format!("kill -INT {}", self.child.id())])
            .status()
            .unwrap();
        self
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}
