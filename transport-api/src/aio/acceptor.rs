use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::Poll;

use super::AsyncChannel;
use super::hub::{AcceptorSlot, Hub, Inbox};
use crate::{AcceptOptions, Acceptor, Address, Error, Refused, Request, SetupError, Transport};

/// A listening port, from [`AsyncTransport::listen`](super::AsyncTransport::listen).
pub struct AsyncAcceptor<T: Transport> {
    acceptor: T::Acceptor,
    hub: Rc<Hub<T>>,
    key: usize,
}

impl<T: Transport> AsyncAcceptor<T> {
    pub(super) fn listen(hub: &Rc<Hub<T>>, address: &Address) -> Result<Self, SetupError> {
        let key = hub.state.borrow().acceptors.vacant_key();
        let acceptor = hub.transport.listen(address, key as u64)?;
        let slot = AcceptorSlot { id: acceptor.id(), requests: Inbox::default(), failure: None };
        hub.state.borrow_mut().acceptors.insert(slot);
        Ok(Self { acceptor, hub: hub.clone(), key })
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
            let slot = &mut self.hub.state.borrow_mut().acceptors[self.key];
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
        let channel = AsyncChannel::open(&self.hub, |context| {
            Ok(self.acceptor.accept(request, &options.clone().context(context))?)
        })?;
        channel.connected().await.map(|()| channel)
    }

    /// Accepts whoever comes next, and skips those whose handshake fails.
    ///
    /// Cancel safety: dropping the future may abort one peer's handshake.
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
        let slot = self.hub.state.borrow_mut().acceptors.remove(self.key);
        drop(slot);
    }
}

impl<T: Transport> fmt::Debug for AsyncAcceptor<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AsyncAcceptor({})", self.local_addr())
    }
}
