//! A provider that records the engine's calls, and answers only as the test says.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Wake, Waker};

use evfab_api::provider::*;
use evfab_api::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Connect(SocketAddr),
    Reject(u64),
    CloseListener,
    Deregister,
    Inject,
    Send { op: OpId, parts: usize, more: bool },
    Receive(OpId),
    Rma(OpId),
    Fence(OpId),
    Peek(OpId),
    Discard(OpId),
}

#[derive(Default)]
pub struct Wakes(pub AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

#[derive(Default)]
pub struct Script {
    pub calls: RefCell<Vec<Call>>,
    pub completions: RefCell<VecDeque<(OpId, Result<usize, RawError>)>>,
    pub control: RefCell<VecDeque<ControlEvent>>,
    pub control_reads: Cell<usize>,
    pub now: Cell<Time>,
    /// Moves only when the test says, as the kernel's coarse clock lags.
    pub coarse_now: Cell<Time>,
    pub sleeps: RefCell<Vec<Sleep>>,
    pub wakes: Arc<Wakes>,
    pub gives_all_at_once: Cell<bool>,
    pub has_lost_its_address: Cell<bool>,
    pub panics_at_close: Cell<bool>,
    pub is_busy: Cell<bool>,
    pub has_standing_signal: Cell<bool>,
    pub refuses_to_close: Cell<bool>,
}

impl Sleeper for Script {
    fn now(&self) -> Time {
        self.now.get()
    }

    fn waker(&self) -> Waker {
        self.wakes.clone().into()
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn is_signalled(&self) -> bool {
        self.has_standing_signal.get()
    }

    fn arm(&self, sleep: Sleep) -> Armed {
        if self.is_signalled() && sleep.back_off.is_none() {
            return Armed::Signalled;
        }
        self.sleeps.borrow_mut().push(sleep);
        Armed::Yes
    }

    fn block(&self) {}

    fn notify(&self, _: &Waker) {}
}

pub struct Scripted {
    pub script: Rc<Script>,
    pub limits: Limits,
    pub quirks: Quirks,
}

type Outcome = Result<(), RawError>;

impl Scripted {
    fn record(&self, call: Call) -> Outcome {
        self.script.calls.borrow_mut().push(call);
        Ok(())
    }

    fn post(&self, call: Call) -> Outcome {
        if self.script.is_busy.get() {
            Err(RawError::new(errno::EAGAIN, 0))
        } else {
            self.record(call)
        }
    }
}

// SAFETY: it never touches the memory that it is given.
unsafe impl Provider for Scripted {
    fn info(&self) -> TransportInfo {
        let mut info = TransportInfo::new("scripted", [10, 0, 0, 1].into());
        (info.limits, info.capabilities) = (self.limits, Capabilities::all());
        info
    }

    fn dialect(&self) -> Dialect {
        Dialect::Tcp
    }

    fn quirks(&self) -> Quirks {
        self.quirks
    }

    fn sleeper(&self) -> Rc<dyn Sleeper> {
        self.script.clone()
    }

    fn coarse_now(&self) -> Time {
        self.script.coarse_now.get()
    }

    fn source_for(&self, _: SocketAddr) -> Option<IpAddr> {
        Some(self.info().local_ip)
    }

    fn has_address(&self, _: IpAddr) -> bool {
        !self.script.has_lost_its_address.get()
    }

    fn was_used(&self) -> bool {
        false
    }

    unsafe fn register(
        &mut self,
        _: Segment,
        _: Access,
    ) -> Result<Registered, RegistrationFailure> {
        Ok(Registered::new(0, 0, 1, 0))
    }

    unsafe fn deregister(&mut self, _: usize) -> Outcome {
        self.record(Call::Deregister)
    }

    fn listen(&mut self, _: HandleId, address: &Address) -> Result<SocketAddr, SetupError> {
        Ok(address.socket_addr().unwrap())
    }

    fn close_listener(&mut self, _: HandleId) {
        self.record(Call::CloseListener).unwrap();
    }

    fn resolve(&mut self, _: HandleId, _: &str, _: u16) {}

    fn connect(&mut self, _: HandleId, peer: SocketAddr, _: &[u8]) -> Outcome {
        self.record(Call::Connect(peer))
    }

    fn accept(&mut self, _: u64, _: HandleId, _: &[u8]) -> Outcome {
        Ok(())
    }

    fn reject(&mut self, request: u64, _: &[u8]) -> Outcome {
        self.record(Call::Reject(request))
    }

    fn close_endpoint(&mut self, _: HandleId) -> Outcome {
        assert!(!self.script.panics_at_close.get(), "a planted panic");
        if self.script.refuses_to_close.get() { Err(RawError::new(16, 0)) } else { Ok(()) }
    }

    unsafe fn inject(&mut self, _: HandleId, _: Segment) -> Outcome {
        self.post(Call::Inject)
    }

    unsafe fn send(
        &mut self,
        _: HandleId,
        message: &[Segment],
        mode: SendMode,
        op: OpId,
    ) -> Outcome {
        self.post(Call::Send { op, parts: message.len(), more: mode == SendMode::More })
    }

    unsafe fn receive(&mut self, _: HandleId, _: &[Segment], op: OpId) -> Outcome {
        self.post(Call::Receive(op))
    }

    unsafe fn write(
        &mut self,
        _: HandleId,
        _: &[Segment],
        _: RemoteAddress,
        _: Option<u32>,
        op: OpId,
    ) -> Outcome {
        self.post(Call::Rma(op))
    }

    unsafe fn read(&mut self, _: HandleId, _: &[Segment], _: RemoteAddress, op: OpId) -> Outcome {
        self.post(Call::Rma(op))
    }

    fn fence(&mut self, _: HandleId, op: OpId) -> Outcome {
        self.post(Call::Fence(op))
    }

    fn peek(&mut self, _: HandleId, op: OpId) -> Outcome {
        self.post(Call::Peek(op))
    }

    fn discard(&mut self, _: HandleId, op: OpId) -> Outcome {
        self.post(Call::Discard(op))
    }

    fn read_completions(&mut self, batch: &mut Batch) -> Polled {
        let mut completions = self.script.completions.borrow_mut();
        let count = if self.script.gives_all_at_once.get() { completions.len() } else { 1 };
        for (op, result) in std::iter::from_fn(|| completions.pop_front()).take(count) {
            match result {
                Ok(len) => batch.push(Entry::Done { op, len }),
                Err(raw) => return Polled::Failed(op, raw),
            }
        }
        if batch.is_empty() { Polled::Empty } else { Polled::Entries }
    }

    fn read_control(&mut self) -> Option<ControlEvent> {
        self.script.control_reads.update(|reads| reads + 1);
        self.script.control.borrow_mut().pop_front()
    }

    fn try_wait(&mut self) -> bool {
        true
    }
}
