//! Compiles and runs the examples in the README and the manual.
#![cfg(doctest)]

#[doc = include_str!("../../README.md")]
mod readme {}

#[doc = include_str!("../../docs/api.md")]
mod api {}

#[doc = include_str!("../../docs/conformance.md")]
mod conformance {}

#[doc = include_str!("../../docs/errors.md")]
mod errors {}

#[doc = include_str!("../../docs/event-building.md")]
mod event_building {}

#[doc = include_str!("../../docs/run-files.md")]
mod run_files {}

#[doc = include_str!("../../docs/processes.md")]
mod processes {}

#[doc = include_str!("../../docs/memory.md")]
mod memory {}

#[doc = include_str!("../../docs/link.md")]
mod link {}

#[doc = include_str!("../../docs/threads.md")]
mod threads {}

#[doc = include_str!("../../docs/simulator.md")]
mod simulator {}

#[doc = include_str!("../../docs/testing.md")]
mod testing {}
