//! The buffers of a connectionless endpoint, and the calls of its data path.
//!
//! A buffer cannot be taken back from an endpoint that many channels share. So this one sees
//! only these frames, which stay until the endpoint has closed, and never the user's memory.

use std::ffi::CStr;
use std::ptr;
use std::sync::Arc;

use evfab_api::provider::connectionless::{Arrival, Sender};
use evfab_api::provider::errno;
use evfab_api::{Call, Memory, RawError};
use libfabric_sys::*;

use super::{Completions, Context, Domain, Fabric, Info, RawCompletion, RdmEndpoint, check};

/// Each frame has the provider's context, then its prefix, then the bytes that travel.
const CONTEXT: usize = size_of::<fi_context2>();
/// Frames are registered this many at a time, when they are first needed.
const GROUP: usize = 32;
/// Frame 0 holds what is being injected. Receives follow, and then sends.
const RECEIVES: usize = 127;
const FRAMES: usize = 1 + RECEIVES + 1024;

/// Who has a frame.
#[derive(Clone, Copy)]
enum Use {
    Idle,
    Receiving,
    Sending(Sender),
}

/// Where frames lie in the endpoint's memory.
#[derive(Clone, Copy)]
struct Layout {
    base: usize,
    stride: usize,
    prefix: usize,
    size: usize,
}

impl Layout {
    #[inline]
    fn context(&self, frame: usize) -> Context {
        Context(self.base + frame * self.stride)
    }

    /// The start of the prefix, which is what the provider is given.
    #[inline]
    fn buffer(&self, frame: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.context(frame).0 + CONTEXT)
    }

    #[inline]
    fn contents(&self, frame: usize, len: usize) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.buffer(frame).wrapping_add(self.prefix), len)
    }

    #[inline]
    fn frame_of(&self, context: Context) -> Option<usize> {
        let offset = u32::try_from(context.0.wrapping_sub(self.base)).ok()?;
        Some((offset / self.stride as u32) as usize)
    }
}

pub(crate) struct Frames {
    endpoint: Arc<RdmEndpoint>,
    layout: Layout,
    inject_size: usize,
    /// Of the frames that were made ready.
    uses: Vec<Use>,
    /// Of each group of them.
    descriptors: Vec<usize>,
    unposted: Vec<usize>,
    free: Vec<usize>,
}

impl Frames {
    /// Opens an endpoint for frames of up to `size` bytes, in a domain of its own.
    pub(crate) fn open(
        offer: Info,
        size: usize,
        name: Option<&CStr>,
        with_fd: bool,
    ) -> Result<Self, RawError> {
        let sizes = offer.sizes();
        // An odd number of cache lines, so that the frames' first lines spread over the cache.
        let stride = ((CONTEXT + sizes.prefix + size).div_ceil(64) | 1) * 64;
        let memory = Memory::allocate(FRAMES * stride)
            .map_err(|_| RawError::of_call(Call::Endpoint, errno::ENOMEM))?;
        let completions = Self::open_queue(offer, with_fd)?;
        let endpoint = Arc::new(RdmEndpoint::open(completions, name, memory)?);
        let mut frames = Self {
            layout: Layout { base: endpoint.base, stride, prefix: sizes.prefix, size },
            endpoint,
            inject_size: sizes.inject,
            uses: Vec::with_capacity(FRAMES),
            descriptors: Vec::with_capacity(FRAMES / GROUP),
            unposted: (1..=RECEIVES.min(sizes.receive_depth)).collect(),
            free: Vec::with_capacity(FRAMES),
        };
        while frames.uses.len() <= RECEIVES {
            frames.add_group()?;
        }
        frames.post_receives().map(|()| frames)
    }

    /// The first step of `open`, which shows whether the offer works.
    pub(crate) fn open_queue(offer: Info, with_fd: bool) -> Result<Arc<Completions>, RawError> {
        let size = if offer.known().rdm.sizes_own_queue { 0 } else { 2 * FRAMES };
        Completions::open(&Domain::open(Fabric::open(offer)?)?, size, with_fd)
    }

    pub(crate) fn endpoint(&self) -> &Arc<RdmEndpoint> {
        &self.endpoint
    }

    #[cold]
    fn add_group(&mut self) -> Result<(), RawError> {
        let (first, stride) = (self.uses.len(), self.layout.stride);
        if first == FRAMES {
            return Err(RawError::of_call(Call::Send, errno::EAGAIN));
        }
        let range = first * stride..(first + GROUP) * stride;
        self.descriptors.push(self.endpoint.prepare(first / GROUP, range)?);
        self.uses.resize(first + GROUP, Use::Idle);
        self.free.extend((first..first + GROUP).filter(|frame| *frame > RECEIVES));
        Ok(())
    }

