//! One node of a run: a source, a builder or both, on a mesh.

mod agreement;
mod assignments;
mod builder;
mod control;
mod lifecycle;
mod peers;
mod receiving;
mod record;
mod runs;
mod sending;
mod source;

use evfab_api::{Event, Memory, Time, Transport};

use self::builder::Circumstances;
use self::control::Controlled;
pub use self::control::{Control, Phase};
use self::lifecycle::{Run, State};
use self::peers::Peers;
use self::record::Mail;
use crate::builder::Builder;
use crate::config::Ranks;
use crate::driver::Alarm;
use crate::layout::Layout;
use crate::mesh::Mesh;
use crate::readout::{LocalShare, Outbox, Readout};
use crate::{
    Block, Cause, Config, Drive, Error, LinearShift, Packer, Progress, Role, Schedule, Sink,
    Source, Stats, Supply,
};

/// Rounds in the window beyond the credits, so that it never slows a healthy run.
const SPARE_ROUNDS: u64 = 4;

/// How many blocks a source may be ahead of the majority.
fn window(config: &Config) -> u64 {
    (config.credits as u64 + SPARE_ROUNDS) * Ranks::builders(config).len() as u64
}

/// One rank of an event builder. As a source it sends its [`Source`]'s fragments to the builders,
/// and as a builder it gives its share of the events to its [`Sink`]. Run it through [`Drive`].
///
/// A run starts once all nodes are connected. After that, nodes may die and come back.
#[derive(derive_more::Debug)]
#[debug("Node(rank {} of {}, {:?})", self.rank, self.config.nodes(), self.state)]
pub struct Node<T: Transport, S, K> {
    config: Config,
    rank: usize,
    mesh: Mesh<T>,
    peers: Peers,
    /// The settings that greetings compare.
    settings: [u64; 7],
    schedule: Box<dyn Schedule>,
    readout: Readout<S>,
    outbox: Outbox,
    builder: Builder<K>,
    /// `None` unless its own share skips the network.
    local: Option<LocalShare>,

    state: State,
    keeps_links: bool,
    run: Run,
    stats: Stats,
    controlled: Controlled,

    mail: Mail,
    records: Vec<u8>,
    events: Vec<Event>,
    alarm: Alarm,
    transport: T,
}

/// Stands for the source of a node that only builds, and for the sink of one that only reads out.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unused;

impl Source for Unused {
    fn fill(&mut self, _: &mut Packer) -> Supply {
        Supply::End
    }
}

impl Sink for Unused {
    fn take(&mut self, block: Block) {
        block.fail("this node builds, and was given no sink");
    }
}

impl<T: Transport, S: Source> Node<T, S, Unused> {
    /// Like [`new`](Self::new), for a rank whose role is [`Role::Source`].
    pub fn source_only(
        transport: T,
        config: &Config,
        rank: usize,
        source: S,
    ) -> Result<Self, Error> {
        config.check_role(rank, Role::Source)?;
        Self::new(transport, config, rank, source, Unused)
    }
}

impl<T: Transport, K: Sink> Node<T, Unused, K> {
    /// Like [`new`](Self::new), for a rank whose role is [`Role::Builder`].
    pub fn builder_only(
        transport: T,
        config: &Config,
        rank: usize,
        sink: K,
    ) -> Result<Self, Error> {
        config.check_role(rank, Role::Builder)?;
        Self::new(transport, config, rank, Unused, sink)
    }
}

impl<T: Transport, S: Source, K: Sink> Node<T, S, K> {
    /// Listens at the address of `rank`, and registers [`Config::bytes_of`] that rank. A source or a
    /// sink that its role has no use for is never called.
    pub fn new(
        transport: T,
        config: &Config,
        rank: usize,
        source: S,
        sink: K,
    ) -> Result<Self, Error> {
        let acceptor = transport.listen(config.check_rank(rank)?, 0)?;
        Self::with_acceptor(transport, acceptor, config, rank, source, sink)
    }

