//! The results of a whole run, and their forms as JSON, JUnit XML, HTML and text.
//!
//! ```
//! use evfab_conformance::report::{Report, SuiteRun};
//! # use evfab_conformance::{Harness, Role, Subject, cases};
//! # let mut harness = Harness::simulated(|| {
//! #     let simulation = evfab_sim::Simulation::new(0);
//! #     let nodes = ["client", "server"].map(|name| simulation.add_node(name));
//! #     (simulation.clock(), move |role: Role, options: &_| {
//! #         Ok(Subject::from_provider(nodes[role as usize].open_provider(), options))
//! #     })
//! # });
//!
//! let (mut report, mut run) = (Report::begin(), harness.begin()?);
//! run.record(harness.run(&cases()[0]));
//! report.runs.push(SuiteRun::from(run));
//! let report = report.conclude();
//! assert!(report.passed && report.to_junit().contains(cases()[0].name()));
//! # Ok::<(), evfab_conformance::HarnessError>(())
//! ```

mod heat_map;
mod html;
mod junit;
mod text;

use std::time::SystemTime;

use evfab_cluster::pairing::Pair;
use evfab_cluster::{Failure, Host, Launcher};
use serde::{Deserialize, Serialize};

use crate::{CaseResult, Run, Status};

/// So many problems go into the last line of a run.
const PROBLEMS_IN_VERDICT: usize = 4;

/// All that a run found. It serialises as version 1 of the JSON report, and displays as text.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    version: u32,
    /// Whether there is no problem.
    pub passed: bool,
    /// When the run began, in RFC 3339's form.
    pub started: String,
    /// How long it took.
    pub seconds: f64,
    /// What started the ranks.
    pub launcher: Option<Launcher>,
    /// Each one fails the run.
    pub problems: Vec<String>,
    /// These do not.
    pub warnings: Vec<String>,
    /// Every rank.
    pub hosts: Vec<Host>,
    /// The suite, for each backend and each pair of ranks that ran it.
    pub runs: Vec<SuiteRun>,
    /// The network between every pair of ranks, for each backend.
    pub links: Vec<PairCheck>,
    #[serde(skip, default = "std::time::Instant::now")]
    began: std::time::Instant,
}

/// The suite on one backend, and where it ran.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SuiteRun {
    /// The cases' results.
    #[serde(flatten)]
    pub run: Run,
    /// The client's rank and the server's, in a run across hosts.
    pub ranks: Option<Pair>,
    /// Why the cases after the last were not run.
    pub unfinished: Option<String>,
}

impl From<Run> for SuiteRun {
    fn from(run: Run) -> Self {
        Self { run, ranks: None, unfinished: None }
    }
}

/// The quick check of the network between two ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PairCheck {
    /// The provider.
    pub backend: String,
    /// The lower one first. It connects.
    pub ranks: Pair,
    /// How the check ended.
    pub status: Status,
    /// The median of half a round trip, in microseconds.
    pub half_rtt_us: Option<f64>,
    /// The bandwidth from the first rank to the second, and back.
    pub gbit_per_s: Option<[f64; 2]>,
    /// How it differs from the other pairs, if it does.
    pub outlier: Option<String>,
    /// What was observed if it failed, or why it was skipped.
    pub reason: Option<String>,
    /// For a failure, what should have happened.
    pub expected: Option<String>,
    /// For a failure or an outlier, the command that checks the pair again.
    pub rerun: Option<String>,
}

impl PairCheck {
    pub(crate) fn new(backend: &str, ranks: Pair, status: Status) -> Self {
        let (half_rtt_us, gbit_per_s, outlier, reason, expected, rerun) = Default::default();
        let backend = backend.into();
        Self { backend, ranks, status, half_rtt_us, gbit_per_s, outlier, reason, expected, rerun }
    }

    pub(crate) fn is_bad(&self) -> bool {
        self.status == Status::Failed || self.outlier.is_some()
    }
}

/// A failed case or link, as every form of the report shows it.
struct Finding<'a> {
    title: String,
    expected: &'a str,
    observed: &'a str,
    rerun: &'a str,
}

fn or_empty(text: &Option<String>) -> &str {
    text.as_deref().unwrap_or("")
}

