//! The settings of a run, once the files and the options are merged.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::net::IpAddr;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use evfab_api::{Address, Transport, TransportOptions};
use evfab_cluster::Failure;
use evfab_event_builder::{Assignment, Config, FragmentHeader};
use evfab_experiment::description::Description;
use evfab_experiment::producers::RingSource;
use evfab_libfabric::{LibfabricTransport, Options};
use indicatif::BinaryBytes;
use serde::{Deserialize, Serialize};

use super::Args;
use super::view::SharedStats;
use crate::backend::BackendArgs;
use crate::{failure, placement};

/// What each link takes beside its buffers: the state of the channel, in round figures.
const BYTES_PER_LINK: u64 = 4 << 10;
const ID_LIMIT: u64 = 1 << 62;
const SINK_TIMEOUT: Duration = Duration::from_secs(2);
/// Time for a disk to recover, or for a consumer to restart.
const REAL_SINK_TIMEOUT: Duration = Duration::from_secs(30);

/// Whether a node's time goes on while it waits for a disk or a consumer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pace {
    RealTime,
    Simulated,
}

/// All that a node needs but the addresses. A parent process hands it to its children.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Settings {
    pub(super) run: Description,
    pub(super) nodes: usize,
    pub(super) journal: Option<PathBuf>,
    /// Builders may add to files of the same run.
    pub(super) resumes: bool,
    #[serde(skip)]
    pub(super) shared_stats: Option<SharedStats>,
}

impl Settings {
    pub(super) fn new(mut run: Description, args: &Args, nodes: usize) -> Result<Self, Failure> {
        if let Some(count) = run.node_count().filter(|count| *count != nodes) {
            return Err(Failure::Usage(match run.sources {
                Some(_) => {
                    format!(
                        "the sources and builders must add up to the run's {nodes} nodes, and make {count}"
                    )
                }
                None => format!("the run is described with {count} nodes, and has {nodes}"),
            }));
        }
        super::merge::source_sizes(&mut run, args, nodes)?;
        let settings = Self {
            run,
            nodes,
            journal: args.journal.clone(),
            resumes: args.data.resume,
            shared_stats: None,
        };
        let (run, config) = (&settings.run, settings.without_addresses());
        config.check().map_err(failure::of_node)?;
        if let Some((first, events)) = run.first_id.zip(run.events)
            && events > ID_LIMIT - first
        {
            return Err(Failure::usage(format_args!(
                "{events} events from id {first} on do not fit: ids are below 2^62"
            )));
        }
        let (rates, builders) = (run.sink_rate.len(), settings.builders().len());
        if rates > builders {
            return Err(Failure::usage(format_args!(
                "--sink-rate has {rates} values, and the run has {builders} builders"
            )));
        }
        let sizes = settings
            .sources()
            .map(|rank| (run.payloads(Some(rank)).0, config.fragment_size_of(rank)));
        let sizes: Vec<_> =
            sizes.filter(|_| run.input.is_none() && run.producers.is_none()).collect();
        if let Some((size, longest)) = sizes
            .into_iter()
            .find(|(size, longest)| size.saturating_add(FragmentHeader::SIZE) > *longest)
        {
            return Err(Failure::usage(format_args!(
                "a mean payload of {size} bytes and its 24-byte header are over the longest \
                 fragment, {longest}; raise --max-fragment or GENERAL.MAX_FRAGMENT_SIZE"
            )));
        }
        Ok(settings)
    }

    pub(super) fn config(&self, addresses: Vec<Address>) -> Config {
        // The command judges the losses of the whole run, and no node its own.
        self.run.config(addresses).sink_timeout(self.sink_timeout()).fail_on_loss(false)
    }

    pub(super) fn without_addresses(&self) -> Config {
        self.config(vec![std::net::SocketAddr::from(([0, 0, 0, 0], 0)).into(); self.nodes])
    }

    pub(super) fn run_number(&self) -> u64 {
        self.run.run_number.unwrap_or(0)
    }

    /// Whether any setting is for certain ranks.
    pub(super) fn names_ranks(&self) -> bool {
        self.run.has_roles()
            || !self.run.node.is_empty()
            || self.run.sink_rate.len() > 1
            || self.run.input.is_some()
    }

