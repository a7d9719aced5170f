//! A benchmark under a launcher: pairs that cover every rank, all at once.

use std::fmt;
use std::net::SocketAddr;

use evfab_cluster::pairing::{Pair, cover, in_parallel};
use evfab_cluster::{Coordinator, Failure, Membership, ProcessPair, Task};
use evfab_conformance::measure::Measurement;
use serde::{Deserialize, Serialize};

use super::Args;
use super::plan::{Announcement, Plan};
use crate::backend::BackendArgs;
use crate::child_commands::{Api, spelling};
use crate::output::Output;

#[derive(Serialize, Deserialize)]
struct PairReport {
    /// The driving one first.
    ranks: Pair,
    hosts: [Option<String>; 2],
    #[serde(flatten)]
    measurement: Option<Measurement>,
    error: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Report {
    backend: String,
    api: Api,
    size: usize,
    /// The worst latency, or the sum of the throughputs that ran at the same time.
    #[serde(flatten)]
    overall: Option<Measurement>,
    pairs: Vec<PairReport>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} bytes", self.backend, self.size)?;
        for PairReport { ranks, hosts, measurement, error } in &self.pairs {
            let [one, other] = [0, 1].map(|side| {
                format!("rank {} ({})", ranks[side], hosts[side].as_deref().unwrap_or(""))
            });
            let result = measurement.as_ref().map(Measurement::to_string).or(error.clone());
            write!(f, "\n{one} to {other}: {}", result.unwrap_or_default())?;
        }
        match self.overall.as_ref().filter(|_| self.pairs.len() > 1) {
            Some(worst @ Measurement::Latency { .. }) => write!(f, "\nat worst: {worst}"),
            Some(sum) => write!(f, "\nat once: {sum}"),
            None => Ok(()),
        }
    }
}

fn measure(
    coordinator: &Coordinator,
    provider: &str,
    ranks: Pair,
    args: &Args,
    plan: &Plan,
) -> Result<Measurement, String> {
    let task = |address, serves| Task::new(plan.task(args.api, args.cpu, address, serves));
    let mut sides =
        ProcessPair::new(coordinator, provider, ranks, 2 * plan.duration + 3 * plan.patience);
    let ip = coordinator.address(ranks[1], provider).ok_or("the serving rank has no address")?;
    sides.start(1, task(SocketAddr::new(ip, 0), true));
    let Announcement { listening } = sides.receive(1)?;
    sides.start(0, task(listening, false));
    sides.receive(0)
}

fn lead(coordinator: &Coordinator, args: &Args, plan: &Plan) -> (Report, Result<(), Failure>) {
    let provider = coordinator.providers.first().map_or("", String::as_str);
    let mut report = Report {
        backend: provider.into(),
        api: args.api,
        size: plan.size,
        overall: None,
        pairs: Vec::new(),
    };
    let able = coordinator.ranks_with(provider);
    let mut uncovered = able.clone();
    // With an odd number of ranks, the last has a round of its own.
    while let pairs @ [_, ..] =
        &cover(&uncovered, &able, |pair| Some(u8::from(!coordinator.share_a_host(pair))))[..]
    {
        let results = in_parallel(pairs, |ranks| measure(coordinator, provider, ranks, args, plan));
        let round = results.iter().flatten().copied().reduce(Measurement::combine);
        report.overall = match (report.overall, round) {
            (Some(worst @ Measurement::Latency { .. }), Some(round)) => Some(worst.combine(round)),
            (earlier, round) => earlier.or(round),
        };
        for (&ranks, result) in pairs.iter().zip(results) {
            uncovered.retain(|rank| !ranks.contains(rank));
            let (hosts, error) =
                (ranks.map(|rank| coordinator.host(rank).name), result.clone().err());
            report.pairs.push(PairReport { ranks, hosts, measurement: result.ok(), error });
        }
    }
    let failure =
        report.pairs.iter().find_map(|PairReport { ranks: [one, other], error, .. }| {
            Some(Failure::Run(format!(
                "the run of ranks {one} and {other} failed: {}",
                error.as_ref()?
            )))
        });
    (report, coordinator.check_ranks().and(failure.map_or(Ok(()), Err)))
}

pub(super) fn run(
    membership: &Membership,
    args: &Args,
    plan: &Plan,
    backend: &BackendArgs,
    output: Output,
) -> Result<(), Failure> {
    backend.provider()?;
    let job = backend.job(&format!("bench {}", spelling(args.kind)))?;
    job.run(
        membership,
        |coordinator| Ok(lead(coordinator, args, plan)),
        |report| output.result(report, report),
    )
}
