//! One node of a run: a readout unit and a builder unit on a mesh.

mod lifecycle;
mod peers;
mod sender;
mod status;

use evfab_api::{Event, Time, Transport};

use self::lifecycle::Stop;
use self::peers::Peers;
use self::sender::MeshOutlet;
use self::status::{PROTOCOL_VERSION, Stage, Status};
use crate::builder::Builder;
use crate::driver::Alarm;
use crate::fragment::Layout;
use crate::mesh::{Mesh, MeshEvent, MeshOptions};
use crate::readout::{LocalShare, Readout};
use crate::{Config, Drive, Error, Progress, Schedule, Sink, Source, Stats};

/// One rank of an event builder: it sends its [`Source`]'s fragments to all builders, and gives
/// its share of the events to its [`Sink`]. Run it through [`Drive`].
///
/// A run starts once all nodes are connected. After that, nodes may die and come back.
#[derive(derive_more::Debug)]
#[debug("Node(rank {} of {}, {:?})", self.rank, self.config.nodes(), self.stage)]
pub struct Node<T: Transport, S, K> {
    config: Config,
    rank: usize,
    mesh: Mesh<T>,
    roster: Peers,
    readout: Readout<S>,
    builder: Builder<K>,
    local: Option<LocalShare>,
    stats: Stats,

    stage: Stage,
    joined_at: Option<Time>,
    stop: Option<Stop>,
    /// Since when too few nodes are in reach to read out.
    stranded_since: Option<Time>,
    /// What the others were last told without waiting for a heartbeat.
    announced: Status,
    is_lead_limited: bool,

    events: Vec<Event>,
    alarm: Alarm,
    transport: T,
}

impl<T: Transport, S: Source, K: Sink> Node<T, S, K> {
    /// Listens at the address of `rank`, and registers [`Config::bytes_per_node`] of memory.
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
        sink: K,
    ) -> Result<Self, Error> {
        config.check_rank(rank)?;
        let (layout, now) = (Layout::new(config), transport.now());
        let mesh = Mesh::new(&transport, acceptor, mesh_options(config, rank))?;
        let readout = Readout::new(&transport, config, layout, rank, source)?;
        let mut node = Self {
            config: config.clone(),
            rank,
            mesh,
            roster: Peers::new(config, rank, now),
            local: config.local_shortcut.then(|| readout.local_share(config.credits)),
            readout,
            builder: Builder::new(layout, sink, transport.waker()),
            stats: Stats::new(config.nodes()),
            stage: Stage::Joining,
            joined_at: None,
            stop: None,
            stranded_since: None,
            announced: Status::default(),
            is_lead_limited: false,
            events: Vec::new(),
            alarm: Alarm::default(),
            transport,
        };
        if config.local_shortcut {
            node.on_mesh_event(MeshEvent::Up(rank), now)?;
        }
        Ok(node)
    }

    /// Replaces the [`LinearShift`](crate::LinearShift).
    #[must_use]
    pub fn schedule(mut self, schedule: impl Schedule + 'static) -> Self {
        self.readout.schedule = Box::new(schedule);
        self
    }

    /// The source.
    pub fn source_mut(&mut self) -> &mut S {
        &mut self.readout.source
    }

    /// The sink.
    pub fn sink_mut(&mut self) -> &mut K {
        &mut self.builder.sink
    }

    fn has_joined(&self) -> bool {
        self.stage != Stage::Joining
    }

    fn on_mesh_event(&mut self, event: MeshEvent, now: Time) -> Result<(), Error> {
        match event {
            MeshEvent::Up(peer) => {
                tracing::debug!(rank = self.rank, peer, "up");
                self.roster.on_up(peer, now);
                self.stats.peers[peer].is_up = true;
            }
            MeshEvent::Down(peer, outcome) => {
                if let Err(error) = outcome {
                    tracing::warn!(rank = self.rank, peer, %error, "lost a node");
                    self.stats.peers[peer].failures += 1;
                }
                self.roster.on_down(peer);
                self.stats.peers[peer].is_up = false;
            }
            MeshEvent::Note(peer, note) => self.on_status(peer, Status::from_note(&note), now),
            MeshEvent::Delivery(peer, delivery) => {
                self.roster.on_activity(peer, now);
                match delivery.into_message() {
                    Ok((block, buffer)) => {
                        self.builder.insert(peer, block, buffer, &mut self.stats, now)
                    }
                    Err(_batch) => self.stats.messages_dropped += 1,
                }
                // A message that came too late has been dropped.
                self.mesh.release(peer);
            }
            // A node that is running is not the one at fault.
            MeshEvent::Refused(rank, refusal) if !self.has_joined() => {
                return Err(Error::Refused { rank, refusal });
            }
            MeshEvent::Refused(..) => {}
        }
        Ok(())
    }

    /// Delivers what is ready, and gives back the credit for what was dropped.
    fn build(&mut self, now: Time) -> Time {
        let due = self.builder.advance(&mut self.roster, &mut self.stats, now);
        if self.builder.take_returns() {
            (0..self.config.nodes()).for_each(|peer| self.mesh.release(peer));
        }
        due
    }

    fn read_out(&mut self, now: Time) -> Result<Time, Error> {
        let (bounds, due) = self.steer(now)?;
        let mut outlet = MeshOutlet {
            mesh: &mut self.mesh,
            roster: &self.roster,
            builder: &mut self.builder,
            local: self.local.as_ref(),
            now,
            misuse: None,
        };
        let due = due.min(self.readout.advance(bounds, &mut outlet, &mut self.stats, now));
        self.is_lead_limited = self.readout.next_block() >= bounds.blocks;
        outlet.misuse.map_or(Ok(due), Err)
    }

    /// Returns whether the status has changed, which the node's own builder may be waiting for.
    fn publish(&mut self, now: Time) -> bool {
        let status = Status {
            position: self.readout.position(),
            floor: self.builder.floor(),
            horizon: self.stop.map_or(0, |stop| stop.horizon),
            blocks_packed: self.readout.blocks_packed(),
            stage: self.stage,
            is_held: self.readout.is_held(),
            is_stopping: self.stop.is_some(),
            has_ended: self.readout.has_ended(),
        };
        let milestones = |status: Status| (status.stage, status.is_stopping, status.has_ended);
        let others_may_wait = self.is_lead_limited && status.position != self.announced.position;
        if others_may_wait || milestones(status) != milestones(self.announced) {
            self.announced = status;
            self.mesh.announce();
        }
        if self.config.local_shortcut {
            self.roster.on_status(self.rank, status, now);
        }
        self.mesh.set_note(status.to_note())
    }
}

