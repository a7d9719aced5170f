//! The results of a run, which serialise as the versioned JSON report.

use serde::{Deserialize, Serialize};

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
    /// The real time that it took.
    pub seconds: f64,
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

/// The results on every backend.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The format's version: 1.
    pub version: u32,
    /// One for each backend.
    pub runs: Vec<Run>,
}

impl Report {
    /// A report of these runs.
    pub fn new(runs: Vec<Run>) -> Self {
        Self { version: 1, runs }
    }
}
