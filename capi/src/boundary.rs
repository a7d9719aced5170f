//! What every call needs: no panic gets out, pointers are checked, and so is the thread.

use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::ptr;
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use crate::error::{
    EVFAB_OK, EVFAB_UNSUPPORTED, EVFAB_WRONG_THREAD, Result, evfab_error, evfab_status, invalid,
    panicked,
};

/// Far more than any struct will have. A larger size is garbage.
const MAX_STRUCT_SIZE: usize = 4096;

/// Runs a call that gives a value, and `fallback` of the code after an error.
#[inline(always)]
pub(crate) fn or_else<T>(
    call: impl FnOnce() -> Result<T>,
    fallback: impl FnOnce(evfab_status) -> T,
) -> T {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(value)) => value,
        Ok(Err(error)) => fallback(error.report()),
        Err(panic) => fallback(panicked(panic).report()),
    }
}

/// Runs a call that gives a status.
#[inline(always)]
pub(crate) fn guard(call: impl FnOnce() -> Result<()>) -> evfab_status {
    or_else(
        #[inline(always)]
        || call().map(|()| EVFAB_OK),
        |code| code,
    )
}

/// Runs a call that gives a value, or else 0 or null.
#[inline(always)]
pub(crate) fn value<T: Default>(call: impl FnOnce() -> Result<T>) -> T {
    or_else(call, |_| T::default())
}

/// Runs a call that writes a value.
pub(crate) fn write<T: Default>(
    out: Option<&mut MaybeUninit<T>>,
    make: impl FnOnce() -> Result<T>,
) -> evfab_status {
    let out = out.map(|out| out.write(T::default()));
    guard(|| {
        let out = need(out, "out")?;
        make().map(|made| *out = made)
    })
}

/// Runs a call that makes an object for the caller.
pub(crate) fn create<T>(
    out: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<T>,
) -> evfab_status {
    write(out, || make().map(give))
}

pub(crate) fn give<T>(object: T) -> *mut T {
    Box::into_raw(Box::new(object))
}

/// Drops an object that any thread may free.
pub(crate) fn free<T>(object: Option<Box<T>>) {
    guard(|| {
        drop(object);
        Ok(())
    });
}

/// Drops an object, unless `check` forbids that now.
///
/// # Safety
///
/// `object` is null, or came from [`give`] and has not been freed.
pub(crate) unsafe fn free_if<T>(
    object: *mut T,
    check: impl FnOnce(&T) -> Result<()>,
) -> evfab_status {
    // SAFETY: the caller's promise.
    let Some(borrowed) = (unsafe { object.as_ref() }) else { return EVFAB_OK };
    // SAFETY: as above, and `check` has seen that nothing else uses it.
    guard(|| check(borrowed).map(|()| drop(unsafe { Box::from_raw(object) })))
}

#[inline(always)]
pub(crate) fn need<T>(pointer: Option<T>, name: &'static str) -> Result<T> {
    pointer.ok_or_else(|| is_null(name))
}

#[cold]
#[inline(never)]
fn is_null(name: &str) -> Box<evfab_error> {
    invalid(format!("`{name}` is a null pointer"))
}

/// # Safety
///
/// `text` is null, or a string that lasts for `'a`.
unsafe fn bytes_of<'a>(text: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes())
}

/// # Safety
///
/// As for [`bytes_of`].
pub(crate) unsafe fn optional_text<'a>(text: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let text = unsafe { bytes_of(text) }.map(str::from_utf8).transpose();
    text.map_err(|_| invalid(format!("`{name}` is not UTF-8")))
}

/// # Safety
///
/// As for [`bytes_of`].
pub(crate) unsafe fn text<'a>(text: *const c_char, name: &'static str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    need(unsafe { optional_text(text, name) }?, name)
}

/// # Safety
///
/// As for [`bytes_of`].
pub(crate) unsafe fn path<'a>(path: *const c_char, name: &'static str) -> Result<&'a Path> {
    // SAFETY: the caller's promise.
    need(unsafe { bytes_of(path) }, name).map(|bytes| Path::new(OsStr::from_bytes(bytes)))
}

/// # Safety
///
/// `first` is null, or has `count` elements that last for `'a`.
pub(crate) unsafe fn array<'a, T>(
    first: *const T,
    count: usize,
    name: &'static str,
) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(invalid(format!("`{name}` cannot have {count} elements")));
    }
    need((!first.is_null()).then_some(()), name)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(first, count) })
}

/// The `struct_size` with which a struct begins.
///
/// # Safety
///
/// `pointer` leads to such a struct.
unsafe fn size_in<T>(pointer: *const T) -> Result<usize> {
    // SAFETY: the caller's promise.
    let size = unsafe { pointer.cast::<usize>().read() };
    if (8..=MAX_STRUCT_SIZE).contains(&size) && size % 8 == 0 {
        return Ok(size);
    }
    let name = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
    Err(invalid(format!("an {name} has a struct_size of {size}")).advise("Make it with EVFAB_INIT"))
}

