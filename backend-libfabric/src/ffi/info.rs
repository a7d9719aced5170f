//! `fi_info`: an offer, the hints for one, or the description of a connection request.

use std::ffi::{CStr, c_char, c_void};
use std::net::SocketAddr;
use std::ptr::{self, NonNull};

use evfab_api::provider::errno;
use evfab_api::{Call, RawError};
use libfabric_sys::*;
use socket2::{SockAddr, SockAddrStorage};

use super::Api;
use crate::KnownProvider;
use crate::process::exit;

/// One `fi_info` with all its attribute structs, which libfabric allocated and will free.
pub(crate) struct Info {
    raw: NonNull<fi_info>,
    api: &'static Api,
}

// SAFETY: it is plain heap data with one owner, and libfabric frees it on any thread.
unsafe impl Send for Info {}
// SAFETY: `&Info` only reads, except in `with_addresses`, which works on a copy.
unsafe impl Sync for Info {}

pub(crate) struct Sizes {
    pub(crate) message: usize,
    pub(crate) inject: usize,
    pub(crate) send_depth: usize,
    pub(crate) receive_depth: usize,
    pub(crate) parts: usize,
    pub(crate) key_bytes: usize,
    /// Bytes that the provider wants for itself before each message.
    pub(crate) prefix: usize,
}

/// # Safety
///
/// `address` is null, or readable for `len` bytes.
pub(crate) unsafe fn socket_addr(address: *const c_void, len: usize) -> Option<SocketAddr> {
    let mut storage = SockAddrStorage::zeroed();
    if address.is_null() || len > storage.size_of() as usize {
        return None;
    }
    // SAFETY: both sides hold `len` bytes, and the rest of the storage is zero.
    unsafe {
        let destination = ptr::from_mut(storage.view_as::<libc::sockaddr_storage>());
        ptr::copy_nonoverlapping(address.cast::<u8>(), destination.cast(), len);
        SockAddr::new(storage, len as _).as_socket()
    }
}

/// # Safety
///
/// `text` is null or a C string.
unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { text.as_ref().map(|_| CStr::from_ptr(text).to_string_lossy().into()) }
        .unwrap_or_default()
}

impl Info {
    /// # Safety
    ///
    /// `original` is null or valid.
    unsafe fn duplicate(api: &'static Api, original: *const fi_info) -> Result<Self, RawError> {
        let _pass = exit::enter().ok_or(RawError::of_call(Call::DupInfo, errno::ESHUTDOWN))?;
        // SAFETY: the caller's promise.
        let raw = NonNull::new(unsafe { (api.0.fi_dupinfo)(original) });
        Ok(Self { raw: raw.ok_or(RawError::of_call(Call::DupInfo, errno::ENOMEM))?, api })
    }

    pub(super) fn empty(api: &'static Api) -> Result<Self, RawError> {
        // SAFETY: null asks for zeroed hints.
        unsafe { Self::duplicate(api, ptr::null()) }
    }

    /// Takes over a list, one owner for each element.
    ///
    /// # Safety
    ///
    /// `list` is null, or from `api` and not otherwise owned.
    pub(super) unsafe fn split(api: &'static Api, mut list: *mut fi_info) -> Vec<Self> {
        let mut infos = Vec::new();
        while let Some(mut raw) = NonNull::new(list) {
            // SAFETY: the caller's promise. Unlinked, each element is freed on its own.
            list = std::mem::replace(unsafe { &mut raw.as_mut().next }, ptr::null_mut());
            infos.push(Self { raw, api });
        }
        infos
    }

