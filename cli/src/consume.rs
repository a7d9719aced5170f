//! `evfab consume`: a worker or a monitor that counts what it gets.

use std::task::Waker;
use std::time::{Duration, Instant};

use evfab_cluster::{Failure, Interrupt, stderr};
use evfab_experiment::consumers::{Monitor, Next, Worker};
use evfab_experiment::{Digest, Error, StoredBlock, Totals};
use serde::Serialize;

use crate::output::Output;
use crate::{failure, option_values};

/// How soon it notices Ctrl-C.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The name that the builders publish
    name: String,
    /// Take copies of some blocks, in place of a share of all
    #[arg(long)]
    monitor: bool,
    /// Read every payload, and give the digest that `evfab inspect` would
    #[arg(long)]
    digest: bool,
    /// Hold each block as long as this many events a second take [default: no limit]
    #[arg(long, value_name = "N", value_parser = option_values::positive)]
    rate: Option<f64>,
    /// Leave after this time [default: when all builders have gone]
    #[arg(long, value_name = "S", value_parser = option_values::seconds)]
    seconds: Option<Duration>,
    /// How long to wait for the first builder
    #[arg(long, value_name = "S", default_value = "30", value_parser = option_values::seconds)]
    start_timeout: Duration,
}

#[derive(Default, Serialize)]
struct Summary {
    events: u64,
    blocks: u64,
    /// Of fragments with their headers.
    bytes: u64,
    digest: Option<Digest>,
    seconds: f64,
}

struct Consumer<'a> {
    args: &'a Args,
    interrupt: Interrupt,
    began: Instant,
    summary: Summary,
    totals: Totals,
}

impl Consumer<'_> {
    /// How long it may wait now, or `None` once it is to leave.
    fn patience(&self) -> Option<Duration> {
        let left = self.args.seconds.unwrap_or(Duration::MAX).checked_sub(self.began.elapsed())?;
        (!self.interrupt.has_come()).then_some(left.min(LONGEST_WAIT))
    }

    fn count(&mut self, block: &StoredBlock) {
        self.summary.events += block.event_count() as u64;
        self.summary.blocks += 1;
        self.summary.bytes += block.messages().map(|(_, bytes)| bytes.len() as u64).sum::<u64>();
        if self.args.digest {
            self.totals.add(block);
        }
        let Some(rate) = self.args.rate else { return };
        let (began, hold) =
            (Instant::now(), Duration::try_from_secs_f64(block.event_count() as f64 / rate));
        while let Some((left, most)) =
            hold.clone().unwrap_or(Duration::MAX).checked_sub(began.elapsed()).zip(self.patience())
        {
            std::thread::sleep(left.min(most));
        }
    }

    /// Returns the first error. The other builders are served all the same.
    fn run<B>(
        &mut self,
        mut next: impl FnMut(Duration) -> Result<Next<B>, Error>,
        view: fn(&B) -> &StoredBlock,
    ) -> Option<Error> {
        let mut failure = None;
        while let Some(patience) = self.patience() {
            match next(patience) {
                Ok(Next::Block(block)) => self.count(view(&block)),
                Ok(Next::TimedOut) => {}
                Ok(Next::End) => break,
                Err(error) => {
                    tracing::warn!("{error}");
                    failure.get_or_insert(error);
                }
            }
        }
        failure
    }
}

pub(crate) fn run(args: &Args, output: Output) -> Result<(), Failure> {
    let Args { name, start_timeout, .. } = args;
    stderr::note(format_args!("looking for builders that publish {name}"));
    let start = || {
        let interrupt = Interrupt::watch(Waker::noop().clone())?;
        stderr::note("connected");
        Ok::<_, Failure>(Consumer {
            args,
            interrupt,
            began: Instant::now(),
            summary: Summary::default(),
            totals: Totals::default(),
        })
    };
    let mut consumer;
    let error = if args.monitor {
        let mut monitor = Monitor::connect(name, *start_timeout).map_err(failure::usage)?;
        consumer = start()?;
        consumer.run(|patience| monitor.next_within(patience), |block| block)
    } else {
        let mut worker = Worker::connect(name, *start_timeout).map_err(failure::usage)?;
        consumer = start()?;
        consumer.run(|patience| worker.next_within(patience), |block| block)
    };
    let (digest, seconds) =
        (args.digest.then_some(consumer.totals.digest), consumer.began.elapsed().as_secs_f64());
    let summary @ Summary { events, blocks, bytes, .. } =
        Summary { digest, seconds, ..consumer.summary };
    let digest = digest.map(|digest| format!(", digest {digest}")).unwrap_or_default();
    output.result(
        &summary,
        format_args!("{events} events in {blocks} blocks, {bytes} bytes in {seconds:.3} s{digest}"),
    )?;
    error.map_or(Ok(()), |error| Err(Failure::run(error)))
}
