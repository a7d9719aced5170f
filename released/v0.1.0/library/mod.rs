//! Today's libraries against the files and the recorded peers of evfab 0.1.0.

pub mod conformance;
pub mod connectionless;
pub mod event_building;
mod files;
pub mod player;
pub mod programs;
mod rdm_endpoint;
#[path = "../stored.rs"]
pub mod stored;
