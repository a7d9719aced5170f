//! Reads large messages from the memory of another process of this host.
//!
//! A lease is a secret word of the sender, which clears it before it takes its buffers back. The
//! receiver reads the word after the data, and trusts the data only if the word still stands.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, fence};

use evfab_api::provider::Segment;
use evfab_api::provider::connectionless::{Lease, MAX_PULLED_SEGMENTS, PeerMemory};

use crate::os::random;

/// The pieces of the messages, and the lease.
const MOST_VECTORS: usize = MAX_PULLED_SEGMENTS + 1;

struct Secret(Box<AtomicU64>);

impl Drop for Secret {
    fn drop(&mut self) {
        // SAFETY: the word is ours. The store is volatile, as nothing in this process reads it.
        unsafe { self.0.as_ptr().write_volatile(0) };
        fence(SeqCst);
    }
}

/// Its terms are the id of this process, the address of the word, and its value.
pub(super) fn new_lease() -> Lease {
    let secret = Secret(Box::new(AtomicU64::new(random() | 1)));
    let address = secret.0.as_ptr().expose_provenance() as u64;
    let words = [std::process::id().into(), address, secret.0.load(SeqCst)].map(u64::to_le_bytes);
    Lease::new(std::array::from_fn(|at| words[at / 8][at % 8]), secret)
}

/// A peer, by its lease.
pub(super) struct Process {
    id: libc::pid_t,
    address: usize,
    secret: u64,
}

impl Process {
    /// `None` unless the kernel lets us read from that process.
    pub(super) fn try_out(terms: &[u8]) -> Option<Self> {
        let [id, address, secret] = terms.as_chunks().0.first_chunk()?.map(u64::from_le_bytes);
        let process = Self { id: id.try_into().ok()?, address: address.try_into().ok()?, secret };
        // SAFETY: there is nothing to write.
        let works = unsafe { process.pull(&mut std::iter::empty(), &mut std::iter::empty()) };
        (secret != 0 && works).then_some(process)
    }
}

impl PeerMemory for Process {
    unsafe fn pull(
        &self,
        ranges: &mut dyn Iterator<Item = (usize, usize)>,
        space: &mut dyn Iterator<Item = Segment>,
    ) -> bool {
        let mut secret = 0u64;
        let word = size_of_val(&secret);
        let local = space.map(|it| (it.start, it.len)).chain([((&raw mut secret).cast(), word)]);
        // SAFETY: the caller vouches for the space, and the word is ours.
        let is_whole =
            unsafe { read_process(self.id, ranges.chain([(self.address, word)]), local) };
        is_whole && secret == self.secret
    }
}

/// Whether peers could pull from this memory. They cannot from a device's.
pub(super) fn is_pullable(memory: Segment) -> bool {
    let mut ends = [0u8; 2];
    let first = memory.start.expose_provenance();
    let remote = [(first, 1), (first + memory.len.saturating_sub(1), 1)].into_iter();
    let local = [(ends.as_mut_ptr(), ends.len())].into_iter();
    // SAFETY: only `ends` is written.
    unsafe { read_process(std::process::id() as _, remote, local) }
}

/// Returns whether the local ranges were filled. The kernel checks the remote ones, and takes them
/// in order.
///
/// # Safety
///
/// The local ranges may be written.
unsafe fn read_process(
    process: libc::pid_t,
    remote: impl Iterator<Item = (usize, usize)>,
    local: impl Iterator<Item = (*mut u8, usize)>,
) -> bool {
    /// Returns how many vectors it wrote, and their bytes.
    fn fill(
        all: &mut [MaybeUninit<libc::iovec>],
        ranges: impl Iterator<Item = (*mut u8, usize)>,
    ) -> (libc::c_ulong, usize) {
        all.iter_mut().zip(ranges).fold((0, 0), |(count, bytes), (vector, (start, iov_len))| {
            vector.write(libc::iovec { iov_base: start.cast(), iov_len });
            (count + 1, usize::saturating_add(bytes, iov_len))
        })
    }

    let [mut to, mut from] = [[const { MaybeUninit::uninit() }; MOST_VECTORS]; 2];
    let (locals, bytes) = fill(&mut to, local);
    let remote = remote.map(|(start, len)| (std::ptr::without_provenance_mut(start), len));
    let (remotes, _) = fill(&mut from, remote);
    let (to, from) = (to.as_ptr().cast(), from.as_ptr().cast());
    // SAFETY: both arrays have that many entries, and the caller vouches for what is written.
    let read = unsafe { libc::process_vm_readv(process, to, locals, from, remotes, 0) };
    usize::try_from(read) == Ok(bytes)
}
