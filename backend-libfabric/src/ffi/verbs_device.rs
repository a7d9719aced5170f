//! The limits of a verbs device that libfabric does not pass on, from the libibverbs that it loaded.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{mem, ptr};

use crate::process;

/// `struct ibv_device_attr`, whose layout is part of libibverbs' stable interface.
#[repr(C, align(8))]
struct Attributes {
    _before_max_cqe: [c_int; 33],
    max_cqe: c_int,
    _before_max_srq: [c_int; 19],
    max_srq: c_int,
    _rest: [c_int; 10],
}

type Pointer = *mut c_void;

pub(crate) struct VerbsDevice {
    /// Entries in its largest completion queue.
    pub(crate) completions: usize,
    pub(crate) has_shared_receive_queues: bool,
}

/// A function of a library that is loaded already. The library then stays loaded.
///
/// # Safety
///
/// `F` is the type of a pointer to that function.
pub(crate) unsafe fn loaded_function<F>(library: &CStr, name: &CStr) -> Option<F> {
    // SAFETY: the strings end in NUL, nothing new is loaded, and the caller vouches for the type.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let address = if handle.is_null() { handle } else { libc::dlsym(handle, name.as_ptr()) };
        (!address.is_null()).then(|| mem::transmute_copy(&address))
    }
}

impl VerbsDevice {
    pub(crate) fn query(name: &str) -> Option<Self> {
        const LIBRARY: &CStr = c"libibverbs.so.1";
        let _pass = process::exit::enter()?;
        // SAFETY: the types are those of `verbs.h`. The list ends with a null, and outlives the use
        // of its devices. The attributes have more room than the call fills.
        process::uninterrupted(|| unsafe {
            let list: unsafe extern "C" fn(*mut c_int) -> *mut Pointer =
                loaded_function(LIBRARY, c"ibv_get_device_list")?;
            let free_list: unsafe extern "C" fn(*mut Pointer) =
                loaded_function(LIBRARY, c"ibv_free_device_list")?;
            let name_of: unsafe extern "C" fn(Pointer) -> *const c_char =
                loaded_function(LIBRARY, c"ibv_get_device_name")?;
            let open: unsafe extern "C" fn(Pointer) -> Pointer =
                loaded_function(LIBRARY, c"ibv_open_device")?;
            let query: unsafe extern "C" fn(Pointer, *mut Attributes) -> c_int =
                loaded_function(LIBRARY, c"ibv_query_device")?;
            let close: unsafe extern "C" fn(Pointer) -> c_int =
                loaded_function(LIBRARY, c"ibv_close_device")?;

            let devices = ptr::NonNull::new(list(ptr::null_mut()))?.as_ptr();
            let context = (0..)
                .map(|place| *devices.add(place))
                .take_while(|device| !device.is_null())
                .find(|device| CStr::from_ptr(name_of(*device)).to_bytes() == name.as_bytes())
                .map(|device| open(device));
            free_list(devices);
            let context = context.filter(|context| !context.is_null())?;
            let mut attributes: Attributes = mem::zeroed();
            let returned = query(context, &mut attributes);
            close(context);
            (returned == 0).then_some(Self {
                completions: usize::try_from(attributes.max_cqe).ok()?,
                has_shared_receive_queues: attributes.max_srq > 0,
            })
        })
    }
}
