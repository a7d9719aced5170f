//! A provider that does nothing, so that only evfab is measured.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU64;
use std::rc::Rc;

use evfab_api::provider::*;
use evfab_api::{
    Access, Address, Call, Error, ErrorKind, HandleId, RawError, SetupError, Step, Time,
    TransportInfo,
};

const NOT_HERE: Result<(), RawError> = Err(RawError::of_call(Call::Accept, errno::ENOSYS));

/// A provider that connects at once, takes one operation at a time and completes it at the next
/// poll, moving no byte. What a benchmark over it measures is evfab's own share.
#[derive(Debug)]
pub struct NullProvider {
    sleeper: Rc<OsSleeper>,
    connecting: Vec<HandleId>,
    /// The one operation in flight.
    posted: Option<NonZeroU64>,
}

impl NullProvider {
    /// It needs a few descriptors for its clock.
    pub fn new() -> std::io::Result<Self> {
        Ok(Self { sleeper: Rc::new(OsSleeper::new()?), connecting: Vec::new(), posted: None })
    }

    #[inline]
    fn complete(&mut self, op: OpId) -> Result<(), RawError> {
        if self.posted.is_some() {
            return Err(RawError::of_call(Call::Send, errno::EAGAIN));
        }
        self.posted = NonZeroU64::new(op.0);
        Ok(())
    }
}

// SAFETY: it never touches memory, and completes each operation once.
unsafe impl Provider for NullProvider {
    fn info(&self) -> TransportInfo {
        let mut info = TransportInfo::new("null", Ipv4Addr::LOCALHOST.into());
        info.limits.inject_size = 128;
        info
    }

    fn dialect(&self) -> Dialect {
        Dialect::Tcp
    }

    fn quirks(&self) -> Quirks {
        Quirks::empty()
    }

    fn sleeper(&self) -> Rc<dyn Sleeper> {
        self.sleeper.clone()
    }

    #[inline]
    fn coarse_now(&self) -> Time {
        OsSleeper::coarse_now()
    }

    unsafe fn register(
        &mut self,
        _: Segment,
        _: Access,
    ) -> Result<Registered, RegistrationFailure> {
        Ok(Registered::new(0, 0, 0, 0))
    }

    unsafe fn deregister(&mut self, _: usize) -> Result<(), RawError> {
        Ok(())
    }

    fn listen(&mut self, _: HandleId, _: &Address) -> Result<SocketAddr, SetupError> {
        Err(Error::new(ErrorKind::Unsupported, Step::Listen).into())
    }

    fn close_listener(&mut self, _: HandleId) {}

    fn resolve(&mut self, _: HandleId, _: &str, _: u16) {}

    fn connect(&mut self, channel: HandleId, _: SocketAddr, _: &[u8]) -> Result<(), RawError> {
        self.connecting.push(channel);
        Ok(())
    }

    fn accept(&mut self, _: u64, _: HandleId, _: &[u8]) -> Result<(), RawError> {
        NOT_HERE
    }

    fn reject(&mut self, _: u64, _: &[u8]) -> Result<(), RawError> {
        NOT_HERE
    }

    fn close_endpoint(&mut self, _: HandleId) -> Result<(), RawError> {
        Ok(())
    }

    #[inline]
    unsafe fn inject(&mut self, _: HandleId, _: Segment) -> Result<(), RawError> {
        Ok(())
    }

    #[inline]
    unsafe fn send(
        &mut self,
        _: HandleId,
        _: &[Segment],
        _: SendMode,
        op: OpId,
    ) -> Result<(), RawError> {
        self.complete(op)
    }

    #[inline]
    unsafe fn receive(&mut self, _: HandleId, _: &[Segment], op: OpId) -> Result<(), RawError> {
        self.complete(op)
    }

    unsafe fn write(
        &mut self,
        _: HandleId,
        _: &[Segment],
        _: RemoteAddress,
        _: Option<u32>,
        op: OpId,
    ) -> Result<(), RawError> {
        self.complete(op)
    }

    unsafe fn read(
        &mut self,
        _: HandleId,
        _: &[Segment],
        _: RemoteAddress,
        op: OpId,
    ) -> Result<(), RawError> {
        self.complete(op)
    }

    fn fence(&mut self, _: HandleId, op: OpId) -> Result<(), RawError> {
        self.complete(op)
    }

    #[inline]
    fn read_completions(&mut self, batch: &mut Batch) -> Polled {
        let Some(op) = self.posted.take() else { return Polled::Empty };
        batch.push(Entry::Done { op: OpId(op.get()), len: 0 });
        Polled::Entries
    }

    fn read_control(&mut self) -> Option<ControlEvent> {
        self.connecting.pop().map(|channel| ControlEvent::Connected { channel, data: Vec::new() })
    }

    fn try_wait(&mut self) -> bool {
        self.posted.is_none() && self.connecting.is_empty()
    }
}
