//! A provider that wraps another, and applies the injected faults.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use super::{
    Batch, ControlEvent, Dialect, Entry, Faults, OpId, Polled, Provider, Quirks, Registered,
    RegistrationFailure, RemoteAddress, Segment, SendMode, Sleeper, errno,
};
use crate::sync::lock;
use crate::{
    Access, Address, Call, HandleId, Queue, RawError, RemoteHandle, SetupError, Time, TransportInfo,
};

/// Wraps any [`Provider`] so that a test can inject faults through [`Faults`].
#[derive(Debug)]
pub struct Faulty<P> {
    inner: P,
    faults: Faults,
    /// Channels whose connect was failed here, so that `inner` has no endpoint for them.
    failed_connects: Vec<HandleId>,
    /// Completions that were turned into errors and not yet read.
    failed: VecDeque<(OpId, RawError)>,
}

impl<P: Provider> Faulty<P> {
    /// Wraps `inner`, which behaves as before until a fault is injected.
    pub fn new(inner: P) -> (Self, Faults) {
        let faults = Faults { script: Arc::default(), waker: inner.sleeper().waker() };
        let faulty = Self {
            inner,
            faults: faults.clone(),
            failed_connects: Vec::new(),
            failed: VecDeque::new(),
        };
        (faulty, faults)
    }

    fn admit(&self, call: Call) -> Result<(), RawError> {
        let busy = &mut lock(&self.faults.script).busy_posts;
        match busy.checked_sub(1) {
            Some(left) => *busy = left,
            None => return Ok(()),
        }
        Err(RawError::of_call(call, errno::EAGAIN))
    }

    fn registration_fault(&self, memory: Segment) -> Option<RegistrationFailure> {
        let script = &mut *lock(&self.faults.script);
        let (start, end) = (memory.start.addr(), memory.start.addr() + memory.len);
        let in_range =
            script.ranges.iter().find(|(range, _)| range.start < end && start < range.end);
        let mut fault = in_range.map(|(_, failure)| failure.clone());
        script.registrations.retain_mut(|(skip, failure)| {
            let due = *skip == 0;
            if due {
                fault = Some(failure.clone());
            }
            *skip = skip.saturating_sub(1);
            !due
        });
        fault
    }
}

/// Defines methods that only pass their call on.
macro_rules! forward {
    ($(fn $method:ident(&self $(, $argument:ident: $type:ty)*) -> $output:ty;)*) => {$(
        fn $method(&self $(, $argument: $type)*) -> $output { self.inner.$method($($argument),*) }
    )*};
    ($(fn $method:ident(&mut self $(, $argument:ident: $type:ty)*) $(-> $output:ty)?;)*) => {$(
        fn $method(&mut self $(, $argument: $type)*) $(-> $output)? { self.inner.$method($($argument),*) }
    )*};
}

// SAFETY: every access to memory is `inner`'s, under the same terms. An operation is reported as
// failed only after `inner` has completed it, and an endpoint is closed in `inner` if it has one.
unsafe impl<P: Provider> Provider for Faulty<P> {
    forward! {
        fn info(&self) -> TransportInfo;
        fn dialect(&self) -> Dialect;
        fn quirks(&self) -> Quirks;
        fn bytes_copied(&self) -> u64;
        fn sleeper(&self) -> Rc<dyn Sleeper>;
        fn coarse_now(&self) -> Time;
        fn handle_on(&self, channel: HandleId, handle: RemoteHandle) -> RemoteHandle;
        fn source_for(&self, peer: SocketAddr) -> Option<IpAddr>;
        fn has_address(&self, ip: IpAddr) -> bool;
    }

