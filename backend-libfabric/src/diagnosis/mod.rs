//! What on this host keeps a fabric from working well, each finding with its remedy.
//!
//! ```
//! use evfab_libfabric::Adapter;
//! use evfab_libfabric::diagnosis::Host;
//!
//! for warning in Host::examine(&Adapter::all()).warnings() {
//!     println!("{}. {}", warning.finding, warning.remedy);
//! }
//! ```

mod host;

use serde::Serialize;

pub use self::host::Host;
use crate::{AdapterKind, KnownProvider, Library};

/// Something that is wrong, and what to do about it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What is wrong.
    pub finding: String,
    /// What to do.
    pub remedy: String,
}

impl Finding {
    /// A finding of the caller's own.
    pub fn new(finding: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { finding: finding.into(), remedy: remedy.into() }
    }
}

/// A launcher sets the first for a job that has a VNI, and a user the second to do without.
const VNI_VARIABLES: [&str; 2] = ["SLINGSHOT_VNIS", "FI_CXI_DEFAULT_VNI"];

/// What keeps an adapter from being used well. `offered` are libfabric's providers.
pub fn on_adapter(name: &str, kind: AdapterKind, offered: &[String]) -> Option<Finding> {
    if !kind.providers().any(|row| offered.iter().any(|offer| offer == row.name())) {
        let best = kind.providers().next()?;
        let finding =
            format!("this host has the adapter {name}, but libfabric offers no {}", best.name());
        return Some(Finding::new(finding, best.setup_advice()));
    }
    let has_vni = VNI_VARIABLES.iter().any(|name| std::env::var_os(name).is_some());
    match kind {
        AdapterKind::Iwarp => Some(Finding::new(
            format!("{name} speaks iWARP, where evfab runs as verbs:rdm and copies each message"),
            "Switch the adapter to RoCE if it has that mode",
        )),
        AdapterKind::Slingshot if !has_vni => Some(Finding::new(
            format!("this job has no VNI for {name}, so cxi needs the default service"),
            "Start it with srun or mpiexec; on one node, add --network=single_node_vni to srun, or \
             --single-node-vni to mpiexec",
        )),
        _ => None,
    }
}

/// What is weak in a provider of this library.
pub fn on_provider(name: &str, library: Library) -> Vec<Finding> {
    let version @ (major, minor) = library.version();
    let weaknesses =
        KnownProvider::named(name).into_iter().flat_map(|row| row.weaknesses_in(version));
    let weaknesses = weaknesses.map(|weakness| {
        let finding = format!("{name} in libfabric {major}.{minor} {}", weakness.finding);
        Finding::new(finding, weakness.remedy)
    });
    let unchecked = library.workarounds_off(name).map(|workaround| {
        let finding = format!(
            "a workaround for {name} is off, as evfab was not checked against libfabric \
             {major}.{minor}. {}",
            workaround.without
        );
        Finding::new(finding, "Update evfab, or use an earlier libfabric")
    });
    weaknesses.chain(unchecked).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_adapter_is_warned_of_only_if_its_own_provider_is_missing() {
        let warning = |kind, offered: &[&str]| {
            let offered: Vec<_> = offered.iter().copied().map(String::from).collect();
            on_adapter("card0", kind, &offered).map(|warning| warning.finding)
        };
        assert_eq!(warning(AdapterKind::Efa, &["efa", "tcp"]), None);
        assert_eq!(warning(AdapterKind::OmniPath, &["opx"]), None);
        assert!(warning(AdapterKind::Efa, &["verbs", "tcp"]).unwrap().ends_with("offers no efa"));
        assert!(warning(AdapterKind::SoftRoce, &["tcp"]).unwrap().ends_with("offers no verbs"));
        assert!(warning(AdapterKind::Iwarp, &["verbs"]).unwrap().contains("verbs:rdm"));
    }
}
