//! Futures over any [`Transport`], for tokio or any other executor.
//!
//! [`AsyncTransport`] takes a transport over. Its futures make progress while one call of
//! [`block_on`](AsyncTransport::block_on), [`drive`](AsyncTransport::drive) or `drive_on_tokio`
//! runs; they may belong to other tasks of the same thread. None of them allocates for a message.
//! Buffers in flight stay in the transport, so dropping or forgetting a future is always safe.
//!
//! These futures stay on one thread. For `tokio::spawn` and other threads, see
//! [`handle`](crate::handle).
//!
//! The traits in [`boxed`] are simpler to store and to mock, at one allocation for each call.

mod acceptor;
mod adapters;
pub mod boxed;
mod channel;
mod dispatcher;
mod driver;
mod op_slots;
mod operation;
mod sleep;
#[cfg(feature = "tokio")]
#[allow(unsafe_code)]
mod tokio_reactor;
mod wait_queue;

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

pub use acceptor::AsyncAcceptor;
pub(crate) use adapters::CLOSE_TIMEOUT;
pub use channel::AsyncChannel;
pub(crate) use driver::{ROUNDS, Spin, poll_wait};
pub use sleep::{Elapsed, Sleep};
#[cfg(feature = "tokio")]
pub(crate) use tokio_reactor::Reactor;

use self::dispatcher::{Dispatcher, PendingOp};
use crate::{
    Address, ConnectOptions, EventKind, Memory, MemoryRegion, SetupError, Time, Transport,
    TransportExt,
};

/// A transport whose events wake futures. Clones share it.
#[derive(derive_more::Debug)]
#[debug("AsyncTransport({})", self.dispatcher.transport.info())]
pub struct AsyncTransport<T: Transport> {
    dispatcher: Rc<Dispatcher<T>>,
}

impl<T: Transport> AsyncTransport<T> {
    /// Takes over a transport that has no channels, acceptors or timers yet. Its pools stay usable.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # let transport = evfab_test_support::examples::transport();
    /// let pool = transport.pool(16, 4096)?;
    /// let net = evfab::aio::AsyncTransport::new(transport);
    /// assert_eq!(net.block_on(pool.acquire()).capacity(), 4096);
    /// # Ok::<(), evfab::SetupError>(())
    /// ```
    pub fn new(transport: T) -> Self {
        Self { dispatcher: Rc::new(Dispatcher::new(transport)) }
    }

    /// Polls for this long after the last event before it sleeps, trading CPU for latency.
    /// The default is zero. With `Duration::MAX` it never sleeps, and does not read the clock.
    pub fn set_spin(&self, spin: Duration) {
        self.dispatcher.spin.set(spin);
    }

    /// The transport, for memory, limits, counters and the time. Do not poll it, and make
    /// channels, acceptors and timers only through `self`.
    pub fn transport(&self) -> &T {
        &self.dispatcher.transport
    }

