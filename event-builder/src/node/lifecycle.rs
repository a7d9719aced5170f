//! A node's way through one run: joining, stopping, retiring, failing and ending.

use std::time::Duration;

use evfab_api::{Time, Transport};

use super::builder::BuilderRole;
use super::record::{BuilderStage, Record};
use super::source::SourceRole;
use super::{Node, Phase};
use crate::layout::Layout;
use crate::mesh::Trouble;
use crate::{Config, Error, Sink, Source};

/// How long a run that is stopping waits with too few nodes in reach, at most.
const LONGEST_STRANDED_STOP: Duration = Duration::from_secs(1);
/// How long a node that has given up waits for its links to finish, at most.
const LONGEST_GOODBYE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// Before its first step.
    New,
    /// Before its first run, which it does not start by itself.
    Waiting,
    InRun,
    BetweenRuns,
    /// It finishes its links, until this time at the latest.
    Closing(Time),
    Closed,
}

/// All that a node forgets when the next run starts.
pub(super) struct Run {
    pub(super) source: Option<SourceRole>,
    pub(super) builder: Option<BuilderRole>,
    /// The statuses that the two roles last gave each other.
    pub(super) told_itself: [Record; 2],
    pub(super) has_run_before: bool,
    pub(super) joined_at: Option<Time>,
    /// Since when too few nodes are in reach.
    stranded_since: Option<Time>,
    /// Once it is stopping: when it drops what it holds.
    pub(super) stop_by: Option<Time>,
    pub(super) is_leaving: bool,
    /// Once only the sink has work left: how many blocks it keeps, and since when.
    flushing: Option<(usize, Time)>,
    /// While the sink keeps the only credit: how many events it has been given, and since when.
    holding: Option<(u64, Time)>,
    /// What the caller gets at the end.
    pub(super) failure: Option<Error>,
    has_reported: bool,
}

impl Run {
    pub(super) fn new(config: &Config, rank: usize, has_run_before: bool) -> Self {
        let layout = Layout::new(config);
        Self {
            source: SourceRole::new(config, layout, rank, has_run_before),
            builder: BuilderRole::new(config, layout, rank),
            told_itself: [Record::Padding, Record::Padding],
            has_run_before,
            joined_at: None,
            stranded_since: None,
            stop_by: None,
            is_leaving: false,
            flushing: None,
            holding: None,
            failure: None,
            has_reported: false,
        }
    }

    fn builder_stage(&self) -> Option<BuilderStage> {
        self.builder.as_ref().map(|builder| builder.status().stage)
    }

    fn is_builder_waiting(&self) -> bool {
        matches!(self.builder_stage(), Some(BuilderStage::Joining | BuilderStage::Stranded))
    }

    /// Whether either role knows that the run has started.
    pub(super) fn has_begun(&self) -> bool {
        self.source.as_ref().is_some_and(SourceRole::has_joined)
            || self.builder_stage().is_some_and(|stage| stage != BuilderStage::Joining)
    }

    pub(super) fn is_ending(&self) -> bool {
        self.stop_by.is_some()
            || self.source.as_ref().is_some_and(SourceRole::is_dismissed)
            || self.builder_stage() == Some(BuilderStage::Draining)
    }
}

/// Notes `value` in `last`, and returns since when it has been that.
fn unchanged_since<V: Copy + PartialEq>(last: &mut Option<(V, Time)>, value: V, now: Time) -> Time {
    let unchanged = last.filter(|(before, _)| *before == value);
    last.insert(unchanged.unwrap_or((value, now))).1
}

impl<T: Transport, S: Source, K: Sink> Node<T, S, K> {
    pub(super) fn phase(&self) -> Phase {
        match self.state {
            State::InRun if self.run.is_ending() || self.run.is_leaving => Phase::Stopping,
            State::InRun if self.run.joined_at.is_some() => Phase::Running,
            State::New | State::InRun => Phase::Joining,
            State::Waiting | State::BetweenRuns => Phase::BetweenRuns,
            State::Closing(_) => Phase::Stopping,
            State::Closed => Phase::Closed,
        }
    }

    /// Passes a stop on if it is the first or has a nearer limit. An echo always has a later one.
    pub(super) fn begin_stop(&mut self, by: Time, now: Time) {
        let before = self.run.stop_by;
        self.run.stop_by = Some(by.min(before.unwrap_or(Time::NEVER)));
        if before.is_none_or(|before| by < before) {
            self.run.source.iter_mut().for_each(|source| source.begin_stop(&self.stats));
            self.run.builder.iter_mut().for_each(BuilderRole::touch);
            (0..self.config.nodes()).for_each(|rank| self.tell_of_stop(rank, now));
        }
    }

