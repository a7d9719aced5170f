//! Ends the connections that the tcp provider has accepted but not yet heard from.
//!
//! libfabric has no call for them, and would keep their sockets for ever once the listener closes.
//! They are found in the epoll set of the listener's own event queue, which holds nothing else
//! that has a peer.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::net::{Shutdown, getpeername, shutdown};

/// Newer versions keep the sockets in an epoll set inside the queue's.
const MAX_DEPTH: usize = 2;

/// Shuts those sockets down, so that the next read of the queue frees them. Returns how many.
pub(crate) fn end_handshakes(queue: BorrowedFd<'_>) -> usize {
    members(queue.as_raw_fd(), MAX_DEPTH)
        .into_iter()
        .filter(|fd| {
            // SAFETY: the descriptor is in the set of a queue that only this thread drives, so it
            // stays open during these calls.
            let socket = unsafe { BorrowedFd::borrow_raw(*fd) };
            getpeername(socket).is_ok() && shutdown(socket, Shutdown::Both).is_ok()
        })
        .count()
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
