//! Drops the datagrams that reach an endpoint from anyone but its peers.
//!
//! rxd takes each for one of its own packets, and crashes on any other. A peer's packet that comes
//! too early is sent again.

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::path::Path;
use std::sync::Mutex;

use super::{imports, scoped, set_errno};
use crate::ffi::socket_addr;
use crate::sync::lock;

thread_local! {
    static LAST_SOCKET: Cell<Option<RawFd>> = const { Cell::new(None) };
}

static PEERS: Mutex<BTreeMap<RawFd, HashSet<SocketAddr>>> = Mutex::new(BTreeMap::new());

/// Must be dropped before its endpoint closes.
pub(crate) struct SenderFilter(RawFd);

impl SenderFilter {
    /// Runs `open`, which opens an endpoint, and filters the last datagram socket that it made.
    pub(crate) fn around<R, E>(
        library: &Path,
        open: impl FnOnce() -> Result<R, E>,
    ) -> Result<(R, Option<Self>), E> {
        // SAFETY: it has the signature of the C function, and fails only as that may.
        unsafe { imports::replace(library, &[(c"recvmsg", recvmsg as _)]) };
        let (opened, socket) = scoped(&LAST_SOCKET, None, open);
        let opened = opened?;
        lock(&PEERS).extend(socket.map(|fd| (fd, HashSet::new())));
        Ok((opened, socket.map(Self)))
    }

    /// `name` is the peer's address as libfabric gives it.
    pub(crate) fn set_admitted(&self, name: &[u8], is_admitted: bool) {
        // SAFETY: the slice has that many bytes.
        let peer = unsafe { socket_addr(name.as_ptr().cast(), name.len()) };
        if let (Some(peers), Some(peer)) = (lock(&PEERS).get_mut(&self.0), peer.map(unscoped)) {
            if is_admitted {
                peers.insert(peer)
            } else {
                peers.remove(&peer)
            };
        }
    }
}

impl Drop for SenderFilter {
    fn drop(&mut self) {
        lock(&PEERS).remove(&self.0);
    }
}

/// Each host numbers its interfaces in its own way.
fn unscoped(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip(), address.port())
}

pub(super) fn note_socket(fd: RawFd) {
    LAST_SOCKET.set(Some(fd));
}

unsafe extern "C" fn recvmsg(fd: c_int, message: *mut libc::msghdr, flags: c_int) -> isize {
    // SAFETY: the caller's arguments are passed on. After a success, a name that was asked for has
    // the smaller of the two lengths.
    let (count, sender) = unsafe {
        let room = (*message).msg_namelen;
        let count = libc::recvmsg(fd, message, flags);
        let len = room.min((*message).msg_namelen) as usize;
        (count, (count >= 0).then(|| socket_addr((*message).msg_name, len)).flatten())
    };
    let is_stranger =
        |sender| lock(&PEERS).get(&fd).is_some_and(|peers| !peers.contains(&unscoped(sender)));
    if sender.is_some_and(is_stranger) {
        set_errno(libc::EAGAIN);
        return -1;
    }
    count
}
