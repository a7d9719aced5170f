//! `evfab ping`

use std::time::{Duration, Instant};

use evfab_api::{Address, ConnectOptions, Transport, TransportOptions};
use evfab_cluster::{Failure, Watchdog};
use evfab_conformance::measure::{ChannelOpener, Pattern, PingPong, Workload};
use serde::Serialize;

use crate::backend::BackendArgs;
use crate::echo::MAX_MESSAGE;
use crate::option_values;
use crate::output::Output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The echo server: `host:port`, `ip:port` or `[v6]:port`
    #[arg(value_name = "ADDR")]
    address: Address,
    /// Bytes in each message, up to 1 MiB
    #[arg(long, value_name = "N", default_value = "64", value_parser = option_values::bytes)]
    size: usize,
    /// How many round trips
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
    count: u64,
    /// How long to wait for the connection, and for each answer
    #[arg(long = "peer-timeout", alias = "timeout", value_name = "S", default_value = "5", value_parser = option_values::time_limit)]
    timeout: Duration,
    /// Keep trying to connect until the timeout, for a server that may not be up yet
    #[arg(long)]
    retry: bool,
}

#[derive(Default, Serialize)]
struct Tally {
    sent: u64,
    received: u64,
    min_rtt_us: Option<f64>,
    mean_rtt_us: Option<f64>,
    max_rtt_us: Option<f64>,
    error: Option<String>,
}

impl Tally {
    fn record(&mut self, round_trip: Duration) {
        let micros = round_trip.as_secs_f64() * 1e6;
        self.received += 1;
        let mean = self.mean_rtt_us.unwrap_or(0.0);
        self.mean_rtt_us = Some(mean + (micros - mean) / self.received as f64);
        self.min_rtt_us = Some(self.min_rtt_us.map_or(micros, |min| min.min(micros)));
        self.max_rtt_us = Some(self.max_rtt_us.map_or(micros, |max| max.max(micros)));
    }

    fn text(&self) -> String {
        let counts = format!("{} sent, {} received", self.sent, self.received);
        match (self.min_rtt_us, self.mean_rtt_us, self.max_rtt_us) {
            (Some(min), Some(mean), Some(max)) => format!(
                "{counts}; round trip {min:.1} / {mean:.1} / {max:.1} µs (min / mean / max)"
            ),
            _ => counts,
        }
    }
}

fn ping(
    transport: &impl Transport,
    args: &Args,
    tally: &mut Tally,
    watchdog: &Watchdog,
) -> Result<(), Failure> {
    let options = ConnectOptions::new().timeout(args.timeout);
    let options = if args.retry { options.retry(Duration::from_millis(200)) } else { options };
    let channel =
        ChannelOpener::new(transport).connect(&args.address, &options).map_err(Failure::run)?;
    let workload = Workload::new(Pattern::PingPong, args.size, Duration::ZERO, args.timeout);
    let workload = workload.sleeping().checking_bytes();
    let mut ping_pong = PingPong::new(transport, &channel, &workload)?;
    for number in 1..=args.count {
        let failed = |why| Failure::Run(format!("message {number} to {}: {why}", args.address));
        watchdog.reset();
        ping_pong.change_bytes();
        let began = Instant::now();
        tally.sent += 1;
        ping_pong.send().and_then(|()| Ok(ping_pong.receive()??)).map_err(failed)?;
        let round_trip = began.elapsed();
        ping_pong.check().map_err(failed)?;
        tally.record(round_trip);
    }
    Ok(())
}

pub(crate) fn run(args: &Args, backend: &BackendArgs, output: Output) -> Result<(), Failure> {
    if args.size > MAX_MESSAGE {
        return Err(Failure::usage(format_args!(
            "--size {} is over the {MAX_MESSAGE} bytes that echo takes",
            args.size
        )));
    }
    if args.address.port() == 0 {
        return Err(Failure::usage(
            "port 0 cannot be connected to; use the port that echo printed",
        ));
    }
    let transport = backend.open_fabric(TransportOptions::new())?;
    let mut tally = Tally::default();
    let watchdog = Watchdog::start()?;
    watchdog.arm(args.timeout, &args.address.to_string());
    let outcome = ping(&transport, args, &mut tally, &watchdog);
    drop((transport, watchdog));
    tally.error = outcome.as_ref().err().map(Failure::to_string);
    output.result(&tally, tally.text()).and(outcome)
}
