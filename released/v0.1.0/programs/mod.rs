//! Programs written against the libraries of evfab 0.1.0. They are never edited.

mod asynchronous;
mod bindings;
mod conformance;
mod event_builder;
mod libfabric;
mod links;
mod memory;
mod mocks;
mod own_provider;
mod own_transport;
mod polling;
mod simulator;
mod types;
mod values;

use std::io::Write;
use std::time::Duration;

use evfab_libfabric::Library;

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Long enough for a busy machine.
const PATIENCE: Duration = Duration::from_secs(120);

/// The installed libfabric. Without one a test is skipped, unless a full run requires it.
pub fn library() -> Option<Library> {
    let skip = |error| {
        assert!(std::env::var_os("EVFAB_REQUIRE_LIBFABRIC").is_none(), "{error}");
        let test = std::thread::current();
        let _ = writeln!(std::io::stderr(), "SKIPPED {}: no libfabric", test.name().unwrap());
    };
    Library::load().map_err(skip).ok()
}
