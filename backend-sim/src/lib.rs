//! A deterministic, fault-injecting simulator backend for evfab.
//!
//! It is a [`Provider`](evfab_api::provider::Provider) below the same engine that runs on a
//! cluster, with virtual time, a network model and the quirks of real providers. One thread runs
//! all nodes, and a seed decides everything. It tests behaviour; its times are not measurements.
//!
//! - [`Simulation`] is one run, and a [`Node`] opens transports and runs tasks in it.
//! - A [`Fault`] is scripted or drawn by [`Chaos`]. A [`Plan`] records and replays a run's faults.
//! - A [`Campaign`] runs a test over many seeds, and shrinks a failure to the fewest faults.

mod arithmetic;
mod campaign;
mod chaos;
#[allow(unsafe_code)]
mod dma;
mod executor;
mod fault;
mod foreign_executor;
mod network;
mod node;
mod plan;
mod profile;
#[allow(unsafe_code)]
mod provider;
mod runtime;
mod simulation;
mod sleeper;
mod sync;
mod timeline;
#[cfg(feature = "tokio")]
mod tokio_runtime;
pub mod torture;
mod world;

#[doc(hidden)]
pub use campaign::catch_quietly;
pub use campaign::{BadSeeds, Campaign, CampaignError, Failure, Run, Summary, parse_seeds};
pub use chaos::Chaos;
#[doc(hidden)]
pub use executor::wait_for_events as next_events;
pub use executor::{Task, wait_for_events};
pub use fault::{Fault, FaultKind, RegistrationCause};
pub use network::Network;
pub use node::Node;
pub use plan::{Plan, PlanError};
pub use profile::{Profile, UnknownProfile};
pub use provider::{SimProvider, SimTransport};
pub use simulation::Simulation;
