//! Memory, its registration, and the pieces that operations take.
//!
//! [`Memory`] has one owner and is carved into [`Buffer`]s, which lend `&[u8]`. [`SharedMemory`]
//! may change at any time and is carved into [`Slice`]s, which never do.

#[allow(unsafe_code)]
mod allocation;
#[allow(unsafe_code)]
mod buffer;
mod free_list;
mod parts;
#[allow(unsafe_code)]
mod pool;
mod region;
mod region_trait;
mod remote;
mod remote_list;
mod ring;
mod segment;
#[allow(unsafe_code)]
mod shared;
mod slice;
mod value;
mod view;

pub use allocation::Memory;
pub use buffer::Buffer;
pub use parts::{Part, Parts};
pub use pool::{Pool, ReceivePool};
pub use region::Region;
pub(crate) use region::{Backing, Released, Stamp};
pub use region_trait::MemoryRegion;
pub use remote::RemoteHandle;
pub use ring::Ring;
pub use segment::{RemoteAddress, Segment};
pub use shared::SharedMemory;
pub use slice::Slice;
pub(crate) use value::{Payload, Value};
pub use view::View;

use std::ops::Range;

use crate::error::cause;
use crate::{Error, Step};

bitflags::bitflags! {
    /// What a region may be used for.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// As the source of sends and RMA writes.
        const SEND = 1;
        /// As the destination of receives and RMA reads.
        const RECEIVE = 1 << 1;
        /// By a peer's RMA reads.
        const REMOTE_READ = 1 << 2;
        /// By a peer's RMA writes.
        const REMOTE_WRITE = 1 << 3;
        /// Both local rights.
        const LOCAL = Self::SEND.bits() | Self::RECEIVE.bits();
        /// Both remote rights.
        const REMOTE = Self::REMOTE_READ.bits() | Self::REMOTE_WRITE.bits();
    }
}

impl Access {
    /// Whether any of the rights changes the memory.
    pub fn writes(self) -> bool {
        self.intersects(Self::RECEIVE | Self::REMOTE_WRITE)
    }
}

pub(crate) fn check_range(range: &Range<usize>, size: usize) -> Result<(), Error> {
    if range.start <= range.end && range.end <= size {
        return Ok(());
    }
    Err(cause::OUT_OF_RANGE.at(Step::UseMemory).sizes(size, 0))
}

/// `offset..offset + len`, if that lies within `size` bytes.
fn span(offset: usize, len: usize, size: usize) -> Result<Range<usize>, Error> {
    let range = offset..offset.saturating_add(len);
    check_range(&range, size).map(|()| range)
}
