//! What became of the events of a whole run.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use crate::{Losses, Stats};

/// What became of the events of a run.
///
/// The counts of fragments are exact. So are `total` and `lost`, unless a source left out more than
/// 1,023 ranges of ids. Even then they are exact if no fragment was lost, or if one source that had
/// every lost event was never cut off. Otherwise they are lower bounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Account {
    /// The events that any source supplied. Where no source leaves ids out, these are all from the
    /// first to the last, and so include those that happened while every source was down.
    pub total: u64,
    /// Delivered whole.
    pub built: u64,
    /// Delivered without some source.
    pub incomplete: u64,
    /// Delivered with a damaged fragment.
    pub corrupt: u64,
    /// Delivered nowhere. During a run this includes the events that are on their way.
    pub lost: u64,
    /// The fragments that were supplied and reached no sink, by cause.
    pub losses: Losses,
}

/// The sums for one source over all nodes.
#[derive(Default)]
struct SourceSums {
    read: u64,
    delivered: u64,
    unheard: u64,
}

impl Account {
    /// Sums the last [`Stats`] of every node, with one entry for each life of a restarted node.
    pub fn of<'a>(nodes: impl IntoIterator<Item = &'a Stats>) -> Self {
        let nodes: Vec<_> = nodes.into_iter().collect();
        let sum = |count: fn(&Stats) -> u64| nodes.iter().map(|stats| count(stats)).sum::<u64>();
        let (built, incomplete, corrupt) =
            (sum(|n| n.events_built), sum(|n| n.events_incomplete), sum(|n| n.events_corrupt));
        let delivered = built + incomplete + corrupt;

        let sources = sums_by_source(&nodes);
        let lost_of = |source: &SourceSums| source.read.saturating_sub(source.delivered);
        let mut losses = Losses {
            in_flight: 0,
            unsent: sum(|n| n.losses.unsent),
            late: sum(|n| n.losses.late),
            no_majority: sum(|n| n.losses.no_majority),
            not_taken: sum(|n| n.losses.not_taken),
            damaged: sum(|n| n.losses.damaged),
            abandoned: sum(|n| n.losses.abandoned),
        };
        losses.in_flight =
            sources.values().map(lost_of).sum::<u64>().saturating_sub(losses.total());

        let lost = match events_read(&nodes) {
            Some(total) => total.saturating_sub(delivered),
            // A lost fragment is a lost event, unless that event was delivered without it.
            None => {
                let surely = |source: &SourceSums| lost_of(source).saturating_sub(source.unheard);
                sources.values().map(surely).max().unwrap_or(0)
            }
        };
        Self { total: delivered + lost, built, incomplete, corrupt, lost, losses }
    }

    /// Whether every fragment that was supplied reached a sink, in a whole event.
    pub fn is_lossless(&self) -> bool {
        self.built == self.total && self.losses.total() == 0
    }
}

fn sums_by_source(nodes: &[&Stats]) -> BTreeMap<usize, SourceSums> {
    let mut sources = BTreeMap::<usize, SourceSums>::new();
    for (rank, stats) in nodes.iter().filter_map(|stats| Some((stats.rank?, stats))) {
        sources.entry(rank).or_default().read += stats.fragments_read;
    }
    for stats in nodes {
        for ((_, sums), peer) in sources
            .iter_mut()
            .filter_map(|entry| stats.peers.get(*entry.0).map(|peer| (entry, peer)))
        {
            sums.delivered += peer.fragments_delivered;
            sums.unheard += peer.events_unheard;
        }
    }
    sources
}

/// How many different ids the sources supplied, if their counts tell.
fn events_read(nodes: &[&Stats]) -> Option<u64> {
    if !nodes.iter().any(|stats| stats.has_gaps) {
        let spans = nodes.iter().filter_map(|stats| stats.events_read.clone());
        let span = spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        return Some(span.map_or(0, |span| span.end.saturating_sub(span.start)));
    }
    let lists: Option<Vec<&[Range<u64>]>> = nodes.iter().map(|n| n.ids_read.as_deref()).collect();
    let mut ranges = lists?.concat();
    ranges.sort_unstable_by_key(|range| range.start);
    let (mut count, mut end) = (0, 0);
    for range in ranges {
        count += range.end.saturating_sub(range.start.max(end));
        end = end.max(range.end);
    }
    Some(count)
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { total, built, incomplete, corrupt, lost, losses } = self;
        write!(
            f,
            "{built} built, {incomplete} incomplete, {corrupt} corrupt, {lost} lost, of {total}"
        )?;
        if losses.total() > 0 {
            write!(f, "; fragments lost: {losses}")?;
        }
        Ok(())
    }
}
