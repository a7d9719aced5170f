//! What an event builder needs around it to take data in an experiment.
//!
//! - [`description`] reads the TOML file that describes a whole run.
//! - [`files`] writes built events to run files, and reads, checks and replays them.
//! - [`consumers`] hands blocks to other processes, and [`producers`] takes fragments from one.
//! - `metrics`, with the feature of that name, serves the nodes' counts to Prometheus.
//! - [`placement`] puts a node on the cores and the memory beside its adapter.

mod block;
pub mod consumers;
pub mod description;
mod error;
pub mod files;
mod local_socket;
mod lockstep;
#[cfg(feature = "metrics")]
pub mod metrics;
#[allow(unsafe_code)]
mod os;
mod page;
pub mod placement;
pub mod producers;
mod totals;

pub use block::{StoredBlock, StoredEvent};
pub use error::Error;
pub use totals::{Digest, Totals};

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

fn spawn(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<std::thread::JoinHandle<()>, Error> {
    let thread = std::thread::Builder::new().name(name.into());
    thread.spawn(work).map_err(|error| Error::system("start a thread", error))
}
