//! Replaces entries in the import tables (GOT) of libfabric's shared objects.
//!
//! The `plt-rs` crate would leave the table's page read-only, where a library may keep data.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{ptr, slice};

use libc::{Elf64_Rela, Elf64_Sym, dl_phdr_info};

const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;

/// The relocations `GLOB_DAT` and `JUMP_SLOT`. On other processors nothing is replaced.
const IMPORTS: &[u32] = cfg_select! {
    all(target_arch = "x86_64", target_pointer_width = "64") => &[6, 7],
    all(target_arch = "aarch64", target_pointer_width = "64") => &[1025, 1026],
    _ => &[],
};

/// An imported function's name, and what to call in its place.
pub(super) type Replacement = (&'static CStr, *const ());

struct Job<'a> {
    library: &'a Path,
    replacements: &'a [Replacement],
}

/// Replaces imports of the loaded file `library`, of other copies of libfabric, and of plug-ins.
///
/// # Safety
///
/// Each replacement has the signature of the function that it is named for, and may stand in for it.
pub(super) unsafe fn replace(library: &Path, replacements: &[Replacement]) {
    if !IMPORTS.is_empty() {
        let mut job = Job { library, replacements };
        // SAFETY: `visit` gets the job that it expects. The loader's lock is held meanwhile, so
        // threads take turns and no object goes away.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut job).cast()) };
    }
}

fn is_of_libfabric(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    name.starts_with(b"libfabric.so") || name.ends_with(b"-fi.so")
}

unsafe extern "C" fn visit(object: *mut dl_phdr_info, _: usize, job: *mut c_void) -> c_int {
    // SAFETY: the loader passes a valid description with a name, and the pointer from `replace`.
    unsafe {
        let (object, job) = (&*object, &*job.cast::<Job<'_>>());
        let path = Path::new(OsStr::from_bytes(CStr::from_ptr(object.dlpi_name).to_bytes()));
        if path == job.library || is_of_libfabric(path) {
            replace_in(object, job.replacements);
        }
    }
    0
}

/// # Safety
///
/// `object` is the loader's description of a 64-bit object, and the rest is as for `replace`.
unsafe fn replace_in(object: &dl_phdr_info, replacements: &[Replacement]) -> Option<()> {
    let base = object.dlpi_addr as usize;
    // SAFETY: the description has this many headers.
    let headers = unsafe { slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
    let segment = |kind| {
        let header = headers.iter().find(|header| header.p_type == kind)?;
        let start = base + header.p_vaddr as usize;
        Some(start..start + header.p_memsz as usize)
    };
    let dynamic = segment(libc::PT_DYNAMIC)?;
    // SAFETY: the dynamic segment is mapped, and is a list of tags with their values.
    let dynamic = unsafe { table::<[usize; 2]>(dynamic.start, dynamic.len()) };
    let value = |tag| {
        let mut entries = dynamic.iter().take_while(|[tag, _]| *tag != 0);
        entries.find(|entry| entry[0] == tag).map(|[_, value]| *value)
    };
    // glibc adds the base to these in place, and other loaders do not.
    let address = |tag| value(tag).map(|value| if value < base { base + value } else { value });
    let (symbols, names) = (address(DT_SYMTAB)?, address(DT_STRTAB)?);

    for (start, size) in [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)] {
        let Some((start, size)) = address(start).zip(value(size)) else { continue };
        // SAFETY: the loader has used this table, and the symbols and names that it points to.
        let relocations = unsafe { table::<Elf64_Rela>(start, size) };
        for import in relocations.iter().filter(|entry| IMPORTS.contains(&(entry.r_info as u32))) {
            let symbol = symbols + (import.r_info >> 32) as usize * size_of::<Elf64_Sym>();
            // SAFETY: as above.
            let name = unsafe {
                let offset = (*ptr::with_exposed_provenance::<Elf64_Sym>(symbol)).st_name;
                CStr::from_ptr(ptr::with_exposed_provenance(names + offset as usize))
            };
            if let Some((_, function)) = replacements.iter().find(|(wanted, _)| *wanted == name) {
                let read_only = segment(libc::PT_GNU_RELRO).unwrap_or_default();
                // SAFETY: the relocation says that this is the function's entry.
                unsafe { store(base + import.r_offset as usize, *function, read_only) };
            }
        }
    }
    Some(())
}

/// # Safety
///
/// The bytes are a table of `T` that stays mapped and unchanged.
unsafe fn table<'a, T>(start: usize, bytes: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(start), bytes / size_of::<T>()) }
}

/// # Safety
///
/// `entry` is in an import table, and `read_only` is what the loader protected after filling it.
unsafe fn store(entry: usize, function: *const (), read_only: Range<usize>) {
    let size = rustix::param::page_size();
    let page_of = |address: usize| address & !(size - 1);
    let is_protected = (page_of(read_only.start)..page_of(read_only.end)).contains(&entry);
    let page = ptr::with_exposed_provenance_mut(page_of(entry));
    // SAFETY: the entry is an aligned word, which other threads only read, whole. Its page gets its
    // protection back.
    unsafe {
        if is_protected && libc::mprotect(page, size, libc::PROT_READ | libc::PROT_WRITE) != 0 {
            return;
        }
        AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(entry))
            .store(function.expose_provenance(), Ordering::Release);
        if is_protected {
            libc::mprotect(page, size, libc::PROT_READ);
        }
    }
}
