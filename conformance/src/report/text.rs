//! The report in the terminal.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;

use super::{Finding, PairCheck, Report};
use crate::statistics::{Spread, figure};
use crate::{Run, Status};

/// Of each kind. The files have them all.
const MOST_SHOWN: usize = 20;

fn some_of(text: &mut String, mut lines: impl Iterator<Item = String>) {
    lines.by_ref().take(MOST_SHOWN).for_each(|line| *text += &(line + "\n"));
    if let more @ 1.. = lines.count() {
        let _ = writeln!(text, "and {more} more; --json has them all");
    }
}

pub(super) fn link_summary(links: &[PairCheck]) -> String {
    let count = |status| links.iter().filter(|link| link.status == status).count();
    let [passed, failed, skipped] = [Status::Passed, Status::Failed, Status::Skipped].map(count);
    let mut text = format!("{passed} passed, {failed} failed, {skipped} skipped");
    let latency = Spread::of(links.iter().filter_map(|link| link.half_rtt_us));
    let bandwidth = Spread::of(links.iter().filter_map(|link| link.gbit_per_s).flatten());
    for (spread, what, unit) in
        [(latency, "half a round trip", "µs"), (bandwidth, "bandwidth", "Gb/s")]
    {
        if let Some(Spread { least, middle: [middle, _], most }) = spread {
            let [least, middle, most] = [least, middle, most].map(figure);
            let _ = write!(text, "; {what} {middle} {unit}");
            if least != most {
                let _ = write!(text, " ({least} to {most})");
            }
        }
    }
    text
}

fn ranks_by_libfabric(report: &Report) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for version in report.hosts.iter().filter_map(|host| host.software.libfabric.as_ref()) {
        *counts.entry(version).or_default() += 1;
    }
    let hosts: HashSet<_> = report.hosts.iter().filter_map(|host| host.name.as_ref()).collect();
    let versions: Vec<_> =
        counts.iter().map(|(version, count)| format!("{version} on {count}")).collect();
    let plural = if hosts.len() == 1 { "" } else { "s" };
    let versions = if versions.is_empty() { "unknown".into() } else { versions.join(", ") };
    format!("{} ranks on {} host{plural}; libfabric {versions}\n", report.hosts.len(), hosts.len())
}

pub(super) fn render(report: &Report) -> String {
    let is_across = report.hosts.len() > 1;
    let mut text = if is_across { ranks_by_libfabric(report) } else { String::new() };
    for (backend, links) in report.links_by_backend() {
        let _ = writeln!(text, "{backend} links: {}", link_summary(links));
    }
    let mut skips_shown = HashSet::new();
    let runs = report.runs.iter().map(|suite| {
        let Run { passed, failed, skipped, cases, .. } = &suite.run;
        let mut lines = format!(
            "{}: {passed} passed, {failed} failed, {skipped} skipped",
            report.run_title(suite)
        );
        for case in cases.iter().filter(|case| case.status == Status::Skipped) {
            if skips_shown.insert((&suite.run.backend, &case.name, &case.reason)) {
                let _ = write!(
                    lines,
                    "\n  skipped {}\n    {}",
                    case.name,
                    case.reason.as_deref().unwrap_or("")
                );
            }
        }
        lines
    });
    some_of(&mut text, runs);
    let findings = report.findings().map(|Finding { title, expected, observed, rerun }| {
        format!(
            "FAILED {title}\n  expected: {expected}\n  observed: {observed}\n  rerun:    {rerun}"
        )
    });
    some_of(&mut text, findings);
    if is_across {
        some_of(&mut text, report.warnings.iter().map(|warning| format!("warning: {warning}")));
        some_of(&mut text, report.problems.iter().map(|problem| format!("PROBLEM: {problem}")));
        text += &report.outcome();
    }
    text.trim_end().into()
}
