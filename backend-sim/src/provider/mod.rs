//! One process's view of the world, as a `Provider`.

mod connected;
mod rdm;

use std::cell::RefMut;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use evfab_api::provider::connectionless::Connectionless;
use evfab_api::provider::{
    Batch, ControlEvent, Dialect, OpId, Polled, Provider, Quirks, Registered, RegistrationFailure,
    RemoteAddress, Segment, SendMode, Sleeper,
};
use evfab_api::{Access, Address, HandleId, RawError, SetupError, Time, TransportInfo};

use self::connected::Connected;
use self::rdm::SimFabric;
use crate::runtime::Runtime;
use crate::sleeper::SimSleeper;
use crate::world::World;

/// A transport in the simulator, from [`Node::open`](crate::Node::open).
pub type SimTransport = evfab_api::provider::Engine<SimProvider>;

/// A process in the world, which ends as this is dropped.
struct Process {
    runtime: Rc<Runtime>,
    host: usize,
    key: usize,
    sleeper: Rc<SimSleeper>,
    info: TransportInfo,
}

impl Process {
    #[inline]
    fn world(&self) -> RefMut<'_, World> {
        self.runtime.world.borrow_mut()
    }

    /// A device keeps the address that it was opened with. A socket takes one from its route.
    fn source_for(&self, peer: SocketAddr) -> Option<IpAddr> {
        let source = if peer.ip().is_loopback() { peer.ip() } else { self.info.local_ip };
        let world = self.world();
        (world.profile.has_queue_pairs() || world.has_address(self.host, source)).then_some(source)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.world().remove_process(self.key);
    }
}

enum Endpoints {
    Connected(Connected),
    Connectionless(Box<Connectionless<SimFabric>>),
}

/// One process's view of the simulated fabric, from [`Node::open_provider`](crate::Node::open_provider).
///
/// Dropping it looks to its peers like the end of its process.
#[derive(derive_more::Debug)]
#[debug("SimProvider({} at {})", self.process.info.backend, self.process.info.local_ip)]
pub struct SimProvider {
    endpoints: Endpoints,
    process: Rc<Process>,
}

impl SimProvider {
    pub(crate) fn new(runtime: Rc<Runtime>, host: usize, in_flight: usize) -> Self {
        let mut world = runtime.world.borrow_mut();
        let (profile, key) = (world.profile, world.add_process(host, in_flight));
        let (info, sleeper) =
            (profile.info(world.hosts[host].ip, in_flight), world.processes[key].sleeper);
        drop(world);
        let sleeper = Rc::new(SimSleeper::new(runtime.clone(), sleeper, Some(key)));
        let process = Rc::new(Process { runtime, host, key, sleeper, info });
        let endpoints = match profile.is_connectionless() {
            true => Endpoints::Connectionless(Box::new(rdm::open(process.clone()))),
            false => Endpoints::Connected(Connected(process.clone())),
        };
        Self { endpoints, process }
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
    ($(fn $method:ident(&self $(, $argument:ident: $type:ty)*) -> $output:ty;)*) => {$(
        #[inline]
        fn $method(&self $(, $argument: $type)*) -> $output {
            either!(&self.endpoints, $method($($argument),*))
        }
    )*};
    ($(fn $method:ident(&mut self $(, $argument:ident: $type:ty)*) $(-> $output:ty)?;)*) => {$(
        fn $method(&mut self $(, $argument: $type)*) $(-> $output)? {
            either!(&mut self.endpoints, $method($($argument),*))
        }
    )*};
    ($(unsafe fn $method:ident(&mut self $(, $argument:ident: $type:ty)*) -> $output:ty;)*) => {$(
        unsafe fn $method(&mut self $(, $argument: $type)*) -> $output {
            // SAFETY: the caller's promise is passed on.
            unsafe { either!(&mut self.endpoints, $method($($argument),*)) }
        }
    )*};
}

type Outcome = Result<(), RawError>;

// SAFETY: every call goes to one and the same provider, which keeps the terms. Dropping it ends its
// process, and so closes its endpoints.
unsafe impl Provider for SimProvider {
    fn read_completions(&mut self, batch: &mut Batch) -> Polled {
        let Process { runtime, host, key, .. } = &*self.process;
        runtime.executor.set_current_host(*host);
        let polled = either!(&mut self.endpoints, read_completions(batch));
        let empty_polls = self.process.world().count_poll(*key, polled == Polled::Empty);
        empty_polls.into_iter().for_each(|empty_polls| runtime.spin(*host, *key, empty_polls));
        polled
    }

    forward! {
        fn info(&self) -> TransportInfo;
        fn dialect(&self) -> Dialect;
        fn quirks(&self) -> Quirks;
        fn sleeper(&self) -> Rc<dyn Sleeper>;
        fn coarse_now(&self) -> Time;
        fn was_used(&self) -> bool;
        fn bytes_copied(&self) -> u64;
        fn source_for(&self, peer: SocketAddr) -> Option<IpAddr>;
        fn has_address(&self, ip: IpAddr) -> bool;
    }

    forward! {
        fn leak_witness(&mut self, id: usize) -> Option<Box<dyn Send + Sync>>;
        fn listen(&mut self, listener: HandleId, address: &Address) -> Result<SocketAddr, SetupError>;
        fn close_listener(&mut self, listener: HandleId);
        fn resolve(&mut self, channel: HandleId, host: &str, port: u16);
        fn connect(&mut self, channel: HandleId, peer: SocketAddr, data: &[u8]) -> Outcome;
        fn accept(&mut self, request: u64, channel: HandleId, data: &[u8]) -> Outcome;
        fn reject(&mut self, request: u64, data: &[u8]) -> Outcome;
        fn disconnect(&mut self, channel: HandleId);
        fn close_endpoint(&mut self, channel: HandleId) -> Outcome;
        fn fence(&mut self, channel: HandleId, op: OpId) -> Outcome;
        fn discard(&mut self, channel: HandleId, op: OpId) -> Outcome;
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
