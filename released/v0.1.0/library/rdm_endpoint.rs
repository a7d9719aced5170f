//! A bare connectionless endpoint on loopback, through which recorded frames travel.

use std::ffi::CString;
use std::ptr::{null, null_mut};

use evfab_libfabric::Library;
use libfabric_sys::*;

const AGAIN: isize = -(FI_EAGAIN as isize);
const FRAME: usize = 1024;

/// It is never closed, so its buffer and its offer are never freed.
pub struct RdmEndpoint {
    endpoint: *mut fid_ep,
    addresses: *mut fid_av,
    completions: *mut fid_cq,
    buffer: *mut u8,
    is_posted: bool,
    peer: fi_addr_t,
}

impl RdmEndpoint {
    pub fn open(library: Library, provider: &str) -> Self {
        let (mut offer, mut fabric, mut domain) = (null_mut(), null_mut(), null_mut());
        let (mut endpoint, mut addresses, mut completions) = (null_mut(), null_mut(), null_mut());
        let mut av_attr = fi_av_attr { type_: FI_AV_TABLE, ..Default::default() };
        let mut cq_attr = fi_cq_attr { format: FI_CQ_FORMAT_MSG, ..Default::default() };
        // SAFETY: the file is a libfabric, and each call follows its manual.
        unsafe {
            let api = VTable::load(library.path()).unwrap();
            let hints = (api.fi_dupinfo)(null());
            ((*hints).caps, (*(*hints).ep_attr).type_) = (FI_MSG, FI_EP_RDM);
            (*(*hints).fabric_attr).prov_name = CString::new(provider).unwrap().into_raw();
            let host = c"127.0.0.1".as_ptr();
            assert_eq!(
                (api.fi_getinfo)(fi_version(1, 15), host, null(), FI_SOURCE, hints, &mut offer),
                0
            );
            assert_eq!((api.fi_fabric)((*offer).fabric_attr, &mut fabric, null_mut()), 0);
            assert_eq!(fi_domain(fabric, offer, &mut domain, null_mut()), 0);
            assert_eq!(fi_av_open(domain, &mut av_attr, &mut addresses, null_mut()), 0);
            assert_eq!(fi_cq_open(domain, &mut cq_attr, &mut completions, null_mut()), 0);
            assert_eq!(fi_endpoint(domain, offer, &mut endpoint, null_mut()), 0);
            assert_eq!(fi_bind(endpoint.cast(), addresses.cast(), 0), 0);
            assert_eq!(fi_bind(endpoint.cast(), completions.cast(), FI_SEND | FI_RECV), 0);
            assert_eq!(fi_control(endpoint.cast(), FI_ENABLE as _, null_mut()), 0);
        }
        let buffer = vec![0; FRAME].leak().as_mut_ptr();
        Self { endpoint, addresses, completions, buffer, is_posted: false, peer: FI_ADDR_UNSPEC }
    }

    pub fn name(&self) -> [u8; 16] {
        let (mut name, mut len) = ([0; 16], 16);
        // SAFETY: the endpoint is open, and writes at most `len` bytes.
        assert_eq!(unsafe { fi_getname(self.endpoint, name.as_mut_ptr().cast(), &mut len) }, 0);
        name
    }

    pub fn set_peer(&mut self, name: [u8; 16]) {
        let name = u128::from_ne_bytes(name);
        // SAFETY: the vector is open, and the name is an aligned IPv4 socket address.
        let count = unsafe {
            fi_av_insert(self.addresses, (&raw const name).cast(), 1, &mut self.peer, 0, null_mut())
        };
        assert_eq!(count, 1);
    }

    /// Returns whether the provider took it.
    pub fn send(&self, frame: &[u8]) -> bool {
        // SAFETY: the endpoint is open, and the call copies the frame.
        let result =
            unsafe { fi_inject(self.endpoint, frame.as_ptr().cast(), frame.len(), self.peer) };
        assert!([0, AGAIN].contains(&result), "fi_inject: {result}");
        result == 0
    }

    pub fn receive(&mut self) -> Option<Vec<u8>> {
        // Context, flags and length.
        let mut entry = [0usize; 3];
        // SAFETY: the objects are open, and the buffer is read only after its completion.
        unsafe {
            if !std::mem::replace(&mut self.is_posted, true) {
                assert_eq!(
                    fi_recv(
                        self.endpoint,
                        self.buffer.cast(),
                        FRAME,
                        null_mut(),
                        FI_ADDR_UNSPEC,
                        null_mut()
                    ),
                    0
                );
            }
            self.is_posted = fi_cq_read(self.completions, entry.as_mut_ptr().cast(), 1) != 1;
            (!self.is_posted).then(|| std::slice::from_raw_parts(self.buffer, entry[2]).to_vec())
        }
    }
}
