//! The socket behind a connection request of the sockets provider.
//!
//! sockets loses a hang-up that comes before `fi_accept` has returned, so evfab looks for itself.

use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, OwnedFd};

use libfabric_sys::fid;

use super::Workaround;
use crate::ffi::{PassiveEndpoint, RawRequest};

pub(crate) static WORKAROUND: Workaround = Workaround {
    provider: "sockets",
    without: "A peer that leaves just as it is accepted may go unnoticed",
    checked: &[(1, 15)..=(2, 6)],
};

/// How `sock_conn_req_handle` begins.
#[repr(C)]
struct Request {
    _handle: fid,
    _message: *mut c_void,
    socket: c_int,
}

/// Another descriptor for the connection that brought `request` to `listener`.
pub(crate) fn socket_of(listener: &PassiveEndpoint, request: &RawRequest) -> Option<OwnedFd> {
    let info = listener.info();
    if info.provider() != WORKAROUND.provider || !WORKAROUND.is_on(info.library_version()) {
        return None;
    }
    let handle = listener.handle_of(request)?.cast::<Request>();
    // SAFETY: the layout was checked for this version, and sockets leaves an unanswered request and
    // its socket alone while the listener is open.
    let socket = unsafe {
        let socket = handle.as_ref().map(|request| request.socket).filter(|fd| *fd >= 0)?;
        BorrowedFd::borrow_raw(socket)
    };
    socket.try_clone_to_owned().ok()
}
