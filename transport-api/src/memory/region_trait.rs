//! The trait of registered memory.

use std::fmt::Debug;
use std::ops::Range;

use super::{Access, Buffer, Pool, Region, RemoteHandle, Slice};
use crate::Error;

/// Registered memory, usable on all channels of its transport.
///
/// A region of [`Memory`](super::Memory) gives buffers and pools. A region of [`SharedMemory`](super::SharedMemory) gives slices and a
/// remote handle. The registration lasts until the region and all that it gave are dropped.
#[doc(alias("fid_mr", "ibv_mr"))]
pub trait MemoryRegion: Debug + 'static {
    /// The size in bytes.
    fn size(&self) -> usize;

    /// The rights that it was registered with.
    fn access(&self) -> Access;

    /// Cuts `range` into as many buffers of `buffer_size` bytes as fit. Refused if the range
    /// overlaps a live pool or buffer.
    fn pool(&self, range: Range<usize>, buffer_size: usize) -> Result<Pool, Error>;

    /// One buffer that covers `range`, with the bytes that are there as its contents.
    fn buffer(&self, range: Range<usize>) -> Result<Buffer, Error>;

    /// A piece of shared memory to send from or receive into. Slices may overlap.
    fn slice(&self, range: Range<usize>) -> Result<Slice, Error>;

    /// What a peer needs to read or write the region. Needs a remote right.
    fn remote_handle(&self) -> Result<RemoteHandle, Error>;

    /// Gives up this handle, and asks for a `Deregistered` event with `context`. The event comes
    /// once everything carved from the region is dropped and no RMA on it is under way.
    fn deregister(&mut self, context: u64);

    /// The same registration, in the type that can go to another thread.
    #[doc(hidden)]
    fn share(&self) -> Option<Region> {
        None
    }
}
