//! Sets environment variables for the time of one call, safely beside other threads.
//!
//! libfabric takes some settings from the environment alone. `setenv` may free the array that
//! another thread's `getenv` is reading, so this publishes a new array and frees none.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::lock;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Addresses of what was leaked on purpose, so that leak checkers see it as reachable.
static KEPT: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// Runs `action` with the variables set, and then puts their old values back.
pub(crate) fn with_variables<R>(variables: &[(&str, &str)], action: impl FnOnce() -> R) -> R {
    let old: Vec<_> = variables.iter().map(|(name, _)| (*name, std::env::var_os(name))).collect();
    replace(variables.iter().map(|(name, value)| (*name, Some(OsStr::new(value)))).collect());
    let result = action();
    replace(old.iter().map(|(name, value)| (*name, value.as_deref())).collect());
    result
}

/// Sets each variable, or removes it if its value is `None`.
fn replace(changes: Vec<(&str, Option<&OsStr>)>) {
    let mut kept = lock(&KEPT);
    // SAFETY: `environ` is an aligned pointer that lives for ever.
    let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let mut entries = Vec::new();
    let mut cursor = current.load(Ordering::Acquire);
    // SAFETY: `environ` is null, or a null-terminated array of C strings. Whoever changes it while
    // other threads run answers for that, as `std::env::set_var` says.
    unsafe {
        while !cursor.is_null() && !(*cursor).is_null() {
            let name = CStr::from_ptr(*cursor).to_bytes().split(|byte| *byte == b'=').next();
            if !changes.iter().any(|(changed, _)| Some(changed.as_bytes()) == name) {
                entries.push(*cursor);
            }
            cursor = cursor.add(1);
        }
    }
    for (name, value) in changes {
        let entry =
            value.map(|value| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()));
        entries.extend(entry.and_then(Result::ok).map(CString::into_raw));
    }
    entries.push(ptr::null_mut());
    let array = entries.leak().as_mut_ptr();
    kept.push(array.expose_provenance());
    current.store(array, Ordering::Release);
}

#[cfg(test)]
mod tests {
    use std::env::var;

    use super::*;

    #[test]
    fn variables_are_set_and_then_restored() {
        let path = var("PATH");
        let seen = with_variables(&[("PATH", "/nowhere"), ("EVFAB_TEST_ONLY", "1")], || {
            (var("PATH"), var("EVFAB_TEST_ONLY"))
        });
        assert_eq!(seen, (Ok("/nowhere".into()), Ok("1".into())));
        assert_eq!((var("PATH"), var("EVFAB_TEST_ONLY").ok()), (path, None));
    }
}