    pub(super) fn tell_of_stop(&mut self, rank: usize, now: Time) {
        if let Some(by) = self.run.stop_by.filter(|_| rank != self.rank) {
            let nanos = (by - now).as_nanos().try_into().unwrap_or(u64::MAX);
            self.send_record(
                rank,
                &Record::Stop { within: (by != Time::NEVER).then_some(nanos) },
                now,
            );
        }
    }

    /// Retires from the run. The caller gets `failure` once that is done.
    pub(super) fn leave(&mut self, failure: Option<Error>) {
        self.run.is_leaving = true;
        self.run.failure = self.run.failure.take().or(failure);
        self.run.builder.iter_mut().for_each(BuilderRole::retire);
        self.builder.waker().wake_by_ref();
    }

    /// Leaves at once, and drops what it holds.
    pub(super) fn fail(&mut self, error: Error, now: Time) {
        if self.state == State::InRun {
            self.leave(Some(error));
            self.end_run(true, now);
        } else if self.is_idle() {
            self.run.failure = Some(error);
            self.close_links(now + LONGEST_GOODBYE);
        }
    }

    /// Ends the run if it is over or cannot go on. Returns when to look again.
    pub(super) fn watch_run(&mut self, now: Time) -> Time {
        let is_source_in = self.run.source.as_ref().map(SourceRole::has_joined);
        if is_source_in.unwrap_or(!self.run.is_builder_waiting()) {
            self.run.joined_at.get_or_insert(now);
        }
        if self.run.builder_stage() == Some(BuilderStage::Running) {
            self.builder.start_run(self.stats.run_number);
        }
        let source_failure = self.readout.take_failure().map(Error::Source);
        if let Some(failure) =
            source_failure.or_else(|| self.builder.take_failure().map(Error::Sink))
        {
            self.leave(Some(failure));
        }
        let stop_by = self.run.stop_by.unwrap_or(Time::NEVER);
        if self.run.flushing.is_some() || self.is_run_over() {
            let due = self.watch_flush(now).min(stop_by);
            if due > now {
                return due;
            }
            self.end_run(false, now);
        } else if now >= stop_by {
            self.end_run(true, now);
        } else {
            return stop_by
                .min(self.watch_sink(now))
                .min(self.watch_quorum(now))
                .min(self.watch_only_credit(now));
        }
        now
    }

    fn is_run_over(&self) -> bool {
        let Run { source, builder, is_leaving, stop_by, .. } = &self.run;
        // With all nodes there, the others may have begun to read, and must not lack this one.
        let need_not_join = || *is_leaving || (stop_by.is_some() && !self.peers.are_all_linked());
        let is_source_done = source.as_ref().is_none_or(|source| match source.has_joined() {
            true => source.has_ended(&self.outbox) && (*is_leaving || source.is_released()),
            false => source.is_released() || need_not_join(),
        });
        is_source_done
            && builder.as_ref().is_none_or(|builder| {
                let has_not_joined = self.run.joined_at.is_none() && self.run.is_builder_waiting();
                builder.is_done(&self.builder) || (has_not_joined && need_not_join())
            })
    }

    /// When the sink will have finished, or counts as hung.
    fn watch_flush(&mut self, now: Time) -> Time {
        let (flushed_at, kept) = (self.builder.flushed_at(now), self.builder.kept());
        let since = unchanged_since(&mut self.run.flushing, kept, now);
        flushed_at.min(self.config.sink_timeout.map_or(Time::NEVER, |timeout| since + timeout))
    }

    fn watch_sink(&mut self, now: Time) -> Time {
        let Some((since, timeout)) = self.builder.busy_since().zip(self.config.sink_timeout) else {
            return Time::NEVER;
        };
        if now >= since + timeout {
            tracing::warn!(
                rank = self.rank,
                ?timeout,
                "the sink hangs, so this builder leaves the run"
            );
            self.builder.give_up_sink();
            self.run.builder.iter_mut().for_each(BuilderRole::retire);
        }
        since + timeout
    }

    /// A sink that hangs on to the only credit is never asked to take another block. Nor can its
    /// builder retire, which takes further messages.
    fn watch_only_credit(&mut self, now: Time) -> Time {
        let is_held =
            self.config.credits == 1 && self.builder.kept() > 0 && self.state == State::InRun;
        let Some(timeout) = self.config.sink_timeout.filter(|_| is_held) else {
            return Time::NEVER;
        };
        let given = self.stats.time_to_sink.count();
        let since = unchanged_since(&mut self.run.holding, given, now);
        if now >= since + timeout {
            self.fail(
                Error::Sink(crate::Cause::new(format!("it has kept a block for {timeout:?}"))),
                now,
            );
        }
        since + timeout
    }

