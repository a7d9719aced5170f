//! One node from its start to its end or death: its sink, its clock, and the loop that runs it on a real fabric.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Write};
use std::rc::Rc;
use std::time::Duration;

use evfab_api::{Time, Transport};
use evfab_cluster::Failure;
use evfab_event_builder::{Block, Drive, Integrity, Progress, Sink, Stats};
use serde::{Deserialize, Serialize};

use super::settings::{Settings, failure};
use crate::files;

const REPORT_EVERY: Duration = Duration::from_millis(100);

/// What a node has done so far.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Report {
    pub(super) stats: Stats,
    /// Since it joined the run.
    pub(super) elapsed: Duration,
}

/// A sink that drops the events, after writing a line for each block if a journal was asked for:
/// the first id, the id after the last, how many are whole, and the sources that sent nothing.
#[derive(Clone)]
pub(super) struct Journal(Option<Rc<(File, RefCell<Option<io::Error>>)>>);

impl Journal {
    pub(super) fn open(settings: &Settings, rank: usize) -> Result<Self, Failure> {
        let Some((folder, path)) = settings.journal.as_ref().zip(settings.journal_of(rank)) else {
            return Ok(Self(None));
        };
        let file = std::fs::create_dir_all(folder)
            .and_then(|()| File::options().create(true).append(true).open(&path))
            .and_then(|mut file| file.write_all(b"# evfab journal 1\n").map(|()| file))
            .map_err(|error| files::cannot_write(&path, error))?;
        Ok(Self(Some(Rc::new((file, RefCell::default())))))
    }

    fn check(&self) -> Result<(), Failure> {
        match self.0.as_ref().and_then(|journal| journal.1.take()) {
            Some(error) => Err(Failure::run(format_args!("cannot write the journal: {error}"))),
            None => Ok(()),
        }
    }
}

impl Sink for Journal {
    fn take(&mut self, block: Block) {
        let Some((file, failure)) = self.0.as_deref() else { return };
        let whole = block.events().filter(|event| event.integrity() == Integrity::Whole).count();
        let missing = block.events().take(1).flat_map(|event| event.missing());
        let missing: String = missing.map(|source| format!(" {source}")).collect();
        let line = format!("{} {} {whole}{missing}\n", block.ids().start, block.ids().end);
        if let Err(error) = { file }.write_all(line.as_bytes()) {
            failure.replace(Some(error));
        }
    }
}

pub(super) struct RunningNode<N> {
    pub(super) node: N,
    journal: Journal,
    duration: Option<Duration>,
}

impl<N: Drive> RunningNode<N> {
    pub(super) fn new(node: N, journal: Journal, settings: &Settings) -> Self {
        Self { node, journal, duration: settings.duration }
    }

    /// Stops the run if that is wanted or its time is up. Returns when its time will be up.
    pub(super) fn stop_if_due(&mut self, wants_stop: bool, now: Time) -> Result<Time, Failure> {
        let end = self
            .node
            .joined_at()
            .zip(self.duration)
            .map_or(Time::NEVER, |(start, length)| start + length);
        if wants_stop || now >= end {
            self.node.stop();
        }
        self.journal.check()?;
        Ok(if end > now { end } else { Time::NEVER })
    }

    pub(super) fn report(&self) -> Report {
        let elapsed = self.node.joined_at().map(|start| self.node.transport().now() - start);
        Report { stats: self.node.stats().clone(), elapsed: elapsed.unwrap_or_default() }
    }

    /// Runs to the end, with a report every so often and a last one even after a failure.
    pub(super) fn run(
        &mut self,
        wants_stop: impl Fn() -> bool,
        mut publish: impl FnMut(Report) -> io::Result<()>,
    ) -> Result<(), Failure> {
        let mut report_at = Time::ZERO;
        let mut turn = |life: &mut Self| {
            let progress = life.node.step().map_err(failure)?;
            let now = life.node.transport().now();
            let end = life.stop_if_due(wants_stop(), now)?;
            if now >= report_at {
                report_at = now + REPORT_EVERY;
                publish(life.report())?;
            } else if progress == Progress::Idle {
                life.node.transport().wait(Some(end.min(report_at) - now));
            }
            Ok(progress)
        };
        let outcome = loop {
            match turn(self) {
                Ok(Progress::Busy | Progress::Idle) => {}
                ended => break ended.map(drop),
            }
        };
        publish(self.report())?;
        outcome
    }
}
