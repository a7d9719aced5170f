//! The report as JUnit XML.

use std::fmt::Display;
use std::time::Duration;

use evfab_cluster::stderr::printable;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::{Finding, Report};
use crate::Status;

/// XML has no way to write most control characters, nor U+FFFE and U+FFFF.
fn clean(text: impl Display) -> String {
    printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

fn time(seconds: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds).ok()
}

fn test(
    name: impl Display,
    status: Status,
    reason: Option<&String>,
    finding: Option<Finding<'_>>,
) -> TestCase {
    let mut outcome = match status {
        Status::Passed => TestCaseStatus::success(),
        Status::Skipped => TestCaseStatus::skipped(),
        Status::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
    };
    outcome.set_message(reason.map(clean).unwrap_or_default());
    if let Some(Finding { expected, observed, rerun, .. }) = finding {
        outcome.set_description(clean(format!(
            "expected: {expected}\nobserved: {observed}\nrerun: {rerun}"
        )));
    }
    TestCase::new(clean(name), outcome)
}

fn failed_if(name: impl Display, problem: Option<&String>) -> TestCase {
    test(name, problem.map_or(Status::Passed, |_| Status::Failed), problem, None)
}

fn suite(report: &Report, name: impl Display, tests: impl Iterator<Item = TestCase>) -> TestSuite {
    let (mut suite, mut total) = (TestSuite::new(clean(name)), Duration::ZERO);
    for mut test in tests {
        total = total.saturating_add(*test.time.get_or_insert_default());
        test.classname = Some(suite.name.clone());
        suite.add_test_case(test);
    }
    (suite.time, suite.timestamp) = (Some(total), report.started.parse().ok());
    suite
}

pub(super) fn render(report: &Report) -> String {
    let mut xml = quick_junit::Report::new("evfab conformance");
    if report.hosts.len() > 1 {
        let ranks = report.hosts.iter().map(|host| failed_if(host, host.complaint().as_ref()));
        xml.add_test_suite(suite(report, "ranks", ranks));
    }
    for (backend, pairs) in report.links_by_backend() {
        let tests = pairs.iter().map(|pair| {
            test(
                report.pair_title(pair.ranks),
                pair.status,
                pair.reason.as_ref(),
                report.link_finding(pair),
            )
        });
        xml.add_test_suite(suite(report, format_args!("{backend} links"), tests));
    }
    for run in &report.runs {
        let cases = run.run.cases.iter().map(|case| {
            let mut test =
                test(&case.name, case.status, case.reason.as_ref(), report.case_finding(run, case));
            test.time = time(case.seconds);
            test
        });
        let rest = run.unfinished.iter().map(|why| failed_if("the remaining cases", Some(why)));
        let between = run.ranks.map(|ranks| format!(" between {}", report.pair_title(ranks)));
        let name = run.run.backend.clone() + &between.unwrap_or_default();
        xml.add_test_suite(suite(report, name, cases.chain(rest)));
    }
    // A run can also fail as a whole, such as for a missing backend or an interruption.
    if !report.passed && xml.failures == 0 {
        let whole = failed_if("the run is complete", Some(&report.problems.join("; ")));
        xml.add_test_suite(suite(report, "run", std::iter::once(whole)));
    }
    xml.time = time(report.seconds);
    xml.to_string().unwrap_or_default()
}
