//! The wording of every error, in one table.

use super::{Error, ErrorKind, Step};

/// One diagnosis: what happened, and what to do about it. Backends can define their own.
#[derive(Debug, PartialEq, Eq)]
pub struct Cause {
    pub(super) kind: ErrorKind,
    pub(super) retryable: bool,
    pub(super) text: &'static str,
    pub(super) remedy: &'static str,
}

impl Cause {
    /// A failure that trying again will not mend. `remedy` is a sentence without its full stop.
    pub const fn lasting(kind: ErrorKind, text: &'static str, remedy: &'static str) -> Self {
        Self { kind, retryable: false, text, remedy }
    }

    /// A failure after which a retry can succeed.
    pub const fn passing(kind: ErrorKind, text: &'static str, remedy: &'static str) -> Self {
        Self { kind, retryable: true, text, remedy }
    }

    /// The error for this cause during `step`.
    pub const fn at(&'static self, step: Step) -> Error {
        Error { cause: self, step, call: None, peer: None, err: 0, prov_errno: 0, sizes: [0; 2] }
    }
}

macro_rules! causes {
    ($($name:ident: $sort:ident $kind:ident, $text:literal, $remedy:literal;)*) => {
        $(pub(crate) static $name: Cause = Cause::$sort(ErrorKind::$kind, $text, $remedy);)*
    };
}

