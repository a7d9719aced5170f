//! The traits of a connectionless fabric, as thin calls into the world.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use evfab_api::provider::connectionless::{
    Arrival, Connectionless, ControlSockets, Fabric, FrameEndpoint, Lease, PeerMemory, Ready,
    Sender, Settings, TaggedEndpoint,
};
use evfab_api::provider::{ControlEvent, RegistrationFailure, Segment, Sleeper};
use evfab_api::{Access, Address, HandleId, RawError, SetupError, Time};

use super::Process;
use crate::world::{INJECT_SIZE, RdmCompletion};

/// Entries in one read, as the libfabric backend takes.
const BATCH: usize = 64;

pub(super) struct SimFabric {
    process: Rc<Process>,
    /// The world's number for each region.
    regions: BTreeMap<usize, usize>,
}

pub(super) fn open(process: Rc<Process>) -> Connectionless<SimFabric> {
    let world = process.world();
    let mut settings = Settings::new(process.info.clone(), "sim", world.packet_size(process.host));
    settings.peers = Some(world.hosts[process.host].peer_limit);
    if world.rdm.is_harsh {
        settings.pause_after_failure = Duration::from_micros(50);
    }
    drop(world);
    Connectionless::new(SimFabric { process, regions: BTreeMap::new() }, settings)
}

impl ControlSockets for SimFabric {
    fn listen(&mut self, listener: HandleId, address: &Address) -> Result<SocketAddr, SetupError> {
        self.process.world().listen(self.process.key, listener, address)
    }

    fn close_listener(&mut self, listener: HandleId) {
        let mut world = self.process.world();
        world.close_listener(self.process.key, listener);
        world.close_backlog(self.process.key, listener);
    }

    fn accept(&mut self, listener: HandleId) -> Result<Option<usize>, RawError> {
        Ok(self.process.world().accept_socket(self.process.key, listener))
    }

    fn connect(&mut self, peer: SocketAddr) -> Result<usize, RawError> {
        self.process.world().connect_socket(self.process.key, peer)
    }

    fn is_connected(&mut self, socket: usize) -> Result<bool, RawError> {
        self.process.world().is_socket_connected(socket)
    }

    fn addresses(&self, socket: usize) -> Result<(SocketAddr, SocketAddr), RawError> {
        self.process.world().socket_addresses(socket)
    }

    fn write(&mut self, socket: usize, bytes: &[u8]) -> Result<(), RawError> {
        self.process.world().write_socket(socket, bytes)
    }

    fn read(&mut self, socket: usize, space: &mut [u8]) -> Result<usize, RawError> {
        self.process.world().read_socket(socket, space)
    }

    fn close(&mut self, socket: usize) {
        self.process.world().close_socket(socket);
    }

    fn ready(&mut self) -> Vec<Ready> {
        self.process.world().ready_sockets(self.process.key)
    }
}

// SAFETY: `world::rdm::tagged` is the only code that touches registered memory, and sets out why it
// keeps to the terms.
unsafe impl Fabric for SimFabric {
    type Sockets = Self;
    type Frames = SimEndpoint;
    type Tagged = SimEndpoint;

    fn sockets(&mut self) -> &mut Self {
        self
    }

    fn sleeper(&self) -> Rc<dyn Sleeper> {
        self.process.sleeper.clone()
    }

    fn coarse_now(&self) -> Time {
        self.process.world().now
    }

    fn wake_at(&mut self, time: Time) {
        self.process.world().wake_at(self.process.key, time);
    }

    fn random(&mut self) -> u64 {
        rand::Rng::random(&mut self.process.world().random)
    }

    fn resolve(&mut self, channel: HandleId, host: &str, port: u16) {
        self.process.world().resolve(self.process.key, channel, host, port);
    }

    fn next_event(&mut self) -> Option<ControlEvent> {
        self.process.world().read_control(self.process.key)
    }

    /// It speaks for the endpoints and the sockets too.
    fn has_events(&self) -> bool {
        !self.process.world().try_wait(self.process.key)
    }

    fn source_for(&self, peer: SocketAddr) -> Option<IpAddr> {
        self.process.source_for(peer)
    }

    fn has_address(&self, ip: IpAddr) -> bool {
        self.process.world().has_address(self.process.host, ip)
    }

    fn open_frames(&mut self, _: Option<IpAddr>) -> Result<SimEndpoint, RawError> {
        SimEndpoint::open(&self.process, false)
    }

    fn has_tagged(&self) -> bool {
        true
    }

    fn open_tagged(&mut self, _: Option<IpAddr>) -> Result<SimEndpoint, RawError> {
        SimEndpoint::open(&self.process, true)
    }

    fn register(
        &mut self,
        region: usize,
        memory: Segment,
        access: Access,
    ) -> Result<bool, RegistrationFailure> {
        let registered = self.process.world().register(self.process.key, memory, access)?;
        self.regions.insert(region, registered.id);
        Ok(true)
    }

    fn deregister(&mut self, region: usize) {
        if let Some(id) = self.regions.remove(&region) {
            self.process.world().deregister(self.process.key, id);
        }
    }

    fn leak_witness(&mut self, region: usize) -> Option<Box<dyn Send + Sync>> {
        let id = *self.regions.get(&region)?;
        Some(Box::new(self.process.world().leak_witness(self.process.key, id)?))
    }

