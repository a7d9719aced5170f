//! The traits that an evfab application is written against, and the engine behind them.
//!
//! This crate moves no bytes itself. Open a [`Transport`] from a backend (`evfab-libfabric` for
//! real fabrics, `evfab-sim` for tests) and write the rest against the traits here.
//!
//! - [`Transport`] owns the queues, the clock and the registered memory of one thread.
//! - [`Connector`] and [`Acceptor`] make [`Channel`]s: reliable, ordered messages to one peer.
//! - A [`MemoryRegion`] is carved into [`Buffer`]s, which move into an operation and come back
//!   in its [`Event`].
//!
//! Drive a transport by calling [`Transport::poll`] in a loop, from your own epoll loop with
//! [`Transport::wait_fd`], or through the futures in [`aio`]. Other threads reach it through a
//! [`handle`]. To write a backend, see [`provider`].

mod address;
pub mod aio;
mod counters;
mod engine;
mod erased;
mod error;
mod event;
pub mod handle;
mod info;
mod memory;
#[cfg(feature = "mock")]
pub mod mock;
mod options;
pub mod provider;
mod staged_region;
mod sync;
mod time;
mod traits;

pub use address::Address;
pub use counters::{Counters, TransportCounters};
pub use erased::{BoxAcceptor, BoxChannel, BoxConnector, BoxRegion, BoxTransport, erase};
pub use error::{Call, Error, ErrorKind, RawError, Refused, SetupError, Step};
pub use event::{Completion, Event, EventKind, HandleId, Queue, Request};
pub use info::{Capabilities, Limits, TransportInfo};
pub use memory::{
    Access, Buffer, Memory, MemoryRegion, Part, Parts, Pool, ReceivePool, Region, RemoteHandle,
    Ring, SharedMemory, Slice, View,
};
pub use options::{AcceptOptions, ConnectOptions, TransportOptions};
pub use staged_region::StagedRegion;
pub use time::{Time, TimerId};
pub use traits::{Acceptor, Channel, ChannelExt, Connector, Transport, TransportExt};

/// Every trait, for `use evfab_api::prelude::*`.
pub mod prelude {
    pub use crate::{
        Acceptor, Channel, ChannelExt, Connector, MemoryRegion, Transport, TransportExt,
    };
}
