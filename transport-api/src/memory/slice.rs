//! A piece of registered shared memory.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::Segment;
use super::region::Registration;
use super::{SharedMemory, Stamp, View, check_range, span};
use crate::Error;
use crate::sync::lock;

/// What slices of one region or one ring share.
struct Source {
    registration: Arc<Registration>,
    memory: SharedMemory,
    /// For a ring: how many slices hold each lease.
    leases: Box<[AtomicUsize]>,
    awaited: AtomicBool,
    waiter: Mutex<Option<Waker>>,
}

/// A range of registered [`SharedMemory`] to send from or receive into. Clones are cheap, so one
/// range can be in flight to several peers.
///
/// Others may change the bytes at any time, so it gives no reference to them:
///
/// ```compile_fail,E0608
/// fn first(slice: &evfab_api::Slice) -> u8 {
///     slice[0]
/// }
/// ```
#[derive(derive_more::Debug)]
#[debug("Slice({}..{})", self.offset, self.offset + self.len)]
pub struct Slice {
    source: Arc<Source>,
    offset: usize,
    len: usize,
    /// An index into `leases`; past its end for none.
    lease: usize,
}

const NO_LEASE: usize = usize::MAX;

impl Slice {
    pub(super) fn whole(registration: Arc<Registration>, memory: SharedMemory) -> Self {
        let len = memory.size();
        let (leases, awaited, waiter) = Default::default();
        let source = Source { registration, memory, leases, awaited, waiter };
        Self { source: Arc::new(source), offset: 0, len, lease: NO_LEASE }
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where it starts in its memory.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// A part of it; `range` counts from its own start. This does not allocate.
    pub fn slice(&self, range: Range<usize>) -> Result<Self, Error> {
        check_range(&range, self.len)?;
        Ok(self.leased(range, self.lease))
    }

    /// Reads its bytes in place.
    pub fn view(&self) -> View<'_> {
        View::new(&self.source.memory, self.offset..self.offset + self.len)
    }

    /// Copies bytes out; `offset` counts from the slice's start.
    pub fn read_at(&self, offset: usize, destination: &mut [u8]) -> Result<(), Error> {
        let range = span(offset, destination.len(), self.len)?;
        self.source.memory.read_at(self.offset + range.start, destination)
    }

    /// Copies bytes in; `offset` counts from the slice's start.
    pub fn write_at(&self, offset: usize, source: &[u8]) -> Result<(), Error> {
        let range = span(offset, source.len(), self.len)?;
        self.source.memory.write_at(self.offset + range.start, source)
    }

    /// The same range, in a new family of slices with `count` leases.
    pub(super) fn with_leases(&self, count: usize) -> Self {
        let source = Source {
            registration: self.source.registration.clone(),
            memory: self.source.memory.clone(),
            leases: (0..count).map(|_| AtomicUsize::new(0)).collect(),
            awaited: AtomicBool::new(false),
            waiter: Mutex::new(None),
        };
        Self { source: Arc::new(source), offset: self.offset, len: self.len, lease: NO_LEASE }
    }

    /// A part that holds `lease` until it and its clones are dropped.
    pub(super) fn leased(&self, range: Range<usize>, lease: usize) -> Self {
        assert!(range.end <= self.len);
        if let Some(holders) = self.source.leases.get(lease) {
            holders.fetch_add(1, Relaxed);
        }
        let offset = self.offset + range.start;
        Self { source: self.source.clone(), offset, len: range.len(), lease }
    }

    pub(super) fn is_held(&self, lease: usize) -> bool {
        self.source.leases[lease].load(SeqCst) > 0
    }

    /// Has the next lease that ends wake `waker`.
    pub(super) fn await_lease(&self, waker: &Waker) {
        *lock(&self.source.waiter) = Some(waker.clone());
        self.source.awaited.store(true, SeqCst);
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    pub(super) fn stamp(&self) -> &Stamp {
        &self.source.registration.stamp
    }

    pub(super) fn segment(&self) -> Segment {
        let start = self.source.memory.as_ptr().wrapping_add(self.offset);
        Segment::new(start, self.len, self.stamp().descriptor)
    }
}

impl Clone for Slice {
    fn clone(&self) -> Self {
        self.leased(0..self.len, self.lease)
    }
}

impl Drop for Slice {
    fn drop(&mut self) {
        let Source { leases, awaited, waiter, .. } = &*self.source;
        let last = leases.get(self.lease).is_some_and(|holders| holders.fetch_sub(1, SeqCst) == 1);
        if last && awaited.load(SeqCst) && awaited.swap(false, Acquire) {
            let waiter = lock(waiter).take();
            waiter.into_iter().for_each(Waker::wake);
        }
    }
}
