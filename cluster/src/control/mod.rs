//! The TCP connection between rank 0 and each other rank.

pub(crate) mod connection;
pub(crate) mod handshake;
pub(crate) mod listener;
