//! The parts of an event builder that every experiment needs, over any evfab transport.
//!
//! It moves and assembles events. It does not read a detector or store anything: a [`Source`] of
//! yours supplies fragments, and a [`Sink`] of yours takes events.
//!
//! - A [`Node`] is one readout unit and one builder unit. It carries on when other nodes fail.
//! - [`mesh`] keeps a link between every two nodes.
//! - [`link`] adds credits, heartbeats, batching and a confirmed finish to one channel.
//! - [`lseb`] reads LSEB's configuration, and takes one node's place in an LSEB run.
//!
//! All time comes from the transport's clock, so a run in the simulator replays exactly.

#![forbid(unsafe_code)]

mod builder;
mod config;
mod driver;
mod error;
mod fragment;
pub mod link;
pub mod lseb;
pub mod mesh;
mod node;
mod readout;
mod stats;
#[cfg(test)]
mod testing;

pub use builder::{Block, BuiltEvent, Integrity, Sink};
pub use config::Config;
pub use driver::{Drive, Progress};
pub use error::Error;
pub use fragment::{Fragment, FragmentHeader};
pub use node::Node;
pub use readout::{Generator, LinearShift, PackError, Packer, Schedule, Source, Supply};
pub use stats::{Account, PeerStats, Stats};
