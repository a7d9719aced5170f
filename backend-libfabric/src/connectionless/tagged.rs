//! An endpoint for tagged messages, in a domain of its own.

use std::net::IpAddr;

use evfab_api::provider::connectionless::TaggedEndpoint;
use evfab_api::provider::{Segment, errno};
use evfab_api::{Access, Call, RawError};

use super::plan::{Plan, Watch};
use crate::ffi::TaggedQueues;
use crate::interpose::accepted::Accepted;

pub(crate) struct Tagged {
    watch: Option<Watch>,
    queues: TaggedQueues,
    _accepted: Option<Accepted>,
    name: Vec<u8>,
}

impl Tagged {
    pub(super) fn open(plan: &Plan, ip: Option<IpAddr>) -> Result<Self, RawError> {
        let (queues, _accepted) = plan.with_offer(ip, true, |offer| {
            plan.guarding_ports(|| TaggedQueues::open(offer, plan.sleeper.is_some()))
        })?;
        let name = queues.endpoint().name()?;
        Ok(Self { watch: plan.watch(queues.endpoint().completions())?, queues, _accepted, name })
    }
}

impl TaggedEndpoint for Tagged {
    fn name(&self) -> &[u8] {
        &self.name
    }

    fn insert(&mut self, name: &[u8]) -> Result<u64, RawError> {
        if name.len() != self.name.len() {
            return Err(RawError::of_call(Call::AvInsert, errno::EAFNOSUPPORT));
        }
        self.queues.endpoint().log_errors();
        self.queues.endpoint().insert(name)
    }

    unsafe fn register(
        &mut self,
        region: usize,
        memory: Segment,
        access: Access,
    ) -> Result<usize, RawError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.queues.endpoint().register(region, memory, access) }
    }

    unsafe fn deregister(&mut self, region: usize) -> Result<(), RawError> {
        self.queues.endpoint().deregister(region)
    }

    unsafe fn send(
        &mut self,
        entry: u64,
        message: &[Segment],
        tag: u64,
        context: usize,
    ) -> Result<(), RawError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.queues.post(Some(entry), message, tag, context) }
    }

    unsafe fn receive(
        &mut self,
        space: &[Segment],
        tag: u64,
        context: usize,
    ) -> Result<(), RawError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.queues.post(None, space, tag, context) }
    }

    fn cancel(&mut self, context: usize) {
        self.queues.cancel(context);
    }

    fn read(&mut self, take: impl FnMut(usize, Result<usize, RawError>)) -> Result<bool, RawError> {
        self.queues.read(take)
    }

    fn try_wait(&mut self) -> bool {
        self.watch.is_none() || self.queues.endpoint().completions().try_wait(std::iter::empty())
    }

    fn close(self) -> Result<(), RawError> {
        drop(self.watch);
        self.queues.close()
    }
}
