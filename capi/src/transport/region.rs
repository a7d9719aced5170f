//! Memory that the caller shares with the fabric: regions, parts of them, and remote handles.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use evfab_api::{
    Access, BoxRegion, MemoryRegion, Part, Parts, Refused, RemoteHandle, SharedMemory, Slice,
};

use super::buffer::evfab_buffer;
use super::evfab_transport;
use crate::boundary::{self, create, guard, need, value};
use crate::error::{EVFAB_TOO_LONG, Result, evfab_error, evfab_status, invalid};

/// As the source of sends and writes.
pub const EVFAB_ACCESS_SEND: u64 = 1;
/// As the destination of receives and reads.
pub const EVFAB_ACCESS_RECEIVE: u64 = 2;
/// By a peer's reads.
pub const EVFAB_ACCESS_REMOTE_READ: u64 = 4;
/// By a peer's writes.
pub const EVFAB_ACCESS_REMOTE_WRITE: u64 = 8;

const _: () = assert!(
    EVFAB_ACCESS_SEND == Access::SEND.bits() as u64
        && EVFAB_ACCESS_RECEIVE == Access::RECEIVE.bits() as u64
        && EVFAB_ACCESS_REMOTE_READ == Access::REMOTE_READ.bits() as u64
        && EVFAB_ACCESS_REMOTE_WRITE == Access::REMOTE_WRITE.bits() as u64
);

/// Registered memory whose bytes you manage yourself. Several threads can use it at a time.
#[derive(Debug)]
pub struct evfab_region {
    /// A `Region`, which any thread may use.
    pub(super) region: BoxRegion,
    pub(crate) whole: Slice,
    memory: SharedMemory,
}

/// The memory to register.
#[repr(C)]
#[derive(Debug, Default)]
pub struct evfab_region_options {
    /// Set by EVFAB_INIT.
    pub struct_size: usize,
    /// Your own memory, at any alignment. For NULL, evfab allocates zeroed memory and frees it.
    pub data: *mut c_void,
    /// Its bytes.
    pub len: usize,
    /// EVFAB_ACCESS_ flags; at least one.
    pub access: u64,
    /// Called once with `user` when nothing can touch your memory any more, also if registering fails
    /// for another reason than `struct_size`. That is the place to free it. It runs on any thread, and must
    /// not call evfab. Without it, keep the memory until you have freed the transport, and its node if it has one.
    pub release: Option<unsafe extern "C-unwind" fn(user: *mut c_void)>,
    /// For `release`.
    pub user: *mut c_void,
}

/// One piece of an operation's memory: a buffer, or a range of a region. An operation has at most one
/// buffer, which it takes as evfab_send does.
#[repr(C)]
#[derive(Debug)]
pub struct evfab_part {
    /// A buffer, from its first byte; or NULL.
    pub buffer: *mut evfab_buffer,
    /// A region; or NULL.
    pub region: *const evfab_region,
    /// Where the range begins in the region.
    pub offset: usize,
    /// Its bytes.
    pub len: usize,
}

/// What a peer needs to read or write a region. You can also fill it in for memory that plain libfabric has registered.
#[repr(C)]
#[derive(Debug, Default)]
pub struct evfab_remote_handle {
    /// The provider's key.
    pub key: u64,
    /// What the provider calls the first byte: 0, or its virtual address.
    pub base: u64,
    /// The region's bytes.
    pub size: u64,
    /// Its remote rights, as EVFAB_ACCESS_ flags.
    pub access: u64,
}

struct Release(Option<unsafe extern "C-unwind" fn(*mut c_void)>, *mut c_void);

// SAFETY: the header says that `release` runs on any thread, and nothing else uses the pointer.
unsafe impl Send for Release {}
// SAFETY: a reference to it can do nothing.
unsafe impl Sync for Release {}

impl Drop for Release {
    fn drop(&mut self) {
        // SAFETY: the header's terms.
        self.0.into_iter().for_each(|release| unsafe { release(self.1) });
    }
}

impl evfab_part {
    /// # Safety
    ///
    /// The header's terms.
    pub(crate) unsafe fn take(parts: *const Self, count: usize) -> Result<Parts> {
        if count > Parts::MAX {
            return Err(evfab_error::new(
                EVFAB_TOO_LONG,
                format!("{count} parts are over the limit of {}", Parts::MAX),
            ));
        }
        let (mut taken, mut buffer) = (Parts::new(), None);
        // SAFETY: the caller's promise.
        for (place, part) in unsafe { boundary::array(parts, count, "parts") }?.iter().enumerate() {
            // SAFETY: as above.
            match unsafe { (part.buffer.as_ref(), part.region.as_ref()) } {
                (None, Some(region)) => {
                    taken.push(
                        region.whole.slice(part.offset..part.offset.saturating_add(part.len))?,
                    );
                }
                (Some(entry), None) if buffer.is_none() && part.offset == 0 => {
                    buffer = Some((place, entry, part.len))
                }
                _ => {
                    return Err(invalid(format!(
                        "part {place} is neither a range of a region, nor the only buffer with offset 0"
                    )));
                }
            }
        }
        // Last, so that every error leaves it with the caller.
        if let Some((place, entry, len)) = buffer {
            taken.push(entry.take_with_len(len)?);
            taken[place..].rotate_right(1);
        }
        Ok(taken)
    }

