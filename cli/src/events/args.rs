//! The options of `evfab events`.

use std::path::PathBuf;
use std::time::Duration;

use evfab_api::Address;

use crate::option_values;
use crate::placement::PlacementArgs;
use crate::ranks::{PairArgs, RankArgs};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A run description in TOML; other options override it
    #[arg(long, value_name = "FILE", conflicts_with_all = ["config", "lseb"])]
    pub(super) run: Option<PathBuf>,
    /// The number of the run, which names its files [default: 0]
    #[arg(long, value_name = "N", conflicts_with = "lseb")]
    pub(super) run_number: Option<u64>,
    /// One of LSEB's JSON files; other options override it
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// Start this many nodes that both read out and build, on this host [default: 4 on the simulator, else 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65536), conflicts_with_all = ["rank", "ranks", "listen", "connect"])]
    pub(super) nodes: Option<u32>,
    /// This many nodes only read out, and have the first ranks
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..65536), conflicts_with_all = ["nodes", "lseb"])]
    pub(super) sources: Option<u32>,
    /// This many nodes only build. All start on this host, unless they have addresses or a launcher
    #[arg(long, value_name = "M", value_parser = clap::value_parser!(u32).range(1..65536), conflicts_with_all = ["nodes", "lseb"])]
    pub(super) builders: Option<u32>,
    /// How a block gets its builder [default: load with --sources, --sink-rate, --output or --publish, else fixed]
    #[arg(long, value_name = "HOW", conflicts_with = "lseb")]
    pub(super) assign: Option<Assign>,
    /// End the run after this time, which is virtual on the simulator
    #[arg(long, value_name = "S", value_parser = option_values::seconds, conflicts_with = "events")]
    pub(super) seconds: Option<Duration>,
    /// End the run after this many events, over all nodes
    #[arg(long, value_name = "N")]
    pub(super) events: Option<u64>,
    /// The id of the first event [default: 0]
    #[arg(long, value_name = "N", conflicts_with = "lseb")]
    pub(super) first_id: Option<u64>,
    /// Exit with status 1 unless every event was built whole
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    pub(super) fail_on_loss: Option<bool>,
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
    pub(super) data: Box<DataArgs>,
    #[command(flatten)]
    pub(super) placement: PlacementArgs,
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

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Assign {
    /// To a builder that has room
    Load,
    /// To the builders in turn
    Fixed,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Workload")]
pub(super) struct WorkloadArgs {
    /// Mean bytes in a fragment's payload [default: 200]
    #[arg(long, value_name = "N", value_parser = option_values::bytes)]
    pub(super) size: Option<usize>,
    /// The mean for one source; may be repeated
    #[arg(long, value_name = "RANK=BYTES", value_parser = source_size, conflicts_with = "lseb")]
    pub(super) source_size: Vec<(usize, usize)>,
    /// Their standard deviation [default: a tenth of the size]
    #[arg(long, value_name = "N", value_parser = option_values::bytes)]
    pub(super) std_dev: Option<usize>,
    /// The longest fragment, with its 24-byte header [default: 240, or to fit --size]
    #[arg(long, value_name = "N", value_parser = option_values::bytes)]
    pub(super) max_fragment: Option<usize>,
    /// Events whose fragments share a message [default: 600, or with --sources what fits 1 MiB]
    #[arg(long, value_name = "N")]
    pub(super) block_events: Option<usize>,
    /// How many ids a block covers: with time stamps as ids, the length of a time slice [default: --block-events]
    #[arg(long, value_name = "N", conflicts_with = "lseb")]
    pub(super) block_span: Option<u64>,
    /// Messages that a source may have at each builder [default: 20]
    #[arg(long, value_name = "N")]
    pub(super) credits: Option<usize>,
    /// Events a second, or 0 for as many as can be built [default: 0]
    #[arg(long, value_name = "N")]
    pub(super) rate: Option<u64>,
    /// Events a second that each builder's sink takes. The last value repeats, and 0 hangs [default: no limit]
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', value_parser = sink_rate)]
    pub(super) sink_rate: Vec<u64>,
    /// How long a fragment waits for its block to fill [default: 0.1]
    #[arg(long, value_name = "S", value_parser = option_values::seconds, conflicts_with = "lseb")]
    pub(super) flush_after: Option<Duration>,
    /// Send each payload from a registered ring with no copy, as a message of its own
    #[arg(long, conflicts_with_all = ["rate", "std_dev", "block_events", "config", "lseb"])]
    pub(super) in_place: bool,
    /// Write every payload, and check it by its CRC-32
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    pub(super) checksums: Option<bool>,
    /// Send a node's own share through the network too
    #[arg(long)]
    pub(super) no_local_shortcut: bool,
    /// Poll without ever sleeping, which takes a core for each node. The simulator ignores it
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    pub(super) busy_poll: Option<bool>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Data and metrics")]
pub(super) struct DataArgs {
    /// Write the built events to run files in this folder
    #[arg(long, value_name = "DIR")]
    pub(super) output: Option<PathBuf>,
    /// Start a new file before one passes this size [default: 1GiB]
    #[arg(long, value_name = "BYTES", value_parser = option_values::bytes)]
    pub(super) file_size: Option<usize>,
    /// Text to store in each file
    #[arg(long, value_name = "TEXT")]
    pub(super) notes: Option<String>,
    /// Add files to a run that has some, as a builder must after a restart
    #[arg(long)]
    pub(super) resume: bool,
    /// Read each source's fragments from these run files
    #[arg(long, value_name = "DIR", conflicts_with_all = ["in_place", "producers", "lseb"])]
    pub(super) input: Option<PathBuf>,
    /// Which run to replay, if the folder has several
    #[arg(long, value_name = "N")]
    pub(super) input_run: Option<u64>,
    /// Hand the blocks to consumer processes, which know the builders by this name
    #[arg(long, value_name = "NAME", value_parser = option_values::name, conflicts_with = "lseb")]
    pub(super) publish: Option<String>,
    /// With --publish: serve only monitors, and wait for no worker
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    pub(super) samples_only: Option<bool>,
    /// Take each source's fragments from a producer process, which knows the sources by this name
    #[arg(long, value_name = "NAME", value_parser = option_values::name, conflicts_with_all = ["in_place", "lseb"])]
    pub(super) producers: Option<String>,
    /// The size of each producer's ring [default: room for all messages in flight]
    #[arg(long, value_name = "BYTES", value_parser = option_values::bytes)]
    pub(super) ring_size: Option<usize>,
    /// Serve metrics for Prometheus at http://ADDR/metrics
    #[arg(long, value_name = "ADDR")]
    pub(super) metrics: Option<Address>,
    /// Serve the final metrics for this long after the summary
    #[arg(long, value_name = "S", value_parser = option_values::seconds)]
    pub(super) linger: Option<Duration>,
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
    /// How long a sink may hang before its builder leaves the run [default: 2 beyond a block's time, or 30 with --output or --publish]
    #[arg(long, value_name = "S", value_parser = option_values::seconds)]
    pub(super) sink_timeout: Option<Duration>,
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
    /// This node's name in the run description, or its key in ENDPOINTS [default: the host's name]
    #[arg(long, conflicts_with_all = ["nodes", "rank", "addresses", "listen", "connect"])]
    pub(super) name: Option<String>,
    /// Keeps the nodes of different runs apart
    #[arg(long, value_name = "N")]
    pub(super) run_id: Option<u64>,
    /// Speak LSEB's wire format, to take one node's place in an LSEB run
    #[arg(long, conflicts_with_all = ["nodes", "events", "checksums", "no_local_shortcut", "ranks", "listen", "connect"])]
    pub(super) lseb: bool,
}

fn source_size(text: &str) -> Result<(usize, usize), String> {
    let (rank, size) = text.split_once('=').ok_or("give a rank and a size, as in 0=48KiB")?;
    let rank = rank.trim().parse().map_err(|_| "give the source's rank before the =")?;
    Ok((rank, option_values::bytes(size)?))
}

fn sink_rate(text: &str) -> Result<u64, String> {
    text.trim().parse().map_err(|_| "give whole numbers of events a second, as in 5000,500".into())
}

impl Args {
    pub(super) fn names_one_node(&self) -> bool {
        let ClusterArgs { name, lseb, addresses, .. } = &*self.cluster;
        let has_rank_alone = self.ranks.rank.is_some() && self.ranks.ranks.is_none();
        has_rank_alone || name.is_some() || *lseb || !addresses.is_empty()
    }
}
