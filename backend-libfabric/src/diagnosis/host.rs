//! The host's RDMA ports, and its limits on memory and descriptors.

use std::fmt;
use std::path::Path;

use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use super::Finding;
use crate::{Adapter, AdapterPort};

/// Below these, a run with hundreds of peers is likely to fail.
const ENOUGH_MEMLOCK: u64 = 1 << 30;
const ENOUGH_FILES: u64 = 4096;

/// This host's RDMA ports, and its limits on memory and descriptors. It displays as a few lines.
#[derive(Debug, Serialize)]
pub struct Host {
    ports: Vec<Port>,
    /// `None` is no limit.
    memlock_bytes: Option<u64>,
    open_files: Option<u64>,
    huge_pages: u64,
    free_huge_pages: u64,
}

#[derive(Debug, Serialize)]
struct Port {
    device: String,
    port: String,
    state: String,
    link_layer: String,
    rate: String,
}

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().into()
}

fn ports(adapters: &[Adapter]) -> Vec<Port> {
    let all = adapters.iter().flat_map(|it| it.ports.iter().map(move |port| (it, port.clone())));
    all.map(|(adapter, AdapterPort { number, state, link_layer, rate, .. })| Port {
        device: adapter.name.clone(),
        port: number,
        state,
        link_layer,
        rate,
    })
    .collect()
}

fn size(bytes: Option<u64>) -> String {
    bytes
        .map_or("unlimited".into(), |bytes| format!("{:.2} MiB", bytes as f64 / f64::from(1 << 20)))
}

impl Host {
    /// Reads the limits of this process.
    pub fn examine(adapters: &[Adapter]) -> Self {
        let pages = |file| {
            read(Path::new("/sys/kernel/mm/hugepages/hugepages-2048kB").join(file))
                .parse()
                .unwrap_or(0)
        };
        Self {
            ports: ports(adapters),
            memlock_bytes: getrlimit(Resource::Memlock).current,
            open_files: getrlimit(Resource::Nofile).current,
            huge_pages: pages("nr_hugepages"),
            free_huge_pages: pages("free_hugepages"),
        }
    }

    /// The ports that are down, and the limits that are too low for a large run.
    pub fn warnings(&self) -> Vec<Finding> {
        let down = self.ports.iter().filter(|port| port.state != "ACTIVE");
        let mut warnings: Vec<_> = down
            .map(|Port { device, port, state, .. }| {
                let remedy =
                    "Check the cable and `ip link`; on InfiniBand, also that a subnet manager runs";
                Finding::new(format!("port {port} of {device} is {state}"), remedy)
            })
            .collect();
        if !self.ports.is_empty() && self.memlock_bytes.is_some_and(|limit| limit < ENOUGH_MEMLOCK)
        {
            warnings.push(Finding::new(
                format!("an unprivileged user can register only {} with an adapter (memlock)", size(self.memlock_bytes)),
                "Raise it with `ulimit -l`, memlock in /etc/security/limits.conf, or LimitMEMLOCK= in the systemd unit",
            ));
        }
        if let Some(limit) = self.open_files.filter(|limit| *limit < ENOUGH_FILES) {
            let finding = format!(
                "a process can have only {limit} descriptors, and each tcp channel takes one"
            );
            warnings.push(Finding::new(finding, "Raise it with `ulimit -n`"));
        }
        if self.huge_pages > 0 && self.free_huge_pages == 0 {
            warnings.push(Finding::new(
                "every huge page is in use",
                "Reserve more with `sysctl vm.nr_hugepages=N`",
            ));
        }
        warnings
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.ports.is_empty() {
            writeln!(f, "RDMA ports: none")?;
        }
        for Port { device, port, state, link_layer, rate } in &self.ports {
            writeln!(f, "RDMA port {port} of {device}: {state}, {link_layer}, {rate}")?;
        }
        writeln!(f, "memlock limit: {}", size(self.memlock_bytes))?;
        writeln!(
            f,
            "open files limit: {}",
            self.open_files.map_or("unlimited".into(), |limit| limit.to_string())
        )?;
        writeln!(f, "huge pages (2 MiB): {} free of {}", self.free_huge_pages, self.huge_pages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_is_down_and_low_limits_are_warned_of() {
        let [device, port, state, link_layer, rate] =
            ["mlx5_0", "1", "DOWN", "InfiniBand", ""].map(String::from);
        let (memlock_bytes, open_files) = (Some(8 << 20), Some(1024));
        let host = Host {
            ports: vec![Port { device, port, state, link_layer, rate }],
            memlock_bytes,
            open_files,
            huge_pages: 0,
            free_huge_pages: 0,
        };
        let found: Vec<_> = host.warnings().into_iter().map(|warning| warning.finding).collect();
        assert_eq!(found.len(), 3, "{found:?}");
        assert_eq!(found[0], "port 1 of mlx5_0 is DOWN");
        assert!(found[1].contains("8.00 MiB") && found[2].contains("1024"), "{found:?}");
    }
}
