//! The trait that a backend implements, and its quirks.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use super::{
    Batch, ControlEvent, Dialect, OpId, Polled, Registered, RegistrationFailure, RemoteAddress,
    Segment, SendMode, Sleeper, errno,
};
use crate::{
    Access, Address, Call, HandleId, RawError, RemoteHandle, SetupError, Time, TransportInfo,
};

bitflags::bitflags! {
    /// Behaviour of a provider that the engine must make up for.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Quirks: u32 {
        /// Messages can still be received after the shutdown event. [`Provider::peek`] works.
        const MESSAGES_OUTLIVE_SHUTDOWN = 1;
        /// A message that finds no receive holds up everything behind it, acknowledgements too.
        /// [`Provider::discard`] works.
        const HEAD_OF_LINE_BLOCKING = 1 << 1;
        /// Deregistering does not stop an RMA that has begun.
        const RMA_OUTLIVES_REGION = 1 << 2;
        /// Nor does a fence wait for such an RMA; only closing the endpoint ends it.
        const RMA_OUTLIVES_FENCE = 1 << 3;
        /// The kernel pins each page of each message, which is much faster for huge pages.
        const SLOW_ON_SMALL_PAGES = 1 << 4;
        /// Closing an endpoint removes its unread completions from the queue, as destroying an
        /// adapter's queue pair does. [`Provider::disconnect`] works.
        const CLOSE_DROPS_COMPLETIONS = 1 << 5;
    }
}

const NOT_IMPLEMENTED: RawError = RawError::of_call(Call::Recv, errno::ENOSYS);

