//! A benchmark under a launcher: pairs that cover every rank, all at once.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::{Api, Args, Kind, Measurement, Plan};
use crate::backend::BackendArgs;
use crate::cluster::pairing::{Pair, cover, in_parallel};
use crate::cluster::{Duet, Hub, Job, Seat, Task};
use crate::failure::Failure;
use crate::output::Output;

/// One side of one pair's run.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Part {
    kind: Kind,
    api: Api,
    size: usize,
    duration: Duration,
    cpu: Option<usize>,
    address: SocketAddr,
    listens: bool,
    patience: Option<Duration>,
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

impl Part {
    pub(super) fn new(
        plan: &Plan,
        api: Api,
        cpu: Option<usize>,
        address: SocketAddr,
        listens: bool,
    ) -> Self {
        let Plan { kind, size, duration, patience } = *plan;
        Self { kind, api, size, duration, cpu, address, listens, patience: Some(patience) }
    }

    pub(crate) fn arguments(&self) -> Vec<String> {
        let Self { size, address, .. } = self;
        let line = format!(
            "bench {} --api={} --size={size} --seconds={} --{}={address}",
            name(self.kind),
            name(self.api),
            self.duration.as_secs_f64(),
            if self.listens { "listen" } else { "connect" }
        );
        line.split(' ')
            .map(String::from)
            .chain(self.cpu.map(|cpu| format!("--cpu={cpu}")))
            .chain(self.patience.map(|time| format!("--timeout={}", time.as_secs_f64())))
            .collect()
    }
}

#[derive(Deserialize)]
pub(super) struct Announcement {
    pub(super) listening: SocketAddr,
}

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

fn combine(one: Measurement, other: Measurement) -> Measurement {
    use Measurement::{Latency, Throughput};
    match (one, other) {
        (Latency { half_rtt_us: ours, .. }, Latency { half_rtt_us: theirs, .. })
            if theirs > ours =>
        {
            other
        }
        (
            Throughput { messages, msgs_per_s, gbit_per_s },
            Throughput { messages: a, msgs_per_s: b, gbit_per_s: c },
        ) => Throughput {
            messages: messages + a,
            msgs_per_s: msgs_per_s + b,
            gbit_per_s: gbit_per_s + c,
        },
        _ => one,
    }
}

fn measure(
    hub: &Hub,
    provider: &str,
    ranks: Pair,
    args: &Args,
    plan: &Plan,
) -> Result<Measurement, String> {
    let part =
        |address, listens| Task::Bench(Part::new(plan, args.api, args.cpu, address, listens));
    let mut duet = Duet::new(hub, provider, ranks, 2 * plan.duration + 3 * plan.patience);
    let ip = hub.address(ranks[1], provider).ok_or("the serving rank has no address")?;
    duet.start(1, part(SocketAddr::new(ip, 0), true));
    let Announcement { listening } = duet.hear(1)?;
    duet.start(0, part(listening, false));
    duet.hear(0)
}

fn lead(hub: &Hub, args: &Args, plan: &Plan) -> (Report, Result<(), Failure>) {
    let provider = hub.providers.first().map_or("", String::as_str);
    let mut report = Report {
        backend: provider.into(),
        api: args.api,
        size: plan.size,
        overall: None,
        pairs: Vec::new(),
    };
    let able = hub.ranks_with(provider);
    let mut uncovered = able.clone();
    // With an odd number of ranks, the last has a round of its own.
    while let pairs @ [_, ..] =
        &cover(&uncovered, &able, |pair| Some(u8::from(!hub.share_a_host(pair))))[..]
    {
        let results = in_parallel(pairs, |ranks| measure(hub, provider, ranks, args, plan));
        let round = results.iter().flatten().copied().reduce(combine);
        report.overall = match (report.overall, round) {
            (Some(worst @ Measurement::Latency { .. }), Some(round)) => Some(combine(worst, round)),
            (earlier, round) => earlier.or(round),
        };
        for (&ranks, result) in pairs.iter().zip(results) {
            uncovered.retain(|rank| !ranks.contains(rank));
            let (hosts, error) = (ranks.map(|rank| hub.host(rank).name), result.clone().err());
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
    (report, hub.check_ranks().and(failure.map_or(Ok(()), Err)))
}

pub(super) fn run(
    seat: &Seat,
    args: &Args,
    plan: &Plan,
    backend: &BackendArgs,
    output: Output,
) -> Result<(), Failure> {
    backend.provider()?;
    let job =
        Job { command: &format!("bench {}", name(args.kind)), stops_together: false, backend };
    job.run(seat, |hub| Ok(lead(hub, args, plan)), |report| output.result(report, report))
}
