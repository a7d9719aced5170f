//! The parts of an event builder that every experiment needs, over any evfab transport.
//!
//! It moves and assembles events. A [`Source`] supplies fragments, and a [`Sink`] takes events.
//! `evfab-experiment` has sources and sinks for files and for other processes.
//!
//! - A [`Node`] is a source, a builder or both. It carries on when other nodes fail.
//! - A [`Control`] watches and stops a node from any thread, and an [`Account`] sums up a run.
//! - [`mesh`] keeps a link between every two nodes.
//! - [`link`] adds credits, heartbeats, batching and a confirmed finish to one channel.
//! - [`handle`] has links and meshes as futures, for any thread.
//! - [`lseb`] reads LSEB's configuration, and takes one node's place in an LSEB run.
//!
//! All time comes from the transport's clock, so a run in the simulator replays exactly.

#![forbid(unsafe_code)]

mod account;
mod builder;
mod config;
mod driver;
mod error;
mod fragment;
pub mod handle;
mod histogram;
mod layout;
pub mod link;
pub mod lseb;
pub mod mesh;
mod node;
mod readout;
mod stats;
#[cfg(test)]
mod testing;

pub use account::Account;
pub use builder::{Block, BuiltEvent, Integrity, Sink, Tee};
pub use config::{Assignment, Config, Role};
pub use driver::{Drive, Progress};
pub use error::{BoxError, Cause, Error};
pub use fragment::{Fragment, FragmentHeader};
pub use histogram::Histogram;
pub use node::{Control, Node, Phase, Unused};
pub use readout::{Generator, LinearShift, PackError, Packer, Schedule, Source, Supply};
pub use stats::{EventCounts, Losses, PeerStats, Stats};
