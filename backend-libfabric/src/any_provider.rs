//! One provider type for every kind of endpoint.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use evfab_api::provider::{
    Batch, ControlEvent, Dialect, OpId, OsSleeper, Polled, Provider, Quirks, Registered,
    RegistrationFailure, RemoteAddress, Segment, SendMode, Sleeper,
};
use evfab_api::{
    Access, Address, HandleId, RawError, RemoteHandle, SetupError, Time, TransportInfo,
};

use crate::connected::{Connected, MultiDevice};
use crate::connectionless::{self, Connectionless};
use crate::ffi::Info;
use crate::os::{is_local, source_towards};
use crate::{Library, Options};

/// The [`Provider`] over libfabric, from [`Options::open_provider`].
#[derive(derive_more::Debug)]
#[debug("LibfabricProvider({})", self.info())]
pub struct LibfabricProvider(Endpoints);

// A transport has one, and a box would cost every call a load.
#[allow(clippy::large_enum_variant)]
enum Endpoints {
    Connected(Connected),
    Connectionless(Connectionless),
    MultiDevice(MultiDevice),
}

impl LibfabricProvider {
    pub(crate) fn open(library: Library, options: &Options) -> Result<Self, SetupError> {
        let open = |offers: Vec<Info>| {
            Ok(Self(if offers[0].is_connectionless() {
                Endpoints::Connectionless(connectionless::open(library, offers, options)?)
            } else {
                match <[_; 1]>::try_from(Connected::open_each(library, offers, options)?) {
                    Ok([only]) => Endpoints::Connected(only),
                    Err(several) => Endpoints::MultiDevice(MultiDevice::new(several)),
                }
            }))
        };
        let provider =
            library.open_best(options, Connected::depth_for(&options.transport), open)?;
        for workaround in library.workarounds_off(&provider.info().backend) {
            let without = workaround.without;
            tracing::warn!(%library, "a workaround is off, as this version is new to evfab. {without}");
        }
        tracing::debug!(transport = %provider.info(), %library, "opened");
        Ok(provider)
    }
}

/// Makes the same call on whichever kind `$endpoints` holds.
macro_rules! either {
    ($endpoints:expr, $method:ident($($argument:expr),*)) => {
        match $endpoints {
            Endpoints::Connected(provider) => provider.$method($($argument),*),
            Endpoints::Connectionless(provider) => provider.$method($($argument),*),
            Endpoints::MultiDevice(provider) => provider.$method($($argument),*),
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

    fn handle_on(&self, channel: HandleId, handle: RemoteHandle) -> RemoteHandle {
        either!(&self.0, handle_on(channel, handle))
    }

    fn source_for(&self, peer: SocketAddr) -> Option<IpAddr> {
        either!(&self.0, source_for(peer)).or_else(|| source_towards(peer).ok())
    }

    fn has_address(&self, ip: IpAddr) -> bool {
        is_local(ip)
    }

    forward! {
        fn info(&self) -> TransportInfo;
        fn dialect(&self) -> Dialect;
        fn quirks(&self) -> Quirks;
        fn was_used(&self) -> bool;
        fn bytes_copied(&self) -> u64;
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
