//! Puts a node on the cores and the memory beside its adapter.
//!
//! ```
//! use evfab::experiment::placement::{Placement, Topology};
//!
//! let topology = Topology::of_this_host();
//! let placement = Placement::default().or_beside(topology.numa_node_of("mlx5_0"));
//! // Before the node is made, so that its buffers and its threads follow.
//! placement.apply(&topology)?;
//! # Ok::<(), evfab::experiment::Error>(())
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use crate::{Error, os};

/// A set of cores, which parses and displays as in `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Cores(BTreeSet<usize>);

impl Cores {
    /// Those that this thread may run on.
    pub fn of_this_thread() -> Self {
        let set = sched_getaffinity(None).unwrap_or_default();
        Self((0..CpuSet::MAX_CPU).filter(|core| set.is_set(*core)).collect())
    }

    /// Ascending.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().copied()
    }

    fn pin(&self) -> Result<(), Error> {
        let (mut set, before) = (CpuSet::new(), Self::of_this_thread());
        self.iter().for_each(|core| set.set(core));
        // The kernel leaves out cores that it cannot give, as long as one remains.
        if sched_setaffinity(None, &set).is_ok() && Self::of_this_thread() == *self {
            return Ok(());
        }
        Err(Error::Settings(format!(
            "this process cannot have all of the cores {self}; it had {before}"
        )))
    }
}

impl FromStr for Cores {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last): (usize, usize) =
                (first.trim().parse().ok()?, last.trim().parse().ok()?);
            (first <= last && last < CpuSet::MAX_CPU).then_some(first..=last)
        };
        let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
        let problem =
            || Error::Settings(format!("give cores below {}, as in 0-3,8", CpuSet::MAX_CPU));
        let ranges = ranges.filter(|ranges| ranges.len() <= CpuSet::MAX_CPU);
        Ok(Self(ranges.ok_or_else(problem)?.into_iter().flatten().collect()))
    }
}

impl TryFrom<String> for Cores {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Cores> for String {
    fn from(cores: Cores) -> Self {
        cores.to_string()
    }
}

impl fmt::Display for Cores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cores: Vec<_> = self.iter().collect();
        let ranges = cores.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&ranges.collect::<Vec<_>>().join(","))
    }
}

/// A host's NUMA nodes, and where its devices are.
#[derive(Clone, Debug)]
pub struct Topology {
    sys: PathBuf,
    nodes: BTreeMap<usize, Cores>,
}

fn names(folder: PathBuf) -> impl Iterator<Item = String> {
    std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
}

fn read<T: FromStr>(path: PathBuf) -> Option<T> {
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

impl Topology {
    /// Reads it from `/sys`.
    pub fn of_this_host() -> Self {
        Self::under(Path::new("/sys"))
    }

    fn under(sys: &Path) -> Self {
        let folder = sys.join("devices/system/node");
        let node = |name: String| {
            Some((
                name.strip_prefix("node")?.parse().ok()?,
                read(folder.join(&name).join("cpulist")).unwrap_or_default(),
            ))
        };
        Self { sys: sys.into(), nodes: names(folder.clone()).filter_map(node).collect() }
    }

    /// Each NUMA node, with its cores.
    pub fn numa_nodes(&self) -> impl Iterator<Item = (usize, &Cores)> {
        self.nodes.iter().map(|(node, cores)| (*node, cores))
    }

    /// The NUMA node of an adapter, of a network interface, or of the interface that has an IP
    /// address. `None` if the kernel does not tell.
    pub fn numa_node_of(&self, device: &str) -> Option<usize> {
        if let Ok(address) = device.parse::<IpAddr>() {
            let interface =
                if_addrs::get_if_addrs().ok()?.into_iter().find(|it| it.ip() == address)?;
            return self.numa_node_of(&interface.name);
        }
        let device = device.strip_suffix("-rdm").unwrap_or(device);
        let folder = |class: &str| self.sys.join("class").join(class).join(device);
        let own = ["infiniband", "cxi", "net"]
            .into_iter()
            .find_map(|class| read(folder(class).join("device/numa_node")));
        // A VLAN or a bond is where its ports are, and soft-RoCE where its interface is.
        let lower = || {
            names(folder("net")).filter_map(|name| Some(name.strip_prefix("lower_")?.to_owned()))
        };
        own.or_else(|| self.shared_by(lower().chain(read(folder("infiniband").join("parent")))))
    }

    /// The NUMA node of the host's RDMA adapters, if all are on the same.
    pub fn numa_node_of_adapters(&self) -> Option<usize> {
        self.shared_by(
            ["infiniband", "cxi"]
                .into_iter()
                .flat_map(|class| names(self.sys.join("class").join(class))),
        )
    }

    fn shared_by(&self, devices: impl Iterator<Item = String>) -> Option<usize> {
        let nodes: BTreeSet<_> = devices.filter_map(|device| self.numa_node_of(&device)).collect();
        nodes.first().copied().filter(|_| nodes.len() == 1)
    }
}

/// The cores that a node runs on, and the NUMA node that its memory comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    cores: Option<Cores>,
    numa_node: Option<usize>,
    adapter: Option<usize>,
}

impl Placement {
    /// With a NUMA node, memory comes from there only, and the default for the cores is that node's.
    pub fn new(cores: Option<Cores>, numa_node: Option<usize>) -> Self {
        Self { cores, numa_node, adapter: None }
    }