/// A fabric's raw calls and raw queue entries.
///
/// The engine names each endpoint and listener with a [`HandleId`], calls only what their state
/// allows, and stays within the [`Limits`](crate::Limits). No call may block. A post that has no
/// room fails with `EAGAIN`. Receives are filled in the order of posting; completions may come in
/// any order, and need not come at all once an endpoint has failed. A write takes effect at its
/// target before any later write or message of its endpoint does.
///
/// # Safety
///
/// The engine lends memory to Rust code on these terms:
///
/// - An operation's segments are accessed only until its completion has been read, or
///   [`close_endpoint`](Self::close_endpoint) has succeeded. Those of a send or a write are only
///   read. No operation completes twice.
/// - The safe calls that take an [`OpId`] begin with [`OpId::check_housekeeping`], unless the
///   provider touches no memory at all.
/// - Other registered memory is accessed only on behalf of a peer, within the region's remote
///   rights, and not after [`deregister`](Self::deregister) has succeeded. With
///   [`Quirks::RMA_OUTLIVES_REGION`], not after a later fence or close on every endpoint; with
///   [`Quirks::RMA_OUTLIVES_FENCE`] too, not after those endpoints have closed.
/// - A connect, an accept or a fence does not panic once it has taken effect.
/// - [`was_used`](Self::was_used) is true to its word, unless the provider touches no memory at all.
pub unsafe trait Provider: 'static {
    /// The backend, its limits and its capabilities.
    fn info(&self) -> TransportInfo;

    /// How to read its error numbers.
    fn dialect(&self) -> Dialect;

    /// What the engine must make up for.
    fn quirks(&self) -> Quirks;

    /// Its clock and its way to sleep.
    fn sleeper(&self) -> Rc<dyn Sleeper>;

    /// The sleeper's time, or up to 10 ms less if that is cheaper to get. Called on every poll.
    fn coarse_now(&self) -> Time;

    /// Whether it has ever made an endpoint. The engine refuses such a provider, as it could neither
    /// fence that endpoint nor tell its completions from its own.
    fn was_used(&self) -> bool {
        false
    }

    /// See [`TransportCounters::bytes_copied`](crate::TransportCounters::bytes_copied).
    fn bytes_copied(&self) -> u64 {
        0
    }

    /// Registers memory.
    ///
    /// # Safety
    ///
    /// The memory stays mapped until the provider may no longer access it, as set out above. With
    /// a remote right, no Rust reference to it exists.
    unsafe fn register(
        &mut self,
        memory: Segment,
        access: Access,
    ) -> Result<Registered, RegistrationFailure>;

    /// Ends a registration.
    ///
    /// # Safety
    ///
    /// No operation on the region is in flight, and none is posted later.
    unsafe fn deregister(&mut self, id: usize) -> Result<(), RawError>;

    /// A value for the engine to keep until the region and all that was carved from it are
    /// dropped, which may be after the provider. It lets a test find leaked buffers.
    fn leak_witness(&mut self, id: usize) -> Option<Box<dyn Send + Sync>> {
        let _ = id;
        None
    }

    /// `handle`, which is of one of this provider's regions, as the peer of `channel` must present
    /// it. It differs only where channels use different devices.
    fn handle_on(&self, channel: HandleId, handle: RemoteHandle) -> RemoteHandle {
        let _ = channel;
        handle
    }

    /// The local address from which it would reach `peer` now, if there is one and it can tell.
    fn source_for(&self, peer: SocketAddr) -> Option<IpAddr> {
        let _ = peer;
        None
    }

    /// Whether the host still has an address that [`source_for`](Self::source_for) gave. The engine
    /// asks when a channel has failed, so that it does not blame the peer for a local fault.
    fn has_address(&self, ip: IpAddr) -> bool {
        let _ = ip;
        true
    }

    /// Listens, and returns the address with the real port. This may resolve a name.
    fn listen(&mut self, listener: HandleId, address: &Address) -> Result<SocketAddr, SetupError>;

    /// Stops listening, and turns away the requests that it has not reported yet.
    fn close_listener(&mut self, listener: HandleId);

    /// Starts to look up a host name. [`ControlEvent::Resolved`] follows.
    fn resolve(&mut self, channel: HandleId, host: &str, port: u16);

    /// Makes an endpoint and starts to connect it. On an error there is no endpoint.
    fn connect(&mut self, channel: HandleId, peer: SocketAddr, data: &[u8])
    -> Result<(), RawError>;

    /// Makes an endpoint for a request. On an error there is no endpoint, and no request either.
    fn accept(&mut self, request: u64, channel: HandleId, data: &[u8]) -> Result<(), RawError>;

    /// Turns a request down.
    fn reject(&mut self, request: u64, data: &[u8]) -> Result<(), RawError>;

    /// Stops a connected endpoint and tells its peer. Afterwards it acknowledges nothing more, and
    /// all that it did acknowledge has its completion in the queue.
    ///
    /// With [`Quirks::CLOSE_DROPS_COMPLETIONS`] the engine calls this, empties the completion
    /// queue, and only then calls [`close_endpoint`](Self::close_endpoint).
    fn disconnect(&mut self, channel: HandleId) {
        let _ = channel;
    }

    /// Disconnects and destroys an endpoint. No control event names it afterwards, but its
    /// completions may still come, at any later time.
    fn close_endpoint(&mut self, channel: HandleId) -> Result<(), RawError>;

    /// Sends a copy of `message`, with no completion.
    ///
    /// # Safety
    ///
    /// The segment is readable during the call, and its descriptor is this provider's.
    unsafe fn inject(&mut self, channel: HandleId, message: Segment) -> Result<(), RawError>;

    /// Sends the segments as one message.
    ///
    /// # Safety
    ///
    /// The segments lie in regions of this provider that have the right, and stay valid for as
    /// long as the provider may access them.
    unsafe fn send(
        &mut self,
        channel: HandleId,
        message: &[Segment],
        mode: SendMode,
        op: OpId,
    ) -> Result<(), RawError>;

    /// Offers the segments for one message.
    ///
    /// # Safety
    ///
    /// As for [`send`](Self::send), and no Rust reference to the memory is used meanwhile.
    unsafe fn receive(
        &mut self,
        channel: HandleId,
        space: &[Segment],
        op: OpId,
    ) -> Result<(), RawError>;

    /// Writes to a peer, and completes when the data is in its memory.
    ///
    /// # Safety
    ///
    /// As for [`send`](Self::send).
    unsafe fn write(
        &mut self,
        channel: HandleId,
        data: &[Segment],
        target: RemoteAddress,
        notification: Option<u32>,
        op: OpId,
    ) -> Result<(), RawError>;

    /// Reads from a peer.
    ///
    /// # Safety
    ///
    /// As for [`receive`](Self::receive).
    unsafe fn read(
        &mut self,
        channel: HandleId,
        space: &[Segment],
        source: RemoteAddress,
        op: OpId,
    ) -> Result<(), RawError>;

    /// Posts an operation that the peer's application does not see. It completes once all that
    /// was posted before it would survive closing the endpoint.
    fn fence(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError>;

    /// Posts an operation that succeeds if a message waits for a receive, and fails otherwise.
    fn peek(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError> {
        let _ = (channel, op);
        Err(NOT_IMPLEMENTED)
    }

    /// Posts a receive that takes a message of any length and throws it away.
    fn discard(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError> {
        let _ = (channel, op);
        Err(NOT_IMPLEMENTED)
    }

    /// Makes progress and reads the completion queue once.
    fn read_completions(&mut self, batch: &mut Batch) -> Polled;

    /// Reads one entry of the event queue.
    fn read_control(&mut self) -> Option<ControlEvent>;

    /// Whether it is safe to sleep now (`fi_trywait`).
    fn try_wait(&mut self) -> bool;
}
