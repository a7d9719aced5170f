//! The results of the cases on one backend.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Case;

/// How a case ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// Both sides saw what the contract promises.
    Passed,
    /// A side saw something else, hung or crashed.
    Failed,
    /// The backend lacks what the case needs.
    Skipped,
}

/// The result of one case on one backend.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CaseResult {
    /// The case's name.
    pub name: String,
    /// The line of the contract that it checks.
    pub line: u8,
    /// How it ended.
    pub status: Status,
    /// Why it failed or was skipped.
    pub reason: Option<String>,
    /// For a failure, what should have happened.
    pub expected: Option<String>,
    /// For a failure, what happened instead.
    pub observed: Option<String>,
    /// For a failure, the command that runs the case again. The harness leaves it to its caller.
    pub rerun: Option<String>,
    /// The real time that it took.
    pub seconds: f64,
}

impl CaseResult {
    pub(crate) fn new(case: &Case, status: Status, reason: Option<String>, time: Duration) -> Self {
        let failure = reason.as_deref().filter(|_| status == Status::Failed);
        let (expected, observed) = failure.map(|reason| contrast(case.name(), reason)).unzip();
        Self {
            name: case.name().into(),
            line: case.line(),
            status,
            reason,
            expected,
            observed,
            rerun: None,
            seconds: time.as_secs_f64(),
        }
    }
}

/// Splits `WHERE: expected X, observed Y`. A case's name says what must hold, so it is the
/// expectation for any other reason, such as a hang or a crash.
fn contrast(name: &str, reason: &str) -> (String, String) {
    let stated = reason.split_once(": expected ").and_then(|(place, rest)| {
        let (expected, observed) = rest.split_once(", observed")?;
        Some((format!("{place}: {expected}"), observed.trim_start_matches([':', ' ']).into()))
    });
    stated.unwrap_or_else(|| (name.replace('_', " "), reason.into()))
}

/// The results on one backend.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Run {
    /// The backend's name, such as `sim` or `tcp`.
    pub backend: String,
    /// Its name with its version and device.
    pub description: String,
    /// How many cases passed.
    pub passed: usize,
    /// How many failed.
    pub failed: usize,
    /// How many were skipped.
    pub skipped: usize,
    /// Every case that was run or skipped.
    pub cases: Vec<CaseResult>,
}

impl Run {
    pub(crate) fn new(backend: String, description: String) -> Self {
        Self { backend, description, passed: 0, failed: 0, skipped: 0, cases: Vec::new() }
    }

    /// Adds a result and counts it.
    pub fn record(&mut self, result: CaseResult) {
        *match result.status {
            Status::Passed => &mut self.passed,
            Status::Failed => &mut self.failed,
            Status::Skipped => &mut self.skipped,
        } += 1;
        self.cases.push(result);
    }

    /// For tests.
    ///
    /// # Panics
    ///
    /// With each failure's reason if a case failed, and if none passed.
    #[track_caller]
    pub fn assert_passed(&self) {
        let failures = self.cases.iter().filter(|case| case.status == Status::Failed);
        let reasons: Vec<_> = failures
            .map(|case| format!("{}: {}", case.name, case.reason.as_deref().unwrap_or("")))
            .collect();
        assert!(reasons.is_empty(), "on {}:\n{}", self.description, reasons.join("\n"));
        assert!(self.passed > 0, "no case ran on {}", self.description);
    }
}

#[cfg(test)]
mod tests {
    use super::contrast;

    #[test]
    fn every_failure_has_an_expectation_and_an_observation() {
        for (reason, expected, observed) in [
            ("client: byte 3: expected 1, observed 2", "client: byte 3: 1", "2"),
            ("server: expected success, observed: no route", "server: success", "no route"),
            ("not done after 30s", "bytes arrive", "not done after 30s"),
        ] {
            assert_eq!(contrast("bytes_arrive", reason), (expected.into(), observed.into()));
        }
    }
}
