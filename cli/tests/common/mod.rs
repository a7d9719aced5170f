//! Commands in a folder of their own, in the foreground and in the background.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Stdio};

use tempfile::TempDir;

pub(crate) const EVFAB: &str = env!("CARGO_BIN_EXE_evfab");

/// Where a command leaves its files.
pub(crate) struct Folder(pub(crate) TempDir);

impl Folder {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub(crate) fn evfab(&self, arguments: &str) -> Command {
        self.command(&[EVFAB], arguments)
    }

    /// Under a limit such as `-n 64`, as `ulimit` takes it.
    pub(crate) fn limited_evfab(&self, limit: &str, arguments: &str) -> Command {
        self.command(
            &["sh", "-c", &format!(r#"ulimit {limit} && exec "$0" "$@""#), EVFAB],
            arguments,
        )
    }

    fn command(&self, program: &[&str], arguments: &str) -> Command {
        let mut command = Command::new(program[0]);
        command.args(&program[1..]).args(arguments.split_whitespace()).current_dir(&self.0);
        command.env_remove("EVFAB_TOKEN").env_remove("EVFAB_RENDEZVOUS");
        command
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.0.path().join(name), contents).unwrap();
    }
}

/// A command in the background, which ends with the test.
pub(crate) struct Running(pub(crate) Child, Lines<BufReader<ChildStderr>>);

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let logs = BufReader::new(child.stderr.take().unwrap()).lines();
        Self(child, logs)
    }

    #[track_caller]
    pub(crate) fn log_line_with(&mut self, words: &str) -> String {
        let mut before = Vec::new();
        let mut lines =
            self.1.by_ref().map(Result::unwrap).inspect(|line| before.push(line.clone()));
        lines
            .find(|line| line.contains(words))
            .unwrap_or_else(|| panic!("{words:?} in {before:#?}"))
    }

    /// Returns its standard output.
    #[track_caller]
    pub(crate) fn expect_status(&mut self, status: i32) -> String {
        let result = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        let logs: Vec<_> = self.1.by_ref().map(Result::unwrap).collect();
        assert_eq!(self.0.wait().unwrap().code(), Some(status), "{result}\n{}", logs.join("\n"));
        result
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[track_caller]
pub(crate) fn assert_has(text: impl ToString, words: &[&str]) {
    let text = text.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}

/// The command ends with status 2 and no result. Returns its log, which has `words`.
#[track_caller]
pub(crate) fn assert_refused(command: &mut Command, words: &str) -> String {
    let output = command.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_has(&log, &[words]);
    assert!(output.status.code() == Some(2) && output.stdout.is_empty(), "{command:?}: {output:?}");
    log
}