    /// Leaves the buffer among refused parts with C.
    pub(crate) fn keep<E: Into<Box<evfab_error>>>(
        mut refused: Refused<Parts, E>,
    ) -> Box<evfab_error> {
        while let Some(part) = refused.value.pop() {
            if let Part::Buffer(buffer) = part {
                evfab_buffer::hand_out(buffer);
            }
        }
        refused.error.into()
    }
}

impl evfab_remote_handle {
    pub(super) fn read(&self) -> RemoteHandle {
        RemoteHandle::new(
            self.key,
            self.base,
            self.size,
            Access::from_bits_truncate(self.access as u8),
        )
    }
}

impl From<RemoteHandle> for evfab_remote_handle {
    fn from(handle: RemoteHandle) -> Self {
        let access = handle.access().bits().into();
        Self { key: handle.key(), base: handle.base(), size: handle.size(), access }
    }
}

/// Registers memory, and gives a region for evfab_region_free or evfab_region_deregister.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_register(
    transport: Option<&evfab_transport>,
    options: *const evfab_region_options,
    out: Option<&mut MaybeUninit<*mut evfab_region>>,
) -> evfab_status {
    // SAFETY: the header's terms.
    let options = unsafe { boundary::read_known(options) }
        .map(|(it, rest)| (Release(it.release, it.user), it, rest));
    create(out, || {
        let ((release, options, rest), transport) = (options?, evfab_transport::here(transport)?);
        rest.and(boundary::check_flags(options.access, Access::all().bits().into()))?;
        let memory = match NonNull::new(options.data.cast()) {
            // SAFETY: the header's terms: the memory stays until `release` is called.
            Some(start) => unsafe { SharedMemory::from_raw(start, options.len, release) },
            None => transport.erased.allocate(options.len)?.into(),
        };
        let region = transport
            .erased
            .register_shared(&memory, Access::from_bits_truncate(options.access as u8))?;
        Ok(evfab_region { whole: region.slice(0..options.len)?, region, memory })
    })
}

/// The region's first byte.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_region_data(region: Option<&evfab_region>) -> *mut c_void {
    value(|| Ok(need(region, "region")?.memory.as_ptr().cast()))
}

/// What a peer needs to read or write the region, on a host with one adapter. See evfab_handle_for_peer.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_region_handle(
    region: Option<&evfab_region>,
    out: Option<&mut MaybeUninit<evfab_remote_handle>>,
) -> evfab_status {
    boundary::write(out, || Ok(need(region, "region")?.region.remote_handle()?.into()))
}

/// Gives up the region. Its registration ends once its operations have, at a later poll.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_region_free(region: Option<Box<evfab_region>>) {
    boundary::free(region);
}

/// Like evfab_region_free, and an EVFAB_EVENT_DEREGISTERED with `context` says when no peer can touch it any more.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_region_deregister(
    region: Option<Box<evfab_region>>,
    context: u64,
) -> evfab_status {
    guard(|| need(region, "region").map(|mut region| region.region.deregister(context)))
}

/// Writes `count` handles to `bytes` with a version and a checksum, and their length to `len`. They take at
/// most 7 bytes and 26 for each. Two always fit the connect data of verbs. Rust reads them with decode_list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_handles_encode(
    handles: *const evfab_remote_handle,
    count: usize,
    bytes: *mut c_void,
    capacity: usize,
    len: Option<&mut MaybeUninit<usize>>,
) -> evfab_status {
    boundary::write(len, || {
        // SAFETY: the header's terms.
        let handles = unsafe { boundary::array(handles, count, "handles") }?;
        let handles: Vec<_> = handles.iter().map(evfab_remote_handle::read).collect();
        // SAFETY: the header's terms.
        unsafe { copy_out(RemoteHandle::encode_list(&handles)?, bytes.cast(), capacity, "bytes") }
    })
}

/// Reads what evfab_handles_encode wrote, or one handle from Rust's to_bytes, and refuses anything else. It
/// writes up to `capacity` handles, and their number to `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_handles_decode(
    bytes: *const c_void,
    len: usize,
    handles: *mut evfab_remote_handle,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> evfab_status {
    boundary::write(count, || {
        // SAFETY: the header's terms.
        let bytes = unsafe { boundary::array(bytes.cast(), len, "bytes") }?;
        let read = RemoteHandle::from_bytes(bytes)
            .map(|one| vec![one])
            .or_else(|_| RemoteHandle::decode_list(bytes));
        // SAFETY: the header's terms.
        unsafe {
            copy_out(read?.into_iter().map(Into::into).collect(), handles, capacity, "handles")
        }
    })
}

/// # Safety
///
/// `out` is null, or has room for `capacity` elements.
unsafe fn copy_out<T>(
    values: Vec<T>,
    out: *mut T,
    capacity: usize,
    name: &'static str,
) -> Result<usize> {
    let count = values.len();
    if count > capacity {
        return Err(evfab_error::new(
            EVFAB_TOO_LONG,
            format!("{count} {name} do not fit the room for {capacity}"),
        ));
    }
    need((count == 0 || !out.is_null()).then_some(()), name)?;
    // SAFETY: the caller's promise.
    values
        .into_iter()
        .enumerate()
        .for_each(|(place, value)| unsafe { out.add(place).write(value) });
    Ok(count)
}