causes! {
    // Refusals by the engine.
    QUEUE_FULL: passing QueueFull, "the queue is full", "Poll until a Room event comes";
    NOT_CONNECTED: passing NotConnected, "the channel is not connected yet",
        "Poll until its Connected event comes";
    NO_ENDPOINT: passing NotConnected, "the channel is on no device, as it is not connected",
        "Ask between its Connected and Closed events";
    CHANNEL_CLOSED: lasting Closed, "the channel is closed or closing", "";
    TRANSPORT_CLOSED: lasting Closed, "the transport was dropped", "";
    REGION_CLOSED: lasting Closed, "the region was deregistered", "";
    ACCEPTOR_CLOSED: lasting Closed, "the acceptor has stopped listening", "";
    REQUEST_GONE: lasting InvalidInput, "the request is not one of this acceptor's", "";
    TOO_LONG: lasting TooLong, "it is over the limit", "";
    MESSAGE_TOO_LONG: lasting TooLong, "{0} bytes are over the limit of {1}", "Split the message";
    DATA_TOO_LONG: lasting TooLong, "{0} bytes of connection data are over the limit of {1}",
        "Send the rest as a message";
    COPY_TOO_LONG: lasting TooLong, "{0} bytes do not fit the pool's buffers of {1}",
        "Use a pool of larger buffers";
    TOO_MANY_PARTS: lasting TooLong, "{0} parts are over the limit of {1}", "Join some of them";
    TOO_MANY_CHANNELS: passing Exhausted, "the transport has its limit of {0} channels",
        "Close and drop some";
    FOREIGN_BUFFER: lasting InvalidInput, "the memory is not registered with this transport",
        "Take it from one of this transport's pools or regions, or use send_copy";
    NO_LOCAL_RIGHT: lasting InvalidInput, "the region was registered without the right for this",
        "Sends and writes need Access::SEND; receives and reads need Access::RECEIVE";
    POOL_EMPTY: passing Exhausted, "the pool has no free buffer",
        "Drop buffers that came back, or make the pool larger";
    POOL_FLOOR: lasting Exhausted, "{0} buffers cannot give one each to {1} channels",
        "Make the pool larger";
    POOL_TAKEN: passing Exhausted, "the receive pool already serves its {0} channels",
        "Make it for more channels";
    POOL_TWICE: lasting InvalidInput, "the channel already receives from a pool", "";
    UNSUPPORTED: lasting Unsupported, "this backend does not have the capability",
        "TransportInfo::capabilities lists those that it has";
    BAD_ADDRESS: lasting InvalidInput, "it is not host:port, ip:port or [v6]:port", "";
    PORT_ZERO: lasting InvalidInput, "port 0 cannot be connected to",
        "Use the port from the acceptor's local_addr";
    INVALID: lasting InvalidInput, "an argument is not valid", "";

    // Futures, and handles for other threads.
    DRIVER_ENDED: lasting Closed, "the transport has stopped: it was shut down, or its driver was dropped",
        "";
    DRIVER_PANICKED: lasting Closed, "the transport has stopped, as its thread or task panicked",
        "The panic's own message has the cause";
    CANNOT_PIN: lasting InvalidInput, "this process may not run on that CPU",
        "`taskset -cp PID` lists those that it may use";
    NO_THREAD: passing Exhausted, "the system refused another thread", "Raise the limit with `ulimit -u`";
    ELAPSED: passing TimedOut, "the time ran out", "";
    SENDS_FULL: passing QueueFull, "the queue is full", "Use feed, which waits for room";
    RECEIVES_FULL: passing QueueFull, "the channel has its limit of posted receives",
        "Post more when messages have come, or raise TransportOptions::receive_depth";
    MESSAGE_IN_PARTS: lasting InvalidInput, "the next message is in parts", "Take it with next_parts";
    NOTIFICATIONS_LOST: passing Exhausted, "{0} notifications were lost, as {1} were waiting",
        "Take them sooner";
    REGION_STAYS: lasting Unsupported, "this backend's regions cannot leave their thread", "";
    CHANNEL_IN_USE: lasting InvalidInput, "the channel has been used, so it cannot become a link",
        "Post nothing on it before";
    HANDED_OVER: lasting Closed, "the channel has become a link", "Use the link";

    // Memory.
    EMPTY_MEMORY: lasting InvalidInput, "the size is zero", "";
    NO_MEMORY: lasting Exhausted, "the system refused the allocation", "";
    NO_HUGE_PAGES: lasting Exhausted, "there are not enough free huge pages",
        "Reserve more with `sysctl vm.nr_hugepages=N`, or use ordinary pages";
    CANNOT_MAP: lasting BadMemory, "the file cannot be mapped", "";
    OUT_OF_RANGE: lasting InvalidInput, "the range is not inside the {0} bytes of the memory", "";
    MISALIGNED: lasting InvalidInput, "the address is not a multiple of 8", "";
    BAD_BUFFER_SIZE: lasting InvalidInput, "a buffer size of {0} does not suit a range of {1} bytes",
        "A buffer has from 1 byte to just under 4 GiB, and must fit the range";
    RANGE_TAKEN: passing InvalidInput, "the range overlaps a live pool or buffer", "Drop that first";
    RING_PIECES: lasting InvalidInput, "a ring has 1 to {1} pieces in flight, not {0}", "";
    RING_FULL: passing Exhausted, "earlier pieces of the ring are still in flight",
        "Poll, and drop the parts that come back";
    NEEDS_SHARED: lasting InvalidInput, "slices and remote rights need SharedMemory",
        "Convert the Memory with `into`, and use register_shared";
    NEEDS_PRIVATE: lasting InvalidInput, "others can write SharedMemory, so it gives no buffers",
        "Use slices, or register a Memory";
    NO_RIGHTS: lasting InvalidInput, "no access right was asked for", "";
    NO_REMOTE_RIGHT: lasting InvalidInput, "the region has no remote right",
        "Register it with Access::REMOTE_READ or Access::REMOTE_WRITE";
    READ_ONLY: lasting BadMemory, "the memory is read-only",
        "Map it writable, or ask only for Access::SEND and Access::REMOTE_READ";
    UNMAPPED: lasting BadMemory, "part of the range is not mapped",
        "Check the address and the length, and that the file behind it is long enough";
    PROTECTED: lasting BadMemory, "part of the range is protected against this access",
        "Change its protection with mprotect, or ask for fewer rights";
    READ_ONLY_MAPPING: lasting BadMemory,
        "kernels before 6.2 cannot pin a shared mapping that is read-only",
        "Open the file for writing too, or copy through a StagedRegion";
    UNPINNABLE: lasting BadMemory,
        "it is a device mapping, which the kernel cannot pin; that is what \"Bad address\" means here",
        "Let the card write into ordinary shared or huge-page memory and register that, or copy \
         through a StagedRegion";
    MEMLOCK: lasting Exhausted, "the limit on locked memory is too low",
        "Raise it with `ulimit -l`, memlock in /etc/security/limits.conf or LimitMEMLOCK= in the \
         systemd unit, or register less";
    TOO_MANY_REGIONS: passing Exhausted, "the transport has its limit of regions",
        "Carve buffers from fewer, larger regions, or raise TransportOptions::regions";
    RIGHTS_NOT_ENFORCED: lasting Unsupported,
        "libfabric's registration cache is on, so peers could write without the right or after \
         deregistration",
        "Open evfab before anything else starts libfabric, or set FI_MR_CACHE_MAX_COUNT=0";
    DAMAGED_HANDLE: lasting RemoteAccess, "the bytes are no remote handle, or were damaged", "";
    NEWER_HANDLE: lasting Unsupported, "the remote handle has format version {0}, not {1}",
        "Run the same evfab release on both ends";
    TOO_MANY_HANDLES: lasting TooLong, "{0} remote handles are over the limit of {1}", "";
    REMOTE_RANGE: lasting RemoteAccess, "the range is not inside the {0} bytes of the remote region",
        "";
    REMOTE_RIGHT: lasting RemoteAccess, "the remote region does not grant this right", "";

    // The end of a channel.
    CANCELLED: passing Cancelled, "the channel closed before the operation ended",
        "The channel's Closed event has the cause";
    ABORTED: passing Aborted, "this side aborted or dropped it", "";
    PEER_CLOSED: passing PeerClosed, "the peer closed the connection, or its process ended", "";
    PEER_CLOSED_IN_RMA: passing PeerClosed,
        "the connection was lost: the peer closed it, or its process ended",
        "If the peer still runs, check that its region is registered, as tcp also disconnects \
         after a wrong key, range or right";
    CONNECT_TIMEOUT: passing TimedOut, "there was no answer by the deadline",
        "Check that the host is up, that no firewall drops the port, and that the peer polls";
    RESOLVE_TIMEOUT: passing TimedOut, "the host name was not resolved by the deadline",
        "Check the name servers, or give an IP address";
    CLOSE_TIMEOUT: passing TimedOut, "the deadline passed before the peer had every message",
        "The peer must poll and post receives; allow more time if it is only slow";
    STUCK: passing Provider, "the provider keeps answering \"try again\" with nothing in flight",
        "Verbs does that when a queue pair has failed; connect anew";
    TRUNCATED: lasting Truncated, "a message was longer than its receive buffer",
        "Post buffers as large as the largest message";
    PEER_TRUNCATED: lasting Truncated, "the peer's adapter could not take the message",
        "Usually it was longer than the peer's receive buffer; otherwise check that both hosts \
         have the same MTU";
    REMOTE_ACCESS: lasting RemoteAccess, "the peer refused the key, the range or the right",
        "Check that its region is still registered, and with that right. A peer with several \
         adapters must take the handle from Channel::handle_for_peer";
    PEER_TRESPASSED: lasting RemoteAccess, "the peer used a wrong key, range or right here",
        "Deregister a region only once its peers have finished with it";
    BROKEN_PROTOCOL: lasting Provider, "the peer broke evfab's protocol for connectionless fabrics",
        "Check the peer's program and the fabric for corruption";
    LOST_IN_FABRIC: passing Provider, "the provider lost a message without a word",
        "Connect anew, and check the link";

    // Connecting and listening.
    NO_LISTENER: passing Refused, "connection refused, nothing listens at that address",
        "Start the listener, or check the host and the port";
    NO_LISTENER_OR_REJECTED: passing Refused,
        "connection refused, nothing listens at that address (or the listener rejected without data)",
        "Start the listener, or check the host and the port";
    REJECTED: lasting Rejected, "the peer's application rejected the connection",
        "The channel's peer_data has its reason, if it gave one";
    REJECTED_STALE: passing Refused, "the peer's adapter still remembers an earlier connection",
        "Try again; this clears by itself";
    REJECTED_GAVE_UP: passing TimedOut, "the peer gave up waiting for the handshake",
        "Poll more often while connecting";
    REJECTED_RESOURCES: passing Exhausted, "the peer is out of queue pairs or other resources",
        "Close channels on the peer, or raise its limits";
    REJECTED_PATH: lasting Unreachable, "the peer refused the path (GID, LID, SL or traffic class)",
        "Check that both ends use the same RoCE version and subnet";
    REJECTED_MTU: lasting Unreachable, "the peer refused the path's MTU",
        "Set the same MTU on both interfaces";
    REJECTED_OTHER: lasting Refused, "the peer's adapter refused the connection's parameters",
        "The InfiniBand reject reason is prov_errno without its sign";
    RESET: passing PeerClosed, "the peer dropped the connection during the handshake",
        "Check that it runs the same provider";
    NOT_A_PEER: lasting Refused, "what listens there does not speak this provider's protocol",
        "Check the port, and that both ends use the same provider";
    OTHER_FABRIC: lasting Refused, "the peer runs another provider, or a version that does not match",
        "Use the same backend, libfabric and evfab on both ends";
    OTHER_VERSION: lasting Refused,
        "the peer speaks connectionless version {0} and this side version {1}",
        "Run the same evfab on both ends";
    MEMORY_NOT_SHARED: passing Unreachable, "the peer's shared memory is not in this /dev/shm",
        "shm joins only processes of one user on one host; use tcp otherwise";
    UNREACHABLE: passing Unreachable, "there is no route to that host on this fabric",
        "Check the address, the cable and the port's state";
    UNRESOLVED: passing Unresolved, "the host name has no address",
        "Check its spelling, or give an IP address";
    PEER_SILENT: passing TimedOut, "the peer stopped answering",
        "Check that its host is up and that the link is good";
    NOT_ACKNOWLEDGED: passing TimedOut, "the peer stopped answering",
        "Check that its host is up and that the link is good. If only long messages fail, the \
         likely cause is an MTU that differs between the hosts, or is smaller on a switch";
    ADDRESS_GONE: passing AddressNotAvailable,
        "the local address for this connection is gone from this host's interfaces",
        "Restore it (see `ip address`), or open a new transport on an address that the host has";
    ADDRESS_IN_USE: passing AddressInUse, "the port is already in use",
        "Stop what listens there, or choose another port";
    ADDRESS_NOT_LOCAL: lasting AddressNotAvailable,
        "the address does not belong to this host, or not to this device",
        "`evfab doctor` lists the addresses of each provider";

    // The host and the device.
    NO_DESCRIPTORS: passing Exhausted, "the process is out of file descriptors",
        "Raise the limit with `ulimit -n`";
    NO_RESOURCES: passing Exhausted, "the provider is out of memory or queue space",
        "Check `ulimit -l`, or use fewer channels or shallower queues";
    SHM_FULL: passing Exhausted, "/dev/shm has no room for the {0} MiB that each shm endpoint needs",
        "Enlarge it (`mount -o remount,size=1G /dev/shm`, or --shm-size for a container), or use tcp";
    NOT_ENABLED: lasting Provider, "the provider cannot start its endpoint",
        "On verbs:rdm, set FI_UNIVERSE_SIZE to the number of peers, so that its queue fits the device";
    DENIED: lasting PermissionDenied, "the system does not permit it",
        "Ports below 1024 need privilege; check also firewall rules and /dev/infiniband";
    UNAVAILABLE: lasting Unavailable, "it is not available on this host",
        "`evfab doctor` shows what is";
    DEVICE_GONE: lasting Unavailable, "the device is gone or has failed", "See the kernel's log";
    LOCAL_PROTECTION: lasting BadMemory, "the adapter may not access the local buffer",
        "Keep memory mapped while it is registered";
    PEER_NOT_READY: passing TimedOut, "the peer posted no receive within the adapter's retries",
        "Post receives earlier on the peer";
    REMOTE_FAILURE: passing Provider, "the peer's adapter could not carry out the request",
        "See the peer's own error";
    OVERRUN: lasting Provider, "a queue of the provider overflowed", "Lower TransportOptions::in_flight";
    PROVIDER: passing Provider, "the provider reported a failure",
        "FI_LOG_LEVEL=warn makes libfabric say more";
}

