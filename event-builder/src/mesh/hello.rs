//! The connect data by which a rank introduces itself, and the verdict on it.
//!
//! A rejection carries the acceptor's own introduction, so both sides work out the same reason.

use bytes::{Buf, BufMut};

use super::MeshOptions;

const MAGIC: [u8; 4] = *b"evMS";
const VERSION: u8 = 1;
/// Within the 55 bytes of connect data that verbs carries.
const LEN: usize = 5 + 8 + 3 * 4 + 4 * MeshOptions::MAX_SETTINGS;

/// Why two nodes do not belong together, as this side sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The other side is no evfab mesh.
    #[error("the other side is not an evfab mesh")]
    Stranger,
    /// It speaks this other version of the protocol.
    #[error("it speaks mesh version {0} and this node version {VERSION}")]
    Version(u8),
    /// The run id, the number of nodes or an agreed setting differs.
    #[error("its {setting} is {theirs} and this node's is {ours}; give both the same")]
    Mismatch {
        /// What differs.
        setting: &'static str,
        /// The other side's value.
        theirs: u64,
        /// This side's value.
        ours: u64,
    },
    /// One side has the other's address under a wrong rank.
    #[error("rank {found} listens where rank {expected} should; list the nodes in the same order")]
    WrongRank {
        /// The rank that was dialled.
        expected: usize,
        /// The rank that answered.
        found: usize,
    },
    /// Another living node has this rank.
    #[error("rank {0} is doubled: another living node has it")]
    RankTaken(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hello {
    run_id: u64,
    ranks: u32,
    pub(super) from: usize,
    pub(super) to: usize,
    settings: [u32; MeshOptions::MAX_SETTINGS],
}

impl Hello {
    pub(super) fn new(options: &MeshOptions, to: usize) -> Self {
        let value = |index: usize| options.settings.get(index).map_or(0, |(_, value)| *value);
        Self {
            run_id: options.run_id,
            ranks: options.addresses.len() as u32,
            from: options.rank,
            to,
            settings: std::array::from_fn(value),
        }
    }

    pub(super) fn to_bytes(self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.put_u8(VERSION);
        bytes.put_u64_le(self.run_id);
        for word in [self.ranks, self.from as u32, self.to as u32].into_iter().chain(self.settings)
        {
            bytes.put_u32_le(word);
        }
        bytes
    }

    /// The rank that an introduction claims, whatever else is wrong with it. Every version has it
    /// at this place, so that a node can say which rank it refused.
    pub(super) fn claimed_rank(bytes: &[u8]) -> Option<usize> {
        let mut from = bytes.strip_prefix(&MAGIC)?.get(1 + 8 + 4..)?;
        from.try_get_u32_le().ok().map(|rank| rank as usize)
    }

    /// Reads the other side's introduction, and checks all but the ranks in it.
    pub(super) fn read(bytes: &[u8], options: &MeshOptions) -> Result<Self, Refusal> {
        let mut fields = match bytes.strip_prefix(&MAGIC) {
            Some([VERSION, fields @ ..]) if bytes.len() >= LEN => fields,
            Some([version, ..]) if *version != VERSION => return Err(Refusal::Version(*version)),
            _ => return Err(Refusal::Stranger),
        };
        let theirs = Self {
            run_id: fields.get_u64_le(),
            ranks: fields.get_u32_le(),
            from: fields.get_u32_le() as usize,
            to: fields.get_u32_le() as usize,
            settings: std::array::from_fn(|_| fields.get_u32_le()),
        };
        let ours = Self::new(options, 0);
        let settings = (0..MeshOptions::MAX_SETTINGS).map(|index| {
            let name = options.settings.get(index).map_or("further setting", |(name, _)| *name);
            (name, theirs.settings[index].into(), ours.settings[index].into())
        });
        [
            ("run id", theirs.run_id, ours.run_id),
            ("number of nodes", theirs.ranks.into(), ours.ranks.into()),
        ]
        .into_iter()
        .chain(settings)
        .find(|(_, theirs, ours)| theirs != ours)
        .map_or(Ok(theirs), |(setting, theirs, ours)| {
            Err(Refusal::Mismatch { setting, theirs, ours })
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{damage, seeded};

    fn options() -> MeshOptions {
        MeshOptions::new(1, vec!["a:1".parse().unwrap(); 2]).run_id(5).agree("colour", 9)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn only_the_ranks_of_an_admitted_hello_can_differ(
            bytes in damage(Just(Hello::new(&options(), 0).to_bytes()))
        ) {
            if let Ok(hello) = Hello::read(&bytes, &options()) {
                prop_assert_eq!(&hello.to_bytes()[..], &bytes[..LEN]);
                prop_assert_eq!(Hello { from: 1, to: 0, ..hello }, Hello::new(&options(), 0));
            }
        }
    }
}
