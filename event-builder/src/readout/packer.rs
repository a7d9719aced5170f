//! What a source writes its fragments into.

use std::ops::Range;
use std::task::Waker;

use evfab_api::{Buffer, Part, Parts, Refused, Time};

use super::Supply;
use crate::builder::Cover;
use crate::layout::{EVENT_ID_LIMIT, Layout};
use crate::{BoxError, Cause, FragmentHeader, Stats};

/// Why a [`Packer`] did not take something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PackError {
    /// The packer wants no more now, or the id lies beyond its block. Offer it in a later call.
    #[error(
        "the block is full, or the id lies beyond it; keep the fragment, and return Supply::More"
    )]
    Full,
    /// A payload or a packed block is over its limit.
    #[error("{len} bytes are over the limit of {limit}; raise Config::max_fragment_size")]
    TooLong {
        /// Its length.
        len: usize,
        /// The most that fits.
        limit: usize,
    },
    /// Attached memory came after other fragments, or in too many parts, or has fewer ids than
    /// fragments.
    #[error(
        "attached memory goes into an empty packer, with an id for each fragment, in at most 3 \
         parts, or 2 for a payload"
    )]
    Misplaced,
    /// The id has been passed: ids must ascend, and the run may have gone on without this source.
    /// Drop the fragment. It is counted as lost.
    #[error("id {id} comes too late, as the next is {next}")]
    Late {
        /// The fragment's id.
        id: u64,
        /// The lowest that the packer takes.
        next: u64,
    },
    /// Ids are below 2⁶².
    #[error("id {0} is not below 2^62")]
    IdTooHigh(u64),
}

/// What stays the same for all packers of a node.
#[derive(Clone, Debug)]
pub(super) struct Setting {
    pub(super) layout: Layout,
    pub(super) rank: usize,
    /// The longest fragment.
    pub(super) longest: usize,
    pub(super) waker: Waker,
}

/// Collects this node's fragments for one message, in the memory that is then sent.
#[derive(Debug)]
pub struct Packer {
    setting: Setting,
    buffer: Buffer,
    content: Content,
    /// The ids that the message may cover.
    pub(super) room: Range<u64>,
    wire_offset: u64,
    /// In this call, the source may supply the ids below this.
    end: u64,
    next: u64,
    pub(super) count: u64,
    wanted: u64,
    /// The id of the first fragment, once the counts have it.
    pub(super) first: Option<u64>,
    /// What the counts lack: ids with their fragments, then all from `counted` to `next`.
    uncounted: Vec<(Range<u64>, u64)>,
    counted: u64,
    late: Vec<(Range<u64>, u64)>,
    pub(super) has_skipped: bool,
    pub(super) failure: Option<Cause>,
    is_stopping: bool,
    now: Time,
}

#[derive(Debug)]
enum Content {
    Pushed,
    Attached(Parts),
    /// The buffer has its header.
    AttachedPayload(Parts),
}

impl Packer {
    pub(super) fn new(setting: Setting, room: Range<u64>, buffer: Buffer) -> Self {
        Self {
            wire_offset: setting.layout.wire_offset(room.start),
            setting,
            buffer,
            content: Content::Pushed,
            end: room.start,
            next: room.start,
            counted: room.start,
            room,
            count: 0,
            wanted: 0,
            first: None,
            uncounted: Vec::new(),
            late: Vec::new(),
            has_skipped: false,
            failure: None,
            is_stopping: false,
            now: Time::ZERO,
        }
    }

    /// This node's rank.
    pub fn rank(&self) -> usize {
        self.setting.rank
    }

    /// The lowest id that it takes, which is also the id that [`push`](Self::push) gives.
    #[inline]
    pub fn next_event(&self) -> u64 {
        self.next
    }

    /// The ids that it takes now. They lie in one block.
    pub fn ids(&self) -> Range<u64> {
        self.next..self.end.max(self.next)
    }

    /// How many more fragments it takes now.
    #[inline]
    pub fn wanted(&self) -> u64 {
        self.wanted
    }

