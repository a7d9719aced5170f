//! The builder unit: merges the sources' ascending streams of blocks.

mod block;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use evfab_api::{Buffer, Time};

pub use block::{Block, BuiltEvent, Integrity, Sink};
use block::{ReturnOnDrop, Returns, Share};

use crate::Stats;
use crate::fragment::Layout;

/// What the builder must know of the sources to close a block that lacks some.
pub(crate) trait Sources {
    /// Until when to wait for `source`'s message of a block whose first one came at `opened`.
    fn wait_until(&mut self, source: usize, block: u64, opened: Time, now: Time) -> Time;

    /// Whether a block with the messages of these sources may be delivered.
    fn is_quorum(&self, block: u64, sources: impl ExactSizeIterator<Item = usize>) -> bool;
}

struct OpenBlock {
    shares: Vec<Share>,
    opened: Time,
    /// The sources before this one are not waited for.
    awaited: usize,
}

pub(crate) struct Builder<K> {
    pub(crate) sink: K,
    layout: Layout,
    open: BTreeMap<u64, OpenBlock>,
    /// All blocks below this are closed here.
    floor: u64,
    /// For each source, the block after the last that it sent here.
    passed: Vec<u64>,
    /// For each source, its messages in open blocks.
    held: Vec<usize>,
    returns: Arc<Returns>,
}

impl<K: Sink> Builder<K> {
    pub(crate) fn new(layout: Layout, sink: K, waker: Waker) -> Self {
        Self {
            sink,
            layout,
            open: BTreeMap::new(),
            floor: 0,
            passed: vec![0; layout.nodes],
            held: vec![0; layout.nodes],
            returns: Arc::new(Returns { pending: AtomicBool::new(false), waker }),
        }
    }

    pub(crate) fn floor(&self) -> u64 {
        self.floor
    }

    pub(crate) fn held(&self, source: usize) -> usize {
        self.held[source]
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(crate) fn waker(&self) -> &Waker {
        &self.returns.waker
    }

    /// Whether buffers were dropped since the last call.
    pub(crate) fn take_returns(&self) -> bool {
        self.returns.pending.swap(false, Ordering::Acquire)
    }

    pub(crate) fn insert(
        &mut self,
        source: usize,
        block: u64,
        buffer: Buffer,
        stats: &mut Stats,
        now: Time,
    ) {
        stats.peers[source].bytes_received += buffer.len() as u64;
        if block < self.floor.max(self.passed[source]) || self.layout.events(block).is_empty() {
            stats.messages_dropped += 1;
            return;
        }
        self.passed[source] = block + 1;
        self.held[source] += 1;
        let index = self.layout.index(&buffer, block, source);
        let new = || OpenBlock { shares: Vec::new(), opened: now, awaited: 0 };
        self.open.entry(block).or_insert_with(new).shares.push(Share { source, buffer, index });
    }

    /// Closes the blocks that wait for nobody. Returns when it has more to do without an event.
    pub(crate) fn advance(
        &mut self,
        sources: &mut impl Sources,
        stats: &mut Stats,
        now: Time,
    ) -> Time {
        while let Some(mut first) = self.open.first_entry() {
            let (number, open) = (*first.key(), first.get_mut());
            while open.awaited < self.layout.nodes {
                if self.passed[open.awaited] <= number {
                    let until = sources.wait_until(open.awaited, number, open.opened, now);
                    if until > now {
                        return until;
                    }
                }
                open.awaited += 1;
            }
            let is_quorum = sources.is_quorum(number, open.shares.iter().map(|share| share.source));
            let ready_at =
                if is_quorum { self.sink.ready_at(now, &self.returns.waker) } else { now };
            if ready_at > now {
                return ready_at;
            }
            let shares = first.remove().shares;
            let block = self.close(number, shares);
            if is_quorum {
                count(&block, stats);
                self.sink.take(block);
            } else {
                stats.messages_dropped += block.shares.len() as u64;
            }
        }
        Time::NEVER
    }

    fn close(&mut self, number: u64, mut shares: Vec<Share>) -> Block {
        self.floor = number + 1;
        shares.sort_unstable_by_key(|share| share.source);
        shares.iter().for_each(|share| self.held[share.source] -= 1);
        let planned = self.layout.events(number);
        // The last block of a run can be short. A garbled message stands for at least one event.
        let lengths = shares
            .iter()
            .map(|share| share.index.fragments() + usize::from(share.index.is_garbled));
        let all_garbled = shares.iter().all(|share| share.index.is_garbled);
        let events = if all_garbled { planned.clone().count() } else { lengths.max().unwrap_or(0) };
        let is_whole = shares.len() == self.layout.nodes
            && shares
                .iter()
                .all(|share| share.index.is_sound() && share.index.fragments() == events);
        Block {
            ids: planned.start..planned.start + events as u64,
            nodes: self.layout.nodes,
            shares,
            is_whole,
            _on_drop: ReturnOnDrop(self.returns.clone()),
        }
    }
}

fn count(block: &Block, stats: &mut Stats) {
    let events = block.ids.end - block.ids.start;
    if block.is_whole {
        stats.events_built += events;
    } else if block.shares.len() < block.nodes
        && block.shares.iter().all(|share| share.index.is_sound())
    {
        stats.events_incomplete += events;
    } else {
        for event in block.events() {
            match event.integrity() {
                Integrity::Whole => stats.events_built += 1,
                Integrity::Incomplete => stats.events_incomplete += 1,
                Integrity::Corrupt => stats.events_corrupt += 1,
            }
        }
    }
}
