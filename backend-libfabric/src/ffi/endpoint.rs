//! A connected endpoint, and the calls of the data path.

use std::ffi::c_void;
use std::net::SocketAddr;
use std::ptr;
use std::sync::Arc;

use evfab_api::provider::{RemoteAddress, Segment, SendMode, errno};
use evfab_api::{Call, Parts, RawError};
use libfabric_sys::*;
use socket2::SockAddr;

use super::listener::MAX_DATA;
use super::object::{Object, ObjectId};
use super::{Completions, EventQueue, Info, RawRequest, check, guarded};

/// What comes back with an operation's completion: a number, or the address of the provider's
/// scratch memory for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Context(pub(crate) usize);

impl Context {
    #[inline]
    pub(super) fn from_raw(raw: *mut c_void) -> Self {
        Self(raw.addr())
    }

    #[inline]
    pub(super) fn raw(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

#[inline]
fn descriptor(segment: &Segment) -> *mut c_void {
    ptr::with_exposed_provenance_mut(segment.descriptor)
}

/// Segments in libfabric's form.
struct Vectors {
    vectors: [iovec; Parts::MAX],
    descriptors: [*mut c_void; Parts::MAX],
    count: usize,
}

impl Vectors {
    fn new(segments: &[Segment]) -> Self {
        assert!(segments.len() <= Parts::MAX);
        let segment = |index| segments.get(index).unwrap_or(&Segment::EMPTY);
        Self {
            vectors: std::array::from_fn(|index| iovec {
                iov_base: segment(index).start.cast(),
                iov_len: segment(index).len,
            }),
            descriptors: std::array::from_fn(|index| descriptor(segment(index))),
            count: segments.len(),
        }
    }

    /// Verbs looks into the first descriptor, if there is an array, however many segments there are.
    fn descriptors(&mut self) -> *mut *mut c_void {
        if self.count == 0 { ptr::null_mut() } else { self.descriptors.as_mut_ptr() }
    }

    fn message(&mut self, context: Context) -> fi_msg {
        let (desc, msg_iov) = (self.descriptors(), self.vectors.as_ptr());
        fi_msg {
            msg_iov,
            desc,
            iov_count: self.count,
            addr: FI_ADDR_UNSPEC,
            context: context.raw(),
            data: 0,
        }
    }

    fn rma(&mut self, remote: &fi_rma_iov, context: Context) -> fi_msg_rma {
        let fi_msg { msg_iov, desc, iov_count, addr, context, data } = self.message(context);
        fi_msg_rma {
            msg_iov,
            desc,
            iov_count,
            addr,
            rma_iov: remote,
            rma_iov_count: 1,
            context,
            data,
        }
    }
}

fn remote_vector(remote: RemoteAddress, segments: &[Segment]) -> fi_rma_iov {
    fi_rma_iov {
        addr: remote.address,
        len: segments.iter().map(|segment| segment.len).sum(),
        key: remote.key,
    }
}

pub(crate) struct Endpoint {
    object: Object<fid_ep>,
    /// sockets keeps pointers into it.
    info: Info,
    completions: Arc<Completions>,
    events: Arc<EventQueue>,
}

impl Endpoint {
    /// On an error the info comes back.
    pub(crate) fn open(
        completions: &Arc<Completions>,
        events: &Arc<EventQueue>,
        info: Info,
    ) -> Result<Self, (RawError, Info)> {
        let domain = completions.domain.object.as_ptr();
        // SAFETY: the domain is open, and the info is kept until after the endpoint closes.
        match unsafe {
            Object::open(Call::Endpoint, |out| {
                fi_endpoint(domain, info.as_ptr(), out, ptr::null_mut())
            })
        } {
            Ok(object) => {
                Ok(Self { object, info, completions: completions.clone(), events: events.clone() })
            }
            Err(raw) => Err((raw, info)),
        }
    }

    /// Makes the endpoint for a request and accepts. On an error the request comes back if it must
    /// still be rejected, which `closing_frees_request` says it need not once an endpoint had it.
    pub(crate) fn accept(
        completions: &Arc<Completions>,
        events: &Arc<EventQueue>,
        request: RawRequest,
        data: &[u8],
        closing_frees_request: bool,
    ) -> Result<Self, (RawError, Option<RawRequest>)> {
        if data.len() > MAX_DATA {
            return Err((RawError::of_call(Call::Accept, errno::EINVAL), Some(request)));
        }
        let RawRequest { info, listener } = request;
        let endpoint = Self::open(completions, events, info)
            .map_err(|(raw, info)| (raw, Some(RawRequest { info, listener })))?;
        let accepted = endpoint.enable().and_then(|()| {
            // SAFETY: the endpoint is open and was made for a request; the data is valid for the call.
            guarded(Call::Accept, || unsafe {
                fi_accept(endpoint.as_ptr(), data.as_ptr().cast(), data.len())
            })
        });
        let Err(raw) = accepted else { return Ok(endpoint) };
        let Self { object, info, .. } = endpoint;
        drop(object);
        Err((raw, (!closing_frees_request).then_some(RawRequest { info, listener })))
    }

    #[inline]
    fn as_ptr(&self) -> *mut fid_ep {
        self.object.as_ptr()
    }

    pub(crate) fn id(&self) -> ObjectId {
        self.object.id()
    }

    /// Binds the queues and enables it.
    pub(crate) fn enable(&self) -> Result<(), RawError> {
        // SAFETY: the endpoint is open, and keeps both queues until after it closes.
        unsafe {
            self.object.bind(&self.events.object, 0)?;
            self.object.bind(&self.completions.object, FI_SEND | FI_RECV)?;
        }
        self.object.enable()
    }

    pub(crate) fn connect(&self, peer: SocketAddr, data: &[u8]) -> Result<(), RawError> {
        let peer = SockAddr::from(peer);
        // SAFETY: the endpoint is open, and the address and the data are valid for the call.
        guarded(Call::Connect, || unsafe {
            fi_connect(self.as_ptr(), peer.as_ptr().cast(), data.as_ptr().cast(), data.len())
        })
    }

    /// Tells the peer. A failure means that it is gone already.
    pub(crate) fn shut_down(&self) {
        // SAFETY: the endpoint is open.
        let _ = guarded(Call::Close, || unsafe { fi_shutdown(self.as_ptr(), 0) });
    }

    /// On an error the endpoint, and all that it points to, stay for good.
    pub(crate) fn close(self) -> Result<(), RawError> {
        let Self { object, info, completions, events } = self;
        object.close().inspect_err(|_| std::mem::forget((info, completions, events)))
    }

    /// # Safety
    ///
    /// As for `Provider::inject`.
    #[inline]
    pub(crate) unsafe fn inject(&self, message: Segment) -> Result<(), RawError> {
        // SAFETY: the endpoint is open, and the caller vouches for the memory.
        check(Call::Send, unsafe {
            fi_inject(self.as_ptr(), message.start.cast(), message.len, FI_ADDR_UNSPEC)
        })
    }

    /// # Safety
    ///
    /// As for `Provider::send`, and `context` is as the provider's mode requires. The same holds
    /// for the other posts below.
    #[inline]
    pub(crate) unsafe fn send(
        &self,
        message: &[Segment],
        mode: SendMode,
        context: Context,
    ) -> Result<(), RawError> {
        let single = match message {
            [] => Some(&Segment::EMPTY),
            [only] if mode == SendMode::Alone => Some(only),
            _ => None,
        };
        // SAFETY: the endpoint is open, and the caller vouches for the memory and the context.
        check(Call::Send, unsafe {
            match single {
                Some(only) => fi_send(
                    self.as_ptr(),
                    only.start.cast(),
                    only.len,
                    descriptor(only),
                    FI_ADDR_UNSPEC,
                    context.raw(),
                ),
                None => {
                    let more = if mode == SendMode::More { FI_MORE } else { 0 };
                    fi_sendmsg(
                        self.as_ptr(),
                        &Vectors::new(message).message(context),
                        FI_COMPLETION | more,
                    )
                }
            }
        })
    }

    /// # Safety
    ///
    /// See `send`.
    #[inline]
    pub(crate) unsafe fn receive(
        &self,
        space: &[Segment],
        context: Context,
    ) -> Result<(), RawError> {
        // SAFETY: the endpoint is open, and the caller vouches for the memory and the context.
        check(Call::Recv, unsafe {
            match space {
                [only] => fi_recv(
                    self.as_ptr(),
                    only.start.cast(),
                    only.len,
                    descriptor(only),
                    FI_ADDR_UNSPEC,
                    context.raw(),
                ),
                _ => {
                    fi_recvmsg(self.as_ptr(), &Vectors::new(space).message(context), FI_COMPLETION)
                }
            }
        })
    }

    /// # Safety
    ///
    /// See `send`. The provider is sockets, which alone can peek at untagged messages.
    pub(crate) unsafe fn peek(&self, context: Context) -> Result<(), RawError> {
        let flags = FI_COMPLETION | FI_PEEK;
        // SAFETY: the endpoint is open, and the caller vouches for the context.
        check(Call::Recv, unsafe {
            fi_recvmsg(self.as_ptr(), &Vectors::new(&[]).message(context), flags)
        })
    }

    /// With no `target`, this is a write of nothing to nowhere, which needs no key.
    ///
    /// # Safety
    ///
    /// See `send`.
    pub(crate) unsafe fn write(
        &self,
        data: &[Segment],
        target: Option<RemoteAddress>,
        notification: Option<u32>,
        context: Context,
    ) -> Result<(), RawError> {
        let remote = remote_vector(target.unwrap_or(RemoteAddress::new(0, 0)), data);
        let mut vectors = Vectors::new(data);
        let mut message = vectors.rma(&remote, context);
        message.rma_iov_count = target.iter().len();
        // Verbs sizes an array by this count, and then always writes its first element.
        message.iov_count = message.iov_count.max(1);
        message.data = notification.unwrap_or(0).into();
        let flags =
            FI_COMPLETION | FI_DELIVERY_COMPLETE | notification.map_or(0, |_| FI_REMOTE_CQ_DATA);
        // SAFETY: the endpoint is open, and the caller vouches for the memory and the context.
        check(Call::Write, unsafe { fi_writemsg(self.as_ptr(), &message, flags) })
    }

    /// # Safety
    ///
    /// See `send`.
    pub(crate) unsafe fn read(
        &self,
        space: &[Segment],
        source: RemoteAddress,
        context: Context,
    ) -> Result<(), RawError> {
        let (remote, mut vectors) = (remote_vector(source, space), Vectors::new(space));
        // SAFETY: the endpoint is open, and the caller vouches for the memory and the context.
        check(Call::Read, unsafe {
            fi_readmsg(self.as_ptr(), &vectors.rma(&remote, context), FI_COMPLETION)
        })
    }
}
