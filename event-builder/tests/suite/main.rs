//! The crate's tests, in one binary so that they link once.

mod building;
mod cluster;
mod fabric;
mod failures;
mod link;
mod lseb;
mod mesh;
mod record;
mod tutorial;

use std::time::Duration;

const fn micros(micros: u64) -> Duration {
    Duration::from_micros(micros)
}

const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}
