//! The fabric, the domain, its completion queue and its memory regions.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;

use evfab_api::provider::{Segment, errno};
use evfab_api::{Access, Call, RawError};
use libfabric_sys::*;

use super::object::Object;
use super::{Context, EventQueue, Info};
use crate::process::exit;
use crate::providers::RXM;

/// Entries in one read of the completion queue.
const BATCH: usize = 64;

pub(crate) struct Fabric {
    pub(super) object: Object<fid_fabric>,
    pub(crate) info: Info,
}

impl Fabric {
    pub(crate) fn open(info: Info) -> Result<Arc<Self>, RawError> {
        // SAFETY: the attributes are those of an offer, which lives as long as the fabric.
        let object = unsafe {
            let attributes = (*info.as_ptr()).fabric_attr;
            Object::open(Call::Fabric, |out| {
                (info.api().0.fi_fabric)(attributes, out, ptr::null_mut())
            })
        }?;
        Ok(Arc::new(Self { object, info }))
    }
}

pub(crate) struct Domain {
    pub(super) object: Object<fid_domain>,
    pub(crate) fabric: Arc<Fabric>,
}

impl Domain {
    pub(crate) fn open(fabric: Arc<Fabric>) -> Result<Arc<Self>, RawError> {
        let (parent, info) = (fabric.object.as_ptr(), fabric.info.as_ptr());
        // SAFETY: the fabric is open, and was made from this offer.
        let mut object = unsafe {
            Object::open(Call::Domain, |out| fi_domain(parent, info, out, ptr::null_mut()))
        }?;
        if fabric.info.provider().ends_with(RXM) {
            object.never_close_twice();
        }
        Ok(Arc::new(Self { object, fabric }))
    }
}

pub(crate) struct MemoryRegion {
    pub(super) object: Object<fid_mr>,
    _domain: Arc<Domain>,
}

impl MemoryRegion {
    /// `key` counts only where the provider does not choose keys.
    ///
    /// # Safety
    ///
    /// As for `Provider::register`.
    pub(crate) unsafe fn register(
        domain: &Arc<Domain>,
        memory: Segment,
        access: Access,
        key: u64,
    ) -> Result<Self, RawError> {
        let rights = [
            (Access::SEND, FI_SEND | FI_WRITE),
            (Access::RECEIVE, FI_RECV | FI_READ),
            (Access::REMOTE_READ, FI_REMOTE_READ),
            (Access::REMOTE_WRITE, FI_REMOTE_WRITE),
        ];
        let flags = rights
            .iter()
            .filter(|(right, _)| access.contains(*right))
            .map(|(_, flags)| flags)
            .sum();
        let (parent, start) = (domain.object.as_ptr(), memory.start.cast());
        // SAFETY: the domain is open, and the caller vouches for the memory.
        let object = unsafe {
            Object::open(Call::MrReg, |out| {
                fi_mr_reg(parent, start, memory.len, flags, 0, key, 0, out, ptr::null_mut())
            })
        }?;
        Ok(Self { object, _domain: domain.clone() })
    }

    /// Whether registering one page twice gives one region, which means that a cache is on.
    pub(crate) fn is_cached(domain: &Arc<Domain>) -> Result<bool, RawError> {
        let mut page = vec![0u8; 4096];
        let memory = Segment::new(page.as_mut_ptr(), page.len(), 0);
        // SAFETY: the page outlives both regions, and no operation or peer uses it.
        let (first, second) = unsafe {
            (
                Self::register(domain, memory, Access::LOCAL, 1)?,
                Self::register(domain, memory, Access::LOCAL, 2)?,
            )
        };
        Ok(first.object.id() == second.object.id())
    }

    pub(crate) fn descriptor(&self) -> usize {
        // SAFETY: the region is open.
        unsafe { (*self.object.as_ptr()).mem_desc }.expose_provenance()
    }

    pub(crate) fn key(&self) -> u64 {
        // SAFETY: the region is open.
        unsafe { (*self.object.as_ptr()).key }
    }

    pub(crate) fn close(self) -> Result<(), RawError> {
        self.object.close()
    }
}

/// An entry of the completion queue.
#[derive(Clone, Copy)]
pub(crate) enum RawCompletion {
    Done {
        context: Context,
        len: usize,
    },
    /// `context` is that of the receive that it used up, where it does.
    Notification {
        context: Context,
        value: u32,
    },
    Failed {
        context: Context,
        raw: RawError,
    },
}

/// The completion queue.
pub(crate) struct Completions {
    pub(super) object: Object<fid_cq>,
    pub(crate) domain: Arc<Domain>,
}

