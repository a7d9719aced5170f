//! The command's source: made-up, replayed or produced fragments, and a note of how far they have come.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::task::Context;

use evfab_api::{Access, MemoryRegion, Ring, SharedMemory, Time, Transport};
use evfab_cluster::Failure;
use evfab_event_builder::{BoxError, Packer, Source, Supply};
use evfab_experiment::files::Replay;
use evfab_experiment::producers::RingSource;

use super::merge;
use super::settings::{Pace, Settings};
use crate::failure;

/// For each rank, the id after the last that it has supplied. It outlasts the rank's process, so a
/// restarted node repeats no event, even if all nodes were down at once.
#[derive(Clone)]
pub(super) struct Positions(SharedMemory);

impl Positions {
    pub(super) fn in_this_process(nodes: usize) -> Result<Self, Failure> {
        Ok(Self(SharedMemory::allocate(8 * nodes)?))
    }

    /// A file for child processes, and the path by which they reach it while this process lives.
    pub(super) fn create(nodes: usize) -> Result<(File, PathBuf), Failure> {
        let flags = rustix::fs::MemfdFlags::CLOEXEC;
        let file =
            File::from(rustix::fs::memfd_create("evfab-positions", flags).map_err(Failure::run)?);
        file.set_len(8 * nodes as u64)?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        Ok((file, path.into()))
    }

    pub(super) fn open(path: &Path, nodes: usize) -> Result<Self, Failure> {
        let file = File::options().read(true).write(true).open(path);
        let file = file.map_err(|error| crate::files::cannot_write(path, error))?;
        Ok(Self(SharedMemory::map(file, 0, 8 * nodes)?))
    }
}

pub(super) struct AnySource {
    source: Box<dyn Source>,
    rank: usize,
    positions: Option<Positions>,
}

/// Payloads of one size, from memory that stands for a card's.
fn in_place(
    transport: &impl Transport,
    rank: usize,
    (payloads, size): (usize, usize),
) -> Result<Box<dyn Source>, Failure> {
    let memory = SharedMemory::allocate(payloads * size.max(1))?;
    let region = transport.register_shared(&memory, Access::SEND)?;
    let payload = vec![rank as u8; size];
    (0..payloads).try_for_each(|index| memory.write_at(index * size, &payload))?;
    let mut ring = Ring::new(region.slice(0..memory.size())?, payloads)?;
    Ok(Box::new(move |packer: &mut Packer| attach_next(&mut ring, size, packer)))
}

impl AnySource {
    pub(super) fn new(
        transport: &impl Transport,
        settings: &Settings,
        rank: usize,
        positions: Option<Positions>,
        pace: Pace,
    ) -> Result<Self, Failure> {
        let run = &settings.run;
        let is_source = run.role(rank).is_source();
        let source: Box<dyn Source> =
            if let Some(name) = run.producers.as_ref().filter(|_| is_source) {
                let config = settings.without_addresses();
                let size = settings.ring_size(&config, rank);
                Box::new(
                    RingSource::with_size(name, transport, &config, rank, size)
                        .map_err(failure::usage)?,
                )
            } else if is_source && let Some(recording) = merge::recording(run)? {
                let replay = recording.replay(rank).map_err(failure::usage)?;
                let replay = run
                    .rate
                    .into_iter()
                    .filter(|rate| *rate > 0)
                    .fold(replay, Replay::events_per_second);
                Box::new(if pace == Pace::Simulated { replay.lockstep() } else { replay })
            } else {
                return Ok(Self { positions, ..Self::stand_in(transport, settings, rank)? });
            };
        Ok(Self { source, rank, positions })
    }

    /// Made-up fragments, which need no file and no name.
    pub(super) fn stand_in(
        transport: &impl Transport,
        settings: &Settings,
        rank: usize,
    ) -> Result<Self, Failure> {
        let source: Box<dyn Source> = match settings.payload_ring(rank) {
            Some(ring) => in_place(transport, rank, ring)?,
            None => Box::new(settings.run.generator(rank)),
        };
        Ok(Self { source, rank, positions: None })
    }
}

impl Source for AnySource {
    fn fill(&mut self, packer: &mut Packer) -> Supply {
        let supply = self.source.fill(packer);
        let positions = self.positions.as_ref();
        match positions.map(|positions| positions.0.store_u64(8 * self.rank, packer.next_event())) {
            Some(Err(error)) => packer.fail(error),
            _ => supply,
        }
    }

    fn can_replay(&self) -> bool {
        self.source.can_replay()
    }

    fn resume_at(&self) -> Option<u64> {
        self.positions.as_ref()?.0.load_u64(8 * self.rank).ok()
    }

    fn start_run(&mut self, run_number: u64) -> Result<(), BoxError> {
        self.source.start_run(run_number)
    }

    fn end_run(&mut self) -> Result<(), BoxError> {
        self.source.end_run()
    }
}

fn attach_next(ring: &mut Ring, size: usize, packer: &mut Packer) -> Supply {
    let free = ring.free_position();
    let Ok(payload) = ring.take(size) else {
        let has_room = ring.poll_free_position(free, &mut Context::from_waker(packer.waker()));
        return if has_room.is_ready() { Supply::More } else { Supply::At(Time::NEVER) };
    };
    match packer.attach_payload(packer.next_event(), payload) {
        Ok(()) => Supply::More,
        Err(refused) => packer.fail(refused.error),
    }
}
