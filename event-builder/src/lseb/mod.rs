//! Works with LSEB, the Large Scale Event Builder: its configuration files and its wire format.

mod config;
mod json;
mod node;

pub use config::LsebConfig;
pub use node::LsebNode;
