//! The evfab backend for real fabrics, over libfabric 1.15 to 2.x.
//!
//! The library is loaded at run time, so one binary runs on any cluster and builds on a machine
//! that has none. This crate only opens a transport; its use is in `evfab-api`.
//!
//! ```no_run
//! use evfab_api::Transport;
//! use evfab_libfabric::Options;
//!
//! let transport = Options::new().provider("verbs").device("mlx5_0").open()?;
//! println!("running on {}", transport.info());
//! # Ok::<(), evfab_api::SetupError>(())
//! ```

mod adapters;
#[allow(unsafe_code)]
mod any_provider;
mod blocking_calls;
mod connected;
mod connectionless;
pub mod diagnosis;
mod discovery;
#[allow(unsafe_code)]
mod ffi;
#[allow(unsafe_code)]
mod interpose;
mod library;
mod open;
mod options;
mod os;
#[allow(unsafe_code)]
mod process;
mod providers;
mod startup_variables;
mod sync;
mod traffic_class;
mod workarounds;

pub use adapters::{Adapter, AdapterKind, AdapterPort};
pub use any_provider::LibfabricProvider;
pub use discovery::Device;
pub use library::Library;
pub use open::LibfabricTransport;
pub use options::Options;
pub use providers::{KnownProvider, Weakness};
pub use traffic_class::TrafficClass;
pub use workarounds::Workaround;
