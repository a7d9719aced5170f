//! The connections that the tcp provider has accepted but not yet heard from.
//!
//! libfabric has no call for them. Their sockets are found in the epoll set of the listener's own
//! event queue, which holds no other connected socket with an IP address.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::net::sockopt::socket_domain;
use rustix::net::{AddressFamily, Shutdown, getpeername, shutdown};

use super::Workaround;
use crate::ffi::PassiveEndpoint;

pub(crate) static WORKAROUND: Workaround = Workaround {
    provider: "tcp",
    without: "The socket of a silent caller stays open after its listener has closed",
    checked: &[(1, 15)..=(2, 6)],
};

/// Newer versions keep the sockets in an epoll set inside the queue's.
const MAX_DEPTH: usize = 2;

/// tcp would keep these sockets for ever once the listener closes. This shuts them down, so that
/// the next read of the queue frees them. Returns how many.
pub(crate) fn end_handshakes(listener: &PassiveEndpoint) -> usize {
    let info = listener.info();
    if info.provider() != WORKAROUND.provider || !WORKAROUND.is_on(info.library_version()) {
        return 0;
    }
    let end = |fd: &RawFd| {
        // SAFETY: the descriptor is in the set of a queue that only this thread drives, so it stays
        // open during these calls.
        let socket = unsafe { BorrowedFd::borrow_raw(*fd) };
        matches!(socket_domain(socket), Ok(AddressFamily::INET | AddressFamily::INET6))
            && getpeername(socket).is_ok()
            && shutdown(socket, Shutdown::Both).is_ok()
    };
    members(listener.queue.wait_fd().as_raw_fd(), MAX_DEPTH).into_iter().filter(end).count()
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
