//! A node that speaks LSEB's wire format: bare messages of fragments, and no handshake.

mod sending;

use std::task::{Context, Poll};
use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{
    AcceptOptions, Buffer, ConnectOptions, Event, EventKind, HandleId, Pool, Request, Time,
};

use self::sending::Round;
use crate::builder::{Builder, Cover, Quorum};
use crate::driver::Alarm;
use crate::layout::Layout;
use crate::readout::{LocalShare, Outbox, Readout};
use crate::{
    Assignment, Config, Drive, Error, FragmentHeader, Progress, Role, Sink, Source, Stats,
};

const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Channels beyond one for each source. Past this, the oldest that has sent nothing is dropped.
const MOST_STRANGERS: usize = 64;

/// A channel from one of the other readout units, or from a stranger: only a message tells which.
struct Inlet<C> {
    channel: C,
    pool: Pool,
    /// Known from its first message.
    source: Option<usize>,
    messages: u64,
    accepted_at: Time,
}

/// Takes the place of one node in a run of LSEB. Run it through [`Drive`].
///
/// LSEB's protocol has no checksums, heartbeats or goodbye. So the run fails when a channel
/// closes or nothing arrives for [`Config::quorum_timeout`], and [`stop`](Drive::stop) just leaves.
#[derive(derive_more::Debug)]
#[debug("LsebNode(rank {} of {})", self.rank, self.config.nodes())]
pub struct LsebNode<T: Transport, S, K> {
    config: Config,
    rank: usize,
    acceptor: T::Acceptor,
    /// By rank; `None` for this node.
    outlets: Vec<Option<T::Channel>>,
    /// Their contexts follow those of the outlets.
    inlets: Vec<Option<Inlet<T::Channel>>>,
    spare_pools: Vec<Pool>,
    readout: Readout<S>,
    outbox: Outbox,
    round: Round,
    layout: Layout,
    builder: Builder<K>,
    quorum: Quorum,
    /// By rank: the id after the last that it has sent here.
    positions: Vec<u64>,
    local: Option<LocalShare>,
    stats: Stats,
    joined_at: Option<Time>,
    last_heard: Time,
    is_stopped: bool,
    events: Vec<Event>,
    alarm: Alarm,
    transport: T,
}

impl<T: Transport, S: Source, K: Sink> LsebNode<T, S, K> {
    /// Listens at the address of `rank`, and connects to the others. The sizes and the credits in
    /// `config` must be those of LSEB's file.
    pub fn new(
        transport: T,
        config: &Config,
        rank: usize,
        source: S,
        sink: K,
    ) -> Result<Self, Error> {
        let address = config.check_rank(rank)?;
        let depth = transport.info().limits.receive_depth;
        if config.checksums || config.events.is_some() || !config.local_shortcut {
            let problem =
                "an LSEB run has no checksums and no event limit, and keeps the local shortcut";
            return Err(Error::Config(problem.to_owned()));
        }
        let is_plain = (0..config.nodes()).all(|rank| config.role(rank) == Role::Both)
            && config.assignment != Some(Assignment::ByLoad)
            && (config.fragment_sizes.is_empty() && config.sparse.is_empty())
            && (config.first_id == 0 && config.block_span.is_none());
        if !is_plain {
            let problem = "in an LSEB run all nodes read out and build in turn, and have equal \
                           sizes and every id from 0";
            return Err(Error::Config(problem.to_owned()));
        }
        if config.credits > depth {
            let problem =
                format!("{} credits: the transport's receive depth is {depth}", config.credits);
            return Err(Error::Config(problem));
        }
        let acceptor = transport.listen(address, 0)?;
        let layout = Layout::of_lseb(config);
        let readout = Readout::new(&transport, config, layout, rank, source, None)?;
        let pools =
            (1..config.nodes()).map(|_| transport.pool(config.credits, config.message_size(rank)));
        let spare_pools = pools.collect::<Result<_, _>>()?;
        let outlets = config.addresses.iter().enumerate().map(|(peer, address)| {
            let options = ConnectOptions::new().context(peer as u64).timeout(config.quorum_timeout);
            (peer != rank)
                .then(|| transport.connect(address, &options.retry(LONGEST_PAUSE)))
                .transpose()
        });
        let mut stats = Stats::new(config, rank);
        stats.peers[rank].is_up = true;
        Ok(Self {
            config: config.clone(),
            rank,
            acceptor,
            outlets: outlets.collect::<Result<_, _>>()?,
            inlets: Vec::new(),
            spare_pools,
            local: readout.local_share(config),
            readout,
            outbox: Outbox::new(config.nodes()),
            round: Round::Sending(None),
            layout,
            builder: Builder::new(config, layout, sink, transport.waker()),
            quorum: Quorum::new(config),
            positions: vec![0; config.nodes()],
            stats,
            joined_at: None,
            last_heard: transport.now(),
            is_stopped: false,
            events: Vec::new(),
            alarm: Alarm::default(),
            transport,
        })
    }

