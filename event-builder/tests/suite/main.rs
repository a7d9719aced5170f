//! The crate's tests, in one binary so that they link once.

mod building;
mod cluster;
mod control;
mod detector;
mod fabric;
mod failures;
mod handles;
mod ids;
mod link;
mod lseb;
mod mesh;
mod record;
mod roles;
mod sinks;
mod sweep;
mod tutorial;

use std::ops::Range;
use std::time::Duration;

/// The range in `EVFAB_SEEDS`, if that is set.
fn seeds(default: Range<u64>) -> Range<u64> {
    let Ok(seeds) = std::env::var("EVFAB_SEEDS") else { return default };
    let (first, end) = seeds.split_once("..").expect("EVFAB_SEEDS is a range, such as 0..100");
    first.parse().unwrap()..end.parse().unwrap()
}

const fn micros(micros: u64) -> Duration {
    Duration::from_micros(micros)
}

const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}
