//! `evfab torture`: random workloads and faults in the simulator.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::task::Waker;

use evfab_cluster::{Failure, Interrupt, stderr};
use evfab_sim::{Campaign, FaultKind, Plan, Run, Simulation, Summary, parse_seeds, torture};
use serde::Serialize;

use crate::backend::{Backend, BackendArgs};
use crate::output::Output;
use crate::{files, log};

/// Failures that are shrunk and shown in full, and those whose seeds are listed.
const MAX_SHOWN: u64 = 3;
const MAX_LISTED: usize = 100;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A..B (without B), A..=B, or one seed. They take sim, sim:verbs and sim:tcp in turn, unless --backend names one
    #[arg(long, value_name = "A..B", default_value = "0..1000", value_parser = parse_seeds)]
    seeds: Range<u64>,
    /// Use the futures of aio and of handles, and drop them at random. Their plans need this flag too
    #[arg(long)]
    futures: bool,
    /// Replay this plan, in place of seeds
    #[arg(long, value_name = "FILE", conflicts_with = "seeds")]
    plan: Option<PathBuf>,
    /// Write the faults of the last run to this file, as a plan
    #[arg(long, value_name = "FILE")]
    save_plan: Option<PathBuf>,
    /// Write the timeline of the last run to this file, for Perfetto
    #[arg(long, value_name = "FILE")]
    timeline: Option<PathBuf>,
}

impl Args {
    fn test(&self) -> fn(&Simulation) {
        if self.futures { torture::run_futures } else { torture::run }
    }
}

#[derive(Serialize)]
struct Report {
    seeds: u64,
    failures: u64,
    failed_seeds: Vec<u64>,
    trace_hash: String,
    faults: BTreeMap<&'static str, u64>,
}

impl Report {
    fn new(summary: &Summary, failed_seeds: Vec<u64>) -> Self {
        let count =
            |kind: &FaultKind| (kind.name(), summary.faults.get(kind).copied().unwrap_or(0));
        Self {
            seeds: summary.runs,
            failures: summary.failures,
            failed_seeds,
            trace_hash: format!("{:016x}", summary.trace_hash),
            faults: FaultKind::ALL.iter().map(count).collect(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seeds, failures, trace_hash, .. } = self;
        write!(
            f,
            "{seeds} seeds, {failures} failures, trace hash {trace_hash}\nfaults that struck:"
        )?;
        self.faults.iter().try_for_each(|(kind, count)| write!(f, "\n  {kind:<20}{count:>8}"))
    }
}

fn campaign(args: &Args, backend: &BackendArgs, plan: Option<&Plan>) -> Result<Campaign, Failure> {
    let campaign = Campaign::new(args.seeds.clone());
    match (backend.single()?, plan.and_then(Plan::profile)) {
        (None, _) => Ok(campaign),
        (Some(Backend::Sim(asked)), Some(planned)) if *asked != planned => Err(Failure::usage(
            format_args!("the plan is for {planned}, and --backend says {asked}"),
        )),
        (Some(Backend::Sim(profile)), _) => Ok(campaign.profile(*profile)),
        (Some(Backend::Fabric(name)), _) => Err(Failure::usage(format_args!(
            "torture runs in the simulator, not on {name}: use --backend sim, sim:verbs, sim:tcp or sim:rdm"
        ))),
    }
}

fn explain(args: &Args, campaign: &Campaign, run: &Run) -> String {
    let Some(failure) = campaign.shrink(run, args.test()) else { return String::new() };
    match failure.save_plan() {
        Ok(path) => {
            let flag = if args.futures { " --futures" } else { "" };
            format!("{failure}\n\nReplay it with: evfab torture{flag} --plan {}\n", path.display())
        }
        Err(error) => format!("{failure}\n\nThe plan cannot be saved: {error}\n"),
    }
}

fn write(path: &Path, text: &str) -> Result<(), Failure> {
    std::fs::write(path, text).map_err(|error| files::cannot_write(path, error))
}

fn save(args: &Args, campaign: Campaign, last: &Run) -> Result<(), Failure> {
    args.save_plan.iter().try_for_each(|path| write(path, &last.plan().to_string()))?;
    if let Some(path) = &args.timeline {
        write(path, "")?;
        let again = campaign.timeline(path).run_plan(last.plan(), args.test());
        if let (None, Some(message)) = (last.failure(), again.failure()) {
            return Err(Failure::run(message));
        }
    }
    Ok(())
}

pub(crate) fn run(args: &Args, backend: &BackendArgs, output: Output) -> Result<(), Failure> {
    let plan = args.plan.as_ref().map(Plan::load).transpose().map_err(Failure::usage)?;
    let campaign = campaign(args, backend, plan.as_ref())?;
    plan.iter().try_for_each(torture::check_plan).map_err(Failure::usage)?;
    files::check(args.save_plan.iter().chain(&args.timeline))?;
    let seeds = if plan.is_some() { 0..1 } else { args.seeds.clone() };
    let (wanted, interrupt) = (seeds.end - seeds.start, Interrupt::watch(Waker::noop().clone())?);
    let progress = log::progress_bar(Some(wanted));
    let (mut summary, mut failed_seeds, mut last) = (Summary::default(), Vec::new(), None);
    for seed in seeds.take_while(|_| !interrupt.has_come()) {
        let run = match &plan {
            Some(plan) => campaign.run_plan(plan, args.test()),
            None => campaign.run_seed(seed, args.test()),
        };
        summary.add(&run);
        if run.failure().is_some() && failed_seeds.len() < MAX_LISTED {
            failed_seeds.extend(run.plan().seed());
            if summary.failures <= MAX_SHOWN {
                progress.suspend(|| stderr::note(explain(args, &campaign, &run)));
            }
        }
        progress.inc(1);
        last = Some(run);
    }
    progress.finish_and_clear();
    let report = Report::new(&summary, failed_seeds);
    output.result(&report, &report)?;
    last.iter().try_for_each(|last| save(args, campaign.clone(), last))?;
    match (summary.failures, summary.runs) {
        (0, runs) if runs == wanted => Ok(()),
        (0, runs) => Err(Failure::run(format_args!("interrupted after {runs} of {wanted} seeds"))),
        (failures, runs) => Err(Failure::run(format_args!("{failures} of {runs} seeds failed"))),
    }
}
