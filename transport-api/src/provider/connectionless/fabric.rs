//! The traits that a backend implements for a connectionless fabric.

use std::any::Any;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use super::{ControlSockets, Sender};
use crate::provider::{ControlEvent, RegistrationFailure, Segment, Sleeper};
use crate::{Access, HandleId, Parts, RawError, Time};

/// The contexts of a [`TaggedEndpoint`]'s operations are below this.
pub const MAX_TAGGED_OPERATIONS: usize = 4096;
/// The most segments on either side of [`PeerMemory::pull`].
pub const MAX_PULLED_SEGMENTS: usize = 16 * Parts::MAX;

/// One process's view of a connectionless fabric. No call may block.
///
/// # Safety
///
/// Its tagged endpoints, leases and peer memories keep the terms that their types set out. Nothing
/// else touches registered memory.
pub unsafe trait Fabric: 'static {
    /// Its TCP sockets.
    type Sockets: ControlSockets;
    /// Its endpoint for frames.
    type Frames: FrameEndpoint;
    /// Its endpoint for large messages.
    type Tagged: TaggedEndpoint;

    /// Its TCP sockets.
    fn sockets(&mut self) -> &mut Self::Sockets;

    /// Its clock and its way to sleep. The sleeper is signalled by all endpoints and sockets.
    fn sleeper(&self) -> Rc<dyn Sleeper>;

    /// As [`Provider::coarse_now`](crate::provider::Provider::coarse_now).
    fn coarse_now(&self) -> Time;

    /// Signals the sleeper once the coarse clock has reached `time`, in place of any earlier wish.
    /// [`ControlSockets::ready`] takes the signal back.
    fn wake_at(&mut self, time: Time);

    /// A number that no earlier process at this address is likely to have had.
    fn random(&mut self) -> u64;

    /// Starts to look up a host name. [`ControlEvent::Resolved`] follows.
    fn resolve(&mut self, channel: HandleId, host: &str, port: u16);

    /// The next result of a lookup, or an error of a listener or of the whole transport.
    fn next_event(&mut self) -> Option<ControlEvent>;

    /// Whether [`next_event`](Self::next_event) has something.
    fn has_events(&self) -> bool;

    /// As [`Provider::source_for`](crate::provider::Provider::source_for).
    fn source_for(&self, peer: SocketAddr) -> Option<IpAddr>;

    /// As [`Provider::has_address`](crate::provider::Provider::has_address).
    fn has_address(&self, ip: IpAddr) -> bool;

    /// The address that endpoints must be opened on, for a channel whose control socket has the
    /// address `local`. `None` is the fabric's default.
    fn endpoint_address(&self, local: IpAddr) -> Option<IpAddr> {
        let _ = local;
        None
    }

    /// Opens an endpoint for frames.
    fn open_frames(&mut self, address: Option<IpAddr>) -> Result<Self::Frames, RawError>;

    /// Whether [`open_tagged`](Self::open_tagged) is worth a try.
    fn has_tagged(&self) -> bool;

    /// Opens an endpoint for large messages. If that fails, they go in frames.
    fn open_tagged(&mut self, address: Option<IpAddr>) -> Result<Self::Tagged, RawError>;

    /// Takes note of a region, which it may refuse, and returns whether peers could pull from it.
    fn register(
        &mut self,
        region: usize,
        memory: Segment,
        access: Access,
    ) -> Result<bool, RegistrationFailure>;

    /// The region is gone, and its number may be used again.
    fn deregister(&mut self, region: usize) {
        let _ = region;
    }

    /// As [`Provider::leak_witness`](crate::provider::Provider::leak_witness).
    fn leak_witness(&mut self, region: usize) -> Option<Box<dyn Send + Sync>> {
        let _ = region;
        None
    }

    /// A new lease, if peers on this host can pull.
    fn lease(&mut self) -> Option<Lease> {
        None
    }

    /// The memory behind the [terms](Lease::terms) of a peer's lease, if this process can read it.
    fn peer_memory(&mut self, terms: &[u8]) -> Option<Box<dyn PeerMemory>> {
        let _ = terms;
        None
    }

    /// A peer hung up without a goodbye, so its process may have left something to clear away.
    fn on_peer_lost(&mut self) {}

    /// Runs `send`, in which the fabric may connect to a peer.
    fn connecting<R>(send: impl FnOnce() -> R) -> R {
        send()
    }
}

/// An entry of a [`FrameEndpoint`]'s completion queue.
#[derive(Debug)]
#[non_exhaustive]
pub enum Arrival<'a> {
    /// A frame from anyone.
    Received(&'a [u8]),
    /// A receive failed, so someone's frame is lost.
    Lost,
    /// A send that was not injected has ended.
    Sent(Sender, Result<(), RawError>),
}

