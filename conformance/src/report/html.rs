//! The report as one page, with no script and nothing to fetch.

use evfab_cluster::stderr::printable;
use evfab_cluster::{Host, HostStatus};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::text::link_summary;
use super::{Finding, Report, SuiteRun, heat_map};
use crate::{CaseResult, Status};

/// Of each kind. The JSON has them all.
const MOST_SHOWN: usize = 500;
/// Any more are folded away.
const MOST_OPEN: usize = 8;

fn some_of(mut items: impl Iterator<Item = Markup>) -> Markup {
    let shown: Vec<_> = items.by_ref().take(MOST_SHOWN).collect();
    let ((open, folded), left_out) = (shown.split_at(shown.len().min(MOST_OPEN)), items.count());
    html! {
        @for item in open { (item) }
        @if !folded.is_empty() {
            details {
                summary { (folded.len() + left_out) " more" }
                @for item in folded { (item) }
                @if left_out > 0 { p { "The JSON report has the other " (left_out) "." } }
            }
        }
    }
}

fn remarks(title: &str, class: &str, remarks: &[String]) -> Markup {
    html! {
        @if !remarks.is_empty() {
            h2 { (title) }
            (some_of(remarks.iter().map(|remark| html! { p.remark.(class) { (remark) } })))
        }
    }
}

fn finding(Finding { title, expected, observed, rerun }: Finding<'_>) -> Markup {
    html! {
        article.finding {
            h3 { (title) }
            dl {
                dt { "Expected" } dd { (expected) }
                dt { "Observed" } dd { (observed) }
                dt { "Rerun" } dd { code { (rerun) } }
            }
        }
    }
}

fn host_row(host: &Host) -> Markup {
    let Host { rank, name, status, problem, version, software, .. } = host;
    html! {
        tr {
            td { (rank) }
            td { (name.as_deref().unwrap_or("unknown")) }
            td.(if *status == HostStatus::Ok { "passed" } else { "failed" }) { (problem.as_deref().unwrap_or("ok")) }
            td title=[&software.libfabric_path] { (software.libfabric.as_deref().unwrap_or("")) }
            td {
                @for offer in &software.backends {
                    div {
                        (offer.backend) " at " (offer.address)
                        @if let Some(device) = &offer.device { " on " (device) }
                    }
                }
            }
            td { (software.kernel.as_deref().unwrap_or("")) }
            td { (version.as_deref().unwrap_or("")) }
        }
    }
}

/// One case on all the runs of one backend.
fn case_cell(name: &str, runs: &[SuiteRun]) -> Markup {
    let results: Vec<_> = runs
        .iter()
        .filter_map(|suite| suite.run.cases.iter().find(|case| case.name == name))
        .collect();
    let with = |status| results.iter().filter(move |case| case.status == status);
    let kinds =
        [(Status::Failed, "failed"), (Status::Passed, "passed"), (Status::Skipped, "skipped")];
    let Some((status, word)) = kinds.into_iter().find(|(status, _)| with(*status).count() > 0)
    else {
        return html! { td.skipped { "not run" } };
    };
    html! {
        td.(word) {
            (word)
            @if runs.len() > 1 { " on " (with(status).count()) " of " (runs.len()) " pairs" }
            @if let Some(reason) = with(status).find_map(|case| case.reason.as_ref()) { small { (reason) } }
        }
    }
}

fn cases(report: &Report) -> Markup {
    let backends: Vec<_> =
        report.runs.chunk_by(|one, next| one.run.backend == next.run.backend).collect();
    let longest =
        report.runs.iter().map(|suite| &suite.run.cases[..]).max_by_key(|cases| cases.len());
    html! {
        h2 { "Cases" }
        table {
            tr { th { "Run" } th { "Passed" } th { "Failed" } th { "Skipped" } }
            @for suite in &report.runs {
                tr {
                    td {
                        (report.run_title(suite))
                        @if let Some(why) = &suite.unfinished { small.failed { "unfinished: " (why) } }
                    }
                    td { (suite.run.passed) }
                    td.failed[suite.run.failed > 0] { (suite.run.failed) }
                    td { (suite.run.skipped) }
                }
            }
        }
        table.cases {
            thead { tr {
                th { "Contract line" } th { "Case" }
                @for runs in &backends { th { (runs[0].run.backend) } }
            } }
            @for CaseResult { name, line, .. } in longest.unwrap_or_default() {
                tr {
                    td { (line) } td { code { (name) } }
                    @for runs in &backends { (case_cell(name, runs)) }
                }
            }
        }
    }
}

pub(super) fn render(report: &Report) -> String {
    let (verdict, has_warnings) = (report.outcome(), !report.warnings.is_empty());
    let body = html! {
        h1 { "evfab conformance " span.verdict.failed[!report.passed].warned[report.passed && has_warnings] { (verdict) } }
        p {
            "Started " (report.started) ", took " (format!("{:.0}", report.seconds)) " s, "
            @match report.hosts.len() { 1 => "on one host.", ranks => { "with " (ranks) " ranks." } }
        }
        (remarks("Problems", "problem", &report.problems))
        (remarks("Warnings", "warning", &report.warnings))
        @if report.findings().next().is_some() {
            h2 { "Failures" }
            (some_of(report.findings().map(finding)))
        }
        @for (backend, links) in report.links_by_backend() {
            h2 { "Links on " (backend) }
            p { (link_summary(links)) }
            (heat_map::render(report, links))
        }
        h2 { "Hosts" }
        table {
            tr { @for title in ["Rank", "Host", "State", "libfabric", "Providers", "Kernel", "evfab"] { th { (title) } } }
            @for host in &report.hosts { (host_row(host)) }
        }
        @if !report.runs.is_empty() { (cases(report)) }
    };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "evfab conformance " (verdict) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { (body) }
        }
    };
    printable(page.into_string()) + "\n"
}