impl Report {
    /// An empty report, whose time starts now.
    pub fn begin() -> Self {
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

    /// Ends its time, and adds the problems that follow from the hosts, pairs and runs.
    #[must_use]
    pub fn conclude(mut self) -> Self {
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
        let outlier = |link: &PairCheck| {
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

    /// The first few problems, as the last line of a run.
    pub fn verdict(&self) -> Result<(), Failure> {
        let (shown, rest) = self.problems.split_at(self.problems.len().min(PROBLEMS_IN_VERDICT));
        match (shown.join("; "), rest.len()) {
            _ if self.passed => Ok(()),
            (shown, 0) => Err(Failure::Run(shown)),
            (shown, more) => Err(Failure::Run(format!("{shown}; and {more} more"))),
        }
    }

    /// One line of JSON.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default() + "\n"
    }

    /// JUnit XML, with a test suite for the ranks, for each backend's pairs and for each run.
    pub fn to_junit(&self) -> String {
        junit::render(self)
    }

    /// One page, with no script and nothing to fetch.
    pub fn to_html(&self) -> String {
        html::render(self)
    }

    /// How the run ended. Warnings are part of it, so that none hides behind "passed".
    fn outcome(&self) -> String {
        match (self.passed, self.warnings.len()) {
            (false, _) => "failed".into(),
            (true, 0) => "passed".into(),
            (true, 1) => "passed with 1 warning".into(),
            (true, warnings) => format!("passed with {warnings} warnings"),
        }
    }

    fn pair_title(&self, ranks: Pair) -> String {
        let title =
            |rank: usize| self.hosts.get(rank).map_or(format!("rank {rank}"), Host::to_string);
        ranks.map(title).join(" and ")
    }

    fn link_title(&self, link: &PairCheck) -> String {
        format!("the {} link between {}", link.backend, self.pair_title(link.ranks))
    }

    fn run_title(&self, suite: &SuiteRun) -> String {
        let between = suite.ranks.map(|ranks| format!(" between {}", self.pair_title(ranks)));
        format!("{}{}", suite.run.description, between.unwrap_or_default())
    }

    /// The backends whose links were checked, each with its links.
    fn links_by_backend(&self) -> impl Iterator<Item = (&str, &[PairCheck])> {
        self.links
            .chunk_by(|one, next| one.backend == next.backend)
            .map(|links| (&*links[0].backend, links))
    }

    fn link_finding<'a>(&self, link: &'a PairCheck) -> Option<Finding<'a>> {
        (link.status == Status::Failed).then(|| Finding {
            title: self.link_title(link),
            expected: or_empty(&link.expected),
            observed: or_empty(&link.reason),
            rerun: or_empty(&link.rerun),
        })
    }

    fn case_finding<'a>(&self, suite: &SuiteRun, case: &'a CaseResult) -> Option<Finding<'a>> {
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

    fn findings(&self) -> impl Iterator<Item = Finding<'_>> {
        let cases = self
            .runs
            .iter()
            .flat_map(|suite| suite.run.cases.iter().map(move |case| (suite, case)));
        let links = self.links.iter().filter_map(|link| self.link_finding(link));
        links.chain(cases.filter_map(|(suite, case)| self.case_finding(suite, case)))
    }
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&text::render(self))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_with_warnings_does_not_look_like_one_without() {
        let heading = |warnings: usize, problems: usize| {
            let mut report = Report::begin();
            report.warnings = vec!["<slow>".into(); warnings];
            report.problems = vec!["down".into(); problems];
            let page = report.conclude().to_html();
            assert!(!page.contains("<slow>"));
            page.split("<span").nth(1).unwrap().split("</span>").next().unwrap().to_owned()
        };
        assert_eq!(heading(0, 0), r#" class="verdict">passed"#);
        assert_eq!(heading(2, 0), r#" class="verdict warned">passed with 2 warnings"#);
        assert_eq!(heading(1, 1), r#" class="verdict failed">failed"#);
    }

    #[test]
    fn text_that_xml_cannot_hold_leaves_junit_well_formed() {
        let mut report = Report::begin();
        report.problems.push("a \x1b[2J <b> & \u{ffff}".into());
        let xml = report.conclude().to_junit();
        let document = roxmltree::Document::parse(&xml).unwrap();
        let failure = document.descendants().find(|node| node.has_tag_name("failure")).unwrap();
        assert_eq!(failure.attribute("message"), Some("a \\u{1b}[2J <b> & \u{fffd}"));
    }
}
