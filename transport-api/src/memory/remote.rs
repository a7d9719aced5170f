//! What a peer needs for RMA, and its form as bytes.

use bytes::{Buf, BufMut};

use super::Access;
use super::RemoteAddress;
use crate::error::cause;
use crate::{Error, Step};

const MAGIC: [u8; 2] = *b"eR";
const VERSION: u8 = 1;
const CHECKED_LEN: usize = RemoteHandle::ENCODED_LEN - 4;

/// What a peer needs to read or write a region. Offsets count from the region's first byte on
/// every provider.
///
/// Send it in a message or as connect data; [`encode_list`](Self::encode_list) packs several. It is
/// no secret and no proof: the target checks every access itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias("rkey", "fi_mr_key"))]
pub struct RemoteHandle {
    key: u64,
    base: u64,
    size: u64,
    access: Access,
}

impl RemoteHandle {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = 32;

    /// Describes memory that evfab did not register, such as a C peer's. `base` is what the
    /// provider calls the first byte: 0, or its virtual address.
    pub fn new(key: u64, base: u64, size: u64, access: Access) -> Self {
        Self { key, base, size, access: access & Access::REMOTE }
    }

    /// The provider's key.
    pub fn key(&self) -> u64 {
        self.key
    }

    /// What the provider calls the first byte.
    pub fn base(&self) -> u64 {
        self.base
    }

    /// The region's size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The remote rights.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Encodes it, with a version and a checksum.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        let mut rest = &mut bytes[..];
        rest.put_slice(&MAGIC);
        rest.put_slice(&[VERSION, self.access.bits()]);
        [self.key, self.base, self.size].into_iter().for_each(|field| rest.put_u64_le(field));
        let (checked, sum) = bytes.split_at_mut(CHECKED_LEN);
        sum.copy_from_slice(&checksum(checked));
        bytes
    }

    /// Decodes what [`to_bytes`](Self::to_bytes) made, and refuses anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let damaged = cause::DAMAGED_HANDLE.at(Step::UseMemory);
        let Some(&[version, ref rest @ ..]) = bytes.strip_prefix(&MAGIC) else {
            return Err(damaged);
        };
        let is_sound = bytes
            .split_at_checked(CHECKED_LEN)
            .is_some_and(|(checked, sum)| sum == checksum(checked));
        // A later version may have another length. With this one, it has this checksum.
        if version > VERSION && (is_sound || bytes.len() != Self::ENCODED_LEN) {
            return Err(cause::NEWER_HANDLE
                .at(Step::UseMemory)
                .sizes(version.into(), VERSION.into()));
        }
        if version != VERSION || !is_sound {
            return Err(damaged);
        }
        let mut rest = rest;
        let access = Access::from_bits_truncate(rest.get_u8());
        Ok(Self::new(rest.get_u64_le(), rest.get_u64_le(), rest.get_u64_le(), access))
    }

    /// Where `len` bytes at `offset` are, if the handle grants `right` over them.
    pub(crate) fn locate(
        &self,
        offset: u64,
        len: usize,
        right: Access,
        step: Step,
    ) -> Result<RemoteAddress, Error> {
        if !self.access.contains(right) {
            return Err(cause::REMOTE_RIGHT.at(step));
        }
        let end = offset.checked_add(len as u64).filter(|end| *end <= self.size);
        match end.and_then(|end| self.base.checked_add(end)) {
            Some(_) => Ok(RemoteAddress::new(self.key, self.base + offset)),
            None => Err(cause::REMOTE_RANGE.at(step).sizes(self.size as usize, 0)),
        }
    }
}

/// 32-bit FNV-1a, which notices every change of a single byte.
pub(super) fn checksum(bytes: &[u8]) -> [u8; 4] {
    let mix = |sum: u32, byte: &u8| (sum ^ u32::from(*byte)).wrapping_mul(0x0100_0193);
    bytes.iter().fold(0x811c_9dc5, mix).to_le_bytes()
}
