//! A consumer that gets its share of the blocks, in the builders' own memory.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Next;
use super::builders::{Builder, Builders, Session};
use super::protocol::{self, BUILDER_WAITS, Phase, Span, ToBuilder, WORKER_NAPS, WORKER_SLEEPS};
use crate::os::Lent;
use crate::{Error, StoredBlock};

/// Right after a block, a worker waits this long for several more. Waking it for each would cost the
/// builder more than the hand-over does.
const NAP: Duration = Duration::from_micros(200);

/// A slot that this process has taken.
#[derive(Debug)]
struct Lease {
    session: Arc<Session>,
    slot: usize,
    offer: u64,
    is_abandoned: AtomicBool,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let is_abandoned = *self.is_abandoned.get_mut() || std::thread::panicking();
        let Session { socket, slots } = &*self.session;
        slots.set(self.slot, if is_abandoned { Phase::Abandoned } else { Phase::Done }, self.offer);
        if slots.page.take_flag(BUILDER_WAITS) {
            socket.send(&ToBuilder::Wake, None);
        }
    }
}

/// A block that a [`Worker`] has taken. It derefs to its events, and may go to another thread.
///
/// Dropping it tells the builder that the events are dealt with, and frees its buffers. If it is
/// dropped by a panic, or its process dies, the builder counts them as lost.
#[derive(Debug)]
pub struct TakenBlock {
    block: StoredBlock,
    builder: usize,
    lease: Arc<Lease>,
}

impl TakenBlock {
    /// The rank that built it.
    pub fn builder(&self) -> usize {
        self.builder
    }

    /// Gives it back unused, so that the builder counts its events as lost.
    pub fn abandon(self) {
        self.lease.is_abandoned.store(true, Ordering::Relaxed);
    }
}

impl Deref for TakenBlock {
    type Target = StoredBlock;

    fn deref(&self) -> &StoredBlock {
        &self.block
    }
}

/// Takes blocks from all builders of this host that publish one name. Each block goes to one worker:
/// the one that holds the fewest. So a worker's blocks are in no particular order.
///
/// As an iterator it waits for each block, and ends when every builder has gone. An error concerns
/// one builder, such as [`Error::NodeDied`], and the others go on.
#[derive(Debug)]
pub struct Worker {
    builders: Builders,
    /// The place of the builder that is asked first.
    turn: usize,
}

impl Worker {
    /// Waits up to `patience` for the first builder. Others are found as they come.
    pub fn connect(name: &str, patience: Duration) -> Result<Self, Error> {
        Ok(Self { builders: Builders::connect(name, true, patience)?, turn: 0 })
    }

    /// The next block, if one comes within `timeout`.
    pub fn next_within(&mut self, timeout: Duration) -> Result<Next<TakenBlock>, Error> {
        let began = Instant::now();
        if self.builders.is_search_due() {
            self.builders.wait(Duration::ZERO);
        }
        let mut has_waited = false;
        loop {
            self.builders.errors.pop_front().map_or(Ok(()), Err)?;
            if let Some(block) = self.take() {
                return block.map(Next::Block);
            }
            let left = timeout.saturating_sub(began.elapsed());
            if self.builders.all.is_empty() {
                return Ok(Next::End);
            } else if left.is_zero() && has_waited {
                return Ok(Next::TimedOut);
            }
            let sessions = || self.builders.all.values().filter_map(Builder::session);
            let (flag, most) =
                if has_waited { (WORKER_SLEEPS, left) } else { (WORKER_NAPS, left.min(NAP)) };
            sessions().for_each(|session| session.slots.page.set_flag(flag));
            if sessions().all(|session| session.slots.first_offer().is_none()) {
                self.builders.wait(most);
                has_waited = true;
            }
        }
    }

    fn take(&mut self) -> Option<Result<TakenBlock, Error>> {
        let places =
            self.builders.all.range(self.turn..).chain(self.builders.all.range(..self.turn));
        let (place, lease) = places.into_iter().find_map(|(place, builder)| {
            let session = builder.session()?;
            let (offer, slot) = session.slots.first_offer()?;
            let lease = || Lease {
                session: session.clone(),
                slot,
                offer,
                is_abandoned: AtomicBool::new(false),
            };
            session.slots.claim(slot, Phase::Taken, offer).then(|| (*place, Arc::new(lease())))
        })?;
        self.turn = place + 1;
        let builder = self.builders.all.get_mut(&place)?;
        let Some(block) = open(builder, &lease) else {
            lease.is_abandoned.store(true, Ordering::Relaxed);
            return Some(Err(Error::Peer(
                "a builder offered a block that this worker cannot find".into(),
            )));
        };
        Some(Ok(TakenBlock { block, builder: builder.rank.unwrap_or(0), lease }))
    }
}

/// Whatever the descriptor refers to was sent before it, and may still be in the socket.
fn open(builder: &mut Builder, lease: &Arc<Lease>) -> Option<StoredBlock> {
    let Some((outline, spans)) = lease.session.slots.read(lease.slot)? else {
        builder.read(true);
        return protocol::read_copy(builder.copies.remove(&lease.slot)?);
    };
    if spans.iter().any(|span| span.memory >= builder.memories.len()) {
        builder.read(true);
    }
    let lend = |Span { memory, start, len }| {
        // SAFETY: each memory's seals were checked as it came. The builder keeps a taken block's
        // buffers out of use until the lease marks the slot, or the socket that it holds closes.
        let lent = unsafe {
            Lent::new(builder.memories.get(memory)?, start..start.checked_add(len)?, lease.clone())
        };
        lent.map(Bytes::from_owner)
    };
    let messages: Vec<_> = spans.into_iter().map(lend).collect::<Option<_>>()?;
    (messages.len() == outline.shares.len()).then(|| StoredBlock::new(outline, messages))
}

impl Iterator for Worker {
    type Item = Result<TakenBlock, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        Next::into_item(self.next_within(Duration::MAX))
    }
}
