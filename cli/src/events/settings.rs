//! The settings of a run, from the defaults, the file and the options, in that order.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use evfab_api::{Address, TransportOptions};
use evfab_cluster::Failure;
use evfab_event_builder::lseb::LsebConfig;
use evfab_event_builder::{Assignment, Config, Error, FragmentHeader, Generator, Role};
use evfab_libfabric::Options;
use indicatif::BinaryBytes;
use serde::{Deserialize, Serialize};

use super::Args;
use super::args::Assign;

/// What each link takes beside its buffers: the state of the channel, in round figures.
const BYTES_PER_LINK: u64 = 4 << 10;

/// The length that the messages of a run with roles stay within, unless --block-events is given.
const USUAL_MESSAGE: usize = 1 << 20;
/// The same for a source with a size of its own, which should not shorten the others' for little.
const LARGE_MESSAGE: usize = 64 << 20;
const ID_LIMIT: u64 = 1 << 62;
const SINK_TIMEOUT: Duration = Duration::from_secs(2);

/// All that a node needs but the addresses. A parent process hands it to its children.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Settings {
    pub(super) nodes: usize,
    /// How many nodes only read out. Without it, all read out and build.
    pub(super) sources: Option<usize>,
    by_load: bool,
    pub(super) first_id: u64,
    pub(super) duration: Option<Duration>,
    pub(super) events: Option<u64>,
    pub(super) seed: u64,
    pub(super) run_id: u64,
    pub(super) journal: Option<PathBuf>,
    pub(super) fail_on_loss: bool,
    size: usize,
    /// By rank, where it differs.
    source_sizes: BTreeMap<usize, usize>,
    sink_rates: Vec<u64>,
    in_place: bool,
    flush_after: Duration,
    sink_timeout: Option<Duration>,
    std_dev: usize,
    rate: u64,
    max_fragment: usize,
    pub(super) block_events: usize,
    credits: usize,
    checksums: bool,
    local_shortcut: bool,
    pub(super) busy_poll: bool,
    pub(super) liveness: Duration,
    deadline: Duration,
    pub(super) quorum_timeout: Duration,
    quorum: Option<usize>,
}

impl Settings {
    pub(super) fn new(
        args: &Args,
        file: Option<&LsebConfig>,
        nodes: usize,
    ) -> Result<Self, Failure> {
        let (workload, failures) = (&args.workload, &args.failures);
        let base = file.map_or_else(|| Config::new(Vec::new()), |file| file.config.clone());
        let size = workload.size.or(file.map(|file| file.mean)).unwrap_or(200);
        let std_dev = workload.std_dev.or(file.map(|file| file.std_dev));
        let std_dev = std_dev.unwrap_or(if workload.in_place { 0 } else { size / 10 });
        let fitted = workload.size.filter(|_| file.is_none()).map(|size| longest(size, std_dev));
        let max_fragment = workload.max_fragment.or(fitted).unwrap_or(base.max_fragment_size);
        let block_events = match (args.sources, file) {
            _ if workload.in_place => 1,
            (Some(_), None) => (USUAL_MESSAGE / max_fragment.max(1)).clamp(1, base.block_events),
            _ => base.block_events,
        };
        let fitting = |(_, size): &(usize, usize)| LARGE_MESSAGE / longest(*size, size / 10);
        let block_events = match workload.source_size.iter().map(fitting).min() {
            Some(most) if file.is_none() => most.clamp(1, block_events),
            _ => block_events,
        };
        let by_load =
            args.sources.is_some() || !workload.sink_rate.is_empty() && !args.cluster.lseb;
        let settings = Self {
            nodes,
            sources: args.sources.map(|sources| sources as usize),
            by_load: args.assign.map_or(by_load, |assign| assign == Assign::Load),
            first_id: args.first_id.unwrap_or(0),
            duration: args.seconds,
            events: args.events,
            seed: args.seed.unwrap_or(0),
            run_id: args.cluster.run_id.unwrap_or(0),
            journal: args.journal.clone(),
            fail_on_loss: args.fail_on_loss,
            size,
            source_sizes: workload.source_size.iter().copied().collect(),
            sink_rates: workload.sink_rate.clone(),
            in_place: workload.in_place,
            flush_after: workload.flush_after.unwrap_or(base.flush_after),
            sink_timeout: failures.sink_timeout,
            std_dev,
            rate: workload.rate.or(file.map(|file| file.frequency)).unwrap_or(0),
            max_fragment,
            block_events: workload.block_events.unwrap_or(block_events),
            credits: workload.credits.unwrap_or(base.credits),
            checksums: workload.checksums,
            local_shortcut: !workload.no_local_shortcut,
            busy_poll: workload.busy_poll,
            liveness: failures.liveness.unwrap_or(base.liveness),
            deadline: failures.deadline.unwrap_or(base.deadline),
            quorum_timeout: failures.quorum_timeout.unwrap_or(base.quorum_timeout),
            quorum: failures.quorum,
        };
        if args.nodes_with_roles().is_some_and(|sum| sum != nodes) {
            return Err(Failure::usage(format_args!(
                "--sources and --builders must add up to the run's {nodes} nodes"
            )));
        }
        settings.without_addresses().check().map_err(failure)?;
        if let Some((first, events)) = args.first_id.zip(args.events)
            && events > ID_LIMIT - first
        {
            return Err(Failure::usage(format_args!(
                "{events} events from id {first} on do not fit: ids are below 2^62"
            )));
        }
        if settings.source_sizes.len() < workload.source_size.len() {
            return Err(Failure::usage("--source-size names a rank twice"));
        }
        let (rates, builders) = (settings.sink_rates.len(), settings.builders().len());
        if rates > builders {
            return Err(Failure::usage(format_args!(
                "--sink-rate has {rates} values, and the run has {builders} builders"
            )));
        }
        if size.saturating_add(FragmentHeader::SIZE) > settings.max_fragment {
            return Err(Failure::usage(format_args!(
                "a mean payload of {size} bytes and its 24-byte header are over the longest \
                 fragment, {}; raise --max-fragment or GENERAL.MAX_FRAGMENT_SIZE",
                settings.max_fragment
            )));
        }
        Ok(settings)
    }

