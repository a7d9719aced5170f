//! Sets the IP header's type of service on tcp's sockets and on verbs' connection ids. Both
//! providers ignore a DSCP value that is given through libfabric.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::OnceLock;

use evfab_api::provider::errno;
use evfab_api::{Call, RawError};
use rustix::net::sockopt::{set_ip_tos, set_ipv6_tclass};

use super::{imports, scoped};
use crate::ffi::loaded_function;

const RDMA_OPTION_ID: c_int = 0;
const RDMA_OPTION_ID_TOS: c_int = 0;

type Id = *mut c_void;
type CreateId = unsafe extern "C" fn(*mut c_void, *mut Id, *mut c_void, c_int) -> c_int;
type SetOption = unsafe extern "C" fn(Id, c_int, c_int, *mut c_void, usize) -> c_int;

static RDMA_CM: OnceLock<(CreateId, SetOption)> = OnceLock::new();

thread_local! {
    /// The value that this thread's next socket or id gets. It is taken once that has worked.
    static WANTED: Cell<Option<u8>> = const { Cell::new(None) };
}

/// Prepares `library` for [`marking`].
pub(crate) fn install(library: &Path) {
    // SAFETY: the types are those of `rdma_cma.h`, and the replacement does what the function does.
    unsafe {
        let create = loaded_function(c"librdmacm.so.1", c"rdma_create_id");
        let set_option = loaded_function(c"librdmacm.so.1", c"rdma_set_option");
        if let Some(functions) = create.zip(set_option) {
            RDMA_CM.get_or_init(|| functions);
            imports::replace(library, &[(c"rdma_create_id", rdma_create_id as _)]);
        }
    }
}

/// Runs `open`, which makes one endpoint. It is an error if that did not get `type_of_service`.
pub(crate) fn marking<R>(
    type_of_service: Option<u8>,
    open: impl FnOnce() -> Result<R, RawError>,
) -> Result<R, RawError> {
    match scoped(&WANTED, type_of_service, open) {
        (Ok(_), Some(_)) => Err(RawError::of_call(Call::Endpoint, errno::ENOSYS)),
        (opened, _) => opened,
    }
}

pub(super) fn mark_socket(socket: BorrowedFd<'_>, domain: c_int) {
    let Some(value) = WANTED.get() else { return };
    // An IPv6 socket can carry IPv4 too.
    let marked = set_ip_tos(socket, value).and_then(|()| match domain {
        libc::AF_INET6 => set_ipv6_tclass(socket, value.into()),
        _ => Ok(()),
    });
    if marked.is_ok() {
        WANTED.set(None);
    }
}

unsafe extern "C" fn rdma_create_id(
    channel: *mut c_void,
    id: *mut Id,
    context: *mut c_void,
    port_space: c_int,
) -> c_int {
    let (create, set_option) = RDMA_CM.wait();
    // SAFETY: the caller's arguments are passed on. After a success there is an id, and this option
    // is one byte.
    unsafe {
        let returned = create(channel, id, context, port_space);
        if let (0, Some(mut value)) = (returned, WANTED.get())
            && set_option(*id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, (&raw mut value).cast(), 1) == 0
        {
            WANTED.set(None);
        }
        returned
    }
}
