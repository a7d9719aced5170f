//! Moves bytes as a device would: through raw addresses, never through references.

use std::ops::Range;

use evfab_api::provider::Segment;

/// The iov limit of both real providers.
pub(crate) const MAX_SPANS: usize = 4;

/// Pieces of memory that count as one run of bytes. Holding one proves nothing about the memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spans {
    starts: [*mut u8; MAX_SPANS],
    lens: [u32; MAX_SPANS],
}

impl Spans {
    pub(crate) const EMPTY: Self =
        Self { starts: [std::ptr::null_mut(); MAX_SPANS], lens: [0; MAX_SPANS] };

    /// `None` for too many segments, or one of 4 GiB or more.
    pub(crate) fn new(segments: &[Segment]) -> Option<Self> {
        let mut spans = Self::EMPTY;
        for (place, segment) in segments.iter().enumerate() {
            *spans.starts.get_mut(place)? = segment.start;
            spans.lens[place] = segment.len.try_into().ok()?;
        }
        Some(spans)
    }

    /// The bytes of a vector, until it is next changed.
    pub(crate) fn of(bytes: &mut Vec<u8>) -> Self {
        Self::new(&[Segment::new(bytes.as_mut_ptr(), bytes.len(), 0)]).unwrap_or(Self::EMPTY)
    }

    pub(crate) fn len(&self) -> usize {
        self.lens.iter().map(|len| *len as usize).sum()
    }

    #[inline]
    pub(crate) fn prefetch(&self) {
        prefetch(self.starts[0], 64);
    }

    /// The address of a byte, and how many follow it in the same piece.
    fn locate(&self, mut offset: usize) -> Option<(*mut u8, usize)> {
        for (start, len) in self.starts.iter().zip(self.lens.map(|len| len as usize)) {
            if offset < len {
                return Some((start.wrapping_add(offset), len - offset));
            }
            offset -= len;
        }
        None
    }

    /// Copies the bytes in `range` to the same offsets of `target`, as far as both reach.
    ///
    /// # Safety
    ///
    /// `self` is readable, `target` is writable, and no Rust reference to `target` is in use.
    pub(crate) unsafe fn copy_to(&self, target: &Self, range: Range<usize>) {
        let mut offset = range.start;
        while offset < range.end
            && let (Some((from, readable)), Some((to, writable))) =
                (self.locate(offset), target.locate(offset))
        {
            let len = readable.min(writable).min(range.end - offset);
            // SAFETY: `locate` keeps both ranges inside the spans that the caller vouches for.
            unsafe { copy(from, to, len) };
            offset += len;
        }
    }

    /// Replaces the contents of `bytes` with a copy.
    ///
    /// # Safety
    ///
    /// `self` is readable.
    pub(crate) unsafe fn copy_into(&self, bytes: &mut Vec<u8>) {
        bytes.resize(self.len(), 0);
        // SAFETY: the caller vouches for `self`, and `bytes` is ours alone.
        unsafe { self.copy_to(&Spans::of(bytes), 0..self.len()) };
    }
}

/// Shared memory may overlap itself and change on another thread, which rules out `ptr::copy`.
///
/// # Safety
///
/// `len` bytes are readable at `from` and writable at `to`.
#[cfg(target_arch = "x86_64")]
unsafe fn copy(from: *mut u8, to: *mut u8, len: usize) {
    // SAFETY: the instruction touches only the two ranges, and the direction flag is clear.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rsi") from => _,
            inout("rdi") to => _,
            inout("rcx") len => _,
            options(nostack, preserves_flags),
        );
    }
}

/// Foreign code that the compiler cannot see into. Atomic bytes would not do, as `SharedMemory`
/// accesses the same bytes as words.
///
/// # Safety
///
/// As on x86-64.
#[cfg(not(target_arch = "x86_64"))]
unsafe fn copy(from: *mut u8, to: *mut u8, len: usize) {
    use std::ffi::c_void;
    unsafe extern "C" {
        fn memmove(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void;
    }
    static MEMMOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
        memmove;
    // SAFETY: the static is valid to read, and the caller vouches for the ranges.
    unsafe { (&raw const MEMMOVE).read_volatile()(to.cast(), from.cast(), len) };
}

/// Hints that `len` bytes will be used soon. Any address will do.
#[inline]
pub(crate) fn prefetch(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..len).step_by(64).chain([len.saturating_sub(1)]) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 has the instruction, and it accesses nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(offset).cast()) };
    }
    let _ = (start, len);
}

#[inline]
pub(crate) fn prefetch_value<T>(value: &T) {
    prefetch(std::ptr::from_ref(value).cast(), size_of::<T>());
}