    pub(super) fn config(&self, addresses: Vec<Address>) -> Config {
        let mut config = Config::new(addresses)
            .run_id(self.run_id)
            .block_events(self.block_events)
            .max_fragment_size(self.max_fragment)
            .credits(self.credits)
            .checksums(self.checksums)
            .local_shortcut(self.local_shortcut)
            .liveness(self.liveness)
            .deadline(self.deadline)
            .quorum_timeout(self.quorum_timeout);
        config.events = self.events.map(|events| events.saturating_add(self.first_id));
        (config.first_id, config.flush_after) = (self.first_id, self.flush_after);
        config.assignment = Some(if self.by_load { Assignment::ByLoad } else { Assignment::Fixed });
        (config.quorum, config.sink_timeout) = (self.quorum, Some(self.sink_timeout()));
        config.roles = (0..self.nodes).map(|rank| self.role(rank)).collect();
        for rank in self.source_sizes.keys() {
            let (size, std_dev) = self.size_of(*rank);
            config.fragment_sizes.insert(*rank, longest(size, std_dev));
        }
        config
    }

    pub(super) fn role(&self, rank: usize) -> Role {
        match self.sources {
            Some(sources) if rank < sources => Role::Source,
            Some(_) => Role::Builder,
            None => Role::Both,
        }
    }

    /// Whether any setting is for certain ranks.
    pub(super) fn names_ranks(&self) -> bool {
        self.sources.is_some() || !self.source_sizes.is_empty() || self.sink_rates.len() > 1
    }

    pub(super) fn builders(&self) -> Range<usize> {
        self.sources.unwrap_or(0)..self.nodes
    }

    /// The first source of those with the largest fragments.
    pub(super) fn largest_source(&self) -> usize {
        let sources = 0..self.sources.unwrap_or(self.nodes);
        sources.rev().max_by_key(|rank| self.size_of(*rank)).unwrap_or(0)
    }

    /// The mean of a source's payloads, and their standard deviation.
    fn size_of(&self, rank: usize) -> (usize, usize) {
        let own = |size: &usize| (*size, if self.in_place { 0 } else { size / 10 });
        self.source_sizes.get(&rank).map_or((self.size, self.std_dev), own)
    }

    pub(super) fn sink_rate(&self, rank: usize) -> Option<u64> {
        let builder = rank.checked_sub(self.builders().start)?;
        self.sink_rates.get(builder).or(self.sink_rates.last()).copied()
    }

    /// A sink that is only slow never counts as hung.
    fn sink_timeout(&self) -> Duration {
        let slowest = self.sink_rates.iter().filter(|rate| **rate > 0).min();
        let block_time = slowest.map_or(0, |rate| (self.block_events as u64).div_ceil(*rate));
        self.sink_timeout.unwrap_or(SINK_TIMEOUT.saturating_add(Duration::from_secs(block_time)))
    }

    /// How many payloads the ring of a source holds, and their size.
    pub(super) fn ring(&self, rank: usize) -> Option<(usize, usize)> {
        let payloads = self.credits + self.builders().len();
        (self.in_place && self.role(rank).is_source()).then(|| (payloads, self.size_of(rank).0))
    }

    /// The registered memory of a rank.
    fn bytes_of(&self, config: &Config, rank: usize) -> u64 {
        let ring = self.ring(rank).map_or(0, |(payloads, size)| payloads as u64 * size as u64);
        config.bytes_of(rank).saturating_add(ring)
    }

