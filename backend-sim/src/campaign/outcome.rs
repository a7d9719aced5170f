//! What one run and many runs come to.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::{fmt, io};

use super::panics::Caught;
use crate::{FaultKind, Plan};

/// The end of one run of a [`Campaign`](crate::Campaign).
#[derive(Clone, Debug)]
pub struct Run {
    pub(super) plan: Plan,
    pub(super) trace_hash: u64,
    pub(super) failure: Option<Caught>,
}

impl Run {
    /// Its seed and profile, and the faults that struck.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Its [`Simulation::trace_hash`](crate::Simulation::trace_hash).
    pub fn trace_hash(&self) -> u64 {
        self.trace_hash
    }

    /// The message of its panic, deadlock or leak, if it failed.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_ref().map(|caught| caught.message.as_str())
    }
}

/// A run that failed, with its plan shrunk. It displays as a report.
#[derive(Clone, Debug)]
pub struct Failure {
    pub(super) plan: Plan,
    pub(super) caught: Caught,
    pub(super) faults_before: usize,
    pub(super) replays: bool,
}

impl Failure {
    /// The seed that found it.
    pub fn seed(&self) -> u64 {
        self.plan.seed.unwrap_or(0)
    }

    /// The smallest plan found that fails at the same place.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The message of the panic, deadlock or leak under that plan.
    pub fn message(&self) -> &str {
        &self.caught.message
    }

    /// Where in the source it panicked.
    pub fn place(&self) -> &str {
        &self.caught.place
    }

    /// Writes the plan to a new file in the temporary directory.
    pub fn save_plan(&self) -> io::Result<PathBuf> {
        let prefix = format!("evfab-seed{}-", self.seed());
        let mut file = tempfile::Builder::new().prefix(&prefix).suffix(".plan").tempfile()?;
        file.write_all(self.plan.to_string().as_bytes())?;
        Ok(file.keep()?.1)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seed, profile) = (self.seed(), self.plan.profile.unwrap_or_default());
        writeln!(f, "seed {seed} failed on {profile} at {}:", self.caught.place)?;
        writeln!(f, "{}\n", self.caught.message)?;
        if self.replays {
            let (before, after) = (self.faults_before, self.plan.faults.len());
            writeln!(f, "Its plan shrank from {before} fault(s) to {after}:")?;
        } else {
            let causes = "the real clock, a thread, a HashMap's order or state kept between runs";
            writeln!(f, "It does not replay, so something besides the seed decides: {causes}.")?;
        }
        self.plan.to_string().lines().try_for_each(|line| write!(f, "\n    {line}"))
    }
}

impl std::error::Error for Failure {}

/// Why a campaign did not pass. It displays as a report that says how to replay it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct CampaignError {
    pub(super) message: String,
    pub(super) failure: Option<Box<Failure>>,
}

impl CampaignError {
    /// The run that failed, or `None` if the campaign or its environment is wrong.
    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_deref()
    }
}

/// Totals over runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Runs in all.
    pub runs: u64,
    /// Those that failed.
    pub failures: u64,
    /// A hash of their trace hashes, in order.
    pub trace_hash: u64,
    /// How often each kind of fault struck.
    pub faults: BTreeMap<FaultKind, u64>,
}

impl Summary {
    /// Counts a run.
    pub fn add(&mut self, run: &Run) {
        self.runs += 1;
        self.failures += u64::from(run.failure.is_some());
        self.trace_hash = crate::arithmetic::mix(self.trace_hash, run.trace_hash);
        run.plan.faults.iter().for_each(|fault| *self.faults.entry(fault.kind).or_default() += 1);
    }
}
