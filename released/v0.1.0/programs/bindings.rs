//! A program on the raw bindings.

use std::path::Path;
use std::ptr::{null, null_mut};

use libfabric_sys as sys;

use super::{Outcome, library};

#[test]
fn a_library_that_is_not_there_does_not_load() {
    // SAFETY: there is no file to run.
    let loaded = unsafe { sys::VTable::load(Path::new("/no/such/libfabric.so.1")) };
    assert!(matches!(loaded, Err(sys::LoadError::Open(_))));
    assert_ne!(loaded.unwrap_err(), sys::LoadError::Missing(c"fi_version"));
}

#[test]
fn a_message_is_built_by_literal() {
    let piece = sys::iovec { iov_base: null_mut(), iov_len: 3 };
    let message = sys::fi_msg {
        msg_iov: &piece,
        desc: null_mut(),
        iov_count: 1,
        addr: sys::FI_ADDR_UNSPEC,
        context: null_mut(),
        data: 0,
    };
    let _: unsafe fn(*mut sys::fid_ep, *const sys::fi_msg, u64) -> isize = sys::fi_sendmsg;
    assert_eq!((message.addr, sys::fi_version(1, 15), sys::FI_MSG), (u64::MAX, 0x1000f, 2u64));
}

#[test]
fn a_fabric_and_its_queues_open_and_close() -> Outcome {
    let Some(library) = library() else { return Ok(()) };
    // SAFETY: the file is a libfabric, and each call follows its manual.
    unsafe {
        let sys::VTable { fi_version, fi_getinfo, fi_dupinfo, fi_freeinfo, fi_fabric } =
            sys::VTable::load(library.path())?;
        let api = sys::VTable { fi_version, fi_getinfo, fi_dupinfo, fi_freeinfo, fi_fabric };
        assert!(api.file().is_some());
        assert_eq!(fi_version(), sys::fi_version(library.version().0, library.version().1));

        let (hints, mut info) = (fi_dupinfo(null()), null_mut());
        (*hints).caps = sys::FI_MSG;
        (*(*hints).ep_attr).type_ = sys::FI_EP_MSG;
        (*(*hints).fabric_attr).prov_name = c"tcp".as_ptr().cast_mut();
        let found = fi_getinfo(
            sys::fi_version(1, 15),
            c"127.0.0.1".as_ptr(),
            null(),
            sys::FI_SOURCE,
            hints,
            &mut info,
        );
        (*(*hints).fabric_attr).prov_name = null_mut();
        fi_freeinfo(hints);
        assert_eq!(found, 0);

        let (mut fabric, mut domain, mut eq, mut cq) =
            (null_mut(), null_mut(), null_mut(), null_mut());
        let mut eq_attr = sys::fi_eq_attr {
            size: 8,
            flags: 0,
            wait_obj: sys::FI_WAIT_UNSPEC,
            signaling_vector: 0,
            wait_set: null_mut(),
        };
        let mut cq_attr = sys::fi_cq_attr {
            size: 8,
            flags: 0,
            format: sys::FI_CQ_FORMAT_CONTEXT,
            wait_obj: sys::FI_WAIT_NONE,
            signaling_vector: 0,
            wait_cond: sys::FI_CQ_COND_NONE,
            wait_set: null_mut(),
        };
        assert_eq!(fi_fabric((*info).fabric_attr, &mut fabric, null_mut()), 0);
        assert_eq!(sys::fi_eq_open(fabric, &mut eq_attr, &mut eq, null_mut()), 0);
        assert_eq!(sys::fi_domain(fabric, info, &mut domain, null_mut()), 0);
        assert_eq!(sys::fi_cq_open(domain, &mut cq_attr, &mut cq, null_mut()), 0);
        let mut entry = 0usize;
        assert_eq!(sys::fi_cq_read(cq, (&raw mut entry).cast(), 1), -(sys::FI_EAGAIN as isize));
        for object in
            [&raw mut (*cq).fid, &raw mut (*domain).fid, &raw mut (*eq).fid, &raw mut (*fabric).fid]
        {
            assert_eq!(sys::fi_close(object), 0);
        }
        fi_freeinfo(info);
    }
    Ok(())
}
