//! The parts of an event builder that every experiment needs, over any evfab transport.
//!
//! It moves and assembles events. It does not read a detector or store anything: a [`Source`] of
//! yours supplies fragments, and a [`Sink`] of yours takes events.
//!
//! - A [`Node`] is a source, a builder or both. It carries on when other nodes fail.
//! - A [`Control`] watches and stops a node from any thread, and an [`Account`] sums up a run.
//! - [`mesh`] keeps a link between every two nodes.
//! - [`link`] adds credits, heartbeats, batching and a confirmed finish to one channel.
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
pub use builder::{Block, BuiltEvent, Integrity, Sink};
pub use config::{Assignment, Config, Role};
pub use driver::{Drive, Progress};
pub use error::{BoxError, Cause, Error};
pub use fragment::{Fragment, FragmentHeader};
pub use node::{Control, Node, Phase, Unused};
pub use readout::{Generator, LinearShift, PackError, Packer, Schedule, Source, Supply};
pub use stats::{Losses, PeerStats, Stats};
