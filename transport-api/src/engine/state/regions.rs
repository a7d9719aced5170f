//! Registering memory, and letting go of it only when nothing can touch it.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use slab::Slab;

use super::channels::Channels;
use super::mailbox::{Dropped, Mailbox};
use super::properties::Properties;
use crate::error::cause;
use crate::memory::{Backing, Released, Stamp};
use crate::provider::{Provider, Quirks, Registered, RegistrationFailure, Segment, check_mapping};
use crate::{
    Access, Capabilities, Event, EventKind, HandleId, Memory, Refused, Region, RemoteHandle,
    SetupError, SharedMemory, Step,
};

/// Regions that are padded to a huge page: from this size, and while there are fewer than so many.
const SHORTEST_PADDED: usize = 32 << 10;
const MOST_PADDED: usize = 8;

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
pub(crate) struct Regions {
    live: Slab<Record>,
    retiring: Vec<Retiring>,
    /// The provider failed to close something, so a peer may reach exposed memory for ever.
    leak_exposed: bool,
}

impl Regions {
    /// How many regions are registered, and their bytes.
    pub(crate) fn usage(&self) -> (u64, u64) {
        (self.live.len() as u64, self.live.iter().map(|(_, record)| record.size as u64).sum())
    }

    pub(crate) fn never_free_shared_memory(&mut self) {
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

/// What a registration needs from the rest of the engine.
pub(crate) struct Registering<'a, P> {
    pub(crate) regions: &'a mut Regions,
    pub(crate) provider: &'a mut P,
    pub(crate) properties: &'a Properties,
    pub(crate) mailbox: &'a Arc<Mailbox>,
}

impl<P: Provider> Registering<'_, P> {
    pub(crate) fn allocate(&self, len: usize) -> Result<Memory, SetupError> {
        let is_worth_it = self.properties.quirks.contains(Quirks::SLOW_ON_SMALL_PAGES)
            && len >= SHORTEST_PADDED
            && self.regions.live.len() < MOST_PADDED;
        if is_worth_it { Memory::allocate_padded(len) } else { Memory::allocate(len) }
    }

    pub(crate) fn register(
        &mut self,
        mut memory: Memory,
        access: Access,
    ) -> Result<Region, Refused<Memory, SetupError>> {
        if access.intersects(Access::REMOTE) {
            return Err(Refused::new(memory, cause::NEEDS_SHARED.at(Step::Register).into()));
        }
        if self.properties.quirks.contains(Quirks::SLOW_ON_SMALL_PAGES) {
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

    pub(crate) fn register_shared(
        &mut self,
        memory: &SharedMemory,
        access: Access,
    ) -> Result<Region, SetupError> {
        if access.intersects(Access::REMOTE)
            && !self.properties.capabilities.contains(Capabilities::RMA)
        {
            return Err(cause::UNSUPPORTED.at(Step::Register).into());
        }
        if access.writes() && !memory.is_writable() {
            return Err(cause::READ_ONLY.at(Step::Register).into());
        }
        if self.properties.quirks.contains(Quirks::SLOW_ON_SMALL_PAGES) {
            memory.prefer_huge_pages();
        }
        let segment = Segment::new(memory.as_ptr(), memory.size(), 0);
        if memory.is_foreign() && segment.len > 0 {
            check_mapping(segment, access).map_err(|failure| failure.explain(segment.len))?;
        }
        // If the provider panics, peers may reach the memory for ever.
        let leaked_on_panic = ManuallyDrop::new(memory.clone());
        // SAFETY: shared memory lends no references, and an operation's slices keep it mapped. With a
        // remote right, `record` keeps a clone until no peer can reach it. Where a fence does not show
        // that, each channel keeps another until its endpoint has closed.
        let registered = unsafe { self.register_segment(segment, access) };
        let (memory, registered) = (ManuallyDrop::into_inner(leaked_on_panic), registered?);
        Ok(self.record(Backing::Shared(memory), segment.len, access, registered))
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
        let registered = if self.regions.live.len() >= self.properties.limits.regions {
            Err(RegistrationFailure::TooManyRegions { limit: self.properties.limits.regions })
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
            post(Dropped::Region(key, released));
        });
        let stamp = Stamp::new(self.properties.id, registered.descriptor, access);
        Region::new(backing, stamp, remote, Some(on_release))
    }
}

/// A region that the provider has just deregistered. Dropping this leaks memory that peers can reach.
pub(crate) struct Deregistered(ManuallyDrop<Option<SharedMemory>>);

impl Deregistered {
    pub(crate) fn exposed(&self) -> Option<&SharedMemory> {
        self.0.as_ref()
    }
}

impl Regions {
    /// # Safety
    ///
    /// As for [`Provider::deregister`].
    unsafe fn deregister(&mut self, provider: &mut impl Provider, id: usize) {
        // SAFETY: the caller's promise is passed on.
        if let Err(raw) = unsafe { provider.deregister(id) } {
            self.leak_exposed = true;
            tracing::error!(%raw, "cannot deregister; memory that peers can reach will leak");
        }
    }

    /// Deregisters the region for which `Dropped::Region` has come.
    pub(crate) fn release(&mut self, provider: &mut impl Provider, key: usize) -> Deregistered {
        let Record { id, exposed, .. } = self.live.remove(key);
        // After a panic, peers may still reach it.
        let exposed = ManuallyDrop::new(exposed);
        // SAFETY: the message is sent when the last buffer and slice of the region are gone.
        unsafe { self.deregister(provider, id) };
        Deregistered(exposed)
    }

    /// Keeps its memory until every channel has completed `fence`.
    pub(crate) fn retire_after(&mut self, fence: u64, region: Deregistered, released: Released) {
        self.retiring.push(Retiring {
            fence,
            exposed: ManuallyDrop::into_inner(region.0),
            released,
        });
    }

    /// Lets go of the regions whose fences have all ended.
    pub(crate) fn retire(&mut self, channels: &Channels, events: &mut Vec<Event>) {
        if self.retiring.is_empty() {
            return;
        }
        let fenced = channels.fenced();
        let retired: Vec<_> = self.retiring.extract_if(.., |r| r.fence <= fenced).collect();
        for Retiring { exposed, released, .. } in retired {
            self.let_go(exposed);
            let Some(context) = released.context else { continue };
            let memory = match released.backing {
                Backing::Private(memory) => Some(memory),
                Backing::Shared(_) => None,
            };
            events.push(Event::new(HandleId::TRANSPORT, context, EventKind::Deregistered(memory)));
        }
    }

    /// For the end of the transport.
    pub(crate) fn deregister_all(&mut self, provider: &mut impl Provider, channels: &Channels) {
        assert!(channels.are_closed_for_good());
        for id in self.live.iter().map(|(_, record)| record.id).collect::<Vec<_>>() {
            if !self.leak_exposed {
                // SAFETY: every endpoint has closed, none failed to, and no other can be opened.
                unsafe { self.deregister(provider, id) };
            }
        }
        for Record { exposed, .. } in std::mem::take(&mut self.live).drain() {
            self.let_go(exposed);
        }
        for retiring in std::mem::take(&mut self.retiring) {
            self.let_go(retiring.exposed);
        }
    }
}
