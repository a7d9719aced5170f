//! Owns a range of addresses and gives it back in the way that it was got.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::error::cause;
use crate::{SetupError, Step};

const HUGE_PAGE: usize = 2 << 20;

pub(super) struct Allocation {
    start: NonNull<u8>,
    len: usize,
    origin: Origin,
}

enum Origin {
    /// `lead` bytes of the mapping come before `start`.
    Mapping {
        lead: usize,
        mapped: usize,
    },
    Vec {
        capacity: usize,
    },
    Foreign {
        _owner: Box<dyn Any + Send + Sync>,
    },
}

// SAFETY: an allocation only owns addresses; the types that wrap it govern access to the bytes.
unsafe impl Send for Allocation {}
// SAFETY: as above. It has no interior mutability of its own.
unsafe impl Sync for Allocation {}

fn non_null(address: *mut std::ffi::c_void) -> Result<NonNull<u8>, Errno> {
    NonNull::new(address.cast()).ok_or(Errno::NOMEM)
}

impl Allocation {
    fn anonymous(len: usize, mapped: usize, flags: MapFlags) -> Result<Self, Errno> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is touched.
        let address = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), mapped, protection, MapFlags::PRIVATE | flags)
        }?;
        Ok(Self { start: non_null(address)?, len, origin: Origin::Mapping { lead: 0, mapped } })
    }

    /// Maps `len` bytes of `file`, shared, from any `offset`.
    pub(super) fn map(
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        protection: ProtFlags,
    ) -> Result<Self, Errno> {
        let lead = (offset % rustix::param::page_size() as u64) as usize;
        let mapped = len.checked_add(lead).ok_or(Errno::NOMEM)?;
        let page = offset - lead as u64;
        // SAFETY: the kernel picks the address, so no existing mapping is touched.
        let address =
            unsafe { mm::mmap(ptr::null_mut(), mapped, protection, MapFlags::SHARED, file, page) }?;
        // SAFETY: `lead` is at most `mapped`, the size of the mapping.
        let start = unsafe { non_null(address)?.add(lead) };
        Ok(Self { start, len, origin: Origin::Mapping { lead, mapped } })
    }

    /// Addresses that stay valid while `owner` lives.
    pub(super) fn foreign(start: NonNull<u8>, len: usize, owner: impl Any + Send + Sync) -> Self {
        Self { start, len, origin: Origin::Foreign { _owner: Box::new(owner) } }
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_foreign(&self) -> bool {
        matches!(self.origin, Origin::Foreign { .. })
    }

    /// Asks for transparent huge pages for what is still untouched. A `Vec` is left alone.
    pub(super) fn prefer_huge_pages(&self) {
        if let Origin::Mapping { lead: 0, mapped: mapped @ HUGE_PAGE.. } = self.origin {
            // SAFETY: the mapping is ours, and this advice changes none of its bytes.
            let _ =
                unsafe { mm::madvise(self.start.as_ptr().cast(), mapped, Advice::LinuxHugepage) };
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        match self.origin {
            Origin::Mapping { lead, mapped } => {
                // SAFETY: this is the mapping that the constructor made, and its last owner.
                let _ = unsafe { mm::munmap(self.start.as_ptr().sub(lead).cast(), mapped) };
            }
            Origin::Vec { capacity } => {
                // SAFETY: these are the parts of the `Vec` that `Memory::from` took apart.
                drop(unsafe { Vec::from_raw_parts(self.start.as_ptr(), self.len, capacity) })
            }
            Origin::Foreign { .. } => {}
        }
    }
}

/// Bytes with a single owner, ready to be registered. Derefs to `[u8]`.
#[derive(derive_more::Debug)]
#[debug("Memory({} bytes)", self.0.len)]
pub struct Memory(pub(super) Allocation);

impl Memory {
    /// Allocates `len` zeroed bytes that start on a page.
    pub fn allocate(len: usize) -> Result<Self, SetupError> {
        if len > HUGE_PAGE { Self::allocate_padded(len) } else { Self::map(len, len) }
    }

    /// The kernel aligns a mapping of whole huge pages. What is never touched costs nothing.
    pub(crate) fn allocate_padded(len: usize) -> Result<Self, SetupError> {
        Self::map(len, len.checked_next_multiple_of(HUGE_PAGE).unwrap_or(len))
    }

    fn map(len: usize, mapped: usize) -> Result<Self, SetupError> {
        Self::check_size(len)?;
        Allocation::anonymous(len, mapped, MapFlags::empty()).map(Self).map_err(|errno| {
            cause::NO_MEMORY.at(Step::Allocate).explain(format!("{len} bytes: {errno}"))
        })
    }

    /// Allocates `len` zeroed bytes on 2 MiB huge pages, which the administrator has reserved.
    pub fn allocate_huge(len: usize) -> Result<Self, SetupError> {
        Self::check_size(len)?;
        let pages = len.div_ceil(HUGE_PAGE);
        let flags = MapFlags::HUGETLB | MapFlags::HUGE_2MB;
        Allocation::anonymous(len, pages.saturating_mul(HUGE_PAGE), flags).map(Self).map_err(|_| {
            cause::NO_HUGE_PAGES.at(Step::Allocate).explain(format!("{pages} of 2 MiB are needed"))
        })
    }

    /// Allocates `len` zeroed bytes that other processes can read, and returns the descriptor that
    /// they map. The kernel lets nobody write or resize the memory through it. Needs Linux 5.1.
    ///
    /// ```
    /// use evfab::{Memory, SharedMemory};
    ///
    /// let (mut memory, descriptor) = Memory::allocate_exported(64)?;
    /// memory[8] = 1;
    /// assert_eq!(SharedMemory::map_read_only(&descriptor, 0, 64)?.load_u64(8)?, 1_u64.to_le());
    /// assert!(SharedMemory::map(&descriptor, 0, 64).is_err());
    /// # Ok::<(), evfab::SetupError>(())
    /// ```
    pub fn allocate_exported(len: usize) -> Result<(Self, OwnedFd), SetupError> {
        Self::check_size(len)?;
        let export = || {
            let file = fs::memfd_create("evfab", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&file, len as u64)?;
            let mapping =
                Allocation::map(file.as_fd(), 0, len, ProtFlags::READ | ProtFlags::WRITE)?;
            // This mapping stays the only one that can change the bytes, so it may lend references.
            let fixed_size = SealFlags::SHRINK | SealFlags::GROW;
            fs::fcntl_add_seals(&file, fixed_size | SealFlags::FUTURE_WRITE | SealFlags::SEAL)?;
            Ok((Self(mapping), file))
        };
        export().map_err(|errno: Errno| {
            cause::NO_MEMORY.at(Step::Allocate).explain(format!("{len} bytes in a memfd: {errno}"))
        })
    }

    pub(crate) fn prefer_huge_pages(&self) {
        self.0.prefer_huge_pages();
    }

    pub(super) fn check_size(len: usize) -> Result<(), SetupError> {
        if len == 0 { Err(cause::EMPTY_MEMORY.at(Step::Allocate).into()) } else { Ok(()) }
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.0.len
    }

    /// The first byte. The pointer stays valid when the `Memory` moves.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.start.as_ptr()
    }

    /// The bytes as a `Vec`: without a copy if they came from one.
    pub fn into_vec(self) -> Vec<u8> {
        let Origin::Vec { capacity } = self.0.origin else { return self.to_vec() };
        let this = ManuallyDrop::new(self);
        // SAFETY: these are the parts of the `Vec` that `from` took apart, and `this` is not dropped.
        unsafe { Vec::from_raw_parts(this.0.start.as_ptr(), this.0.len, capacity) }
    }
}

