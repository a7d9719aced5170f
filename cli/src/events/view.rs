//! The live view on standard error, and the summary.

use std::fmt::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use evfab_cluster::stderr;
use evfab_event_builder::{Account, EventCounts, Losses, PeerStats, Stats};
use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};

use super::running_node::Report;
use super::settings::Settings;
use crate::log;

const REFRESH: Duration = Duration::from_secs(1);
const SHARE_EVERY: Duration = Duration::from_millis(50);
/// With more peers, the view shows those that are down or waited for most.
const PEERS_SHOWN: usize = 16;

/// The counts of each life, oldest first, for the threads that serve metrics.
#[derive(Clone, Debug, Default)]
pub(super) struct SharedStats(pub(super) Arc<Mutex<Vec<Stats>>>);

/// The sums over all lives of all nodes that this process knows.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Summary {
    backend: String,
    nodes: usize,
    run_number: u64,
    seconds: f64,
    pub(super) events_built: u64,
    events_incomplete: u64,
    pub(super) events_corrupt: u64,
    /// Known only where all nodes are.
    events_lost: Option<u64>,
    events_total: Option<u64>,
    /// Those of this node alone, where not all are known.
    fragments_lost: Losses,
    builders: Vec<BuilderSummary>,
    events_per_s: f64,
    wire_gbit_per_s: f64,
    pub(super) nodes_died: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) trace_hash: Option<String>,
    peers: Vec<PeerSummary>,
    #[serde(skip)]
    wire_bytes: u64,
    #[serde(default)]
    fragments_read: u64,
}

impl Summary {
    pub(super) fn is_lossless(&self) -> bool {
        let lost = self.events_lost.unwrap_or(0) + self.fragments_lost.total();
        lost + self.events_incomplete + self.events_corrupt == 0
    }

    pub(super) fn has_refused_blocks(&self) -> bool {
        self.fragments_lost.not_taken > 0
    }

    pub(super) fn has_lost_all(&self) -> bool {
        self.events_built + self.events_incomplete + self.events_corrupt == 0
            && self.fragments_lost.total() >= self.fragments_read.max(1)
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct BuilderSummary {
    rank: usize,
    /// All that it delivered, whole or not.
    events: u64,
}

/// The traffic to one rank.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct PeerSummary {
    bytes_sent: u64,
    stalls: u64,
    stalled_s: f64,
    link_failures: u64,
    #[serde(skip)]
    links_down: usize,
}

impl PeerSummary {
    fn add(&mut self, peer: &PeerStats, should_be_up: bool) {
        self.bytes_sent += peer.bytes_sent;
        self.stalls += peer.stalls;
        self.stalled_s += peer.stalled_for.as_secs_f64();
        self.link_failures += peer.failures;
        self.links_down += usize::from(should_be_up && !peer.is_up);
    }
}

/// The latest report of each node here, and the last of each life that has ended in a death.
pub(super) struct Dashboard {
    backend: String,
    nodes: usize,
    builders: Vec<usize>,
    first_id: u64,
    /// And when they were last written.
    shared: Option<(SharedStats, Instant)>,
    pub(super) current: Vec<Report>,
    dead: Vec<Report>,
    is_interrupted: bool,
    bar: ProgressBar,
    shown: (Instant, Summary),
}

impl Dashboard {
    pub(super) fn new(backend: impl fmt::Display, settings: &Settings, nodes_here: usize) -> Self {
        let style =
            ProgressStyle::with_template("{msg}").unwrap_or_else(|_| ProgressStyle::default_bar());
        Self {
            backend: backend.to_string(),
            nodes: settings.nodes,
            builders: settings.builders(),
            first_id: settings.run.first_id.unwrap_or(0),
            shared: settings.shared_stats.clone().map(|shared| (shared, Instant::now())),
            current: vec![Report::default(); nodes_here],
            dead: Vec::new(),
            is_interrupted: false,
            bar: log::progress_bar(None).with_style(style),
            shown: (Instant::now(), Summary::default()),
        }
    }

