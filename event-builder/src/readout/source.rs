//! Where fragments come from, and how they are packed.

use std::task::Waker;

use evfab_api::{Buffer, Parts, Refused, Time};

use crate::FragmentHeader;
use crate::fragment::Layout;

/// Supplies one node's fragments, in the order of their events.
///
/// The packer says which event it wants. After a failure that can be further on than the last
/// one supplied: drop what lies between.
pub trait Source {
    /// Adds fragments until the packer [is full](Packer::is_full) or none is ready. Must not block.
    fn fill(&mut self, packer: &mut Packer) -> Supply;

    /// Whether it could supply an event again after its node restarts, as a file or a generator
    /// can. That is the default, and a restarted node then skips all that it may have sent. A
    /// live detector says `false`, and rejoins without that gap.
    fn can_replay(&self) -> bool {
        true
    }
}

impl<F: FnMut(&mut Packer) -> Supply> Source for F {
    fn fill(&mut self, packer: &mut Packer) -> Supply {
        self(packer)
    }
}

/// When a [`Source`] has more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Supply {
    /// At once.
    More,
    /// At this time, or when it uses the [waker](Packer::waker); [`Time::NEVER`] for only then.
    At(Time),
    /// Its next event is this later one. The packer goes on at the first block that starts there
    /// or after.
    JumpTo(u64),
    /// Never. The node goes on building the events of the other sources.
    End,
}

/// Why a [`Packer`] did not take something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PackError {
    /// The packer wants no more events now.
    #[error("the block is full")]
    Full,
    /// A payload or a packed block is over its limit.
    #[error("{len} bytes are over the limit of {limit}; raise Config::max_fragment_size")]
    TooLong {
        /// Its length.
        len: usize,
        /// The most that fits.
        limit: usize,
    },
    /// A packed block came after single fragments, or in too many parts.
    #[error("a packed block goes into an empty packer, in at most 3 parts")]
    Misplaced,
}

/// Collects this node's fragments of one block of events, in the memory that is then sent.
#[derive(Debug)]
pub struct Packer {
    layout: Layout,
    rank: usize,
    pub(super) block: u64,
    buffer: Buffer,
    attached: Option<Parts>,
    first_event: u64,
    first_id_on_wire: u64,
    pub(super) count: u64,
    wanted: u64,
    now: Time,
    waker: Waker,
}

impl Packer {
    pub(super) fn new(
        layout: Layout,
        rank: usize,
        block: u64,
        buffer: Buffer,
        waker: Waker,
    ) -> Self {
        Self {
            first_event: layout.first_event(block),
            first_id_on_wire: layout.first_id_on_wire(block),
            layout,
            rank,
            block,
            buffer,
            attached: None,
            count: 0,
            wanted: 0,
            now: Time::ZERO,
            waker,
        }
    }

    /// This node's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The event whose fragment it wants next.
    #[inline]
    pub fn next_event(&self) -> u64 {
        self.first_event + self.count
    }

    /// How many more fragments it wants now.
    #[inline]
    pub fn wanted(&self) -> u64 {
        self.wanted
    }

    /// Whether it wants no more now.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.wanted == 0
    }

    /// The longest payload of a fragment.
    #[inline]
    pub fn max_payload(&self) -> usize {
        self.layout.max_fragment_size - FragmentHeader::SIZE
    }

    /// Whether the run has checksums on.
    pub fn has_checksums(&self) -> bool {
        self.layout.checksums
    }

    /// The time on the transport's clock.
    pub fn now(&self) -> Time {
        self.now
    }

    /// Has the source asked again, from any thread.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Copies in the payload of the next event. Push an empty one for an event without data.
    #[inline]
    pub fn push(&mut self, payload: &[u8]) -> Result<(), PackError> {
        self.push_with(payload.len(), |space| space.copy_from_slice(payload))
    }

    /// Like [`push`](Self::push), but `fill` writes the `len` bytes in place, over old contents.
    #[inline]
    pub fn push_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<(), PackError> {
        if self.is_full() {
            return Err(PackError::Full);
        }
        if len > self.max_payload() {
            return Err(PackError::TooLong { len, limit: self.max_payload() });
        }
        let start = self.buffer.len();
        self.buffer.set_len(start + FragmentHeader::SIZE + len);
        let (header, payload) = self.buffer[start..].split_at_mut(FragmentHeader::SIZE);
        fill(payload);
        let id = self.first_id_on_wire + self.count;
        header.copy_from_slice(
            &FragmentHeader::new(id, self.rank, payload, self.layout.checksums).to_bytes(),
        );
        (self.count, self.wanted) = (self.count + 1, self.wanted - 1);
        Ok(())
    }

    /// Takes the [`wanted`](Self::wanted) fragments of a block at once, already packed with their
    /// headers, and sends them from where they are: for instance from a
    /// [`Ring`](evfab_api::Ring) that a card fills. They must be registered with the node's
    /// transport.
    pub fn attach(&mut self, fragments: impl Into<Parts>) -> Result<(), Refused<Parts, PackError>> {
        let fragments = fragments.into();
        let (len, limit) = (fragments.total_len(), self.buffer.capacity());
        if self.is_full() {
            return Err(Refused::new(fragments, PackError::Full));
        }
        if self.count > 0 || fragments.len() >= Parts::MAX {
            return Err(Refused::new(fragments, PackError::Misplaced));
        }
        if len > limit {
            return Err(Refused::new(fragments, PackError::TooLong { len, limit }));
        }
        (self.attached, self.count, self.wanted) = (Some(fragments), self.wanted, 0);
        Ok(())
    }

    /// Gets ready for a call of the source, which may supply the events below `end`.
    pub(super) fn open(&mut self, end: u64, now: Time) {
        let end = end.min(self.layout.events(self.block).end);
        self.wanted = end.saturating_sub(self.next_event());
        self.now = now;
    }

    /// Whether the block can take no more, whatever the end of the run.
    pub(super) fn is_complete(&self) -> bool {
        self.attached.is_some() || self.next_event() >= self.layout.events(self.block).end
    }

    pub(super) fn into_message(self) -> Parts {
        self.attached.unwrap_or_else(|| self.buffer.into())
    }
}
