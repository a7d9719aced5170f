//! One node from its start to its end or death: its clock, and the loop that runs it on a real fabric.

use std::sync::mpsc;
use std::time::Duration;

use evfab_api::{Time, Transport};
use evfab_cluster::Failure;
use evfab_event_builder::{Drive, Progress, Stats};
use serde::{Deserialize, Serialize};

use super::settings::Settings;
use crate::failure;

const REPORT_EVERY: Duration = Duration::from_millis(100);

/// What a node has done so far.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Report {
    pub(super) stats: Stats,
    /// Since the run began, or since the node joined it if it does not know that.
    pub(super) elapsed: Duration,
}

pub(super) struct RunningNode<N> {
    pub(super) node: N,
    duration: Option<Duration>,
    busy_poll: bool,
    /// After a restart: a time, and how long the run had lasted by then.
    earlier: Option<(Time, Duration)>,
    /// What it had read and delivered at its last report, and when that count last changed.
    work: (u64, Duration),
}

impl<N: Drive> RunningNode<N> {
    /// `elapsed` is how long the run has lasted, if it has begun.
    pub(super) fn new(node: N, settings: &Settings, elapsed: Option<Duration>) -> Self {
        let earlier = elapsed.map(|elapsed| (node.transport().now(), elapsed));
        Self {
            node,
            duration: settings.run.seconds,
            busy_poll: settings.run.busy_poll == Some(true),
            earlier,
            work: Default::default(),
        }
    }

    fn start(&self) -> Option<(Time, Duration)> {
        self.earlier.or(self.node.joined_at().map(|time| (time, Duration::ZERO)))
    }

    /// Stops the run if that is wanted or its time is up. Returns when its time will be up.
    pub(super) fn stop_if_due(&mut self, wants_stop: bool, now: Time) -> Time {
        let ends = |((start, before), length): ((Time, _), Duration)| {
            start + length.saturating_sub(before)
        };
        let end = self.start().zip(self.duration).map_or(Time::NEVER, ends);
        if wants_stop || now >= end {
            self.node.stop();
        }
        if end > now { end } else { Time::NEVER }
    }

    pub(super) fn report(&mut self) -> Report {
        let (stats, now) = (self.node.stats().clone(), self.node.transport().now());
        let elapsed = self.start().map_or(Duration::ZERO, |(start, before)| now - start + before);
        let work = stats.fragments_read
            + stats.events_built
            + stats.events_incomplete
            + stats.events_corrupt;
        if work != self.work.0 {
            self.work = (work, elapsed);
        }
        // The wait for a sink that hangs is no part of the run's time.
        let has_only_waited = stats.losses.not_taken > 0;
        Report { elapsed: if has_only_waited { self.work.1 } else { elapsed }, stats }
    }

    /// Runs to the end. `watch` gets a report every so often, and a last one even after a failure.
    /// It has a thread of its own: if it blocks, it only misses some.
    pub(super) fn run(
        mut self,
        wants_stop: impl Fn(&N) -> bool,
        watch: impl FnMut(Report) + Send,
    ) -> Result<(), Failure> {
        std::thread::scope(|scope| {
            let (reports, queue) = mpsc::sync_channel(1);
            scope.spawn(move || queue.iter().for_each(watch));
            let result = self.step_to_end(wants_stop, |report| drop(reports.try_send(report)));
            let last = self.report();
            // Its port is free for the next run, however long the watcher takes.
            drop(self);
            let _ = reports.send(last);
            result
        })
    }

    fn step_to_end(
        &mut self,
        wants_stop: impl Fn(&N) -> bool,
        mut publish: impl FnMut(Report),
    ) -> Result<(), Failure> {
        let mut report_at = Time::ZERO;
        loop {
            let progress = self.node.step().map_err(failure::of_node)?;
            if progress == Progress::Finished {
                return Ok(());
            }
            let now = self.node.transport().now();
            let end = self.stop_if_due(wants_stop(&self.node), now);
            if now >= report_at {
                report_at = now + REPORT_EVERY;
                publish(self.report());
            } else if progress == Progress::Idle && !self.busy_poll {
                self.node.transport().wait(Some(end.min(report_at) - now));
            }
        }
    }
}
