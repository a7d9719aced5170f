//! The builder unit: merges the sources' ascending streams of messages into blocks of events.

mod block;
mod message;
mod quorum;
mod returns;
mod sink;
mod stream;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::Duration;

use evfab_api::{Buffer, Time};

pub use self::block::{Block, BuiltEvent, Integrity};
use self::block::{Contents, Message};
pub(crate) use self::message::Cover;
use self::message::Index;
pub(crate) use self::quorum::Quorum;
use self::quorum::Word;
use self::returns::{GivenBack, Loss, Returns};
pub use self::sink::{Sink, Tee};
use self::stream::Stream;
use crate::config::Ranks;
use crate::layout::Layout;
use crate::{Cause, Config, Stats};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SinkState {
    NotStarted,
    Ready,
    /// It has not been ready for a block since then.
    BusySince(Time),
    /// It has failed, and gets no more blocks in this run.
    Failed,
    /// The same, and nothing waits for it.
    GivenUp,
}

/// What one call of [`Builder::advance`] did.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Built {
    /// When it has more to do without an event.
    pub(crate) due: Time,
    /// Blocks that the sink took without a wait.
    pub(crate) taken_at_once: usize,
    /// How long a block waited that it took after one.
    pub(crate) waited: Option<Duration>,
}

pub(crate) struct Builder<K> {
    pub(crate) sink: K,
    sink_state: SinkState,
    /// The sink has started a run that it has not ended.
    is_in_run: bool,
    failure: Option<Cause>,
    layout: Layout,
    credits: usize,
    /// The most messages that one stream holds.
    most_held: usize,
    /// By the index of their source.
    streams: Vec<Stream>,
    required: Arc<[usize]>,
    /// All ids below this are closed here.
    floor: u64,
    /// The lowest id that a message here covers and that is not closed.
    lowest: u64,
    /// The id after the highest that a message here has covered.
    highest: u64,
    /// For each source, its word on the range that is closed next.
    words: Vec<Word>,
    returns: Arc<Returns>,
}

impl<K: Sink> Builder<K> {
    /// A node that only reads out has a builder unit too, which gets no message.
    pub(crate) fn new(config: &Config, layout: Layout, sink: K, waker: Waker) -> Self {
        let sources = Ranks::sources(config);
        Self {
            sink,
            sink_state: SinkState::NotStarted,
            is_in_run: false,
            failure: None,
            layout,
            credits: config.credits,
            most_held: 0,
            streams: sources.iter().map(|rank| Stream::new(config, *rank)).collect(),
            required: sources
                .iter()
                .copied()
                .filter(|rank| !config.sparse.contains(rank))
                .collect(),
            floor: layout.first_id,
            lowest: u64::MAX,
            highest: layout.first_id,
            words: Vec::new(),
            returns: Arc::new(Returns::new(waker)),
        }
    }

    /// Forgets the last run.
    pub(crate) fn reset(&mut self) {
        self.streams.iter_mut().for_each(Stream::reset);
        self.most_held = 0;
        (self.floor, self.lowest) = (self.layout.first_id, u64::MAX);
        (self.highest, self.sink_state) = (self.floor, SinkState::NotStarted);
    }

    pub(crate) fn floor(&self) -> u64 {
        self.floor
    }

    pub(crate) fn highest(&self) -> u64 {
        self.highest
    }

    /// The messages of a source that are not closed.
    pub(crate) fn held(&self, source: usize) -> usize {
        self.streams[source].held()
    }

    /// The most messages below `passed` that any source has waiting for the sink.
    pub(crate) fn backlog(&self, passed: u64) -> usize {
        self.streams.iter().map(|stream| stream.held_below(passed)).max().unwrap_or(0)
    }

    /// The blocks that the sink has taken and not dropped.
    pub(crate) fn kept(&self) -> usize {
        self.returns.kept.load(Ordering::Relaxed)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.lowest == u64::MAX
    }

    pub(crate) fn waker(&self) -> &Waker {
        &self.returns.waker
    }

    /// Since when a block has waited for the sink.
    pub(crate) fn busy_since(&self) -> Option<Time> {
        match self.sink_state {
            SinkState::BusySince(since) => Some(since),
            _ => None,
        }
    }

    /// From now on, all that is closed is dropped.
    pub(crate) fn give_up_sink(&mut self) {
        self.sink_state = SinkState::GivenUp;
    }

    pub(crate) fn take_failure(&mut self) -> Option<Cause> {
        self.failure.take()
    }

