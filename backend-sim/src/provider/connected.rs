//! The `Provider` trait for connected endpoints, as thin calls into the world.

use std::cell::RefMut;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use evfab_api::provider::{
    Batch, ControlEvent, Dialect, OpId, Polled, Provider, Quirks, Registered, RegistrationFailure,
    RemoteAddress, Segment, SendMode, Sleeper, errno,
};
use evfab_api::{Access, Address, Call, HandleId, RawError, SetupError, Time, TransportInfo};

use super::Process;
use crate::world::{Transfer, World};

pub(super) struct Connected(pub(super) Rc<Process>);

impl Connected {
    #[inline]
    fn world(&self) -> RefMut<'_, World> {
        self.0.world()
    }
}

// SAFETY: `world::delivery` is the only code that touches memory after a call has returned, and
// sets out why it keeps to the terms.
unsafe impl Provider for Connected {
    fn info(&self) -> TransportInfo {
        self.0.info.clone()
    }

    fn dialect(&self) -> Dialect {
        self.world().profile.dialect()
    }

    fn quirks(&self) -> Quirks {
        self.world().profile.quirks()
    }

    fn sleeper(&self) -> Rc<dyn Sleeper> {
        self.0.sleeper.clone()
    }

    #[inline]
    fn coarse_now(&self) -> Time {
        self.world().now
    }

    fn was_used(&self) -> bool {
        self.world().has_had_endpoints(self.0.key)
    }

    unsafe fn register(
        &mut self,
        memory: Segment,
        access: Access,
    ) -> Result<Registered, RegistrationFailure> {
        self.world().register(self.0.key, memory, access)
    }

    unsafe fn deregister(&mut self, id: usize) -> Result<(), RawError> {
        self.world().deregister(self.0.key, id);
        Ok(())
    }

    fn leak_witness(&mut self, id: usize) -> Option<Box<dyn Send + Sync>> {
        Some(Box::new(self.world().leak_witness(self.0.key, id)?))
    }

    fn source_for(&self, peer: SocketAddr) -> Option<IpAddr> {
        self.0.source_for(peer)
    }

    fn has_address(&self, ip: IpAddr) -> bool {
        self.world().has_address(self.0.host, ip)
    }

    fn listen(&mut self, listener: HandleId, address: &Address) -> Result<SocketAddr, SetupError> {
        self.world().listen(self.0.key, listener, address)
    }

    fn close_listener(&mut self, listener: HandleId) {
        self.world().close_listener(self.0.key, listener);
    }

    fn resolve(&mut self, channel: HandleId, host: &str, port: u16) {
        self.world().resolve(self.0.key, channel, host, port);
    }

    fn connect(
        &mut self,
        channel: HandleId,
        peer: SocketAddr,
        data: &[u8],
    ) -> Result<(), RawError> {
        self.world().connect(self.0.key, channel, peer, data)
    }

    fn accept(&mut self, request: u64, channel: HandleId, data: &[u8]) -> Result<(), RawError> {
        self.world().accept(self.0.key, request, channel, data)
    }

    fn reject(&mut self, request: u64, data: &[u8]) -> Result<(), RawError> {
        self.world().reject(self.0.key, request, data)
    }

    fn disconnect(&mut self, channel: HandleId) {
        self.world().disconnect(self.0.key, channel);
    }

    fn close_endpoint(&mut self, channel: HandleId) -> Result<(), RawError> {
        let mut world = self.world();
        world.let_adapter_work(self.0.key, channel);
        world.close_endpoint(self.0.key, channel);
        Ok(())
    }

    unsafe fn inject(&mut self, channel: HandleId, message: Segment) -> Result<(), RawError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.world().post(self.0.key, channel, &[message], Transfer::Inject) }
    }

    unsafe fn send(
        &mut self,
        channel: HandleId,
        message: &[Segment],
        _: SendMode,
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.world().post(self.0.key, channel, message, Transfer::Send(op)) }
    }

    unsafe fn receive(
        &mut self,
        channel: HandleId,
        space: &[Segment],
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.world().post_receive(self.0.key, channel, Some(space), op) }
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
        unsafe { self.world().post(self.0.key, channel, data, write) }
    }

    unsafe fn read(
        &mut self,
        channel: HandleId,
        space: &[Segment],
        source: RemoteAddress,
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.world().post(self.0.key, channel, space, Transfer::Read(source, op)) }
    }

    fn fence(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError> {
        op.check_housekeeping()?;
        // SAFETY: a fence has no memory.
        unsafe { self.world().post(self.0.key, channel, &[], Transfer::Fence(op)) }
    }

    fn discard(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError> {
        op.check_housekeeping()?;
        if !self.quirks().contains(Quirks::HEAD_OF_LINE_BLOCKING) {
            return Err(RawError::of_call(Call::Recv, errno::ENOSYS));
        }
        // SAFETY: a discard has no memory.
        unsafe { self.world().post_receive(self.0.key, channel, None, op) }
    }

    fn read_completions(&mut self, batch: &mut Batch) -> Polled {
        self.world().read_completions(self.0.key, batch)
    }

    fn read_control(&mut self) -> Option<ControlEvent> {
        self.world().read_control(self.0.key)
    }

    fn try_wait(&mut self) -> bool {
        self.world().try_wait(self.0.key)
    }
}
