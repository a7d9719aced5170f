//! The sockets that rxm's listener has accepted.
//!
//! tcp never closes one whose handshake is under way as the endpoint closes, and has no call for it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::scoped;
use crate::sync::lock;

thread_local! {
    /// The owner of the listeners that this thread is opening.
    static OPENING: Cell<Option<u64>> = const { Cell::new(None) };
}

static LAST_OWNER: AtomicU64 = AtomicU64::new(0);
static LISTENERS: Mutex<BTreeMap<RawFd, u64>> = Mutex::new(BTreeMap::new());
/// Each with its owner and its inode, which tells it from a later file with the same number.
static SOCKETS: Mutex<BTreeMap<RawFd, (u64, Inode)>> = Mutex::new(BTreeMap::new());

type Inode = (u64, u64);

fn inode_of(fd: RawFd) -> Option<Inode> {
    // SAFETY: the call only looks at the descriptor, and fails if it is closed.
    let file = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) }).ok()?;
    Some((file.st_dev, file.st_ino))
}

pub(super) fn note_listener(fd: RawFd) {
    match OPENING.get() {
        Some(owner) => lock(&LISTENERS).insert(fd, owner),
        None => lock(&LISTENERS).remove(&fd),
    };
}

pub(super) fn note_socket(listener: RawFd, fd: RawFd) {
    let owner = lock(&LISTENERS).get(&listener).copied();
    if let Some(entry) = owner.and_then(|owner| Some((owner, inode_of(fd)?))) {
        lock(&SOCKETS).insert(fd, entry);
    }
}

/// Closes what an endpoint has left open. It must be dropped after the endpoint's last use.
pub(crate) struct Accepted(u64);

impl Accepted {
    /// Runs `open`, in which an endpoint starts to listen. It has no thread of its own.
    pub(crate) fn around<R>(open: impl FnOnce() -> R) -> (R, Self) {
        let owner = LAST_OWNER.fetch_add(1, Ordering::Relaxed);
        (scoped(&OPENING, Some(owner), open).0, Self(owner))
    }
}

impl Drop for Accepted {
    fn drop(&mut self) {
        lock(&LISTENERS).retain(|_, owner| *owner != self.0);
        for (fd, (_, inode)) in lock(&SOCKETS).extract_if(.., |_, (owner, _)| *owner == self.0) {
            if inode_of(fd) == Some(inode) {
                // SAFETY: it is the very socket that the endpoint accepted, which nothing uses now.
                drop(unsafe { OwnedFd::from_raw_fd(fd) });
            }
        }
    }
}
