//! What a run would refuse, found before it starts and with no traffic.

use std::collections::HashMap;
use std::net::SocketAddr;

use evfab_api::{Address, Transport, TransportInfo};
use evfab_cluster::Failure;
use evfab_event_builder::Node;
use evfab_event_builder::lseb::LsebNode;

use super::settings::{Settings, failure};
use super::source::MadeUp;
use crate::files;

/// Sets the largest nodes up and drops them before their first step, which meets every limit of the
/// backend.
pub(super) fn node<T: Transport>(
    open: impl Fn() -> Result<T, Failure>,
    settings: &Settings,
    speaks_lseb: bool,
) -> Result<TransportInfo, Failure> {
    let set_up = |rank: usize| {
        let transport = open()?;
        let (info, source) =
            (transport.info().clone(), MadeUp::new(&transport, settings, rank, None)?);
        let mut config =
            settings.config(vec![SocketAddr::new(info.local_ip, 0).into(); settings.nodes]);
        if speaks_lseb {
            // This one would connect to the others at once.
            config.addresses.truncate(1);
            (config.quorum, config.roles) = (None, Vec::new());
            LsebNode::new(transport, &config, 0, source, drop).map_err(failure)?;
        } else {
            Node::new(transport, &config, rank, source, drop).map_err(failure)?;
        }
        Ok(info)
    };
    settings.sources.map(set_up).transpose()?;
    set_up(settings.largest_source())
}

pub(super) fn journals(
    settings: &Settings,
    mut ranks: impl Iterator<Item = usize>,
) -> Result<(), Failure> {
    match &settings.journal {
        Some(folder) if folder.is_dir() => {
            ranks.try_for_each(|rank| files::check(settings.journal_of(rank)))
        }
        Some(folder) => files::check_new_folder(folder),
        None => Ok(()),
    }
}

/// The addresses that `rank` connects to can be connected to, and are not its own.
pub(super) fn addresses(
    addresses: &[Address],
    rank: usize,
    speaks_lseb: bool,
) -> Result<(), Failure> {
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
