//! The source that sends from a producer's ring.

use std::sync::Arc;
use std::task::Context;
use std::thread::JoinHandle;
use std::time::Duration;

use evfab_api::{Access, MemoryRegion, Ring, Slice, Time, Transport};
use evfab_event_builder::{BoxError, Config, FragmentHeader, PackError, Packer, Source, Supply};

use super::admission::{Admission, Stage};
use super::protocol::{
    self, FINISHED, FREE, IS_OPEN, Message, NEXT_ID, PRODUCER_WAITS, RING, SOURCE_WAITS, TAKEN,
    Terms, WAKE_AT_ID, WAKE_AT_POSITION, WANTED_ID, WRITTEN,
};
use crate::local_socket::{self, Listener, Signal};
use crate::page::Page;
use crate::{Error, lock};

const SMALLEST_RING: usize = 1 << 20;
const MOST_PIECES: usize = 1 << 20;

/// The fragments at the front of the ring whose headers are checked, and that make the next message.
#[derive(Clone, Copy, Debug)]
struct Batch {
    first: u64,
    end: u64,
    count: u64,
    len: usize,
    since: Time,
}

/// A [`Source`] whose fragments a [`Producer`](super::Producer) writes into a shared ring.
///
/// It takes one producer at a time. If that dies, its whole fragments are still sent, and the source
/// is silent until another comes. It needs a real backend, as simulated time waits for no process.
#[derive(Debug)]
pub struct RingSource {
    shared: Arc<Admission>,
    thread: Option<JoinHandle<()>>,
    memory: Slice,
    pieces: usize,
    /// `None` until the run has a producer.
    ring: Option<Ring>,
    batch: Option<Batch>,
    /// How long a batch waits to fill, and how often the ring is looked at.
    pause: Duration,
    longest_message: usize,
    /// Of late fragments, in this run.
    has_warned: bool,
}

impl RingSource {
    /// Registers a ring with room for all messages that `rank` can have in flight, and listens
    /// under `name`. The sources of one host can share a name.
    pub fn new(
        name: &str,
        transport: &impl Transport,
        config: &Config,
        rank: usize,
    ) -> Result<Self, Error> {
        Self::with_size(name, transport, config, rank, Self::default_size(config, rank))
    }

    /// The size of the ring that [`new`](Self::new) makes.
    pub fn default_size(config: &Config, rank: usize) -> usize {
        let builders =
            (0..config.addresses.len()).filter(|rank| config.role(*rank).is_builder()).count();
        let message = config.block_events.saturating_mul(config.fragment_size_of(rank));
        message.saturating_mul(config.credits.saturating_add(builders + 2)).max(SMALLEST_RING)
    }

    /// Like [`new`](Self::new), with a ring of `size` bytes: at least two of the longest fragments. A
    /// larger ring lets the producer go on for longer while the builders are busy.
    pub fn with_size(
        name: &str,
        transport: &impl Transport,
        config: &Config,
        rank: usize,
        size: usize,
    ) -> Result<Self, Error> {
        local_socket::check_name(name)?;
        let longest = config.fragment_size_of(rank);
        if size / 2 < longest.max(FragmentHeader::SIZE) {
            return Err(Error::Settings(format!(
                "a ring of {size} bytes has no room for two fragments of {longest}"
            )));
        }
        let listener = Listener::bind(name, &protocol::place(rank))?.ok_or_else(|| {
            Error::Settings(format!("a source of rank {rank} has {name:?} on this host already; give this run another name"))
        })?;
        let (page, file) = Page::create(size.saturating_add(RING))?;
        let memory = transport.register_shared(&page.0, Access::SEND)?.slice(RING..RING + size)?;
        let shared = Arc::new(Admission {
            rank,
            first_id: config.first_id,
            terms: Terms { run_number: 0, ring_size: size, longest, checksums: config.checksums },
            page,
            file,
            waker: transport.waker(),
            signal: Signal::new()?,
            state: Default::default(),
        });
        let for_thread = shared.clone();
        Ok(Self {
            thread: Some(crate::spawn("producer", move || for_thread.serve(&listener))?),
            shared,
            memory,
            pieces: config
                .credits
                .saturating_add(2)
                .saturating_mul(config.addresses.len())
                .min(MOST_PIECES),
            ring: None,
            batch: None,
            has_warned: false,
            pause: config.flush_after.min(config.deadline / 4) / 2,
            longest_message: config.block_events.saturating_mul(longest).min(size / 2),
        })
    }

    fn set_stage(&mut self, stage: Stage) {
        // Under the lock, or it could undo the admission of the new run's producer.
        let mut state = lock(&self.shared.state);
        state.stage = stage;
        self.shared.page.set(IS_OPEN, 0);
        drop(state);
        self.shared.signal.raise();
        self.wake_producer();
        (self.ring, self.batch, self.has_warned) = (None, None, false);
    }

    fn wake_producer(&self) {
        if self.shared.page.take_flag(PRODUCER_WAITS) {
            lock(&self.shared.state)
                .producer
                .as_ref()
                .map(|socket| socket.send(&Message::Wake, None));
        }
    }

