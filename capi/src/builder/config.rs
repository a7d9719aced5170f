//! The settings of a run.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use evfab_event_builder::mesh::MeshOptions;
use evfab_event_builder::{Assignment, Config, Role};
use evfab_experiment::description::Description;

use crate::boundary::{self, create, duration, given, need, value};
use crate::error::{Result, evfab_status, invalid};

/// The rank reads out a source. A rank with no role flag does both.
pub const EVFAB_RANK_SOURCE: u64 = 1;
/// The rank builds events for a sink.
pub const EVFAB_RANK_BUILDER: u64 = 2;
/// Events are whole without a fragment of this source.
pub const EVFAB_RANK_SPARSE: u64 = 4;

/// Sources add a CRC-32 of each payload, and builders check it.
pub const EVFAB_RUN_CHECKSUMS: u64 = 1;
/// A run in which this node saw a loss ends with EVFAB_LOST.
pub const EVFAB_RUN_FAIL_ON_LOSS: u64 = 2;
/// Each block goes to the builder whose turn it is, and not to one that has room.
pub const EVFAB_RUN_FIXED_ASSIGNMENT: u64 = 4;

/// One node of a run.
#[repr(C)]
#[derive(Debug)]
pub struct evfab_rank {
    /// Where it listens, as "host:port".
    pub address: *const c_char,
    /// EVFAB_RANK_ flags.
    pub flags: u64,
    /// Its longest fragment with the 24-byte header, or 0 for the run's.
    pub max_fragment_size: usize,
}

/// The settings of a run, the same on every node. The manual's page on event building explains them.
#[repr(C)]
#[derive(Debug, Default)]
pub struct evfab_run_options {
    /// Set by EVFAB_INIT.
    pub struct_size: usize,
    /// The nodes, by rank.
    pub ranks: *const evfab_rank,
    /// How many they are.
    pub rank_count: usize,
    /// Nodes with different values refuse each other.
    pub run_id: u64,
    /// The lowest id of a run.
    pub first_id: u64,
    /// The run ends before this id. By default it ends when the sources do, or when it is stopped.
    pub end_id: u64,
    /// The most events whose fragments share one message. Default 600.
    pub block_events: usize,
    /// How many ids a block covers. Default: as many as `block_events`.
    pub block_span: u64,
    /// The longest fragment, with its 24-byte header. Default 240.
    pub max_fragment_size: usize,
    /// Messages that one source may have at one builder or on the way. Default 20.
    pub credits: usize,
    /// The fewest sources with which an event is still delivered. Default: a majority, which two sources
    /// take in turns, so that one alone delivers every second block. With 1 it delivers all.
    pub quorum: usize,
    /// How long a fragment waits for its block to fill. Default 100 ms.
    pub flush_after_ns: u64,
    /// Silence after which a node counts as dead. Default 3 s.
    pub peer_timeout_ns: u64,
    /// How long a builder waits for a living source that supplies nothing. Default 2 s.
    pub source_timeout_ns: u64,
    /// How long a node waits with too few others in reach. Default 60 s.
    pub quorum_timeout_ns: u64,
    /// How long a sink may refuse a block before its builder leaves the run. Default: for ever.
    pub sink_timeout_ns: u64,
    /// EVFAB_RUN_ flags.
    pub flags: u64,
}

/// Checked settings of a run. Several threads can use it at a time.
#[derive(Debug)]
pub struct evfab_config {
    pub(super) config: Config,
    description: Option<Description>,
}

impl evfab_config {
    pub(super) fn new(config: Config, description: Option<Description>) -> Result<Self> {
        config.check()?;
        Ok(Self { config, description })
    }

    fn described(description: Description) -> Result<Self> {
        if description.addresses().is_empty() {
            return Err(invalid("the description gives no addresses")
                .advise("Give each node a [[node]] table with one"));
        }
        Self::new(description.config(description.addresses()), Some(description))
    }
}

fn role(flags: u64) -> Role {
    match flags & (EVFAB_RANK_SOURCE | EVFAB_RANK_BUILDER) {
        EVFAB_RANK_SOURCE => Role::Source,
        EVFAB_RANK_BUILDER => Role::Builder,
        _ => Role::Both,
    }
}

fn apply(options: &evfab_run_options, mut config: Config) -> Config {
    let time = |nanos| given(nanos).map(duration);
    (config.run_id, config.first_id, config.events) =
        (options.run_id, options.first_id, given(options.end_id));
    config.block_events = given(options.block_events).unwrap_or(config.block_events);
    config.block_span = given(options.block_span);
    config.max_fragment_size = given(options.max_fragment_size).unwrap_or(config.max_fragment_size);
    config.credits = given(options.credits).unwrap_or(config.credits);
    config.quorum = given(options.quorum);
    config.flush_after = time(options.flush_after_ns).unwrap_or(config.flush_after);
    config.liveness = time(options.peer_timeout_ns).unwrap_or(config.liveness);
    config.deadline = time(options.source_timeout_ns).unwrap_or(config.deadline);
    config.quorum_timeout = time(options.quorum_timeout_ns).unwrap_or(config.quorum_timeout);
    config.sink_timeout = time(options.sink_timeout_ns);
    config.checksums = options.flags & EVFAB_RUN_CHECKSUMS != 0;
    config.fail_on_loss = options.flags & EVFAB_RUN_FAIL_ON_LOSS != 0;
    config.assignment =
        (options.flags & EVFAB_RUN_FIXED_ASSIGNMENT != 0).then_some(Assignment::Fixed);
    config
}

