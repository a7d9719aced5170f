//! The layer below the engine, for those who write a backend.
//!
//! A [`Provider`] offers a fabric's raw calls and raw queue entries, quirks included.
//! [`Engine`] turns it into a [`Transport`](crate::Transport) that keeps the contract. The other
//! way to plug in is to implement the public traits outright.

mod decode;
mod entry;
mod faults;
#[allow(unsafe_code)]
mod faulty;
#[allow(unsafe_code)]
mod interface;
mod os_sleeper;
#[allow(unsafe_code)]
mod registration;
mod sleeper;
mod wake_state;

pub use decode::{Dialect, errno};
pub use entry::{Batch, ControlEvent, Entry, OpId, Polled, Registered, SendMode};
pub use faults::Faults;
pub use faulty::Faulty;
pub use interface::{Provider, Quirks};
pub use os_sleeper::OsSleeper;
pub use registration::RegistrationFailure;
pub(crate) use registration::check_mapping;
pub use sleeper::{Armed, Sleep, Sleeper};

pub use crate::engine::{Engine, EngineAcceptor, EngineChannel, EngineConnector};
pub use crate::error::Cause;
pub use crate::memory::{RemoteAddress, Segment};