    /// Adds fragments below `written` to the batch. Returns whether it can take no more.
    fn scan(&mut self, start: u64, written: u64, packer: &mut Packer) -> Result<bool, BoxError> {
        let Admission { page, terms, rank, .. } = &*self.shared;
        loop {
            let position = start + self.batch.map_or(0, |batch| batch.len as u64);
            let Some(left @ 1..) = written.checked_sub(position) else { return Ok(false) };
            let lens = FragmentHeader::SIZE as u64..=left.min(terms.longest as u64);
            let header = protocol::header_at(page, position);
            let header = header
                .filter(|header| lens.contains(&header.len) && header.source as usize == *rank);
            let header = header.ok_or_else(|| {
                format!("the producer has written a wrong header at byte {position} of its ring")
            })?;
            let (id, len, next) = (header.event, header.len as usize, packer.next_event());
            let batch = match &mut self.batch {
                // Late fragments make a batch of their own, which the packer counts and drops.
                Some(batch)
                    if id < batch.end
                        || (batch.first < next && id >= next)
                        || id >= packer.ids().end =>
                {
                    return Ok(true);
                }
                Some(batch) => batch,
                None => {
                    packer.skip_to(id);
                    if packer.is_full() && id < 1 << 62 {
                        return Ok(true);
                    }
                    self.batch.insert(Batch {
                        first: id,
                        end: id,
                        count: 0,
                        len: 0,
                        since: packer.now(),
                    })
                }
            };
            (batch.end, batch.count, batch.len) =
                (id.saturating_add(1), batch.count + 1, batch.len + len);
            if batch.count >= packer.wanted()
                || batch.end >= packer.ids().end
                || batch.len >= terms.ring_size / 2
            {
                return Ok(true);
            }
        }
    }

    fn supply(&mut self, ring: &mut Ring, packer: &mut Packer) -> Result<Supply, BoxError> {
        let page = self.shared.page.clone();
        // The run may have moved on, or have been told to end sooner, since the batch was begun.
        self.batch.take_if(|batch| {
            batch.first < packer.next_event()
                || batch.end >= packer.ids().end
                || batch.count >= packer.wanted()
        });
        let (is_finished, next_id) = (page.get(FINISHED) == 1, page.get(NEXT_ID));
        let (start, written) = (ring.taken_position(), page.get(WRITTEN));
        let is_complete = self.scan(start, written, packer)? || next_id >= packer.ids().end;
        let is_late = self.batch.is_some_and(|batch| batch.first < packer.next_event());
        let is_urgent = is_complete || is_late || is_finished;
        let due = self.batch.map_or(packer.now(), |batch| batch.since) + self.pause;
        match self.batch {
            Some(batch) if is_urgent || packer.now() >= due => {
                let Ok(fragments) = ring.take(batch.len) else {
                    return Ok(Supply::At(packer.now() + self.pause));
                };
                self.batch = None;
                page.set(TAKEN, ring.taken_position());
                match packer
                    .attach_at(batch.first..batch.end, batch.count, fragments)
                    .map_err(|refused| refused.error)
                {
                    Ok(()) => return Ok(Supply::More),
                    Err(PackError::Late { id, next }) => {
                        if !std::mem::replace(&mut self.has_warned, true) {
                            tracing::warn!(
                                rank = packer.rank(),
                                id,
                                next,
                                "the run has passed the producer's ids, so its fragments are lost"
                            );
                        }
                        return Ok(Supply::More);
                    }
                    Err(error) => return Err(error.into()),
                }
            }
            Some(_) => {}
            None if start < written => return Ok(Supply::More),
            None if is_finished => return Ok(Supply::End),
            None => packer.skip_to(next_id),
        }
        if packer.is_full() {
            return Ok(Supply::More);
        }
        let (position, id) = (start + self.longest_message as u64, packer.ids().end);
        page.set(WAKE_AT_POSITION, position.max(written + 1));
        page.set(WAKE_AT_ID, id);
        page.set_flag(SOURCE_WAITS);
        let has_come = page.get(WRITTEN) >= position.max(written + 1)
            || page.get(NEXT_ID) >= id
            || page.get(FINISHED) == 1;
        Ok(if has_come { Supply::More } else { Supply::At(due) })
    }
}

impl Source for RingSource {
    fn can_replay(&self) -> bool {
        false
    }

    fn start_run(&mut self, run_number: u64) -> Result<(), BoxError> {
        self.set_stage(Stage::Unserved(run_number));
        Ok(())
    }

    fn fill(&mut self, packer: &mut Packer) -> Supply {
        let mut ring = match self.ring.take() {
            Some(ring) => ring,
            None if !matches!(lock(&self.shared.state).stage, Stage::Served(_)) => {
                return Supply::At(Time::NEVER);
            }
            None => match Ring::new(self.memory.clone(), self.pieces) {
                Ok(ring) => ring.starting_at(self.shared.page.get(TAKEN)),
                Err(error) => return packer.fail(error),
            },
        };
        let supply = self.supply(&mut ring, packer).unwrap_or_else(|error| packer.fail(error));
        self.shared.page.set(WANTED_ID, packer.next_event());
        let mut free = ring.free_position();
        while let std::task::Poll::Ready(later) =
            ring.poll_free_position(free, &mut Context::from_waker(packer.waker()))
        {
            free = later;
        }
        if self.shared.page.get(FREE) != free || supply == Supply::End {
            self.shared.page.set(FREE, free);
            self.wake_producer();
        }
        self.ring = Some(ring);
        supply
    }

    fn end_run(&mut self) -> Result<(), BoxError> {
        self.set_stage(Stage::BetweenRuns);
        Ok(())
    }
}

impl Drop for RingSource {
    fn drop(&mut self) {
        lock(&self.shared.state).stage = Stage::Dropped;
        self.shared.signal.raise();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
