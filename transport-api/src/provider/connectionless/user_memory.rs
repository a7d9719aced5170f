//! The user's memory, which is copied to and from frames.

use std::ffi::c_void;
use std::ops::Range;

use crate::Parts;
use crate::provider::Segment;

use super::PeerMemory;

/// The descriptor of a region's segments: its id, and whether peers on this host can pull from it.
pub(super) fn descriptor(region: usize, is_pullable: bool) -> usize {
    region << 1 | usize::from(is_pullable)
}

/// Pieces of memory that count as one run of bytes, and that may be accessed while this exists.
pub(super) struct Spans {
    len: usize,
    first: Segment,
    /// Most have none, and then cost little to make and to queue.
    others: Option<[Segment; Parts::MAX - 1]>,
}

impl Spans {
    /// # Safety
    ///
    /// The segments stay readable for as long as the value is used. If it is ever written to, they
    /// are writable, and no Rust reference to them is in use.
    #[inline(always)]
    pub(super) unsafe fn new(segments: &[Segment]) -> Self {
        let (first, rest) = segments.split_first().unwrap_or((&Segment::EMPTY, &[]));
        let others = (!rest.is_empty()).then(|| {
            let mut others = [Segment::EMPTY; Parts::MAX - 1];
            others[..rest.len()].copy_from_slice(rest);
            others
        });
        Self { len: segments.iter().map(|segment| segment.len).sum(), first: *first, others }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn first(&self) -> Segment {
        self.first
    }

    /// The segments that have bytes.
    fn segments(&self) -> impl Iterator<Item = Segment> {
        let all = std::iter::once(&self.first).chain(self.others.iter().flatten());
        all.copied().filter(|segment| segment.len > 0)
    }

    /// The segments that have bytes, each with the id of its region.
    pub(super) fn with_regions(&self) -> impl Iterator<Item = (Segment, usize)> {
        self.segments().map(|segment| (segment, segment.descriptor >> 1))
    }

    pub(super) fn is_pullable(&self) -> bool {
        self.segments().all(|segment| segment.descriptor & 1 != 0)
    }

    /// The pieces of memory that hold the bytes in `range`, as far as there are any.
    pub(super) fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = (*mut u8, usize)> {
        let mut end = 0;
        self.segments().filter_map(move |Segment { start, len, .. }| {
            let begin = end;
            end += len;
            let (from, to) = (range.start.max(begin), range.end.min(end));
            (from < to).then(|| (start.wrapping_add(from - begin), to - from))
        })
    }

    /// Fills `frame` from `offset` on.
    #[inline(always)]
    pub(super) fn read_at(&self, offset: usize, frame: &mut [u8]) {
        let space = frame.as_mut_ptr();
        // SAFETY: `visit` stays within the spans and within the length of the frame.
        self.visit(offset, frame.len(), move |at, piece, len| unsafe {
            copy(piece, space.add(at), len)
        });
    }

    #[inline(always)]
    pub(super) fn write_at(&self, offset: usize, bytes: &[u8]) {
        let from = bytes.as_ptr();
        // SAFETY: as above, and whoever made the spans vouched for writing.
        self.visit(offset, bytes.len(), move |at, piece, len| unsafe {
            copy(from.add(at), piece, len)
        });
    }

    /// Calls `each` for the pieces of `len` bytes at `offset`, with how many bytes came before.
    #[inline(always)]
    fn visit(&self, offset: usize, len: usize, each: impl Fn(usize, *mut u8, usize)) {
        if len > 0 && offset.checked_add(len).is_some_and(|end| end <= self.first.len) {
            each(0, self.first.start.wrapping_add(offset), len);
        } else {
            self.visit_each(offset..offset.saturating_add(len), each);
        }
    }

    #[inline(never)]
    fn visit_each(&self, range: Range<usize>, each: impl Fn(usize, *mut u8, usize)) {
        self.pieces(range).fold(0, |done, (piece, len)| {
            each(done, piece, len);
            done + len
        });
    }
}

/// Fills the first bytes of each of the spans from a peer's ranges. Returns whether that worked.
pub(super) fn pull<'a>(
    peer: &dyn PeerMemory,
    mut ranges: impl Iterator<Item = (usize, usize)>,
    spaces: impl Iterator<Item = (&'a Spans, usize)>,
) -> bool {
    let pieces = spaces.flat_map(|(space, len)| space.pieces(0..len));
    // SAFETY: whoever made the spans vouched for writing.
    unsafe { peer.pull(&mut ranges, &mut pieces.map(|(start, len)| Segment::new(start, len, 0))) }
}

/// Shared memory may change on another thread, which rules out `ptr::copy`. So the copy is left to
/// foreign code that the compiler cannot see into, as it is in libfabric's software providers.
///
/// # Safety
///
/// `len` bytes are readable at `from` and writable at `to`, and the two do not overlap.
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    unsafe extern "C" {
        fn memcpy(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void;
    }
    static MEMCPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = memcpy;
    // SAFETY: the static is valid to read, and the caller vouches for the ranges.
    unsafe { (&raw const MEMCPY).read_volatile()(to.cast(), from.cast(), len) };
}
