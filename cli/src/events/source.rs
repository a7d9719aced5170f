//! The command's source: made-up fragments, and a note of how far they have come.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::task::Context;

use evfab_api::{Access, MemoryRegion, Ring, SharedMemory, Time, Transport};
use evfab_cluster::Failure;
use evfab_event_builder::{BoxError, Generator, Packer, Source, Supply};

use super::settings::Settings;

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

enum Fragments {
    Generated(Generator),
    /// Payloads of this size, from memory that stands for a card's.
    InPlace(Ring, usize),
}

pub(super) struct MadeUp {
    fragments: Fragments,
    rank: usize,
    positions: Option<Positions>,
}

impl MadeUp {
    pub(super) fn new(
        transport: &impl Transport,
        settings: &Settings,
        rank: usize,
        positions: Option<Positions>,
    ) -> Result<Self, Failure> {
        let fragments = match settings.ring(rank) {
            None => Fragments::Generated(settings.generator(rank)),
            Some((payloads, size)) => {
                let memory = SharedMemory::allocate(payloads * size.max(1))?;
                let region = transport.register_shared(&memory, Access::SEND)?;
                let payload = vec![rank as u8; size];
                (0..payloads).try_for_each(|index| memory.write_at(index * size, &payload))?;
                Fragments::InPlace(Ring::new(region.slice(0..memory.size())?, payloads)?, size)
            }
        };
        Ok(Self { fragments, rank, positions })
    }
}

impl Source for MadeUp {
    fn fill(&mut self, packer: &mut Packer) -> Supply {
        let supply = match &mut self.fragments {
            Fragments::Generated(generator) => generator.fill(packer),
            Fragments::InPlace(ring, size) => attach_next(ring, *size, packer),
        };
        let positions = self.positions.as_ref();
        match positions.map(|positions| positions.0.store_u64(8 * self.rank, packer.next_event())) {
            Some(Err(error)) => packer.fail(error),
            _ => supply,
        }
    }

    fn resume_at(&self) -> Option<u64> {
        self.positions.as_ref()?.0.load_u64(8 * self.rank).ok()
    }

    fn start_run(&mut self, run_number: u64) -> Result<(), BoxError> {
        match &mut self.fragments {
            Fragments::Generated(generator) => generator.start_run(run_number),
            Fragments::InPlace(..) => Ok(()),
        }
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