    fn fail(&mut self, cause: Cause) {
        self.failure.get_or_insert(cause);
        if self.sink_state != SinkState::GivenUp {
            self.sink_state = SinkState::Failed;
        }
    }

    pub(crate) fn start_run(&mut self, run_number: u64) {
        if self.sink_state == SinkState::NotStarted {
            match self.sink.start_run(run_number) {
                Ok(()) => (self.sink_state, self.is_in_run) = (SinkState::Ready, true),
                Err(error) => self.fail(Cause::new(error)),
            }
        }
    }

    /// When the sink has finished with the run's blocks.
    pub(crate) fn flushed_at(&mut self, now: Time) -> Time {
        let is_awaited = self.is_in_run && self.sink_state != SinkState::GivenUp;
        if is_awaited { self.sink.flushed_at(now, &self.returns.waker) } else { now }
    }

    /// Drops what it still holds, and tells the sink.
    pub(crate) fn end_run(&mut self, quorum: &Quorum, stats: &mut Stats) {
        self.give_up_sink();
        self.advance(u64::MAX, quorum, stats, Time::ZERO);
        self.end_sink(stats);
    }

    pub(crate) fn end_sink(&mut self, stats: &mut Stats) {
        if std::mem::take(&mut self.is_in_run)
            && let Err(error) = self.sink.end_run()
        {
            self.fail(Cause::new(error));
        }
        self.take_back_lost(stats);
    }

    /// Whether buffers were dropped since the last call.
    pub(crate) fn take_returns(&mut self, stats: &mut Stats) -> bool {
        let has_returns = self.returns.pending.swap(false, Ordering::Acquire);
        if has_returns {
            self.take_back_lost(stats);
        }
        has_returns
    }

    fn take_back_lost(&mut self, stats: &mut Stats) {
        for GivenBack { contents, run_number, loss } in self.returns.take_given_back() {
            if let Some(contents) = contents {
                let counts = contents.count_by_integrity();
                self.returns.leave_sink(counts);
                if run_number == stats.run_number {
                    count(&contents, counts, stats, u64::saturating_sub);
                    count_loss(&contents, matches!(loss, Loss::Abandoned), stats);
                }
            }
            if let Loss::Failed(cause) = loss {
                self.fail(cause);
            }
            self.returns.pending.store(true, Ordering::Relaxed);
        }
        stats.in_sink = self.returns.in_sink();
        self.count_room(stats);
    }

    fn count_room(&self, stats: &mut Stats) {
        stats.free_room = self.credits.saturating_sub(self.most_held + self.kept()) as u64;
    }

    /// Returns whether the message came in time, and made sense.
    pub(crate) fn insert(
        &mut self,
        source: usize,
        cover: &Cover,
        buffer: Buffer,
        stats: &mut Stats,
        now: Time,
    ) -> bool {
        let (stream, ids) = (&mut self.streams[source], &cover.ids);
        stats.peers[stream.rank].bytes_received += buffer.len() as u64;
        let is_valid = !ids.is_empty()
            && ids.start >= self.layout.first_id
            && ids.end <= self.layout.rest_of_block(ids.start).end
            && cover.count <= self.layout.block_events.min(ids.end - ids.start);
        if !is_valid || ids.end <= self.floor || ids.start < stream.end() {
            stats.messages_dropped += 1;
            let cause = if is_valid { &mut stats.losses.late } else { &mut stats.losses.damaged };
            *cause += cover.count.min(self.layout.block_events);
            return false;
        }
        let index = Index::new(&buffer, cover, &self.layout, stream.rank, stream.longest);
        stats.losses.damaged += cover.count - index.count_below(ids.end) as u64;
        stats.losses.late += index.count_below(self.floor) as u64;
        stream.push(Message { buffer, index, arrived_at: now });
        self.most_held = self.most_held.max(stream.held());
        self.count_room(stats);
        self.lowest = self.lowest.min(ids.start.max(self.floor));
        self.highest = self.highest.max(ids.end);
        ids.start >= self.floor
    }

    /// Notes that a source covers these ids with no message. No message below `passed` is to come.
    pub(crate) fn insert_gap(&mut self, source: usize, ids: Range<u64>, passed: u64) {
        self.streams[source].push_gap(ids, self.lowest..self.highest, passed);
    }

    /// Closes the ids below `id` that no message here covers.
    pub(crate) fn raise_floor(&mut self, id: u64) {
        self.floor = self.floor.max(id.min(self.lowest));
    }

