//! Harnesses on the simulator, for the tests of this crate.

use evfab_api::TransportOptions;
use evfab_conformance::{Harness, Role, Subject};
use evfab_sim::{Profile, Simulation};

/// The suite in the simulator, with `layer` around each transport.
pub fn simulated(
    profile: Profile,
    layer: impl Fn(Subject) -> Subject + Copy + Send + Sync + 'static,
) -> Harness {
    Harness::simulated(move || {
        let simulation = Simulation::with_profile(7, profile);
        let nodes = ["client", "server"].map(|name| simulation.add_node(name));
        let open = move |role: Role, options: &TransportOptions| {
            Ok(layer(Subject::from_provider(nodes[role as usize].open_provider(), options)))
        };
        (simulation.clock(), open)
    })
}
