//! The settings of a run, from the defaults, the file and the options, in that order.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use evfab_api::{Address, TransportOptions};
use evfab_cluster::Failure;
use evfab_event_builder::lseb::LsebConfig;
use evfab_event_builder::{Config, Error, FragmentHeader, Generator};
use indicatif::BinaryBytes;
use serde::{Deserialize, Serialize};

use super::Args;

/// What each link takes beside its buffers: the state of the channel, in round figures.
const BYTES_PER_LINK: u64 = 4 << 10;

/// All that a node needs but the addresses. A parent process hands it to its children.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Settings {
    pub(super) nodes: usize,
    pub(super) duration: Option<Duration>,
    pub(super) events: Option<u64>,
    pub(super) seed: u64,
    pub(super) run_id: u64,
    pub(super) journal: Option<PathBuf>,
    size: usize,
    std_dev: usize,
    rate: u64,
    max_fragment: usize,
    pub(super) block_events: usize,
    credits: usize,
    checksums: bool,
    local_shortcut: bool,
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
        let std_dev = workload.std_dev.or(file.map(|file| file.std_dev)).unwrap_or(size / 10);
        let fitted = workload.size.filter(|_| file.is_none()).map(|size| {
            size.saturating_add(std_dev.saturating_mul(3)).saturating_add(FragmentHeader::SIZE)
        });
        let settings = Self {
            nodes,
            duration: args.seconds,
            events: args.events,
            seed: args.seed.unwrap_or(0),
            run_id: args.cluster.run_id.unwrap_or(0),
            journal: args.journal.clone(),
            size,
            std_dev,
            rate: workload.rate.or(file.map(|file| file.frequency)).unwrap_or(0),
            max_fragment: workload.max_fragment.or(fitted).unwrap_or(base.max_fragment_size),
            block_events: workload.block_events.unwrap_or(base.block_events),
            credits: workload.credits.unwrap_or(base.credits),
            checksums: workload.checksums,
            local_shortcut: !workload.no_local_shortcut,
            liveness: failures.liveness.unwrap_or(base.liveness),
            deadline: failures.deadline.unwrap_or(base.deadline),
            quorum_timeout: failures.quorum_timeout.unwrap_or(base.quorum_timeout),
            quorum: failures.quorum,
        };
        settings.without_addresses().check().map_err(failure)?;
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
        (config.events, config.quorum) = (self.events, self.quorum);
        config
    }

    /// What `--check` prints. Unlike the struct, this is a format that users rely on.
    pub(super) fn to_json(&self, addresses: &[Address]) -> serde_json::Value {
        serde_json::json!({
            "nodes": self.nodes,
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
        self.journal.as_ref().map(|folder| folder.join(format!("node-{rank}.log")))
    }

    pub(super) fn generator(&self, rank: usize) -> Generator {
        let generator = Generator::new(self.size, self.std_dev, self.seed ^ (rank as u64) << 32);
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

    /// Refuses settings with which `nodes_here` nodes need more memory than the host has free.
    pub(super) fn check_memory(&self, nodes_here: usize) -> Result<(), Failure> {
        let each = self.without_addresses().bytes_per_node() + BYTES_PER_LINK * self.nodes as u64;
        let needed = each.saturating_mul(nodes_here as u64);
        match free_memory().filter(|free| needed > *free) {
            Some(free) => Err(Failure::usage(format_args!(
                "these settings need {} of memory on this host ({} for each of {nodes_here}), and \
                 it has {} free; lower --credits (CREDITS), --block-events (BULKED_EVENTS) or the \
                 number of nodes",
                BinaryBytes(needed),
                BinaryBytes(each),
                BinaryBytes(free)
            ))),
            None => Ok(()),
        }
    }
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
        write!(
            f,
            "{nodes} nodes, payloads of {size} ± {std_dev} bytes, fragments up to {max_fragment}, \
             {block_events} to a message, {credits} credits, "
        )?;
        match self.rate {
            0 => f.write_str("unthrottled"),
            rate => write!(f, "{rate} events a second"),
        }
    }
}