    pub(super) fn on_death(&mut self, index: usize) {
        let mut last = std::mem::take(&mut self.current[index]);
        // It may have read the first events after its last report, and no other node with it.
        last.stats.events_read.get_or_insert(self.first_id..self.first_id);
        // What its sink held has gone with it.
        let EventCounts { built, incomplete, corrupt, .. } = last.stats.settled();
        let stats = &mut last.stats;
        (stats.events_built, stats.events_incomplete, stats.events_corrupt) =
            (built, incomplete, corrupt);
        (stats.in_sink, stats.free_room) = Default::default();
        stats.peers.iter_mut().for_each(|peer| peer.is_up = false);
        self.dead.push(last);
    }

    pub(super) fn note(&self, text: impl fmt::Display) {
        self.bar.suspend(|| stderr::note(text));
    }

    pub(super) fn on_interrupt(&mut self) {
        if !std::mem::replace(&mut self.is_interrupted, true) {
            self.note("stopping once the sinks have all that was read; a second Ctrl-C drops it");
        }
    }

    pub(super) fn summary(&self) -> Summary {
        let lives = || self.current.iter().chain(&self.dead);
        let account = Account::of(lives().map(|life| &life.stats));
        let seconds = lives().map(|life| life.elapsed).max().unwrap_or_default().as_secs_f64();
        let wire_bytes = lives().map(|life| life.stats.wire_bytes).sum();
        let mut peers = vec![PeerSummary::default(); self.nodes];
        let knows_all = self.current.len() == self.nodes;
        let mut builders: Vec<_> =
            self.builders.iter().map(|&rank| BuilderSummary { rank, events: 0 }).collect();
        for (index, Report { stats, elapsed }) in lives().enumerate() {
            let builder = stats
                .rank
                .and_then(|rank| builders.get_mut(self.builders.binary_search(&rank).ok()?));
            for (rank, (sum, peer)) in peers.iter_mut().zip(&stats.peers).enumerate() {
                let needs_link = builder.is_some() || self.builders.binary_search(&rank).is_ok();
                // A peer that has left in good order is not missed.
                let is_missed = peer.failures > 0 || elapsed.is_zero();
                sum.add(peer, needs_link && is_missed && index < self.current.len());
            }
            if let Some(builder) = builder {
                builder.events +=
                    stats.events_built + stats.events_incomplete + stats.events_corrupt;
            }
        }
        builders.retain(|builder| knows_all || self.current[0].stats.rank == Some(builder.rank));
        Summary {
            backend: self.backend.clone(),
            nodes: self.nodes,
            run_number: lives().map(|life| life.stats.run_number).max().unwrap_or(0),
            seconds,
            events_built: account.built,
            events_incomplete: account.incomplete,
            events_corrupt: account.corrupt,
            events_lost: knows_all.then_some(account.lost),
            events_total: knows_all.then_some(account.total),
            fragments_lost: if knows_all { account.losses } else { self.current[0].stats.losses },
            builders,
            events_per_s: per_second(account.built, seconds),
            wire_gbit_per_s: gbit_per_s(wire_bytes, seconds),
            nodes_died: self.dead.len(),
            trace_hash: None,
            peers,
            wire_bytes,
            fragments_read: lives().map(|life| life.stats.fragments_read).sum(),
        }
    }

    /// Shows the rates since the last time, once a second: in place on a terminal.
    pub(super) fn refresh(&mut self) {
        if let Some((_, shared_at)) =
            self.shared.as_mut().filter(|(_, at)| at.elapsed() >= SHARE_EVERY)
        {
            *shared_at = Instant::now();
            self.share();
        }
        if self.shown.0.elapsed() < REFRESH {
            return;
        }
        let summary = self.summary();
        let text = rates(&self.shown.1, &summary, &self.builders);
        self.shown = (Instant::now(), summary);
        if self.bar.is_hidden() { stderr::note(text) } else { self.bar.set_message(text) }
    }