    /// The adapter's NUMA node is the default. It is only preferred, so a run never fails for it.
    #[must_use]
    pub fn or_beside(self, adapter: Option<usize>) -> Self {
        Self { adapter, ..self }
    }

    /// The cores that it leads to, for a thread that has `allowed`. A launcher's binding is kept.
    fn cores(&self, topology: &Topology, allowed: Cores) -> Cores {
        let near = self.numa_node.or(self.adapter).and_then(|node| topology.nodes.get(&node));
        let near = near.map(|near| Cores(&near.0 & &allowed.0)).filter(|near| !near.0.is_empty());
        self.cores.clone().or(near).unwrap_or(allowed)
    }

    /// Places the calling thread. Threads that it starts later, and pages that they first touch, follow.
    ///
    /// # Errors
    ///
    /// If the host, or the process's control group, lacks a core or a NUMA node that was asked for.
    pub fn apply(&self, topology: &Topology) -> Result<(), Error> {
        match (self.numa_node, self.adapter) {
            (Some(node), _) if !topology.nodes.contains_key(&node) => {
                let nodes: Vec<_> = topology.nodes.keys().collect();
                return Err(Error::Settings(format!(
                    "this host has no NUMA node {node}, but these: {nodes:?}"
                )));
            }
            (Some(node), _) => os::take_memory_from(node, true).map_err(|error| {
                Error::system(format!("take memory from NUMA node {node}"), error)
            })?,
            // Containers often forbid the call.
            (None, Some(node)) if topology.nodes.len() > 1 => {
                drop(os::take_memory_from(node, false))
            }
            (None, _) => {}
        }
        let cores = self.cores(topology, Cores::of_this_thread());
        if cores == Cores::of_this_thread() { Ok(()) } else { cores.pin() }
    }

    /// What of the node would be away from its adapter, as a sentence without its full stop.
    pub fn distance(&self, topology: &Topology) -> Option<String> {
        self.distance_from(topology, Cores::of_this_thread())
    }

    fn distance_from(&self, topology: &Topology, allowed: Cores) -> Option<String> {
        let (adapter, near) = topology.nodes.get_key_value(&self.adapter?)?;
        let far = Cores(&self.cores(topology, allowed).0 - &near.0);
        let cores =
            (!far.0.is_empty() && !near.0.is_empty()).then(|| format!("the cores {far} are not"));
        let memory = self
            .numa_node
            .filter(|node| node != adapter)
            .map(|node| format!("the memory is on node {node}"));
        let apart: Vec<_> = cores.into_iter().chain(memory).collect();
        (!apart.is_empty()).then(|| {
            format!(
                "the adapter is on NUMA node {adapter}, with the cores {near}, but {}",
                apart.join(" and ")
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_sockets() -> (tempfile::TempDir, Topology) {
        let sys = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("devices/system/node/node0/cpulist", "0-3,8"),
            ("devices/system/node/node1/cpulist", "4-7"),
            ("devices/system/node/possible", "0-1"),
            ("class/infiniband/mlx5_0/device/numa_node", "1"),
            ("class/infiniband/rxe0/parent", "vlan7"),
            ("class/net/vlan7/lower_eth1/type", "1"),
            ("class/net/eth0/device/numa_node", "-1"),
            ("class/net/eth1/device/numa_node", "0"),
        ] {
            std::fs::create_dir_all(sys.path().join(path).parent().unwrap()).unwrap();
            std::fs::write(sys.path().join(path), format!("{text}\n")).unwrap();
        }
        let topology = Topology::under(sys.path());
        (sys, topology)
    }

    #[test]
    fn a_device_is_where_the_kernel_or_its_lower_device_says() {
        let (_sys, topology) = two_sockets();
        let nodes = ["mlx5_0", "mlx5_0-rdm", "rxe0", "eth0", "absent"]
            .map(|name| topology.numa_node_of(name));
        assert_eq!(nodes, [Some(1), Some(1), Some(0), None, None]);
        assert_eq!(topology.numa_node_of_adapters(), None);
    }

    #[test]
    fn the_default_is_beside_the_adapter_and_whatever_is_apart_is_named() {
        let (_sys, topology) = two_sockets();
        for (cores, memory, allowed, expected, apart) in [
            (None, None, "0-8", "4-7", ""),
            (None, None, "3-5", "4-5", ""),
            (None, None, "0-1", "0-1", "the cores 0-1 are not"),
            (Some("7-8"), None, "0-8", "7-8", "the cores 8 are not"),
            (Some("4"), Some(0), "0-8", "4", "the memory is on node 0"),
            (None, Some(0), "0-8", "0-3,8", "the cores 0-3,8 are not and the memory is on node 0"),
        ] {
            let placement = Placement::new(cores.map(|text: &str| text.parse().unwrap()), memory)
                .or_beside(Some(1));
            assert_eq!(placement.cores(&topology, allowed.parse().unwrap()).to_string(), expected);
            let distance =
                placement.distance_from(&topology, allowed.parse().unwrap()).unwrap_or_default();
            assert_eq!(distance.split_once(", but ").map_or("", |(_, rest)| rest), apart);
        }
    }

    #[test]
    fn cores_are_ranges_within_the_kernels_limit() {
        assert_eq!(" 8, 0 - 2,3".parse::<Cores>().unwrap().to_string(), "0-3,8");
        assert!(
            ["", "3-1", "1,,2", "-1", "0-99999999999", "a"]
                .iter()
                .all(|text| text.parse::<Cores>().is_err())
        );
    }
}
