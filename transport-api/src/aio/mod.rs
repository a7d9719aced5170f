//! Futures over any [`Transport`], for tokio or any other executor.
//!
//! [`AsyncTransport`] takes a transport over. Its futures make progress while one call of
//! [`block_on`](AsyncTransport::block_on), [`drive`](AsyncTransport::drive) or `drive_on_tokio`
//! runs; they may belong to other tasks of the same thread. None of them allocates for a message.
//! Buffers in flight stay in the transport, so dropping or forgetting a future is always safe.
//!
//! The traits in [`boxed`] are simpler to store and to mock, at one allocation for each call.

mod acceptor;
pub mod boxed;
mod channel;
mod driver;
mod hub;
mod line;
mod sleep;
#[cfg(feature = "tokio")]
#[allow(unsafe_code)]
mod tokio_reactor;

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

pub use acceptor::AsyncAcceptor;
pub use channel::AsyncChannel;
pub use sleep::{Elapsed, Sleep};

use self::hub::{Hub, Ticket};
use crate::{
    Address, ConnectOptions, EventKind, Memory, MemoryRegion, SetupError, Time, Transport,
    TransportExt,
};

/// A transport whose events wake futures. Clones share it.
pub struct AsyncTransport<T: Transport> {
    hub: Rc<Hub<T>>,
}

impl<T: Transport> AsyncTransport<T> {
    /// Takes over a transport that has no channels, acceptors or timers yet.
    pub fn new(transport: T) -> Self {
        Self { hub: Rc::new(Hub::new(transport)) }
    }

    /// Polls for this long after the last event before it sleeps, trading CPU for latency.
    /// The default is zero. With `Duration::MAX` it never sleeps, and does not read the clock.
    pub fn set_spin(&self, spin: Duration) {
        self.hub.spin.set(spin);
    }

    /// The transport, for memory, limits, counters and the time. Do not poll it, and make
    /// channels, acceptors and timers only through `self`.
    pub fn transport(&self) -> &T {
        &self.hub.transport
    }

    /// Connects. The context in `options` is not used.
    ///
    /// Cancel safety: dropping the future aborts the attempt.
    pub async fn connect(
        &self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<AsyncChannel<T>, ConnectError> {
        let opening = AsyncChannel::open(&self.hub, |context| {
            self.hub.transport.connect(address, &options.clone().context(context))
        });
        let named = |error: crate::Error, data| {
            let error =
                address.host_name().map_or(error.into(), |_| error.explain(address.to_string()));
            ConnectError { error, data }
        };
        let channel = opening.map_err(|error| named(error, Vec::new()))?;
        match channel.connected().await {
            Ok(()) => Ok(channel),
            Err(error) => Err(named(error, channel.peer_data())),
        }
    }

    /// Listens at `address`; port 0 picks a free port.
    pub fn listen(&self, address: &Address) -> Result<AsyncAcceptor<T>, SetupError> {
        AsyncAcceptor::listen(&self.hub, address)
    }

    /// Waits for `duration` on the transport's clock. Cancel safe.
    pub fn sleep(&self, duration: Duration) -> Sleep<T> {
        self.sleep_until(self.hub.transport.now() + duration)
    }

    /// Waits until `due` on the transport's clock. Cancel safe.
    pub fn sleep_until(&self, due: Time) -> Sleep<T> {
        Sleep::new(self.hub.clone(), due)
    }

    /// Runs `future` for at most `duration`, and drops it if that passes first.
    pub async fn timeout<F: Future>(
        &self,
        duration: Duration,
        future: F,
    ) -> Result<F::Output, Elapsed> {
        let (mut future, mut sleep) = (pin!(future), self.sleep(duration));
        poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => Pin::new(&mut sleep).poll(cx).map(|()| Err(Elapsed(duration))),
        })
        .await
    }

    /// The next notification of a peer's RMA write. They queue until they are taken.
    ///
    /// Cancel safe.
    pub async fn notification(&self) -> u32 {
        poll_fn(|cx| self.hub.state.borrow_mut().notifications.poll_pop(cx)).await
    }

    /// Ends a registration, and waits until no peer can touch the memory. See
    /// [`MemoryRegion::deregister`], which must not have been called on `region` before.
    ///
    /// Cancel safety: once polled, the deregistration goes on without the future.
    pub async fn deregister(&self, mut region: T::Region) -> Option<Memory> {
        let ticket = Ticket::new(&self.hub);
        region.deregister(ticket.number());
        match ticket.issued().redeem().await {
            EventKind::Deregistered(memory) => memory,
            _ => None,
        }
    }
}

impl<T: Transport> Clone for AsyncTransport<T> {
    fn clone(&self) -> Self {
        Self { hub: self.hub.clone() }
    }
}

impl<T: Transport> fmt::Debug for AsyncTransport<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AsyncTransport({})", self.hub.transport.info())
    }
}

/// Why connecting failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectError {
    /// The cause.
    pub error: SetupError,
    /// What the peer said, if it rejected with data.
    pub data: Vec<u8>,
}

impl ConnectError {
    /// For mocks.
    pub fn new(error: impl Into<SetupError>, data: Vec<u8>) -> Self {
        Self { error: error.into(), data }
    }
}

impl From<ConnectError> for SetupError {
    fn from(failed: ConnectError) -> Self {
        failed.error
    }
}

impl fmt::Display for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)?;
        if !self.data.is_empty() {
            write!(f, ". It said \"{}\"", self.data.escape_ascii())?;
        }
        Ok(())
    }
}

impl std::error::Error for ConnectError {}
