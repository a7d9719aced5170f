//! Ends the TCP connections of one endpoint of the sockets provider.
//!
//! sockets has 128 entries for all operations under way in a domain. It frees an entry only while
//! it makes progress, and closing an endpoint leaks those that the endpoint holds. With none left,
//! no channel sends any more. It does free them when it finds their connection closed.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, RawFd};

use rustix::net::{RecvFlags, Shutdown, recv, shutdown};

use super::scoped;

thread_local! {
    /// The first epoll set that this thread made in `DataSockets::of`.
    static FIRST_EPOLL: Cell<Option<RawFd>> = const { Cell::new(None) };
}

pub(super) fn note_epoll(fd: RawFd) {
    FIRST_EPOLL.set(FIRST_EPOLL.get().or(Some(fd)));
}

/// The epoll set in which an endpoint keeps its connections.
pub(crate) struct DataSockets(RawFd);

impl DataSockets {
    /// Runs `open`, which begins with `fi_endpoint`.
    pub(crate) fn of<R>(open: impl FnOnce() -> R) -> (R, Option<Self>) {
        let (opened, epoll) = scoped(&FIRST_EPOLL, None, open);
        (opened, epoll.map(Self))
    }

    /// Makes the provider's next read of each connection find its end. What was sent still leaves.
    /// The endpoint must be open, and of the sockets provider.
    pub(crate) fn shut_down(&self) {
        let members = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", self.0));
        for line in members.unwrap_or_default().lines() {
            let number = line.strip_prefix("tfd:").and_then(|rest| rest.split_whitespace().next());
            let Some(fd) = number.and_then(|number| number.parse().ok()) else { continue };
            // SAFETY: sockets closes these only inside calls on their domain, which are this
            // thread's.
            let socket = unsafe { BorrowedFd::borrow_raw(fd) };
            // After this nothing more arrives, so the loop ends.
            let _ = shutdown(socket, Shutdown::Both);
            let mut unread = [0; 16 << 10];
            while recv(socket, &mut unread, RecvFlags::DONTWAIT).is_ok_and(|(len, _)| len > 0) {}
        }
    }
}

/// sockets keeps an answer's entry until the answer is sent, and goes on trying with the descriptor
/// -1 once it has closed the connection.
pub(super) unsafe extern "C" fn send(
    fd: c_int,
    data: *const c_void,
    len: usize,
    flags: c_int,
) -> isize {
    if fd == -1 {
        return len as isize;
    }
    // SAFETY: the caller's arguments are passed on.
    unsafe { libc::send(fd, data, len, flags) }
}
