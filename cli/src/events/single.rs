//! This process as one node of a run across hosts.

use evfab_api::{Address, Transport};
use evfab_event_builder::lseb::{LsebConfig, LsebNode};
use evfab_event_builder::{Drive, Node};

use super::Outcome;
use super::args::Args;
use super::life::{Journal, Life};
use super::settings::Settings;
use super::view::Board;
use crate::backend::BackendArgs;
use crate::cluster::Launch;
use crate::failure::Failure;
use crate::interrupt::Interrupt;

/// The rank that was given, or that of the given name, or of this host's name, or else the launcher's.
pub(super) fn find_rank(
    args: &Args,
    file: Option<&LsebConfig>,
    nodes: usize,
) -> Result<usize, Failure> {
    if nodes == 0 {
        return Err(Failure::usage(
            "give the nodes' addresses: --addresses, or ENDPOINTS in --config",
        ));
    }
    let file = file.filter(|_| args.cluster.addresses.is_empty());
    let host = || std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let name = args.cluster.name.clone().unwrap_or_else(host);
    let named = file.and_then(|file| file.names.iter().position(|known| known == name.trim()));
    let launch =
        Launch::of_this_process().filter(|_| args.cluster.name.is_none() && !args.ranks.alone);
    match (args.ranks.rank.or(named).or(launch.map(|launch| launch.rank)), file) {
        (Some(rank), _) if rank < nodes => Ok(rank),
        (Some(rank), _) => {
            Err(Failure::Usage(format!("--rank {rank}: the ranks are 0 to {}", nodes - 1)))
        }
        (None, None) => {
            Err(Failure::usage("say with --rank which of the addresses is this node's"))
        }
        (None, Some(_)) => Err(Failure::usage(format_args!(
            "ENDPOINTS has no node {:?}; give --name or --rank, or --nodes to start all here",
            name.trim()
        ))),
    }
}

pub(super) fn run(
    settings: &Settings,
    addresses: Vec<Address>,
    rank: usize,
    speaks_lseb: bool,
    backend: &BackendArgs,
) -> Result<Outcome, Failure> {
    let transport = backend.open_fabric(settings.transport_options())?;
    let (config, source) = (settings.config(addresses), settings.generator(rank));
    let journal = Journal::open(settings, rank)?;
    if speaks_lseb {
        watch(LsebNode::new(transport, &config, rank, source, journal.clone())?, journal, settings)
    } else {
        watch(Node::new(transport, &config, rank, source, journal.clone())?, journal, settings)
    }
}

fn watch(node: impl Drive, journal: Journal, settings: &Settings) -> Result<Outcome, Failure> {
    let interrupt = Interrupt::watch(node.transport().waker())?;
    let mut board = Board::new(&node.transport().info().backend, settings.nodes, 1);
    let result = Life::new(node, journal, settings).run(
        || interrupt.has_come(),
        |report| {
            board.current[0] = report;
            board.refresh();
            Ok(())
        },
    );
    Ok(Outcome { summary: board.close(), failure: result.err() })
}