    fn watch_quorum(&mut self, now: Time) -> Time {
        let Run { source, joined_at, stop_by, .. } = &self.run;
        let is_stranded = joined_at.is_none()
            || self.run.is_builder_waiting()
            || source.as_ref().is_some_and(SourceRole::is_stranded);
        // A node that only delivers what it holds needs no other.
        let is_stranded = is_stranded && self.run.builder_stage() != Some(BuilderStage::Draining);
        let Config { quorum_timeout, liveness, .. } = self.config;
        let (is_stopping, has_joined) = (stop_by.is_some(), joined_at.is_some());
        self.run.stranded_since = is_stranded.then(|| self.run.stranded_since.unwrap_or(now));
        let Some(since) = self.run.stranded_since else { return Time::NEVER };
        let limit = if is_stopping { liveness.min(LONGEST_STRANDED_STOP) } else { Duration::MAX };
        let give_up_at = since + quorum_timeout.min(limit);
        if now < give_up_at {
            return give_up_at;
        }
        if is_stopping && !has_joined {
            self.end_run(true, now);
        } else {
            let waited = if is_stopping { now - since } else { quorum_timeout };
            self.fail(Error::TooFewNodes { waited, absent: self.absent() }, now);
        }
        now
    }

    fn absent(&self) -> Vec<(usize, Option<Trouble>)> {
        let linked = (0..self.config.nodes()).filter(|rank| self.peers.needs_link(*rank));
        let joined = self.run.joined_at.map(|_| self.stats.run_number);
        let absent = linked.filter_map(|rank| match self.peers.is_member(rank) {
            false => Some((rank, self.peers.trouble(rank, joined).or(self.mesh.trouble(rank)))),
            // A node that only reads out has no link of its own to the other sources.
            true if self.run.builder.is_none() => {
                Some((rank, Some(Trouble::WaitsFor(self.run.source.as_ref()?.lacked_by(rank)?))))
            }
            true => None,
        });
        absent.collect()
    }

    /// `is_forced`: it has not sent and delivered all that it has.
    fn end_run(&mut self, is_forced: bool, now: Time) {
        let last_statuses = |rank| self.run.statuses((rank, self.config.role(rank)), None, false);
        let members = (0..self.config.nodes())
            .filter(|rank| *rank != self.rank && self.peers.is_member(*rank));
        let statuses: Vec<_> = members
            .flat_map(|rank| last_statuses(rank).map(move |status| (rank, status)))
            .collect();
        self.mail.records.extend(statuses);
        self.send_mail(now);
        if is_forced {
            let Self { run, readout, stats, .. } = self;
            stats.losses.unsent += readout.end().message.map_or(0, |(cover, _)| cover.count);
            self.outbox.drop_all(stats, now);
            run.source.iter_mut().for_each(|source| source.confirm_none(stats));
        }
        if let Some(role) = &self.run.builder {
            self.builder.end_run(role.quorum(), &mut self.stats);
        }
        let failure = self.builder.take_failure().map(Error::Sink);
        self.run.failure =
            self.run.failure.take().or(failure).or(self.readout.end_run().map(Error::Source));
        self.state = State::BetweenRuns;
        self.greet_all(now);
        if self.run.is_leaving || !self.keeps_links {
            let goodbye = LONGEST_GOODBYE.min(self.config.liveness);
            self.close_links(if is_forced { now + goodbye } else { Time::NEVER });
        } else {
            self.report_losses();
        }
    }

    pub(super) fn close_links(&mut self, by: Time) {
        self.mesh.finish();
        self.state = State::Closing(by);
    }

    /// Another thread may give a block back after its run has ended.
    pub(super) fn watch_late_failure(&mut self, now: Time) {
        let Some(cause) = self.builder.take_failure() else { return };
        match self.is_idle() {
            true => self.fail(Error::Sink(cause), now),
            false => self.run.failure = self.run.failure.take().or(Some(Error::Sink(cause))),
        }
    }

    /// Returns when to look again.
    pub(super) fn watch_links(&mut self, now: Time) -> Time {
        let State::Closing(by) = self.state else { return Time::NEVER };
        if self.mesh.has_open_link() && now < by {
            return by;
        }
        self.take_mesh_events(None, now);
        self.state = State::Closed;
        self.report_losses();
        Time::NEVER
    }

    /// Once for each run, when the counts are final.
    fn report_losses(&mut self) {
        let crate::Stats { events_incomplete: incomplete, events_corrupt: corrupt, losses, .. } =
            self.stats;
        if !std::mem::replace(&mut self.run.has_reported, true) && !self.stats.is_lossless() {
            tracing::warn!(rank = self.rank, incomplete, corrupt, fragments_lost = %losses, "the run lost data");
            if self.config.fail_on_loss {
                self.run.failure.get_or_insert(Error::Lost { incomplete, corrupt, losses });
            }
        }
        self.controlled.publish(self.phase(), &self.stats);
    }
}