    fn on_event(&mut self, event: Event, now: Time) -> Result<(), String> {
        let inlet = (event.context as usize).checked_sub(self.config.nodes());
        match (event.kind, inlet) {
            _ if event.source == HandleId::TRANSPORT => {}
            (EventKind::Request(request), _) => self.on_request(request, now),
            (EventKind::Connected, None) => self.stats.peers[event.context as usize].is_up = true,
            (EventKind::Received(completion), Some(inlet)) if completion.result.is_ok() => {
                self.on_message(inlet, event.source, completion.buffer, now);
            }
            (EventKind::Closed(_), Some(inlet))
                if self.source_at(inlet, event.source).is_none() =>
            {
                self.drop_stranger(inlet, event.source);
            }
            (EventKind::Closed(Err(error)) | EventKind::AcceptorFailed(error), _) => {
                return Err(error.to_string());
            }
            _ => {}
        }
        Ok(())
    }

    fn source_at(&self, inlet: usize, channel: HandleId) -> Option<usize> {
        self.inlets[inlet].as_ref().filter(|inlet| inlet.channel.id() == channel)?.source
    }

    fn sources(&self) -> impl Iterator<Item = usize> {
        self.inlets.iter().flatten().filter_map(|inlet| inlet.source)
    }

    fn drop_stranger(&mut self, inlet: usize, channel: HandleId) {
        let dropped = self.inlets[inlet].take_if(|inlet| inlet.channel.id() == channel);
        self.spare_pools.extend(dropped.map(|inlet| inlet.pool));
    }

    /// Buffers for one more channel: spare ones, new ones, or those of the oldest silent channel.
    fn find_pool(&mut self) -> Option<Pool> {
        let has_room = self.inlets.len() + 1 < self.config.nodes() + MOST_STRANGERS;
        let (credits, size) = (self.config.credits, self.config.message_size(self.rank));
        let new = || has_room.then(|| self.transport.pool(credits, size).ok()).flatten();
        self.spare_pools.pop().or_else(new).or_else(|| {
            let silent = self.inlets.iter_mut().filter_map(|place| {
                Some((place.as_ref().filter(|inlet| inlet.source.is_none())?.accepted_at, place))
            });
            Some(silent.min_by_key(|(accepted_at, _)| *accepted_at)?.1.take()?.pool)
        })
    }

    fn on_request(&mut self, request: Request, now: Time) {
        // Connect data marks an evfab node that is not in LSEB's mode.
        if !request.data().is_empty() || self.sources().count() + 1 == self.config.nodes() {
            return;
        }
        let Some(pool) = self.find_pool() else { return };
        let place = self.inlets.iter().position(Option::is_none).unwrap_or(self.inlets.len());
        self.inlets.resize_with(self.inlets.len().max(place + 1), || None);
        let options = AcceptOptions::new().context((self.config.nodes() + place) as u64);
        match self.acceptor.accept(request, &options) {
            Ok(channel) => {
                let inlet = Inlet { channel, pool, source: None, messages: 0, accepted_at: now };
                self.inlets[place] = Some(inlet);
            }
            Err(_) => self.spare_pools.push(pool),
        }
    }

    /// The rank that a channel's first message names, if that is free.
    fn claimed_source(&self, message: &[u8]) -> Option<usize> {
        let lengths = FragmentHeader::SIZE as u64..=message.len() as u64;
        FragmentHeader::from_bytes(message)
            .filter(|header| lengths.contains(&header.len))
            .map(|header| header.source as usize)
            .filter(|source| *source < self.config.nodes() && *source != self.rank)
            .filter(|source| self.sources().all(|other| other != *source))
    }

