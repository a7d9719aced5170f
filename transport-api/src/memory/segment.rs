//! Memory as a provider names it, here and at a peer.

/// A range of memory, with the descriptor of its registration.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Segment {
    /// The first byte.
    pub start: *mut u8,
    /// How many bytes.
    pub len: usize,
    /// [`Registered::descriptor`](crate::provider::Registered::descriptor) of the region around it.
    pub descriptor: usize,
}

impl Segment {
    /// No bytes.
    pub const EMPTY: Self = Self::new(std::ptr::null_mut(), 0, 0);

    /// Describes a range.
    #[inline]
    pub const fn new(start: *mut u8, len: usize, descriptor: usize) -> Self {
        Self { start, len, descriptor }
    }
}

/// A place in a peer's memory, as its provider names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RemoteAddress {
    /// [`Registered::key`](crate::provider::Registered::key) of the peer's region.
    pub key: u64,
    /// [`Registered::base`](crate::provider::Registered::base) plus the offset.
    pub address: u64,
}

impl RemoteAddress {
    /// Names a place.
    pub const fn new(key: u64, address: u64) -> Self {
        Self { key, address }
    }
}
