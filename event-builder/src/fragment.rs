//! The fragment format.

/// What stands before each payload: three little-endian words of 8 bytes, as in LSEB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FragmentHeader {
    /// The event's id.
    pub event: u64,
    /// The fragment's length with this header.
    pub len: u64,
    /// The rank that read it: the lower half of the third word.
    pub source: u32,
    /// The payload's CRC-32, or 0 without checksums: the upper half of the third word.
    pub checksum: u32,
}

impl FragmentHeader {
    /// Its length in bytes.
    pub const SIZE: usize = 24;

    /// The header of a fragment, for a source that packs its own messages.
    #[inline]
    pub fn new(event: u64, source: usize, payload: &[u8], with_checksum: bool) -> Self {
        let checksum = if with_checksum { crc32fast::hash(payload) } else { 0 };
        Self { event, len: (Self::SIZE + payload.len()) as u64, source: source as u32, checksum }
    }

    /// The header as it is sent.
    #[inline]
    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        bytes[..8].copy_from_slice(&self.event.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.len.to_le_bytes());
        bytes[16..20].copy_from_slice(&self.source.to_le_bytes());
        bytes[20..].copy_from_slice(&self.checksum.to_le_bytes());
        bytes
    }

    /// The header at the start of `bytes`, such as a [stored message](crate::Block::messages), or
    /// `None` if they are too few. Its fields are not checked.
    #[inline]
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (event, rest) = bytes.split_first_chunk()?;
        let (len, rest) = rest.split_first_chunk()?;
        let (source, rest) = rest.split_first_chunk()?;
        Some(Self {
            event: u64::from_le_bytes(*event),
            len: u64::from_le_bytes(*len),
            source: u32::from_le_bytes(*source),
            checksum: u32::from_le_bytes(*rest.first_chunk()?),
        })
    }
}

/// One source's part of an event, in the buffer that received it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fragment<'a> {
    /// The rank that read it.
    pub source: usize,
    /// What the source pushed.
    pub payload: &'a [u8],
}

impl<'a> Fragment<'a> {
    /// For code that reads stored fragments.
    pub fn new(source: usize, payload: &'a [u8]) -> Self {
        Self { source, payload }
    }
}
