//! Which library, provider and device to open.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use evfab_api::{SetupError, TransportOptions};

use crate::startup_variables::{StartSettings, rnr_code};
use crate::{Library, TrafficClass};

/// Which libfabric, provider and device to open. What is left out, evfab picks;
/// [`Transport::info`](evfab_api::Transport::info) then says what it picked.
#[derive(Clone, Debug, Default)]
#[doc(alias("fi_getinfo", "hints"))]
pub struct Options {
    library: Option<Library>,
    library_file: Option<PathBuf>,
    pub(crate) provider: Option<String>,
    pub(crate) device: Option<String>,
    pub(crate) local_ip: Option<IpAddr>,
    pub(crate) transport: TransportOptions,
    pub(crate) busy_poll: bool,
    pub(crate) traffic_class: Option<TrafficClass>,
    pub(crate) zero_copy_above: Option<usize>,
    receiver_not_ready_delay: Option<Duration>,
}

impl Options {
    /// The most that [`receiver_not_ready_delay`](Self::receiver_not_ready_delay) takes.
    pub const LONGEST_RNR_DELAY: Duration = Duration::from_micros(655_360);

    /// The library of [`Library::load`], with its best provider: the first of
    /// [`Library::providers`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses this library.
    #[must_use]
    pub fn library(self, library: Library) -> Self {
        Self { library: Some(library), ..self }
    }

    /// Uses the library in this file, as [`Library::load_from`] would load it.
    #[must_use]
    pub fn library_file(self, path: impl Into<PathBuf>) -> Self {
        Self { library: None, library_file: Some(path.into()), ..self }
    }

    /// Uses this provider, such as `verbs`, `tcp` or `shm`, and never another in its place.
    ///
    /// Its connected endpoints are used if it has any, and its connectionless ones otherwise.
    /// Append `:rdm`, as in `tcp:rdm`, to use only the latter.
    #[must_use]
    pub fn provider(self, name: impl Into<String>) -> Self {
        Self { provider: Some(name.into()), ..self }
    }

    /// Uses this device (`mlx5_0`), network interface (`ib0`) or local IP address, and no other.
    ///
    /// Without it, verbs uses every device that has an address, and prefers the fastest.
    #[must_use]
    pub fn device(self, name: impl Into<String>) -> Self {
        Self { device: Some(name.into()), ..self }
    }

    /// Sets [`TransportInfo::local_ip`](evfab_api::TransportInfo::local_ip) on a fabric whose devices
    /// have no IP address, such as efa or cxi, where it is otherwise loopback. Channels there begin
    /// with a TCP connection, so give an address of this host that the other hosts can reach.
    ///
    /// Other providers take the address of their [`device`](Self::device).
    #[must_use]
    pub fn local_ip(self, ip: IpAddr) -> Self {
        Self { local_ip: Some(ip), ..self }
    }

    /// Asks the network for this class of service. A lossless RoCE network usually protects only one.
    ///
    /// Opening fails on a provider that would ignore the class. Give both ends the same.
    #[must_use]
    pub fn traffic_class(self, class: TrafficClass) -> Self {
        Self { traffic_class: Some(class), ..self }
    }

    /// On verbs, how long a peer's adapter waits before it sends a message again that found no
    /// receive posted here. It is rounded up to one of InfiniBand's steps, from 10 µs to 655.36 ms.
    /// libfabric's default is 640 µs. Other providers have no such wait.
    ///
    /// libfabric takes it only as it starts. So the options that first load a library set it for the
    /// whole process, and opening with another delay fails.
    #[must_use]
    pub fn receiver_not_ready_delay(self, delay: Duration) -> Self {
        Self { receiver_not_ready_delay: Some(delay), ..self }
    }

    /// On a connectionless fabric, sends messages of more than `bytes` without a copy, in place of
    /// the provider's default size. `usize::MAX` copies all of them.
    /// The two ends need not agree.
    ///
    /// Connected endpoints never copy, and providers with no zero-copy path always do.
    #[must_use]
    pub fn zero_copy_above(self, bytes: usize) -> Self {
        Self { zero_copy_above: Some(bytes), ..self }
    }

    /// Sets queue depths and other sizes.
    #[must_use]
    pub fn transport(self, options: TransportOptions) -> Self {
        Self { transport: options, ..self }
    }

    /// For a thread that never sleeps: the completion queue gets no wait descriptor, which is faster
    /// on tcp. Sleeping still works, but in short steps, as
    /// [`PROVIDER_WAKES`](evfab_api::Capabilities::PROVIDER_WAKES) is then not declared.
    #[must_use]
    pub fn for_busy_polling(self) -> Self {
        Self { busy_poll: true, ..self }
    }

    /// The library that [`open`](Self::open) uses. If this loads it, it starts with the settings that
    /// suit these options.
    pub fn load_library(&self) -> Result<Library, SetupError> {
        let rnr_code = self.receiver_not_ready_delay.map(rnr_code).transpose()?;
        let settings = StartSettings { provider: self.provider.as_deref(), rnr_code };
        let load = || Library::load_for(self.library_file.as_deref(), settings);
        let library = self.library.map_or_else(load, Ok)?;
        settings.check(library.rnr_code(), library).map(|()| library)
    }
}
