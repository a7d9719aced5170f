//! `evfab bench`: one side drives and reports, and the other serves. Both poll without sleeping.

mod across;
mod awaited;
mod fragments;
mod local;
mod pingpong;
mod plan;
mod stream;
mod trips;

use std::hint::black_box;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use evfab_api::prelude::*;
use evfab_api::{AcceptOptions, Address, ConnectOptions, Event, EventKind, erase};
use evfab_libfabric::Options;
use serde::{Deserialize, Serialize};

pub(crate) use self::across::Part;
use self::plan::{Api, Kind, Plan, explain_refusal};
use crate::backend::BackendArgs;
use crate::cluster::{PairArgs, RankArgs, Seat};
use crate::failure::Failure;
use crate::output::Output;
use crate::values;

/// How long a side waits for its peer to connect, or to show any sign of life.
const PATIENCE: Duration = Duration::from_secs(30);
/// Empty polls between two looks at the clock.
const POLLS_PER_LOOK: u32 = 1 << 14;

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
    /// How this side calls evfab
    #[arg(long, value_name = "API", default_value = "poll")]
    api: Api,
    /// For two hosts: serve one run at this address. The other host's options decide the run
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["connect", "rank"])]
    listen: Option<Address>,
    /// For two hosts: drive the run against this address
    #[arg(long, value_name = "ADDR", conflicts_with = "rank")]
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

/// Polls until there are events.
#[inline]
fn spin(transport: &impl Transport, events: &mut Vec<Event>) -> Result<(), Failure> {
    let mut idle_since = None;
    loop {
        if (0..POLLS_PER_LOOK).any(|_| transport.poll(events) > 0) {
            return Ok(());
        }
        if idle_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return Err(Failure::Run(format!("the peer has been silent for {PATIENCE:?}")));
        }
    }
}

/// Sleeps until the next event. No benchmark has begun, so they come one at a time.
fn next_event(transport: &impl Transport) -> Option<EventKind> {
    let mut events = Vec::new();
    transport.next_events(&mut events, None);
    events.pop().map(|event| event.kind)
}

fn await_connected<T: Transport>(
    transport: &T,
    channel: T::Channel,
) -> Result<T::Channel, Failure> {
    loop {
        match next_event(transport) {
            Some(EventKind::Connected) => return Ok(channel),
            Some(EventKind::Closed(cause)) => {
                let error = cause.err().map(|error| error.to_string()).unwrap_or_default();
                return Err(Failure::Run(explain_refusal(error, &channel.peer_data())));
            }
            _ => {}
        }
    }
}

fn announce(address: SocketAddr, output: Output) -> Result<(), Failure> {
    let value = serde_json::json!({ "listening": address });
    output.result(&value, format_args!("listening on {address}"))
}

fn connect_options(plan: &Plan) -> ConnectOptions {
    ConnectOptions::new().data(plan.to_bytes()).timeout(PATIENCE).retry(Duration::from_millis(200))
}

fn serve<T: Transport>(
    transport: &T,
    address: &Address,
    kind: Kind,
    output: Output,
) -> Result<(), Failure> {
    let acceptor = transport.listen(address, 0)?;
    announce(acceptor.local_addr(), output)?;
    let (request, plan) = loop {
        match next_event(transport) {
            Some(EventKind::Request(request)) => match Plan::from_bytes(request.data(), kind) {
                Ok(plan) => break (request, plan),
                Err(reason) => drop(acceptor.reject(request, reason.as_bytes())),
            },
            Some(EventKind::AcceptorFailed(error)) => return Err(error.into()),
            _ => {}
        }
    };
    let channel = await_connected(
        transport,
        acceptor.accept(request, &AcceptOptions::new().timeout(PATIENCE))?,
    )?;
    drop(acceptor);
    match plan.kind {
        Kind::Pingpong => pingpong::serve(transport, &channel, &plan),
        Kind::Stream => stream::serve(transport, &channel, &plan),
        Kind::Fragments => fragments::serve(transport, channel, &plan),
    }
}

fn drive<T: Transport>(
    transport: &T,
    address: &Address,
    plan: &Plan,
) -> Result<Measurement, Failure> {
    let channel = await_connected(transport, transport.connect(address, &connect_options(plan))?)?;
    match plan.kind {
        Kind::Pingpong => pingpong::drive(transport, &channel, plan),
        Kind::Stream => stream::drive(transport, &channel, plan),
        Kind::Fragments => fragments::drive(transport, channel, plan),
    }
}

fn serve_through(
    api: Api,
    transport: impl Transport,
    address: &Address,
    kind: Kind,
    output: Output,
) -> Result<(), Failure> {
    match api {
        Api::Poll => serve(&transport, address, kind, output),
        // The compiler must not see through the box, as it could not with a choice at run time.
        Api::Erased => serve(&black_box(erase(transport)), address, kind, output),
        Api::Async => awaited::serve(transport, address, kind, output),
    }
}

fn drive_through(
    api: Api,
    transport: impl Transport,
    address: &Address,
    plan: &Plan,
) -> Result<Measurement, Failure> {
    match api {
        Api::Poll => drive(&transport, address, plan),
        Api::Erased => drive(&black_box(erase(transport)), address, plan),
        Api::Async => awaited::drive(transport, address, plan),
    }
}

pub(crate) fn run(args: &Args, backend: &BackendArgs, output: Output) -> Result<(), Failure> {
    let plan = Plan::new(args.kind, args.size, args.seconds).map_err(Failure::Usage)?;
    if (args.kind, args.api) == (Kind::Fragments, Api::Async) {
        return Err(Failure::usage(awaited::NO_LINKS));
    }
    let is_local = args.listen.is_none() && args.connect.is_none();
    if is_local && let Some(seat) = Seat::find(&args.ranks, &PairArgs::default())? {
        return across::run(&seat, args, &plan, backend, output);
    }
    let transport = backend.open_tuned(Options::for_busy_polling)?;
    let info = transport.info().clone();
    let peer =
        is_local.then(|| local::Peer::start(backend, &info, args.kind, args.api)).transpose()?;
    if let Some(cpu) = args.cpu.or_else(|| local::allowed_cpus().next().filter(|_| is_local)) {
        local::pin(cpu)?;
    }
    let Some(address) = peer.as_ref().map(local::Peer::address).or(args.connect.as_ref()) else {
        return args.listen.as_ref().map_or(Ok(()), |address| {
            serve_through(args.api, transport, address, args.kind, output)
        });
    };
    let measurement = drive_through(args.api, transport, address, &plan)?;
    let report = Report {
        backend: &info.backend,
        api: args.api,
        size: plan.size,
        measurement: &measurement,
    };
    output.result(&report, format_args!("{info}, {} bytes: {measurement}", plan.size))
}
