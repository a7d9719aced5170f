//! Fills the v-table. This uses `dlvsym`, which the `libloading` crate does not offer.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, mem};

use crate::{fi_fabric_attr, fi_info, fid_fabric};

/// The functions that one libfabric exports. It is never unloaded.
///
/// The functions are bound to the symbol versions whose structs are those of this crate.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct VTable {
    pub fi_version: unsafe extern "C" fn() -> u32,
    pub fi_getinfo: unsafe extern "C" fn(
        version: u32,
        node: *const c_char,
        service: *const c_char,
        flags: u64,
        hints: *const fi_info,
        info: *mut *mut fi_info,
    ) -> c_int,
    pub fi_dupinfo: unsafe extern "C" fn(info: *const fi_info) -> *mut fi_info,
    pub fi_freeinfo: unsafe extern "C" fn(info: *mut fi_info),
    pub fi_fabric: unsafe extern "C" fn(
        attr: *mut fi_fabric_attr,
        fabric: *mut *mut fid_fabric,
        context: *mut c_void,
    ) -> c_int,
}

/// Why a library did not load.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadError {
    /// The dynamic loader's own words.
    Open(String),
    /// It loaded, but lacks this function.
    Missing(&'static CStr),
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Open(message) => f.write_str(message),
            Self::Missing(name) => write!(f, "it has no function {}", name.to_string_lossy()),
        }
    }
}

impl std::error::Error for LoadError {}

/// # Safety
///
/// `F` is the type of a pointer to the function `name`, and `handle` is from `dlopen`.
unsafe fn function<F>(
    handle: *mut c_void,
    name: &'static CStr,
    version: &CStr,
) -> Result<F, LoadError> {
    // SAFETY: the strings end in NUL, and the caller vouches for the handle and the type. Builds
    // without symbol versions have only their newest structs, which begin like ours.
    unsafe {
        let mut address = libc::dlvsym(handle, name.as_ptr(), version.as_ptr());
        if address.is_null() {
            address = libc::dlsym(handle, name.as_ptr());
        }
        if address.is_null() {
            Err(LoadError::Missing(name))
        } else {
            Ok(mem::transmute_copy(&address))
        }
    }
}

impl VTable {
    /// Loads a library by path, or by name from the loader's search path. Its symbols stay private,
    /// so several versions can be open at a time.
    ///
    /// # Safety
    ///
    /// Loading runs the file's initialisers, and the table is only as sound as the file is a
    /// libfabric.
    pub unsafe fn load(path: &Path) -> Result<Self, LoadError> {
        let path = CString::new(path.as_os_str().as_bytes())
            .map_err(|_| LoadError::Open("the path has a NUL byte".into()))?;
        // SAFETY: the strings end in NUL; the caller vouches for the file; the function types are
        // those of libfabric's headers.
        unsafe {
            // Without this, the new library's own calls would go to a libfabric that is global
            // already. It is not the default, as it also bypasses a program's own `malloc`.
            let shadowed = !libc::dlsym(libc::RTLD_DEFAULT, c"fi_getinfo".as_ptr()).is_null();
            let binding = if shadowed { libc::RTLD_DEEPBIND } else { 0 };
            let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL | binding);
            if handle.is_null() {
                let message = libc::dlerror().as_ref().map(|first| CStr::from_ptr(first));
                return Err(LoadError::Open(message.unwrap_or_default().to_string_lossy().into()));
            }
            Ok(Self {
                fi_version: function(handle, c"fi_version", c"FABRIC_1.0")?,
                fi_getinfo: function(handle, c"fi_getinfo", c"FABRIC_1.3")?,
                fi_dupinfo: function(handle, c"fi_dupinfo", c"FABRIC_1.3")?,
                fi_freeinfo: function(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
                fi_fabric: function(handle, c"fi_fabric", c"FABRIC_1.1")?,
            })
        }
    }

    /// The file that the functions came from.
    pub fn file(&self) -> Option<PathBuf> {
        // SAFETY: `dladdr` takes any address. The name lives as long as the library, so for ever.
        unsafe {
            let mut found: libc::Dl_info = mem::zeroed();
            libc::dladdr(self.fi_getinfo as *const c_void, &mut found);
            let name = found.dli_fname.as_ref().map(|first| CStr::from_ptr(first))?;
            Some(OsStr::from_bytes(name.to_bytes()).into())
        }
    }
}
