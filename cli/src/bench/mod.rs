//! `evfab bench`: one side drives and reports, and the other serves. Both poll without sleeping.

mod across;
mod awaited;
mod fragments;
mod local;
mod pingpong;
mod plan;
mod polled;
mod side;
mod stream;
mod trips;

use std::hint::black_box;
use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{Address, erase};
use evfab_libfabric::Options;
use serde::{Deserialize, Serialize};

pub(crate) use self::across::Part;
use self::plan::{Api, Kind, Plan};
use self::side::Side;
use crate::backend::BackendArgs;
use crate::cluster::{PairArgs, RankArgs, Seat, TIME_FOR_A_PERSON};
use crate::failure::Failure;
use crate::output::Output;
use crate::values;
use crate::watchdog::Watchdog;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to measure
    kind: Kind,
    /// Bytes in each message [default: 64 for pingpong, 128KiB for stream, 200 for fragments]
    #[arg(long, value_name = "N", value_parser = values::bytes)]
    size: Option<usize>,
    /// How long to measure
    #[arg(long, value_name = "S", default_value = "2", value_parser = values::seconds)]
    seconds: Duration,
    /// Seconds to wait for the connection, and for any sign of life from the other side
    #[arg(long, value_name = "S", default_value = "30", value_parser = values::time_limit)]
    timeout: Duration,
    /// How this side calls evfab
    #[arg(long, value_name = "API", default_value = "poll")]
    api: Api,
    /// For two hosts: serve one run at this address. The other host's options decide the run
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["connect", "rank", "ranks"])]
    listen: Option<Address>,
    /// For two hosts: drive the run against this address
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["rank", "ranks"])]
    connect: Option<Address>,
    /// Pin this side to this CPU [default on one host: the first and the last CPU allowed]
    #[arg(long, value_name = "N")]
    cpu: Option<usize>,
    #[command(flatten)]
    ranks: RankArgs,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(untagged)]
enum Measurement {
    /// All times are half a round trip.
    Latency { round_trips: u64, half_rtt_us: f64, p50_us: f64, p99_us: f64, p999_us: f64 },
    /// Counted at the receiver.
    Throughput { messages: u64, msgs_per_s: f64, gbit_per_s: f64 },
}

impl Measurement {
    fn throughput(messages: u64, size: usize, time: Duration) -> Self {
        let msgs_per_s = messages as f64 / time.as_secs_f64().max(1e-9);
        Self::Throughput { messages, msgs_per_s, gbit_per_s: msgs_per_s * size as f64 * 8e-9 }
    }
}

impl std::fmt::Display for Measurement {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Latency { half_rtt_us, p50_us, p99_us, p999_us, .. } => write!(
                f,
                "half a round trip takes {half_rtt_us:.2} µs (p50 {p50_us:.2}, p99 {p99_us:.2}, p99.9 {p999_us:.2})"
            ),
            Self::Throughput { msgs_per_s, gbit_per_s, .. } => {
                write!(f, "{msgs_per_s:.0} messages a second, {gbit_per_s:.2} Gb/s")
            }
        }
    }
}

#[derive(Serialize)]
struct Report<'a> {
    backend: &'a str,
    api: Api,
    size: usize,
    #[serde(flatten)]
    measurement: &'a Measurement,
}

fn serve(
    api: Api,
    transport: impl Transport,
    address: &Address,
    side: Side<'_>,
) -> Result<(), Failure> {
    match api {
        Api::Poll => polled::serve(&{ transport }, address, &side),
        // The compiler must not see through the box, as it could not with a choice at run time.
        Api::Erased => polled::serve(&black_box(erase(transport)), address, &side),
        Api::Async => awaited::serve(transport, address, &side),
    }
}

fn drive(
    api: Api,
    transport: impl Transport,
    address: &Address,
    peer: &str,
    side: Side<'_>,
) -> Result<Measurement, Failure> {
    match api {
        Api::Poll => polled::drive(&{ transport }, address, peer, &side),
        Api::Erased => polled::drive(&black_box(erase(transport)), address, peer, &side),
        Api::Async => awaited::drive(transport, address, peer, &side),
    }
}

impl Args {
    fn plan(&self) -> Result<Plan, Failure> {
        if (self.kind, self.api) == (Kind::Fragments, Api::Async) {
            return Err(Failure::usage(awaited::NO_LINKS));
        }
        if self.connect.as_ref().is_some_and(|address| address.port() == 0) {
            return Err(Failure::usage(
                "port 0 cannot be connected to; use the port that the serving side printed",
            ));
        }
        self.cpu.map_or(Ok(()), local::check_cpu)?;
        Plan::new(self.kind, self.size, self.seconds, self.timeout).map_err(Failure::Usage)
    }
}

pub(crate) fn run(args: &Args, backend: &BackendArgs, output: Output) -> Result<(), Failure> {
    let plan = args.plan()?;
    let is_local = args.listen.is_none() && args.connect.is_none();
    if is_local && let Some(seat) = Seat::find(&args.ranks, &PairArgs::default())? {
        return across::run(&seat, args, &plan, backend, output);
    }
    let transport = backend.open_tuned(Options::for_busy_polling)?;
    let info = transport.info().clone();
    let side = Side {
        plan: &plan,
        limits: info.limits,
        start_timeout: args.ranks.start_timeout.unwrap_or(TIME_FOR_A_PERSON),
        watchdog: Watchdog::start()?,
        output,
    };
    if let Some(address) = &args.listen {
        args.cpu.map_or(Ok(()), local::pin)?;
        return serve(args.api, transport, address, side);
    }
    plan.check_against(&info.limits).map_err(Failure::Usage)?;
    let measurement = if let Some(address) = &args.connect {
        args.cpu.map_or(Ok(()), local::pin)?;
        drive(args.api, transport, address, &format!("the serving side at {address}"), side)?
    } else {
        let peer = local::Peer::start(backend, &info, &plan, args.api)?;
        args.cpu.or_else(|| local::allowed_cpus().next()).map_or(Ok(()), local::pin)?;
        let outcome = drive(args.api, transport, &peer.address.into(), &peer.title, side);
        peer.finish(outcome)?
    };
    let report = Report {
        backend: &info.backend,
        api: args.api,
        size: plan.size,
        measurement: &measurement,
    };
    output.result(&report, format_args!("{info}, {} bytes: {measurement}", plan.size))
}
