//! Conversions to [`io::Error`], which keep evfab's error inside for `downcast`.

use std::io;

use super::{Error, ErrorKind, Refused, SetupError};
use crate::aio::{ConnectError, Elapsed};

impl From<ErrorKind> for io::ErrorKind {
    /// The kind that a socket gives in the same case. Nothing becomes `UnexpectedEof` or
    /// `Interrupted`, which callers take for an end or a reason to try again.
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::QueueFull => Self::WouldBlock,
            ErrorKind::NotConnected => Self::NotConnected,
            ErrorKind::Closed => Self::BrokenPipe,
            ErrorKind::Cancelled | ErrorKind::Aborted => Self::ConnectionAborted,
            ErrorKind::PeerClosed => Self::ConnectionReset,
            ErrorKind::Refused | ErrorKind::Rejected => Self::ConnectionRefused,
            ErrorKind::Unreachable => Self::HostUnreachable,
            ErrorKind::Unresolved | ErrorKind::Unavailable => Self::NotFound,
            ErrorKind::TimedOut => Self::TimedOut,
            ErrorKind::AddressInUse => Self::AddrInUse,
            ErrorKind::AddressNotAvailable => Self::AddrNotAvailable,
            ErrorKind::Truncated => Self::InvalidData,
            ErrorKind::TooLong | ErrorKind::BadMemory | ErrorKind::InvalidInput => {
                Self::InvalidInput
            }
            ErrorKind::RemoteAccess | ErrorKind::PermissionDenied => Self::PermissionDenied,
            ErrorKind::Exhausted => Self::QuotaExceeded,
            ErrorKind::Unsupported => Self::Unsupported,
            ErrorKind::Provider => Self::Other,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind().into(), error)
    }
}

impl From<SetupError> for io::Error {
    fn from(error: SetupError) -> Self {
        Self::new(error.kind().into(), error)
    }
}

impl From<ConnectError> for io::Error {
    fn from(failed: ConnectError) -> Self {
        Self::new(failed.error.kind().into(), failed)
    }
}

impl From<Elapsed> for io::Error {
    fn from(elapsed: Elapsed) -> Self {
        Self::new(io::ErrorKind::TimedOut, elapsed)
    }
}

impl<T, E: Into<io::Error>> From<Refused<T, E>> for io::Error {
    fn from(refused: Refused<T, E>) -> Self {
        refused.error.into()
    }
}
