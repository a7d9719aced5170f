//! The settings of a run, and their checks.

use std::time::Duration;

use evfab_api::Address;

use crate::link::{LinkMemory, LinkOptions};
use crate::mesh::MeshOptions;
use crate::{Error, FragmentHeader};

const LONGEST_MESSAGE: usize = 1 << 30;
const MOST_CREDITS: usize = 1 << 16;

/// The settings of a run, the same on every node. The defaults are LSEB's workload.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// Where each rank listens.
    pub addresses: Vec<Address>,
    /// Keeps the nodes of different runs apart. Default 0.
    pub run_id: u64,
    /// Events whose fragments share one message. Default 600.
    pub block_events: usize,
    /// The longest fragment, with its header. Default 240 bytes.
    pub max_fragment_size: usize,
    /// Messages that one source may have at one builder or on the way. Default 20.
    pub credits: usize,
    /// Whether sources add, and builders check, a CRC-32 of each payload. Default off.
    pub checksums: bool,
    /// The run ends after this many events. Default none.
    pub events: Option<u64>,
    /// Silence after which a node counts as dead. Default 3 s.
    pub liveness: Duration,
    /// How long a builder waits for a living source that supplies nothing. Default 2 s.
    pub deadline: Duration,
    /// How long a node waits with too few others in reach before it fails. Default 60 s.
    pub quorum_timeout: Duration,
    /// The fewest sources with which an event is still delivered. Default: a majority.
    pub quorum: Option<usize>,
    /// Whether a node's own share skips the network. Default on.
    pub local_shortcut: bool,
}

impl Config {
    /// A run of as many nodes as there are addresses.
    pub fn new(addresses: Vec<Address>) -> Self {
        Self {
            addresses,
            run_id: 0,
            block_events: 600,
            max_fragment_size: 240,
            credits: 20,
            checksums: false,
            events: None,
            liveness: Duration::from_secs(3),
            deadline: Duration::from_secs(2),
            quorum_timeout: Duration::from_secs(60),
            quorum: None,
            local_shortcut: true,
        }
    }

    /// Sets the id that keeps the nodes of different runs apart.
    #[must_use]
    pub fn run_id(self, run_id: u64) -> Self {
        Self { run_id, ..self }
    }

    /// Sets the number of events whose fragments share one message.
    #[must_use]
    pub fn block_events(self, block_events: usize) -> Self {
        Self { block_events, ..self }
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

    /// Names the first setting that is out of range.
    pub fn check(&self) -> Result<(), Error> {
        let Self { block_events, max_fragment_size, credits, .. } = *self;
        let nodes = self.nodes();
        let problem = if !(1..=MeshOptions::MAX_RANKS).contains(&nodes) {
            format!("{nodes} nodes: a run has 1 to {}", MeshOptions::MAX_RANKS)
        } else if block_events == 0 {
            "a message must hold at least 1 event".to_owned()
        } else if max_fragment_size < FragmentHeader::SIZE {
            format!(
                "fragments of at most {max_fragment_size} bytes have no room for the 24-byte header"
            )
        } else if self.message_size() > LONGEST_MESSAGE {
            format!(
                "{block_events} fragments of {max_fragment_size} bytes are over a message's 1 GiB"
            )
        } else if !(1..=MOST_CREDITS).contains(&credits) {
            format!("{credits} credits: there must be 1 to {MOST_CREDITS}")
        } else if let Some(quorum) = self.quorum.filter(|quorum| !(1..=nodes).contains(quorum)) {
            format!("a quorum of {quorum}: it must be 1 to the number of nodes, {nodes}")
        } else if self.liveness.is_zero() || self.deadline.is_zero() {
            "the liveness time and the deadline must be above zero".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::Config(problem))
    }

    /// The bytes of registered memory that each node takes.
    pub fn bytes_per_node(&self) -> u64 {
        let links =
            if self.local_shortcut { self.nodes().saturating_sub(1) } else { self.nodes() + 1 };
        let receiving =
            (LinkMemory::bytes_needed(&self.link_options()) as u64).saturating_mul(links as u64);
        let sending = (self.message_size() as u64).saturating_mul(self.send_buffers() as u64);
        receiving.saturating_add(sending)
    }

    pub(crate) fn check_rank(&self, rank: usize) -> Result<&Address, Error> {
        self.check()?;
        let nodes = self.nodes();
        let problem = || format!("rank {rank}: the {nodes} nodes have ranks 0 to {}", nodes - 1);
        self.addresses.get(rank).ok_or_else(|| Error::Config(problem()))
    }

    pub(crate) fn nodes(&self) -> usize {
        self.addresses.len()
    }

    pub(crate) fn message_size(&self) -> usize {
        self.block_events.saturating_mul(self.max_fragment_size)
    }

    /// A round, the node's own share at its builder, and as many again in flight.
    pub(crate) fn send_buffers(&self) -> usize {
        self.nodes().saturating_add(self.credits.saturating_mul(2))
    }

    pub(crate) fn link_options(&self) -> LinkOptions {
        LinkOptions::new()
            .message_size(self.message_size())
            .credits(self.credits)
            .liveness(self.liveness)
            .heartbeat(self.deadline / 3)
            .batch_buffers(0)
    }
}
