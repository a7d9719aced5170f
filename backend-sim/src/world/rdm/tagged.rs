//! Large messages: tagged ones between hosts, and pulls within one.
//!
//! A tagged message takes its receive first, which then cannot be cancelled, and brings its bytes
//! later. If either end has gone by then, the other's operation never completes.
//!
//! Every `unsafe` call here rests on the same facts:
//!
//! 1. A send's memory is valid while its endpoint is open, until `on_payload` completes it.
//! 2. A receive's is valid while it is in its endpoint's `receives`, which it leaves to succeed or
//!    to be cancelled.
//! 3. A peer's ranges are read only under its lease, and only within its host's regions.

use std::collections::BTreeMap;

use evfab_api::provider::{Segment, errno};
use evfab_api::{Call, RawError, Time};
use rand::Rng;

use super::{RdmCompletion, RdmPacket, TaggedSend, host_of};
use crate::dma::Spans;
use crate::world::World;

struct Receive {
    space: Spans,
    context: usize,
    /// The endpoint whose message has taken it.
    taken_by: Option<u64>,
}

#[derive(Default)]
pub(super) struct TaggedState {
    /// By tag.
    receives: BTreeMap<u64, Receive>,
    /// The regions of each operation in flight, by context.
    in_flight: BTreeMap<usize, Vec<usize>>,
    /// The bytes that each region pins.
    regions: BTreeMap<usize, u64>,
}

impl World {
    fn tagged(&mut self, endpoint: u64) -> Option<&mut TaggedState> {
        self.rdm.endpoints.get_mut(&endpoint)?.tagged.as_mut()
    }

    /// The descriptor is the region's number.
    pub(crate) fn register_tagged(
        &mut self,
        endpoint: u64,
        region: usize,
        len: usize,
    ) -> Result<usize, RawError> {
        let host = host_of(self.rdm_endpoint(endpoint, Call::MrReg)?.address);
        let limit = self.hosts[host].memlock;
        let fits = |it: &&mut TaggedState| it.regions.values().sum::<u64>() + len as u64 <= limit;
        let tagged = self.tagged(endpoint).filter(fits);
        tagged
            .ok_or(RawError::of_call(Call::MrReg, errno::ENOMEM))?
            .regions
            .insert(region, len as u64);
        Ok(region)
    }

    pub(crate) fn deregister_tagged(&mut self, endpoint: u64, region: usize) {
        let Some(tagged) = self.tagged(endpoint) else { return };
        let is_used = tagged.in_flight.values().flatten().any(|used| *used == region);
        let is_fine = !is_used || std::thread::panicking();
        assert!(is_fine, "a region was deregistered while the fabric had a buffer of it");
        tagged.regions.remove(&region);
    }

    fn begin_tagged(&mut self, endpoint: u64, segments: &[Segment], context: usize) {
        let Some(tagged) = self.tagged(endpoint) else { return };
        let regions: Vec<_> = segments.iter().map(|segment| segment.descriptor).collect();
        let are_known = regions.iter().all(|region| tagged.regions.contains_key(region));
        let is_new = tagged.in_flight.insert(context, regions).is_none();
        assert!(are_known && is_new, "a tagged operation has a wrong descriptor or context");
    }

    /// The completion of this context has been read.
    pub(crate) fn end_tagged(&mut self, endpoint: u64, context: usize) {
        self.tagged(endpoint).into_iter().for_each(|it| _ = it.in_flight.remove(&context));
    }

    /// # Safety
    ///
    /// As for `TaggedEndpoint::send`.
    pub(crate) unsafe fn send_tagged(
        &mut self,
        (from, to): (u64, u64),
        message: &[Segment],
        tag: u64,
        context: usize,
    ) -> Result<(), RawError> {
        let spans = Spans::new(message).ok_or(RawError::of_call(Call::Send, errno::EMSGSIZE))?;
        let hosts = self.admit_rdm(from, to)?;
        self.begin_tagged(from, message, context);
        let send = TaggedSend { from, to, tag, context };
        let head = self.send_rdm(hosts, RdmPacket::Tag(send), Time::ZERO);
        self.send_rdm(hosts, RdmPacket::Payload(send, spans), head);
        Ok(())
    }

    /// # Safety
    ///
    /// As for `TaggedEndpoint::receive`.
    pub(crate) unsafe fn receive_tagged(
        &mut self,
        endpoint: u64,
        segments: &[Segment],
        tag: u64,
        context: usize,
    ) -> Result<(), RawError> {
        let space = Spans::new(segments).ok_or(RawError::of_call(Call::Recv, errno::EMSGSIZE))?;
        let host = host_of(self.rdm_endpoint(endpoint, Call::Recv)?.address);
        self.pass_post(host, Call::Recv)?;
        self.begin_tagged(endpoint, segments, context);
        let receive = Receive { space, context, taken_by: None };
        let earlier = self.tagged(endpoint).and_then(|it| it.receives.insert(tag, receive));
        assert!(earlier.is_none(), "two receives have one tag");
        Ok(())
    }