/// An endpoint that has its own buffers, and never sees the user's memory.
///
/// Frames arrive whole and once, in any order. A post that has no room fails with `EAGAIN`, which
/// may go on for ever towards a dead peer.
pub trait FrameEndpoint {
    /// What peers [`insert`](Self::insert): at most [`MAX_NAME`](super::MAX_NAME) bytes.
    fn name(&self) -> &[u8];

    /// Puts a peer into the address vector, and returns its entry.
    fn insert(&mut self, name: &[u8]) -> Result<u64, RawError>;

    /// Removes an entry to which no send is in flight.
    fn remove(&mut self, entry: u64);

    /// Whether a frame of this length is sent with no completion.
    fn is_injected(&self, len: usize) -> bool;

    /// Sends the `len` bytes that `fill` writes. `sender` comes back with the completion.
    fn send(
        &mut self,
        entry: u64,
        len: usize,
        sender: Sender,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), RawError>;

    /// Makes progress and reads the completion queue once. Returns whether it had anything.
    fn read(&mut self, take: impl FnMut(Arrival<'_>)) -> Result<bool, RawError>;

    /// Whether it is safe to sleep now (`fi_trywait`).
    fn try_wait(&mut self) -> bool;

    /// One of its channels has closed.
    fn on_channel_closed(&mut self) {}
}

/// An endpoint that sends from the user's memory into the receive with the same tag, of 48 bits.
///
/// An operation may never complete once its peer has failed. It touches its memory only until its
/// success or its [cancellation](Self::cancel) has been read, or [`close`](Self::close) has succeeded,
/// and a send only reads. After any other error, only a close is sure to end it. Dropping the endpoint closes it.
pub trait TaggedEndpoint {
    /// As [`FrameEndpoint::name`].
    fn name(&self) -> &[u8];

    /// As [`FrameEndpoint::insert`]. The entry stays until the endpoint closes.
    fn insert(&mut self, name: &[u8]) -> Result<u64, RawError>;

    /// Gets a region ready for its operations, and returns the descriptor for them.
    ///
    /// # Safety
    ///
    /// The memory stays mapped until the region is deregistered or the endpoint has closed.
    unsafe fn register(
        &mut self,
        region: usize,
        memory: Segment,
        access: Access,
    ) -> Result<usize, RawError>;

    /// Undoes [`register`](Self::register).
    ///
    /// # Safety
    ///
    /// No operation on the region is in flight, and none is posted later.
    unsafe fn deregister(&mut self, region: usize) -> Result<(), RawError>;

    /// Sends the segments as one message, which is no longer than its receive.
    ///
    /// # Safety
    ///
    /// The segments have this endpoint's descriptors, and stay valid for as long as it may touch
    /// them. No other operation in flight has this context.
    unsafe fn send(
        &mut self,
        entry: u64,
        message: &[Segment],
        tag: u64,
        context: usize,
    ) -> Result<(), RawError>;

    /// Offers the segments for the message with this tag, from any peer.
    ///
    /// # Safety
    ///
    /// As for [`send`](Self::send), and no Rust reference to the memory is used meanwhile.
    unsafe fn receive(
        &mut self,
        space: &[Segment],
        tag: u64,
        context: usize,
    ) -> Result<(), RawError>;

    /// Asks for a receive to fail with `ECANCELED`. That need not work, and does not once its message has begun.
    fn cancel(&mut self, context: usize);

    /// As [`FrameEndpoint::read`]. Each context comes with an error, or with a receive's length.
    fn read(&mut self, take: impl FnMut(usize, Result<usize, RawError>)) -> Result<bool, RawError>;

    /// As [`FrameEndpoint::try_wait`].
    fn try_wait(&mut self) -> bool;

    /// Ends all its operations, with no completions.
    fn close(self) -> Result<(), RawError>;
}

/// Lets one peer pull from this process. A pull that has not ended when this is dropped fails.
#[derive(derive_more::Debug)]
#[debug("Lease")]
pub struct Lease {
    terms: [u8; Self::LEN],
    _guard: Box<dyn Any>,
}

impl Lease {
    /// Bytes in the terms.
    pub const LEN: usize = 24;

    /// A lease that ends as `guard` is dropped.
    pub fn new(terms: [u8; Self::LEN], guard: impl Any) -> Self {
        Self { terms, _guard: Box::new(guard) }
    }

    /// What the peer gives to [`Fabric::peer_memory`].
    pub fn terms(&self) -> &[u8; Self::LEN] {
        &self.terms
    }
}

/// The memory of a process on this host, under its [`Lease`].
pub trait PeerMemory {
    /// Copies the peer's ranges, each an address and a length, into `space`, which is as long.
    /// Returns whether all of it came while the lease stood. It touches `space` only in this call.
    ///
    /// # Safety
    ///
    /// `space` may be written.
    unsafe fn pull(
        &self,
        ranges: &mut dyn Iterator<Item = (usize, usize)>,
        space: &mut dyn Iterator<Item = Segment>,
    ) -> bool;
}
