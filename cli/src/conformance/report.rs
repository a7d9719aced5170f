//! The report, which serialises as version 1 of the JSON format. All other forms are made from it.

use std::time::SystemTime;

use evfab_conformance::{CaseResult, Run, Status};
use serde::{Deserialize, Serialize};

use crate::cluster::pairing::Pair;
use crate::cluster::{Host, Launcher};
use crate::failure::Failure;

/// So many problems go into the last line of a run.
const PROBLEMS_IN_VERDICT: usize = 4;

#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    version: u32,
    pub(super) passed: bool,
    pub(super) started: String,
    pub(super) seconds: f64,
    pub(super) launcher: Option<Launcher>,
    /// Each one fails the run.
    pub(super) problems: Vec<String>,
    pub(super) warnings: Vec<String>,
    pub(super) hosts: Vec<Host>,
    pub(super) runs: Vec<SuiteRun>,
    pub(super) links: Vec<Link>,
    #[serde(skip, default = "std::time::Instant::now")]
    began: std::time::Instant,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SuiteRun {
    #[serde(flatten)]
    pub(super) run: Run,
    /// The client's and the server's.
    pub(super) ranks: Option<Pair>,
    /// Why the cases after the last were not run.
    pub(super) unfinished: Option<String>,
}

/// The quick check of two ranks.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Link {
    pub(super) backend: String,
    /// The lower one first. It connects.
    pub(super) ranks: Pair,
    pub(super) status: Status,
    /// The median.
    pub(super) half_rtt_us: Option<f64>,
    /// From the first rank to the second, and back.
    pub(super) gbit_per_s: Option<[f64; 2]>,
    /// How it differs from the others, if it does.
    pub(super) outlier: Option<String>,
    /// What was observed on a failed link, or why it was skipped.
    pub(super) reason: Option<String>,
    pub(super) expected: Option<String>,
    pub(super) rerun: Option<String>,
}

impl Link {
    pub(super) fn new(backend: &str, ranks: Pair, status: Status) -> Self {
        let (half_rtt_us, gbit_per_s, outlier, reason, expected, rerun) = Default::default();
        let backend = backend.into();
        Self { backend, ranks, status, half_rtt_us, gbit_per_s, outlier, reason, expected, rerun }
    }

    pub(super) fn is_bad(&self) -> bool {
        self.status == Status::Failed || self.outlier.is_some()
    }
}

/// A failed case or link, as every form of the report shows it.
pub(super) struct Finding<'a> {
    pub(super) title: String,
    pub(super) expected: &'a str,
    pub(super) observed: &'a str,
    pub(super) rerun: &'a str,
}

fn or_empty(text: &Option<String>) -> &str {
    text.as_deref().unwrap_or("")
}

impl Report {
    pub(super) fn begin() -> Self {
        let (problems, warnings, hosts, runs, links) = Default::default();
        Self {
            version: 1,
            passed: false,
            started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            seconds: 0.0,
            launcher: None,
            problems,
            warnings,
            hosts,
            runs,
            links,
            began: std::time::Instant::now(),
        }
    }

    /// Adds what follows from the hosts, links and runs, causes before effects.
    pub(super) fn conclude(mut self) -> Self {
        let mut problems: Vec<_> = self.hosts.iter().filter_map(Host::complaint).collect();
        let failed_links = self.links.iter().filter(|link| link.status == Status::Failed);
        problems.extend(failed_links.map(|link| format!("{} failed", self.link_title(link))));
        for suite in &self.runs {
            let title = self.run_title(suite);
            if suite.run.failed > 0 {
                problems.push(format!("{} of the cases failed on {title}", suite.run.failed));
            }
            problems.extend(
                suite
                    .unfinished
                    .iter()
                    .map(|why| format!("the suite on {title} is unfinished: {why}")),
            );
        }
        self.problems.splice(0..0, problems);
        let outlier = |link: &Link| {
            Some(format!("{} is an outlier: {}", self.link_title(link), link.outlier.as_ref()?))
        };
        let outliers: Vec<_> = self.links.iter().filter_map(outlier).collect();
        self.warnings.extend(outliers);
        Self {
            passed: self.problems.is_empty(),
            seconds: self.began.elapsed().as_secs_f64(),
            ..self
        }
    }

    pub(super) fn verdict(&self) -> Result<(), Failure> {
        let (shown, rest) = self.problems.split_at(self.problems.len().min(PROBLEMS_IN_VERDICT));
        match (shown.join("; "), rest.len()) {
            _ if self.passed => Ok(()),
            (shown, 0) => Err(Failure::Run(shown)),
            (shown, more) => Err(Failure::Run(format!("{shown}; and {more} more"))),
        }
    }

    pub(super) fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default() + "\n"
    }

    pub(super) fn pair_title(&self, ranks: Pair) -> String {
        let title =
            |rank: usize| self.hosts.get(rank).map_or(format!("rank {rank}"), Host::to_string);
        ranks.map(title).join(" and ")
    }

    pub(super) fn link_title(&self, link: &Link) -> String {
        format!("the {} link between {}", link.backend, self.pair_title(link.ranks))
    }

    pub(super) fn run_title(&self, suite: &SuiteRun) -> String {
        let between = suite.ranks.map(|ranks| format!(" between {}", self.pair_title(ranks)));
        format!("{}{}", suite.run.description, between.unwrap_or_default())
    }

    /// The backends whose links were checked, each with its links.
    pub(super) fn links_by_backend(&self) -> impl Iterator<Item = (&str, &[Link])> {
        self.links
            .chunk_by(|one, next| one.backend == next.backend)
            .map(|links| (&*links[0].backend, links))
    }

    pub(super) fn link_finding<'a>(&self, link: &'a Link) -> Option<Finding<'a>> {
        (link.status == Status::Failed).then(|| Finding {
            title: self.link_title(link),
            expected: or_empty(&link.expected),
            observed: or_empty(&link.reason),
            rerun: or_empty(&link.rerun),
        })
    }

    pub(super) fn case_finding<'a>(
        &self,
        suite: &SuiteRun,
        case: &'a CaseResult,
    ) -> Option<Finding<'a>> {
        (case.status == Status::Failed).then(|| Finding {
            title: format!(
                "{} (contract line {}) on {}",
                case.name,
                case.line,
                self.run_title(suite)
            ),
            expected: or_empty(&case.expected),
            observed: or_empty(&case.observed),
            rerun: or_empty(&case.rerun),
        })
    }

    pub(super) fn findings(&self) -> impl Iterator<Item = Finding<'_>> {
        let cases = self
            .runs
            .iter()
            .flat_map(|suite| suite.run.cases.iter().map(move |case| (suite, case)));
        let links = self.links.iter().filter_map(|link| self.link_finding(link));
        links.chain(cases.filter_map(|(suite, case)| self.case_finding(suite, case)))
    }
}

/// Three digits, which is more than any of these measurements has.
pub(super) fn figure(value: f64) -> String {
    let decimals = (2.0 - value.max(1e-4).log10().floor()).max(0.0) as usize;
    format!("{value:.decimals$}")
}
