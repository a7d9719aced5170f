//! The settings of a run.

mod check;
mod memory;
mod roles;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use evfab_api::Address;

pub(crate) use self::roles::Ranks;
pub use self::roles::{Assignment, Role};
use crate::Error;

/// The settings of a run, the same on every node. The defaults are LSEB's workload.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// Where each rank listens.
    pub addresses: Vec<Address>,
    /// The role of each rank. Default: none, and every node is [both](Role::Both).
    pub roles: Vec<Role>,
    /// How a block gets its builder. Default: by load if there are `roles`, and else fixed.
    pub assignment: Option<Assignment>,
    /// Nodes with different values refuse each other. Default 0.
    pub run_id: u64,
    /// The most events whose fragments share one message. Default 600.
    pub block_events: usize,
    /// How many ids a block covers. Default: as many as `block_events`.
    pub block_span: Option<u64>,
    /// The lowest id of a run. Default 0.
    pub first_id: u64,
    /// How long a fragment waits for its block to fill. Default 100 ms, and at most a quarter of
    /// the `deadline`.
    pub flush_after: Duration,
    /// The longest fragment, with its header. Default 240 bytes.
    pub max_fragment_size: usize,
    /// The longest fragment of the sources that differ from that, by rank.
    pub fragment_sizes: BTreeMap<usize, usize>,
    /// The sources whose absence does not make an event incomplete.
    pub sparse: BTreeSet<usize>,
    /// Messages that one source may have at one builder or on the way. Default 20.
    pub credits: usize,
    /// Whether sources add, and builders check, a CRC-32 of each payload. Default off.
    pub checksums: bool,
    /// The run ends before this id, which from 0 without gaps is a count of events. Default none.
    pub events: Option<u64>,
    /// Silence after which a node counts as dead. Default 3 s.
    pub liveness: Duration,
    /// How long a builder waits for a living source that supplies nothing. Default 2 s.
    pub deadline: Duration,
    /// How long a node waits with too few others in reach before it fails. Default 60 s.
    pub quorum_timeout: Duration,
    /// How long a sink may refuse a block before its builder leaves the run. Default: for ever.
    pub sink_timeout: Option<Duration>,
    /// Whether a run in which this node saw a loss ends with [`Error::Lost`]. Default off.
    pub fail_on_loss: bool,
    /// The fewest sources with which an event is still delivered. Default: a majority, which
    /// two sources take in turns, so that one alone delivers every second block.
    pub quorum: Option<usize>,
    /// Whether a node's own share skips the network. Default on.
    pub local_shortcut: bool,
}

impl Config {
    /// A run of as many nodes as there are addresses.
    pub fn new(addresses: Vec<Address>) -> Self {
        Self {
            addresses,
            roles: Vec::new(),
            assignment: None,
            run_id: 0,
            block_events: 600,
            block_span: None,
            first_id: 0,
            flush_after: Duration::from_millis(100),
            max_fragment_size: 240,
            fragment_sizes: BTreeMap::new(),
            sparse: BTreeSet::new(),
            credits: 20,
            checksums: false,
            events: None,
            liveness: Duration::from_secs(3),
            deadline: Duration::from_secs(2),
            quorum_timeout: Duration::from_secs(60),
            sink_timeout: None,
            fail_on_loss: false,
            quorum: None,
            local_shortcut: true,
        }
    }

    /// A run whose first ranks only read out, and whose other ranks only build.
    pub fn with_roles(sources: Vec<Address>, builders: Vec<Address>) -> Self {
        let roles = [vec![Role::Source; sources.len()], vec![Role::Builder; builders.len()]];
        Self::new([sources, builders].concat()).roles(roles.concat())
    }

    /// Sets the role of each rank.
    #[must_use]
    pub fn roles(self, roles: impl IntoIterator<Item = Role>) -> Self {
        Self { roles: roles.into_iter().collect(), ..self }
    }

    /// Sets how a block gets its builder.
    #[must_use]
    pub fn assignment(self, assignment: Assignment) -> Self {
        Self { assignment: Some(assignment), ..self }
    }

    /// Sets the id that keeps unrelated sets of nodes apart.
    #[must_use]
    pub fn run_id(self, run_id: u64) -> Self {
        Self { run_id, ..self }
    }

    /// Sets the most events whose fragments share one message.
    #[must_use]
    pub fn block_events(self, block_events: usize) -> Self {
        Self { block_events, ..self }
    }

    /// Sets how many ids a block covers. With time stamps as ids, this is the length of a time
    /// slice. A source that has more than `block_events` fragments in it sends several messages.
    #[must_use]
    pub fn block_span(self, ids: u64) -> Self {
        Self { block_span: Some(ids), ..self }
    }

