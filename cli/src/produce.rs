//! `evfab produce`: a readout program with made-up fragments.

use std::task::Waker;
use std::time::{Duration, Instant};

use evfab_cluster::{Failure, Interrupt, stderr};
use evfab_experiment::Error;
use evfab_experiment::producers::Producer;
use serde::Serialize;

use crate::output::Output;
use crate::{failure, option_values};

/// How soon it notices Ctrl-C.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The name that `evfab events --producers` was given
    name: String,
    /// The source's rank
    #[arg(long, value_name = "N", default_value = "0")]
    rank: usize,
    /// Finish after this many fragments [default: when the run ends]
    #[arg(long, value_name = "N")]
    events: Option<u64>,
    /// Bytes in each payload [default: the most that the source takes]
    #[arg(long, value_name = "BYTES", value_parser = option_values::bytes)]
    size: Option<usize>,
    /// Fragments a second [default: as many as are taken]
    #[arg(long, value_name = "N", value_parser = option_values::positive)]
    rate: Option<f64>,
    /// How long to wait for the source to join a run
    #[arg(long, value_name = "S", default_value = "60", value_parser = option_values::seconds)]
    start_timeout: Duration,
}

#[derive(Serialize)]
struct Summary {
    fragments: u64,
    /// The last of them, which the run did not take.
    untaken: u64,
}

fn produce(
    args: &Args,
    mut producer: Producer,
    interrupt: &Interrupt,
    pushed: &mut u64,
) -> Result<(), Error> {
    let size = args.size.unwrap_or(producer.max_payload());
    if size > producer.max_payload() {
        return Err(Error::Fragment(format!(
            "--size {size}: the source takes at most {} bytes",
            producer.max_payload()
        )));
    }
    let (began, payload) = (Instant::now(), vec![args.rank as u8; size]);
    while *pushed < args.events.unwrap_or(u64::MAX) {
        if interrupt.has_come() {
            return Ok(());
        }
        match args.rate.map(|rate| *pushed as f64 / rate - began.elapsed().as_secs_f64()) {
            Some(early) if early > 0.0 => {
                std::thread::sleep(Duration::from_secs_f64(early.min(LONGEST_WAIT.as_secs_f64())))
            }
            _ => {
                *pushed +=
                    u64::from(producer.push_within(producer.next_id(), &payload, LONGEST_WAIT)?)
            }
        }
    }
    producer.finish()
}

pub(crate) fn run(args: &Args, output: Output) -> Result<(), Failure> {
    let producer =
        Producer::connect(&args.name, args.rank, args.start_timeout).map_err(failure::usage)?;
    let (interrupt, mut fragments) = (Interrupt::watch(Waker::noop().clone())?, 0);
    stderr::note(format_args!(
        "feeding rank {} in run {}, from id {}",
        args.rank,
        producer.run_number(),
        producer.next_id()
    ));
    let (untaken, verdict) = match produce(args, producer, &interrupt, &mut fragments) {
        Ok(()) => (0, Ok(())),
        Err(error @ Error::Fragment(_)) => return Err(Failure::usage(error)),
        Err(Error::RunEnded { untaken, .. }) if args.events.is_none() => (untaken, Ok(())),
        Err(error @ Error::RunEnded { untaken, .. }) => (untaken, Err(Failure::run(error))),
        Err(error) => return Err(Failure::run(error)),
    };
    output.result(
        &Summary { fragments, untaken },
        format_args!("{fragments} fragments, of which the run did not take {untaken}"),
    )?;
    verdict
}
