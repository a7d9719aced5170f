//! Opening a transport.

use evfab_api::SetupError;
use evfab_api::provider::Engine;

use crate::{LibfabricProvider, Options};

/// A transport over libfabric, from [`Options::open`].
pub type LibfabricTransport = Engine<LibfabricProvider>;

impl Options {
    /// Opens a transport for the calling thread.
    ///
    /// # Errors
    ///
    /// - [`Unavailable`](evfab_api::ErrorKind::Unavailable) if libfabric does not load, or offers no
    ///   such provider or device. The message says what it does offer.
    /// - [`Unsupported`](evfab_api::ErrorKind::Unsupported) if the provider would ignore the traffic
    ///   class.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// use evfab::Transport;
    ///
    /// let transport = evfab::libfabric::Options::new().provider("verbs").open()?;
    /// println!("running on {}", transport.info());
    /// # Ok::<(), evfab::SetupError>(())
    /// ```
    pub fn open(&self) -> Result<LibfabricTransport, SetupError> {
        Ok(Engine::new(self.open_provider()?, &self.transport))
    }

    /// Opens only the layer below the engine, to wrap it in
    /// [`Faulty`](evfab_api::provider::Faulty) or to study it.
    pub fn open_provider(&self) -> Result<LibfabricProvider, SetupError> {
        LibfabricProvider::open(self.load_library()?, self)
    }
}
