//! A tagged endpoint, and whose operations it has.
//!
//! Every `unsafe` post here rests on the same facts:
//!
//! 1. The spans are those of an operation that the engine has posted, and that has not completed.
//! 2. It stays in its flow, which neither completes it nor copies into it, until `read` has taken
//!    its context back or the endpoint has closed. A channel that closes earlier closes the endpoint.

use std::collections::BTreeMap;

use slab::Slab;

use crate::provider::connectionless::channels::Channels;
use crate::provider::connectionless::frame::Mark;
use crate::provider::connectionless::progress::DRAINING_READS;
use crate::provider::connectionless::regions::Regions;
use crate::provider::connectionless::user_memory::Spans;
use crate::provider::connectionless::{MAX_TAGGED_OPERATIONS, TaggedEndpoint};
use crate::provider::{Segment, errno};
use crate::{Call, Parts, Queue, RawError};

/// Receives beyond which a channel gets only one at a time. Providers search them in a list.
const SHARED_RECEIVES: usize = 1024;
/// Reads in a row that may find nothing while a cancel is under way. On cxi the adapter does it.
const EMPTY_READS: usize = 1024;
/// What the fabric may hold for receives that no longer exist, before its endpoint is replaced.
const MOST_STRAY_BYTES: usize = 1 << 30;
/// A tag has the number of its series above that of its message.
const NUMBER_BITS: u32 = 16;

/// Whose operation has a context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Owner {
    pub(super) channel: Mark,
    pub(super) queue: Queue,
    /// Of the message, in its series.
    pub(super) number: u64,
    pub(super) is_cancelled: bool,
}

pub(in crate::provider::connectionless) struct Tagged<E> {
    endpoint: E,
    /// By context.
    owners: Slab<Owner>,
    receives: usize,
    entries: BTreeMap<Vec<u8>, u64>,
    /// By region.
    descriptors: BTreeMap<usize, Result<usize, RawError>>,
    last_series: u32,
    /// An operation has failed, which does not mean that the fabric has let go of it.
    failure: Option<RawError>,
    /// Bytes that peers may have sent to receives that were cancelled. The fabric keeps those.
    stray_bytes: usize,
}

fn tag(series: u32, number: u64) -> u64 {
    u64::from(series) << NUMBER_BITS | u64::from(number as u16)
}

impl<E: TaggedEndpoint> Tagged<E> {
    pub(super) fn new(endpoint: E, random: u64) -> Self {
        let (owners, receives, entries, descriptors, stray_bytes) = Default::default();
        let last_series = random as u32;
        Self {
            endpoint,
            owners,
            receives,
            entries,
            descriptors,
            last_series,
            failure: None,
            stray_bytes,
        }
    }

    pub(super) fn name(&self) -> &[u8] {
        self.endpoint.name()
    }

    pub(super) fn new_series(&mut self) -> u32 {
        self.last_series = self.last_series.wrapping_add(1);
        self.last_series
    }

    /// How many peers it would have with this one.
    pub(super) fn peers_with(&self, name: &[u8]) -> usize {
        self.entries.len() + usize::from(!self.entries.contains_key(name))
    }

    pub(super) fn entry_of(&mut self, name: &[u8]) -> Result<u64, RawError> {
        if let Some(entry) = self.entries.get(name) {
            return Ok(*entry);
        }
        let entry = self.endpoint.insert(name)?;
        self.entries.insert(name.to_vec(), entry);
        Ok(entry)
    }

    pub(super) fn has_spare_receives(&self) -> bool {
        self.receives < SHARED_RECEIVES
    }

    /// The segments with this endpoint's descriptors. A region is registered when first used.
    pub(super) fn segments(
        &mut self,
        spans: &Spans,
        regions: &Regions,
    ) -> Result<([Segment; Parts::MAX], usize), RawError> {
        let (mut all, mut count) = ([Segment::EMPTY; Parts::MAX], 0);
        for (segment, region) in spans.with_regions() {
            let descriptor = self.descriptors.entry(region).or_insert_with(|| {
                let unknown = RawError::of_call(Call::MrReg, errno::ENOENT);
                let (memory, access) = regions.get(region).ok_or(unknown)?;
                // SAFETY: the engine keeps a region mapped until `deregister`.
                unsafe { self.endpoint.register(region, memory, access) }
                    .inspect_err(|raw| tracing::info!(%raw, "messages in a region will be copied"))
            });
            all[count] = Segment::new(segment.start, segment.len, (*descriptor)?);
            count += 1;
        }
        Ok((all, count))
    }

