//! Registering memory, and letting go of it only when nothing can touch it.

use std::mem::ManuallyDrop;

use slab::Slab;

use super::Core;
use super::mailbox::Letter;
use crate::error::cause;
use crate::memory::{Backing, Released, Stamp};
use crate::provider::{Provider, Quirks, Registered, RegistrationFailure, Segment, check_mapping};
use crate::{
    Access, Capabilities, Event, EventKind, HandleId, Memory, Refused, Region, RemoteHandle,
    SetupError, SharedMemory, Step,
};

struct Record {
    id: usize,
    size: usize,
    /// Memory with a remote right. This clone keeps it mapped whatever becomes of the region.
    exposed: Option<SharedMemory>,
}

/// A region that is deregistered, but on which an RMA may still be under way.
struct Retiring {
    fence: u64,
    exposed: Option<SharedMemory>,
    released: Released,
}

#[derive(Default)]
pub(super) struct Regions {
    live: Slab<Record>,
    retiring: Vec<Retiring>,
    /// The provider failed to close something, so a peer may reach exposed memory for ever.
    leak_exposed: bool,
}

impl Regions {
    /// How many regions are registered, and their bytes.
    pub(super) fn usage(&self) -> (u64, u64) {
        (self.live.len() as u64, self.live.iter().map(|(_, record)| record.size as u64).sum())
    }

    pub(super) fn never_free_shared_memory(&mut self) {
        self.leak_exposed = true;
    }

    fn let_go(&self, exposed: Option<SharedMemory>) {
        if self.leak_exposed {
            std::mem::forget(exposed);
        }
    }
}

impl Drop for Regions {
    fn drop(&mut self) {
        // Only a panic leaves anything here.
        self.live.drain().for_each(|record| std::mem::forget(record.exposed));
        self.retiring.drain(..).for_each(|retiring| std::mem::forget(retiring.exposed));
    }
}

impl<P: Provider> Core<P> {
    pub(super) fn register(
        &mut self,
        mut memory: Memory,
        access: Access,
    ) -> Result<Region, Refused<Memory, SetupError>> {
        if access.intersects(Access::REMOTE) {
            return Err(Refused::new(memory, cause::NEEDS_SHARED.at(Step::Register).into()));
        }
        if self.quirks.contains(Quirks::SLOW_ON_SMALL_PAGES) {
            memory.prefer_huge_pages();
        }
        let segment = Segment::new(memory.as_mut_ptr(), memory.len(), 0);
        // SAFETY: there is no remote right, so the provider touches the memory only for operations,
        // whose buffers keep it alive.
        match unsafe { self.register_segment(segment, access) } {
            Ok(registered) => {
                Ok(self.record(Backing::Private(memory), segment.len, access, registered))
            }
            Err(error) => Err(Refused::new(memory, error)),
        }
    }

    pub(super) fn register_shared(
        &mut self,
        memory: &SharedMemory,
        access: Access,
    ) -> Result<Region, SetupError> {
        if access.intersects(Access::REMOTE) && !self.capabilities.contains(Capabilities::RMA) {
            return Err(cause::UNSUPPORTED.at(Step::Register).into());
        }
        if access.writes() && !memory.is_writable() {
            return Err(cause::READ_ONLY.at(Step::Register).into());
        }
        let segment = Segment::new(memory.as_ptr(), memory.size(), 0);
        if memory.is_foreign() && segment.len > 0 {
            check_mapping(segment, access).map_err(|failure| failure.explain(segment.len))?;
        }
        // SAFETY: shared memory lends no references. With a remote right, `record` keeps a clone
        // until `retire_regions` or `deregister_all` knows that no peer can reach it.
        let registered = unsafe { self.register_segment(segment, access) }?;
        Ok(self.record(Backing::Shared(memory.clone()), segment.len, access, registered))
    }

    /// # Safety
    ///
    /// As for [`Provider::register`].
    unsafe fn register_segment(
        &mut self,
        memory: Segment,
        access: Access,
    ) -> Result<Registered, SetupError> {
        if memory.len == 0 {
            return Err(cause::EMPTY_MEMORY.at(Step::Register).into());
        }
        if access.is_empty() {
            return Err(cause::NO_RIGHTS.at(Step::Register).into());
        }
        // Regions that were dropped must not count against the limits.
        self.read_mail();
        let registered = if self.regions.live.len() >= self.limits.regions {
            Err(RegistrationFailure::TooManyRegions { limit: self.limits.regions })
        } else {
            // SAFETY: the caller's promise is passed on.
            unsafe { self.provider.register(memory, access) }
        };
        registered.map_err(|failure| {
            tracing::info!(size = memory.len, ?failure, "registration failed");
            failure.explain(memory.len)
        })
    }