    fn on_message(&mut self, place: usize, channel: HandleId, message: Buffer, now: Time) {
        let source = self.source_at(place, channel).or_else(|| self.claimed_source(&message));
        let Some(inlet) = self.inlets[place].as_mut().filter(|inlet| inlet.channel.id() == channel)
        else {
            return;
        };
        let Some(source) = source else {
            tracing::warn!(
                peer = ?inlet.channel.peer(),
                "dropped a peer whose first message names no free rank; do all nodes read the same file?"
            );
            return self.drop_stranger(place, channel);
        };
        let block = inlet.messages * self.config.nodes() as u64 + self.rank as u64;
        (inlet.source, inlet.messages, self.last_heard) = (Some(source), inlet.messages + 1, now);
        let ids = self.layout.rest_of_block(self.layout.start_of(block));
        self.positions[source] = ids.end;
        let cover = Cover { count: ids.end - ids.start, ids };
        self.builder.insert(source, &cover, message, &mut self.stats, now);
    }

    fn check_source_and_sink(&mut self) -> Result<(), Error> {
        self.builder.take_returns(&mut self.stats);
        let source = self.readout.take_failure().map(Error::Source);
        source.or_else(|| self.builder.take_failure().map(Error::Sink)).map_or(Ok(()), Err)
    }

    fn post_receives(&self) {
        let mut context = Context::from_waker(self.builder.waker());
        for inlet in self.inlets.iter().flatten() {
            while let Poll::Ready(buffer) = inlet.pool.poll_take(&mut context)
                && inlet.channel.receive(buffer, 0).is_ok()
            {}
        }
    }
}

impl<T: Transport, S: Source, K: Sink> Drive for LsebNode<T, S, K> {
    type Transport = T;

    fn transport(&self) -> &T {
        &self.transport
    }

    fn step(&mut self) -> Result<Progress, Error> {
        if self.is_stopped {
            let now = self.transport.now();
            let flushed_at = self.builder.flushed_at(now);
            if flushed_at > now {
                // What still arrives is dropped, so that the node can sleep.
                self.transport.poll(&mut self.events);
                self.events.clear();
                return Ok(self.alarm.set(&self.transport, flushed_at, now));
            }
            self.builder.end_sink(&mut self.stats);
            let source = self
                .readout
                .end_run()
                .map_or(Ok(Progress::Finished), |cause| Err(Error::Source(cause)));
            return self.check_source_and_sink().and(source);
        }
        let mut events = std::mem::take(&mut self.events);
        let had_events = self.transport.poll(&mut events) > 0;
        let now = self.transport.now();
        events
            .drain(..)
            .try_for_each(|event| self.on_event(event, now))
            .map_err(Error::LsebRunEnded)?;
        self.events = events;
        // LSEB waits for every source, however long.
        let passed = self.positions.iter().copied().min().unwrap_or(0);
        let mut due = self.builder.advance(passed, &self.quorum, &mut self.stats, now).due;
        self.post_receives();
        if self.stats.peers.iter().all(|peer| peer.is_up) {
            if self.joined_at.is_none() {
                self.joined_at = Some(now);
                self.readout.start(0, 0, None);
                self.builder.start_run(0);
            }
            due = due.min(self.read_round(now));
            if matches!(self.round, Round::Sending(_)) && self.send(now) {
                due = now;
            }
        }
        self.check_source_and_sink()?;
        let quorum_timeout = self.config.quorum_timeout;
        if self.config.nodes() > 1 {
            if now >= self.last_heard + quorum_timeout {
                return Err(Error::LsebRunEnded(format!(
                    "nothing has arrived for {quorum_timeout:?}"
                )));
            }
            due = due.min(self.last_heard + quorum_timeout);
        }
        Ok(self.alarm.set(&self.transport, if had_events { now } else { due }, now))
    }

    /// Leaves at once, which ends the run for the LSEB nodes too.
    fn stop(&mut self) {
        self.is_stopped = true;
        self.builder.waker().wake_by_ref();
    }

    fn joined_at(&self) -> Option<Time> {
        self.joined_at
    }

    fn stats(&self) -> &Stats {
        &self.stats
    }
}
