//! The layer below the engine, for those who write a backend.
//!
//! A [`Provider`] offers a fabric's raw calls and raw queue entries, quirks included.
//! [`Engine`] turns it into a [`Transport`](crate::Transport) that keeps the contract. The other
//! way to plug in is to implement the public traits outright.

pub mod connectionless;
mod decode;
mod entry;
mod fault_handle;
#[allow(unsafe_code)]
mod faulty_provider;
mod os_sleeper;
#[allow(unsafe_code)]
mod provider_trait;
#[allow(unsafe_code)]
mod registration;
mod sleeper;
mod wake_state;

pub use decode::{Dialect, errno};
pub use entry::{Batch, ControlEvent, Entry, OpId, Polled, Registered, SendMode};
pub use fault_handle::Faults;
pub use faulty_provider::Faulty;
pub use os_sleeper::OsSleeper;
pub use provider_trait::{Provider, Quirks};
pub use registration::RegistrationFailure;
pub(crate) use registration::check_mapping;
pub use sleeper::{Armed, Sleep, Sleeper};

pub use crate::engine::{Engine, EngineAcceptor, EngineChannel, EngineConnector};
pub use crate::error::Cause;
pub use crate::memory::{RemoteAddress, Segment};