    /// Like [`new`](Self::new), for a node that listens already: on a port that the system picked,
    /// or on more interfaces than the one that the others dial.
    pub fn with_acceptor(
        transport: T,
        acceptor: T::Acceptor,
        config: &Config,
        rank: usize,
        source: S,
        mut sink: K,
    ) -> Result<Self, Error> {
        config.check_rank(rank)?;
        let (layout, stats) = (Layout::new(config), Stats::new(config, rank));
        let role = config.role(rank);
        let mut sinks_memory = |len| match role.is_builder() {
            true => sink.allocate(len).map_err(|error| Error::Sink(Cause::new(error))),
            false => Ok(None),
        };
        let mesh = Mesh::with_memory(
            &transport,
            acceptor,
            agreement::mesh_options(config, rank),
            |len| Ok(sinks_memory(len)?.map_or_else(|| Memory::allocate(len), Ok)?),
        )?;
        // Its own share reaches the sink in the buffers that it was packed in.
        let has_local_share = role.is_source() && config.local_shortcut;
        let memory = if has_local_share { sinks_memory(config.send_bytes(rank))? } else { None };
        let readout = Readout::new(&transport, config, layout, rank, source, memory)?;
        Ok(Self {
            config: config.clone(),
            rank,
            mesh,
            peers: Peers::new(config, rank),
            settings: agreement::further_settings(config, &LinearShift),
            schedule: Box::new(LinearShift),
            local: readout.local_share(config).filter(|_| config.local_shortcut),
            readout,
            outbox: Outbox::new(config.nodes()),
            builder: Builder::new(config, layout, sink, transport.waker()),
            state: State::New,
            keeps_links: false,
            run: Run::new(config, rank, false),
            controlled: Controlled::new(&stats, transport.waker()),
            stats,
            mail: Mail::default(),
            records: Vec::new(),
            events: Vec::new(),
            alarm: Alarm::default(),
            transport,
        })
    }

    /// Replaces the [`LinearShift`].
    #[must_use]
    pub fn schedule(mut self, schedule: impl Schedule + 'static) -> Self {
        self.settings = agreement::further_settings(&self.config, &schedule);
        self.schedule = Box::new(schedule);
        self
    }

    /// A handle for other threads.
    pub fn control(&self) -> Control {
        self.controlled.publish(self.phase(), &self.stats);
        self.controlled.control().clone()
    }

    /// The source.
    pub fn source_mut(&mut self) -> &mut S {
        &mut self.readout.source
    }

    /// The sink.
    pub fn sink_mut(&mut self) -> &mut K {
        &mut self.builder.sink
    }

    /// Does what the links need and, during a run, what the roles do. Returns when it has more to
    /// do without an event.
    fn work(&mut self) -> (Time, Time) {
        if self.state == State::New {
            self.begin_run(0);
        }
        let had_events = self.transport.poll(&mut self.events) > 0;
        let now = self.transport.now();
        self.receive(now);
        self.follow_orders(now);
        let mut due = if had_events { now } else { Time::NEVER };
        if self.state == State::InRun {
            due = due.min(self.build(now)).min(self.read_out(now)).min(self.watch_run(now));
        }
        if self.builder.take_returns(&mut self.stats) {
            (0..self.config.nodes()).for_each(|peer| self.mesh.release(peer));
            due = now;
        }
        if self.state != State::InRun {
            self.watch_late_failure(now);
        }
        due = due.min(self.send_mail(now)).min(self.advance_links(now)).min(self.watch_links(now));
        (due.min(self.controlled.publish_soon(self.phase(), &self.stats, now)), now)
    }

    /// Delivers what is ready.
    fn build(&mut self, now: Time) -> Time {
        let Some(role) = &mut self.run.builder else { return Time::NEVER };
        let circumstances =
            Circumstances { peers: &self.peers, is_stopping: self.run.stop_by.is_some() };
        let due =
            role.advance(&mut self.builder, circumstances, &mut self.stats, &mut self.mail, now);
        due.min(self.send_mail(now))
    }
}

impl<T: Transport, S: Source, K: Sink> Drive for Node<T, S, K> {
    type Transport = T;

    fn transport(&self) -> &T {
        &self.transport
    }

    fn step(&mut self) -> Result<Progress, Error> {
        if self.state == State::Waiting {
            self.begin_run(0);
        }
        let (due, now) = self.work();
        if matches!(self.state, State::BetweenRuns | State::Closed) {
            return self.run.failure.take().map_or(Ok(Progress::Finished), Err);
        }
        Ok(self.alarm.set(&self.transport, due, now))
    }

    /// Ends the run on all nodes, as [`Control::stop`] does.
    fn stop(&mut self) {
        if self.run.stop_by.is_none() {
            self.begin_stop(Time::NEVER, self.transport.now());
            self.builder.waker().wake_by_ref();
        }
    }

    fn joined_at(&self) -> Option<Time> {
        self.run.joined_at
    }

    fn stats(&self) -> &Stats {
        &self.stats
    }
}
