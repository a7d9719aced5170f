//! A connectionless endpoint, with its address vector and the memory that it works on.

use std::collections::HashMap;
use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Mutex};

use evfab_api::provider::connectionless::MAX_NAME;
use evfab_api::provider::{Segment, errno};
use evfab_api::{Access, Call, Memory, RawError};
use libfabric_sys::*;

use super::object::Object;
use super::{Completions, EventQueue, Info, MemoryRegion, RawEvent, guarded};
use crate::process;
use crate::sync::lock;

pub(crate) struct RdmEndpoint {
    endpoint: ManuallyDrop<Object<fid_ep>>,
    /// Leaked if the endpoint does not close.
    parts: ManuallyDrop<Parts>,
    /// The exposed address of `parts.memory`.
    pub(super) base: usize,
}

struct Parts {
    /// By the numbers that the owner gave them.
    regions: Mutex<HashMap<usize, MemoryRegion>>,
    addresses: Object<fid_av>,
    /// Without one, efa aborts the process on an error that belongs to no operation.
    events: Option<EventQueue>,
    completions: Arc<Completions>,
    memory: Memory,
}

impl RdmEndpoint {
    /// `name` is for providers that let the application choose it.
    pub(super) fn open(
        completions: Arc<Completions>,
        name: Option<&CStr>,
        mut memory: Memory,
    ) -> Result<Self, RawError> {
        let domain = completions.domain.object.as_ptr();
        let fabric = &completions.domain.fabric;
        let info = fabric.info.as_ptr();
        let needs_events = fabric.info.known().rdm.needs_event_queue;
        let events = needs_events.then(|| EventQueue::open(fabric)).transpose()?;
        let mut attributes = fi_av_attr { type_: FI_AV_TABLE, ..Default::default() };
        // SAFETY: the domain is open, and the attributes are valid for the call.
        let addresses = unsafe {
            Object::open(Call::AvOpen, |out| {
                fi_av_open(domain, &mut attributes, out, ptr::null_mut())
            })
        }?;
        // SAFETY: the domain is open, and was made from this offer, which outlives the endpoint.
        let endpoint = process::keeping_handlers(|| unsafe {
            Object::open(Call::Endpoint, |out| fi_endpoint(domain, info, out, ptr::null_mut()))
        })?;
        let base = memory.as_mut_ptr().expose_provenance();
        let parts = Parts { regions: Mutex::default(), addresses, events, completions, memory };
        let endpoint =
            Self { endpoint: ManuallyDrop::new(endpoint), parts: ManuallyDrop::new(parts), base };
        endpoint.enable(name).map(|()| endpoint)
    }

    fn enable(&self, name: Option<&CStr>) -> Result<(), RawError> {
        // SAFETY: the endpoint is open, what it is bound to closes after it, and the provider
        // copies the name.
        unsafe {
            if let Some(name) = name.map(CStr::to_bytes_with_nul) {
                guarded(Call::SetName, || {
                    fi_setname(self.as_ptr(), name.as_ptr().cast_mut().cast(), name.len())
                })?;
            }
            self.endpoint.bind(&self.parts.addresses, 0)?;
            self.endpoint.bind(&self.parts.completions.object, FI_SEND | FI_RECV)?;
            if let Some(events) = &self.parts.events {
                self.endpoint.bind(&events.object, 0)?;
            }
            self.endpoint.enable()
        }
    }

    #[inline]
    pub(super) fn as_ptr(&self) -> *mut fid_ep {
        self.endpoint.as_ptr()
    }

    #[inline]
    pub(crate) fn completions(&self) -> &Completions {
        &self.parts.completions
    }

    fn info(&self) -> &Info {
        &self.parts.completions.domain.fabric.info
    }

    /// Takes out the errors that belong to no operation. They name no peer either.
    pub(crate) fn log_errors(&self) {
        let Some(events) = &self.parts.events else { return };
        while let Ok(Some(event)) = events.read() {
            if let RawEvent::Error(_, raw, _) = event {
                tracing::warn!(%raw, "the endpoint reported an error");
            }
        }
    }

    /// What peers put into their address vectors.
    pub(crate) fn name(&self) -> Result<Vec<u8>, RawError> {
        let (mut name, mut len) = (vec![0u8; MAX_NAME], MAX_NAME);
        // SAFETY: the endpoint is open, and writes at most `len` bytes.
        guarded(Call::GetName, || unsafe {
            fi_getname(self.as_ptr(), name.as_mut_ptr().cast(), &mut len)
        })?;
        name.truncate(len);
        Ok(name)
    }

