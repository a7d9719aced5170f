//! What a publisher and its consumers say to each other, version 1.
//!
//! A worker shares a page of *slots* with each builder. The builder describes a block in a free
//! slot and offers it. The worker takes it, unless the builder revokes it first, and both do that by
//! compare and exchange. The builder leaves a taken block's buffers alone until the worker marks the
//! slot, or closes its socket. The socket carries descriptors, and wakes a side that sleeps.

use std::borrow::Cow;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use evfab_event_builder::Block;
use serde::{Deserialize, Serialize};

use crate::block::Outline;
use crate::page::Page;
use crate::{Error, StoredBlock};

/// Of one name, on one host. Each listens at the first free number.
pub(super) const MOST_BUILDERS: usize = 64;
pub(super) const MOST_SLOTS: usize = 64;

#[derive(Serialize, Deserialize)]
pub(super) enum ToBuilder {
    JoinAsWorker,
    JoinAsMonitor,
    /// A monitor wants one block.
    Sample,
    /// A worker takes no more, and still holds some.
    Leave,
    Wake,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToConsumer {
    /// For a worker it comes with the page.
    Welcome {
        rank: usize,
        slots: Layout,
    },
    /// Comes with the next piece of the builder's memory.
    Memory {
        len: usize,
    },
    /// Comes with a copy of the block that is offered in this slot next. A monitor has no slots.
    Copy {
        slot: usize,
    },
    Refused(String),
    Wake,
    /// The builder has gone in good order.
    End,
}

/// A message, in a piece of the builder's memory.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Span {
    pub(super) memory: usize,
    pub(super) start: usize,
    pub(super) len: usize,
}

/// What a slot holds. `None` is a block that came as a copy.
pub(super) type Descriptor = Option<(Outline, Vec<Span>)>;

/// Flags. A worker that sleeps is woken for any offer, and one that naps only if the builder waits.
pub(super) const WORKER_SLEEPS: usize = 0;
pub(super) const WORKER_NAPS: usize = 8;
pub(super) const BUILDER_WAITS: usize = 64;
const STATES: usize = 128;
const DESCRIPTORS: usize = STATES + 8 * MOST_SLOTS;

/// The low bits of a slot's state. The others count the builder's offers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Free,
    Offered,
    Taken,
    Done,
    Abandoned,
}

impl Phase {
    pub(super) fn of(self, offer: u64) -> u64 {
        offer << 3 | self as u64
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Layout {
    pub(super) count: usize,
    /// Of a descriptor, with the 8 bytes of its length.
    pub(super) size: usize,
}

impl Layout {
    pub(super) fn new(count: usize, sources: usize) -> Self {
        Self { count: count.clamp(1, MOST_SLOTS), size: (80 + 24 * sources).next_multiple_of(64) }
    }

    /// `None` if no builder would choose it.
    pub(super) fn page_len(self) -> Option<usize> {
        let is_sane = self.count <= MOST_SLOTS
            && (8..=4 << 20).contains(&self.size)
            && self.size.is_multiple_of(8);
        is_sane.then(|| DESCRIPTORS + self.count * self.size)
    }
}

#[derive(Debug)]
pub(super) struct Slots {
    pub(super) page: Page,
    pub(super) layout: Layout,
}

impl Slots {
    pub(super) fn is(&self, slot: usize, phase: Phase, offer: u64) -> bool {
        self.page.get(STATES + 8 * slot) == phase.of(offer)
    }

    pub(super) fn set(&self, slot: usize, phase: Phase, offer: u64) {
        self.page.set(STATES + 8 * slot, phase.of(offer));
    }

    /// Takes or revokes an offer, unless the other side was first.
    pub(super) fn claim(&self, slot: usize, phase: Phase, offer: u64) -> bool {
        self.page.replace(STATES + 8 * slot, Phase::Offered.of(offer), phase.of(offer))
    }

    /// The oldest offer, and its slot.
    pub(super) fn first_offer(&self) -> Option<(u64, usize)> {
        let states = (0..self.layout.count).map(|slot| (self.page.get(STATES + 8 * slot), slot));
        states
            .filter(|(state, _)| state & 7 == Phase::Offered as u64)
            .map(|(state, slot)| (state >> 3, slot))
            .min()
    }

    pub(super) fn write(&self, slot: usize, descriptor: &[u8]) -> Result<(), Error> {
        let start = DESCRIPTORS + slot * self.layout.size;
        self.page.set(start, descriptor.len() as u64);
        Ok(self.page.0.write_at(start + 8, descriptor)?)
    }

    pub(super) fn read(&self, slot: usize) -> Option<Descriptor> {
        let start = DESCRIPTORS + slot * self.layout.size;
        let mut bytes = vec![0; self.page.get(start).min(self.layout.size as u64 - 8) as usize];
        self.page.0.read_at(start + 8, &mut bytes).ok()?;
        postcard::from_bytes(&bytes).ok()
    }
}

/// A file in memory: the outline with each message's length, and then the messages.
pub(super) fn write_copy(block: &Block) -> Result<OwnedFd, Error> {
    let write = |outline: &Outline, messages: &[Cow<'_, [u8]>]| {
        let lens: Vec<_> = messages.iter().map(|message| message.len()).collect();
        let start = postcard::to_allocvec(&(outline, lens))
            .map_err(|error| std::io::Error::other(error.to_string()))?;
        let mut file =
            File::from(rustix::fs::memfd_create("evfab", rustix::fs::MemfdFlags::CLOEXEC)?);
        file.write_all(&start)?;
        messages.iter().try_for_each(|message| file.write_all(message))?;
        Ok::<_, std::io::Error>(file.into())
    };
    let (outline, messages) = Outline::of(block);
    write(&outline, &messages).map_err(|error| Error::system("copy a block", error))
}

pub(super) fn read_copy(file: OwnedFd) -> Option<StoredBlock> {
    let file = File::from(file);
    let mut bytes = vec![0; file.metadata().ok()?.len() as usize];
    file.read_exact_at(&mut bytes, 0).ok()?;
    let bytes = Bytes::from(bytes);
    let ((outline, lens), rest) =
        postcard::take_from_bytes::<(Outline, Vec<usize>)>(&bytes).ok()?;
    let mut rest = bytes.slice_ref(rest);
    let take = |len: usize| (len <= rest.len()).then(|| rest.split_to(len));
    let messages: Vec<_> = lens.into_iter().map(take).collect::<Option<_>>()?;
    (messages.len() == outline.shares.len()).then(|| StoredBlock::new(outline, messages))
}
