//! The connections that the tcp provider has accepted but not yet heard from.
//!
//! libfabric has no call for them. Their sockets, and the listening one, are found in the epoll set
//! of the listener's own event queue, which holds no other socket with an IP address.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_acceptconn, socket_domain};
use rustix::net::{AddressFamily, Shutdown, getpeername, shutdown};

/// Newer versions keep the sockets in an epoll set inside the queue's.
const MAX_DEPTH: usize = 2;
/// A real peer sends its whole request at once.
const LONGEST_READ: Duration = Duration::from_millis(10);

/// tcp reads a request with blocking calls, so a stranger who sent half of one would stop the
/// thread for good. Accepted sockets inherit this timeout. The listening socket is also kept from
/// child processes, which would hold its port.
pub(crate) fn bound_handshakes(queue: BorrowedFd<'_>) {
    count_sockets(queue, |socket| {
        socket_acceptconn(socket) == Ok(true)
            && fcntl_setfd(socket, FdFlags::CLOEXEC).is_ok()
            && set_socket_timeout(socket, Timeout::Recv, Some(LONGEST_READ)).is_ok()
    });
}

/// tcp would keep these sockets for ever once the listener closes. This shuts them down, so that
/// the next read of the queue frees them. Returns how many.
pub(crate) fn end_handshakes(queue: BorrowedFd<'_>) -> usize {
    count_sockets(queue, |socket| {
        getpeername(socket).is_ok() && shutdown(socket, Shutdown::Both).is_ok()
    })
}

fn count_sockets(queue: BorrowedFd<'_>, counts: impl Fn(BorrowedFd<'_>) -> bool) -> usize {
    let is_counted = |fd: &RawFd| {
        // SAFETY: the descriptor is in the set of a queue that only this thread drives, so it stays
        // open during these calls.
        let socket = unsafe { BorrowedFd::borrow_raw(*fd) };
        matches!(socket_domain(socket), Ok(AddressFamily::INET | AddressFamily::INET6))
            && counts(socket)
    };
    members(queue.as_raw_fd(), MAX_DEPTH).into_iter().filter(is_counted).count()
}

fn members(epoll: RawFd, depth: usize) -> Vec<RawFd> {
    let text = std::fs::read_to_string(format!("/proc/self/fdinfo/{epoll}")).unwrap_or_default();
    let parse = |line: &str| line.strip_prefix("tfd:")?.split_whitespace().next()?.parse().ok();
    let mut found: Vec<RawFd> = text.lines().filter_map(parse).collect();
    if depth > 1 {
        let nested: Vec<_> = found.iter().flat_map(|fd| members(*fd, depth - 1)).collect();
        found.extend(nested);
    }
    found
}
