use evfab_api::provider::Engine;
use evfab_api::{SetupError, TransportOptions};

use crate::{LibfabricProvider, LibfabricTransport, Library};

/// Which libfabric, provider and device to open. What is left out, evfab picks;
/// [`Transport::info`](evfab_api::Transport::info) then says what it picked.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(crate) library: Option<Library>,
    pub(crate) provider: Option<String>,
    pub(crate) device: Option<String>,
    pub(crate) transport: TransportOptions,
    pub(crate) busy_poll: bool,
}

impl Options {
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

    /// Uses this provider, such as `verbs`, `tcp` or `shm`, and never another in its place.
    ///
    /// Its connected endpoints are used if it has any, and its connectionless ones otherwise.
    /// Append `:rdm`, as in `tcp:rdm`, to use only the latter.
    #[must_use]
    pub fn provider(self, name: impl Into<String>) -> Self {
        Self { provider: Some(name.into()), ..self }
    }

    /// Uses this device (`mlx5_0`), network interface (`ib0`) or local IP address.
    #[must_use]
    pub fn device(self, name: impl Into<String>) -> Self {
        Self { device: Some(name.into()), ..self }
    }

    /// Sets queue depths and other sizes.
    #[must_use]
    pub fn transport(self, options: TransportOptions) -> Self {
        Self { transport: options, ..self }
    }

    /// For a thread that never sleeps: the completion queue gets no wait descriptor, which is faster
    /// on tcp. Sleeping still works, but by naps, as
    /// [`PROVIDER_WAKES`](evfab_api::Capabilities::PROVIDER_WAKES) is then not declared.
    #[must_use]
    pub fn for_busy_polling(self) -> Self {
        Self { busy_poll: true, ..self }
    }

    /// Opens a transport for the calling thread.
    pub fn open(&self) -> Result<LibfabricTransport, SetupError> {
        Ok(Engine::new(self.open_provider()?, &self.transport))
    }

    /// Opens only the layer below the engine, to wrap it in
    /// [`Faulty`](evfab_api::provider::Faulty) or to study it.
    pub fn open_provider(&self) -> Result<LibfabricProvider, SetupError> {
        LibfabricProvider::open(self.library.map_or_else(Library::load, Ok)?, self)
    }
}
