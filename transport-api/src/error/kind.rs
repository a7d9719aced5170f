//! The kinds of error, and the steps in which they happen.

/// The class of an [`Error`](crate::Error).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The queue is full. A `Room` event follows.
    QueueFull,
    /// The channel is not connected yet.
    NotConnected,
    /// The channel, acceptor, region or transport is closed or closing.
    Closed,
    /// The channel closed before the operation ended.
    Cancelled,
    /// This side aborted or dropped the channel.
    Aborted,
    /// The peer closed, aborted or crashed.
    PeerClosed,
    /// Nothing listens at the address.
    Refused,
    /// The peer's application turned the connection down.
    Rejected,
    /// There is no way to the peer.
    Unreachable,
    /// The host name has no address.
    Unresolved,
    /// A deadline passed.
    TimedOut,
    /// Another listener has the address.
    AddressInUse,
    /// The address does not belong to this host or device.
    AddressNotAvailable,
    /// A message was longer than its receive buffer.
    Truncated,
    /// A message or connect data is over its limit.
    TooLong,
    /// A wrong key, range or right for remote memory.
    RemoteAccess,
    /// The memory is unmapped, protected or of a kind that cannot be pinned.
    BadMemory,
    /// A limit of the host, the device or the transport is reached.
    Exhausted,
    /// The operating system does not permit it.
    PermissionDenied,
    /// An argument is wrong.
    InvalidInput,
    /// The backend does not declare the capability.
    Unsupported,
    /// The library, provider or device is missing.
    Unavailable,
    /// The provider or the device failed in another way.
    Provider,
}

/// What was being done when an [`Error`](crate::Error) arose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Step {
    /// Reading an address from text.
    ParseAddress,
    /// Loading a library.
    Load,
    /// Opening a transport.
    Open,
    /// Allocating or mapping memory.
    Allocate,
    /// Registering memory.
    Register,
    /// Using a region, a shared memory or a remote handle.
    UseMemory,
    /// Listening.
    Listen,
    /// Connecting.
    Connect,
    /// Accepting.
    Accept,
    /// Rejecting.
    Reject,
    /// Nothing in particular: the channel was open.
    Connected,
    /// Sending.
    Send,
    /// Receiving.
    Receive,
    /// An RMA write.
    Write,
    /// An RMA read.
    Read,
    /// Closing gracefully.
    Close,
    /// Waiting for a time, or for a transport on another thread.
    Wait,
}

impl Step {
    /// How a message starts, and the word that leads to the peer's address.
    pub(super) fn wording(self) -> (&'static str, &'static str) {
        match self {
            Self::ParseAddress => ("bad address", "for"),
            Self::Load => ("cannot load libfabric", "for"),
            Self::Open => ("cannot open the transport", "for"),
            Self::Allocate => ("cannot get memory", "for"),
            Self::Register => ("cannot register memory", "for"),
            Self::UseMemory => ("cannot use the memory", "of"),
            Self::Listen => ("cannot listen", "at"),
            Self::Connect => ("cannot connect", "to"),
            Self::Accept => ("cannot accept a connection", "from"),
            Self::Reject => ("cannot reject a connection", "from"),
            Self::Connected => ("lost the channel", "to"),
            Self::Send => ("cannot send", "to"),
            Self::Receive => ("cannot receive", "from"),
            Self::Write => ("cannot write", "to"),
            Self::Read => ("cannot read", "from"),
            Self::Close => ("cannot confirm delivery", "to"),
            Self::Wait => ("the wait has ended", "for"),
        }
    }
}
