//! One provider type for both kinds of endpoint.

use std::fmt;
use std::net::SocketAddr;
use std::rc::Rc;

use evfab_api::provider::{
    Batch, ControlEvent, Dialect, OpId, OsSleeper, Polled, Provider, Quirks, Registered,
    RegistrationFailure, RemoteAddress, Segment, SendMode, Sleeper,
};
use evfab_api::{Access, Address, HandleId, RawError, SetupError, Time, TransportInfo};

use crate::connected::Connected;
use crate::connectionless::Connectionless;
use crate::{Library, Options};

/// The [`Provider`] over libfabric, from [`Options::open_provider`].
pub struct LibfabricProvider(Endpoints);

enum Endpoints {
    Connected(Connected),
    Connectionless(Connectionless),
}

impl LibfabricProvider {
    pub(crate) fn open(library: Library, options: &Options) -> Result<Self, SetupError> {
        let offer = library.choose(options, Connected::depth_for(&options.transport))?;
        let provider = Self(if offer.is_connectionless() {
            Endpoints::Connectionless(Connectionless::open(library, offer, options)?)
        } else {
            Endpoints::Connected(Connected::open(library, offer, options)?)
        });
        tracing::debug!(transport = %provider.info(), %library, "opened");
        Ok(provider)
    }
}

impl fmt::Debug for LibfabricProvider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LibfabricProvider({})", self.info())
    }
}

/// Makes the same call on whichever kind `$endpoints` holds.
macro_rules! either {
    ($endpoints:expr, $method:ident($($argument:expr),*)) => {
        match $endpoints {
            Endpoints::Connected(provider) => provider.$method($($argument),*),
            Endpoints::Connectionless(provider) => provider.$method($($argument),*),
        }
    };
}

/// Defines methods that only pass their call on.
macro_rules! forward {
    ($(fn $method:ident(&self) -> $output:ty;)*) => {$(
        fn $method(&self) -> $output {
            either!(&self.0, $method())
        }
    )*};
    ($(fn $method:ident(&mut self $(, $argument:ident: $type:ty)*) $(-> $output:ty)?;)*) => {$(
        #[inline]
        fn $method(&mut self $(, $argument: $type)*) $(-> $output)? {
            either!(&mut self.0, $method($($argument),*))
        }
    )*};
    ($(unsafe fn $method:ident(&mut self $(, $argument:ident: $type:ty)*) -> $output:ty;)*) => {$(
        #[inline]
        unsafe fn $method(&mut self $(, $argument: $type)*) -> $output {
            // SAFETY: the caller's promise is passed on.
            unsafe { either!(&mut self.0, $method($($argument),*)) }
        }
    )*};
}

type Outcome = Result<(), RawError>;

// SAFETY: every call goes to one and the same provider, which keeps the terms.
unsafe impl Provider for LibfabricProvider {
    #[inline]
    fn coarse_now(&self) -> Time {
        OsSleeper::coarse_now()
    }

    forward! {
        fn info(&self) -> TransportInfo;
        fn dialect(&self) -> Dialect;
        fn quirks(&self) -> Quirks;
        fn was_used(&self) -> bool;
        fn sleeper(&self) -> Rc<dyn Sleeper>;
    }

    forward! {
        fn listen(&mut self, listener: HandleId, address: &Address) -> Result<SocketAddr, SetupError>;
        fn close_listener(&mut self, listener: HandleId);
        fn resolve(&mut self, channel: HandleId, host: &str, port: u16);
        fn connect(&mut self, channel: HandleId, peer: SocketAddr, data: &[u8]) -> Outcome;
        fn accept(&mut self, request: u64, channel: HandleId, data: &[u8]) -> Outcome;
        fn reject(&mut self, request: u64, data: &[u8]) -> Outcome;
        fn disconnect(&mut self, channel: HandleId);
        fn close_endpoint(&mut self, channel: HandleId) -> Outcome;
        fn fence(&mut self, channel: HandleId, op: OpId) -> Outcome;
        fn peek(&mut self, channel: HandleId, op: OpId) -> Outcome;
        fn discard(&mut self, channel: HandleId, op: OpId) -> Outcome;
        fn read_completions(&mut self, batch: &mut Batch) -> Polled;
        fn read_control(&mut self) -> Option<ControlEvent>;
        fn try_wait(&mut self) -> bool;
    }

    forward! {
        unsafe fn register(&mut self, memory: Segment, access: Access) -> Result<Registered, RegistrationFailure>;
        unsafe fn deregister(&mut self, id: usize) -> Outcome;
        unsafe fn inject(&mut self, channel: HandleId, message: Segment) -> Outcome;
        unsafe fn send(&mut self, channel: HandleId, message: &[Segment], mode: SendMode, op: OpId) -> Outcome;
        unsafe fn receive(&mut self, channel: HandleId, space: &[Segment], op: OpId) -> Outcome;
        unsafe fn write(
            &mut self, channel: HandleId, data: &[Segment], target: RemoteAddress,
            notification: Option<u32>, op: OpId
        ) -> Outcome;
        unsafe fn read(&mut self, channel: HandleId, space: &[Segment], source: RemoteAddress, op: OpId) -> Outcome;
    }
}
