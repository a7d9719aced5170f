//! The queue of connection events.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr;
use std::sync::Arc;

use evfab_api::{Call, RawError};
use libfabric_sys::*;

use super::object::{Object, ObjectId};
use super::{Fabric, Info, RawRequest, check};
use crate::process::exit;

/// More than any provider's connect data.
const MAX_DATA: usize = 1024;

pub(crate) enum RawEvent {
    Request(RawRequest, Vec<u8>),
    Connected(ObjectId, Vec<u8>),
    Shutdown(ObjectId),
    Error(ObjectId, RawError, Vec<u8>),
    /// An event that evfab has no use for.
    Other,
}

#[repr(C)]
struct Entry {
    fid: fid_t,
    info: *mut fi_info,
    data: [u8; MAX_DATA],
}

const HEADER: usize = size_of::<fi_eq_cm_entry>();
const _: () = assert!(std::mem::offset_of!(Entry, data) == HEADER);

/// After an end of file in a handshake, tcp reports whatever `errno` holds. A leftover `EAGAIN`
/// would make it wait on that socket for ever.
pub(super) fn clear_errno() {
    // SAFETY: this is the calling thread's own `errno`.
    unsafe { *libc::__errno_location() = 0 };
}

pub(crate) struct EventQueue {
    pub(super) object: Object<fid_eq>,
    fabric: Arc<Fabric>,
    wait_fd: RawFd,
}

impl EventQueue {
    pub(crate) fn open(fabric: &Arc<Fabric>) -> Result<Self, RawError> {
        let mut attributes = fi_eq_attr { wait_obj: FI_WAIT_FD, ..Default::default() };
        let parent = fabric.object.as_ptr();
        // SAFETY: the fabric is open, and the attributes are valid for the call.
        let object = unsafe {
            Object::open(Call::EqOpen, |out| {
                fi_eq_open(parent, &mut attributes, out, ptr::null_mut())
            })
        }?;
        let wait_fd = object.wait_fd()?.as_raw_fd();
        Ok(Self { object, fabric: fabric.clone(), wait_fd })
    }

    pub(crate) fn wait_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the queue owns the descriptor until it closes.
        unsafe { BorrowedFd::borrow_raw(self.wait_fd) }
    }

    /// Makes progress on handshakes, and takes one event if there is one.
    pub(crate) fn read(&self) -> Result<Option<RawEvent>, RawError> {
        let Some(_pass) = exit::enter() else { return Ok(None) };
        let mut entry = Entry { fid: ptr::null_mut(), info: ptr::null_mut(), data: [0; MAX_DATA] };
        let mut event = 0;
        clear_errno();
        // SAFETY: the queue is open, and writes at most the entry's size.
        let len = unsafe {
            fi_eq_read(
                self.object.as_ptr(),
                &mut event,
                (&raw mut entry).cast(),
                size_of::<Entry>(),
                0,
            )
        };
        match len.wrapping_neg() as u64 {
            0 | FI_EAGAIN | FI_EINTR => return Ok(None),
            err if err == u64::from(FI_EAVAIL) => return self.read_error(),
            _ => check(Call::EqRead, len)?,
        }
        let source = ObjectId(entry.fid.addr());
        let data = entry.data[..(len as usize).saturating_sub(HEADER).min(MAX_DATA)].to_vec();
        Ok(Some(match event {
            // SAFETY: a request's info is the reader's to free.
            FI_CONNREQ => match unsafe { Info::split(self.fabric.info.api(), entry.info) }.pop() {
                Some(info) => RawEvent::Request(RawRequest { info, listener: source }, data),
                None => RawEvent::Other,
            },
            FI_CONNECTED => RawEvent::Connected(source, data),
            FI_SHUTDOWN => RawEvent::Shutdown(source),
            _ => RawEvent::Other,
        }))
    }

    fn read_error(&self) -> Result<Option<RawEvent>, RawError> {
        let mut data = vec![0u8; MAX_DATA];
        let space = data.as_mut_ptr().cast();
        let mut entry =
            fi_eq_err_entry { err_data: space, err_data_size: data.len(), ..Default::default() };
        // SAFETY: the queue is open, and the entry and its data buffer are valid for the call.
        let len = unsafe { fi_eq_readerr(self.object.as_ptr(), &mut entry, 0) };
        if len.wrapping_neg() as u64 == FI_EAGAIN {
            return Ok(None);
        }
        check(Call::EqRead, len)?;
        // An entry without data comes back with the provider's own pointer in place of ours.
        data.truncate(if entry.err_data == space { entry.err_data_size } else { 0 });
        Ok(Some(RawEvent::Error(
            ObjectId(entry.fid.addr()),
            RawError::new(entry.err, entry.prov_errno),
            data,
        )))
    }
}