    /// Whether it takes no more now.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.wanted == 0
    }

    /// Whether it has no fragment yet, so that memory can be attached.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The longest payload of a fragment.
    #[inline]
    pub fn max_payload(&self) -> usize {
        self.setting.longest - FragmentHeader::SIZE
    }

    /// Whether the run has checksums on.
    pub fn has_checksums(&self) -> bool {
        self.setting.layout.checksums
    }

    /// Whether the run is stopping, and the ids that it takes are ones that another source has read.
    pub fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    /// The time on the transport's clock.
    pub fn now(&self) -> Time {
        self.now
    }

    /// Has the source asked again, from any thread.
    pub fn waker(&self) -> &Waker {
        &self.setting.waker
    }

    /// Says that the source has no fragment below `id`, however far on that is. A sparse source
    /// does so whenever it can, since builders wait for its word on each id.
    #[inline]
    pub fn skip_to(&mut self, id: u64) {
        if id > self.next {
            self.move_to(id.min(EVENT_ID_LIMIT));
            self.has_skipped = true;
        }
    }

    /// Copies in the payload of the [next](Self::next_event) id.
    #[inline]
    pub fn push(&mut self, payload: &[u8]) -> Result<(), PackError> {
        self.push_with(payload.len(), |space| space.copy_from_slice(payload))
    }

    /// Like [`push`](Self::push), but `fill` writes the `len` bytes in place, over old contents.
    #[inline]
    pub fn push_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<(), PackError> {
        self.check_payload(len)?;
        let start = self.buffer.len();
        self.buffer.set_len(start + FragmentHeader::SIZE + len);
        let (header, payload) = self.buffer[start..].split_at_mut(FragmentHeader::SIZE);
        fill(payload);
        let (id, Setting { rank, layout, .. }) = (self.next - self.wire_offset, &self.setting);
        header
            .copy_from_slice(&FragmentHeader::new(id, *rank, payload, layout.checksums).to_bytes());
        (self.next, self.count, self.wanted) = (self.next + 1, self.count + 1, self.wanted - 1);
        Ok(())
    }

    /// Copies in the payload of `id`, and says that the source has no fragment before it.
    ///
    /// # Errors
    ///
    /// After [`PackError::Full`], keep the fragment and return [`Supply::More`]. After
    /// [`PackError::Late`], drop it.
    #[inline]
    pub fn push_at(&mut self, id: u64, payload: &[u8]) -> Result<(), PackError> {
        self.go_to(id..id.saturating_add(1), 1)?;
        self.push(payload)
    }

    /// Takes the [`wanted`](Self::wanted) fragments at once, with consecutive ids and already packed
    /// with their headers. It sends them from where they are: for instance from a
    /// [`Ring`](evfab_api::Ring) that a card fills. They must be registered with the node's
    /// transport.
    pub fn attach(&mut self, fragments: impl Into<Parts>) -> Result<(), Refused<Parts, PackError>> {
        self.attach_at(self.next..self.next + self.wanted, self.wanted, fragments)
    }

    /// Like [`attach`](Self::attach), for any `count` of fragments up to [`wanted`](Self::wanted).
    /// `ids` goes from the first one's id to the id after the last, and must end within
    /// [`ids`](Self::ids).
    pub fn attach_at(
        &mut self,
        ids: Range<u64>,
        count: u64,
        fragments: impl Into<Parts>,
    ) -> Result<(), Refused<Parts, PackError>> {
        let fragments = fragments.into();
        let (len, limit) = (fragments.total_len(), self.buffer.capacity());
        let is_counted = (1..=ids.end.saturating_sub(ids.start)).contains(&count);
        let checked = if self.is_full() {
            Err(PackError::Full)
        } else if !self.is_empty() || fragments.len() >= Parts::MAX || !is_counted {
            Err(PackError::Misplaced)
        } else if len > limit {
            Err(PackError::TooLong { len, limit })
        } else {
            self.go_to(ids.clone(), count)
        };
        let fits = ids.end <= self.end && count <= self.wanted;
        if let Err(error) = checked.and(if fits { Ok(()) } else { Err(PackError::Full) }) {
            return Err(Refused::new(fragments, error));
        }
        self.has_skipped |= count < ids.end - ids.start;
        self.uncounted.push((ids.clone(), count));
        (self.next, self.counted, self.count, self.wanted) = (ids.end, ids.end, count, 0);
        self.content = Content::Attached(fragments);
        Ok(())
    }

    /// Sends the payload of `id` from where it is, behind a header that the packer writes. It is a
    /// message of its own, so this suits large fragments. With checksums, the payload is read once.
    pub fn attach_payload(
        &mut self,
        id: u64,
        payload: impl Into<Parts>,
    ) -> Result<(), Refused<Parts, PackError>> {
        let payload = payload.into();
        let len = payload.total_len();
        let checked = if (!self.is_empty() && !self.is_full()) || payload.len() + 2 > Parts::MAX {
            Err(PackError::Misplaced)
        } else {
            self.go_to(id..id.saturating_add(1), 1).and_then(|()| self.check_payload(len))
        };
        if let Err(error) = checked {
            return Err(Refused::new(payload, error));
        }
        let mut header = FragmentHeader::new(id - self.wire_offset, self.rank(), &[], false);
        header.len += len as u64;
        header.checksum = if self.has_checksums() { checksum(&payload) } else { 0 };
        self.buffer.set_len(FragmentHeader::SIZE);
        self.buffer.copy_from_slice(&header.to_bytes());
        (self.next, self.count, self.wanted) = (id + 1, 1, 0);
        self.content = Content::AttachedPayload(payload);
        Ok(())
    }

    /// Ends the source with an error; return the result from `fill`. What it has supplied is still
    /// built. The node leaves the run, which ends there with [`Error::Source`](crate::Error::Source).
    pub fn fail(&mut self, error: impl Into<BoxError>) -> Supply {
        self.failure = Some(Cause::new(error));
        Supply::End
    }

    #[inline]
    fn check_payload(&self, len: usize) -> Result<(), PackError> {
        if self.is_full() {
            Err(PackError::Full)
        } else if len > self.max_payload() {
            Err(PackError::TooLong { len, limit: self.max_payload() })
        } else {
            Ok(())
        }
    }

    /// Skips to the first of `count` fragments, or counts them as late.
    #[inline]
    fn go_to(&mut self, ids: Range<u64>, count: u64) -> Result<(), PackError> {
        if ids.start >= EVENT_ID_LIMIT {
            return Err(PackError::IdTooHigh(ids.start));
        }
        if ids.start < self.next {
            let error = PackError::Late { id: ids.start, next: self.next };
            self.late.push((ids, count));
            return Err(error);
        }
        self.skip_to(ids.start);
        Ok(())
    }

    fn move_to(&mut self, id: u64) {
        if self.next > self.counted {
            self.uncounted.push((self.counted..self.next, self.next - self.counted));
        }
        (self.next, self.counted) = (id, id);
        self.wanted = self.wanted.min(self.end.saturating_sub(id));
    }

    /// Gets ready for a call of the source, which may supply the ids below `end`.
    pub(super) fn open(&mut self, end: u64, is_stopping: bool, now: Time) {
        (self.end, self.is_stopping, self.now) = (end.min(self.room.end), is_stopping, now);
        let places = self.setting.layout.block_events - self.count;
        self.wanted = self.end.saturating_sub(self.next).min(places);
    }

    /// Adds what the source supplied in that call to the counts.
    pub(super) fn count_into(&mut self, stats: &mut Stats) {
        let last =
            (self.next > self.counted).then(|| (self.counted..self.next, self.next - self.counted));
        self.counted = self.next;
        for (ids, count) in self.uncounted.drain(..).chain(last) {
            self.first.get_or_insert(ids.start);
            stats.on_read(ids, count);
        }
        for (ids, count) in self.late.drain(..) {
            stats.losses.late += count;
            stats.on_read(ids, count);
        }
    }

    /// Whether the message can take no more, whatever the end of the run.
    pub(super) fn is_complete(&self) -> bool {
        self.is_attached()
            || self.next >= self.room.end
            || self.count == self.setting.layout.block_events
    }

    pub(super) fn is_attached(&self) -> bool {
        !matches!(self.content, Content::Pushed)
    }

    pub(super) fn into_message(self) -> (Cover, Parts) {
        let cover = Cover { ids: self.room.start..self.next.min(self.room.end), count: self.count };
        match self.content {
            Content::Pushed => (cover, self.buffer.into()),
            Content::Attached(fragments) => (cover, fragments),
            Content::AttachedPayload(mut payload) => {
                payload.push_front(self.buffer);
                (cover, payload)
            }
        }
    }
}

fn checksum(payload: &Parts) -> u32 {
    let (mut hasher, mut chunk) = (crc32fast::Hasher::new(), [0; 4096]);
    for part in payload.iter() {
        match part {
            Part::Buffer(buffer) => hasher.update(buffer),
            // Shared memory lends no `&[u8]`.
            Part::Slice(slice) => {
                for start in (0..slice.len()).step_by(chunk.len()) {
                    let len = chunk.len().min(slice.len() - start);
                    // The range is the slice's own, so this cannot fail.
                    let _ = slice.read_at(start, &mut chunk[..len]);
                    hasher.update(&chunk[..len]);
                }
            }
            _ => {}
        }
    }
    hasher.finalize()
}