    #[inline]
    fn descriptor(&self, frame: usize) -> *mut std::ffi::c_void {
        ptr::with_exposed_provenance_mut(self.descriptors[frame / GROUP])
    }

    #[inline]
    pub(crate) fn is_injected(&self, len: usize) -> bool {
        self.layout.prefix + len <= self.inject_size
    }

    /// Sends the `len` bytes that `fill` writes. `to` is an entry of this endpoint.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        to: fi_addr_t,
        len: usize,
        owner: Sender,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), RawError> {
        assert!(len <= self.layout.size);
        if !self.is_injected(len) {
            let frame = self.take_free()?;
            // SAFETY: the frame is in the endpoint's memory, and the provider does not have it.
            fill(unsafe { &mut *self.layout.contents(frame, len) });
            return self.post_send(frame, to, self.layout.prefix + len, owner);
        }
        // SAFETY: as above.
        fill(unsafe { &mut *self.layout.contents(0, len) });
        let len = self.layout.prefix + len;
        // SAFETY: the endpoint is open, and the provider reads the frame only during the call.
        let returned =
            unsafe { fi_inject(self.endpoint.as_ptr(), self.layout.buffer(0).cast(), len, to) };
        check(Call::Send, returned)
    }

    fn take_free(&mut self) -> Result<usize, RawError> {
        loop {
            match self.free.pop() {
                Some(frame) => return Ok(frame),
                None => self.add_group()?,
            }
        }
    }

    fn post_send(
        &mut self,
        frame: usize,
        to: fi_addr_t,
        len: usize,
        owner: Sender,
    ) -> Result<(), RawError> {
        let (buffer, context) = (self.layout.buffer(frame), self.layout.context(frame).raw());
        // SAFETY: the endpoint is open. The frame and its context are left to the provider until
        // its completion is read.
        let returned = unsafe {
            fi_send(self.endpoint.as_ptr(), buffer.cast(), len, self.descriptor(frame), to, context)
        };
        check(Call::Send, returned).inspect_err(|_| self.free.push(frame))?;
        self.uses[frame] = Use::Sending(owner);
        Ok(())
    }

    /// Gives the provider the frames that were read. Those that it has no room for wait.
    #[inline(never)]
    pub(crate) fn post_receives(&mut self) -> Result<(), RawError> {
        while let Some(&frame) = self.unposted.last() {
            let layout = &self.layout;
            // SAFETY: as in `post_send`.
            let returned = unsafe {
                fi_recv(
                    self.endpoint.as_ptr(),
                    layout.buffer(frame).cast(),
                    layout.prefix + layout.size,
                    self.descriptor(frame),
                    FI_ADDR_UNSPEC,
                    layout.context(frame).raw(),
                )
            };
            match check(Call::Recv, returned) {
                Err(raw) if raw.err == errno::EAGAIN => break,
                posted => posted?,
            }
            self.uses[frame] = Use::Receiving;
            self.unposted.pop();
        }
        Ok(())
    }

    /// Makes progress and reads the queue once. Returns whether it had anything.
    #[inline(always)]
    pub(crate) fn read(&mut self, mut take: impl FnMut(Arrival<'_>)) -> Result<bool, RawError> {
        // Only now, so that an answer to the last message did not wait for it.
        if !self.unposted.is_empty() {
            self.post_receives()?;
        }
        let Self { endpoint, layout, uses, unposted, free, .. } = self;
        endpoint.completions().read(
            #[inline(always)]
            |completion| {
                let (context, outcome) = match completion {
                    RawCompletion::Done { context, len } => (context, Ok(len)),
                    RawCompletion::Failed { context, raw } => (context, Err(raw)),
                    RawCompletion::Notification { .. } => return,
                };
                let Some(frame) = layout.frame_of(context).filter(|frame| *frame < uses.len())
                else {
                    return;
                };
                match std::mem::replace(&mut uses[frame], Use::Idle) {
                    Use::Idle => {}
                    Use::Sending(owner) => {
                        free.push(frame);
                        take(Arrival::Sent(owner, outcome.map(drop)));
                    }
                    Use::Receiving => {
                        unposted.push(frame);
                        let Ok(len) = outcome else { return take(Arrival::Lost) };
                        // What fits the prefix is the provider's own.
                        let len = len.saturating_sub(layout.prefix).min(layout.size);
                        // SAFETY: the provider has given the frame back, and `len` is within it.
                        take(Arrival::Received(unsafe { &*layout.contents(frame, len) }));
                    }
                }
            },
        )
    }
}