    fn record(
        &mut self,
        backing: Backing,
        size: usize,
        access: Access,
        registered: Registered,
    ) -> Region {
        let exposed = match &backing {
            Backing::Shared(memory) if access.intersects(Access::REMOTE) => Some(memory.clone()),
            _ => None,
        };
        let remote = exposed
            .is_some()
            .then(|| RemoteHandle::new(registered.key, registered.base, size as u64, access));
        let key = self.regions.live.insert(Record { id: registered.id, size, exposed });
        let post = self.mailbox.sender();
        let witness = self.provider.leak_witness(registered.id);
        let on_release = Box::new(move |released| {
            drop(witness);
            post(Letter::RegionReleased(key, released));
        });
        let stamp = Stamp { owner: self.id, descriptor: registered.descriptor, access };
        Region::new(backing, stamp, remote, Some(on_release))
    }

    /// # Safety
    ///
    /// As for [`Provider::deregister`].
    unsafe fn deregister(&mut self, id: usize) {
        // SAFETY: the caller's promise is passed on.
        if let Err(raw) = unsafe { self.provider.deregister(id) } {
            self.regions.leak_exposed = true;
            tracing::error!(%raw, "cannot deregister; memory that peers can reach will leak");
        }
    }

    pub(super) fn release_region(&mut self, key: usize, released: Released) {
        let Record { id, exposed, .. } = self.regions.live.remove(key);
        // After a panic, peers may still reach it.
        let exposed = ManuallyDrop::new(exposed);
        // SAFETY: the letter is sent when the last buffer and slice of the region are gone.
        unsafe { self.deregister(id) };
        let at_risk =
            exposed.as_ref().filter(|_| self.quirks.contains(Quirks::RMA_OUTLIVES_REGION));
        let fence = at_risk.map_or(0, |memory| self.fence_every_channel(memory));
        let exposed = ManuallyDrop::into_inner(exposed);
        self.regions.retiring.push(Retiring { fence, exposed, released });
        self.chores = true;
        self.stir();
    }

    /// A fence's acknowledgement follows whatever transfer the peer had begun. That includes
    /// channels that the engine has not seen connect yet.
    fn fence_every_channel(&mut self, exposed: &SharedMemory) -> u64 {
        self.last_fence += 1;
        let reachable = self.channels.iter().filter(|(_, channel)| channel.has_endpoint);
        for index in reachable.map(|(index, _)| index).collect::<Vec<_>>() {
            let channel = &mut self.channels[index];
            channel.fences.wanted = self.last_fence;
            if self.quirks.contains(Quirks::RMA_OUTLIVES_FENCE) {
                channel.kept_mapped.push(exposed.clone());
            }
            self.tend(index);
        }
        self.last_fence
    }

    /// Lets go of the regions whose fences have all ended.
    pub(super) fn retire_regions(&mut self) {
        if self.regions.retiring.is_empty() {
            return;
        }
        let unfenced = self.channels.iter().filter_map(|(_, channel)| {
            let fences = &channel.fences;
            (channel.has_endpoint && fences.wanted > fences.done).then_some(fences.done)
        });
        let fenced = unfenced.min().unwrap_or(u64::MAX);
        let retired: Vec<_> = self.regions.retiring.extract_if(.., |r| r.fence <= fenced).collect();
        for Retiring { exposed, released, .. } in retired {
            self.regions.let_go(exposed);
            let Some(context) = released.context else { continue };
            let memory = match released.backing {
                Backing::Private(memory) => Some(memory),
                Backing::Shared(_) => None,
            };
            self.events.push(Event::new(
                HandleId::TRANSPORT,
                context,
                EventKind::Deregistered(memory),
            ));
        }
    }

    /// For the end of the transport, once every endpoint is closed.
    pub(super) fn deregister_all(&mut self) {
        assert!(self.dropped);
        for id in self.regions.live.iter().map(|(_, record)| record.id).collect::<Vec<_>>() {
            // SAFETY: every channel is closed, and a transport that was dropped opens no other.
            unsafe { self.deregister(id) };
        }
        for Record { exposed, .. } in std::mem::take(&mut self.regions.live).drain() {
            self.regions.let_go(exposed);
        }
        for retiring in std::mem::take(&mut self.regions.retiring) {
            self.regions.let_go(retiring.exposed);
        }
    }
}
