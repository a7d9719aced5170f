//! Several pieces of memory as one message.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use super::Segment;
use super::{Buffer, Slice, Stamp};

/// Empty lists that a thread keeps for reuse.
const MAX_SPARE_LISTS: usize = 4096;

thread_local! {
    static SPARE_LISTS: RefCell<Vec<Vec<Part>>> = const { RefCell::new(Vec::new()) };
}

/// One piece of an operation's memory.
#[derive(Debug)]
#[non_exhaustive]
pub enum Part {
    /// Private memory.
    Buffer(Buffer),
    /// Shared memory.
    Slice(Slice),
}

impl Part {
    /// The bytes in its contents.
    pub fn len(&self) -> usize {
        self.contents().len
    }

    /// Whether it has no contents.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn stamp(&self) -> &Stamp {
        match self {
            Self::Buffer(buffer) => buffer.stamp(),
            Self::Slice(slice) => slice.stamp(),
        }
    }

    pub(crate) fn contents(&self) -> Segment {
        match self {
            Self::Buffer(buffer) => buffer.contents(),
            Self::Slice(slice) => slice.segment(),
        }
    }

    /// All that a receive may fill.
    pub(crate) fn whole(&self) -> Segment {
        match self {
            Self::Buffer(buffer) => buffer.whole(),
            Self::Slice(slice) => slice.segment(),
        }
    }
}

impl From<Buffer> for Part {
    fn from(buffer: Buffer) -> Self {
        Self::Buffer(buffer)
    }
}

impl From<Slice> for Part {
    fn from(slice: Slice) -> Self {
        Self::Slice(slice)
    }
}

/// The pieces of one message or RMA operation, such as a header and a slice of a ring.
///
/// It derefs to `[Part]`. Each thread recycles the lists, so steady use does not allocate.
#[derive(derive_more::Debug)]
#[doc(alias("iovec", "ibv_sge"))]
pub struct Parts(#[debug("{:?}", **_0)] ManuallyDrop<Vec<Part>>);

impl Parts {
    /// The most parts that any backend takes in one operation.
    pub const MAX: usize = 4;

    /// No parts.
    pub fn new() -> Self {
        let spare = SPARE_LISTS.try_with(|lists| lists.borrow_mut().pop()).ok().flatten();
        Self(ManuallyDrop::new(spare.unwrap_or_else(|| Vec::with_capacity(Self::MAX))))
    }

    /// Adds a part at the end.
    pub fn push(&mut self, part: impl Into<Part>) {
        self.0.push(part.into());
    }

    /// Adds a part at the front, such as a header.
    pub fn push_front(&mut self, part: impl Into<Part>) {
        self.0.insert(0, part.into());
    }

    /// Removes the last part.
    pub fn pop(&mut self) -> Option<Part> {
        self.0.pop()
    }

    /// The bytes in all parts.
    pub fn total_len(&self) -> usize {
        self.iter().map(Part::len).fold(0, usize::saturating_add)
    }

    /// Copies the contents of all parts into one vector.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.total_len());
        for part in self.iter() {
            match part {
                Part::Buffer(buffer) => bytes.extend_from_slice(buffer),
                Part::Slice(slice) => {
                    let start = bytes.len();
                    bytes.resize(start + slice.len(), 0);
                    // The range is the slice's own, so this cannot fail.
                    let _ = slice.read_at(0, &mut bytes[start..]);
                }
            }
        }
        bytes
    }

    /// Cuts the parts to a message of `len` bytes that filled them in order.
    pub(crate) fn set_received(&mut self, mut len: usize) {
        for part in self.iter_mut() {
            let filled = len.min(part.whole().len);
            match part {
                Part::Buffer(buffer) => buffer.set_len(filled),
                Part::Slice(slice) => slice.truncate(filled),
            }
            len -= filled;
        }
    }
}

impl Default for Parts {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Parts {
    /// Does it all in one call, so that the drop of an event stays short.
    #[inline(never)]
    fn drop(&mut self) {
        let mut list = std::mem::take(&mut *self.0);
        list.clear();
        let _ = SPARE_LISTS.try_with(|lists| {
            let mut lists = lists.borrow_mut();
            if lists.len() < MAX_SPARE_LISTS {
                lists.push(list);
            }
        });
    }
}

impl Deref for Parts {
    type Target = [Part];

    fn deref(&self) -> &[Part] {
        &self.0
    }
}

impl DerefMut for Parts {
    fn deref_mut(&mut self) -> &mut [Part] {
        &mut self.0
    }
}

impl From<Buffer> for Parts {
    fn from(buffer: Buffer) -> Self {
        Self::from_iter([buffer])
    }
}

impl From<Slice> for Parts {
    fn from(slice: Slice) -> Self {
        Self::from_iter([slice])
    }
}

impl<P: Into<Part>> FromIterator<P> for Parts {
    fn from_iter<I: IntoIterator<Item = P>>(parts: I) -> Self {
        let mut all = Self::new();
        all.0.extend(parts.into_iter().map(Into::into));
        all
    }
}
