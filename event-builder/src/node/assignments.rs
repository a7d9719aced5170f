//! The assignments of blocks to builders that a node has heard.

use std::collections::BTreeMap;

/// The builder of each block, by index.
pub(super) type Table = BTreeMap<u64, usize>;

/// One table for each builder that has assigned. An assigner sends its whole table to every node,
/// so a node can switch from one to another without a hole.
#[derive(Debug, Default)]
pub(super) struct Assignments {
    tables: BTreeMap<usize, Table>,
    followed: Option<usize>,
}

impl Assignments {
    pub(super) fn insert(&mut self, assigner: usize, first: u64, builders: &[u16]) {
        let blocks = (first..u64::MAX).zip(builders.iter().map(|builder| usize::from(*builder)));
        self.tables.entry(assigner).or_default().extend(blocks);
    }

    /// Follows the lowest builder that assigns. With none, the last table stays in force.
    pub(super) fn follow(&mut self, is_assigning: impl Fn(usize) -> bool) {
        if let Some(assigner) = self.tables.keys().copied().find(|builder| is_assigning(*builder)) {
            self.followed = Some(assigner);
        }
    }

    /// A builder has stopped assigning. Its table goes when another is followed.
    pub(super) fn on_stopped(&mut self, assigner: usize) {
        let table = self.tables.remove(&assigner);
        if let Some(table) = table.filter(|_| self.followed.is_none_or(|index| index == assigner)) {
            self.tables.insert(usize::MAX, table);
            self.followed = Some(usize::MAX);
        }
    }

    pub(super) fn table(&self) -> Option<&Table> {
        self.tables.get(&self.followed?)
    }

    /// The first block from `block` on that has a builder, and that builder.
    pub(super) fn next_from(&self, block: u64) -> Option<(u64, usize)> {
        self.table()?.range(block..).next().map(|(block, builder)| (*block, *builder))
    }

    pub(super) fn forget_below(&mut self, block: u64) {
        self.tables.values_mut().for_each(|table| forget_below(table, block));
    }
}

pub(super) fn forget_below(table: &mut Table, block: u64) {
    while let Some(first) = table.first_entry().filter(|first| *first.key() < block) {
        first.remove();
    }
}
