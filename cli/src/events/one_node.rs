//! This process as one node of a run across hosts.

use std::net::{Ipv4Addr, SocketAddr};

use evfab_api::{Address, Transport};
use evfab_cluster::{Failure, Interrupt, Launch, network, stderr};
use evfab_event_builder::lseb::{LsebConfig, LsebNode};
use evfab_event_builder::{Drive, Node};

use super::Outcome;
use super::args::Args;
use super::running_node::RunningNode;
use super::settings::{Settings, failure};
use super::sink::Discard;
use super::source::MadeUp;
use super::view::Dashboard;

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
    let name = args.cluster.name.clone().unwrap_or_else(evfab_cluster::host_name);
    let named = file.and_then(|file| file.names.iter().position(|known| known == name.trim()));
    let mut rank = args.ranks.rank.or(named);
    if rank.is_none() && args.cluster.name.is_none() && !args.ranks.alone {
        // With an unknown launcher, the user is asked for --rank below.
        rank = Launch::of_this_process().ok().flatten().map(|launch| launch.rank);
    }
    match (rank, file) {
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

/// A name that only this host takes for loopback is no place to wait for other hosts.
fn listening_address(addresses: &[Address], rank: usize) -> Address {
    let own = &addresses[rank];
    if !network::is_own_name_on_loopback(own) || addresses.iter().all(network::is_on_loopback) {
        return own.clone();
    }
    stderr::note(format_args!(
        "{own} is on loopback here, so this node listens on every interface"
    ));
    SocketAddr::from((Ipv4Addr::UNSPECIFIED, own.port())).into()
}

pub(super) fn run(
    transport: impl Transport,
    settings: &Settings,
    addresses: Vec<Address>,
    rank: usize,
    speaks_lseb: bool,
) -> Result<Outcome, Failure> {
    let here = listening_address(&addresses, rank);
    let mut config = settings.config(addresses);
    let (source, sink) =
        (MadeUp::new(&transport, settings, rank, None)?, Discard::new(settings, rank)?);
    if speaks_lseb {
        config.addresses[rank] = here;
        watch(LsebNode::new(transport, &config, rank, source, sink).map_err(failure)?, settings)
    } else {
        let acceptor = transport.listen(&here, 0)?;
        let node = Node::with_acceptor(transport, acceptor, &config, rank, source, sink);
        watch(node.map_err(failure)?, settings)
    }
}

fn watch(node: impl Drive, settings: &Settings) -> Result<Outcome, Failure> {
    stderr::note(settings);
    let interrupt = Interrupt::watch(node.transport().waker())?;
    let mut dashboard = Dashboard::new(&node.transport().info().backend, settings, 1);
    let result = RunningNode::new(node, settings, None).run(
        || interrupt.has_come(),
        |report| {
            dashboard.current[0] = report;
            if interrupt.has_come() {
                dashboard.on_interrupt();
            }
            dashboard.refresh();
        },
    );
    Ok(Outcome { summary: dashboard.close(), failure: result.err() })
}
