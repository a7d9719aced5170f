//! What libfabric's headers define as `static inline`: calls through an object's ops table.

use std::ffi::{c_int, c_void};

use crate::*;

/// Each function calls `object->table->entry(object, ...)`, or gives `-FI_ENOSYS` if that is null.
/// `as fid` passes the object as its first member, for entries that take that.
macro_rules! calls {
    ($(fn $name:ident($object:ident: $class:ty $(as $base:ty)? $(, $arg:ident: $type:ty)*)
        -> $output:ty = $table:ident.$entry:ident;)*) => {$(
        #[doc = concat!("`", stringify!($name), "`.")]
        ///
        /// # Safety
        ///
        /// The object is open, and the arguments are as libfabric's manual requires.
        #[inline]
        #[allow(clippy::too_many_arguments)]
        pub unsafe fn $name($object: *mut $class $(, $arg: $type)*) -> $output {
            // SAFETY: an open object has this table, and the caller vouches for the arguments.
            unsafe {
                match (*(*$object).$table).$entry {
                    Some(entry) => entry($object $(.cast::<$base>())? $(, $arg)*),
                    None => -(FI_ENOSYS as $output),
                }
            }
        }
    )*};
}

type Context = *mut c_void;

calls! {
    fn fi_close(object: fid) -> c_int = ops.close;
    fn fi_bind(object: fid, other: *mut fid, flags: u64) -> c_int = ops.bind;
    fn fi_control(object: fid, command: c_int, argument: *mut c_void) -> c_int = ops.control;

    fn fi_domain(fabric: fid_fabric, info: *mut fi_info, domain: *mut *mut fid_domain, context: Context)
        -> c_int = ops.domain;
    fn fi_passive_ep(fabric: fid_fabric, info: *mut fi_info, pep: *mut *mut fid_pep, context: Context)
        -> c_int = ops.passive_ep;
    fn fi_eq_open(fabric: fid_fabric, attr: *mut fi_eq_attr, eq: *mut *mut fid_eq, context: Context)
        -> c_int = ops.eq_open;
    fn fi_trywait(fabric: fid_fabric, fids: *mut *mut fid, count: c_int) -> c_int = ops.trywait;

    fn fi_cq_open(domain: fid_domain, attr: *mut fi_cq_attr, cq: *mut *mut fid_cq, context: Context)
        -> c_int = ops.cq_open;
    fn fi_av_open(domain: fid_domain, attr: *mut fi_av_attr, av: *mut *mut fid_av, context: Context)
        -> c_int = ops.av_open;
    fn fi_endpoint(domain: fid_domain, info: *mut fi_info, ep: *mut *mut fid_ep, context: Context)
        -> c_int = ops.endpoint;
    fn fi_mr_reg(
        domain: fid_domain as fid, start: *const c_void, len: usize, access: u64, offset: u64,
        requested_key: u64, flags: u64, mr: *mut *mut fid_mr, context: Context
    ) -> c_int = mr.reg;

    fn fi_av_insert(
        av: fid_av, names: *const c_void, count: usize, addresses: *mut fi_addr_t, flags: u64,
        context: Context
    ) -> c_int = ops.insert;
    fn fi_av_remove(av: fid_av, addresses: *mut fi_addr_t, count: usize, flags: u64) -> c_int = ops.remove;

    fn fi_eq_read(eq: fid_eq, event: *mut u32, entry: *mut c_void, len: usize, flags: u64)
        -> isize = ops.read;
    fn fi_eq_readerr(eq: fid_eq, entry: *mut fi_eq_err_entry, flags: u64) -> isize = ops.readerr;
    fn fi_cq_read(cq: fid_cq, entries: *mut c_void, count: usize) -> isize = ops.read;
    fn fi_cq_readerr(cq: fid_cq, entry: *mut fi_cq_err_entry, flags: u64) -> isize = ops.readerr;

    fn fi_listen(pep: fid_pep) -> c_int = cm.listen;
    fn fi_reject(pep: fid_pep, handle: fid_t, data: *const c_void, len: usize) -> c_int = cm.reject;
    fn fi_pep_getname(pep: fid_pep as fid, address: *mut c_void, len: *mut usize) -> c_int = cm.getname;

    fn fi_getname(ep: fid_ep as fid, name: *mut c_void, len: *mut usize) -> c_int = cm.getname;
    fn fi_setname(ep: fid_ep as fid, name: *mut c_void, len: usize) -> c_int = cm.setname;
    fn fi_connect(ep: fid_ep, address: *const c_void, data: *const c_void, len: usize)
        -> c_int = cm.connect;
    fn fi_accept(ep: fid_ep, data: *const c_void, len: usize) -> c_int = cm.accept;
    fn fi_shutdown(ep: fid_ep, flags: u64) -> c_int = cm.shutdown;
    fn fi_pep_getopt(pep: fid_pep as fid, level: c_int, name: c_int, value: *mut c_void, len: *mut usize)
        -> c_int = ops.getopt;

    fn fi_send(ep: fid_ep, start: *const c_void, len: usize, desc: *mut c_void, to: fi_addr_t, context: Context)
        -> isize = msg.send;
    fn fi_sendmsg(ep: fid_ep, message: *const fi_msg, flags: u64) -> isize = msg.sendmsg;
    fn fi_inject(ep: fid_ep, start: *const c_void, len: usize, to: fi_addr_t) -> isize = msg.inject;
    fn fi_recv(ep: fid_ep, start: *mut c_void, len: usize, desc: *mut c_void, from: fi_addr_t, context: Context)
        -> isize = msg.recv;
    fn fi_recvmsg(ep: fid_ep, message: *const fi_msg, flags: u64) -> isize = msg.recvmsg;
    fn fi_tsendmsg(ep: fid_ep, message: *const fi_msg_tagged, flags: u64) -> isize = tagged.sendmsg;
    fn fi_trecvmsg(ep: fid_ep, message: *const fi_msg_tagged, flags: u64) -> isize = tagged.recvmsg;
    fn fi_cancel(ep: fid_ep as fid, context: Context) -> isize = ops.cancel;
    fn fi_writemsg(ep: fid_ep, message: *const fi_msg_rma, flags: u64) -> isize = rma.writemsg;
    fn fi_readmsg(ep: fid_ep, message: *const fi_msg_rma, flags: u64) -> isize = rma.readmsg;
}