impl<T: Transport, S: Source, K: Sink> Drive for Node<T, S, K> {
    type Transport = T;

    fn transport(&self) -> &T {
        &self.transport
    }

    fn step(&mut self) -> Result<Progress, Error> {
        self.transport.poll(&mut self.events);
        let now = self.transport.now();
        let had_events = !self.events.is_empty();
        for event in self.events.drain(..) {
            self.mesh.handle(event, now);
        }
        while let Some(event) = self.mesh.next_event() {
            self.on_mesh_event(event, now)?;
        }
        let mut due = self.build(now).min(self.read_out(now)?);
        if self.publish(now) || had_events {
            due = now;
        }
        if self.readout.has_ended() && self.builder.is_empty() && self.roster.all_have_ended() {
            self.mesh.finish();
        }
        due = due.min(self.mesh.advance(&self.transport, now));
        if self.mesh.is_finished() && self.builder.is_empty() && due > now {
            return Ok(Progress::Finished);
        }
        Ok(self.alarm.set(&self.transport, due, now))
    }

    /// Ends the run on all nodes, after the last event that any source has read.
    fn stop(&mut self) {
        if self.stop.is_none() {
            self.begin_stop(self.transport.now());
            self.builder.waker().wake_by_ref();
        }
    }

    fn joined_at(&self) -> Option<Time> {
        self.joined_at
    }

    fn stats(&self) -> &Stats {
        &self.stats
    }
}

fn mesh_options(config: &Config, rank: usize) -> MeshOptions {
    MeshOptions::new(rank, config.addresses.clone())
        .run_id(config.run_id)
        .link(config.link_options())
        .link_to_self(!config.local_shortcut)
        .agree("event protocol version", PROTOCOL_VERSION)
        .agree("number of events in a message", config.block_events as u32)
        .agree("longest fragment", config.max_fragment_size as u32)
        .agree("number of credits", config.credits as u32)
        .agree("checksum switch", config.checksums.into())
        .agree("quorum (0 for a majority)", config.quorum.unwrap_or(0) as u32)
        .agree("number of events (modulo 2^32, 0 for no limit)", config.events.unwrap_or(0) as u32)
}