    /// Sets the lowest id of a run, at which its first block starts.
    #[must_use]
    pub fn first_id(self, first_id: u64) -> Self {
        Self { first_id, ..self }
    }

    /// Sets how long a fragment waits for its block to fill.
    #[must_use]
    pub fn flush_after(self, flush_after: Duration) -> Self {
        Self { flush_after, ..self }
    }

    /// Gives one source a longest fragment of its own, with its 24-byte header.
    #[must_use]
    pub fn fragment_size(mut self, source: usize, max_fragment_size: usize) -> Self {
        self.fragment_sizes.insert(source, max_fragment_size);
        self
    }

    /// Declares that a source has no fragment for many events, which are whole without it.
    #[must_use]
    pub fn sparse(mut self, source: usize) -> Self {
        self.sparse.insert(source);
        self
    }

    /// Sets the longest fragment, with its 24-byte header.
    #[must_use]
    pub fn max_fragment_size(self, max_fragment_size: usize) -> Self {
        Self { max_fragment_size, ..self }
    }

    /// Sets the messages that one source may have at one builder or on the way.
    #[must_use]
    pub fn credits(self, credits: usize) -> Self {
        Self { credits, ..self }
    }

    /// Turns payload checksums on or off.
    #[must_use]
    pub fn checksums(self, checksums: bool) -> Self {
        Self { checksums, ..self }
    }

    /// Ends the run after the events with ids below `events`.
    #[must_use]
    pub fn events(self, events: u64) -> Self {
        Self { events: Some(events), ..self }
    }

    /// Sets the silence after which a node counts as dead.
    #[must_use]
    pub fn liveness(self, liveness: Duration) -> Self {
        Self { liveness, ..self }
    }

    /// Sets how long a builder waits for a living source that supplies nothing.
    #[must_use]
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Sets how long a node waits with too few others in reach before it fails.
    #[must_use]
    pub fn quorum_timeout(self, quorum_timeout: Duration) -> Self {
        Self { quorum_timeout, ..self }
    }

    /// Sets how long a sink may refuse a block. After that its builder leaves the run, and the
    /// blocks that it holds are lost.
    #[must_use]
    pub fn sink_timeout(self, timeout: Duration) -> Self {
        Self { sink_timeout: Some(timeout), ..self }
    }

    /// With `true`, a run in which this node saw a loss ends with [`Error::Lost`].
    #[must_use]
    pub fn fail_on_loss(self, fail_on_loss: bool) -> Self {
        Self { fail_on_loss, ..self }
    }

    /// Sets the fewest sources with which an event is still delivered. Below a majority, both
    /// sides of a partition can deliver their part of the same event as incomplete.
    #[must_use]
    pub fn quorum(self, sources: usize) -> Self {
        Self { quorum: Some(sources), ..self }
    }

    /// With `false`, a node's own share goes through the network like any other.
    #[must_use]
    pub fn local_shortcut(self, local_shortcut: bool) -> Self {
        Self { local_shortcut, ..self }
    }

    /// The role of `rank`.
    pub fn role(&self, rank: usize) -> Role {
        self.roles.get(rank).copied().unwrap_or_default()
    }

    /// The longest fragment of a source, with its header.
    pub fn fragment_size_of(&self, source: usize) -> usize {
        self.fragment_sizes.get(&source).copied().unwrap_or(self.max_fragment_size)
    }

    /// How a block gets its builder in a run with these settings.
    pub fn effective_assignment(&self) -> Assignment {
        let default = if self.roles.is_empty() { Assignment::Fixed } else { Assignment::ByLoad };
        self.assignment.unwrap_or(default)
    }

    pub(crate) fn check_rank(&self, rank: usize) -> Result<&Address, Error> {
        self.check()?;
        let nodes = self.nodes();
        let problem = || format!("rank {rank}: the {nodes} nodes have ranks 0 to {}", nodes - 1);
        self.addresses.get(rank).ok_or_else(|| Error::Config(problem()))
    }

    pub(crate) fn check_role(&self, rank: usize, role: Role) -> Result<(), Error> {
        self.check_rank(rank)?;
        let problem =
            || format!("rank {rank} has the role {:?}, and not {role:?}", self.role(rank));
        if self.role(rank) == role { Ok(()) } else { Err(Error::Config(problem())) }
    }

    pub(crate) fn nodes(&self) -> usize {
        self.addresses.len()
    }

    /// One builder leaves nothing to choose.
    pub(crate) fn needs_assigner(&self) -> bool {
        self.effective_assignment() == Assignment::ByLoad && Ranks::builders(self).len() > 1
    }
}