    /// # Safety
    ///
    /// As for [`TaggedEndpoint::deregister`].
    pub(in crate::provider::connectionless) unsafe fn deregister(
        &mut self,
        region: usize,
    ) -> Result<(), RawError> {
        match self.descriptors.remove(&region) {
            // SAFETY: the caller's promise is passed on.
            Some(Ok(_)) => unsafe { self.endpoint.deregister(region) },
            _ => Ok(()),
        }
    }

    /// Posts `owner`'s send to `entry`, or its receive, and returns the context.
    pub(super) fn post(
        &mut self,
        owner: Owner,
        (series, entry): (u32, u64),
        spans: &Spans,
        regions: &Regions,
    ) -> Result<usize, RawError> {
        let is_receive = owner.queue == Queue::Receive;
        let held = if is_receive { self.receives } else { self.owners.len() - self.receives };
        if self.failure.is_some() || held == MAX_TAGGED_OPERATIONS / 2 {
            return Err(RawError::of_call(Call::Send, errno::EAGAIN));
        }
        let (segments, count) = self.segments(spans, regions)?;
        let (context, tag) = (self.owners.vacant_key(), tag(series, owner.number));
        // SAFETY: facts 1 and 2. The descriptors are this endpoint's, and the context is vacant.
        unsafe {
            match is_receive {
                true => self.endpoint.receive(&segments[..count], tag, context),
                false => self.endpoint.send(entry, &segments[..count], tag, context),
            }
        }?;
        self.receives += usize::from(is_receive);
        Ok(self.owners.insert(owner))
    }

    /// Counts receives that are about to be cancelled, and returns whether the endpoint may stay.
    pub(super) fn abandon(&mut self, capacity: usize) -> bool {
        self.stray_bytes = self.stray_bytes.saturating_add(capacity);
        self.stray_bytes <= MOST_STRAY_BYTES
    }

    /// Returns whether the fabric gave back all these receives of a channel.
    pub(super) fn cancel_receives(
        &mut self,
        contexts: &[usize],
        channel: Mark,
        channels: &mut Channels,
    ) -> bool {
        let holds = |owners: &Slab<Owner>, context: usize| {
            owners
                .get(context)
                .is_some_and(|it| it.channel == channel && it.queue == Queue::Receive)
        };
        for &context in contexts {
            if holds(&self.owners, context) {
                self.owners[context].is_cancelled = true;
                self.endpoint.cancel(context);
            }
        }
        let mut empty_reads = 0;
        for _ in 0..DRAINING_READS {
            // Only an empty queue shows that no second error follows for one of them.
            match self.read(channels) {
                Ok(true) => {}
                Ok(false) if !contexts.iter().any(|it| holds(&self.owners, *it)) => return true,
                Ok(false) if empty_reads < EMPTY_READS => empty_reads += 1,
                _ => break,
            }
        }
        false
    }

    /// After an error, the endpoint must be closed.
    pub(super) fn read(&mut self, channels: &mut Channels) -> Result<bool, RawError> {
        let found = self.endpoint.read(|context, outcome| {
            let was_cancelled = self.owners.get(context).is_some_and(|it| it.is_cancelled);
            match outcome {
                Err(raw) if !(was_cancelled && raw.err == errno::ECANCELED) => {
                    return self.failure = Some(raw);
                }
                _ => {}
            }
            let Some(owner) = self.owners.try_remove(context) else { return };
            self.receives -= usize::from(owner.queue == Queue::Receive);
            let channel = channels.all.get_mut(owner.channel.index()).and_then(Option::as_mut);
            let Some(channel) = channel.filter(|it| it.mark == owner.channel) else { return };
            match (owner.queue, outcome) {
                (Queue::Send, _) => channel.flow.outgoing.on_sent(owner.number),
                (Queue::Receive, Ok(len)) => channel.flow.incoming.on_received(owner.number, len),
                (Queue::Receive, Err(_)) => {}
            }
            if channel.is_flowing() {
                channel.flow.complete_tagged(&mut channels.done);
                channel.make_due(&mut channels.due);
                // The sender waits to hear of it, and the user may not poll again for long.
                channels.urgent = true;
            }
        });
        self.failure.map_or(found, Err)
    }

    pub(in crate::provider::connectionless) fn try_wait(&mut self) -> bool {
        self.endpoint.try_wait()
    }

    pub(super) fn close(self) -> Result<(), RawError> {
        self.endpoint.close()
    }
}
