//! `evfab conformance`

mod local;
mod progress;

use std::path::{Path, PathBuf};

use evfab_cluster::{Failure, shell_word};
use evfab_conformance::across_hosts::{ClusterCheck, Observer};
use evfab_conformance::report::Report;
use evfab_conformance::{Case, cases};

pub(crate) use self::local::{on_provider, serve};
use self::progress::Progress;
use crate::backend::BackendArgs;
use crate::output::Output;
use crate::ranks::{PairArgs, RankArgs};
use crate::{files, option_values};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only the cases whose names contain this
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// Fail on a missing backend, and on a skip that is not a provider's known gap
    #[arg(long)]
    strict: bool,
    /// List the cases and run none
    #[arg(long)]
    list: bool,
    /// Multiply every time-out, for slow or emulated hosts
    #[arg(long = "timeout-factor", alias = "patience", value_name = "FACTOR", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1000))]
    patience: u16,
    /// The simulator's seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Write the report as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write the report as one HTML page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the report as JSON, apart from whatever a launcher prints
    #[arg(long, value_name = "FILE")]
    json_file: Option<PathBuf>,
    #[command(flatten)]
    pair: PairArgs,
    #[command(flatten)]
    ranks: RankArgs,
    #[command(flatten)]
    links: LinkArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The check of every link between hosts")]
struct LinkArgs {
    /// Check the links, and run no case
    #[arg(long, conflicts_with = "filter")]
    links_only: bool,
    /// Fail a link on which half a round trip takes more microseconds
    #[arg(long, value_name = "US", value_parser = option_values::positive)]
    max_latency: Option<f64>,
    /// Fail a link that carries fewer gigabits a second in either direction
    #[arg(long, value_name = "GBIT", value_parser = option_values::positive)]
    min_bandwidth: Option<f64>,
}

/// What was asked for, and how far the run has come.
struct Plan<'a> {
    args: &'a Args,
    backend: &'a BackendArgs,
    cases: Vec<&'static Case>,
    progress: Progress,
}

impl Observer for Plan<'_> {
    fn begin(&self, title: &str, unit: &'static str, total: usize) {
        self.progress.begin(title, unit, total);
    }

    fn advance(&self) {
        self.progress.advance();
    }

    fn note(&self, text: &str) {
        self.progress.note(text);
    }

    fn rerun(&self, backend: &str, case: Option<&Case>) -> String {
        let (args, choice) = (self.args, self.backend.child(backend));
        let choice = choice.get_args().map(|word| shell_word(&word.to_string_lossy()));
        let mut words: Vec<_> = ["evfab conformance".into()].into_iter().chain(choice).collect();
        words.extend((args.patience != 1).then(|| format!("--timeout-factor {}", args.patience)));
        if let Some(case) = case {
            words.extend(args.strict.then(|| "--strict".into()));
            words.push(format!("--filter {}", case.name()));
        } else {
            words.extend(args.links.max_latency.map(|most| format!("--max-latency {most}")));
            words.extend(args.links.min_bandwidth.map(|least| format!("--min-bandwidth {least}")));
            words.push("--links-only".into());
        }
        words.join(" ")
    }
}

type Render = fn(&Report) -> String;

impl Args {
    fn files(&self) -> impl Iterator<Item = (&Path, Render)> {
        let all: [(_, Render); 3] = [
            (&self.json_file, Report::to_json),
            (&self.junit, Report::to_junit),
            (&self.html, Report::to_html),
        ];
        all.into_iter().filter_map(|(path, render)| Some((path.as_deref()?, render)))
    }

    fn check_files(&self) -> Result<(), Failure> {
        files::check(self.files().map(|(path, _)| path))
    }

    /// Each form is written even if another cannot be.
    fn publish(&self, report: &Report, output: Output) -> Result<(), Failure> {
        let write = |(path, render): (&Path, Render)| {
            std::fs::write(path, render(report))
                .map_err(|error| Failure::Run(format!("cannot write {path:?}: {error}")))
        };
        let written = self.files().map(write).fold(Ok(()), Result::and);
        output.verbatim(report, report).and(written)
    }
}

fn list(cases: &[&Case], output: Output) -> Result<(), Failure> {
    let lines: Vec<_> =
        cases.iter().map(|case| format!("{:>2} {}", case.line(), case.name())).collect();
    let names: Vec<_> = cases.iter().map(|case| case.name()).collect();
    output.result(&serde_json::json!({ "cases": names }), lines.join("\n"))
}

pub(crate) fn run(args: &Args, backend: &BackendArgs, output: Output) -> Result<(), Failure> {
    let filter = args.filter.as_deref().unwrap_or("");
    let cases: Vec<_> = cases().iter().filter(|case| case.name().contains(filter)).collect();
    if cases.is_empty() {
        return Err(Failure::usage(format_args!(
            "no case has {filter:?} in its name; --list shows them"
        )));
    }
    if args.list {
        return list(&cases, output);
    }
    let plan = Plan { args, backend, cases, progress: Progress::new() };
    let LinkArgs { links_only, max_latency, min_bandwidth } = args.links;
    let Some(membership) = args.ranks.membership(&args.pair)? else {
        if links_only || max_latency.or(min_bandwidth).is_some() {
            return Err(Failure::usage(
                "links are checked between hosts; use srun or mpiexec, or --listen and --connect",
            ));
        }
        args.check_files()?;
        let report = local::run(&plan)?;
        return args.publish(&report, output).and(report.verdict());
    };
    if membership.reports() {
        args.check_files()?;
    }
    let mut check = ClusterCheck::new(if links_only { Vec::new() } else { plan.cases.clone() });
    (check.strict, check.patience) = (args.strict, args.patience);
    (check.max_latency_us, check.min_gbit_per_s) = (max_latency, min_bandwidth);
    let report = Report::begin();
    let lead = |coordinator: &_| {
        let report = check.run(coordinator, &plan, report);
        plan.progress.clear();
        let verdict = report.verdict();
        Ok((report, verdict))
    };
    backend.job("conformance")?.run(&membership, lead, |report| args.publish(report, output))
}
