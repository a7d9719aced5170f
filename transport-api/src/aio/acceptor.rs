//! Accepting, as futures.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::Poll;

use super::AsyncChannel;
use super::dispatcher::{AcceptorSlot, Dispatcher, Inbox};
use crate::{AcceptOptions, Acceptor, Address, Error, Refused, Request, SetupError, Transport};

/// A listening port, from [`AsyncTransport::listen`](super::AsyncTransport::listen).
#[derive(derive_more::Debug)]
#[debug("AsyncAcceptor({})", self.local_addr())]
pub struct AsyncAcceptor<T: Transport> {
    acceptor: T::Acceptor,
    dispatcher: Rc<Dispatcher<T>>,
    key: usize,
}

impl<T: Transport> AsyncAcceptor<T> {
    pub(super) fn listen(
        dispatcher: &Rc<Dispatcher<T>>,
        address: &Address,
    ) -> Result<Self, SetupError> {
        let key = dispatcher.state.borrow().acceptors.vacant_key();
        let acceptor = dispatcher.transport.listen(address, key as u64)?;
        let slot = AcceptorSlot { id: acceptor.id(), requests: Inbox::default(), failure: None };
        dispatcher.state.borrow_mut().acceptors.insert(slot);
        Ok(Self { acceptor, dispatcher: dispatcher.clone(), key })
    }

    /// The address that it listens at, with the real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.acceptor.local_addr()
    }

    /// The next request. An error means that the acceptor has failed for good.
    ///
    /// Cancel safe.
    pub async fn request(&self) -> Result<Request, Error> {
        poll_fn(|cx| {
            let slot = &mut self.dispatcher.state.borrow_mut().acceptors[self.key];
            slot.failure.map_or_else(|| slot.requests.poll_pop(cx).map(Ok), |e| Poll::Ready(Err(e)))
        })
        .await
    }

    /// Accepts a request and waits until the channel is open. The context in `options` is not used.
    ///
    /// Cancel safety: dropping the future rejects the request or aborts the channel.
    pub async fn accept(
        &self,
        request: Request,
        options: &AcceptOptions,
    ) -> Result<AsyncChannel<T>, Error> {
        let channel = AsyncChannel::open(&self.dispatcher, |context| {
            Ok(self.acceptor.accept(request, &options.clone().context(context))?)
        })?;
        channel.connected().await.map(|()| channel)
    }

    /// Accepts whoever connects next, and skips peers whose handshake fails. To look at a request
    /// first, use [`request`](Self::request) and [`accept`](Self::accept).
    ///
    /// # Errors
    ///
    /// Only if the acceptor has failed for good, such as when its device is gone.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future may abort one peer's handshake. That peer sees an error.
    ///
    /// # Examples
    ///
    /// ```
    /// # use evfab::prelude::*;
    /// # evfab_test_support::examples::connected(async |net, channel, peer, pool| {
    /// let acceptor = net.listen(&"host0:7000".parse()?)?;
    /// let connect = async {
    ///     let options = evfab::ConnectOptions::new().data("rank 3");
    ///     Ok::<_, evfab::SetupError>(net.connect(&"host0:7000".parse()?, &options).await?)
    /// };
    /// let accept = async { Ok(acceptor.accept_next().await?) };
    /// let (_outgoing, incoming) = evfab::aio::try_join(connect, accept).await?;
    /// assert_eq!(incoming.peer_data(), b"rank 3");
    /// # Ok(()) });
    /// ```
    pub async fn accept_next(&self) -> Result<AsyncChannel<T>, Error> {
        loop {
            match self.accept(self.request().await?, &AcceptOptions::new()).await {
                Ok(channel) => return Ok(channel),
                Err(error) => tracing::debug!(%error, "skipping a peer"),
            }
        }
    }

    /// Rejects a request, and tells the peer `data`.
    pub fn reject(&self, request: Request, data: &[u8]) -> Result<(), Refused<Request>> {
        self.acceptor.reject(request, data)
    }
}

impl<T: Transport> Drop for AsyncAcceptor<T> {
    fn drop(&mut self) {
        let slot = self.dispatcher.state.borrow_mut().acceptors.remove(self.key);
        drop(slot);
    }
}