/// Checks the settings, and gives them for evfab_config_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_config_new(
    options: *const evfab_run_options,
    out: Option<&mut MaybeUninit<*mut evfab_config>>,
) -> evfab_status {
    create(out, || {
        // SAFETY: the header's terms.
        let options = unsafe { boundary::read_struct(options) }?;
        boundary::check_flags(
            options.flags,
            EVFAB_RUN_CHECKSUMS | EVFAB_RUN_FAIL_ON_LOSS | EVFAB_RUN_FIXED_ASSIGNMENT,
        )?;
        if options.rank_count > MeshOptions::MAX_RANKS {
            return Err(invalid(format!(
                "{} nodes: a run has 1 to {}",
                options.rank_count,
                MeshOptions::MAX_RANKS
            )));
        }
        // SAFETY: the header's terms.
        let ranks = unsafe { boundary::array(options.ranks, options.rank_count, "ranks") }?;
        let mut config = apply(&options, Config::new(Vec::new()));
        for (number, rank) in ranks.iter().enumerate() {
            boundary::check_flags(
                rank.flags,
                EVFAB_RANK_SOURCE | EVFAB_RANK_BUILDER | EVFAB_RANK_SPARSE,
            )?;
            // SAFETY: the header's terms.
            config.addresses.push(unsafe { boundary::text(rank.address, "address") }?.parse()?);
            config.fragment_sizes.extend(given(rank.max_fragment_size).map(|size| (number, size)));
            config.sparse.extend((rank.flags & EVFAB_RANK_SPARSE != 0).then_some(number));
        }
        if ranks.iter().any(|rank| role(rank.flags) != Role::Both) {
            config.roles = ranks.iter().map(|rank| role(rank.flags)).collect();
        }
        evfab_config::new(config, None)
    })
}

/// Reads the TOML file that describes a run, and gives its settings for evfab_config_free. Your program can
/// then be one node of a run whose others are `evfab events --run FILE`. The keys for backends, sources
/// and sinks are left to you.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_config_load(
    path: *const c_char,
    out: Option<&mut MaybeUninit<*mut evfab_config>>,
) -> evfab_status {
    create(out, || {
        // SAFETY: the header's terms.
        evfab_config::described(Description::read(unsafe { boundary::path(path, "path") }?)?)
    })
}

/// Like evfab_config_load, for the text of such a file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_config_parse(
    text: *const c_char,
    out: Option<&mut MaybeUninit<*mut evfab_config>>,
) -> evfab_status {
    // SAFETY: the header's terms.
    create(out, || evfab_config::described(unsafe { boundary::text(text, "text") }?.parse()?))
}

/// How many nodes the run has.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_config_rank_count(config: Option<&evfab_config>) -> usize {
    value(|| Ok(need(config, "config")?.config.addresses.len()))
}

/// The EVFAB_RANK_ flags of a rank, with both roles set if it has both; 0 if there is no such rank.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_config_rank_flags(config: Option<&evfab_config>, rank: usize) -> u64 {
    value(|| {
        let config = &need(config, "config")?.config;
        let role = (rank < config.addresses.len()).then(|| config.role(rank));
        let has = [
            role.is_some_and(Role::is_source),
            role.is_some_and(Role::is_builder),
            config.sparse.contains(&rank),
        ];
        Ok([EVFAB_RANK_SOURCE, EVFAB_RANK_BUILDER, EVFAB_RANK_SPARSE]
            .iter()
            .zip(has)
            .map(|(flag, has)| flag * u64::from(has))
            .sum())
    })
}

/// The rank of the node that has this `name` in the description.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_config_rank_named(
    config: Option<&evfab_config>,
    name: *const c_char,
    out: Option<&mut MaybeUninit<usize>>,
) -> evfab_status {
    boundary::write(out, || {
        // SAFETY: the header's terms.
        let name = unsafe { boundary::text(name, "name") }?;
        let rank = need(config, "config")?.description.as_ref().and_then(|it| it.rank_named(name));
        rank.ok_or_else(|| invalid(format!("the run has no node named {name:?}")))
    })
}

/// Frees the settings. What was made with them does not need them.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_config_free(config: Option<Box<evfab_config>>) {
    boundary::free(config);
}
