//! A transport for any thread, and for executors such as tokio that move tasks between threads.
//!
//! A [`TransportHandle`], and every channel, acceptor and pool that it makes, is `Clone`, `Send` and
//! `Sync`. The transport itself stays with one [`Driver`], on a thread of its own or in a task.
//! Buffers cross threads without a copy, and every queue on the way is bounded.
//!
//! ```
//! use evfab::ConnectOptions;
//! use evfab::prelude::*;
//!
//! // On a cluster: TransportHandle::spawn(&ThreadOptions::new(), || Options::new().open())?
//! let simulation = evfab::sim::Simulation::new(1);
//! let net = simulation.add_node("host0").open_handle();
//!
//! simulation.block_on(async {
//!     let (address, pool) = ("host0:7000".parse()?, net.pool(2, 4096).await?);
//!     let acceptor = net.listen(&address).await?;
//!     let connect = async { Ok(net.connect(&address, &ConnectOptions::new()).await?) };
//!     let accept = async { Ok::<_, evfab::SetupError>(acceptor.accept_next().await?) };
//!     let (client, server) = evfab::aio::try_join(connect, accept).await?;
//!
//!     server.post_receive(pool.acquire().await)?;
//!     let mut buffer = pool.acquire().await;
//!     buffer.put_slice(b"hello");
//!     client.send(buffer).await?;
//!     assert_eq!(&server.receive().await?[..], b"hello");
//!     Ok::<_, evfab::SetupError>(())
//! })?;
//! # Ok::<(), evfab::SetupError>(())
//! ```

mod acceptor;
mod blocking;
mod channel;
mod driver;
mod inbox;
mod memory;
#[doc(hidden)]
pub mod proxy;
mod reply;
#[doc(hidden)]
pub mod service;
mod shared;
mod status;
mod thread;
mod time;

use std::sync::{Arc, Weak};
use std::time::Instant;

pub use acceptor::{AcceptorHandle, Incoming};
pub use channel::{ChannelHandle, ChannelSink, ChannelStream};
pub use driver::Driver;
pub use thread::ThreadOptions;

use self::inbox::{Inbox, Item};
use self::reply::Reply;
use self::service::Scope;
use self::shared::Shared;
use self::status::{NOTIFIED, Status};
use crate::engine::Properties;
use crate::{Error, Refused, Time, Transport, TransportCounters, TransportInfo, erase};

/// The error of an operation through a handle. [`was_posted`](Refused::was_posted) says whether it
/// may have reached the peer.
///
/// Its `value` has the buffer or the parts. That is `None` only if the transport stopped while it
/// held them; they then return to their pool by themselves.
pub type Failed<V, E = Error> = Refused<Option<V>, E>;

type Call = Box<dyn FnOnce(&mut Scope<'_>) + Send>;
type WeakHandle = Weak<Inner>;

/// A way into a transport from any thread. Clones share it.
///
/// Get one from [`spawn`](Self::spawn), which gives the transport a thread, or from
/// [`new`](Self::new), whose [`Driver`] you run yourself. In the simulator, a node's `open_handle`
/// gives the same type.
///
/// Once the transport has stopped, for whatever reason, every call fails with
/// [`Closed`](crate::ErrorKind::Closed), and so does every call that was waiting.
#[derive(Clone, derive_more::Debug)]
#[debug("TransportHandle({})", self.info())]
pub struct TransportHandle(Arc<Inner>);

struct Inner {
    inbox: Arc<Inbox<Call>>,
    status: Arc<Shared<Status>>,
    info: TransportInfo,
    checks: Option<Properties>,
    /// The same moment on the system's clock and on the transport's.
    epoch: (Instant, Time),
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.inbox.post(Item::Orphaned);
    }
}

impl TransportHandle {
    /// Takes over a transport that has no channels, acceptors or timers yet. Its pools stay usable.
    /// Nothing happens until the driver runs.
    ///
    /// # Examples
    ///
    /// ```
    /// use evfab::handle::TransportHandle;
    ///
    /// let simulation = evfab::sim::Simulation::new(1);
    /// let (net, driver) = TransportHandle::new(simulation.add_node("host0").open());
    /// simulation.spawn(driver.run());
    /// assert_eq!(simulation.block_on(net.pool(4, 64))?.count(), 4);
    /// # Ok::<(), evfab::SetupError>(())
    /// ```
    pub fn new(transport: impl Transport) -> (Self, Driver) {
        let (inbox, status) = (Inbox::new(transport.waker()), Shared::new(Status::default()));
        let inner = Arc::new(Inner {
            inbox: inbox.clone(),
            status: status.clone(),
            info: transport.info().clone(),
            checks: transport.checks(),
            epoch: (Instant::now(), transport.now()),
        });
        let driver = Driver::new(erase(transport), inbox, status, Arc::downgrade(&inner));
        (Self(inner), driver)
    }

    /// The backend, its limits and its capabilities.
    pub fn info(&self) -> &TransportInfo {
        &self.0.info
    }

    /// Totals over all channels, and the state of the transport. Cancel safe.
    pub async fn counters(&self) -> Result<TransportCounters, Error> {
        self.call(|scope| scope.transport().counters()).await
    }

    /// The next notification of a peer's RMA write.
    ///
    /// # Errors
    ///
    /// [`Exhausted`](crate::ErrorKind::Exhausted) in the place of those that came while 65,536 were
    /// waiting. It says how many they were, and later ones follow it.
    ///
    /// # Cancel safety
    ///
    /// No notification is lost if the future is dropped.
    pub async fn notification(&self) -> Result<u32, Error> {
        self.0.status.until(NOTIFIED, Status::next_notification).await
    }

    /// Stops the transport, which aborts all its channels, and waits until it has been dropped.
    /// Close first those channels whose messages must arrive.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the transport stops without the future.
    pub async fn shutdown(&self) {
        self.0.inbox.post(Item::Stop);
        self.stopped().await;
    }

    /// Waits until the transport has stopped, and says why. Cancel safe.
    pub async fn stopped(&self) -> Error {
        Status::stopped(&self.0.status).await
    }

    /// Runs `work` on the transport's thread.
    #[doc(hidden)]
    pub async fn call<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Scope<'_>) -> R + Send + 'static,
    ) -> Result<R, Error> {
        let (reply, replied) = Reply::new();
        self.0.inbox.call(Box::new(move |scope| reply.send(work(scope)))).await;
        match replied.await {
            Some(result) => Ok(result),
            None => Err(self.stopped().await),
        }
    }

    /// Makes a check of the engine's on this thread. Other transports make it when they are called.
    fn check(&self, check: impl FnOnce(&Properties) -> Result<(), Error>) -> Result<(), Error> {
        self.0.checks.as_ref().map_or(Ok(()), check)
    }

    /// What the transport would refuse these parts of a message for, whatever the channel.
    #[doc(hidden)]
    pub fn check_send(&self, parts: &crate::Parts) -> Result<(), Error> {
        self.check(|checks| {
            checks.check_parts(parts, crate::Access::SEND, crate::Step::Send)?;
            checks.check_length(parts.total_len(), crate::Step::Send)
        })
    }
}
