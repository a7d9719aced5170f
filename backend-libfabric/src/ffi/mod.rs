//! Owning wrappers around libfabric's objects. Each keeps alive what it was made from, and closes
//! itself when dropped.
//!
//! The domain is opened with `FI_THREAD_DOMAIN`, so its objects are used by one thread at a time.
//! They belong to a provider, which is not `Send`. The one exception is `Endpoint::connect` on
//! the sockets provider, which locks every object whatever was asked for. An `RdmEndpoint` may be
//! dropped by another thread, but only once its own has let go of it and of its whole domain.

mod api;
mod domain;
mod endpoint;
mod event_queue;
mod info;
mod listener;
mod object;
mod rdm_buffers;
mod rdm_endpoint;
mod rdm_tagged;
mod verbs_device;

pub(crate) use api::{Api, Query};
pub(crate) use domain::{Completions, Domain, Fabric, MemoryRegion, RawCompletion};
pub(crate) use endpoint::{Context, Endpoint};
pub(crate) use event_queue::{EventQueue, RawEvent};
pub(crate) use info::{Info, socket_addr};
pub(crate) use listener::{PassiveEndpoint, RawRequest};
pub(crate) use object::ObjectId;
pub(crate) use rdm_buffers::Frames;
pub(crate) use rdm_endpoint::RdmEndpoint;
pub(crate) use rdm_tagged::TaggedQueues;
pub(crate) use verbs_device::{VerbsDevice, loaded_function};

use evfab_api::provider::errno;
use evfab_api::{Call, RawError};

use crate::process::{self, exit};

/// Turns libfabric's negative numbers into errors.
#[inline]
fn check(call: Call, returned: isize) -> Result<(), RawError> {
    if returned < 0 { Err(RawError::of_call(call, returned.wrapping_neg() as i32)) } else { Ok(()) }
}

/// Makes a call outside the data path, unless the process is exiting. No signal interrupts it.
fn guarded(call: Call, make: impl FnOnce() -> std::ffi::c_int) -> Result<(), RawError> {
    let _pass = exit::enter().ok_or(RawError::of_call(call, errno::ESHUTDOWN))?;
    check(call, process::uninterrupted(make) as isize)
}
