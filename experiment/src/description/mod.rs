//! A whole run in one TOML file, which every node reads.
//!
//! The keys are the options of `evfab events`. The manual's page on describing a run lists them.
//!
//! ```
//! use evfab::experiment::description::Description;
//!
//! let run: Description = r#"
//!     size = "4KiB"
//!
//!     [[node]]
//!     address = "readout1:7000"
//!     role = "source"
//!
//!     [[node]]
//!     address = "builder1:7000"
//!     role = "builder"
//! "#
//! .parse()?;
//! let config = run.config(run.addresses());
//! assert!(config.role(1).is_builder() && config.max_fragment_size > 4096);
//!
//! let error = "credit = 4".parse::<Description>().unwrap_err();
//! assert_eq!(error.to_string(), r#"line 1: there is no key "credit"; did you mean credits?"#);
//! # Ok::<(), evfab::experiment::Error>(())
//! ```

mod derived;
mod keys;
mod table;
pub mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use evfab_event_builder::{Assignment, Role};
use serde::{Deserialize, Serialize};

use crate::placement::Cores;

/// A run as its file describes it. Each field has the name of its key, and is `None` if that is absent.
///
/// Its serde form is for passing it between processes of one release, and is no stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Description {
    /// `sim`, or a libfabric provider.
    pub backend: Option<String>,
    /// The adapter, interface or local IP address.
    pub device: Option<String>,
    /// The class of service, such as `dscp:26`.
    pub traffic_class: Option<String>,
    /// Whether nodes poll without ever sleeping.
    pub busy_poll: Option<bool>,
    /// The cores of each node.
    pub cores: Option<Cores>,
    /// The NUMA node of each node's memory.
    pub numa_node: Option<usize>,

    /// How many nodes there are that both read out and build.
    pub nodes: Option<usize>,
    /// How many nodes only read out. They have the first ranks.
    pub sources: Option<usize>,
    /// How many nodes only build.
    pub builders: Option<usize>,
    /// The `[[node]]` tables, by rank.
    pub node: Vec<NodeDescription>,
    /// How a block gets its builder.
    pub assign: Option<Assignment>,

    /// The number of the run, which names its files.
    pub run_number: Option<u64>,
    /// Keeps unrelated sets of nodes apart.
    pub run_id: Option<u64>,
    /// The run ends after this time.
    pub seconds: Option<Duration>,
    /// The run ends after this many ids.
    pub events: Option<u64>,
    /// The id of the first event.
    pub first_id: Option<u64>,
    /// Whether a loss makes the run a failure.
    pub fail_on_loss: Option<bool>,

    /// The mean of the payloads.
    pub size: Option<usize>,
    /// Their standard deviation.
    pub std_dev: Option<usize>,
    /// The longest fragment, with its header.
    pub max_fragment: Option<usize>,
    /// The most events whose fragments share a message.
    pub block_events: Option<usize>,
    /// How many ids a block covers.
    pub block_span: Option<u64>,
    /// Messages that a source may have at each builder.
    pub credits: Option<usize>,
    /// How long a fragment waits for its block to fill.
    pub flush_after: Option<Duration>,
    /// Whether payloads have checksums on their way.
    pub checksums: Option<bool>,
    /// Whether a node's own share skips the network.
    pub local_shortcut: Option<bool>,

    /// Silence after which a node counts as dead.
    pub peer_timeout: Option<Duration>,
    /// How long a builder waits for a living source that supplies nothing.
    pub source_timeout: Option<Duration>,
    /// How long a node waits with too few others in reach.
    pub quorum_timeout: Option<Duration>,
    /// How long a sink may hang.
    pub sink_timeout: Option<Duration>,
    /// The fewest sources of a delivered event.
    pub quorum: Option<usize>,
    /// The pause before a killed process is started again.
    pub restart_after: Option<Duration>,

    /// Decides made-up fragments, and everything in the simulator.
    pub seed: Option<u64>,
    /// Events a second that are made up or replayed, or 0 for no limit.
    pub rate: Option<u64>,
    /// Whether made-up payloads are sent from a ring, each as a message of its own.
    pub in_place: Option<bool>,
    /// The run files to replay.
    pub input: Option<PathBuf>,
    /// Which of their runs.
    pub input_run: Option<u64>,
    /// The name under which sources take fragments from producers.
    pub producers: Option<String>,
    /// The size of each producer's ring.
    pub ring_size: Option<usize>,

    /// Events a second that each builder's sink takes. The last value repeats, and 0 hangs.
    pub sink_rate: Vec<u64>,
    /// The folder for run files.
    pub output: Option<PathBuf>,
    /// The size at which the next file begins.
    pub file_size: Option<usize>,
    /// Text to store in each file.
    pub notes: Option<String>,
    /// The name under which builders hand blocks to consumers.
    pub publish: Option<String>,
    /// Whether they serve only monitors.
    pub samples_only: Option<bool>,
    /// Where the metrics are served, as a host and a port.
    pub metrics: Option<String>,

    #[serde(skip)]
    lines: BTreeMap<&'static str, usize>,
}

/// One `[[node]]` table. What it leaves out comes from the [`Description`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeDescription {
    /// The name by which it finds its rank; as a rule, its host's.
    pub name: Option<String>,
    /// Where it listens, as a host and a port.
    pub address: Option<String>,
    /// What it does.
    pub role: Option<Role>,
    /// The mean of its payloads, with a tenth as the deviation.
    pub size: Option<usize>,
    /// Its longest fragment, with the header.
    pub max_fragment: Option<usize>,
    /// Whether events are whole without it.
    pub sparse: Option<bool>,
    /// Its adapter, interface or local IP address.
    pub device: Option<String>,
    /// Its cores.
    pub cores: Option<Cores>,
    /// The NUMA node of its memory.
    pub numa_node: Option<usize>,
    /// Its folder for run files.
    pub output: Option<PathBuf>,
}
