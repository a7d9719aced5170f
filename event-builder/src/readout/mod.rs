//! The readout unit: gathers a round of blocks from the source, then sends each to its builder.
//!
//! A block is sent once, to one builder, and never again. That is why no event is built twice.

mod generator;
mod local;
mod schedule;
mod source;

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use evfab_api::{Parts, Pool, Time, Transport, TransportExt};

pub use generator::Generator;
pub(crate) use local::LocalShare;
pub use schedule::{LinearShift, Schedule};
pub use source::{PackError, Packer, Source, Supply};

use crate::fragment::Layout;
use crate::{Config, Error, Stats};

/// The pause between rounds on a clock that stands still while a node works, as the simulator's
/// does. Without it, a node that needs no network would never let time pass.
const SHORTEST_ROUND: Duration = Duration::from_micros(1);

/// The way to the builders.
pub(crate) trait Sender {
    /// The builders in reach, sorted.
    fn living(&self) -> Vec<usize>;

    fn send(&mut self, builder: usize, block: u64, message: Parts, stats: &mut Stats) -> Sending;
}

pub(crate) enum Sending {
    Sent,
    Stalled(Parts),
    /// The builder is gone, and the message with it.
    Dropped,
}

/// How far the readout may go now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub(crate) blocks: u64,
    pub(crate) events: u64,
}

struct Outgoing {
    block: u64,
    builder: usize,
    message: Option<Parts>,
    stalled_since: Option<Time>,
}

pub(crate) struct Readout<S> {
    pub(crate) source: S,
    pub(crate) schedule: Box<dyn Schedule>,
    layout: Layout,
    rank: usize,
    pool: Pool,
    waker: Waker,
    /// How long part of a round waits for the rest.
    linger: Duration,

    /// The block that is being packed, or will be next.
    next_block: u64,
    packer: Option<Packer>,
    round: Vec<Outgoing>,
    round_started: Time,
    /// `round` has its builders and is being sent.
    is_sealed: bool,
    last_sealed: Option<Time>,
    lacks_buffer: bool,
    source_ended: bool,
    blocks_packed: u32,
}

impl<S: Source> Readout<S> {
    pub(crate) fn new(
        transport: &impl Transport,
        config: &Config,
        layout: Layout,
        rank: usize,
        source: S,
    ) -> Result<Self, Error> {
        Ok(Self {
            source,
            schedule: Box::new(LinearShift),
            layout,
            rank,
            pool: transport.pool(config.send_buffers(), config.message_size())?,
            waker: transport.waker(),
            linger: config.deadline / 4,
            next_block: 0,
            packer: None,
            round: Vec::new(),
            round_started: Time::ZERO,
            is_sealed: false,
            last_sealed: None,
            lacks_buffer: false,
            source_ended: false,
            blocks_packed: 0,
        })
    }

    pub(crate) fn local_share(&self, credits: usize) -> LocalShare {
        LocalShare { pool: self.pool.clone(), rank: self.rank, credits }
    }

    pub(crate) fn next_block(&self) -> u64 {
        self.next_block
    }

    pub(crate) fn next_event(&self) -> u64 {
        self.packer.as_ref().map_or(self.layout.first_event(self.next_block), Packer::next_event)
    }

    /// The lowest block that may still be sent.
    pub(crate) fn position(&self) -> u64 {
        self.round.iter().map(|outgoing| outgoing.block).min().unwrap_or(self.next_block)
    }

    /// Wraps; a change shows that the source is alive.
    pub(crate) fn blocks_packed(&self) -> u32 {
        self.blocks_packed
    }

    /// Whether it waits for builders, and not for its source.
    pub(crate) fn is_held(&self) -> bool {
        self.is_sealed || self.lacks_buffer
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.source_ended && self.round.is_empty()
    }

    /// Takes no more from the source. What is packed is still sent.
    pub(crate) fn end(&mut self, now: Time) {
        if !self.is_sealed {
            self.close_block(now);
            (self.source_ended, self.lacks_buffer) = (true, false);
        }
    }

    /// Gives up everything before `block`.
    pub(crate) fn skip_to(&mut self, block: u64, stats: &mut Stats) {
        if block > self.next_block {
            stats.messages_unsent += self.round.len() as u64;
            self.round.clear();
            (self.next_block, self.packer, self.is_sealed) = (block, None, false);
        }
    }

