//! Sets environment variables for the time of one call, safely beside other threads.
//!
//! libfabric takes some settings from the environment alone. `setenv` may free the array that
//! another thread's `getenv` is reading, so this publishes a new array and frees none.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::sync::lock;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// What was ever published. None of it is freed, so it is used again where it can be.
struct Published {
    entries: Vec<&'static CStr>,
    arrays: Vec<&'static [AtomicPtr<c_char>]>,
}

/// Held for the whole time that variables are set, so that threads take turns.
static PUBLISHED: Mutex<Published> =
    Mutex::new(Published { entries: Vec::new(), arrays: Vec::new() });

impl Published {
    fn entry(&mut self, text: CString) -> *mut c_char {
        let known = self.entries.iter().copied().find(|entry| **entry == *text);
        let entry = known.unwrap_or_else(|| *self.entries.push_mut(Box::leak(text.into())));
        entry.as_ptr().cast_mut()
    }

    /// `setenv` may have changed an array since, so its entries are compared as they are now.
    fn array(&mut self, entries: &[*mut c_char]) -> *mut *mut c_char {
        let is_same = |array: &&[AtomicPtr<c_char>]| {
            array.iter().map(|entry| entry.load(Ordering::Relaxed)).eq(entries.iter().copied())
        };
        let array = self.arrays.iter().copied().find(is_same).unwrap_or_else(|| {
            *self
                .arrays
                .push_mut(Vec::from_iter(entries.iter().copied().map(AtomicPtr::new)).leak())
        });
        array.as_ptr().cast_mut().cast()
    }
}

/// Runs `action` with the variables set, and then puts their old values back.
pub(crate) fn with_variables<R>(variables: &[(&str, &str)], action: impl FnOnce() -> R) -> R {
    if variables.is_empty() {
        return action();
    }
    let published = &mut lock(&PUBLISHED);
    let old: Vec<_> = variables.iter().map(|(name, _)| (*name, std::env::var_os(name))).collect();
    let new = variables.iter().map(|(name, value)| (*name, Some(OsStr::new(value))));
    replace(published, new.collect());
    let result = action();
    replace(published, old.iter().map(|(name, value)| (*name, value.as_deref())).collect());
    result
}

/// Runs `action` while no other thread is inside `with_variables`.
pub(crate) fn with_users_variables<R>(action: impl FnOnce() -> R) -> R {
    let _turn = lock(&PUBLISHED);
    action()
}

/// Whether the user has set a variable, as opposed to a thread inside `with_variables`.
pub(crate) fn is_set(name: &str) -> bool {
    let _turn = lock(&PUBLISHED);
    std::env::var_os(name).is_some()
}

/// Sets each variable, or removes it if its value is `None`.
fn replace(published: &mut Published, changes: Vec<(&str, Option<&OsStr>)>) {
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
        entries.extend(entry.and_then(Result::ok).map(|text| published.entry(text)));
    }
    entries.push(ptr::null_mut());
    current.store(published.array(&entries), Ordering::Release);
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

        let arrays_after_a_call = || {
            with_variables(&[("EVFAB_TEST_ONLY", "1")], || ());
            lock(&PUBLISHED).arrays.len()
        };
        assert_eq!(arrays_after_a_call(), arrays_after_a_call());
    }
}
