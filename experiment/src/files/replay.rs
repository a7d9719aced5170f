//! A recording as a source.

use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};
use std::task::Waker;
use std::time::Duration;

use evfab_api::Time;
use evfab_event_builder::{BoxError, FragmentHeader, PackError, Packer, Source, Supply};

use super::{Blocks, Damage, Recording};
use crate::block::split_fragment;
use crate::{Error, StoredBlock};

const READ_AHEAD: usize = 4;
/// A run that is stopping waits this long for the disk.
const READ_TIME: Duration = Duration::from_millis(500);

/// A [`Source`] that supplies one rank's fragments of a [`Recording`] again, with their ids.
///
/// A thread reads that rank's messages, and no others. It replays each that is whole. If the files
/// are damaged, the run then ends with an error that says so.
#[derive(Debug)]
pub struct Replay {
    recording: Recording,
    rank: usize,
    is_lockstep: bool,
    events_per_second: Option<u64>,
    run: Progress,
}

#[derive(Debug, Default)]
struct Progress {
    blocks: Option<Receiver<Result<StoredBlock, Damage>>>,
    /// The block that is being supplied, and how many bytes of its message are.
    current: Option<(StoredBlock, usize)>,
    began_at: Option<Time>,
    supplied: u64,
    /// The first damage, and how many places have some.
    damage: Option<(Damage, u64)>,
}

impl Recording {
    /// The source of `rank`. [`RunSettings::apply_to`](super::RunSettings::apply_to) gives the run
    /// settings that fit it.
    ///
    /// # Errors
    ///
    /// If that rank was no source, or as [`settings`](Self::settings).
    pub fn replay(&self, rank: usize) -> Result<Replay, Error> {
        if !self.settings()?.sources.iter().any(|source| source.rank == rank) {
            return Err(self.unreadable(format!("has no source of rank {rank}")));
        }
        Ok(Replay {
            recording: self.clone(),
            rank,
            is_lockstep: false,
            events_per_second: None,
            run: Progress::default(),
        })
    }
}

fn read_all(blocks: Blocks, queue: SyncSender<Result<StoredBlock, Damage>>, waker: &Waker) {
    for block in blocks {
        if queue.send(block).is_err() {
            return;
        }
        waker.wake_by_ref();
    }
    drop(queue);
    waker.wake_by_ref();
}

impl Replay {
    /// For the simulator: it waits for the disk inside `fill`, so the same seed gives the same run.
    #[must_use]
    pub fn lockstep(self) -> Self {
        Self { is_lockstep: true, ..self }
    }

    /// Supplies at most this many fragments a second: at least 1.
    #[must_use]
    pub fn events_per_second(self, rate: u64) -> Self {
        Self { events_per_second: Some(rate.max(1)), ..self }
    }

    /// The next block, or what to answer without one.
    fn next_block(&mut self, packer: &mut Packer) -> Result<StoredBlock, Supply> {
        let queue = match &self.run.blocks {
            Some(queue) => queue,
            None => {
                let (blocks, (sender, queue)) =
                    (Blocks::new(&self.recording, Some(self.rank)), mpsc::sync_channel(READ_AHEAD));
                let waker = if self.is_lockstep { Waker::noop() } else { packer.waker() }.clone();
                crate::spawn("replay", move || read_all(blocks, sender, &waker))
                    .map_err(|error| packer.fail(error))?;
                self.run.blocks.insert(queue)
            }
        };
        loop {
            match if self.is_lockstep { queue.recv().map_err(Into::into) } else { queue.try_recv() }
            {
                Ok(Ok(block)) => return Ok(block),
                Ok(Err(damage)) => {
                    tracing::debug!(rank = self.rank, %damage, "a replay skips damage");
                    self.run.damage.get_or_insert((damage, 0)).1 += 1;
                }
                Err(TryRecvError::Empty) => return Err(Supply::At(packer.now() + READ_TIME)),
                Err(TryRecvError::Disconnected) => return Err(Supply::End),
            }
        }
    }

    /// When the next fragment is due.
    fn due(&mut self, packer: &Packer) -> Time {
        let Some(rate) = self.events_per_second.filter(|_| !packer.is_stopping()) else {
            return Time::ZERO;
        };
        let nanos = u128::from(self.run.supplied) * 1_000_000_000 / u128::from(rate);
        *self.run.began_at.get_or_insert(packer.now())
            + Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }

    /// Supplies fragments from byte `at` on. Returns the answer unless the block is used up.
    fn supply(
        &mut self,
        block: &StoredBlock,
        at: &mut usize,
        packer: &mut Packer,
    ) -> Option<Supply> {
        let message = block.messages().next().map_or(&[][..], |(_, message)| message);
        while let Some((header, payload)) = split_fragment(&message[*at..]) {
            let (id, due) = (header.event.wrapping_add(block.id_offset()), self.due(packer));
            if due > packer.now() {
                return Some(Supply::At(due));
            }
            // What lies before the start of a run, or of a restarted node, is no loss.
            if self.run.supplied > 0 || id >= packer.next_event() {
                match packer.push_at(id, payload) {
                    Ok(()) | Err(PackError::Late { .. }) => self.run.supplied += 1,
                    Err(PackError::Full) => return Some(Supply::More),
                    Err(error) => return Some(packer.fail(error)),
                }
            }
            *at += FragmentHeader::SIZE + payload.len();
        }
        None
    }
}

impl Source for Replay {
    fn start_run(&mut self, _: u64) -> Result<(), BoxError> {
        self.run = Progress::default();
        Ok(())
    }

    fn fill(&mut self, packer: &mut Packer) -> Supply {
        while !packer.is_full() {
            let next = self
                .run
                .current
                .take()
                .map_or_else(|| self.next_block(packer).map(|block| (block, 0)), Ok);
            let (block, mut at) = match next {
                Ok(next) => next,
                Err(supply) => return supply,
            };
            packer.skip_to(block.ids().start);
            if let Some(supply) = self.supply(&block, &mut at, packer) {
                self.run.current = Some((block, at));
                return supply;
            }
        }
        Supply::More
    }

    fn end_run(&mut self) -> Result<(), BoxError> {
        match std::mem::take(&mut self.run).damage {
            Some((first, places)) => {
                Err(format!("all that is whole was replayed, but the files are damaged; of {places} places, the first is {first}").into())
            }
            None => Ok(()),
        }
    }
}
