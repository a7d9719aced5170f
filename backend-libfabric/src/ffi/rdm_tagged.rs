//! The calls of a connectionless endpoint that carries tagged messages in the user's memory.

use std::ffi::c_void;
use std::ptr;

use evfab_api::provider::connectionless::MAX_TAGGED_OPERATIONS;
use evfab_api::provider::{Segment, errno};
use evfab_api::{Call, Memory, Parts, RawError};
use libfabric_sys::*;

use super::{Completions, Context, Domain, Fabric, Info, RawCompletion, RdmEndpoint, check};

/// The endpoint's own memory holds one of these for each operation.
const CONTEXT: usize = size_of::<fi_context2>();

pub(crate) struct TaggedQueues {
    endpoint: RdmEndpoint,
    parts: usize,
    longest: usize,
}

impl TaggedQueues {
    /// Opens an endpoint in a domain of its own. rxm leaves the keys of unfinished messages in its
    /// domain, so no later endpoint may share that.
    pub(crate) fn open(offer: Info, with_fd: bool) -> Result<Self, RawError> {
        let sizes = offer.sizes();
        // A prefix would have to lie in the user's memory.
        if sizes.prefix > 0 {
            return Err(RawError::of_call(Call::Endpoint, errno::ENOSYS));
        }
        let memory = Memory::allocate(MAX_TAGGED_OPERATIONS * CONTEXT)
            .map_err(|_| RawError::of_call(Call::Endpoint, errno::ENOMEM))?;
        let size = if offer.known().rdm.sizes_own_queue { 0 } else { MAX_TAGGED_OPERATIONS };
        let completions = Completions::open(&Domain::open(Fabric::open(offer)?)?, size, with_fd)?;
        let endpoint = RdmEndpoint::open(completions, None, memory)?;
        Ok(Self { endpoint, parts: sizes.parts.min(Parts::MAX), longest: sizes.message })
    }

    pub(crate) fn endpoint(&self) -> &RdmEndpoint {
        &self.endpoint
    }

    fn context(&self, number: usize) -> *mut c_void {
        assert!(number < MAX_TAGGED_OPERATIONS);
        Context(self.endpoint.base + number * CONTEXT).raw()
    }

    /// Posts a send to an entry of the address vector, or else a receive.
    ///
    /// # Safety
    ///
    /// As for `TaggedEndpoint::send` and `receive`.
    pub(crate) unsafe fn post(
        &mut self,
        to: Option<fi_addr_t>,
        segments: &[Segment],
        tag: u64,
        context: usize,
    ) -> Result<(), RawError> {
        let call = if to.is_some() { Call::Send } else { Call::Recv };
        let is_too_long =
            to.is_some() && segments.iter().map(|it| it.len).sum::<usize>() > self.longest;
        if segments.len() > self.parts || is_too_long {
            return Err(RawError::of_call(call, errno::EMSGSIZE));
        }
        let mut vectors = [iovec { iov_base: ptr::null_mut(), iov_len: 0 }; Parts::MAX];
        let mut descriptors = [ptr::null_mut(); Parts::MAX];
        for (place, segment) in segments.iter().enumerate() {
            vectors[place] = iovec { iov_base: segment.start.cast(), iov_len: segment.len };
            descriptors[place] = ptr::with_exposed_provenance_mut(segment.descriptor);
        }
        let message = fi_msg_tagged {
            msg_iov: vectors.as_ptr(),
            desc: descriptors.as_mut_ptr(),
            iov_count: segments.len(),
            addr: to.unwrap_or(FI_ADDR_UNSPEC),
            tag,
            context: self.context(context),
            ..Default::default()
        };
        let endpoint = self.endpoint.as_ptr();
        // SAFETY: the endpoint is open, and copies the description. The caller vouches for the rest.
        check(call, unsafe {
            match to {
                Some(_) => fi_tsendmsg(endpoint, &message, FI_COMPLETION),
                None => fi_trecvmsg(endpoint, &message, FI_COMPLETION),
            }
        })
    }

    pub(crate) fn cancel(&mut self, context: usize) {
        let Some(_pass) = crate::process::exit::enter() else { return };
        // SAFETY: the endpoint is open, and the context is one of its own.
        unsafe { fi_cancel(self.endpoint.as_ptr(), self.context(context)) };
    }

    /// Makes progress and reads the queue once. Returns whether it had anything.
    pub(crate) fn read(
        &mut self,
        mut take: impl FnMut(usize, Result<usize, RawError>),
    ) -> Result<bool, RawError> {
        self.endpoint.completions().read(|completion| {
            let (context, outcome) = match completion {
                RawCompletion::Done { context, len } => (context, Ok(len)),
                RawCompletion::Failed { context, raw } => (context, Err(raw)),
                RawCompletion::Notification { .. } => return,
            };
            let offset = context.0.wrapping_sub(self.endpoint.base);
            if offset < MAX_TAGGED_OPERATIONS * CONTEXT {
                take(offset / CONTEXT, outcome);
            }
        })
    }

    pub(crate) fn close(self) -> Result<(), RawError> {
        self.endpoint.close()
    }
}
