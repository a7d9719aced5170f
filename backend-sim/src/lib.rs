//! A deterministic, fault-injecting simulator backend for evfab.
//!
//! It is a [`Provider`](evfab_api::provider::Provider) below the same engine that runs on a
//! cluster, with virtual time, a network model and the quirks of real providers. One thread runs
//! all nodes, and a seed decides everything. It tests behaviour; its times are not measurements.
//!
//! - [`Simulation`] is one run, and a [`Node`] opens transports and runs tasks in it.
//! - A [`Fault`] is scripted or drawn by [`Chaos`]. A [`Plan`] records and replays a run's faults.
//! - A [`Campaign`] runs a test over many seeds, and shrinks a failure to the fewest faults.

mod campaign;
mod chaos;
#[allow(unsafe_code)]
mod dma;
mod executor;
mod fault;
mod foreign;
mod network;
mod node;
mod plan;
mod profile;
#[allow(unsafe_code)]
mod provider;
mod runtime;
mod simulation;
mod sleeper;
mod timeline;
pub mod torture;
mod world;

pub use campaign::{BadSeeds, Campaign, Failure, Run, Summary, parse_seeds};
pub use chaos::Chaos;
pub use executor::{Task, next_events};
pub use fault::{Fault, FaultKind, RegistrationCause};
pub use network::Network;
pub use node::Node;
pub use plan::{Plan, PlanError};
pub use profile::{Profile, UnknownProfile};
pub use provider::SimProvider;
pub use simulation::Simulation;

/// A transport in the simulator, from [`Node::open`].
pub type SimTransport = evfab_api::provider::Engine<SimProvider>;

/// Locks a mutex whose data stays valid when a holder panics.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Adds a word to a hash that is the same on every machine and in every build.
#[inline]
fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Saturates, as [`Time`](evfab_api::Time) does.
fn nanos(duration: std::time::Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
