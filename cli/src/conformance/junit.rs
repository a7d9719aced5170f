//! The report as JUnit XML: a test suite for the ranks, for each backend's links and for each run.

use std::fmt::{Display, Write};

use evfab_conformance::Status;

use super::report::{Finding, Report};
use crate::output::printable;

enum Outcome {
    Passed,
    Failed { message: String, details: String },
    Skipped(String),
}

impl Outcome {
    fn new(status: Status, reason: &Option<String>, finding: Option<Finding<'_>>) -> Self {
        let message = reason.clone().unwrap_or_default();
        match finding {
            Some(Finding { expected, observed, rerun, .. }) => Self::Failed {
                message,
                details: format!("expected: {expected}\nobserved: {observed}\nrerun: {rerun}"),
            },
            None if status == Status::Skipped => Self::Skipped(message),
            None => Self::Passed,
        }
    }

    fn failed_if(problem: Option<String>) -> Self {
        problem.map_or(Self::Passed, |message| Self::Failed { details: message.clone(), message })
    }
}

struct Test {
    name: String,
    seconds: f64,
    outcome: Outcome,
}

impl Test {
    fn untimed(name: impl Display, outcome: Outcome) -> Self {
        Self { name: name.to_string(), seconds: 0.0, outcome }
    }
}

/// XML has no way to write most control characters, nor U+FFFE and U+FFFF.
fn escape(text: &str) -> String {
    let text = printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    maud::html! { (text) }.into_string()
}

fn counts<'a>(tests: impl Iterator<Item = &'a Test> + Clone) -> String {
    let count =
        |wanted: fn(&Outcome) -> bool| tests.clone().filter(|test| wanted(&test.outcome)).count();
    format!(
        r#"tests="{}" failures="{}" errors="0" skipped="{}""#,
        count(|_| true),
        count(|outcome| matches!(outcome, Outcome::Failed { .. })),
        count(|outcome| matches!(outcome, Outcome::Skipped(_)))
    )
}

fn suites(report: &Report) -> Vec<(String, Vec<Test>)> {
    let mut suites = Vec::new();
    if report.hosts.len() > 1 {
        let ranks = report
            .hosts
            .iter()
            .map(|host| Test::untimed(host, Outcome::failed_if(host.complaint())));
        suites.push(("ranks".into(), ranks.collect()));
    }
    for (backend, links) in report.links_by_backend() {
        let tests = links.iter().map(|link| {
            let outcome = Outcome::new(link.status, &link.reason, report.link_finding(link));
            Test::untimed(report.pair_title(link.ranks), outcome)
        });
        suites.push((format!("{backend} links"), tests.collect()));
    }
    for suite in &report.runs {
        let cases = suite.run.cases.iter().map(|case| Test {
            name: case.name.clone(),
            seconds: case.seconds,
            outcome: Outcome::new(case.status, &case.reason, report.case_finding(suite, case)),
        });
        let rest = suite
            .unfinished
            .iter()
            .map(|why| Test::untimed("the remaining cases", Outcome::failed_if(Some(why.clone()))));
        let between = suite.ranks.map(|ranks| format!(" between {}", report.pair_title(ranks)));
        suites.push((
            suite.run.backend.clone() + &between.unwrap_or_default(),
            cases.chain(rest).collect(),
        ));
    }
    // A run can also fail as a whole, such as for a missing backend or an interruption.
    let mut tests = suites.iter().flat_map(|(_, tests): &(String, Vec<Test>)| tests);
    if !report.passed && !tests.any(|test| matches!(test.outcome, Outcome::Failed { .. })) {
        let problems = Outcome::failed_if(Some(report.problems.join("; ")));
        suites.push(("run".into(), vec![Test::untimed("the run is complete", problems)]));
    }
    suites
}

pub(super) fn render(report: &Report) -> String {
    let suites = suites(report);
    let mut xml = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"evfab conformance\" {} time=\"{:.3}\">\n",
        counts(suites.iter().flat_map(|(_, tests)| tests)),
        report.seconds
    );
    let started = escape(report.started.trim_end_matches('Z'));
    for (suite, tests) in &suites {
        let (suite, counts) = (escape(suite), counts(tests.iter()));
        let seconds = tests.iter().fold(0.0, |sum, test| sum + test.seconds);
        let _ = writeln!(
            xml,
            r#"  <testsuite name="{suite}" {counts} time="{seconds:.3}" timestamp="{started}">"#
        );
        for Test { name, seconds, outcome } in tests {
            let inside = match outcome {
                Outcome::Passed => String::new(),
                Outcome::Skipped(reason) => format!(r#"<skipped message="{}"/>"#, escape(reason)),
                Outcome::Failed { message, details } => {
                    format!(
                        r#"<failure message="{}">{}</failure>"#,
                        escape(message),
                        escape(details)
                    )
                }
            };
            let name = escape(name);
            let _ = writeln!(
                xml,
                r#"    <testcase classname="{suite}" name="{name}" time="{seconds:.3}">{inside}</testcase>"#
            );
        }
        xml += "  </testsuite>\n";
    }
    xml + "</testsuites>\n"
}
