//! The host's RDMA adapters, as the kernel lists them.

use std::path::{Path, PathBuf};

/// An adapter that the kernel knows, whether or not libfabric can use it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Adapter {
    /// Its name, such as `mlx5_0` or `cxi0`.
    pub name: String,
    /// The network that it is for.
    pub kind: AdapterKind,
    /// Its ports. The kernel lists none for Slingshot.
    pub ports: Vec<AdapterPort>,
}

/// The network that an [`Adapter`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AdapterKind {
    /// [`AdapterPort::link_layer`] says which.
    InfiniBandOrRoce,
    /// RoCE in software, over any interface.
    SoftRoce,
    /// RDMA over TCP. evfab uses it as `verbs:rdm`.
    Iwarp,
    /// Cornelis Omni-Path.
    OmniPath,
    /// AWS Elastic Fabric Adapter.
    Efa,
    /// HPE Slingshot.
    Slingshot,
}

/// One port of an [`Adapter`], in the kernel's words.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AdapterPort {
    /// Its number, from `1`.
    pub number: String,
    /// Such as `ACTIVE` or `DOWN`.
    pub state: String,
    /// Such as `InfiniBand` or `Ethernet`.
    pub link_layer: String,
    /// Such as `100 Gb/sec (4X EDR)`.
    pub rate: String,
}

fn read(path: PathBuf) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().into()
}

fn entries(folder: PathBuf) -> Vec<(String, PathBuf)> {
    let found = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut entries: Vec<_> =
        found.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())).collect();
    entries.sort();
    entries
}

/// Some files begin with a number, as in "4: ACTIVE".
fn last_word(path: PathBuf) -> String {
    read(path).rsplit(' ').next().unwrap_or_default().into()
}

fn kind_of(device: &Path) -> AdapterKind {
    let driver = std::fs::read_link(device.join("device/driver")).unwrap_or_default();
    match &*last_word(device.join("node_type")) {
        _ if driver.ends_with("efa") => AdapterKind::Efa,
        _ if driver.ends_with("hfi1") => AdapterKind::OmniPath,
        _ if read(device.join("node_desc")) == "rxe" => AdapterKind::SoftRoce,
        "RNIC" => AdapterKind::Iwarp,
        _ => AdapterKind::InfiniBandOrRoce,
    }
}

impl Adapter {
    /// The adapters of this host.
    pub fn all() -> Vec<Self> {
        Self::under(Path::new("/sys/class"))
    }

    fn under(classes: &Path) -> Vec<Self> {
        let port = |(number, path): (String, PathBuf)| AdapterPort {
            number,
            state: last_word(path.join("state")),
            link_layer: read(path.join("link_layer")),
            rate: read(path.join("rate")),
        };
        let rdma = entries(classes.join("infiniband")).into_iter().map(|(name, path)| Self {
            name,
            kind: kind_of(&path),
            ports: entries(path.join("ports")).into_iter().map(port).collect(),
        });
        let slingshot = entries(classes.join("cxi")).into_iter().map(|(name, _)| Self {
            name,
            kind: AdapterKind::Slingshot,
            ports: Vec::new(),
        });
        rdma.chain(slingshot).collect()
    }

    /// Megabits a second on the fastest port that is up.
    fn speed(&self) -> u32 {
        let active = self.ports.iter().filter(|port| port.is_active());
        let gigabits = active.filter_map(|port| port.rate.split(' ').next()?.parse::<f32>().ok());
        gigabits.map(|gigabits| (gigabits * 1000.0) as u32).max().unwrap_or(0)
    }
}

impl AdapterPort {
    /// Whether it can carry traffic.
    pub fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }
}

/// The speed behind one of libfabric's domains, or 0 if that is not known. libfabric's own figure
/// is 0 for links that are newer than the library.
pub(crate) fn speed_of(adapters: &[Adapter], domain: &str) -> u32 {
    let device = domain.strip_suffix("-rdm").unwrap_or(domain);
    adapters.iter().find(|adapter| adapter.name == device).map_or(0, Adapter::speed)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn each_kind_of_adapter_and_its_speed_are_read() {
        let classes = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(classes.path().join("cxi/cxi0")).unwrap();
        for (name, driver, node_type, state, rate) in [
            ("hfi1_0", "hfi1", "1: CA", "1: DOWN", "100 Gb/sec (4X EDR)"),
            ("irdma0", "ice", "4: RNIC", "4: ACTIVE", "2.5 Gb/sec (1X SDR)"),
            ("mlx5_0", "mlx5_core", "1: CA", "4: ACTIVE", "400 Gb/sec (4X NDR)"),
            ("rdmap0s6", "efa", "7: unspecified", "4: ACTIVE", "100 Gb/sec (4X EDR)"),
        ] {
            let path = classes.path().join("infiniband").join(name);
            for folder in ["device", "ports/1"] {
                std::fs::create_dir_all(path.join(folder)).unwrap();
            }
            symlink(format!("../../bus/pci/drivers/{driver}"), path.join("device/driver")).unwrap();
            for (file, text) in
                [("node_type", node_type), ("ports/1/state", state), ("ports/1/rate", rate)]
            {
                std::fs::write(path.join(file), format!("{text}\n")).unwrap();
            }
        }
        let adapters = Adapter::under(classes.path());
        let best = adapters.iter().map(|adapter| adapter.kind.providers().next().unwrap().name());
        assert_eq!(best.collect::<Vec<_>>(), ["verbs", "verbs", "verbs", "efa", "cxi"]);
        assert_eq!(adapters[1].kind, AdapterKind::Iwarp);
        let domains = ["hfi1_0", "irdma0", "mlx5_0", "rdmap0s6-rdm", "eth0"];
        assert_eq!(domains.map(|name| speed_of(&adapters, name)), [0, 2500, 400_000, 100_000, 0]);
    }
}