    fn share(&self) {
        if let Some((shared, _)) = &self.shared {
            let all =
                self.dead.iter().chain(&self.current).map(|life| life.stats.clone()).collect();
            *shared.0.lock().unwrap_or_else(PoisonError::into_inner) = all;
        }
    }

    pub(super) fn close(&self) -> Summary {
        self.share();
        self.bar.finish_and_clear();
        self.summary()
    }
}

fn per_second(count: u64, seconds: f64) -> f64 {
    if seconds > 0.0 { count as f64 / seconds } else { 0.0 }
}

fn gbit_per_s(bytes: u64, seconds: f64) -> f64 {
    per_second(bytes, seconds) * 8e-9
}

fn rates(before: &Summary, now: &Summary, builders: &[usize]) -> String {
    let seconds = now.seconds - before.seconds;
    let mut text = format!(
        "{:.3} s: {:.0} events a second, {:.2} Gb/s on the wire; {} built, {} incomplete, {} corrupt",
        now.seconds,
        per_second(now.events_built - before.events_built, seconds),
        gbit_per_s(now.wire_bytes - before.wire_bytes, seconds),
        now.events_built,
        now.events_incomplete,
        now.events_corrupt
    );
    let earlier = |rank: usize| before.peers.get(rank).copied().unwrap_or_default();
    let waited = |rank: usize| now.peers[rank].stalled_s - earlier(rank).stalled_s;
    let is_shown =
        |rank: &usize| builders.binary_search(rank).is_ok() || now.peers[*rank].links_down > 0;
    let mut ranks: Vec<_> = (0..now.nodes).filter(is_shown).collect();
    ranks.sort_by(|&a, &b| {
        now.peers[b].links_down.cmp(&now.peers[a].links_down).then(waited(b).total_cmp(&waited(a)))
    });
    ranks.truncate(PEERS_SHOWN);
    ranks.sort_unstable();
    for rank in ranks {
        let peer = now.peers[rank];
        let _ = write!(
            text,
            "\n  to rank {rank}: {:.2} Gb/s, {} stalls for {:.3} s",
            gbit_per_s(peer.bytes_sent - earlier(rank).bytes_sent, seconds),
            peer.stalls - earlier(rank).stalls,
            waited(rank)
        );
        if peer.links_down > 0 {
            let _ = write!(text, ", links down: {}", peer.links_down);
        }
    }
    text
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            backend, nodes, seconds, events_built, events_incomplete, events_corrupt, ..
        } = self;
        let clock = if self.trace_hash.is_some() { " of simulated time" } else { "" };
        let scope = if self.events_total.is_none() { "one of " } else { "" };
        writeln!(f, "{scope}{nodes} nodes on {backend}, {seconds:.3} s{clock}")?;
        write!(
            f,
            "events: {events_built} built, {events_incomplete} incomplete, {events_corrupt} corrupt"
        )?;
        if let Some((lost, total)) = self.events_lost.zip(self.events_total) {
            write!(f, ", {lost} lost, of {total}")?;
        }
        if self.events_total.is_none() && self.fragments_read > 0 {
            write!(f, "\nread:   {} fragments", self.fragments_read)?;
        }
        if self.fragments_lost.total() > 0 {
            write!(f, "\nfragments lost: {}", self.fragments_lost)?;
        }
        if (2..=PEERS_SHOWN).contains(&self.builders.len()) {
            let shares = self
                .builders
                .iter()
                .map(|builder| format!("{} at rank {}", builder.events, builder.rank));
            write!(f, "\nshares: {}", shares.collect::<Vec<_>>().join(", "))?;
        }
        let Self { events_per_s, wire_gbit_per_s, nodes_died, .. } = self;
        write!(
            f,
            "\nrate:   {events_per_s:.0} events a second, {wire_gbit_per_s:.2} Gb/s on the wire"
        )?;
        if *nodes_died > 0 {
            write!(f, "\ndeaths: {nodes_died}")?;
        }
        self.trace_hash.iter().try_for_each(|hash| write!(f, "\ntrace:  {hash}"))
    }
}
