//! The options for cores and memory, and what the doctor says of them.

use std::fmt;
use std::net::{IpAddr, ToSocketAddrs};

use evfab_api::{Address, TransportInfo};
use evfab_cluster::Failure;
use evfab_experiment::description::Description;
use evfab_experiment::placement::{Cores, Placement, Topology};
use evfab_libfabric::diagnosis::Finding;
use evfab_libfabric::{Adapter, KnownProvider};
use serde::Serialize;

#[derive(clap::Args)]
#[command(next_help_heading = "Placement")]
pub(crate) struct PlacementArgs {
    /// The cores that a node runs on, as in 0-3,8 [default: those of its NUMA node]
    #[arg(long, value_name = "LIST")]
    cores: Option<Cores>,
    /// The NUMA node that a node's memory comes from [default: its adapter's]
    #[arg(long, value_name = "N")]
    numa_node: Option<usize>,
}

impl PlacementArgs {
    /// They override the file's values for all nodes.
    pub(crate) fn apply_to(&self, run: &mut Description) {
        if self.cores.is_some() {
            run.cores = self.cores.clone();
            run.node.iter_mut().for_each(|node| node.cores = None);
        }
        if self.numa_node.is_some() {
            run.numa_node = self.numa_node;
            run.node.iter_mut().for_each(|node| node.numa_node = None);
        }
    }
}

pub(crate) fn resolve(address: &Address) -> Option<IpAddr> {
    Some(address.to_string().to_socket_addrs().ok()?.next()?.ip())
}

/// The NUMA node of the adapter that a transport uses.
fn adapter_of(info: &TransportInfo, address: Option<IpAddr>, topology: &Topology) -> Option<usize> {
    let provider = KnownProvider::named(&info.backend).map(KnownProvider::name);
    let drives =
        |adapter: &Adapter| adapter.kind.providers().any(|row| Some(row.name()) == provider);
    let mut devices = info.device.iter().cloned().chain(address.map(|ip| ip.to_string()));
    let named = devices.find_map(|device| topology.numa_node_of(&device));
    named.or_else(|| topology.numa_node_of_adapters().filter(|_| Adapter::all().iter().any(drives)))
}

/// Places this thread, and with a transport and its address, beside that adapter by default.
pub(crate) fn apply(
    placement: Placement,
    rank: usize,
    transport: Option<(&TransportInfo, Option<IpAddr>)>,
) -> Result<(), Failure> {
    let topology = Topology::of_this_host();
    let placement = placement
        .or_beside(transport.and_then(|(info, address)| adapter_of(info, address, &topology)));
    placement.distance(&topology).inspect(|distance| tracing::warn!(rank, "{distance}"));
    placement.apply(&topology).map_err(|error| Failure::Usage(format!("rank {rank}: {error}")))
}

/// Tries each rank's placement on a thread that ends at once.
pub(crate) fn check(
    run: &Description,
    ranks: impl IntoIterator<Item = usize>,
) -> Result<(), Failure> {
    let mut chosen = ranks
        .into_iter()
        .map(|rank| (rank, run.placement(rank)))
        .filter(|(_, it)| *it != Placement::default());
    chosen.try_for_each(|(rank, placement)| {
        let trial = std::thread::Builder::new().spawn(move || apply(placement, rank, None))?;
        trial.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// A warning if a node would be away from its `device`, or without one from every adapter.
pub(crate) fn finding(
    placement: &Placement,
    device: Option<String>,
    adapters: &[Adapter],
    topology: &Topology,
) -> Option<Finding> {
    let devices =
        device.map_or_else(|| adapters.iter().map(|it| it.name.clone()).collect(), |it| vec![it]);
    let distance = |device: &String| {
        let distance =
            placement.clone().or_beside(topology.numa_node_of(device)).distance(topology)?;
        Some(format!("for {device}, {distance}"))
    };
    let first = devices.iter().map(distance).collect::<Option<Vec<_>>>()?.into_iter().next()?;
    Some(Finding::new(
        first,
        "Leave --cores and --numa-node out, and let the launcher bind the process to those cores or to none",
    ))
}

#[derive(Serialize)]
pub(crate) struct NumaNode {
    number: usize,
    cores: Cores,
    adapters: Vec<String>,
}

impl NumaNode {
    pub(crate) fn all(topology: &Topology, adapters: &[Adapter]) -> Vec<Self> {
        let node = |(number, cores): (usize, &Cores)| {
            let names = adapters.iter().map(|adapter| adapter.name.clone());
            Self {
                number,
                cores: cores.clone(),
                adapters: names
                    .filter(|name| topology.numa_node_of(name) == Some(number))
                    .collect(),
            }
        };
        topology.numa_nodes().map(node).collect()
    }
}

impl fmt::Display for NumaNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NUMA node {}: cores {}", self.number, self.cores)?;
        self.adapters.iter().try_for_each(|name| write!(f, ", adapter {name}"))
    }
}
