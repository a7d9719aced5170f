//! The engine's registered region, and the claims on its ranges.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock};

use super::{Access, Buffer, Memory, Pool, RemoteHandle, SharedMemory, Slice, check_range};
use crate::error::cause;
use crate::sync::lock;
use crate::{Error, MemoryRegion, Step};

/// What the engine needs to know of a buffer's registration, copied to where it is cheap to read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stamp {
    /// The engine that registered the memory; 0 for none.
    pub(crate) owner: u64,
    pub(crate) descriptor: usize,
    pub(crate) access: Access,
    /// The owner if it may send from the memory, or else 0. One comparison then checks both.
    pub(crate) sender: u64,
    /// Likewise for receives.
    pub(crate) receiver: u64,
}

impl Stamp {
    pub(crate) fn new(owner: u64, descriptor: usize, access: Access) -> Self {
        let owner_with = |right| if access.contains(right) { owner } else { 0 };
        let (sender, receiver) = (owner_with(Access::SEND), owner_with(Access::RECEIVE));
        Self { owner, descriptor, access, sender, receiver }
    }
}

#[derive(Debug)]
pub(crate) enum Backing {
    Private(Memory),
    Shared(SharedMemory),
}

impl Backing {
    fn size(&self) -> usize {
        match self {
            Self::Private(memory) => memory.0.len(),
            Self::Shared(memory) => memory.size(),
        }
    }
}

/// A region's memory once nothing refers to it, on its way to be deregistered.
#[derive(Debug)]
pub(crate) struct Released {
    pub(crate) backing: Backing,
    /// The context for a `Deregistered` event, if one was asked for.
    pub(crate) context: Option<u64>,
}

/// What a region and everything carved from it share.
pub(super) struct Registration {
    pub(super) stamp: Stamp,
    backing: Backing,
    remote: Option<RemoteHandle>,
    /// Start and end of each range that a pool has.
    claims: Mutex<BTreeMap<usize, usize>>,
    farewell: OnceLock<u64>,
    on_release: Option<Box<dyn FnOnce(Released) + Send + Sync>>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(on_release) = self.on_release.take() {
            let backing = std::mem::replace(&mut self.backing, Backing::Private(Vec::new().into()));
            on_release(Released { backing, context: self.farewell.get().copied() });
        }
    }
}

/// Exclusive use of a range of private memory.
pub(super) struct Claim {
    registration: Arc<Registration>,
    range: Range<usize>,
}

impl Claim {
    fn new(registration: &Arc<Registration>, range: Range<usize>) -> Result<Self, Error> {
        if matches!(registration.backing, Backing::Shared(_)) {
            return Err(cause::NEEDS_PRIVATE.at(Step::UseMemory));
        }
        check_range(&range, registration.backing.size())?;
        if range.is_empty() {
            return Err(cause::EMPTY_MEMORY.at(Step::UseMemory));
        }
        let mut claims = lock(&registration.claims);
        if claims.range(..range.end).next_back().is_some_and(|(_, end)| *end > range.start) {
            return Err(cause::RANGE_TAKEN.at(Step::UseMemory));
        }
        claims.insert(range.start, range.end);
        Ok(Self { registration: registration.clone(), range })
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        let Backing::Private(memory) = &self.registration.backing else {
            unreachable!("`new` takes private memory only");
        };
        memory.0.start().map_addr(|start| start.saturating_add(self.range.start))
    }

    pub(super) fn len(&self) -> usize {
        self.range.len()
    }

    pub(super) fn stamp(&self) -> Stamp {
        self.registration.stamp
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock(&self.registration.claims).remove(&self.range.start);
    }
}

/// The [`MemoryRegion`] of the backends that are built on the engine. It can go to another thread.
#[derive(derive_more::Debug)]
#[debug("Region({} bytes, {:?})", self.size, self.access)]
pub struct Region {
    /// `None` after `deregister`.
    registration: Option<Arc<Registration>>,
    size: usize,
    access: Access,
}

impl Region {
    pub(crate) fn new(
        backing: Backing,
        stamp: Stamp,
        remote: Option<RemoteHandle>,
        on_release: Option<Box<dyn FnOnce(Released) + Send + Sync>>,
    ) -> Self {
        let size = backing.size();
        let (claims, farewell) = Default::default();
        let registration = Registration { stamp, backing, remote, claims, farewell, on_release };
        Self { registration: Some(Arc::new(registration)), size, access: stamp.access }
    }

    /// A region that no transport knows, as the source of buffers in mocks and in backends that
    /// implement the traits outright.
    pub fn unregistered(memory: Memory) -> Self {
        Self::without_owner(Backing::Private(memory))
    }

    /// Like [`unregistered`](Self::unregistered), as the source of slices.
    pub fn unregistered_shared(memory: SharedMemory) -> Self {
        Self::without_owner(Backing::Shared(memory))
    }

    fn without_owner(backing: Backing) -> Self {
        Self::new(backing, Stamp::new(0, 0, Access::LOCAL), None, None)
    }

    pub(crate) fn stamp(&self) -> Result<Stamp, Error> {
        self.registration().map(|registration| registration.stamp)
    }

    fn registration(&self) -> Result<&Arc<Registration>, Error> {
        self.registration.as_ref().ok_or(cause::REGION_CLOSED.at(Step::UseMemory))
    }
}

impl MemoryRegion for Region {
    fn size(&self) -> usize {
        self.size
    }

    fn access(&self) -> Access {
        self.access
    }

    fn pool(&self, range: Range<usize>, buffer_size: usize) -> Result<Pool, Error> {
        Pool::new(Claim::new(self.registration()?, range)?, buffer_size)
    }

    fn buffer(&self, range: Range<usize>) -> Result<Buffer, Error> {
        let len = range.len();
        let taken = self.pool(range, len)?.take();
        let mut buffer = taken.ok_or(cause::POOL_EMPTY.at(Step::UseMemory))?;
        buffer.set_len(len);
        Ok(buffer)
    }

    fn slice(&self, range: Range<usize>) -> Result<Slice, Error> {
        let registration = self.registration()?;
        let Backing::Shared(memory) = &registration.backing else {
            return Err(cause::NEEDS_SHARED.at(Step::UseMemory));
        };
        Slice::whole(registration.clone(), memory.clone()).slice(range)
    }

    fn remote_handle(&self) -> Result<RemoteHandle, Error> {
        self.registration()?.remote.ok_or(cause::NO_REMOTE_RIGHT.at(Step::UseMemory))
    }

    fn share(&self) -> Option<Self> {
        Some(Self { registration: Some(self.registration.clone()?), ..*self })
    }

    fn deregister(&mut self, context: u64) {
        if let Some(registration) = self.registration.take() {
            registration.farewell.get_or_init(|| context);
        }
    }
}