impl From<Vec<u8>> for Memory {
    /// Takes over the vector's elements, without a copy.
    fn from(bytes: Vec<u8>) -> Self {
        let mut bytes = ManuallyDrop::new(bytes);
        let origin = Origin::Vec { capacity: bytes.capacity() };
        let start = NonNull::new(bytes.as_mut_ptr()).unwrap_or(NonNull::dangling());
        Self(Allocation { start, len: bytes.len(), origin })
    }
}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, no other mapping can write them, and a region that
        // holds a `Memory` never derefs it.
        unsafe { std::slice::from_raw_parts(self.0.start.as_ptr(), self.0.len) }
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes the access exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.0.start.as_ptr(), self.0.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_advised(memory: &mut Memory) -> bool {
        let address = memory.as_mut_ptr().addr();
        let holds = |line: &str| {
            let mut ends = line.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16).ok());
            Some((ends.next()??..ends.next()??).contains(&address))
        };
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let mut lines = maps.lines().skip_while(|line| holds(line) != Some(true));
        lines.find(|line| line.starts_with("VmFlags")).unwrap().contains(" hg")
    }

    #[test]
    #[cfg_attr(miri, ignore = "it reads /proc")]
    fn only_large_mappings_ask_for_huge_pages() {
        let kernel_has_them = std::path::Path::new("/sys/kernel/mm/transparent_hugepage").exists();
        for (mut memory, expected) in [
            (Memory::allocate(HUGE_PAGE + 1).unwrap(), kernel_has_them),
            (Memory::allocate(HUGE_PAGE - 1).unwrap(), false),
            (Memory::allocate_padded(1).unwrap(), kernel_has_them),
            (Memory::from(vec![0; 2 * HUGE_PAGE]), false),
        ] {
            memory.prefer_huge_pages();
            assert_eq!(is_advised(&mut memory), expected, "{memory:?}");
        }
    }
}
