//! What a node has done in one run.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Config, Histogram};

/// The most ranges in [`Stats::ids_read`].
const MOST_ID_RANGES: usize = 1024;

/// One node's counts in its current or last run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stats {
    /// The node's rank. Counts that evfab 0.1.0 stored have none.
    pub rank: Option<usize>,
    /// The number of the run.
    pub run_number: u64,
    /// Events delivered with a sound fragment from every source that is not sparse.
    pub events_built: u64,
    /// Events delivered without some source's fragment.
    pub events_incomplete: u64,
    /// Events delivered with a fragment that failed its check.
    pub events_corrupt: u64,
    /// Those of the three counts above that the sink still holds. If it gives one back as failed or
    /// abandoned, that count goes down again.
    pub in_sink: EventCounts,
    /// Events that were built here, and lost as the sink failed, hung or was stopped first.
    pub events_not_taken: u64,
    /// Events that were built here, and that the sink [abandoned](crate::Block::abandon).
    pub events_abandoned: u64,
    /// How many more messages the builder has room for, from the source that has the least.
    pub free_room: u64,
    /// For each delivered event, the time from the arrival of its block's first message to the sink.
    pub time_to_sink: Histogram,
    /// From the first event that the source supplied to the last.
    pub events_read: Option<Range<u64>>,
    /// How many fragments it supplied.
    pub fragments_read: u64,
    /// Whether it may leave ids out, so that the span of `events_read` is no count of events.
    pub has_gaps: bool,
    /// The ids that it supplied, while they make up at most 1,024 ranges.
    pub ids_read: Option<Vec<Range<u64>>>,
    /// The fragments that this node saw lost, by cause.
    pub losses: Losses,
    /// Messages that the builder dropped: too late, or with too few others of their block.
    pub messages_dropped: u64,
    /// Messages that the readout dropped, as their builder had died or had moved on.
    pub messages_unsent: u64,
    /// Fragment bytes sent through the transport, without the local share.
    pub wire_bytes: u64,
    /// The traffic with each rank, this one included.
    pub peers: Vec<PeerStats>,
}

/// Events by their [`Integrity`](crate::Integrity).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct EventCounts {
    /// Whole.
    pub built: u64,
    /// Without some source.
    pub incomplete: u64,
    /// With a damaged fragment.
    pub corrupt: u64,
}

/// A node's traffic with one rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PeerStats {
    /// Whether messages can go to it now.
    pub is_up: bool,
    /// Links to it that failed.
    pub failures: u64,
    /// Fragment bytes sent to it.
    pub bytes_sent: u64,
    /// Fragment bytes received from it.
    pub bytes_received: u64,
    /// Messages that had to wait for its credit.
    pub stalls: u64,
    /// How long they waited in all.
    pub stalled_for: Duration,
    /// Its fragments that this node's sink took.
    pub fragments_delivered: u64,
    /// Events that this node delivered without word from it on whether it had a fragment.
    pub events_unheard: u64,
}

/// Fragments that reached no sink, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Losses {
    /// They were at a node, or on a link, that failed. A source counts all that the builder had not
    /// confirmed, some of which may have been delivered. An [`Account`](crate::Account) is exact.
    pub in_flight: u64,
    /// Their source had no builder to send them to, or was stopped first.
    pub unsent: u64,
    /// Their events had been built without them, or their ids did not ascend.
    pub late: u64,
    /// Their builder had heard from too few sources to deliver.
    pub no_majority: u64,
    /// Their sink failed, hung, or was stopped first.
    pub not_taken: u64,
    /// They could not be found in a damaged message.
    pub damaged: u64,
    /// Their sink took them and gave them up, as it does when a consumer dies.
    pub abandoned: u64,
}

impl Losses {
    /// The sum over all causes.
    pub fn total(&self) -> u64 {
        self.by_cause().iter().map(|(count, _)| count).sum()
    }

    fn by_cause(&self) -> [(u64, &'static str); 7] {
        [
            (self.in_flight, "with a node or link that failed"),
            (self.unsent, "never sent"),
            (self.late, "too late for their events"),
            (self.no_majority, "without a majority of the sources"),
            (self.not_taken, "not taken by their sink"),
            (self.damaged, "in damaged messages"),
            (self.abandoned, "abandoned by their sink or consumer"),
        ]
    }
}

impl fmt::Display for Losses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let causes = self.by_cause().into_iter().filter(|(count, _)| *count > 0);
        let causes: Vec<_> = causes.map(|(count, cause)| format!("{count} {cause}")).collect();
        f.write_str(&if causes.is_empty() { "none".to_owned() } else { causes.join(", ") })
    }
}

impl Stats {
    pub(crate) fn new(config: &Config, rank: usize) -> Self {
        let is_sliced = config.block_span.is_some_and(|span| span != config.block_events as u64);
        Self {
            rank: Some(rank),
            has_gaps: is_sliced || config.sparse.contains(&rank),
            ids_read: Some(Vec::new()),
            free_room: if config.role(rank).is_builder() { config.credits as u64 } else { 0 },
            peers: vec![PeerStats::default(); config.nodes()],
            ..Self::default()
        }
    }

    /// The delivered events that the sink has finished with. These counts never go down in a run.
    pub fn settled(&self) -> EventCounts {
        EventCounts {
            built: self.events_built.saturating_sub(self.in_sink.built),
            incomplete: self.events_incomplete.saturating_sub(self.in_sink.incomplete),
            corrupt: self.events_corrupt.saturating_sub(self.in_sink.corrupt),
        }
    }

    /// Whether this node saw no fragment lost, and delivered only whole events.
    pub fn is_lossless(&self) -> bool {
        self.losses.total() + self.events_incomplete + self.events_corrupt == 0
    }

    /// Notes `count` fragments, from the first id of `ids` to the last.
    pub(crate) fn on_read(&mut self, ids: Range<u64>, count: u64) {
        let read = self.events_read.get_or_insert(ids.clone());
        *read = read.start.min(ids.start)..read.end.max(ids.end);
        self.fragments_read += count;
        let Some(ranges) = &mut self.ids_read else { return };
        let (is_dense, is_full) = (count == ids.end - ids.start, ranges.len() == MOST_ID_RANGES);
        match ranges.last_mut() {
            Some(last) if is_dense && last.end == ids.start => last.end = ids.end,
            _ if is_dense && !is_full => ranges.push(ids),
            _ => self.ids_read = None,
        }
    }
}
