//! Runs across hosts, and the reports, as an administrator meets them.

mod by_hand;
mod launched;
mod reports;

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

const EVFAB: &str = env!("CARGO_BIN_EXE_evfab");
const ALL_REPORTS: &str = "--json-file report.json --junit report.xml --html report.html";

/// Where a command leaves its files.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn evfab(&self, arguments: &str) -> Command {
        let mut command = Command::new(EVFAB);
        command.args(arguments.split_whitespace()).current_dir(&self.0);
        command.env_remove("EVFAB_TOKEN").env_remove("EVFAB_RENDEZVOUS");
        command
    }

    #[track_caller]
    fn text(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).expect(name)
    }

    #[track_caller]
    fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.text(name)).expect(name)
    }

    /// The names of the failed tests in `report.xml`, whose counts must be right.
    fn junit_failures(&self) -> Vec<String> {
        let text = self.text("report.xml");
        let document = roxmltree::Document::parse(&text).unwrap();
        for suite in document.descendants().filter(|node| node.has_attribute("tests")) {
            for (attribute, tag) in
                [("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")]
            {
                let count = suite.descendants().filter(|node| node.has_tag_name(tag)).count();
                assert_eq!(suite.attribute(attribute), Some(&*count.to_string()));
            }
        }
        let failures = document.descendants().filter(|node| node.has_tag_name("failure"));
        failures.map(|node| node.parent().unwrap().attribute("name").unwrap().into()).collect()
    }
}

/// A command in the background, which ends with the test.
struct Running(Child, Lines<BufReader<ChildStderr>>);

impl Running {
    fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let logs = BufReader::new(child.stderr.take().unwrap()).lines();
        Self(child, logs)
    }

    #[track_caller]
    fn log_line_with(&mut self, words: &str) -> String {
        self.1.by_ref().map(Result::unwrap).find(|line| line.contains(words)).expect(words)
    }

    /// Returns its standard output.
    #[track_caller]
    fn expect_status(&mut self, status: i32) -> String {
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

/// One field of each item of a list.
fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

/// The items of a list for which a field has this value.
fn having(list: &Value, field: &str, value: impl Into<Value>) -> Value {
    let value = value.into();
    list.as_array().unwrap().iter().filter(|item| item[field] == value).cloned().collect()
}

#[track_caller]
fn assert_has(text: impl ToString, words: &[&str]) {
    let text = text.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}
