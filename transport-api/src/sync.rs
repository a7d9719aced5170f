//! What threads share state through. `tests/loom.rs` puts loom's types in place of these.

use std::sync::PoisonError;
pub(crate) use std::sync::{Mutex, MutexGuard, atomic};

/// Locks a mutex whose data stays valid when a holder panics.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
