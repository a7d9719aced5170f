//! Registered memory, its keys and the memlock budget.

use std::sync::{Arc, Weak};

use evfab_api::provider::{Registered, RegistrationFailure, RemoteAddress, Segment, errno};
use evfab_api::{Access, Call, RawError, Time};

use super::World;
use crate::RegistrationCause;
use crate::dma::Spans;

const PAGE: u64 = 4096;
/// Stands in for virtual addresses, which would differ from run to run.
const FIRST_BASE: u64 = 0x7f00_0000_0000;

pub(super) struct Region {
    memory: Segment,
    access: Access,
    base: u64,
}

/// Shows whether anything still refers to a region's memory.
pub(super) struct Witness {
    pub(super) alive: Weak<()>,
    pub(super) host: usize,
    pub(super) size: usize,
    pub(super) time: Time,
}

fn pinned_size(len: usize) -> u64 {
    (len as u64).next_multiple_of(PAGE)
}

impl World {
    /// Peers' writes and reads will go to `memory`, so only `Provider::register` may call this.
    pub(crate) fn register(
        &mut self,
        process: usize,
        memory: Segment,
        access: Access,
    ) -> Result<Registered, RegistrationFailure> {
        let host = self.processes[process].host;
        let (in_use, size) = (self.processes[process].pinned, pinned_size(memory.len));
        let start = memory.start.addr();
        if let Some(fault) = self.pass_registration(host, start..start.saturating_add(memory.len)) {
            return Err(match fault.cause {
                RegistrationCause::Memlock => {
                    RegistrationFailure::Memlock { in_use, limit: in_use }
                }
                RegistrationCause::Device => {
                    RegistrationFailure::DeviceMapping { path: "/dev/mem".into() }
                }
                RegistrationCause::Unmapped => RegistrationFailure::Unmapped { offset: 0 },
                RegistrationCause::Protected => RegistrationFailure::Protected { offset: 0 },
                RegistrationCause::Regions => RegistrationFailure::TooManyRegions {
                    limit: self.processes[process].regions.len(),
                },
            });
        }
        if self.profile.has_queue_pairs() {
            self.pin(host, memory, access, in_use)?;
        }
        // No key is used twice in a run, so a stale one never reaches a new region.
        let serial = self.next_serial();
        let key = serial << 8;
        let base = if self.profile.has_queue_pairs() { FIRST_BASE + (serial << 24) } else { 0 };
        let state = &mut self.processes[process];
        state.pinned += size;
        state.regions.insert(key, Region { memory, access, base });
        self.witness(process, memory.len as u64);
        Ok(Registered::new(key as usize, key as usize, key, base))
    }

    fn pin(
        &self,
        host: usize,
        memory: Segment,
        access: Access,
        in_use: u64,
    ) -> Result<(), RegistrationFailure> {
        let limit = self.hosts[host].memlock;
        if in_use.saturating_add(pinned_size(memory.len)) > limit {
            return Err(RegistrationFailure::Memlock { in_use, limit });
        }
        if !self.hosts[host].inspects_mappings {
            return Ok(());
        }
        let raw = RawError::of_call(Call::MrReg, errno::EFAULT);
        match RegistrationFailure::diagnose(raw, memory, access) {
            RegistrationFailure::Other(_) => Ok(()),
            found => Err(found),
        }
    }

    pub(crate) fn leak_witness(&mut self, process: usize, id: usize) -> Option<Arc<()>> {
        let state = &self.processes[process];
        let (host, size) = (state.host, state.regions.get(&(id as u64))?.memory.len);
        if self.witnesses.len() == self.witnesses.capacity() {
            self.witnesses.retain(|witness| witness.alive.strong_count() > 0);
        }
        let token = Arc::new(());
        self.witnesses.push(Witness { alive: Arc::downgrade(&token), host, size, time: self.now });
        Some(token)
    }

    pub(crate) fn deregister(&mut self, process: usize, id: usize) {
        let state = &mut self.processes[process];
        if let Some(region) = state.regions.remove(&(id as u64)) {
            state.pinned -= pinned_size(region.memory.len);
        }
    }

    /// These addresses, if a process on the host has registered them.
    pub(super) fn registered_on(&self, host: usize, start: usize, len: usize) -> Option<Spans> {
        let processes = self.processes.iter().filter(|(_, process)| process.host == host);
        processes.flat_map(|(_, process)| process.regions.values()).find_map(
            |Region { memory, .. }| {
                let offset = start.checked_sub(memory.start.addr())?;
                let segment = Segment::new(memory.start.wrapping_add(offset), len, 0);
                (offset.checked_add(len)? <= memory.len).then(|| Spans::new(&[segment]))?
            },
        )
    }

    /// The memory that a peer names, if its key, range and right are good.
    pub(super) fn locate(
        &self,
        process: usize,
        place: RemoteAddress,
        len: usize,
        right: Access,
    ) -> Option<Spans> {
        let region = self.processes[process].regions.get(&place.key)?;
        let offset = usize::try_from(place.address.checked_sub(region.base)?).ok()?;
        if !region.access.contains(right) || offset.checked_add(len)? > region.memory.len {
            return None;
        }
        Spans::new(&[Segment::new(region.memory.start.wrapping_add(offset), len, 0)])
    }
}
