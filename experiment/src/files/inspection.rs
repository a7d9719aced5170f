//! Checks and sums up a recording.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use serde::Serialize;

use super::{Damage, Recording};
use crate::Totals;

const MOST_LISTED: usize = 100;

/// What a [`Recording`] holds, and what is wrong with it. It displays as a few lines.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// How many files it has.
    pub files: usize,
    /// The numbers of their runs.
    pub runs: Vec<u64>,
    /// The sums over all whole blocks. An event that is there twice counts twice.
    #[serde(flatten)]
    pub totals: Totals,
    /// The lowest and the highest id of an event.
    pub first_id: Option<u64>,
    /// See `first_id`.
    pub last_id: Option<u64>,
    /// The events whose id an earlier one of the same run has.
    pub duplicates: u64,
    /// The blocks that are known to be unreadable.
    pub damaged_blocks: u64,
    /// How many places are damaged.
    pub damaged_places: u64,
    /// The first 100 of them.
    pub damage: Vec<Damage>,
    /// See [`Recording::absent_builders`]. This is no damage, as builders may have disks of their own.
    pub absent_builders: Vec<usize>,
}

/// The ids that later blocks may still repeat: the start and the end of each range.
#[derive(Default)]
struct Seen(BTreeMap<u64, u64>);

impl Seen {
    fn forget_below(&mut self, id: u64) {
        while self.0.first_key_value().is_some_and(|(_, end)| *end <= id) {
            self.0.pop_first();
        }
    }

    /// Returns how many of them were there.
    fn insert(&mut self, ids: Range<u64>) -> u64 {
        let (mut merged, mut repeated) = (ids.clone(), 0);
        while let Some((&start, &end)) =
            self.0.range(..ids.end).next_back().filter(|(_, end)| **end > ids.start)
        {
            repeated += end.min(ids.end) - start.max(ids.start);
            merged = merged.start.min(start)..merged.end.max(end);
            self.0.remove(&start);
        }
        self.0.insert(merged.start, merged.end);
        repeated
    }
}

impl Recording {
    /// Reads and checks all of it. This takes the memory of one block, however long the files are.
    pub fn inspect(&self) -> Inspection {
        let (files, runs, absent_builders) =
            (self.files.len(), self.runs(), self.absent_builders());
        let mut found = Inspection { files, runs, absent_builders, ..Inspection::default() };
        let (mut seen, mut run_number, mut ranges) = (Seen::default(), 0, Vec::<Range<u64>>::new());
        for block in self.blocks() {
            let block = match block {
                Ok(block) => block,
                Err(damage) => {
                    found.damaged_blocks = found.damaged_blocks.saturating_add(damage.blocks);
                    found.damaged_places += 1;
                    found.damage.extend((found.damage.len() < MOST_LISTED).then_some(damage));
                    continue;
                }
            };
            found.totals.add(&block);
            let is_same_run =
                std::mem::replace(&mut run_number, block.run_number()) == block.run_number();
            seen.forget_below(if is_same_run { block.ids().start } else { u64::MAX });
            for id in block.events().map(|event| event.id()) {
                match ranges.last_mut() {
                    Some(last) if last.end == id => last.end += 1,
                    _ => ranges.push(id..id + 1),
                }
            }
            found.first_id =
                found.first_id.into_iter().chain(ranges.first().map(|ids| ids.start)).min();
            found.last_id = found.last_id.max(ranges.last().map(|ids| ids.end - 1));
            found.duplicates += ranges.drain(..).map(|ids| seen.insert(ids)).sum::<u64>();
        }
        found
    }
}

impl Inspection {
    /// Whether nothing is damaged, and no event is there twice.
    pub fn is_sound(&self) -> bool {
        self.damaged_places + self.duplicates == 0
    }
}

fn list(numbers: &[impl ToString]) -> String {
    numbers.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Totals { blocks, events, incomplete, corrupt, fragments, bytes, digest } = self.totals;
        writeln!(f, "files:  {}, of run {}", self.files, list(&self.runs))?;
        write!(f, "events: {events} in {blocks} blocks")?;
        if let Some((first, last)) = self.first_id.zip(self.last_id) {
            write!(f, ", with ids from {first} to {last}")?;
        }
        writeln!(
            f,
            "; {incomplete} incomplete, {corrupt} corrupt, {} duplicates",
            self.duplicates
        )?;
        writeln!(f, "data:   {fragments} fragments, {bytes} bytes")?;
        write!(f, "digest: {digest}")?;
        if !self.absent_builders.is_empty() {
            write!(f, "\nbuilders with no file here: {}", list(&self.absent_builders))?;
        }
        if self.damaged_places > 0 {
            write!(
                f,
                "\ndamage: in {} places, with {} blocks unreadable",
                self.damaged_places, self.damaged_blocks
            )?;
        }
        self.damage.iter().try_for_each(|damage| write!(f, "\n  {damage}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_repeated_however_the_ranges_overlap() {
        let mut seen = Seen::default();
        let repeated = [0..10, 20..30, 10..12, 5..25, 0..31].map(|ids| seen.insert(ids));
        assert_eq!(repeated, [0, 0, 0, 12, 30]);
    }
}
