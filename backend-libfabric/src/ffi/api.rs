//! One library's exported functions.

use std::ffi::{CStr, CString};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::ptr;

use evfab_api::provider::errno;
use evfab_api::{Call, RawError};
use libfabric_sys::*;

use super::{Info, guarded};
use crate::KnownProvider;

const MR_MODES: u64 = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

pub(crate) struct Api(pub(super) VTable);

/// What to ask `fi_getinfo` for, beyond what evfab always needs.
#[derive(Clone, Copy, Default)]
pub(crate) struct Query<'a> {
    pub(crate) provider: &'a str,
    /// `FI_EP_RDM` in place of `FI_EP_MSG`.
    pub(crate) connectionless: bool,
    /// With `connectionless`: `FI_TAGGED` in place of `FI_MSG`.
    pub(crate) tagged: bool,
    pub(crate) domain: Option<&'a str>,
    pub(crate) source: Option<SocketAddr>,
    pub(crate) destination: Option<SocketAddr>,
    /// Of both queues; 0 for the provider's default.
    pub(crate) depth: usize,
}

fn c_string(text: &str) -> Result<CString, RawError> {
    CString::new(text).map_err(|_| RawError::of_call(Call::GetInfo, errno::ENODATA))
}

fn pointer(text: Option<&CStr>) -> *mut std::ffi::c_char {
    text.map_or(ptr::null(), CStr::as_ptr).cast_mut()
}

impl Api {
    /// Loads the library and has it read its settings.
    pub(crate) fn load(path: &Path) -> Result<Self, LoadError> {
        // SAFETY: whoever names a library vouches for it, as whoever links one does.
        let table = unsafe { VTable::load(path) }?;
        // Any query starts the library. No version is this new, so it goes no further.
        let mut found = ptr::null_mut();
        // SAFETY: node, service and hints may be null, and `found` is valid to write.
        unsafe {
            if (table.fi_getinfo)(
                u32::MAX >> 1,
                ptr::null(),
                ptr::null(),
                0,
                ptr::null(),
                &mut found,
            ) == 0
            {
                (table.fi_freeinfo)(found);
            }
        }
        Ok(Self(table))
    }

    pub(crate) fn version(&self) -> (u32, u32) {
        // SAFETY: it takes nothing and returns a constant.
        let version = unsafe { (self.0.fi_version)() };
        (version >> 16, version & 0xffff)
    }

    pub(crate) fn file(&self) -> Option<PathBuf> {
        self.0.file()
    }

    /// The offers that fit. This may block, and any thread may call it.
    pub(crate) fn query(&'static self, query: &Query<'_>) -> Result<Vec<Info>, RawError> {
        // A prefix is only for a provider that insists. efa takes one if it may, and then counts it
        // in or out of a message's length by version and by path.
        match self.query_with(query, 0) {
            Err(raw) if raw.err == errno::ENODATA && query.connectionless => {
                self.query_with(query, FI_MSG_PREFIX)
            }
            found => found,
        }
    }

    fn query_with(
        &'static self,
        query: &Query<'_>,
        more_modes: u64,
    ) -> Result<Vec<Info>, RawError> {
        let known = KnownProvider::of(query.provider);
        let (major, minor) = known.api.min(self.version());
        let provider = c_string(query.provider)?;
        let domain = query.domain.map(c_string).transpose()?;
        let mut hints = Info::empty(self)?.with_addresses(query.source, query.destination)?;
        hints.set_depths(query.depth, query.depth);
        // Over connectionless endpoints, evfab's own protocol orders the writes.
        let write_order = if query.connectionless { 0 } else { FI_ORDER_WAW | FI_ORDER_SAW };
        let order = FI_ORDER_SAS | write_order;
        let hints_ptr = hints.as_ptr();
        let mut list = ptr::null_mut();
        // SAFETY: `fi_dupinfo` gave the hints all their attribute structs. The two names are ours,
        // and are taken out again before libfabric frees the hints.
        let outcome = unsafe {
            let hints = &mut *hints_ptr;
            (*hints.tx_attr).msg_order = order;
            (*hints.rx_attr).msg_order = order;
            let (domain_attr, fabric_attr) = (hints.domain_attr, hints.fabric_attr);
            (*domain_attr).threading = FI_THREAD_DOMAIN;
            (*domain_attr).data_progress = FI_PROGRESS_MANUAL;
            if query.connectionless {
                (*hints.ep_attr).type_ = FI_EP_RDM;
                hints.caps = if query.tagged { FI_TAGGED } else { FI_MSG }
                    | if known.rdm.remote_only { FI_REMOTE_COMM } else { 0 };
                hints.mode = FI_CONTEXT | FI_CONTEXT2 | more_modes;
                (*domain_attr).resource_mgmt = FI_RM_ENABLED;
                (*domain_attr).mr_mode = (MR_MODES | FI_MR_ENDPOINT) as _;
            } else {
                (*hints.ep_attr).type_ = FI_EP_MSG;
                hints.caps = FI_MSG | FI_RMA;
                hints.mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
                (*domain_attr).cq_data_size = size_of::<u32>();
                (*domain_attr).mr_mode = MR_MODES as _;
            }
            (*domain_attr).name = pointer(domain.as_deref());
            (*fabric_attr).prov_name = pointer(Some(&provider));
            let outcome = guarded(Call::GetInfo, || {
                (self.0.fi_getinfo)(
                    fi_version(major, minor),
                    ptr::null(),
                    ptr::null(),
                    0,
                    hints_ptr,
                    &mut list,
                )
            });
            (*domain_attr).name = ptr::null_mut();
            (*fabric_attr).prov_name = ptr::null_mut();
            outcome
        };
        // SAFETY: after a success the list is ours to free.
        outcome.map(|()| unsafe { Info::split(self, list) })
    }
}
