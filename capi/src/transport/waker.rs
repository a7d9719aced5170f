//! Waking a transport, a source or a sink from another thread.

use std::mem::MaybeUninit;
use std::task::Waker;

use super::evfab_transport;
use crate::boundary::{self, create, guard, need};
use crate::error::evfab_status;

/// Ends a sleep. Several threads can use it at a time, also after its transport is gone.
#[derive(Debug)]
pub struct evfab_waker(pub(crate) Waker);

/// Gives a waker for evfab_waker_free, which ends the transport's current or next wait.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_transport_waker(
    transport: Option<&evfab_transport>,
    out: Option<&mut MaybeUninit<*mut evfab_waker>>,
) -> evfab_status {
    create(out, || Ok(evfab_waker(evfab_transport::here(transport)?.erased.waker())))
}

/// Gives a copy for evfab_waker_free, such as of one that a callback was only lent.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_waker_clone(
    waker: Option<&evfab_waker>,
    out: Option<&mut MaybeUninit<*mut evfab_waker>>,
) -> evfab_status {
    create(out, || Ok(evfab_waker(need(waker, "waker")?.0.clone())))
}

/// Uses the waker, which stays yours.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_wake(waker: Option<&evfab_waker>) -> evfab_status {
    guard(|| need(waker, "waker").map(|waker| waker.0.wake_by_ref()))
}

/// Frees a waker.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_waker_free(waker: Option<Box<evfab_waker>>) {
    boundary::free(waker);
}
