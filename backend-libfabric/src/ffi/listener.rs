//! A passive endpoint, and the requests that reach it.

use std::net::SocketAddr;
use std::ptr;
use std::sync::Arc;

use evfab_api::provider::errno;
use evfab_api::{Call, RawError};
use libfabric_sys::*;

use super::info::socket_addr;
use super::object::{Object, ObjectId};
use super::{EventQueue, Fabric, Info, guarded};

/// No provider takes more connect data, and some copy accept or reject data without checking.
pub(super) const MAX_DATA: usize = 256;

/// A connection request that has not been answered. It is answered at most once, by value.
pub(crate) struct RawRequest {
    pub(super) info: Info,
    pub(super) listener: ObjectId,
}

impl RawRequest {
    pub(crate) fn peer(&self) -> Option<SocketAddr> {
        self.info.destination()
    }

    pub(crate) fn set_depths(&mut self, send: usize, receive: usize) {
        self.info.set_depths(send, receive);
    }
}

/// It has an event queue of its own, which closes with it. On tcp a handshake under way points to
/// its listener, so driving that queue after the listener has closed would be a use after free.
pub(crate) struct PassiveEndpoint {
    object: Object<fid_pep>,
    pub(crate) queue: EventQueue,
    /// sockets keeps pointers into it.
    info: Info,
}

impl PassiveEndpoint {
    /// Binds to the source address of `info`, if it has one.
    pub(crate) fn open(fabric: &Arc<Fabric>, info: Info) -> Result<Self, RawError> {
        let (queue, parent) = (EventQueue::open(fabric)?, fabric.object.as_ptr());
        // SAFETY: the fabric is open. The info and the queue are kept until after the endpoint closes.
        unsafe {
            let object = Object::open(Call::PassiveEp, |out| {
                fi_passive_ep(parent, info.as_ptr(), out, ptr::null_mut())
            })?;
            object.bind(&queue.object, 0)?;
            Ok(Self { object, queue, info })
        }
    }

    /// Starts to listen, and returns the address with its real port.
    pub(crate) fn listen(&self) -> Result<SocketAddr, RawError> {
        let endpoint = self.object.as_ptr();
        let mut address = [0u64; 16];
        let mut len = size_of_val(&address);
        // SAFETY: the endpoint is open and has a queue, and `fi_getname` writes at most `len` bytes.
        let address = unsafe {
            guarded(Call::Listen, || fi_listen(endpoint))?;
            guarded(Call::GetName, || {
                fi_pep_getname(endpoint, address.as_mut_ptr().cast(), &mut len)
            })?;
            socket_addr(address.as_ptr().cast(), len.min(size_of_val(&address)))
        };
        address.ok_or(RawError::of_call(Call::GetName, errno::EAFNOSUPPORT))
    }

    /// The most connect data that the provider takes.
    pub(crate) fn data_limit(&self) -> Result<usize, RawError> {
        let (mut limit, mut len) = (0usize, size_of::<usize>());
        let (level, name) = (FI_OPT_ENDPOINT as _, FI_OPT_CM_DATA_SIZE as _);
        // SAFETY: the endpoint is open, and this option is one `size_t`.
        guarded(Call::GetOpt, || unsafe {
            fi_pep_getopt(self.object.as_ptr(), level, name, (&raw mut limit).cast(), &mut len)
        })?;
        Ok(limit.min(MAX_DATA))
    }

    pub(crate) fn info(&self) -> &Info {
        &self.info
    }

    /// The provider's own record of one of its requests.
    pub(crate) fn handle_of(&self, request: &RawRequest) -> Option<fid_t> {
        (request.listener == self.object.id()).then(|| request.info.handle())
    }

    /// Turns down one of its own requests, and frees it.
    pub(crate) fn reject(&self, request: RawRequest, data: &[u8]) -> Result<(), RawError> {
        if request.listener != self.object.id() || data.len() > MAX_DATA {
            return Err(RawError::of_call(Call::Reject, errno::EINVAL));
        }
        // SAFETY: the endpoint is open, and the request is its own and unanswered.
        guarded(Call::Reject, || unsafe {
            fi_reject(self.object.as_ptr(), request.info.handle(), data.as_ptr().cast(), data.len())
        })
    }
}
