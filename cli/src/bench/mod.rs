//! `evfab bench`: one side drives and reports, and the other serves. Both poll without sleeping.

mod across;
mod fragments;
mod local;
mod plan;
mod side;

use std::time::Duration;

use evfab_api::{Address, Transport};
use evfab_cluster::{Failure, Watchdog};
use evfab_conformance::measure::Measurement;
use evfab_libfabric::Options;
use serde::Serialize;

use self::plan::Plan;
use self::side::Side;
use crate::backend::BackendArgs;
use crate::child_commands::{Api, Kind};
use crate::option_values;
use crate::output::Output;
use crate::ranks::{PairArgs, RankArgs};

/// For a person to start the driving side.
const START_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to measure
    kind: Kind,
    /// Bytes in each message [default: 64 for pingpong, 128KiB for stream, 200 for fragments]
    #[arg(long, value_name = "N", value_parser = option_values::bytes)]
    size: Option<usize>,
    /// How long to measure
    #[arg(long, value_name = "S", default_value = "2", value_parser = option_values::seconds)]
    seconds: Duration,
    /// How long to wait for the connection, and for any sign of life from the other side
    #[arg(long, alias = "timeout", value_name = "S", default_value = "30", value_parser = option_values::time_limit)]
    peer_timeout: Duration,
    /// How this side calls evfab
    #[arg(long, value_name = "API", default_value = "poll")]
    api: Api,
    /// For two hosts: serve one run at this address. The other host's options decide the run
    #[arg(long, alias = "listen", value_name = "ADDR", conflicts_with_all = ["drive", "rank", "ranks"])]
    serve: Option<Address>,
    /// For two hosts: drive the run against this address
    #[arg(long, alias = "connect", value_name = "ADDR", conflicts_with_all = ["rank", "ranks"])]
    drive: Option<Address>,
    /// Pin this side to this CPU [default on one host: the first and the last CPU allowed]
    #[arg(long, value_name = "N")]
    cpu: Option<usize>,
    #[command(flatten)]
    ranks: RankArgs,
}

#[derive(Serialize)]
struct Report<'a> {
    backend: &'a str,
    api: Api,
    size: usize,
    #[serde(flatten)]
    measurement: &'a Measurement,
}

impl Args {
    fn plan(&self) -> Result<Plan, Failure> {
        if (self.kind, self.api) == (Kind::Fragments, Api::Async) {
            return Err(Failure::usage(side::NO_LINKS));
        }
        if self.drive.as_ref().is_some_and(|address| address.port() == 0) {
            return Err(Failure::usage(
                "port 0 cannot be connected to; use the port that the serving side printed",
            ));
        }
        self.cpu.map_or(Ok(()), local::check_cpu)?;
        Plan::new(self.kind, self.size, self.seconds, self.peer_timeout).map_err(Failure::Usage)
    }
}

pub(crate) fn run(args: &Args, backend: &BackendArgs, output: Output) -> Result<(), Failure> {
    let plan = args.plan()?;
    let is_local = args.serve.is_none() && args.drive.is_none();
    if is_local && let Some(membership) = args.ranks.membership(&PairArgs::default())? {
        return across::run(&membership, args, &plan, backend, output);
    }
    let transport = backend.open_tuned(Options::for_busy_polling)?;
    let info = transport.info().clone();
    let side = Side {
        plan: &plan,
        api: args.api,
        limits: info.limits,
        start_timeout: args.ranks.start_timeout.unwrap_or(START_TIMEOUT),
        watchdog: Watchdog::start()?,
        output,
    };
    if let Some(address) = &args.serve {
        args.cpu.map_or(Ok(()), local::pin)?;
        return side.serve(transport, address);
    }
    plan.check_against(&info.limits).map_err(Failure::Usage)?;
    let measurement = if let Some(address) = &args.drive {
        args.cpu.map_or(Ok(()), local::pin)?;
        side.drive(transport, address, &format!("the serving side at {address}"))?
    } else {
        let server = local::Server::start(backend, &info, &plan, args.api)?;
        args.cpu.or_else(|| local::allowed_cpus().next()).map_or(Ok(()), local::pin)?;
        let outcome = side.drive(transport, &server.address.into(), &server.title);
        server.finish(outcome)?
    };
    let report = Report {
        backend: &info.backend,
        api: args.api,
        size: plan.size,
        measurement: &measurement,
    };
    output.result(&report, format_args!("{info}, {} bytes: {measurement}", plan.size))
}
