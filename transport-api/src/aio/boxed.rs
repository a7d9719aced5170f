//! Messages as plain [`Bytes`], behind object-safe async traits. For control traffic and first
//! steps: every call allocates, and sending copies.

use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::time::Duration;

use async_trait::async_trait;
use bytes::{BufMut, Bytes};

use super::wait_queue::WaitQueue;
use super::{AsyncAcceptor, AsyncChannel, AsyncTransport, ConnectError};
use crate::error::cause;
use crate::{
    Address, ConnectOptions, Error, Pool, ReceivePool, SetupError, Step, Transport, TransportExt,
};

/// Buffers that each channel has for each direction.
const BUFFERS: usize = 8;

/// Makes channels.
#[async_trait(?Send)]
pub trait MessageNetwork: fmt::Debug {
    /// Connects. Dropping the future aborts the attempt.
    async fn connect(
        &self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<Box<dyn MessageChannel>, ConnectError>;

    /// Listens at `address`; port 0 picks a free port.
    fn listen(&self, address: &Address) -> Result<Box<dyn MessageAcceptor>, SetupError>;
}

/// A listening port that accepts everyone.
#[async_trait(?Send)]
pub trait MessageAcceptor: fmt::Debug {
    /// The address that it listens at, with the real port.
    fn local_addr(&self) -> SocketAddr;

    /// The next channel. Dropping the future may abort one peer's handshake.
    async fn accept(&self) -> Result<Box<dyn MessageChannel>, SetupError>;
}

/// A channel that brings its own buffers.
#[async_trait(?Send)]
pub trait MessageChannel: fmt::Debug {
    /// The peer's address.
    fn peer(&self) -> Option<SocketAddr>;

    /// Copies `message` into a registered buffer and sends it. If the future is dropped, the
    /// message was not sent. Messages go in the order in which their futures are first polled.
    async fn send_copy(&self, message: Bytes) -> Result<(), Error>;

    /// The next message, without a copy. A channel has 8 buffers to receive into, and stalls while
    /// all are held. Cancel safe.
    async fn receive(&self) -> Result<Bytes, Error>;

    /// Delivers what was sent, then closes. The close goes on if the future is dropped.
    async fn close(&self, timeout: Duration) -> Result<(), Error>;
}

/// The [`MessageNetwork`] over an [`AsyncTransport`].
#[derive(derive_more::Debug)]
#[debug("Messages(up to {} bytes)", self.max_message)]
pub struct Messages<T: Transport> {
    transport: AsyncTransport<T>,
    max_message: usize,
}

#[derive(Debug)]
struct Listening<T: Transport> {
    acceptor: AsyncAcceptor<T>,
    network: Messages<T>,
}

#[derive(Debug)]
struct Buffered<T: Transport> {
    channel: AsyncChannel<T>,
    outgoing: Pool,
    /// The pool serves those who wait for it in no order.
    senders: WaitQueue,
}

impl<T: Transport> Messages<T> {
    /// Channels for messages of up to `max_message` bytes.
    pub fn new(transport: AsyncTransport<T>, max_message: usize) -> Self {
        Self { transport, max_message }
    }

    fn equip(&self, channel: AsyncChannel<T>) -> Result<Box<dyn MessageChannel>, SetupError> {
        let pool = || self.transport.transport().pool(BUFFERS, self.max_message);
        match channel.receive_from(&ReceivePool::new(pool()?, 1)?) {
            // The channel's first use says why it closed.
            Err(error) if error.kind() != crate::ErrorKind::Closed => Err(error.into()),
            _ => {
                Ok(Box::new(Buffered { channel, outgoing: pool()?, senders: WaitQueue::default() }))
            }
        }
    }
}

#[async_trait(?Send)]
impl<T: Transport> MessageNetwork for Messages<T> {
    async fn connect(
        &self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<Box<dyn MessageChannel>, ConnectError> {
        let channel = self.transport.connect(address, options).await?;
        self.equip(channel).map_err(|error| ConnectError::new(error, Vec::new()))
    }

    fn listen(&self, address: &Address) -> Result<Box<dyn MessageAcceptor>, SetupError> {
        let network = Self::new(self.transport.clone(), self.max_message);
        Ok(Box::new(Listening { acceptor: self.transport.listen(address)?, network }))
    }
}

#[async_trait(?Send)]
impl<T: Transport> MessageAcceptor for Listening<T> {
    fn local_addr(&self) -> SocketAddr {
        self.acceptor.local_addr()
    }

    async fn accept(&self) -> Result<Box<dyn MessageChannel>, SetupError> {
        self.network.equip(self.acceptor.accept_next().await?)
    }
}

#[async_trait(?Send)]
impl<T: Transport> MessageChannel for Buffered<T> {
    fn peer(&self) -> Option<SocketAddr> {
        self.channel.peer()
    }

    async fn send_copy(&self, message: Bytes) -> Result<(), Error> {
        let capacity = self.outgoing.buffer_size();
        if message.len() > capacity {
            return Err(cause::COPY_TOO_LONG.at(Step::Send).sizes(message.len(), capacity));
        }
        let position = self.senders.join();
        poll_fn(|cx| position.poll_turn(cx)).await;
        let mut buffer = self.outgoing.acquire().await;
        buffer.put(message);
        Ok(self.channel.feed(buffer).await?)
    }

    async fn receive(&self) -> Result<Bytes, Error> {
        self.channel.receive().await.map(Bytes::from)
    }

    async fn close(&self, timeout: Duration) -> Result<(), Error> {
        self.channel.close(timeout).await
    }
}