    pub(super) fn api(&self) -> &'static Api {
        self.api
    }

    pub(super) fn as_ptr(&self) -> *mut fi_info {
        self.raw.as_ptr()
    }

    fn fields(&self) -> &fi_info {
        // SAFETY: `self` owns it.
        unsafe { self.raw.as_ref() }
    }

    pub(crate) fn try_clone(&self) -> Result<Self, RawError> {
        // SAFETY: `self` is valid.
        unsafe { Self::duplicate(self.api, self.as_ptr()) }
    }

    /// A copy with these addresses. libfabric copies them too, so it never frees memory of ours.
    pub(crate) fn with_addresses(
        &self,
        source: Option<SocketAddr>,
        destination: Option<SocketAddr>,
    ) -> Result<Self, RawError> {
        let raw_parts = |address: &Option<SockAddr>| match address {
            Some(address) => (address.as_ptr().cast_mut().cast(), address.len() as usize),
            None => (ptr::null_mut(), 0),
        };
        let copy = self.try_clone()?;
        let original = *copy.fields();
        let mut changed = original;
        if let Some(address) = source.or(destination) {
            changed.addr_format = if address.is_ipv4() { FI_SOCKADDR_IN } else { FI_SOCKADDR_IN6 };
        }
        let (source, destination) = (source.map(SockAddr::from), destination.map(SockAddr::from));
        (changed.src_addr, changed.src_addrlen) = raw_parts(&source);
        (changed.dest_addr, changed.dest_addrlen) = raw_parts(&destination);
        // SAFETY: `copy` is ours alone, and has its own addresses back before it is dropped. It is
        // edited in place because a newer library's struct may be longer than ours.
        unsafe {
            copy.raw.write(changed);
            let result = Self::duplicate(self.api, copy.as_ptr());
            copy.raw.write(original);
            result
        }
    }

    pub(crate) fn set_depths(&mut self, send: usize, receive: usize) {
        let fields = *self.fields();
        // SAFETY: `self` owns the attribute structs.
        unsafe { ((*fields.tx_attr).size, (*fields.rx_attr).size) = (send, receive) };
    }

    /// `label` is one of `FI_TC_*`.
    pub(crate) fn set_traffic_class(&mut self, label: u32) {
        let fields = *self.fields();
        // SAFETY: `self` owns the attribute structs.
        unsafe { ((*fields.tx_attr).tclass, (*fields.domain_attr).tclass) = (label, label) };
    }

    pub(crate) fn provider(&self) -> String {
        // SAFETY: `self` owns the attribute struct and its strings.
        unsafe { string((*self.fields().fabric_attr).prov_name) }
    }

    /// The provider's row in our table.
    pub(crate) fn known(&self) -> &'static KnownProvider {
        KnownProvider::of(&self.provider())
    }

    pub(crate) fn library_version(&self) -> (u32, u32) {
        self.api.version()
    }

    pub(crate) fn domain(&self) -> String {
        // SAFETY: as in `provider`.
        unsafe { string((*self.fields().domain_attr).name) }
    }

    pub(crate) fn uses_ip(&self) -> bool {
        matches!(self.fields().addr_format, FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6)
    }

    pub(crate) fn source(&self) -> Option<SocketAddr> {
        // SAFETY: `self` owns the address, which has this length.
        unsafe { socket_addr(self.fields().src_addr, self.fields().src_addrlen) }
            .filter(|_| self.uses_ip())
    }

    pub(crate) fn destination(&self) -> Option<SocketAddr> {
        // SAFETY: as in `source`.
        unsafe { socket_addr(self.fields().dest_addr, self.fields().dest_addrlen) }
    }

    pub(super) fn handle(&self) -> fid_t {
        self.fields().handle
    }

    fn attributes(&self) -> (&fi_tx_attr, &fi_rx_attr, &fi_ep_attr, &fi_domain_attr) {
        let fields = self.fields();
        // SAFETY: `self` owns the attribute structs.
        unsafe { (&*fields.tx_attr, &*fields.rx_attr, &*fields.ep_attr, &*fields.domain_attr) }
    }

    pub(crate) fn sizes(&self) -> Sizes {
        let (tx, rx, endpoint, domain) = self.attributes();
        Sizes {
            message: endpoint.max_msg_size,
            inject: tx.inject_size,
            send_depth: tx.size,
            receive_depth: rx.size,
            parts: tx.iov_limit.min(rx.iov_limit),
            key_bytes: domain.mr_key_size,
            prefix: if self.mode() & FI_MSG_PREFIX != 0 { endpoint.msg_prefix_size } else { 0 },
        }
    }

    fn mode(&self) -> u64 {
        let (tx, rx, ..) = self.attributes();
        self.fields().mode | tx.mode | rx.mode
    }

    /// Whether each operation must bring memory for the provider's own use.
    pub(crate) fn needs_contexts(&self) -> bool {
        self.mode() & (FI_CONTEXT | FI_CONTEXT2) != 0
    }

    /// Whether a write's notification uses up a receive.
    pub(crate) fn notifications_use_receives(&self) -> bool {
        self.mode() & FI_RX_CQ_DATA != 0
    }

    pub(crate) fn is_connectionless(&self) -> bool {
        self.attributes().2.type_ == FI_EP_RDM
    }

    /// The provider's wire protocol, and its version.
    pub(crate) fn protocol(&self) -> (u32, u32) {
        let endpoint = self.attributes().2;
        (endpoint.protocol, endpoint.protocol_version)
    }

    /// Whether the buffers of sends and receives must be registered.
    pub(super) fn needs_local_regions(&self) -> bool {
        self.attributes().3.mr_mode as u64 & FI_MR_LOCAL != 0
    }

    /// Whether a region works only once it is bound to an endpoint and enabled.
    pub(super) fn binds_regions(&self) -> bool {
        self.attributes().3.mr_mode as u64 & FI_MR_ENDPOINT != 0
    }

    /// Whether peers name memory by its virtual address, and not by offset.
    pub(crate) fn uses_virtual_addresses(&self) -> bool {
        self.attributes().3.mr_mode as u64 & FI_MR_VIRT_ADDR != 0
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        if let Some(_pass) = exit::enter() {
            // SAFETY: `self` owns it, and it came from this library.
            unsafe { (self.api.0.fi_freeinfo)(self.as_ptr()) };
        }
    }
}
