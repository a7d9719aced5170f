//! The check of a whole cluster: the network between every pair of ranks, and then the suite on
//! enough pairs to cover every rank.
//!
//! Rank 0 calls [`ClusterCheck::run`] inside an [`evfab_cluster::Job`]. The job's
//! [`Program`](evfab_cluster::Program) must start a process for each [`CheckTask`].

mod outliers;
mod pair_checks;
mod probe;
mod suites;

use std::sync::Arc;

use evfab_cluster::Coordinator;
use evfab_cluster::pairing::Pair;
use serde::{Deserialize, Serialize};

pub use self::probe::probe;
use crate::Case;
use crate::report::Report;

/// The processes that the check starts on the ranks.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CheckTask {
    /// A process that calls [`serve`](crate::serve), with its standard output discarded.
    ConformanceSide,
    /// A process that calls [`probe`].
    ProbeLink,
}

/// Follows a check as it runs. Pairs run at the same time, so calls come from several threads.
pub trait Observer: Sync {
    /// A step begins on `provider`, with `total` of `unit`: links or cases.
    fn begin(&self, provider: &str, unit: &'static str, total: usize);

    /// One of them is done.
    fn advance(&self);

    /// Something that the user should see now.
    fn note(&self, text: &str);

    /// The command, without a launcher, that runs one case again, or else only the check of a pair.
    fn rerun(&self, provider: &str, case: Option<&Case>) -> String;
}

/// What to check on a cluster.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClusterCheck {
    /// With none, only the network between the ranks is checked.
    pub cases: Vec<&'static Case>,
    /// As [`Harness::strict`](crate::Harness::strict).
    pub strict: bool,
    /// Multiplies every deadline.
    pub patience: u16,
    /// Fails a pair on which half a round trip takes more microseconds.
    pub max_latency_us: Option<f64>,
    /// Fails a pair that carries fewer gigabits a second in either direction.
    pub min_gbit_per_s: Option<f64>,
}

/// A check in progress on one provider.
#[derive(Clone, Copy)]
struct Checking<'a> {
    check: &'a ClusterCheck,
    coordinator: &'a Arc<Coordinator>,
    observer: &'a dyn Observer,
    provider: &'a str,
}

impl ClusterCheck {
    /// These cases, with no limits on latency or bandwidth.
    pub fn new(cases: Vec<&'static Case>) -> Self {
        Self { cases, strict: false, patience: 1, max_latency_us: None, min_gbit_per_s: None }
    }

    /// Checks each of the coordinator's providers, and concludes `report` with what it finds.
    pub fn run(
        &self,
        coordinator: &Arc<Coordinator>,
        observer: &dyn Observer,
        mut report: Report,
    ) -> Report {
        for provider in &coordinator.providers {
            let checking = Checking { check: self, coordinator, observer, provider };
            let ranks = coordinator.ranks_with(provider).len();
            observer.note(&format!("{provider}: checking the links of {ranks} ranks"));
            let mut pairs = checking.check_all_pairs();
            if !self.cases.is_empty() {
                checking.run_suites(&mut pairs, &mut report);
            }
            for pair in pairs.iter_mut().filter(|pair| pair.is_bad()) {
                pair.rerun = Some(checking.rerun(pair.ranks, None));
            }
            for (rank, [bad, all]) in outliers::suspects(&pairs, coordinator.hosts().len()) {
                report.warnings.push(format!(
                    "{bad} of the {all} {provider} links of {} are bad: look at that host, its cable and its switch port",
                    coordinator.host(rank)
                ));
            }
            report.links.append(&mut pairs);
        }
        report
            .problems
            .extend(coordinator.is_interrupted().then(|| "the run was interrupted".into()));
        (report.hosts, report.launcher) = (coordinator.hosts(), coordinator.launcher);
        report.conclude()
    }
}

impl Checking<'_> {
    fn rerun(self, ranks: Pair, case: Option<&Case>) -> String {
        self.coordinator.launch_line(ranks, &self.observer.rerun(self.provider, case))
    }

    /// Why nothing that goes wrong between these ranks is the fabric's fault.
    fn excuse(self, ranks: Pair) -> Option<String> {
        let lost = ranks.into_iter().find(|rank| !self.coordinator.is_answering(*rank));
        let lost = lost.map(|rank| format!("{} was lost", self.coordinator.host(rank)));
        self.coordinator.is_interrupted().then(|| "the run was interrupted".into()).or(lost)
    }
}