    /// Gathers and sends at most one round. Returns when it has more to do without an event.
    pub(crate) fn advance(
        &mut self,
        bounds: Bounds,
        outlet: &mut impl Sender,
        stats: &mut Stats,
        now: Time,
    ) -> Time {
        if !self.is_sealed {
            if self.last_sealed == Some(now) {
                return now + SHORTEST_ROUND;
            }
            let (is_whole, more_at) = self.gather(bounds, stats, now);
            if self.round.is_empty() {
                return more_at;
            }
            if !is_whole && !self.source_ended && now < self.round_started + self.linger {
                return more_at.min(self.round_started + self.linger);
            }
            self.seal(&outlet.living(), now);
        }
        self.send(outlet, stats, now);
        if self.is_sealed { Time::NEVER } else { now }
    }

    /// Returns whether the round is whole, and when the source has more.
    fn gather(&mut self, bounds: Bounds, stats: &mut Stats, now: Time) -> (bool, Time) {
        self.lacks_buffer = false;
        while !self.source_ended {
            if self.next_event() >= self.layout.event_limit {
                self.end(now);
                return (true, now);
            }
            if self.next_block >= bounds.blocks || self.next_event() >= bounds.events {
                break;
            }
            let packer = match &mut self.packer {
                Some(packer) => packer,
                empty => match self.pool.poll_take(&mut Context::from_waker(&self.waker)) {
                    Poll::Ready(buffer) => {
                        let waker = self.waker.clone();
                        empty.insert(Packer::new(
                            self.layout,
                            self.rank,
                            self.next_block,
                            buffer,
                            waker,
                        ))
                    }
                    Poll::Pending => {
                        self.lacks_buffer = true;
                        break;
                    }
                },
            };
            packer.open(bounds.events, now);
            let first = packer.next_event();
            let supply = self.source.fill(packer);
            let (next, is_complete) = (packer.next_event(), packer.is_complete());
            if next > first {
                stats.events_read.get_or_insert(first..next).end = next;
            }
            if is_complete {
                self.close_block(now);
            }
            let is_whole = is_complete && self.next_block.is_multiple_of(self.layout.nodes as u64);
            match supply {
                Supply::End => self.end(now),
                Supply::JumpTo(event) if event > self.next_event() => {
                    self.close_block(now);
                    self.next_block = self.next_block.max(event.div_ceil(self.layout.block_events));
                    return (true, now);
                }
                _ if is_whole => return (true, now),
                _ if is_complete => {}
                Supply::At(time) => return (false, time),
                Supply::More | Supply::JumpTo(_) => return (false, now + SHORTEST_ROUND),
            }
        }
        (false, Time::NEVER)
    }

    fn close_block(&mut self, now: Time) {
        let Some(packer) = self.packer.take().filter(|packer| packer.count > 0) else { return };
        if self.round.is_empty() {
            self.round_started = now;
        }
        let (block, message) = (packer.block, Some(packer.into_message()));
        self.round.push(Outgoing { block, builder: self.rank, message, stalled_since: None });
        self.next_block = block + 1;
        self.blocks_packed = self.blocks_packed.wrapping_add(1);
    }

    fn seal(&mut self, living: &[usize], now: Time) {
        let Self { schedule, rank, layout: Layout { nodes, .. }, .. } = self;
        for outgoing in self.round.iter_mut().filter(|_| !living.is_empty()) {
            outgoing.builder = schedule.builder(outgoing.block, *nodes, living).min(*nodes - 1);
        }
        // Each builder gets its blocks in ascending order.
        self.round.sort_unstable_by_key(|outgoing| {
            (schedule.turn(*rank, outgoing.builder, *nodes), outgoing.builder, outgoing.block)
        });
        (self.is_sealed, self.last_sealed) = (true, Some(now));
    }

    fn send(&mut self, outlet: &mut impl Sender, stats: &mut Stats, now: Time) {
        let mut stalled_builder = None;
        self.round.retain_mut(|outgoing| {
            let builder = outgoing.builder;
            if stalled_builder == Some(builder) {
                return true;
            }
            let Some(message) = outgoing.message.take() else { return false };
            let len = message.total_len() as u64;
            let sending = outlet.send(builder, outgoing.block, message, stats);
            let peer = &mut stats.peers[builder];
            peer.stalled_for += now - outgoing.stalled_since.unwrap_or(now);
            match sending {
                Sending::Sent => peer.bytes_sent += len,
                Sending::Dropped => stats.messages_unsent += 1,
                Sending::Stalled(message) => {
                    peer.stalls += u64::from(outgoing.stalled_since.replace(now).is_none());
                    (outgoing.message, stalled_builder) = (Some(message), Some(builder));
                }
            }
            outgoing.message.is_some()
        });
        self.is_sealed = !self.round.is_empty();
    }
}
