//! Stands between libfabric and a few functions that it imports.
//!
//! libfabric has no call that reaches its sockets, files or connection ids. So evfab replaces entries
//! in the import table of libfabric and of its provider plug-ins, and of nothing else in the process.
//! This relies on no private layout: where a version does not make a call, the replacement is idle.

pub(crate) mod accepted;
pub(crate) mod data_sockets;
pub(crate) mod datagrams;
mod imports;
pub(crate) mod shm_space;
pub(crate) mod sockets;
pub(crate) mod type_of_service;

use std::cell::Cell;
use std::thread::LocalKey;

/// Gives `cell` a value for the time of `action`, and returns what it holds at the end too.
fn scoped<T: Copy, R>(
    cell: &'static LocalKey<Cell<T>>,
    value: T,
    action: impl FnOnce() -> R,
) -> (R, T) {
    let before = cell.replace(value);
    let result = action();
    (result, cell.replace(before))
}

fn set_errno(errno: std::ffi::c_int) {
    // SAFETY: this is the calling thread's own `errno`.
    unsafe { *libc::__errno_location() = errno };
}