    fn lease(&mut self) -> Option<Lease> {
        let number = self.process.world().begin_lease(self.process.host);
        let mut terms = [0; Lease::LEN];
        terms[..8].copy_from_slice(&number.to_le_bytes());
        Some(Lease::new(terms, OwnLease { process: self.process.clone(), number }))
    }

    fn peer_memory(&mut self, terms: &[u8]) -> Option<Box<dyn PeerMemory>> {
        let number = u64::from_le_bytes(*terms.first_chunk()?);
        let can_pull = self.process.world().can_pull(self.process.host, number);
        can_pull.then(|| Box::new(PeersLease { process: self.process.clone(), number }) as _)
    }
}

struct OwnLease {
    process: Rc<Process>,
    number: u64,
}

impl Drop for OwnLease {
    fn drop(&mut self) {
        self.process.world().end_lease(self.number);
    }
}

struct PeersLease {
    process: Rc<Process>,
    number: u64,
}

impl PeerMemory for PeersLease {
    unsafe fn pull(
        &self,
        ranges: &mut dyn Iterator<Item = (usize, usize)>,
        space: &mut dyn Iterator<Item = Segment>,
    ) -> bool {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.process.world().pull((self.process.host, self.number), ranges, space) }
    }
}

/// For frames or for tagged messages.
pub(super) struct SimEndpoint {
    process: Rc<Process>,
    serial: u64,
    name: [u8; 8],
}

impl SimEndpoint {
    fn open(process: &Rc<Process>, is_tagged: bool) -> Result<Self, RawError> {
        let (serial, address) = process.world().open_rdm_endpoint(process.key, is_tagged)?;
        Ok(Self { process: process.clone(), serial, name: address.to_le_bytes() })
    }

    /// The world is not borrowed while `take` runs.
    fn read_batch(&self, take: impl FnMut(RdmCompletion)) -> Result<bool, RawError> {
        let next = || self.process.world().next_rdm_completion(self.serial);
        Ok(std::iter::from_fn(next).take(BATCH).map(take).count() > 0)
    }
}

impl Drop for SimEndpoint {
    fn drop(&mut self) {
        self.process.world().close_rdm_endpoint(self.serial);
    }
}

impl FrameEndpoint for SimEndpoint {
    fn name(&self) -> &[u8] {
        &self.name
    }

    fn insert(&mut self, name: &[u8]) -> Result<u64, RawError> {
        self.process.world().insert_address(self.serial, name)
    }

    fn remove(&mut self, entry: u64) {
        self.process.world().remove_address(self.serial, entry);
    }

    fn is_injected(&self, len: usize) -> bool {
        len <= INJECT_SIZE
    }

    fn send(
        &mut self,
        entry: u64,
        len: usize,
        sender: Sender,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), RawError> {
        self.process.world().send_frame(self.serial, entry, len, sender, fill)
    }

    fn read(&mut self, mut take: impl FnMut(Arrival<'_>)) -> Result<bool, RawError> {
        self.read_batch(|completion| match completion {
            RdmCompletion::Frame(frame) => {
                take(Arrival::Received(&frame));
                self.process.world().recycle(frame);
            }
            RdmCompletion::FrameSent(sender, outcome) => take(Arrival::Sent(sender, outcome)),
            RdmCompletion::FrameLost | RdmCompletion::Tagged(..) => take(Arrival::Lost),
        })
    }

    fn try_wait(&mut self) -> bool {
        true
    }
}

impl TaggedEndpoint for SimEndpoint {
    fn name(&self) -> &[u8] {
        &self.name
    }

    fn insert(&mut self, name: &[u8]) -> Result<u64, RawError> {
        self.process.world().insert_address(self.serial, name)
    }

    unsafe fn register(
        &mut self,
        region: usize,
        memory: Segment,
        _: Access,
    ) -> Result<usize, RawError> {
        self.process.world().register_tagged(self.serial, region, memory.len)
    }

    unsafe fn deregister(&mut self, region: usize) -> Result<(), RawError> {
        self.process.world().deregister_tagged(self.serial, region);
        Ok(())
    }

    unsafe fn send(
        &mut self,
        entry: u64,
        message: &[Segment],
        tag: u64,
        context: usize,
    ) -> Result<(), RawError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.process.world().send_tagged((self.serial, entry), message, tag, context) }
    }

    unsafe fn receive(
        &mut self,
        space: &[Segment],
        tag: u64,
        context: usize,
    ) -> Result<(), RawError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.process.world().receive_tagged(self.serial, space, tag, context) }
    }

    fn cancel(&mut self, context: usize) {
        self.process.world().cancel_tagged(self.serial, context);
    }

    fn read(
        &mut self,
        mut take: impl FnMut(usize, Result<usize, RawError>),
    ) -> Result<bool, RawError> {
        self.process.world().spoil_receives(self.serial);
        self.read_batch(|completion| {
            if let RdmCompletion::Tagged(context, outcome) = completion {
                self.process.world().end_tagged(self.serial, context);
                take(context, outcome);
            }
        })
    }

    fn try_wait(&mut self) -> bool {
        true
    }

    fn close(self) -> Result<(), RawError> {
        Ok(())
    }
}
