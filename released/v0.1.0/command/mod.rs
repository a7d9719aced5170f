//! Today's `evfab` command against the command lines, reports and recorded peers of evfab 0.1.0.

pub mod bench;
pub mod cluster;
pub mod echo;
mod lines;
pub mod process;
#[path = "../stored.rs"]
pub mod stored;
mod written_files;
