//! Keeps libfabric a good guest in the user's process.

mod environment;
pub(crate) mod exit;
mod handshakes;
mod signals;

pub(crate) use environment::{is_set, with_variables};
pub(crate) use handshakes::{bound_handshakes, end_handshakes};
pub(crate) use signals::keeping_handlers;
