//! Memory that others may change at any time.
//!
//! Every access here is atomic, and a given byte is always accessed at the same width: as part of
//! its aligned 8-byte word if that whole word is in the memory, and alone otherwise.

use std::any::Any;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64};

use rustix::fs::{FileType, fstat};
use rustix::mm::ProtFlags;

use super::allocation::Allocation;
use super::{Memory, View, span};
use crate::error::cause;
use crate::{Error, SetupError, Step};

const WORD: usize = size_of::<u64>();

/// Memory that a peer, a device, another thread or another process may use at the same time.
///
/// It never lends a `&[u8]`: copy in and out, read in place through a [`View`], or send from it
/// directly through a [`Slice`](crate::Slice). Clones share the bytes, so each thread's transport
/// can register them.
#[derive(Clone, derive_more::Debug)]
#[debug("SharedMemory({} bytes)", self.size())]
pub struct SharedMemory {
    allocation: Arc<Allocation>,
    writable: bool,
}

/// The atomic that holds some byte, and that byte's place in it.
enum Cell<'a> {
    Word(&'a AtomicU64, usize),
    Byte(&'a AtomicU8),
}

impl SharedMemory {
    /// Allocates `len` zeroed bytes. For huge pages, convert a [`Memory`].
    pub fn allocate(len: usize) -> Result<Self, SetupError> {
        Memory::allocate(len).map(Self::from)
    }

    /// Maps `len` bytes of a file, a shared-memory object or a device from `offset`.
    ///
    /// If the file is cut short later, the kernel ends the process with SIGBUS on access.
    pub fn map(file: impl AsFd, offset: u64, len: usize) -> Result<Self, SetupError> {
        Self::map_with(file.as_fd(), offset, len, ProtFlags::READ | ProtFlags::WRITE)
    }

    /// Like [`map`](Self::map), for sending and remote reads only.
    pub fn map_read_only(file: impl AsFd, offset: u64, len: usize) -> Result<Self, SetupError> {
        // Kernels before 6.2 pin only writable mappings, so it is one if the file allows.
        let mapped = Self::map(&file, offset, len)
            .or_else(|_| Self::map_with(file.as_fd(), offset, len, ProtFlags::READ))?;
        Ok(Self { writable: false, ..mapped })
    }

    fn map_with(
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        protection: ProtFlags,
    ) -> Result<Self, SetupError> {
        Memory::check_size(len)?;
        let failed = |detail: String| cause::CANNOT_MAP.at(Step::Allocate).explain(detail);
        let status = fstat(file).map_err(|errno| failed(errno.to_string()))?;
        let size = status.st_size.unsigned_abs();
        let regular = FileType::from_raw_mode(status.st_mode) == FileType::RegularFile;
        if regular && offset.saturating_add(len as u64) > size {
            return Err(failed(format!("it has {size} bytes, too few for {len} from {offset}")));
        }
        let allocation = Allocation::map(file, offset, len, protection)
            .map_err(|errno| failed(errno.to_string()))?;
        Ok(Self {
            allocation: Arc::new(allocation),
            writable: protection.contains(ProtFlags::WRITE),
        })
    }

    /// Adopts any range of addresses, such as a driver's DMA buffer. `owner` is dropped when the
    /// last clone, region and slice are gone, so its `Drop` is the place to unmap.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, the range must keep its mapping, and no Rust reference to it may
    /// be in use while evfab or a peer can write it. Copy in or out only where the range is mapped
    /// with that permission; registering checks this by itself.
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize, owner: impl Any + Send + Sync) -> Self {
        Self { allocation: Arc::new(Allocation::foreign(start, len, owner)), writable: true }
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.allocation.len()
    }

    /// The first byte, for code that does its own synchronisation.
    pub fn as_ptr(&self) -> *mut u8 {
        self.allocation.start().as_ptr()
    }

    /// Reads `range` in place, such as what a peer has written and notified.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the range is not inside the memory.
    pub fn view(&self, range: Range<usize>) -> Result<View<'_>, Error> {
        super::check_range(&range, self.size()).map(|()| View::new(self, range))
    }

    /// The 8 bytes at `offset`, which must be inside the memory.
    #[inline]
    pub(super) fn load_word(&self, offset: usize) -> [u8; WORD] {
        if let Cell::Word(word, 0) = self.cell(offset) {
            return word.load(Relaxed).to_ne_bytes();
        }
        let mut bytes = [0; WORD];
        self.read_at(offset, &mut bytes).expect("the caller has checked the range");
        bytes
    }

    /// Copies the bytes at `offset` into `destination`.
    pub fn read_at(&self, offset: usize, mut destination: &mut [u8]) -> Result<(), Error> {
        let mut at = span(offset, destination.len(), self.size())?.start;
        while !destination.is_empty() {
            let step = match self.cell(at) {
                Cell::Word(_, 0) if destination.len() >= WORD => {
                    let chunks = destination.as_chunks_mut().0;
                    for (word, chunk) in self.words(at, chunks.len()).iter().zip(&mut *chunks) {
                        *chunk = word.load(Relaxed).to_ne_bytes();
                    }
                    chunks.len() * WORD
                }
                Cell::Word(word, place) => {
                    destination[0] = word.load(Relaxed).to_ne_bytes()[place];
                    1
                }
                Cell::Byte(byte) => {
                    destination[0] = byte.load(Relaxed);
                    1
                }
            };
            (at, destination) = (at + step, &mut destination[step..]);
        }
        Ok(())
    }

    /// Copies `source` to `offset`.
    pub fn write_at(&self, offset: usize, mut source: &[u8]) -> Result<(), Error> {
        self.check_writable()?;
        let mut at = span(offset, source.len(), self.size())?.start;
        while let Some(&first) = source.first() {
            let step = match (self.cell(at), source.as_chunks().0) {
                (Cell::Word(_, 0), chunks @ [_, ..]) => {
                    for (word, chunk) in self.words(at, chunks.len()).iter().zip(chunks) {
                        word.store(u64::from_ne_bytes(*chunk), Relaxed);
                    }
                    chunks.len() * WORD
                }
                (Cell::Word(word, place), _) => {
                    let _ = word.fetch_update(Relaxed, Relaxed, |old| {
                        let mut bytes = old.to_ne_bytes();
                        bytes[place] = first;
                        Some(u64::from_ne_bytes(bytes))
                    });
                    1
                }
                (Cell::Byte(byte), _) => {
                    byte.store(first, Relaxed);
                    1
                }
            };
            (at, source) = (at + step, &source[step..]);
        }
        Ok(())
    }

    /// Loads an aligned word, such as a ring's write position, with acquire ordering.
    pub fn load_u64(&self, offset: usize) -> Result<u64, Error> {
        // Only relaxed loads are allowed on read-only pages.
        let value = self.word(offset)?.load(Relaxed);
        std::sync::atomic::fence(Acquire);
        Ok(value)
    }

    /// Stores an aligned word, such as a ring's free position, with release ordering.
    pub fn store_u64(&self, offset: usize, value: u64) -> Result<(), Error> {
        self.check_writable()?;
        self.word(offset).map(|word| word.store(value, Release))
    }

    /// Stores `new` in an aligned word if that holds `current`, and returns whether it did. The
    /// ordering is sequentially consistent.
    pub fn compare_exchange_u64(
        &self,
        offset: usize,
        current: u64,
        new: u64,
    ) -> Result<bool, Error> {
        self.check_writable()?;
        self.word(offset).map(|word| word.compare_exchange(current, new, SeqCst, SeqCst).is_ok())
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    /// Whether evfab has only the user's word that the range is mapped.
    pub(crate) fn is_foreign(&self) -> bool {
        self.allocation.is_foreign()
    }

    pub(crate) fn prefer_huge_pages(&self) {
        self.allocation.prefer_huge_pages();
    }

    fn check_writable(&self) -> Result<(), Error> {
        if self.writable { Ok(()) } else { Err(cause::READ_ONLY.at(Step::UseMemory)) }
    }

    fn word(&self, offset: usize) -> Result<&AtomicU64, Error> {
        match self.cell(span(offset, WORD, self.size())?.start) {
            Cell::Word(word, 0) => Ok(word),
            _ => Err(cause::MISALIGNED.at(Step::UseMemory)),
        }
    }

    #[inline]
    fn words(&self, offset: usize, count: usize) -> &[AtomicU64] {
        let first = self.as_ptr().wrapping_add(offset).cast::<AtomicU64>();
        assert!(
            first.is_aligned() && offset <= self.size() && count <= (self.size() - offset) / WORD
        );
        // SAFETY: as for a word in `cell`.
        unsafe { std::slice::from_raw_parts(first, count) }
    }

    #[inline]
    fn cell(&self, offset: usize) -> Cell<'_> {
        assert!(offset < self.size());
        let byte = self.as_ptr().wrapping_add(offset);
        let place = byte.addr() % WORD;
        if place <= offset && self.size() - (offset - place) >= WORD {
            // SAFETY: the word is aligned and inside the allocation, which `self` keeps alive.
            // Nothing in evfab accesses its bytes other than through this word.
            Cell::Word(unsafe { AtomicU64::from_ptr(byte.sub(place).cast()) }, place)
        } else {
            // SAFETY: the byte is inside the allocation, and belongs to no whole word of it.
            Cell::Byte(unsafe { AtomicU8::from_ptr(byte) })
        }
    }
}

impl From<Memory> for SharedMemory {
    fn from(memory: Memory) -> Self {
        Self { allocation: Arc::new(memory.0), writable: true }
    }
}

impl From<Vec<u8>> for SharedMemory {
    fn from(bytes: Vec<u8>) -> Self {
        Memory::from(bytes).into()
    }
}
