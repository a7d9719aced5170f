//! Random operations and faults over several nodes, checked against a model of the contract.
//!
//! The model sees only calls and events of the public traits, and shares no code with the engine.
//! A run has four phases, at fixed virtual times:
//!
//! 1. **Faults.** Nodes connect, send, read, write, deregister, close and abort while faults strike.
//! 2. **Settle.** Faults have stopped. Everything under way must end without further prodding.
//! 3. **Close.** Every channel must close, and every buffer come back.
//! 4. **Recover.** New channels between all neighbours must deliver and close cleanly.
//!
//! [`run_futures`] does the like with futures, and drops them at random.
//!
//! ```
//! let summary = evfab_sim::Campaign::new(0..20).run(evfab_sim::torture::run);
//! assert_eq!(summary.runs, 20);
//! ```

mod actor;
mod audit;
mod event_handling;
mod futures;
mod model;
mod operations;
mod pattern;
mod rma_model;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use evfab_api::{Time, TransportOptions};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub use self::futures::run_futures;
use self::model::Model;
use crate::{Chaos, Network, Plan, PlanError, Profile, Simulation};

const FAULT_PHASE: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Faults,
    Settle,
    Close,
    Recover,
}

impl Phase {
    const AFTER_FAULTS: [Self; 3] = [Self::Settle, Self::Close, Self::Recover];

    /// Settling leaves time for a queue pair to give up on a silent peer, and on `sim:rdm` for a
    /// stalled tagged message, a missing frame and a keepalive, one after the other.
    fn start(self, profile: Profile) -> Time {
        let settled = if profile.is_connectionless() { 40_000 } else { 10_000 };
        Time::ZERO + Duration::from_millis([0, 3, settled, settled + 1000][self as usize])
    }

    fn end(self, profile: Profile) -> Time {
        match self {
            Self::Faults => Self::Settle.start(profile),
            Self::Settle => Self::Close.start(profile) - Duration::from_millis(1),
            Self::Close => Self::Recover.start(profile) - Duration::from_millis(1),
            Self::Recover => self.start(profile) + Duration::from_secs(1),
        }
    }
}

/// What the seed decides for a whole run.
#[derive(Clone, Copy)]
struct Setup {
    seed: u64,
    profile: Profile,
    nodes: usize,
    options: TransportOptions,
    /// Channels can starve each other of room in the completion queue.
    tight: bool,
    /// One move in this many may end a channel.
    mishap_odds: u32,
}

impl Setup {
    fn draw(simulation: &Simulation, random: &mut ChaCha8Rng) -> Self {
        let tight = random.random_ratio(1, 4);
        let options = TransportOptions::new()
            .send_depth(random.random_range(1..=8))
            .receive_depth(random.random_range(1..=8))
            .in_flight(if tight { random.random_range(8..=24) } else { 4096 });
        let (nodes, mishap_odds) = (random.random_range(2..=4), 1 << random.random_range(2..=6u32));
        let (seed, profile) = (simulation.seed(), simulation.profile());
        Self { seed, profile, nodes, options, tight, mishap_odds }
    }
}

fn node_name(node: usize) -> String {
    format!("node{node}")
}

/// Draws the network, and faults for so many runs in so many.
fn disturb(simulation: &Simulation, random: &mut ChaCha8Rng, (runs, of): (u32, u32)) {
    simulation.set_network(
        Network::new()
            .latency(Duration::from_micros(random.random_range(1..=20)))
            .jitter(Duration::from_micros(random.random_range(0..=10)))
            .bits_per_second(1_000_000_000 << random.random_range(0..=7u32))
            .socket_buffer(1 << random.random_range(10..=20u32)),
    );
    if random.random_ratio(runs, of) {
        simulation.unleash(Chaos::new(FAULT_PHASE).intensity(random.random_range(1..=2)));
    }
}

/// One torture run in a new simulation; the test for a [`Campaign`](crate::Campaign).
///
/// # Panics
///
/// If the contract is broken, with the number of its line.
pub fn run(simulation: &Simulation) {
    let mut random = setup_random(simulation.seed());
    let setup = Setup::draw(simulation, &mut random);
    disturb(simulation, &mut random, (3, 4));
    let model = Rc::new(RefCell::new(Model::new(simulation.clone(), setup)));
    simulation.make_harsh();
    let packet_size =
        setup.profile.is_connectionless().then(|| 256 << random.random_range(0..3u32));
    for index in 0..setup.nodes {
        let model = model.clone();
        let node = simulation.add_node(&node_name(index));
        if let Some(bytes) = packet_size {
            node.set_mtu(bytes);
            node.set_peer_limit(if random.random_ratio(1, 4) { 2 } else { 256 });
            // Enough for one of its pools, or for all.
            node.set_memlock(if random.random_ratio(1, 8) { 200 << 10 } else { u64::MAX });
        }
        node.boot(move |node| actor::live(node, index, setup, model.clone()));
    }
    for phase in Phase::AFTER_FAULTS {
        simulation.run_for(phase.end(setup.profile) - simulation.now());
        model.borrow().audit(phase);
    }
}

/// Fails if the plan names a node that the run of its seed does not have.
pub fn check_plan(plan: &Plan) -> Result<(), PlanError> {
    let simulation = Simulation::replay(plan);
    let setup = Setup::draw(&simulation, &mut setup_random(simulation.seed()));
    (0..setup.nodes).for_each(|index| drop(simulation.add_node(&node_name(index))));
    simulation.check_faults()
}

/// Not the numbers that the network draws from the same seed.
fn setup_random(seed: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(!seed)
}