    pub(crate) fn cancel_tagged(&mut self, endpoint: u64, context: usize) {
        let Some(tagged) = self.tagged(endpoint) else { return };
        let is_it = |_: &u64, it: &mut Receive| it.context == context && it.taken_by.is_none();
        if tagged.receives.extract_if(.., is_it).next().is_some() {
            let cancelled = Err(RawError::new(errno::ECANCELED, 0));
            self.enqueue_rdm(endpoint, RdmCompletion::Tagged(context, cancelled));
        }
    }

    /// A fabric may write to a receive for as long as it has it, which shows one that went back early.
    pub(crate) fn spoil_receives(&mut self, endpoint: u64) {
        let is_harsh = self.rdm.is_harsh;
        let Some(tagged) = self.tagged(endpoint).filter(|_| is_harsh) else { return };
        for receive in tagged.receives.values() {
            // SAFETY: fact 2.
            unsafe { Spans::of(&mut vec![0xee]).copy_to(&receive.space, 0..1) };
        }
    }

    fn receive_for(&mut self, send: TaggedSend) -> Option<(u64, &mut Receive)> {
        let receiver = *self.rdm.addresses.get(&send.to)?;
        Some((receiver, self.tagged(receiver)?.receives.get_mut(&send.tag)?))
    }

    pub(super) fn on_tag(&mut self, send: TaggedSend) {
        if let Some((_, receive)) = self.receive_for(send) {
            receive.taken_by.get_or_insert(send.from);
        }
    }

    pub(super) fn on_payload(&mut self, send: TaggedSend, data: Spans) {
        let Some(sender) = self.rdm.endpoints.get(&send.from) else { return };
        let path = [sender.address, send.to].map(|address| self.packet_size(host_of(address)));
        let (len, is_dropped) = (data.len(), data.len().min(path[0]) > path[1]);
        let receive = self.receive_for(send).filter(|(_, it)| it.taken_by == Some(send.from));
        let Some((receiver, &mut Receive { space, context, .. })) = receive.filter(|_| !is_dropped)
        else {
            // Some providers notice, and some do not.
            if !is_dropped && self.random.random() {
                let cancelled = Err(RawError::new(errno::ECANCELED, 0));
                self.enqueue_rdm(send.from, RdmCompletion::Tagged(send.context, cancelled));
            }
            return;
        };
        assert!(len <= space.len(), "a tagged message is longer than its receive");
        // SAFETY: facts 1 and 2.
        unsafe { data.copy_to(&space, 0..len) };
        let received =
            |outcome: Result<_, _>| RdmCompletion::Tagged(context, outcome.map(|()| len));
        // As on efa and rxm, a receive that has failed may still be written to.
        if self.complete_rdm(receiver, received) {
            self.tagged(receiver).into_iter().for_each(|it| _ = it.receives.remove(&send.tag));
        }
        self.complete_rdm(send.from, |sent| RdmCompletion::Tagged(send.context, sent.map(|()| 0)));
    }

    pub(crate) fn begin_lease(&mut self, host: usize) -> u64 {
        let lease = self.next_serial();
        self.rdm.leases.insert(lease, host);
        lease
    }

    pub(crate) fn end_lease(&mut self, lease: u64) {
        self.rdm.leases.remove(&lease);
    }

    pub(crate) fn can_pull(&self, host: usize, lease: u64) -> bool {
        self.rdm.leases.get(&lease) == Some(&host) && self.hosts[host].downs == 0
    }

    /// # Safety
    ///
    /// As for `PeerMemory::pull`.
    pub(crate) unsafe fn pull(
        &self,
        (host, lease): (usize, u64),
        ranges: impl Iterator<Item = (usize, usize)>,
        space: impl Iterator<Item = Segment>,
    ) -> bool {
        let mut all = Vec::new();
        for (start, len) in ranges {
            let found = self.registered_on(host, start, len).filter(|_| self.can_pull(host, lease));
            let (Some(spans), mut bytes) = (found, Vec::new()) else { return false };
            // SAFETY: fact 3.
            unsafe { spans.copy_into(&mut bytes) };
            all.append(&mut bytes);
        }
        let mut rest = &mut all[..];
        for segment in space {
            let Some(piece) = rest.split_off_mut(..segment.len) else { return false };
            let from = Spans::new(&[Segment::new(piece.as_mut_ptr(), piece.len(), 0)]);
            let Some((from, to)) = from.zip(Spans::new(&[segment])) else { return false };
            // SAFETY: `piece` is ours, and the caller vouches for the segment.
            unsafe { from.copy_to(&to, 0..segment.len) };
        }
        self.can_pull(host, lease)
    }
}