    forward! {
        fn leak_witness(&mut self, id: usize) -> Option<Box<dyn Send + Sync>>;
        fn listen(&mut self, listener: HandleId, address: &Address) -> Result<SocketAddr, SetupError>;
        fn close_listener(&mut self, listener: HandleId);
        fn resolve(&mut self, channel: HandleId, host: &str, port: u16);
        fn accept(&mut self, request: u64, channel: HandleId, data: &[u8]) -> Result<(), RawError>;
        fn reject(&mut self, request: u64, data: &[u8]) -> Result<(), RawError>;
        fn disconnect(&mut self, channel: HandleId);
        fn peek(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError>;
        fn discard(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError>;
    }

    fn was_used(&self) -> bool {
        self.inner.was_used() || !self.failed_connects.is_empty() || !self.failed.is_empty()
    }

    unsafe fn register(
        &mut self,
        memory: Segment,
        access: Access,
    ) -> Result<Registered, RegistrationFailure> {
        match self.registration_fault(memory) {
            Some(failure) => Err(failure),
            // SAFETY: the caller's promise is passed on.
            None => unsafe { self.inner.register(memory, access) },
        }
    }

    unsafe fn deregister(&mut self, id: usize) -> Result<(), RawError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.inner.deregister(id) }
    }

    fn connect(
        &mut self,
        channel: HandleId,
        peer: SocketAddr,
        data: &[u8],
    ) -> Result<(), RawError> {
        let fault = lock(&self.faults.script).connects.pop_front();
        let Some((raw, data)) = fault else { return self.inner.connect(channel, peer, data) };
        self.failed_connects.push(channel);
        self.faults.event_queue_error(channel, raw, &data);
        Ok(())
    }

    fn close_endpoint(&mut self, channel: HandleId) -> Result<(), RawError> {
        match self.failed_connects.extract_if(.., |failed| *failed == channel).count() {
            0 => self.inner.close_endpoint(channel),
            _ => Ok(()),
        }
    }

    unsafe fn inject(&mut self, channel: HandleId, message: Segment) -> Result<(), RawError> {
        self.admit(Call::Send)?;
        let script = &mut *lock(&self.faults.script);
        // An injected message has no completion to spoil, so the post fails instead.
        let wanted = |fault: &mut (_, _, _)| (fault.0, fault.1) == (channel, Queue::Send);
        if let Some((_, _, raw)) = script.completions.extract_if(.., wanted).next() {
            return Err(raw);
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { self.inner.inject(channel, message) }
    }

    unsafe fn send(
        &mut self,
        channel: HandleId,
        message: &[Segment],
        mode: SendMode,
        op: OpId,
    ) -> Result<(), RawError> {
        self.admit(Call::Send)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.inner.send(channel, message, mode, op) }
    }

    unsafe fn receive(
        &mut self,
        channel: HandleId,
        space: &[Segment],
        op: OpId,
    ) -> Result<(), RawError> {
        self.admit(Call::Recv)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.inner.receive(channel, space, op) }
    }

    unsafe fn write(
        &mut self,
        channel: HandleId,
        data: &[Segment],
        target: RemoteAddress,
        notification: Option<u32>,
        op: OpId,
    ) -> Result<(), RawError> {
        self.admit(Call::Write)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.inner.write(channel, data, target, notification, op) }
    }

    unsafe fn read(
        &mut self,
        channel: HandleId,
        space: &[Segment],
        source: RemoteAddress,
        op: OpId,
    ) -> Result<(), RawError> {
        self.admit(Call::Read)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.inner.read(channel, space, source, op) }
    }

    fn fence(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError> {
        self.admit(Call::Write)?;
        self.inner.fence(channel, op)
    }

    fn read_completions(&mut self, batch: &mut Batch) -> Polled {
        if let Some((op, raw)) = self.failed.pop_front() {
            return Polled::Failed(op, raw);
        }
        let polled = self.inner.read_completions(batch);
        let wanted = &mut lock(&self.faults.script).completions;
        if !wanted.is_empty() {
            batch.retain(|entry| {
                let Entry::Done { op, .. } = *entry else { return true };
                let hit =
                    |fault: &mut (_, _, _)| op.belongs_to(fault.0) && op.queue() == Some(fault.1);
                let fault = wanted.extract_if(.., hit).next();
                self.failed.extend(fault.map(|(_, _, raw)| (op, raw)));
                fault.is_none()
            });
        }
        polled
    }

    fn read_control(&mut self) -> Option<ControlEvent> {
        let injected = lock(&self.faults.script).control.pop_front();
        injected.or_else(|| self.inner.read_control())
    }

    fn try_wait(&mut self) -> bool {
        self.failed.is_empty()
            && lock(&self.faults.script).control.is_empty()
            && self.inner.try_wait()
    }
}
