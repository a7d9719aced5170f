//! Assignment by load: the living builder of lowest rank gives each block to a builder with room.
//!
//! A wrong or doubled assignment can cost events, and cannot deliver one twice.

use std::collections::VecDeque;
use std::time::Duration;

use crate::layout::Layout;
use crate::node::assignments::{Table, forget_below};
use crate::node::record::{BLOCKS_PER_RECORD, BuilderStage, BuilderStatus, Record};

/// With this many blocks waiting for the sink, a builder asks for fewer.
const ENOUGH_WAITING: usize = 2;
/// A sink that keeps a block waiting this long leaves time to fetch the next only then.
const LONG_WAIT: Duration = Duration::from_millis(20);
const FIRST_ROOM: usize = 2;

/// How many blocks a builder asks for. It keeps just enough to keep its sink busy, so that little is
/// stuck at a sink that hangs, and a slow one has little left when the run stops.
#[derive(Debug)]
pub(super) struct Room {
    wanted: usize,
    credits: usize,
}

impl Room {
    pub(super) fn new(credits: usize) -> Self {
        Self { wanted: FIRST_ROOM.min(credits), credits }
    }

    /// The sources had to wait for an assignment, and the sink for a block.
    pub(super) fn grow(&mut self) {
        self.wanted = (self.wanted + 1).min(self.credits);
    }

    /// A block has waited for the sink, and `backlog` more still do.
    pub(super) fn on_wait(&mut self, waited: Duration, backlog: usize) {
        if self.wanted > 1 && (backlog >= ENOUGH_WAITING || waited >= LONG_WAIT) {
            self.wanted -= 1;
        }
    }

    /// The sink holds the buffers of `kept` blocks.
    pub(super) fn get(&self, kept: usize) -> u32 {
        self.wanted.min(self.credits.saturating_sub(kept)) as u32
    }
}

#[derive(Debug)]
pub(super) struct Assigner {
    layout: Layout,
    /// The assignments that some source may still need.
    table: Table,
    next_block: u64,
    /// By builder: its blocks that it has not closed yet.
    open: Vec<VecDeque<u64>>,
    /// The builder whose turn it is.
    turn: usize,
}

impl Assigner {
    /// Goes on from the table of the last assigner.
    pub(super) fn new(layout: Layout, builders: usize, mut table: Table) -> Self {
        table.retain(|_, builder| *builder < builders);
        let mut open = vec![VecDeque::new(); builders];
        table.iter().for_each(|(block, builder)| open[*builder].push_back(*block));
        let next_block = table.last_key_value().map_or(0, |(block, _)| block + 1);
        Self { layout, table, next_block, open, turn: 0 }
    }

    /// The records for a node that has none of the table.
    pub(super) fn whole_table(&self) -> Vec<Record> {
        records(self.table.iter())
    }

    /// Fills the builders' room, once one of them has half of it free. No source needs an id below
    /// `passed` any more.
    pub(super) fn assign(
        &mut self,
        builders: &[Option<BuilderStatus>],
        passed: u64,
    ) -> Vec<Record> {
        let floor = builders.iter().flatten().map(|status| status.floor).fold(passed, u64::max);
        forget_below(&mut self.table, self.layout.block_of(passed));
        self.next_block = self.next_block.max(self.layout.block_of(floor));
        let (mut free, mut is_due) = (vec![0; builders.len()], false);
        for (index, (status, open)) in builders.iter().zip(&mut self.open).enumerate() {
            let Some(status) = status.filter(|status| status.stage == BuilderStage::Running) else {
                open.clear();
                continue;
            };
            let closed_below = self.layout.block_of(status.floor);
            while open.pop_front_if(|block| *block < closed_below).is_some() {}
            free[index] = (status.room as usize).min(u16::MAX.into()).saturating_sub(open.len());
            is_due |= free[index] > 0 && free[index] >= open.len();
        }
        let (first, mut left) = (self.next_block, if is_due { free.iter().sum() } else { 0 });
        while left > 0 && self.layout.start_of(self.next_block) < self.layout.end_id {
            if free[self.turn] > 0 {
                self.table.insert(self.next_block, self.turn);
                self.open[self.turn].push_back(self.next_block);
                (free[self.turn], left) = (free[self.turn] - 1, left - 1);
                self.next_block += 1;
            }
            self.turn = (self.turn + 1) % builders.len();
        }
        records(self.table.range(first..))
    }
}

fn records<'a>(assignments: impl Iterator<Item = (&'a u64, &'a usize)>) -> Vec<Record> {
    let mut records = Vec::new();
    for (&block, &builder) in assignments {
        match records.last_mut() {
            Some(Record::Assign { first, builders })
                if *first + builders.len() as u64 == block
                    && builders.len() < BLOCKS_PER_RECORD =>
            {
                builders.push(builder as u16);
            }
            _ => records.push(Record::Assign { first: block, builders: vec![builder as u16] }),
        }
    }
    records
}
