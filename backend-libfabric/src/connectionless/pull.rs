//! Large messages between processes of one host, which the receiver reads in a single copy.
//!
//! A sender that aborts takes its buffers back at once, perhaps in the middle of such a read. So it
//! keeps a secret word, its lease, and clears that first. The receiver reads the word after the
//! data, and trusts the data only if the word still stands.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, fence};

use evfab_api::Parts;
use evfab_api::provider::Segment;

use super::frame::{read_words, write_words};
use super::user_memory::Spans;
use crate::os::random;

/// Messages in one system call.
pub(super) const MOST_AT_ONCE: usize = 16;
/// The pieces of those messages, and the lease.
const MOST_VECTORS: usize = MOST_AT_ONCE * Parts::MAX + 1;

/// Lets a peer read from this process until it is dropped.
pub(super) struct Lease(Box<AtomicU64>);

impl Lease {
    pub(super) const LEN: usize = 24;

    pub(super) fn new() -> Self {
        Self(Box::new(AtomicU64::new(random() | 1)))
    }

    pub(super) fn write(&self, body: &mut [u8]) {
        let address = self.0.as_ptr().expose_provenance() as u64;
        write_words(body, [std::process::id().into(), address, self.0.load(SeqCst)]);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // SAFETY: the word is ours. The store is volatile, as nothing in this process reads it.
        unsafe { self.0.as_ptr().write_volatile(0) };
        fence(SeqCst);
    }
}

/// Where a message lies in its sender's process.
#[derive(Clone, Copy, Default)]
pub(super) struct Ranges([(usize, usize); Parts::MAX]);

impl Ranges {
    pub(super) const LEN: usize = 16 * Parts::MAX;

    pub(super) fn of(spans: &Spans) -> Self {
        let mut ranges = Self::default();
        for (range, (start, len)) in ranges.0.iter_mut().zip(spans.pieces(0..spans.len())) {
            *range = (start.expose_provenance(), len);
        }
        ranges
    }

    pub(super) fn write(&self, body: &mut [u8]) {
        self.0
            .iter()
            .fold(body, |body, (start, len)| write_words(body, [*start as u64, *len as u64]));
    }

    pub(super) fn read(mut body: &[u8]) -> Option<Self> {
        let mut ranges = Self::default();
        for range in &mut ranges.0 {
            let (start, len);
            ([start, len], body) = read_words(body)?;
            *range = (start.try_into().ok()?, len.try_into().ok()?);
        }
        Some(ranges)
    }

    pub(super) fn len(&self) -> usize {
        self.0.iter().fold(0, |sum, (_, len)| sum.saturating_add(*len))
    }
}

/// A peer's lease.
pub(super) struct Source {
    process: libc::pid_t,
    address: usize,
    secret: u64,
}

impl Source {
    /// `None` unless the kernel lets us read from that process.
    pub(super) fn try_out(body: &[u8]) -> Option<Self> {
        let ([process, address, secret], _) = read_words(body)?;
        let source =
            Self { process: process.try_into().ok()?, address: address.try_into().ok()?, secret };
        (secret != 0 && source.pull(std::iter::empty())).then_some(source)
    }

    /// Whether all of each message came into its space, with the lease still standing.
    pub(super) fn pull<'a>(
        &self,
        messages: impl Iterator<Item = (&'a Ranges, &'a Spans)> + Clone,
    ) -> bool {
        let mut secret = 0u64;
        let word = size_of_val(&secret);
        let total = messages.clone().fold(word, |sum, (from, _)| sum.saturating_add(from.len()));
        let local = messages.clone().flat_map(|(from, space)| space.pieces(0..from.len()));
        let local = local.chain([((&raw mut secret).cast(), word)]);
        let remote = messages.flat_map(|(from, _)| from.0).filter(|(_, len)| *len > 0);
        let remote = remote.chain([(self.address, word)]);
        // SAFETY: whoever made the spans vouched for writing, and the word is ours.
        let read = unsafe { read_process(self.process, remote, local) };
        read == total && secret == self.secret
    }
}

/// Whether peers could pull from this memory. They cannot from a device's.
pub(super) fn is_reachable(memory: Segment) -> bool {
    let mut ends = [0u8; 2];
    let first = memory.start.expose_provenance();
    let remote = [(first, 1), (first + memory.len.saturating_sub(1), 1)].into_iter();
    let local = [(ends.as_mut_ptr(), ends.len())].into_iter();
    // SAFETY: only `ends` is written.
    unsafe { read_process(std::process::id() as _, remote, local) == ends.len() }
}

/// Returns how many bytes were read. The kernel checks the remote ranges, and takes them in order.
///
/// # Safety
///
/// The local ranges may be written.
unsafe fn read_process(
    process: libc::pid_t,
    remote: impl Iterator<Item = (usize, usize)>,
    local: impl Iterator<Item = (*mut u8, usize)>,
) -> usize {
    fn vectors(
        ranges: impl Iterator<Item = (*mut u8, usize)>,
    ) -> ([libc::iovec; MOST_VECTORS], libc::c_ulong) {
        let mut all = [libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; MOST_VECTORS];
        let mut count = 0;
        for (vector, (start, iov_len)) in all.iter_mut().zip(ranges) {
            *vector = libc::iovec { iov_base: start.cast(), iov_len };
            count += 1;
        }
        (all, count)
    }

    let (local, locals) = vectors(local);
    let (remote, remotes) =
        vectors(remote.map(|(start, len)| (std::ptr::without_provenance_mut(start), len)));
    // SAFETY: both arrays have that many entries, and the caller vouches for what is written.
    let read = unsafe {
        libc::process_vm_readv(process, local.as_ptr(), locals, remote.as_ptr(), remotes, 0)
    };
    read.try_into().unwrap_or(0)
}
