//! Reserves the space of shm's files.
//!
//! shm hides itself unless `/dev/shm` has room for one endpoint on every core, and then makes sparse
//! files, so that a process dies of SIGBUS when the room runs out. evfab skips that guess, and
//! reserves each file as it is made.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::path::Path;

use evfab_api::provider::errno;
use evfab_api::{Call, RawError};

use super::{imports, scoped};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Off,
    Asking,
    Reserving,
    /// A file of this many bytes did not fit.
    Refused(u64),
}

thread_local! {
    static STATE: Cell<State> = const { Cell::new(State::Off) };
}

/// Runs `ask`, a query for shm, without its guess.
pub(crate) fn asking<R>(library: &Path, ask: impl FnOnce() -> R) -> R {
    // SAFETY: each has the signature of the C function, which is the same for both names on the
    // 64-bit processors where anything is replaced.
    unsafe {
        imports::replace(
            library,
            &[
                (c"statvfs", statvfs as _),
                (c"statvfs64", statvfs as _),
                (c"ftruncate", ftruncate as _),
                (c"ftruncate64", ftruncate as _),
            ],
        );
    }
    scoped(&STATE, State::Asking, ask).0
}

/// Runs `open`, which opens an endpoint. If its file does not fit, `prov_errno` is the size in MiB.
pub(crate) fn reserving<R>(open: impl FnOnce() -> Result<R, RawError>) -> Result<R, RawError> {
    match scoped(&STATE, State::Reserving, open) {
        (Err(_), State::Refused(bytes)) => {
            let mut raw = RawError::of_call(Call::Enable, errno::ENOSPC);
            raw.prov_errno = bytes.div_ceil(1 << 20) as i32;
            Err(raw)
        }
        (opened, _) => opened,
    }
}

unsafe extern "C" fn statvfs(path: *const c_char, found: *mut libc::statvfs) -> c_int {
    // SAFETY: the caller's arguments are passed on, and a success has filled `found`.
    unsafe {
        let returned = libc::statvfs(path, found);
        if returned == 0 && STATE.get() == State::Asking {
            (*found).f_bavail = u32::MAX.into();
        }
        returned
    }
}

unsafe extern "C" fn ftruncate(fd: c_int, len: libc::off_t) -> c_int {
    // SAFETY: the caller's arguments are passed on.
    unsafe {
        if STATE.get() == State::Reserving
            && libc::fallocate(fd, 0, 0, len) != 0
            && std::io::Error::last_os_error().raw_os_error() == Some(libc::ENOSPC)
        {
            STATE.set(State::Refused(len as u64));
            return -1;
        }
        libc::ftruncate(fd, len)
    }
}
