//! An RDMA transport for event builders. Write a program once against five traits, and run it on
//! libfabric or in a deterministic simulator that injects faults.
//!
//! ```
//! use evfab::aio::{AsyncTransport, try_join};
//! use evfab::prelude::*;
//! use evfab::{ConnectOptions, SetupError};
//!
//! // On a cluster: evfab::libfabric::Options::new().open()?
//! let transport = evfab::sim::Simulation::new(1).add_node("host0").open();
//! let pool = transport.pool(2, 4096)?;
//! let net = AsyncTransport::new(transport);
//! let acceptor = net.listen(&"host0:7000".parse()?)?;
//!
//! let client = async {
//!     let channel = net.connect(&"host0:7000".parse()?, &ConnectOptions::new()).await?;
//!     channel.post_receive(pool.acquire().await)?;
//!     Ok::<_, SetupError>(channel.receive().await?)
//! };
//! let server = async {
//!     let (channel, mut buffer) = (acceptor.accept_next().await?, pool.acquire().await);
//!     buffer.put_slice(b"hello");
//!     channel.send(buffer).await?;
//!     Ok(channel)
//! };
//! let (message, _channel) = net.block_on(try_join(client, server))?;
//! assert_eq!(&message[..], b"hello");
//! # Ok::<(), SetupError>(())
//! ```
//!
//! - A [`Transport`] owns the queues, the clock and the registered memory of one thread.
//! - A [`Connector`] and an [`Acceptor`] make [`Channel`]s: reliable, ordered messages to one peer.
//! - A [`MemoryRegion`] gives [`Buffer`]s, which move into an operation and come back in its [`Event`].
//! - [`aio`] has the same as futures, and [`handle`] has them for any thread and for `tokio::spawn`.
//!
//! Search these pages for a name of libfabric or verbs, such as `fi_send`, to find its counterpart.
//!
//! # Features
//!
//! | Feature | Adds | By default |
//! |---|---|---|
//! | `libfabric` | `libfabric`, the backend for real fabrics. It loads the library at run time | yes |
//! | `sim` | `sim`, the simulator | yes |
//! | `event-builder` | `event_builder`: links, a mesh, and readout and builder units | yes |
//! | `experiment` | `experiment`: run descriptions, run files, consumers, producers and placement | no |
//! | `metrics` | `experiment::metrics`, for Prometheus | no |
//! | `tokio` | Drivers that sleep in tokio's reactor, and tokio's `AsyncRead` and `AsyncWrite` for a link | no |
//! | `sim-tokio` | `Simulation::block_on_tokio`, for tests. It turns tokio's `test-util` on | no |
//! | `mock` | `mock`, with mockall's mocks of the traits | no |
//! | `conformance` | `conformance`: the suite, the check of a cluster, and their reports | no |
//! | `cluster` | `cluster`: ranks under a launcher, and child processes | no |
#![forbid(unsafe_code)]

pub use bytes;
pub use evfab_api::*;
#[cfg(feature = "cluster")]
#[doc(inline)]
pub use evfab_cluster as cluster;
#[cfg(feature = "conformance")]
#[doc(inline)]
pub use evfab_conformance as conformance;
#[cfg(feature = "event-builder")]
#[doc(inline)]
pub use evfab_event_builder as event_builder;
#[cfg(feature = "experiment")]
#[doc(inline)]
pub use evfab_experiment as experiment;
#[cfg(feature = "libfabric")]
#[doc(inline)]
pub use evfab_libfabric as libfabric;
#[cfg(feature = "sim")]
#[doc(inline)]
pub use evfab_sim as sim;

/// Every trait, for `use evfab::prelude::*`. `Buf` and `BufMut` read and fill a [`Buffer`].
pub mod prelude {
    pub use bytes::{Buf, BufMut};
    pub use evfab_api::prelude::*;
}