    /// Closes all that it holds below `passed`, as far as the sink takes it.
    pub(crate) fn advance(
        &mut self,
        passed: u64,
        quorum: &Quorum,
        stats: &mut Stats,
        now: Time,
    ) -> Built {
        let mut built = Built { due: Time::NEVER, taken_at_once: 0, waited: None };
        while self.lowest < passed {
            self.start_run(stats.run_number);
            let busy_since = self.busy_since();
            if !matches!(self.sink_state, SinkState::Failed | SinkState::GivenUp) {
                let ready_at = self.sink.ready_at(now, &self.returns.waker);
                if ready_at > now {
                    self.sink_state = SinkState::BusySince(self.busy_since().unwrap_or(now));
                    return Built { due: ready_at, ..built };
                }
                self.sink_state = SinkState::Ready;
            }
            let ids = self.next_range(passed, quorum);
            let is_allowed = quorum.allows(ids.start, self.layout.block_of(ids.start), &self.words);
            let contents = self.close(ids);
            if is_allowed && self.sink_state == SinkState::Ready && contents.len() > 0 {
                let counts = contents.count_by_integrity();
                count(&contents, counts, stats, u64::saturating_add);
                let events = u32::try_from(contents.len()).unwrap_or(u32::MAX);
                stats.time_to_sink.record(now - contents.arrived_at(), events);
                self.sink.take(Block::new(contents, counts, stats.run_number, &self.returns));
                match busy_since {
                    Some(since) => built.waited = Some(now - since),
                    None => built.taken_at_once += 1,
                }
                self.take_back_lost(stats);
                continue;
            }
            match is_allowed {
                true => count_loss(&contents, false, stats),
                false => stats.losses.no_majority += fragments(&contents),
            }
            let dropped = contents.shares.iter().filter(|share| !share.positions.is_empty());
            stats.messages_dropped += dropped.count() as u64;
            self.returns.pending.store(true, Ordering::Relaxed);
        }
        built
    }

    /// The longest range from `lowest` over which the word of no source changes.
    fn next_range(&mut self, passed: u64, quorum: &Quorum) -> Range<u64> {
        let mut ids = self.lowest..passed;
        self.words.clear();
        for (stream, voter) in self.streams.iter_mut().zip(&quorum.voters) {
            let (word, until) = stream.word_on(ids.start, voter.ended_at);
            let counts_until = voter.first_ended_at().filter(|end| *end > ids.start);
            ids.end = ids.end.min(until).min(counts_until.unwrap_or(u64::MAX));
            self.words.push(word);
        }
        ids
    }

    fn close(&mut self, ids: Range<u64>) -> Contents {
        let (mut shares, mut unheard) = (Vec::with_capacity(self.streams.len()), Vec::new());
        (self.floor, self.lowest, self.most_held) = (ids.end, u64::MAX, 0);
        for (stream, word) in self.streams.iter_mut().zip(&self.words) {
            match word {
                Word::Here => shares.extend(stream.take_share(&ids)),
                Word::Unheard => unheard.push(stream.rank),
                Word::Nothing => {}
            }
            self.lowest = self.lowest.min(stream.start().max(ids.end));
            self.most_held = self.most_held.max(stream.held());
        }
        Contents::new(ids, shares, self.required.clone(), unheard)
    }
}

fn fragments(contents: &Contents) -> u64 {
    contents.shares.iter().map(|share| share.positions.len() as u64).sum()
}

fn count_loss(contents: &Contents, is_abandoned: bool, stats: &mut Stats) {
    let (events, losses) = match is_abandoned {
        true => (&mut stats.events_abandoned, &mut stats.losses.abandoned),
        false => (&mut stats.events_not_taken, &mut stats.losses.not_taken),
    };
    *events += contents.len() as u64;
    *losses += fragments(contents);
}

/// Adds a block to the counts, or takes it out again.
fn count(contents: &Contents, counts: [u64; 3], stats: &mut Stats, apply: fn(u64, u64) -> u64) {
    let change = |count: &mut u64, by: u64| *count = apply(*count, by);
    let [whole, incomplete, corrupt] = counts;
    change(&mut stats.events_built, whole);
    change(&mut stats.events_incomplete, incomplete);
    change(&mut stats.events_corrupt, corrupt);
    for share in &contents.shares {
        change(&mut stats.peers[share.source].fragments_delivered, share.positions.len() as u64);
    }
    for source in &contents.unheard {
        change(&mut stats.peers[*source].events_unheard, contents.len() as u64);
    }
}
