//! What a run would refuse, found before it starts and with no traffic.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::ops::Range;

use evfab_api::{Address, Transport, TransportInfo};
use evfab_cluster::Failure;
use evfab_event_builder::Node;
use evfab_event_builder::lseb::LsebNode;
use evfab_experiment::files::check_unused;

use super::settings::Settings;
use super::source::AnySource;
use super::{Args, Place};
use crate::backend::BackendArgs;
use crate::{failure, files, placement};

/// With `--check` this also sets up the nodes of a real backend, which a run does as it starts.
pub(super) fn all(
    settings: &Settings,
    place: &Place,
    args: &Args,
    backend: &BackendArgs,
) -> Result<(), Failure> {
    let is_simulated = matches!(place, Place::Simulator(_));
    if args.failures.plan.is_some() && !is_simulated {
        return Err(Failure::usage("--plan is for the simulator"));
    }
    if args.failures.restart_after.is_some() && !matches!(place, Place::Processes) {
        return Err(Failure::usage(
            "--restart-after is for nodes that start here, on a real backend",
        ));
    }
    if settings.run.producers.is_some() && is_simulated {
        return Err(Failure::usage(
            "--producers needs a real --backend, as simulated time waits for no process",
        ));
    }
    let ranks = place.ranks_here(settings.nodes);
    settings.check_memory(ranks.clone())?;
    if let Place::OneNode { rank, addresses: all } = place {
        addresses(all, *rank, args.cluster.lseb)?;
    }
    if let Place::Ranks(_) = place {
        backend.job("events")?;
        // Rank 0's settings decide, and each node checks those on its own host.
        if !args.check {
            return Ok(());
        }
    }
    journals(settings, ranks.clone())?;
    outputs(settings, ranks.clone())?;
    if !is_simulated {
        placement::check(&settings.run, ranks.clone())?;
    }
    if args.check && !is_simulated {
        let own_rank = |rank| if ranks.len() == 1 { ranks.start } else { rank };
        node(|rank| settings.open(backend, own_rank(rank)), settings, args.cluster.lseb)?;
    }
    Ok(())
}

/// The folders can be written, and have no file of this run. One node knows only its own files to be old.
pub(super) fn outputs(settings: &Settings, ranks: Range<usize>) -> Result<(), Failure> {
    let builder = (ranks.len() < settings.nodes).then_some(ranks.start);
    for folder in ranks.filter_map(|rank| settings.run.output(rank)).collect::<BTreeSet<_>>() {
        files::check_new_folder(folder)?;
        if !settings.resumes {
            check_unused(folder, settings.run_number(), builder).map_err(failure::usage)?;
        }
    }
    Ok(())
}

/// Sets the largest nodes up and drops them before their first step, which meets every limit of the
/// backend.
pub(super) fn node<T: Transport>(
    open: impl Fn(usize) -> Result<T, Failure>,
    settings: &Settings,
    speaks_lseb: bool,
) -> Result<TransportInfo, Failure> {
    let set_up = |rank: usize| {
        let transport = open(rank)?;
        let (info, source) =
            (transport.info().clone(), AnySource::stand_in(&transport, settings, rank)?);
        let mut config =
            settings.config(vec![SocketAddr::new(info.local_ip, 0).into(); settings.nodes]);
        if speaks_lseb {
            // This one would connect to the others at once.
            config.addresses.truncate(1);
            (config.quorum, config.roles) = (None, Vec::new());
            LsebNode::new(transport, &config, 0, source, drop).map_err(failure::of_node)?;
        } else {
            Node::new(transport, &config, rank, source, drop).map_err(failure::of_node)?;
        }
        Ok(info)
    };
    settings
        .builders()
        .first()
        .filter(|_| settings.run.has_roles())
        .copied()
        .map(set_up)
        .transpose()?;
    set_up(settings.largest_source())
}

fn journals(settings: &Settings, mut ranks: impl Iterator<Item = usize>) -> Result<(), Failure> {
    match &settings.journal {
        Some(folder) if folder.is_dir() => {
            ranks.try_for_each(|rank| files::check(settings.journal_of(rank)))
        }
        Some(folder) => files::check_new_folder(folder),
        None => Ok(()),
    }
}

/// The addresses that `rank` connects to can be connected to, and are not its own.
fn addresses(addresses: &[Address], rank: usize, speaks_lseb: bool) -> Result<(), Failure> {
    let mut ranks = HashMap::from([(&addresses[rank], rank)]);
    let is_dialled = |peer: usize| peer < rank || speaks_lseb && peer != rank;
    for (peer, address) in addresses.iter().enumerate().filter(|(peer, _)| is_dialled(*peer)) {
        if address.port() == 0 {
            return Err(Failure::Usage(format!(
                "rank {peer} is at {address}, and port 0 cannot be connected to"
            )));
        }
        if let Some(other) = ranks.insert(address, peer) {
            return Err(Failure::Usage(format!(
                "ranks {peer} and {other} have the same address, {address}"
            )));
        }
    }
    Ok(())
}
