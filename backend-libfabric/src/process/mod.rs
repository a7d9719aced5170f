//! Keeps libfabric from disturbing the user's process: its environment, its signals and its exit.

mod environment;
pub(crate) mod exit;
mod signals;

pub(crate) use environment::{is_set, with_users_variables, with_variables};
pub(crate) use signals::{keeping_handlers, uninterrupted};
