//! What a poll reports.

use std::mem::ManuallyDrop;
use std::net::SocketAddr;

use crate::{Buffer, Error, Memory, Parts};

/// Names a channel or an acceptor within its transport.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Debug)]
#[debug("#{}", self.serial)]
pub struct HandleId {
    index: u32,
    serial: u32,
}

impl HandleId {
    /// The source of events that belong to no channel or acceptor.
    pub const TRANSPORT: Self = Self { index: u32::MAX, serial: 0 };

    /// For backends and mocks. `serial` tells apart the handles that share an `index`.
    pub const fn new(index: u32, serial: u32) -> Self {
        Self { index, serial }
    }

    /// A small number that no other live channel has; for an acceptor, no other live acceptor.
    #[inline]
    pub const fn index(self) -> usize {
        self.index as usize
    }

    /// Tells apart the handles that have had the same index.
    #[inline]
    pub const fn serial(self) -> u32 {
        self.serial
    }
}

/// Something that happened, from [`Transport::poll`](crate::Transport::poll).
#[derive(Debug)]
#[non_exhaustive]
pub struct Event {
    /// The channel or acceptor, or [`HandleId::TRANSPORT`].
    pub source: HandleId,
    /// The value that you gave to the channel, acceptor, timer or deregistration.
    pub context: u64,
    /// What happened.
    pub kind: EventKind,
}

impl Event {
    /// For backends and mocks.
    #[inline]
    pub fn new(source: HandleId, context: u64, kind: EventKind) -> Self {
        Self { source, context, kind }
    }
}

/// What an [`Event`] reports.
#[derive(Debug)]
#[non_exhaustive]
// With padding after a one-byte tag, the compiler moves events in misaligned pieces.
#[repr(u64)]
pub enum EventKind {
    /// A [`send`](crate::Channel::send) ended. Success means that the buffer is free again, and
    /// not that the peer has the message.
    Sent(Completion),
    /// A [`receive`](crate::Channel::receive) ended. On success the buffer holds one message.
    Received(Completion),
    /// A [`send_parts`](crate::Channel::send_parts) ended.
    SentParts(Completion<Parts>),
    /// A [`receive_parts`](crate::Channel::receive_parts) ended. On success the parts are cut to
    /// the message's length.
    ReceivedParts(Completion<Parts>),
    /// A [`write`](crate::Channel::write) ended. On success the data is in the peer's memory.
    Written(Completion<Parts>),
    /// A [`read`](crate::Channel::read) ended. On success the parts hold the data.
    Read(Completion<Parts>),
    /// A peer's write with this notification value is in this transport's memory.
    Notified(u32),
    /// A queue that refused an operation as full has room again.
    Room(Queue),
    /// A peer asks the acceptor for a channel.
    Request(Request),
    /// The acceptor failed and takes no more requests.
    AcceptorFailed(Error),
    /// The channel is open.
    Connected,
    /// The channel's last event. `Ok` means that its own graceful close delivered everything.
    Closed(Result<(), Error>),
    /// A timer is due.
    Timer,
    /// A [`deregister`](crate::MemoryRegion::deregister) ended: no peer can touch the memory now.
    /// A region made from a [`Memory`] gives it back.
    Deregistered(Option<Memory>),
}

/// The end of one operation, with what was posted.
#[derive(Debug)]
#[non_exhaustive]
#[doc(alias("fi_cq_entry", "ibv_wc"))]
pub struct Completion<B = Buffer> {
    /// The buffer or the parts. Dropping a buffer returns it to its pool.
    pub buffer: B,
    /// The token that it was posted with.
    pub token: u64,
    /// Whether the operation succeeded. After a failure the channel closes.
    pub result: Result<(), Error>,
}

impl<B> Completion<B> {
    /// For backends and mocks.
    #[inline]
    pub fn new(buffer: B, token: u64, result: Result<(), Error>) -> Self {
        Self { buffer, token, result }
    }

    /// The buffer of a successful operation, or the error of a failed one.
    #[inline]
    pub fn into_result(self) -> Result<B, Error> {
        self.result.map(|()| self.buffer)
    }
}

/// One of a channel's two queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Queue {
    /// Sends, writes and reads.
    Send,
    /// Receives.
    Receive,
}

/// A peer's wish to connect. Answer it through its [`Acceptor`](crate::Acceptor); dropping it
/// rejects it without data.
#[derive(derive_more::Debug)]
#[doc(alias = "FI_CONNREQ")]
#[debug("Request(peer {:?}, data {:?})", self.peer(), self.data())]
pub struct Request(ManuallyDrop<Option<Box<RequestInner>>>);

struct RequestInner {
    id: u64,
    peer: SocketAddr,
    data: Vec<u8>,
    on_drop: Option<Box<dyn FnOnce() + Send + Sync>>,
}

impl Request {
    /// For backends and mocks. `id` is the backend's own name for the request.
    pub fn new(id: u64, peer: SocketAddr, data: Vec<u8>) -> Self {
        Self(ManuallyDrop::new(Some(Box::new(RequestInner { id, peer, data, on_drop: None }))))
    }

    /// For backends: runs `action` when the request is dropped, answered or not.
    #[must_use]
    pub fn on_drop(mut self, action: impl FnOnce() + Send + Sync + 'static) -> Self {
        if let Some(inner) = &mut *self.0 {
            inner.on_drop = Some(Box::new(action));
        }
        self
    }

    /// The backend's own name for the request.
    pub fn id(&self) -> u64 {
        self.inner().id
    }

    /// The peer's address.
    pub fn peer(&self) -> SocketAddr {
        self.inner().peer
    }

    /// The peer's connect data.
    pub fn data(&self) -> &[u8] {
        &self.inner().data
    }

    fn inner(&self) -> &RequestInner {
        self.0.as_ref().expect("only `drop` takes it")
    }
}

impl Drop for Request {
    /// Does it all in one call, so that the drop of an event stays short.
    #[cold]
    #[inline(never)]
    fn drop(&mut self) {
        *self.0 = None;
    }
}

impl Drop for RequestInner {
    fn drop(&mut self) {
        if let Some(action) = self.on_drop.take() {
            action();
        }
    }
}