/// Copies a struct of any release. Fields that it lacks are 0, and unknown ones must be.
///
/// # Safety
///
/// `pointer` is null, or leads to a struct that is as long as its `struct_size` says.
pub(crate) unsafe fn read_struct<T: Default>(pointer: *const T) -> Result<T> {
    // SAFETY: the caller's promise.
    unsafe { read_known(pointer) }.and_then(|(copy, rest)| rest.map(|()| copy))
}

/// Like [`read_struct`], but gives the known fields beside the verdict on the rest.
///
/// # Safety
///
/// As for that.
pub(crate) unsafe fn read_known<T: Default>(pointer: *const T) -> Result<(T, Result<()>)> {
    let mut copy = T::default();
    if pointer.is_null() {
        return Ok((copy, Ok(())));
    }
    // SAFETY: the caller's promise. Its fields are numbers and pointers, and none is cut in two.
    let is_known = unsafe {
        let size = size_in(pointer)?;
        ptr::copy_nonoverlapping(
            pointer.cast::<u8>(),
            (&raw mut copy).cast(),
            size.min(size_of::<T>()),
        );
        (size_of::<T>()..size).all(|place| pointer.cast::<u8>().add(place).read() == 0)
    };
    Ok((copy, is_known.then_some(()).ok_or_else(newer_options)))
}

/// Refuses flags that this release does not know.
pub(crate) fn check_flags(flags: u64, known: u64) -> Result<()> {
    if flags & !known == 0 { Ok(()) } else { Err(newer_options()) }
}

fn newer_options() -> Box<evfab_error> {
    evfab_error::new(EVFAB_UNSUPPORTED, "an option is set that this library does not know")
        .advise("Make structs with EVFAB_INIT, and use a library that is no older than the header")
}

/// Fills a struct of any release, as far as it goes. Fields that this one lacks become 0.
///
/// # Safety
///
/// As for [`read_struct`], and it can be written.
pub(crate) unsafe fn write_struct<T>(pointer: *mut T, value: &T) -> Result<()> {
    need((!pointer.is_null()).then_some(()), "out")?;
    // SAFETY: the caller's promise.
    unsafe {
        let (size, bytes) = (size_in(pointer)?, pointer.cast::<u8>());
        bytes.write_bytes(0, size);
        ptr::copy_nonoverlapping(ptr::from_ref(value).cast(), bytes, size.min(size_of::<T>()));
        pointer.cast::<usize>().write(size);
    }
    Ok(())
}

pub(crate) fn c_string(text: impl ToString) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).unwrap_or_default()
}

/// Text that an object lends to C. It stays where it is for as long as it is the same.
#[derive(Debug, Default)]
pub(crate) struct Lent(RefCell<CString>);

impl Lent {
    pub(crate) fn lend(&self, text: impl ToString) -> *const c_char {
        let (text, mut kept) = (c_string(text), self.0.borrow_mut());
        if *kept != text {
            *kept = text;
        }
        kept.as_ptr()
    }
}

pub(crate) fn duration(nanos: u64) -> Duration {
    if nanos == u64::MAX { Duration::MAX } else { Duration::from_nanos(nanos) }
}

/// `None` for 0, which stands for a field's default.
pub(crate) fn given<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

/// An object that is for one thread at a time.
pub(crate) fn exclusive<T>(object: &Mutex<T>) -> Result<MutexGuard<'_, T>> {
    match object.try_lock() {
        Ok(guard) => Ok(guard),
        Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => {
            Err(evfab_error::new(EVFAB_WRONG_THREAD, "another thread is using this object"))
        }
    }
}

/// A number that no other living thread has, and never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Thread(pub(crate) usize);

impl Thread {
    /// Reads the thread pointer, since a thread-local variable costs a call in a shared library.
    #[inline(always)]
    pub(crate) fn current() -> Self {
        let pointer: usize;
        // SAFETY: the ABI has the thread's own address there, and it is only read.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, pure, nomem, preserves_flags));
        }
        // SAFETY: it has no conditions.
        #[cfg(not(target_arch = "x86_64"))]
        unsafe {
            pointer = libc::pthread_self() as usize;
        }
        Self(pointer)
    }

    #[inline(always)]
    pub(crate) fn check(self) -> Result<()> {
        if self == Self::current() { Ok(()) } else { Err(wrong_thread()) }
    }
}

#[cold]
#[inline(never)]
fn wrong_thread() -> Box<evfab_error> {
    evfab_error::new(EVFAB_WRONG_THREAD, "this object belongs to another thread").advise(
        "Use a transport, and its channels, acceptors and node, on the thread that opened it",
    )
}
