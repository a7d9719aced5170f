//! The options of `evfab events`.

use std::path::PathBuf;
use std::time::Duration;

use evfab_api::Address;

use crate::option_values;
use crate::ranks::{PairArgs, RankArgs};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// One of LSEB's JSON files; other options override it
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// Start this many nodes on this host [default: 4 on the simulator, else 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65536), conflicts_with_all = ["rank", "ranks", "listen", "connect"])]
    pub(super) nodes: Option<u32>,
    /// End the run after this time, which is virtual on the simulator
    #[arg(long, value_name = "S", value_parser = option_values::seconds, conflicts_with = "events")]
    pub(super) seconds: Option<Duration>,
    /// End the run after this many events, over all nodes
    #[arg(long, value_name = "N")]
    pub(super) events: Option<u64>,
    /// Decides the fragments' lengths, and everything in the simulator [default: the plan's, or 0]
    #[arg(long, value_name = "N")]
    pub(super) seed: Option<u64>,
    /// Check the settings as a run would, print them, and start nothing
    #[arg(long)]
    pub(super) check: bool,
    /// Append a line for each delivered block to DIR/node-RANK.log
    #[arg(long, value_name = "DIR")]
    pub(super) journal: Option<PathBuf>,
    #[command(flatten)]
    pub(super) workload: Box<WorkloadArgs>,
    #[command(flatten)]
    pub(super) failures: Box<FailureArgs>,
    #[command(flatten)]
    pub(super) pair: PairArgs,
    #[command(flatten)]
    pub(super) ranks: RankArgs,
    #[command(flatten)]
    pub(super) cluster: Box<ClusterArgs>,
    /// Be one node of a parent process's run, listening at this address
    #[arg(long, hide = true)]
    pub(super) child_at: Option<Address>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Workload")]
pub(super) struct WorkloadArgs {
    /// Mean bytes in a fragment's payload [default: 200]
    #[arg(long, value_name = "N", value_parser = option_values::bytes)]
    pub(super) size: Option<usize>,
    /// Their standard deviation [default: a tenth of the size]
    #[arg(long, value_name = "N", value_parser = option_values::bytes)]
    pub(super) std_dev: Option<usize>,
    /// The longest fragment, with its 24-byte header [default: 240, or to fit --size]
    #[arg(long, value_name = "N", value_parser = option_values::bytes)]
    pub(super) max_fragment: Option<usize>,
    /// Events whose fragments share a message [default: 600]
    #[arg(long, value_name = "N")]
    pub(super) block_events: Option<usize>,
    /// Messages that a source may have at each builder [default: 20]
    #[arg(long, value_name = "N")]
    pub(super) credits: Option<usize>,
    /// Events a second, or 0 for as many as can be built [default: 0]
    #[arg(long, value_name = "N")]
    pub(super) rate: Option<u64>,
    /// Write every payload, and check it by its CRC-32
    #[arg(long)]
    pub(super) checksums: bool,
    /// Send a node's own share through the network too
    #[arg(long)]
    pub(super) no_local_shortcut: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Failures")]
pub(super) struct FailureArgs {
    /// Silence after which a node counts as dead [default: 3]
    #[arg(long = "peer-timeout", alias = "liveness", value_name = "S", value_parser = option_values::time_limit)]
    pub(super) liveness: Option<Duration>,
    /// How long to wait for a living source that supplies nothing [default: 2]
    #[arg(long = "source-timeout", alias = "deadline", value_name = "S", value_parser = option_values::seconds)]
    pub(super) deadline: Option<Duration>,
    /// How long to wait with too few nodes in reach [default: 60]
    #[arg(long, value_name = "S", value_parser = option_values::time_limit)]
    pub(super) quorum_timeout: Option<Duration>,
    /// The fewest sources with which an event is delivered [default: a majority]
    #[arg(long, value_name = "N")]
    pub(super) quorum: Option<usize>,
    /// A fault plan for the simulator, whose nodes are named node0, node1 and so on
    #[arg(long, value_name = "FILE")]
    pub(super) plan: Option<PathBuf>,
    /// Start a killed process of this host again after this time
    #[arg(long, value_name = "S", value_parser = option_values::seconds)]
    pub(super) restart_after: Option<Duration>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "One node among fixed addresses, with no leader")]
pub(super) struct ClusterArgs {
    /// The address of each rank, in place of the file's ENDPOINTS. --rank or the launcher says which is this node's
    #[arg(long, value_name = "ADDR,...", value_delimiter = ',', conflicts_with_all = ["nodes", "ranks", "listen", "connect"])]
    pub(super) addresses: Vec<Address>,
    /// This node's key in ENDPOINTS [default: the host's name]
    #[arg(long, conflicts_with_all = ["nodes", "rank", "addresses", "listen", "connect"])]
    pub(super) name: Option<String>,
    /// Keeps the nodes of different runs apart
    #[arg(long, value_name = "N")]
    pub(super) run_id: Option<u64>,
    /// Speak LSEB's wire format, to take one node's place in an LSEB run
    #[arg(long, conflicts_with_all = ["nodes", "events", "checksums", "no_local_shortcut", "ranks", "listen", "connect"])]
    pub(super) lseb: bool,
}

impl Args {
    pub(super) fn names_one_node(&self) -> bool {
        let ClusterArgs { name, lseb, addresses, .. } = &*self.cluster;
        let has_rank_alone = self.ranks.rank.is_some() && self.ranks.ranks.is_none();
        has_rank_alone || name.is_some() || *lseb || !addresses.is_empty()
    }
}
