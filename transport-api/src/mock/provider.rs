//! A mock of the `Provider` trait.

use std::net::SocketAddr;
use std::rc::Rc;

use crate::provider::*;
use crate::{Access, Address, HandleId, RawError, SetupError, Time, TransportInfo};

mockall::mock! {
    #[derive(Debug)]
    pub Provider {}

    // SAFETY: expectations get raw addresses, which safe code can neither use nor pass on to
    // another provider.
    unsafe impl Provider for Provider {
        fn info(&self) -> TransportInfo;
        fn dialect(&self) -> Dialect;
        fn quirks(&self) -> Quirks;
        fn sleeper(&self) -> Rc<dyn Sleeper>;
        fn coarse_now(&self) -> Time;
        unsafe fn register(&mut self, memory: Segment, access: Access)
            -> Result<Registered, RegistrationFailure>;
        unsafe fn deregister(&mut self, id: usize) -> Result<(), RawError>;
        fn listen(&mut self, listener: HandleId, address: &Address) -> Result<SocketAddr, SetupError>;
        fn close_listener(&mut self, listener: HandleId);
        fn resolve(&mut self, channel: HandleId, host: &str, port: u16);
        fn connect(&mut self, channel: HandleId, peer: SocketAddr, data: &[u8]) -> Result<(), RawError>;
        fn accept(&mut self, request: u64, channel: HandleId, data: &[u8]) -> Result<(), RawError>;
        fn reject(&mut self, request: u64, data: &[u8]) -> Result<(), RawError>;
        fn close_endpoint(&mut self, channel: HandleId) -> Result<(), RawError>;
        unsafe fn inject(&mut self, channel: HandleId, message: Segment) -> Result<(), RawError>;
        unsafe fn send(&mut self, channel: HandleId, message: &[Segment], mode: SendMode, op: OpId)
            -> Result<(), RawError>;
        unsafe fn receive(&mut self, channel: HandleId, space: &[Segment], op: OpId)
            -> Result<(), RawError>;
        unsafe fn write(
            &mut self, channel: HandleId, data: &[Segment], target: RemoteAddress,
            notification: Option<u32>, op: OpId,
        ) -> Result<(), RawError>;
        unsafe fn read(&mut self, channel: HandleId, space: &[Segment], source: RemoteAddress, op: OpId)
            -> Result<(), RawError>;
        fn fence(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError>;
        fn peek(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError>;
        fn discard(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError>;
        fn read_completions(&mut self, batch: &mut Batch) -> Polled;
        fn read_control(&mut self) -> Option<ControlEvent>;
        fn try_wait(&mut self) -> bool;
    }
}