    pub(crate) fn insert(&self, name: &[u8]) -> Result<fi_addr_t, RawError> {
        // tcp and rxm take an address's length from its family, and keep that for all later ones.
        if self.info().uses_ip() && name.get(..2) != self.name()?.get(..2) {
            return Err(RawError::of_call(Call::AvInsert, errno::EAFNOSUPPORT));
        }
        // The call takes no length, so the name gets room for any, and a zero after it.
        let mut padded = [0u64; MAX_NAME / 8 + 1];
        let (mut address, mut inserted) = (FI_ADDR_UNSPEC, 0);
        // SAFETY: the copy fits, the vector is open, and both pointers are valid for the call.
        guarded(Call::AvInsert, || unsafe {
            let padded = padded.as_mut_ptr().cast::<u8>();
            padded.copy_from(name.as_ptr(), name.len().min(MAX_NAME));
            let vector = self.parts.addresses.as_ptr();
            inserted = fi_av_insert(vector, padded.cast(), 1, &mut address, 0, ptr::null_mut());
            inserted
        })?;
        if inserted != 1 || address == FI_ADDR_UNSPEC {
            return Err(RawError::of_call(Call::AvInsert, errno::EADDRNOTAVAIL));
        }
        Ok(address)
    }

    /// No send to it may be in flight.
    pub(crate) fn remove(&self, mut entry: fi_addr_t) -> Result<(), RawError> {
        // SAFETY: the vector is open, and the entry is used up here.
        guarded(Call::AvRemove, || unsafe {
            fi_av_remove(self.parts.addresses.as_ptr(), &mut entry, 1, 0)
        })
    }

    /// Gets part of its own memory ready for sends and receives, and returns the descriptor.
    pub(super) fn prepare(&self, number: usize, range: Range<usize>) -> Result<usize, RawError> {
        assert!(range.start < range.end && range.end <= self.parts.memory.size());
        let start = ptr::with_exposed_provenance_mut(self.base + range.start);
        // SAFETY: the memory outlives the endpoint and its regions.
        unsafe { self.register(number, Segment::new(start, range.len(), 0), Access::LOCAL) }
    }

    /// Gets memory ready for those of `access`'s rights that are local, and returns the descriptor.
    /// For its rendezvous, a provider may let the peers of large messages read all of it.
    ///
    /// # Safety
    ///
    /// The memory stays mapped until `deregister`, or until the endpoint has closed.
    pub(crate) unsafe fn register(
        &self,
        number: usize,
        memory: Segment,
        access: Access,
    ) -> Result<usize, RawError> {
        let domain = &self.parts.completions.domain;
        if !self.info().needs_local_regions() && !self.info().known().rdm.registers_buffers {
            return Ok(0);
        }
        // SAFETY: the caller vouches for the memory, and no right to write is given away. A region
        // that is bound to the endpoint closes before it.
        let region = unsafe {
            let key = number as u64 + 1;
            let region = MemoryRegion::register(domain, memory, access & Access::LOCAL, key)?;
            if domain.fabric.info.binds_regions() {
                region.object.bind(&*self.endpoint, 0)?;
                region.object.enable()?;
            }
            region
        };
        let descriptor = region.descriptor();
        lock(&self.parts.regions).insert(number, region);
        Ok(descriptor)
    }

    pub(crate) fn deregister(&self, number: usize) -> Result<(), RawError> {
        lock(&self.parts.regions).remove(&number).map_or(Ok(()), MemoryRegion::close)
    }

    /// On an error, the provider may go on with its operations.
    pub(super) fn close(self) -> Result<(), RawError> {
        // SAFETY: it is not dropped.
        unsafe { ManuallyDrop::new(self).close_in_place() }
    }

    /// # Safety
    ///
    /// `self` is neither used nor dropped afterwards.
    unsafe fn close_in_place(&mut self) -> Result<(), RawError> {
        if self.info().binds_regions() {
            lock(&self.parts.regions).clear();
        }
        // SAFETY: the caller's promise.
        unsafe {
            ManuallyDrop::take(&mut self.endpoint).close()?;
            ManuallyDrop::drop(&mut self.parts);
        }
        Ok(())
    }
}

impl Drop for RdmEndpoint {
    fn drop(&mut self) {
        // SAFETY: this is its end.
        if let Err(raw) = unsafe { self.close_in_place() } {
            tracing::warn!(%raw, "cannot close an endpoint; leaking its memory");
        }
    }
}
