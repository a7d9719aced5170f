//! Keeps libfabric a good guest in the user's process.

mod environment;
pub(crate) mod exit;
mod signals;

pub(crate) use environment::{is_set, with_variables};
pub(crate) use signals::{keeping_handlers, uninterrupted};
