//! Where a run's nodes are, and which of them this process is.

use std::ops::Range;

use evfab_api::Address;
use evfab_cluster::{Failure, Launch, Membership};
use evfab_event_builder::lseb::LsebConfig;
use evfab_experiment::description::Description;
use evfab_sim::Profile;

use super::Args;
use crate::backend::Backend;

const MOST_PROCESSES: usize = 256;

pub(super) enum Place {
    Simulator(Option<Profile>),
    Processes,
    OneNode { rank: usize, addresses: Vec<Address> },
    Ranks(Box<Membership>),
}

pub(super) fn listed_addresses(
    args: &Args,
    lseb: Option<&LsebConfig>,
    run: &Description,
) -> Vec<Address> {
    match lseb {
        _ if !args.cluster.addresses.is_empty() => args.cluster.addresses.clone(),
        Some(file) => file.config.addresses.clone(),
        None => run.addresses(),
    }
}

impl Place {
    /// Also returns the number of nodes in the run.
    pub(super) fn find(
        args: &Args,
        lseb: Option<&LsebConfig>,
        run: &Description,
        backend: Option<&Backend>,
    ) -> Result<(Self, usize), Failure> {
        // A description's addresses are for a run across hosts.
        let is_all_here = args.ranks.alone && args.run.is_some() && !args.names_one_node();
        let listed = if is_all_here { Vec::new() } else { listed_addresses(args, lseb, run) };
        let count = run.node_count();
        let simulated = count.or(Some(listed.len()).filter(|nodes| *nodes > 0)).unwrap_or(4);
        // Under a launcher, a file's addresses stay in force.
        let is_by_hand = args.pair.is_given() || args.ranks.ranks.is_some();
        let has_launcher = !matches!(Launch::of_this_process(), Ok(None));
        let is_launched = !is_by_hand && args.nodes.is_none() && !args.ranks.alone && has_launcher;
        let names_one = args.names_one_node() || is_launched && !listed.is_empty();
        if !names_one
            && args.nodes.is_none()
            && let Some(membership) = args.ranks.membership(&args.pair)?
        {
            let ranks = membership.ranks;
            return Ok((Self::Ranks(Box::new(membership)), ranks));
        }
        Ok(match backend {
            Some(Backend::Sim(_)) if names_one => {
                return Err(Failure::usage(
                    "the simulator runs all nodes; one node alone needs a real --backend",
                ));
            }
            Some(Backend::Sim(profile)) => (Self::Simulator(Some(*profile)), simulated),
            None if !names_one => (Self::Simulator(None), simulated),
            _ if !names_one && (args.nodes.is_some() || listed.is_empty()) => {
                if count > Some(MOST_PROCESSES) {
                    return Err(Failure::Usage(format!(
                        "at most {MOST_PROCESSES} processes start on one host"
                    )));
                }
                (Self::Processes, count.unwrap_or(2))
            }
            _ => {
                let (rank, nodes) = (find_rank(args, lseb, run, listed.len())?, listed.len());
                (Self::OneNode { rank, addresses: listed }, nodes)
            }
        })
    }

    pub(super) fn ranks_here(&self, nodes: usize) -> Range<usize> {
        match self {
            Self::OneNode { rank, .. } => *rank..rank + 1,
            Self::Ranks(membership) => membership.rank..membership.rank + 1,
            Self::Simulator(_) | Self::Processes => 0..nodes,
        }
    }
}

/// The one node whose name, or the host in whose address, is this host's name with or without its domain.
pub(crate) fn rank_of_this_host(run: &Description) -> Option<usize> {
    let (host, addresses) = (evfab_cluster::host_name(), run.addresses());
    let is_here = |name: &str| {
        name.split('.')
            .next()
            .zip(host.split('.').next())
            .is_some_and(|(a, b)| a.eq_ignore_ascii_case(b))
    };
    let mut ranks = (0..run.node.len()).filter(|rank| {
        run.node[*rank].name.as_deref().is_some_and(is_here)
            || addresses.get(*rank).and_then(Address::host_name).is_some_and(is_here)
    });
    ranks.next().filter(|_| ranks.next().is_none())
}

/// The rank that was given, or that of the given name, or of this host's name, or else the launcher's.
fn find_rank(
    args: &Args,
    lseb: Option<&LsebConfig>,
    run: &Description,
    nodes: usize,
) -> Result<usize, Failure> {
    if nodes == 0 {
        return Err(Failure::usage(
            "give the nodes' addresses: --addresses, an address for each node in --run, or ENDPOINTS in --config",
        ));
    }
    let lseb = lseb.filter(|_| args.cluster.addresses.is_empty());
    let name = args.cluster.name.clone().unwrap_or_else(evfab_cluster::host_name);
    let named = match (lseb, &args.cluster.name) {
        (Some(file), _) => file.names.iter().position(|known| known == name.trim()),
        (None, Some(name)) => run.rank_named(name.trim()),
        (None, None) => rank_of_this_host(run),
    };
    let mut rank = args.ranks.rank.or(named);
    if rank.is_none() && args.cluster.name.is_none() && !args.ranks.alone {
        // With an unknown launcher, the user is asked for --rank below.
        rank = Launch::of_this_process().ok().flatten().map(|launch| launch.rank);
    }
    let name = name.trim();
    match (rank, lseb) {
        (Some(rank), _) if rank < nodes => Ok(rank),
        (Some(rank), _) => {
            Err(Failure::Usage(format!("--rank {rank}: the ranks are 0 to {}", nodes - 1)))
        }
        (None, None) if run.node.is_empty() => {
            Err(Failure::usage("say with --rank which of the addresses is this node's"))
        }
        (None, None) => Err(Failure::usage(format_args!(
            "the run has no single node named {name:?}; give --name or --rank, or --alone to start all here"
        ))),
        (None, Some(_)) => Err(Failure::usage(format_args!(
            "ENDPOINTS has no node {name:?}; give --name or --rank, or --nodes to start all here"
        ))),
    }
}
