//! Status codes, and the error behind them.

use std::any::Any;
use std::cell::{OnceCell, RefCell};
use std::ffi::{CStr, CString, c_char};

use evfab_api::{Error, ErrorKind, Refused, SetupError};
use evfab_event_builder::{self as builder, PackError};

use crate::boundary::{c_string, need, value};

/// EVFAB_OK, or a negative code. Later releases may add codes.
pub type evfab_status = i32;

/// Success.
pub const EVFAB_OK: evfab_status = 0;
/// The queue is full. An EVFAB_EVENT_ROOM follows.
pub const EVFAB_QUEUE_FULL: evfab_status = -1;
/// The channel is not connected yet.
pub const EVFAB_NOT_CONNECTED: evfab_status = -2;
/// The channel, acceptor, region or transport is closed or closing.
pub const EVFAB_CLOSED: evfab_status = -3;
/// The channel closed before the operation ended. Its EVFAB_EVENT_CLOSED has the cause.
pub const EVFAB_CANCELLED: evfab_status = -4;
/// This side aborted or freed the channel.
pub const EVFAB_ABORTED: evfab_status = -5;
/// The peer closed, aborted or crashed.
pub const EVFAB_PEER_CLOSED: evfab_status = -6;
/// Nothing listens at the address.
pub const EVFAB_REFUSED: evfab_status = -7;
/// The peer's application turned the connection down, or another node this one.
pub const EVFAB_REJECTED: evfab_status = -8;
/// There is no way to the peer.
pub const EVFAB_UNREACHABLE: evfab_status = -9;
/// The host name has no address.
pub const EVFAB_UNRESOLVED: evfab_status = -10;
/// A deadline passed.
pub const EVFAB_TIMED_OUT: evfab_status = -11;
/// Another listener has the address.
pub const EVFAB_ADDRESS_IN_USE: evfab_status = -12;
/// The address does not belong to this host or device.
pub const EVFAB_ADDRESS_NOT_AVAILABLE: evfab_status = -13;
/// A message was longer than its receive buffer.
pub const EVFAB_TRUNCATED: evfab_status = -14;
/// A message, a fragment or connect data is over its limit.
pub const EVFAB_TOO_LONG: evfab_status = -15;
/// A wrong key, range or right for remote memory.
pub const EVFAB_REMOTE_ACCESS: evfab_status = -16;
/// The memory is unmapped, protected or of a kind that cannot be pinned.
pub const EVFAB_BAD_MEMORY: evfab_status = -17;
/// A limit of the host, the device or the transport is reached, or a pool is empty.
pub const EVFAB_EXHAUSTED: evfab_status = -18;
/// The operating system does not permit it.
pub const EVFAB_PERMISSION_DENIED: evfab_status = -19;
/// An argument or a setting is wrong.
pub const EVFAB_INVALID_INPUT: evfab_status = -20;
/// The backend lacks the capability, or the library is older than the header.
pub const EVFAB_UNSUPPORTED: evfab_status = -21;
/// libfabric, the provider, the device, or the node that a consumer or producer looks for is missing.
pub const EVFAB_UNAVAILABLE: evfab_status = -22;
/// The provider or the device failed in another way.
pub const EVFAB_PROVIDER: evfab_status = -23;
/// The object belongs to another thread.
pub const EVFAB_WRONG_THREAD: evfab_status = -40;
/// The buffer is posted, or was released. After evfab_pool_free, such a use is no longer detected.
pub const EVFAB_NOT_YOURS: evfab_status = -41;
/// evfab has a bug. Free the objects that the call used.
pub const EVFAB_PANICKED: evfab_status = -42;
/// A callback, a source, a sink or another process failed.
pub const EVFAB_FAILED: evfab_status = -43;
/// The system refused something, such as a file.
pub const EVFAB_SYSTEM: evfab_status = -44;
/// The run lost data, and EVFAB_RUN_FAIL_ON_LOSS is set.
pub const EVFAB_LOST: evfab_status = -60;
/// Too few nodes were in reach for too long.
pub const EVFAB_TOO_FEW_NODES: evfab_status = -61;
/// The packer does not take this fragment now. Offer it in a later call.
pub const EVFAB_FULL: evfab_status = -62;
/// The run has passed this id. Drop the fragment; it is counted as lost.
pub const EVFAB_LATE: evfab_status = -63;
/// A run file is damaged, or is none.
pub const EVFAB_DAMAGED: evfab_status = -64;
/// The process of a node ended without ending its run.
pub const EVFAB_NODE_DIED: evfab_status = -65;
/// The source takes no more from its producer.
pub const EVFAB_RUN_ENDED: evfab_status = -66;
/// This simulated program's node has crashed, or the simulation has stopped. Free what you have, and return.
pub const EVFAB_KILLED: evfab_status = -80;
/// A simulated program or a test failed, or the simulation found a deadlock, a livelock or a leak.
pub const EVFAB_TEST_FAILED: evfab_status = -81;

