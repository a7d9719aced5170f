//! Keeps a driver from polling while its proxy's user does not.
//!
//! The polling traits promise that nothing moves between two polls, and cases rely on that: one
//! posts several messages before the first can fail, and another plays a peer that hangs.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use super::Signal;
use crate::engine::Properties;
use crate::erased::forward;
use crate::{
    Access, Address, Event, Memory, Refused, SetupError, SharedMemory, Time, TimerId, Transport,
    TransportCounters, TransportInfo,
};

#[derive(Default)]
pub(super) struct Gate {
    is_shut: AtomicBool,
    /// What the driver sleeps on while the gate is shut.
    signal: Arc<Signal>,
    transport: OnceLock<Waker>,
    /// What the proxy's user sleeps on.
    pub(super) user: Arc<Signal>,
}

impl Gate {
    pub(super) fn shut(&self) {
        self.is_shut.store(true, SeqCst);
    }

    pub(super) fn open(self: &Arc<Self>) {
        if self.is_shut.swap(false, SeqCst) {
            self.wake_by_ref();
        }
    }

    pub(super) fn around<T: Transport>(self: &Arc<Self>, transport: T) -> Gated<T> {
        self.transport.get_or_init(|| transport.waker());
        Gated(transport, self.clone())
    }
}

impl Wake for Gate {
    fn wake(self: Arc<Self>) {
        self.signal.wake_by_ref();
        self.transport.get().into_iter().for_each(Waker::wake_by_ref);
    }
}

#[derive(derive_more::Debug)]
#[debug("{:?}", self.0)]
pub(super) struct Gated<T: Transport>(T, Arc<Gate>);

impl<T: Transport> Gated<T> {
    fn is_shut(&self) -> bool {
        self.1.is_shut.load(SeqCst)
    }
}

impl<T: Transport> Transport for Gated<T> {
    type Connector = T::Connector;
    type Acceptor = T::Acceptor;
    type Channel = T::Channel;
    type Region = T::Region;

    forward! { field:
        fn info(&self) -> &TransportInfo;
        fn connector(&self) -> T::Connector;
        fn listen(&self, address: &Address, context: u64) -> Result<T::Acceptor, SetupError>;
        fn allocate(&self, len: usize) -> Result<Memory, SetupError>;
        fn register(&self, memory: Memory, access: Access)
            -> Result<T::Region, Refused<Memory, SetupError>>;
        fn register_shared(&self, memory: &SharedMemory, access: Access)
            -> Result<T::Region, SetupError>;
        fn wait_fd(&self) -> Option<BorrowedFd<'_>>;
        fn prepare_wait(&self) -> bool;
        fn now(&self) -> Time;
        fn set_timer(&self, due: Time, context: u64) -> TimerId;
        fn cancel_timer(&self, timer: TimerId) -> bool;
        fn counters(&self) -> TransportCounters;
        fn checks(&self) -> Option<Properties>;
    }

    fn poll(&self, events: &mut Vec<Event>) -> usize {
        let count = if self.is_shut() { 0 } else { self.0.poll(events) };
        if count > 0 {
            self.1.shut();
            self.1.user.wake_by_ref();
        }
        count
    }

    fn wait(&self, timeout: Option<Duration>) {
        if !self.is_shut() {
            return self.0.wait(timeout);
        }
        futures_lite::future::block_on(std::future::poll_fn(|cx| self.poll_wait(cx)));
    }

    fn poll_wait(&self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.is_shut() {
            return self.0.poll_wait(cx);
        }
        self.1.signal.poll(cx).map(|()| _ = self.1.signal.take())
    }

    fn waker(&self) -> Waker {
        self.1.clone().into()
    }
}