    /// Connects to `address`, and waits until the channel is open. The context in `options` is not
    /// used.
    ///
    /// # Errors
    ///
    /// - [`Refused`](crate::ErrorKind::Refused) if nothing listens there.
    /// - [`Rejected`](crate::ErrorKind::Rejected) if the listener said no. Its reason is in
    ///   [`ConnectError::data`].
    /// - [`Unreachable`](crate::ErrorKind::Unreachable) or [`TimedOut`](crate::ErrorKind::TimedOut)
    ///   if the host does not answer.
    /// - [`Unresolved`](crate::ErrorKind::Unresolved) if the host name has no address.
    /// - [`TooLong`](crate::ErrorKind::TooLong) if the connect data is over the backend's limit.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future aborts the attempt.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # evfab_test_support::examples::connected(async |net, channel, peer, pool| {
    /// use evfab::{ConnectOptions, ErrorKind};
    ///
    /// let failed = net.connect(&"host0:7000".parse()?, &ConnectOptions::new()).await.unwrap_err();
    /// assert_eq!(failed.error.kind(), ErrorKind::Refused);
    /// # Ok(()) });
    /// ```
    pub async fn connect(
        &self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<AsyncChannel<T>, ConnectError> {
        let opening = AsyncChannel::open(&self.dispatcher, |context| {
            self.dispatcher.transport.connect(address, &options.clone().context(context))
        });
        let channel = opening.map_err(|error| ConnectError::to(address, error, Vec::new()))?;
        match channel.connected().await {
            Ok(()) => Ok(channel),
            Err(error) => Err(ConnectError::to(address, error, channel.peer_data())),
        }
    }

    /// Listens at `address`. Port 0 picks a free port.
    ///
    /// # Errors
    ///
    /// - [`AddressInUse`](crate::ErrorKind::AddressInUse) if something listens there already.
    /// - [`AddressNotAvailable`](crate::ErrorKind::AddressNotAvailable) if the address is not one of
    ///   this host's.
    /// - [`Unresolved`](crate::ErrorKind::Unresolved) if the host name has no address.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # evfab_test_support::examples::connected(async |net, channel, peer, pool| {
    /// let acceptor = net.listen(&"0.0.0.0:0".parse()?)?;
    /// assert_ne!(acceptor.local_addr().port(), 0);
    /// # Ok(()) });
    /// ```
    pub fn listen(&self, address: &Address) -> Result<AsyncAcceptor<T>, SetupError> {
        AsyncAcceptor::listen(&self.dispatcher, address)
    }

    /// Waits for `duration` on the transport's clock. Cancel safe.
    pub fn sleep(&self, duration: Duration) -> Sleep<T> {
        self.sleep_until(self.dispatcher.transport.now() + duration)
    }

    /// Waits until `due` on the transport's clock. Cancel safe.
    pub fn sleep_until(&self, due: Time) -> Sleep<T> {
        Sleep::new(self.dispatcher.clone(), due)
    }

    /// Runs `future` for at most `duration` on the transport's clock.
    ///
    /// # Errors
    ///
    /// [`Elapsed`] if the time passes first. `future` is then dropped.
    ///
    /// # Cancel safety
    ///
    /// That of `future`.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # evfab_test_support::examples::connected(async |net, channel, peer, pool| {
    /// let silence = net.timeout(std::time::Duration::from_secs(1), channel.receive()).await;
    /// assert!(silence.is_err());
    /// # Ok(()) });
    /// ```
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
        poll_fn(|cx| self.dispatcher.state.borrow_mut().notifications.poll_pop(cx)).await
    }

    /// Ends a registration, and waits until no peer can touch the memory. See
    /// [`MemoryRegion::deregister`], which must not have been called on `region` before.
    ///
    /// Cancel safety: once polled, the deregistration goes on without the future.
    pub async fn deregister(&self, mut region: T::Region) -> Option<Memory> {
        let op = PendingOp::new(&self.dispatcher);
        region.deregister(op.token());
        match op.event().await {
            EventKind::Deregistered(memory) => memory,
            _ => None,
        }
    }
}

impl<T: Transport> Clone for AsyncTransport<T> {
    fn clone(&self) -> Self {
        Self { dispatcher: self.dispatcher.clone() }
    }
}

/// Runs two futures at the same time, on one task, and gives both results.
///
/// # Errors
///
/// The first error of either. The other future is then dropped.
///
/// # Cancel safety
///
/// That of the two futures.
///
/// # Examples
///
/// ```
/// # use evfab::prelude::*;
/// # evfab_test_support::examples::connected(async |net, channel, peer, pool| {
/// peer.post_receive(pool.acquire().await)?;
/// let send = async { Ok(channel.send(pool.acquire().await).await?) };
/// let (_sent, received) = evfab::aio::try_join(send, peer.receive()).await?;
/// assert!(received.is_empty());
/// # Ok(()) });
/// ```
pub async fn try_join<A, B, E>(
    one: impl Future<Output = Result<A, E>>,
    other: impl Future<Output = Result<B, E>>,
) -> Result<(A, B), E> {
    futures_lite::future::try_zip(one, other).await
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

    /// Names the host, where the error has only its IP address.
    pub(crate) fn to(address: &Address, error: crate::Error, data: Vec<u8>) -> Self {
        let named = address.host_name().map(|_| error.explain(address.to_string()));
        Self { error: named.unwrap_or_else(|| error.into()), data }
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