pub(crate) type Result<T, E = Box<evfab_error>> = std::result::Result<T, E>;

/// Why something failed. It is always lent, never yours.
#[derive(Debug)]
pub struct evfab_error {
    pub(crate) code: evfab_status,
    is_retryable: bool,
    remedy: &'static str,
    /// A full queue is too common to put into words each time.
    unworded: Option<Error>,
    message: OnceCell<CString>,
    remedy_in_c: OnceCell<CString>,
}

thread_local! {
    static LAST: RefCell<Option<Box<evfab_error>>> = const { RefCell::new(None) };
}

impl evfab_error {
    #[cold]
    pub(crate) fn new(code: evfab_status, message: impl ToString) -> Box<Self> {
        let (message, remedy_in_c) = (c_string(message).into(), OnceCell::new());
        Box::new(Self {
            code,
            is_retryable: false,
            remedy: "",
            unworded: None,
            message,
            remedy_in_c,
        })
    }

    pub(crate) fn advise(mut self: Box<Self>, remedy: &'static str) -> Box<Self> {
        (self.message, self.remedy) = (c_string(format!("{self}. {remedy}")).into(), remedy);
        self
    }

    fn message(&self) -> &CStr {
        self.message.get_or_init(|| self.unworded.map(c_string).unwrap_or_default())
    }

    /// Makes it this thread's last error.
    #[cold]
    #[inline(never)]
    pub(crate) extern "C" fn report(self: Box<Self>) -> evfab_status {
        let code = self.code;
        let _ = LAST.try_with(|last| last.replace(Some(self)));
        code
    }

    /// What a callback has returned, with the last error's message if that is the same error.
    pub(crate) fn of_callback(code: evfab_status) -> Result<(), String> {
        if code == EVFAB_OK {
            return Ok(());
        }
        let last = LAST.take().filter(|last| last.code == code);
        Err(last.map_or_else(|| format!("it returned {code}"), |last| last.to_string()))
    }
}

impl std::fmt::Display for evfab_error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message().to_string_lossy())
    }
}

pub(crate) fn invalid(message: impl ToString) -> Box<evfab_error> {
    evfab_error::new(EVFAB_INVALID_INPUT, message)
}

pub(crate) fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref().copied()).unwrap_or("it has no message")
}

#[cold]
#[inline(never)]
pub(crate) fn panicked(panic: Box<dyn Any + Send>) -> Box<evfab_error> {
    evfab_error::new(EVFAB_PANICKED, format!("evfab panicked: {}", panic_message(&*panic)))
}

fn code_of(kind: ErrorKind) -> evfab_status {
    match kind {
        ErrorKind::QueueFull => EVFAB_QUEUE_FULL,
        ErrorKind::NotConnected => EVFAB_NOT_CONNECTED,
        ErrorKind::Closed => EVFAB_CLOSED,
        ErrorKind::Cancelled => EVFAB_CANCELLED,
        ErrorKind::Aborted => EVFAB_ABORTED,
        ErrorKind::PeerClosed => EVFAB_PEER_CLOSED,
        ErrorKind::Refused => EVFAB_REFUSED,
        ErrorKind::Rejected => EVFAB_REJECTED,
        ErrorKind::Unreachable => EVFAB_UNREACHABLE,
        ErrorKind::Unresolved => EVFAB_UNRESOLVED,
        ErrorKind::TimedOut => EVFAB_TIMED_OUT,
        ErrorKind::AddressInUse => EVFAB_ADDRESS_IN_USE,
        ErrorKind::AddressNotAvailable => EVFAB_ADDRESS_NOT_AVAILABLE,
        ErrorKind::Truncated => EVFAB_TRUNCATED,
        ErrorKind::TooLong => EVFAB_TOO_LONG,
        ErrorKind::RemoteAccess => EVFAB_REMOTE_ACCESS,
        ErrorKind::BadMemory => EVFAB_BAD_MEMORY,
        ErrorKind::Exhausted => EVFAB_EXHAUSTED,
        ErrorKind::PermissionDenied => EVFAB_PERMISSION_DENIED,
        ErrorKind::InvalidInput => EVFAB_INVALID_INPUT,
        ErrorKind::Unsupported => EVFAB_UNSUPPORTED,
        ErrorKind::Unavailable => EVFAB_UNAVAILABLE,
        _ => EVFAB_PROVIDER,
    }
}

