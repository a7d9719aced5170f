//! `evfab ping`

use std::time::Duration;

use evfab_api::aio::{AsyncChannel, AsyncTransport};
use evfab_api::prelude::*;
use evfab_api::{Address, Buffer, ConnectOptions, Pool, TransportOptions};
use serde::Serialize;

use crate::backend::BackendArgs;
use crate::echo::MAX_MESSAGE;
use crate::failure::Failure;
use crate::output::Output;
use crate::values;
use crate::watchdog::Watchdog;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The echo server: `host:port`, `ip:port` or `[v6]:port`
    #[arg(value_name = "ADDR")]
    address: Address,
    /// Bytes in each message, up to 1 MiB
    #[arg(long, value_name = "N", default_value = "64", value_parser = values::bytes)]
    size: usize,
    /// How many round trips
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
    count: u64,
    /// Seconds to wait for the connection, and for each answer
    #[arg(long, value_name = "S", default_value = "5", value_parser = values::time_limit)]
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

async fn question(pool: &Pool, number: u64, size: usize) -> Buffer {
    let mut buffer = pool.acquire().await;
    buffer.set_len(size);
    for (place, byte) in (number * 7..).zip(buffer.iter_mut()) {
        *byte = (place % 251) as u8;
    }
    buffer
}

async fn round_trip<T: Transport>(
    channel: &AsyncChannel<T>,
    question: Buffer,
    tally: &mut Tally,
) -> Result<(Buffer, Buffer), Failure> {
    tally.sent += 1;
    Ok((channel.send(question).await?, channel.receive().await?))
}

async fn ping<T: Transport>(
    transport: &AsyncTransport<T>,
    args: &Args,
    tally: &mut Tally,
    watchdog: &Watchdog,
) -> Result<(), Failure> {
    // One byte more than is sent, so that an answer that is too long shows as that.
    let pool = transport.transport().pool(2, args.size + 1)?;
    let options = ConnectOptions::new().timeout(args.timeout);
    let options = if args.retry { options.retry(Duration::from_millis(200)) } else { options };
    let channel = transport.connect(&args.address, &options).await.map_err(Failure::run)?;
    for number in 1..=args.count {
        watchdog.reset();
        let question = question(&pool, number, args.size).await;
        channel.post_receive(pool.acquire().await)?;
        let began = transport.transport().now();
        let answered = transport.timeout(args.timeout, round_trip(&channel, question, tally)).await;
        let silence = |_| {
            Failure::Run(format!(
                "{} did not answer message {number} within {:?}",
                args.address, args.timeout
            ))
        };
        let (question, answer) = answered.map_err(silence)??;
        let round_trip = transport.transport().now() - began;
        if *question != *answer {
            let at =
                question.iter().zip(answer.iter()).take_while(|(sent, got)| sent == got).count();
            let (address, len) = (&args.address, answer.len());
            return Err(Failure::Run(format!(
                "answer {number} from {address} has {len} bytes, and differs from byte {at}"
            )));
        }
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
    let transport = AsyncTransport::new(backend.open_fabric(TransportOptions::new())?);
    transport.set_spin(Duration::from_micros(200));
    let mut tally = Tally::default();
    let watchdog = Watchdog::start()?;
    watchdog.arm(args.timeout, &args.address.to_string());
    let outcome = transport.block_on(ping(&transport, args, &mut tally, &watchdog));
    drop((transport, watchdog));
    tally.error = outcome.as_ref().err().map(Failure::to_string);
    output.result(&tally, tally.text()).and(outcome)
}
