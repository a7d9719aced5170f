//! A transport on a thread of its own.

use std::sync::mpsc;
use std::time::Duration;

use rustix::thread::{CpuSet, sched_setaffinity};

use super::TransportHandle;
use crate::error::cause;
use crate::{SetupError, Step, Transport};

/// How [`TransportHandle::spawn`] runs its thread. By default it is not pinned, and sleeps
/// whenever it has nothing to do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ThreadOptions {
    /// The thread's name. Default `evfab`.
    pub name: String,
    /// The only CPU that it runs on.
    pub cpu: Option<usize>,
    /// How long it polls after the last work, before it sleeps.
    pub spin: Duration,
}

impl Default for ThreadOptions {
    fn default() -> Self {
        Self { name: "evfab".into(), cpu: None, spin: Duration::ZERO }
    }
}

impl ThreadOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the thread's name.
    #[must_use]
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Pins the thread to one CPU, before it opens the transport.
    #[must_use]
    pub fn pin(self, cpu: usize) -> Self {
        Self { cpu: Some(cpu), ..self }
    }

    /// Polls for this long after the last work before it sleeps. With `Duration::MAX` it never
    /// sleeps, and takes a whole core.
    #[must_use]
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin, ..self }
    }
}

fn pin(cpu: usize) -> Result<(), SetupError> {
    let refused = || cause::CANNOT_PIN.at(Step::Open).explain(format!("CPU {cpu}"));
    if cpu >= CpuSet::MAX_CPU {
        return Err(refused());
    }
    let mut cpus = CpuSet::new();
    cpus.set(cpu);
    sched_setaffinity(None, &cpus).map_err(|_| refused())
}

impl TransportHandle {
    /// Starts a thread, on which `open` makes the transport, and waits for that. The thread ends
    /// as its [`Driver`](super::Driver) does.
    ///
    /// # Errors
    ///
    /// - The error of `open`.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if this process may not use the CPU, or
    ///   the name has a zero byte.
    /// - [`Exhausted`](crate::ErrorKind::Exhausted) if the system refuses the thread.
    ///
    /// # Panics
    ///
    /// If `open` does.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// use evfab::handle::{ThreadOptions, TransportHandle};
    ///
    /// let thread = ThreadOptions::new().pin(3).spin(std::time::Duration::MAX);
    /// let net = TransportHandle::spawn(&thread, || evfab::libfabric::Options::new().open())?;
    /// # Ok::<(), evfab::SetupError>(())
    /// ```
    pub fn spawn<T: Transport>(
        options: &ThreadOptions,
        open: impl FnOnce() -> Result<T, SetupError> + Send + 'static,
    ) -> Result<Self, SetupError> {
        let ThreadOptions { name, cpu, spin } = options.clone();
        if name.contains('\0') {
            return Err(cause::INVALID.at(Step::Open).explain("the thread's name has a zero byte"));
        }
        let (sender, opened) = mpsc::channel();
        let run = move || match cpu.map_or(Ok(()), pin).and_then(|()| open()) {
            Ok(transport) => {
                let (handle, driver) = Self::new(transport);
                driver.set_spin(spin);
                drop(sender.send(Ok(handle)));
                driver.run_blocking();
            }
            Err(error) => drop(sender.send(Err(error))),
        };
        let thread = std::thread::Builder::new().name(name).spawn(run);
        let thread =
            thread.map_err(|error| cause::NO_THREAD.at(Step::Open).explain(error.to_string()))?;
        opened.recv().unwrap_or_else(|_| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            Err(cause::DRIVER_ENDED.at(Step::Open).into())
        })
    }
}