/// The wording for an error of which only the kind is known.
pub(super) fn general(kind: ErrorKind) -> &'static Cause {
    match kind {
        ErrorKind::QueueFull => &QUEUE_FULL,
        ErrorKind::NotConnected => &NOT_CONNECTED,
        ErrorKind::Closed => &CHANNEL_CLOSED,
        ErrorKind::Cancelled => &CANCELLED,
        ErrorKind::Aborted => &ABORTED,
        ErrorKind::PeerClosed => &PEER_CLOSED,
        ErrorKind::Refused => &NO_LISTENER,
        ErrorKind::Rejected => &REJECTED,
        ErrorKind::Unreachable => &UNREACHABLE,
        ErrorKind::Unresolved => &UNRESOLVED,
        ErrorKind::TimedOut => &CONNECT_TIMEOUT,
        ErrorKind::AddressInUse => &ADDRESS_IN_USE,
        ErrorKind::AddressNotAvailable => &ADDRESS_NOT_LOCAL,
        ErrorKind::Truncated => &TRUNCATED,
        ErrorKind::TooLong => &TOO_LONG,
        ErrorKind::RemoteAccess => &REMOTE_ACCESS,
        ErrorKind::BadMemory => &UNMAPPED,
        ErrorKind::Exhausted => &NO_RESOURCES,
        ErrorKind::PermissionDenied => &DENIED,
        ErrorKind::InvalidInput => &INVALID,
        ErrorKind::Unsupported => &UNSUPPORTED,
        ErrorKind::Unavailable => &UNAVAILABLE,
        ErrorKind::Provider => &PROVIDER,
    }
}
