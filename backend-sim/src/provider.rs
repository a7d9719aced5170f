//! The `Provider` trait, as thin calls into the world.

use std::cell::RefMut;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use evfab_api::provider::{
    Batch, ControlEvent, Dialect, OpId, Polled, Provider, Quirks, Registered, RegistrationFailure,
    RemoteAddress, Segment, SendMode, Sleeper, errno,
};
use evfab_api::{Access, Address, Call, HandleId, RawError, SetupError, Time, TransportInfo};

use crate::runtime::Runtime;
use crate::sleeper::SimSleeper;
use crate::world::{Transfer, World};

/// A transport in the simulator, from [`Node::open`](crate::Node::open).
pub type SimTransport = evfab_api::provider::Engine<SimProvider>;

/// One process's view of the simulated fabric, from [`Node::open_provider`](crate::Node::open_provider).
///
/// Dropping it looks to its peers like the end of its process.
#[derive(derive_more::Debug)]
#[debug("SimProvider({} at {})", self.info.backend, self.info.local_ip)]
pub struct SimProvider {
    runtime: Rc<Runtime>,
    host: usize,
    process: usize,
    sleeper: Rc<SimSleeper>,
    info: TransportInfo,
}

impl SimProvider {
    pub(crate) fn new(runtime: Rc<Runtime>, host: usize, in_flight: usize) -> Self {
        let mut world = runtime.world.borrow_mut();
        let info = world.profile.info(world.hosts[host].ip, in_flight);
        let process = world.add_process(host, in_flight);
        let key = world.processes[process].sleeper;
        drop(world);
        let sleeper = Rc::new(SimSleeper::new(runtime.clone(), key, Some(process)));
        Self { runtime, host, process, sleeper, info }
    }

    #[inline]
    fn world(&self) -> RefMut<'_, World> {
        self.runtime.world.borrow_mut()
    }
}

// SAFETY: `world::delivery` is the only code that touches memory after a call has returned, and
// sets out why it keeps to the terms. Dropping the provider closes its endpoints.
unsafe impl Provider for SimProvider {
    fn info(&self) -> TransportInfo {
        self.info.clone()
    }

    fn dialect(&self) -> Dialect {
        self.world().profile.dialect()
    }

    fn quirks(&self) -> Quirks {
        self.world().profile.quirks()
    }

    fn sleeper(&self) -> Rc<dyn Sleeper> {
        self.sleeper.clone()
    }

    #[inline]
    fn coarse_now(&self) -> Time {
        self.world().now
    }

    fn was_used(&self) -> bool {
        self.world().has_had_endpoints(self.process)
    }

    unsafe fn register(
        &mut self,
        memory: Segment,
        access: Access,
    ) -> Result<Registered, RegistrationFailure> {
        self.world().register(self.process, memory, access)
    }

    unsafe fn deregister(&mut self, id: usize) -> Result<(), RawError> {
        self.world().deregister(self.process, id);
        Ok(())
    }

    fn leak_witness(&mut self, id: usize) -> Option<Box<dyn Send + Sync>> {
        Some(Box::new(self.world().leak_witness(self.process, id)?))
    }

    /// A device keeps the address that it was opened with. A socket takes one from its route.
    fn source_for(&self, peer: SocketAddr) -> Option<IpAddr> {
        let source = if peer.ip().is_loopback() { peer.ip() } else { self.info.local_ip };
        let is_tied = self.world().profile.has_queue_pairs();
        (is_tied || self.has_address(source)).then_some(source)
    }

    fn has_address(&self, ip: IpAddr) -> bool {
        self.world().has_address(self.host, ip)
    }

    fn listen(&mut self, listener: HandleId, address: &Address) -> Result<SocketAddr, SetupError> {
        self.world().listen(self.process, listener, address)
    }

    fn close_listener(&mut self, listener: HandleId) {
        self.world().close_listener(self.process, listener);
    }

    fn resolve(&mut self, channel: HandleId, host: &str, port: u16) {
        self.world().resolve(self.process, channel, host, port);
    }

    fn connect(
        &mut self,
        channel: HandleId,
        peer: SocketAddr,
        data: &[u8],
    ) -> Result<(), RawError> {
        self.world().connect(self.process, channel, peer, data)
    }

    fn accept(&mut self, request: u64, channel: HandleId, data: &[u8]) -> Result<(), RawError> {
        self.world().accept(self.process, request, channel, data)
    }

    fn reject(&mut self, request: u64, data: &[u8]) -> Result<(), RawError> {
        self.world().reject(self.process, request, data)
    }

    fn disconnect(&mut self, channel: HandleId) {
        self.world().disconnect(self.process, channel);
    }

    fn close_endpoint(&mut self, channel: HandleId) -> Result<(), RawError> {
        let mut world = self.world();
        world.let_adapter_work(self.process, channel);
        world.close_endpoint(self.process, channel);
        Ok(())
    }

    unsafe fn inject(&mut self, channel: HandleId, message: Segment) -> Result<(), RawError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.world().post(self.process, channel, &[message], Transfer::Inject) }
    }

    unsafe fn send(
        &mut self,
        channel: HandleId,
        message: &[Segment],
        _: SendMode,
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.world().post(self.process, channel, message, Transfer::Send(op)) }
    }

    unsafe fn receive(
        &mut self,
        channel: HandleId,
        space: &[Segment],
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.world().post_receive(self.process, channel, Some(space), op) }
    }

    unsafe fn write(
        &mut self,
        channel: HandleId,
        data: &[Segment],
        target: RemoteAddress,
        notification: Option<u32>,
        op: OpId,
    ) -> Result<(), RawError> {
        let write = Transfer::Write(target, notification, op);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.world().post(self.process, channel, data, write) }
    }

    unsafe fn read(
        &mut self,
        channel: HandleId,
        space: &[Segment],
        source: RemoteAddress,
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.world().post(self.process, channel, space, Transfer::Read(source, op)) }
    }

    fn fence(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError> {
        op.check_housekeeping()?;
        // SAFETY: a fence has no memory.
        unsafe { self.world().post(self.process, channel, &[], Transfer::Fence(op)) }
    }

    fn discard(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError> {
        op.check_housekeeping()?;
        if !self.quirks().contains(Quirks::HEAD_OF_LINE_BLOCKING) {
            return Err(RawError::of_call(Call::Recv, errno::ENOSYS));
        }
        // SAFETY: a discard has no memory.
        unsafe { self.world().post_receive(self.process, channel, None, op) }
    }

    fn read_completions(&mut self, batch: &mut Batch) -> Polled {
        self.runtime.executor.set_current_host(self.host);
        let mut world = self.world();
        let polled = world.read_completions(self.process, batch);
        if polled == Polled::Empty
            && let Some(empty_polls) = world.count_empty_poll(self.process)
        {
            drop(world);
            self.runtime.spin(self.host, self.process, empty_polls);
        }
        polled
    }

    fn read_control(&mut self) -> Option<ControlEvent> {
        self.world().read_control(self.process)
    }

    fn try_wait(&mut self) -> bool {
        self.world().try_wait(self.process)
    }
}

impl Drop for SimProvider {
    fn drop(&mut self) {
        self.world().remove_process(self.process);
    }
}
