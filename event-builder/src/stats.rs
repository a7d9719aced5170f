//! What a node has done, and the account of a whole run.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// One node's counts since it started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stats {
    /// Events delivered with a sound fragment from every source.
    pub events_built: u64,
    /// Events delivered without some source's fragment.
    pub events_incomplete: u64,
    /// Events delivered with a fragment that failed its check.
    pub events_corrupt: u64,
    /// From the first event that the source supplied to the last.
    pub events_read: Option<Range<u64>>,
    /// Messages that the builder dropped: too late, or with too few others of their block.
    pub messages_dropped: u64,
    /// Messages that the readout dropped, as their builder had died or had moved on.
    pub messages_unsent: u64,
    /// Fragment bytes sent through the transport, without the local share.
    pub wire_bytes: u64,
    /// The traffic with each rank, this one included.
    pub peers: Vec<PeerStats>,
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
}

impl Stats {
    pub(crate) fn new(nodes: usize) -> Self {
        Self { peers: vec![PeerStats::default(); nodes], ..Self::default() }
    }
}

/// What became of the events of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Account {
    /// Events from the first that any source supplied to the last.
    pub total: u64,
    /// Delivered whole.
    pub built: u64,
    /// Delivered without some source.
    pub incomplete: u64,
    /// Delivered with a damaged fragment.
    pub corrupt: u64,
    /// Delivered nowhere. During a run this includes the events that are on their way.
    pub lost: u64,
}

impl Account {
    /// Sums the last [`Stats`] of every node, with one entry for each life of a restarted node.
    pub fn of<'a>(nodes: impl IntoIterator<Item = &'a Stats>) -> Self {
        let mut account = Self::default();
        let (mut first, mut end) = (u64::MAX, 0);
        for stats in nodes {
            account.built += stats.events_built;
            account.incomplete += stats.events_incomplete;
            account.corrupt += stats.events_corrupt;
            if let Some(read) = &stats.events_read {
                (first, end) = (first.min(read.start), end.max(read.end));
            }
        }
        account.total = end.saturating_sub(first);
        account.lost =
            account.total.saturating_sub(account.built + account.incomplete + account.corrupt);
        account
    }
}