    fn sources(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.nodes).filter(|rank| self.run.role(*rank).is_source())
    }

    pub(super) fn builders(&self) -> Vec<usize> {
        (0..self.nodes).filter(|rank| self.run.role(*rank).is_builder()).collect()
    }

    /// The first source of those with the largest fragments.
    pub(super) fn largest_source(&self) -> usize {
        let config = self.without_addresses();
        self.sources().rev().max_by_key(|rank| config.fragment_size_of(*rank)).unwrap_or(0)
    }

    pub(super) fn sink_rate(&self, rank: usize) -> Option<u64> {
        let last = self.run.sink_rate.last()?;
        Some(*self.run.sink_rate.get(self.builders().binary_search(&rank).ok()?).unwrap_or(last))
    }

    /// A sink that is only slow never counts as hung.
    pub(super) fn sink_timeout(&self) -> Duration {
        let slowest = self.run.sink_rate.iter().filter(|rate| **rate > 0).min();
        let block_time = slowest
            .map_or(0, |rate| (self.run.config(Vec::new()).block_events as u64).div_ceil(*rate));
        let margin = if self.run.writes_files() || self.run.publish.is_some() {
            REAL_SINK_TIMEOUT
        } else {
            SINK_TIMEOUT
        };
        self.run.sink_timeout.unwrap_or(margin.saturating_add(Duration::from_secs(block_time)))
    }

    /// With --in-place: how many payloads the ring of a source holds, and their size.
    pub(super) fn payload_ring(&self, rank: usize) -> Option<(usize, usize)> {
        let ring = || (self.credits() + self.builders().len(), self.run.payloads(Some(rank)).0);
        (self.run.in_place == Some(true) && self.run.role(rank).is_source()).then(ring)
    }

    /// Of a producer's ring.
    pub(super) fn ring_size(&self, config: &Config, rank: usize) -> usize {
        self.run.ring_size.unwrap_or_else(|| RingSource::default_size(config, rank))
    }

    fn credits(&self) -> usize {
        self.run.credits.unwrap_or(Config::new(Vec::new()).credits)
    }

    /// The registered memory of a rank.
    fn bytes_of(&self, config: &Config, rank: usize) -> u64 {
        let ring = match self.run.producers.is_some() && self.run.role(rank).is_source() {
            true => self.ring_size(config, rank) as u64,
            false => {
                self.payload_ring(rank).map_or(0, |(payloads, size)| payloads as u64 * size as u64)
            }
        };
        config.bytes_of(rank).saturating_add(ring)
    }

    fn source_sizes(&self) -> BTreeMap<usize, usize> {
        self.run
            .node
            .iter()
            .enumerate()
            .filter_map(|(rank, node)| Some((rank, node.size?)))
            .collect()
    }

    /// What `--check` prints. Unlike the struct, this is a format that users rely on.
    pub(super) fn to_json(&self, addresses: &[Address]) -> serde_json::Value {
        let (run, config, builders, source) =
            (&self.run, self.without_addresses(), self.builders(), self.largest_source());
        let kinds: BTreeMap<_, _> = builders
            .iter()
            .map(|rank| ((run.role(*rank).is_source(), config.fragment_size_of(*rank)), *rank))
            .collect();
        let ((size, std_dev), text) =
            (run.payloads(None), |path: &PathBuf| path.display().to_string());
        serde_json::json!({
            "nodes": self.nodes,
            "sources": self.sources().count(),
            "builders": builders.len(),
            "assign": if config.effective_assignment() == Assignment::ByLoad { "load" } else { "fixed" },
            "bytes_per_builder": kinds.into_values().map(|rank| self.bytes_of(&config, rank)).max(),
            "bytes_per_source": self.bytes_of(&config, source),
            "first_id": config.first_id,
            "source_sizes": self.source_sizes(),
            "sink_rates": run.sink_rate,
            "in_place": run.in_place == Some(true),
            "flush_after_s": config.flush_after.as_secs_f64(),
            "sink_timeout_s": self.sink_timeout().as_secs_f64(),
            "addresses": addresses.iter().map(Address::to_string).collect::<Vec<_>>(),
            "size": size,
            "std_dev": std_dev,
            "rate": run.rate.unwrap_or(0),
            "max_fragment": config.max_fragment_size,
            "block_events": config.block_events,
            "credits": config.credits,
            "checksums": config.checksums,
            "local_shortcut": config.local_shortcut,
            "liveness_s": config.liveness.as_secs_f64(),
            "deadline_s": config.deadline.as_secs_f64(),
            "quorum_timeout_s": config.quorum_timeout.as_secs_f64(),
            "quorum": config.quorum,
            "run_number": self.run_number(),
            "events": run.events,
            "seconds": run.seconds.map(|time| time.as_secs_f64()),
            "sparse": config.sparse,
            "input": run.input.as_ref().map(text),
            "output": run.output.as_ref().map(text),
            "publish": run.publish,
            "producers": run.producers,
            "metrics": run.metrics,
        })
    }

    pub(super) fn journal_of(&self, rank: usize) -> Option<PathBuf> {
        let folder = self.journal.as_ref().filter(|_| self.run.role(rank).is_builder());
        folder.map(|folder| folder.join(format!("node-{rank}.log")))
    }

    /// Queues deep enough for the credits and the frames that need none.
    pub(super) fn transport_options(&self) -> TransportOptions {
        let (options, depth) = (TransportOptions::new(), self.credits() + 4);
        options
            .send_depth(options.send_depth.max(depth))
            .receive_depth(options.receive_depth.max(depth))
            .in_flight(options.in_flight.max(2 * depth * (self.nodes + 1)))
    }

    pub(super) fn open(
        &self,
        backend: &BackendArgs,
        rank: usize,
    ) -> Result<LibfabricTransport, Failure> {
        let tune = |options: Options| {
            let options = options.transport(self.transport_options());
            if self.run.busy_poll == Some(true) { options.for_busy_polling() } else { options }
        };
        backend.or_device(self.run.device(rank)).open_tuned(tune)
    }

    /// Also places this thread, for a node that listens at `address`.
    pub(super) fn open_placed(
        &self,
        backend: &BackendArgs,
        rank: usize,
        address: Option<IpAddr>,
    ) -> Result<LibfabricTransport, Failure> {
        // What was asked for comes first, so that the provider's own queues and threads follow it.
        placement::apply(self.run.placement(rank), rank, None)?;
        let transport = self.open(backend, rank)?;
        placement::apply(self.run.placement(rank), rank, Some((transport.info(), address)))?;
        Ok(transport)
    }

    /// Refuses settings with which the nodes of these ranks need more memory than the host has free.
    pub(super) fn check_memory(&self, ranks: Range<usize>) -> Result<(), Failure> {
        let Some(free) = free_memory() else { return Ok(()) };
        let (config, nodes_here) = (self.without_addresses(), ranks.len());
        let builders = self.builders().len();
        let links = |rank| if self.run.role(rank).is_builder() { self.nodes } else { builders };
        // Ranks of one role and one size need the same.
        let mut by_kind = HashMap::new();
        let each = ranks.map(|rank| {
            let bytes =
                || self.bytes_of(&config, rank).saturating_add(BYTES_PER_LINK * links(rank) as u64);
            *by_kind
                .entry((self.run.role(rank), config.fragment_size_of(rank)))
                .or_insert_with(bytes)
        });
        let (needed, most) = each.fold((0, 0), |(sum, most): (u64, u64), each| {
            (sum.saturating_add(each), most.max(each))
        });
        if needed <= free {
            return Ok(());
        }
        Err(Failure::usage(format_args!(
            "these settings need {} of memory on this host (up to {} for each of {nodes_here}), and \
             it has {} free; lower --credits (CREDITS), --block-events (BULKED_EVENTS) or the \
             number of nodes",
            BinaryBytes(needed),
            BinaryBytes(most),
            BinaryBytes(free)
        )))
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// What the kernel can give without swapping, within the limit of a container.
fn free_memory() -> Option<u64> {
    let meminfo = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let free = line.split_whitespace().next()?.parse::<u64>().ok()? << 10;
    let limit = std::fs::read_to_string("/sys/fs/cgroup/memory.max").ok();
    Some(limit.and_then(|limit| limit.trim().parse().ok()).unwrap_or(u64::MAX).min(free))
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (run, config) = (&self.run, self.without_addresses());
        match run.has_roles() {
            true => write!(
                f,
                "{} and {}, ",
                count(self.sources().count(), "source"),
                count(self.builders().len(), "builder")
            )?,
            false => write!(f, "{}, ", count(self.nodes, "node"))?,
        }
        if config.effective_assignment() == Assignment::ByLoad {
            f.write_str("assigned by load, ")?;
        }
        match (&run.input, &run.producers, run.payloads(None)) {
            (Some(folder), ..) => write!(f, "replaying {folder:?}")?,
            (_, Some(name), _) => write!(f, "fed by producers as {name}")?,
            (.., (size, std_dev)) => write!(f, "payloads of {size} ± {std_dev} bytes")?,
        }
        let Config { max_fragment_size, block_events, credits, .. } = config;
        write!(
            f,
            ", fragments up to {max_fragment_size}, {block_events} to a message, {credits} credits, "
        )?;
        match run.rate.unwrap_or(0) {
            0 => f.write_str("unthrottled")?,
            rate => write!(f, "{rate} events a second")?,
        }
        self.source_sizes()
            .iter()
            .try_for_each(|(rank, size)| write!(f, "; {size} bytes at rank {rank}"))?;
        run.output.iter().try_for_each(|folder| {
            write!(f, "; writing run {} to {folder:?}", self.run_number())
        })?;
        match (&run.publish, run.samples_only) {
            (Some(name), Some(true)) => write!(f, "; samples for `evfab consume --monitor {name}`"),
            (Some(name), _) => {
                write!(f, "; blocks wait for a worker such as `evfab consume {name}`")
            }
            (None, _) => Ok(()),
        }
    }
}
