//! The file in which Cray's PALS describes a launch: C structures of a 64-bit host, as `pals.h`
//! declares them. Versions 1 and 5 agree in all that is read here.

use std::fs::File;
use std::os::unix::fs::FileExt;

const VERSIONS: std::ops::RangeInclusive<u64> = 1..=5;
/// In the header, each table has the size of an entry, its offset and its length.
const RANK_TABLE: u64 = 64;
const NODE_TABLE: u64 = 88;
/// Offsets within an entry.
const NODE_OF_RANK: u64 = 8;
const NAME_OF_NODE: u64 = 4;

#[derive(Debug, PartialEq)]
pub(crate) struct Layout {
    pub(crate) ranks: usize,
    /// `None` if all ranks share a host.
    pub(crate) host_of_rank_0: Option<String>,
}

struct Apinfo(File);

impl Apinfo {
    fn bytes<const N: usize>(&self, at: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact_at(&mut bytes, at).ok().map(|()| bytes)
    }

    fn int(&self, at: u64) -> Option<u64> {
        self.bytes(at).map(i32::from_ne_bytes)?.try_into().ok()
    }

    fn len(&self, table: u64) -> Option<u64> {
        self.int(table + 16)
    }

    /// Where a field of one entry is.
    fn field(&self, table: u64, index: u64, field: u64) -> Option<u64> {
        let [size, start] = [table, table + 8].map(|at| self.bytes(at).map(u64::from_ne_bytes));
        let index = Some(index).filter(|index| Some(*index) < self.len(table))?;
        size?.checked_mul(index)?.checked_add(start?)?.checked_add(field)
    }
}

/// `None` if the file is missing, damaged or of a later version.
pub(crate) fn read(path: &str) -> Option<Layout> {
    let file = Apinfo(File::open(path).ok()?);
    file.int(0).filter(|version| VERSIONS.contains(version))?;
    let node = file.int(file.field(RANK_TABLE, 0, NODE_OF_RANK)?)?;
    let name: [u8; 64] = file.bytes(file.field(NODE_TABLE, node, NAME_OF_NODE)?)?;
    let name = String::from_utf8_lossy(name.split(|byte| *byte == 0).next()?).into_owned();
    Some(Layout {
        ranks: file.len(RANK_TABLE)?.try_into().ok()?,
        host_of_rank_0: (file.len(NODE_TABLE)? > 1).then_some(name),
    })
}