impl Completions {
    pub(crate) fn open(
        domain: &Arc<Domain>,
        size: usize,
        with_fd: bool,
    ) -> Result<Arc<Self>, RawError> {
        let wait_obj = if with_fd { FI_WAIT_FD } else { FI_WAIT_NONE };
        let mut attributes =
            fi_cq_attr { size, format: FI_CQ_FORMAT_DATA, wait_obj, ..Default::default() };
        let parent = domain.object.as_ptr();
        // SAFETY: the domain is open, and the attributes are valid for the call.
        let object = unsafe {
            Object::open(Call::CqOpen, |out| {
                fi_cq_open(parent, &mut attributes, out, ptr::null_mut())
            })
        }?;
        Ok(Arc::new(Self { object, domain: domain.clone() }))
    }

    pub(crate) fn wait_fd(&self) -> Result<BorrowedFd<'_>, RawError> {
        self.object.wait_fd()
    }

    /// Makes progress, and passes on a batch of successes or one failure. Returns whether the
    /// queue had anything.
    #[inline(always)]
    pub(crate) fn read(&self, mut take: impl FnMut(RawCompletion)) -> Result<bool, RawError> {
        if exit::is_closed() {
            return Ok(false);
        }
        let mut entries = [const { MaybeUninit::<fi_cq_data_entry>::uninit() }; BATCH];
        // SAFETY: the queue is open, has this format, and writes at most `BATCH` entries.
        let count = unsafe { fi_cq_read(self.object.as_ptr(), entries.as_mut_ptr().cast(), BATCH) };
        let Ok(count) = usize::try_from(count) else {
            return match count.unsigned_abs() as u64 {
                FI_EAGAIN | FI_EINTR => Ok(false),
                err if err == u64::from(FI_EAVAIL) => {
                    take(self.read_error()?);
                    Ok(true)
                }
                err => Err(RawError::of_call(Call::CqRead, err as i32)),
            };
        };
        for entry in entries[..count].iter().map(MaybeUninit::as_ptr) {
            // SAFETY: the provider has set the context and the flags, and `data` or `len` where the
            // flags say that they count. Providers leave other fields unset.
            take(unsafe {
                let (context, flags) = (Context::from_raw((*entry).op_context), (*entry).flags);
                if flags & FI_REMOTE_WRITE != 0 {
                    RawCompletion::Notification { context, value: (*entry).data as u32 }
                } else {
                    RawCompletion::Done {
                        context,
                        len: if flags & FI_RECV != 0 { (*entry).len } else { 0 },
                    }
                }
            });
        }
        Ok(count > 0)
    }

    /// Makes progress and leaves the successes in the queue. A failure must be taken out, as
    /// there is no progress behind it.
    pub(crate) fn progress(&self) -> Option<RawCompletion> {
        let _pass = exit::enter()?;
        let mut unused = fi_cq_data_entry::default();
        // SAFETY: the queue is open, and writes no entry.
        let returned = unsafe { fi_cq_read(self.object.as_ptr(), (&raw mut unused).cast(), 0) };
        (returned == -(FI_EAVAIL as isize)).then(|| self.read_error().ok()).flatten()
    }

    #[cold]
    fn read_error(&self) -> Result<RawCompletion, RawError> {
        /// The entry grew in 1.20. The spare room is for a library that ignores the version asked.
        #[derive(Default)]
        #[repr(C)]
        struct PaddedEntry(fi_cq_err_entry, [u64; 8]);

        let (mut roomy, mut data) = (PaddedEntry::default(), [0u8; 64]);
        (roomy.0.err_data, roomy.0.err_data_size) =
            (data.as_mut_ptr().cast::<c_void>(), data.len());
        // SAFETY: the queue is open, and the entry and its data buffer are valid for the call.
        let count = unsafe { fi_cq_readerr(self.object.as_ptr(), (&raw mut roomy).cast(), 0) };
        if count <= 0 {
            return Err(RawError::of_call(
                Call::CqRead,
                if count < 0 { -count as i32 } else { errno::FI_EOTHER },
            ));
        }
        let raw = RawError::new(roomy.0.err, roomy.0.prov_errno);
        Ok(RawCompletion::Failed { context: Context::from_raw(roomy.0.op_context), raw })
    }

    /// Whether it is safe to sleep on this queue and on `others`.
    pub(crate) fn try_wait<'a>(&self, others: impl Iterator<Item = &'a EventQueue>) -> bool {
        let Some(_pass) = exit::enter() else { return false };
        let fabric = self.domain.fabric.object.as_ptr();
        let mut queues =
            std::iter::once(self.object.fid()).chain(others.map(|queue| queue.object.fid()));
        queues.all(|mut queue| {
            super::event_queue::clear_errno();
            // SAFETY: the fabric and the queue are open.
            unsafe { fi_trywait(fabric, &mut queue, 1) >= 0 }
        })
    }
}