impl From<Error> for Box<evfab_error> {
    #[cold]
    #[inline(never)]
    fn from(error: Error) -> Self {
        Box::new(evfab_error {
            code: code_of(error.kind()),
            is_retryable: error.is_retryable(),
            remedy: error.remedy(),
            unworded: Some(error),
            message: OnceCell::new(),
            remedy_in_c: OnceCell::new(),
        })
    }
}

impl From<SetupError> for Box<evfab_error> {
    fn from(setup: SetupError) -> Self {
        let mut error = Self::from(*setup);
        error.message = c_string(setup).into();
        error
    }
}

impl<T, E: Into<Self>> From<Refused<T, E>> for Box<evfab_error> {
    fn from(refused: Refused<T, E>) -> Self {
        refused.error.into()
    }
}

impl From<builder::Error> for Box<evfab_error> {
    fn from(error: builder::Error) -> Self {
        let code = match error {
            builder::Error::Transport(error) => return error.into(),
            builder::Error::Config(_) => EVFAB_INVALID_INPUT,
            builder::Error::Refused { .. } => EVFAB_REJECTED,
            builder::Error::TooFewNodes { .. } => EVFAB_TOO_FEW_NODES,
            builder::Error::Lost { .. } => EVFAB_LOST,
            _ => EVFAB_FAILED,
        };
        evfab_error::new(code, error)
    }
}

impl From<PackError> for Box<evfab_error> {
    fn from(error: PackError) -> Self {
        match error {
            PackError::Full => {
                evfab_error::new(EVFAB_FULL, "the block is full, or the id lies beyond it")
                    .advise("Keep the fragment for the next call")
            }
            PackError::TooLong { len, limit } => evfab_error::new(
                EVFAB_TOO_LONG,
                format!("{len} bytes are over the limit of {limit}"),
            )
            .advise("Raise the run's max_fragment_size"),
            PackError::Late { .. } => evfab_error::new(EVFAB_LATE, error),
            _ => invalid(error),
        }
    }
}

impl From<evfab_experiment::Error> for Box<evfab_error> {
    fn from(error: evfab_experiment::Error) -> Self {
        use evfab_experiment::Error::*;
        let code = match error {
            Memory(error) => return error.into(),
            Settings(_) | RunExists { .. } | Fragment(_) => EVFAB_INVALID_INPUT,
            System { .. } => EVFAB_SYSTEM,
            Unreadable { .. } => EVFAB_DAMAGED,
            NoNode { .. } => EVFAB_UNAVAILABLE,
            NodeDied { .. } => EVFAB_NODE_DIED,
            RunEnded { .. } => EVFAB_RUN_ENDED,
            _ => EVFAB_FAILED,
        };
        evfab_error::new(code, error)
    }
}

/// This thread's last error, or NULL if it has had none. It lasts until the thread's next call that fails.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_last_error() -> *const evfab_error {
    let last = LAST.try_with(|last| last.borrow().as_deref().map(std::ptr::from_ref));
    last.ok().flatten().unwrap_or_default()
}

/// The error's code; EVFAB_OK for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_error_code(error: Option<&evfab_error>) -> evfab_status {
    error.map_or(EVFAB_OK, |error| error.code)
}

/// The whole message, with the peer, the cause and the remedy. It lasts as long as the error, and is never NULL.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_error_message(error: Option<&evfab_error>) -> *const c_char {
    error.map_or(c"no error", evfab_error::message).as_ptr()
}

/// The remedy alone, or "" if evfab has none beyond the message. It lasts as long as the error.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_error_remedy(error: Option<&evfab_error>) -> *const c_char {
    error.map_or(c"", |error| error.remedy_in_c.get_or_init(|| c_string(error.remedy))).as_ptr()
}

/// Whether the same call can succeed later. For a closed channel: whether a new one can.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_error_is_retryable(error: Option<&evfab_error>) -> bool {
    value(|| Ok(need(error, "error")?.is_retryable))
}

/// For a callback to return: makes `message` this thread's last error, and gives EVFAB_FAILED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_fail(message: *const c_char) -> evfab_status {
    // SAFETY: the header's terms.
    let message =
        (!message.is_null()).then(|| unsafe { CStr::from_ptr(message) }.to_string_lossy());
    evfab_error::new(EVFAB_FAILED, message.unwrap_or("it gave no reason".into())).report()
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn evfab_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
