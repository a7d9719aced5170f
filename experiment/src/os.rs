//! The few system calls and casts that have no safe form.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use evfab_api::SharedMemory;

/// The user and the process at the other end of a local socket. The process is 0 if it is in a
/// namespace that this one cannot see, which rustix's type has no room for.
pub(crate) fn peer_of(socket: BorrowedFd<'_>) -> io::Result<(u32, i32)> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let (fd, mut len) = (socket.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes to `peer`, for which any bytes are valid.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    if status == 0 { Ok((peer.uid, peer.pid)) } else { Err(io::Error::last_os_error()) }
}

pub(crate) const MOST_NUMA_NODES: usize = 1024;

/// Has this thread, and those that it starts, take new pages from a NUMA node.
pub(crate) fn take_memory_from(node: usize, is_strict: bool) -> io::Result<()> {
    const BITS: usize = libc::c_ulong::BITS as usize;
    let mut mask = [0 as libc::c_ulong; MOST_NUMA_NODES / BITS];
    *mask.get_mut(node / BITS).ok_or(io::ErrorKind::InvalidInput)? = 1 << (node % BITS);
    let mode = if is_strict { libc::MPOL_BIND } else { libc::MPOL_PREFERRED };
    // SAFETY: the kernel reads one bit fewer than it is told, which is the whole mask.
    let status =
        unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), MOST_NUMA_NODES + 1) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Bytes of a builder's memory that it has lent to this process.
pub(crate) struct Lent<L> {
    memory: SharedMemory,
    range: Range<usize>,
    _lease: L,
}

impl<L> Lent<L> {
    /// # Safety
    ///
    /// The memory's size is sealed, and nothing writes `range` of it while `lease` lives.
    pub(crate) unsafe fn new(memory: &SharedMemory, range: Range<usize>, lease: L) -> Option<Self> {
        let is_inside = range.start <= range.end && range.end <= memory.size();
        is_inside.then(|| Self { memory: memory.clone(), range, _lease: lease })
    }
}

impl<L> AsRef<[u8]> for Lent<L> {
    fn as_ref(&self) -> &[u8] {
        let start = self.memory.as_ptr().wrapping_add(self.range.start);
        // SAFETY: `new` has checked the range, and was promised that its bytes stay as they are.
        unsafe { std::slice::from_raw_parts(start, self.range.len()) }
    }
}