    /// What `--check` prints. Unlike the struct, this is a format that users rely on.
    pub(super) fn to_json(&self, addresses: &[Address]) -> serde_json::Value {
        let (config, source) = (self.without_addresses(), self.largest_source());
        let builder = if self.sources.is_some() { self.builders().start } else { source };
        serde_json::json!({
            "nodes": self.nodes,
            "sources": self.sources.unwrap_or(self.nodes),
            "builders": self.builders().len(),
            "assign": if self.by_load { "load" } else { "fixed" },
            "bytes_per_builder": self.bytes_of(&config, builder),
            "bytes_per_source": self.bytes_of(&config, source),
            "first_id": self.first_id,
            "source_sizes": self.source_sizes,
            "sink_rates": self.sink_rates,
            "in_place": self.in_place,
            "flush_after_s": self.flush_after.as_secs_f64(),
            "sink_timeout_s": self.sink_timeout().as_secs_f64(),
            "addresses": addresses.iter().map(Address::to_string).collect::<Vec<_>>(),
            "size": self.size,
            "std_dev": self.std_dev,
            "rate": self.rate,
            "max_fragment": self.max_fragment,
            "block_events": self.block_events,
            "credits": self.credits,
            "checksums": self.checksums,
            "local_shortcut": self.local_shortcut,
            "liveness_s": self.liveness.as_secs_f64(),
            "deadline_s": self.deadline.as_secs_f64(),
            "quorum_timeout_s": self.quorum_timeout.as_secs_f64(),
            "quorum": self.quorum,
        })
    }

    fn without_addresses(&self) -> Config {
        self.config(vec![std::net::SocketAddr::from(([0, 0, 0, 0], 0)).into(); self.nodes])
    }

    pub(super) fn journal_of(&self, rank: usize) -> Option<PathBuf> {
        let folder = self.journal.as_ref().filter(|_| self.role(rank).is_builder());
        folder.map(|folder| folder.join(format!("node-{rank}.log")))
    }

    pub(super) fn generator(&self, rank: usize) -> Generator {
        let (size, std_dev) = self.size_of(rank);
        let generator = Generator::new(size, std_dev, self.seed ^ (rank as u64) << 32);
        if self.rate == 0 { generator } else { generator.events_per_second(self.rate) }
    }

    /// Queues deep enough for the credits and the frames that need none.
    pub(super) fn transport_options(&self) -> TransportOptions {
        let (options, depth) = (TransportOptions::new(), self.credits + 4);
        options
            .send_depth(options.send_depth.max(depth))
            .receive_depth(options.receive_depth.max(depth))
            .in_flight(options.in_flight.max(2 * depth * (self.nodes + 1)))
    }

    pub(super) fn fabric_options(&self, options: Options) -> Options {
        let options = options.transport(self.transport_options());
        if self.busy_poll { options.for_busy_polling() } else { options }
    }

    /// Refuses settings with which the nodes of these ranks need more memory than the host has free.
    pub(super) fn check_memory(&self, ranks: Range<usize>) -> Result<(), Failure> {
        let Some(free) = free_memory() else { return Ok(()) };
        let (config, nodes_here) = (self.without_addresses(), ranks.len());
        let links =
            |rank| if self.role(rank).is_builder() { self.nodes } else { self.builders().len() };
        // Ranks of one role and one size need the same.
        let mut by_kind = HashMap::new();
        let each = ranks.map(|rank| {
            let bytes =
                || self.bytes_of(&config, rank).saturating_add(BYTES_PER_LINK * links(rank) as u64);
            *by_kind.entry((self.role(rank), self.size_of(rank))).or_insert_with(bytes)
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

fn longest(size: usize, std_dev: usize) -> usize {
    size.saturating_add(std_dev.saturating_mul(3)).saturating_add(FragmentHeader::SIZE)
}

/// Gives an error of the event builder its exit status.
pub(super) fn failure(error: Error) -> Failure {
    match error {
        Error::Transport(error) => error.into(),
        Error::Config(_) | Error::Refused { .. } => Failure::usage(error),
        _ => Failure::run(error),
    }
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
        let Self { nodes, size, std_dev, max_fragment, block_events, credits, .. } = self;
        match self.sources {
            Some(sources) => write!(
                f,
                "{} and {}, ",
                count(sources, "source"),
                count(nodes - sources, "builder")
            )?,
            None => write!(f, "{}, ", count(*nodes, "node"))?,
        }
        if self.by_load {
            f.write_str("assigned by load, ")?;
        }
        write!(
            f,
            "payloads of {size} ± {std_dev} bytes, fragments up to {max_fragment}, \
             {block_events} to a message, {credits} credits, "
        )?;
        match self.rate {
            0 => f.write_str("unthrottled")?,
            rate => write!(f, "{rate} events a second")?,
        }
        self.source_sizes
            .iter()
            .try_for_each(|(rank, size)| write!(f, "; {size} bytes at rank {rank}"))
    }
}
