//! The sink that hands blocks to consumers.

use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use evfab_api::{Memory, Time};
use evfab_event_builder::{Block, BoxError, Config, Sink};

use super::client::Exported;
use super::dispatch::Dispatch;
use super::protocol::{Layout, MOST_BUILDERS, ToConsumer};
use super::server::{Shared, State};
use crate::local_socket::{self, Listener, Signal};
use crate::lockstep::block_until;
use crate::{Error, lock};

/// How long a run that is cut short waits for the workers.
const LAST_WAIT: Duration = Duration::from_millis(100);

/// A [`Sink`] that hands each block to one [`Worker`](super::Worker), without a copy.
///
/// While no worker is there or all are busy, it is not ready, so nothing is lost. The blocks that a
/// worker has taken when it dies count as [abandoned](Block::abandon), and the run goes on.
#[derive(Debug)]
pub struct Publisher {
    shared: Arc<Shared>,
    lockstep: Option<Duration>,
}

impl Publisher {
    /// Listens for consumers under `name`, which up to 64 builders of one host can share.
    ///
    /// # Errors
    ///
    /// If the name is not 1 to 64 letters, digits, `-`, `_` or `.`, or if a builder of this rank has it.
    pub fn new(name: &str, config: &Config, rank: usize) -> Result<Self, Error> {
        local_socket::check_name(name)?;
        let taken = |by: String| {
            Error::Settings(format!(
                "{by} {name:?} on this host already; give this run another name"
            ))
        };
        let claim = Listener::bind(name, &format!("builder-{rank}"))?;
        let claim = claim.ok_or_else(|| taken(format!("a builder of rank {rank} publishes")))?;
        let listener = (0..MOST_BUILDERS)
            .find_map(|place| Listener::bind(name, &place.to_string()).transpose());
        let listener =
            listener.ok_or_else(|| taken(format!("{MOST_BUILDERS} builders publish")))??;
        // With a credit to spare, the node notices workers that hang.
        let limit = config.credits.saturating_sub(1).max(1);
        let state = State {
            dispatch: Dispatch::new(limit),
            listeners: Some(Arc::new([listener, claim])),
            sockets: Vec::new(),
            sampling: Vec::new(),
            sample: None,
            sample_from: Instant::now(),
            takes_workers: true,
            is_parked: false,
        };
        let layout = Layout::new(limit, config.addresses.len());
        let shared =
            Arc::new(Shared { rank, layout, state: Mutex::new(state), signal: Signal::new()? });
        let for_thread = shared.clone();
        crate::spawn("consumers", move || for_thread.serve())?;
        Ok(Self { shared, lockstep: None })
    }

    /// Serves only [`Monitor`](super::Monitor)s, and drops each block. Put it in a
    /// [`Tee`](evfab_event_builder::Tee) with the sink that keeps the data.
    #[must_use]
    pub fn samples_only(self) -> Self {
        lock(&self.shared.state).takes_workers = false;
        self
    }

    /// For the simulator, whose time does not wait for a consumer: it blocks until a worker has
    /// finished with each block, so the same seed gives the same run. It fails after `patience`.
    #[must_use]
    pub fn lockstep(mut self, patience: Duration) -> Self {
        self.lockstep = Some(patience);
        self
    }

    /// How many workers are there now.
    pub fn workers(&self) -> usize {
        lock(&self.shared.state).dispatch.workers.iter().filter(|worker| !worker.is_leaving).count()
    }

    /// Whether `is_met` holds. If not, `waker` is used when it may.
    fn poll(&self, waker: &Waker, is_met: impl Fn(&State) -> bool) -> bool {
        let mut state = lock(&self.shared.state);
        state.dispatch.collect();
        if !is_met(&state) {
            state.dispatch.ask_for_wake();
            state.dispatch.collect();
        }
        state.dispatch.waiter = (!is_met(&state)).then(|| waker.clone());
        state.dispatch.waiter.is_none()
    }

    fn is_flushed(&self, waker: &Waker) -> bool {
        self.poll(waker, |state| state.dispatch.outstanding() == 0 && state.sample.is_none())
    }
}

impl Sink for Publisher {
    fn allocate(&mut self, len: usize) -> Result<Option<Memory>, BoxError> {
        let mut state = lock(&self.shared.state);
        if !state.takes_workers {
            return Ok(None);
        }
        let (memory, file) = Memory::allocate_exported(len)?;
        state.dispatch.memories.push(Exported { start: memory.as_ptr().addr(), len, file });
        Ok(Some(memory))
    }

    fn ready_at(&mut self, now: Time, waker: &Waker) -> Time {
        let has_room = |state: &State| !state.takes_workers || state.dispatch.has_room();
        if self.lockstep.is_some() || self.poll(waker, has_room) { now } else { Time::NEVER }
    }

    fn take(&mut self, block: Block) {
        let mut state = lock(&self.shared.state);
        let is_sampled = !state.sampling.is_empty()
            && state.sample.is_none()
            && Instant::now() >= state.sample_from;
        if is_sampled {
            state.sample = Some(block.clone());
        }
        if state.takes_workers {
            state.dispatch.push(block.clone());
        }
        let needs_thread =
            is_sampled || (state.takes_workers && std::mem::take(&mut state.is_parked));
        drop(state);
        if needs_thread {
            self.shared.signal.raise();
        }
        // The last clone is this one, so the buffers come back on the simulation's thread.
        if let Some(patience) = self.lockstep
            && !block_until(patience, |waker| self.is_flushed(waker))
        {
            block.fail(format!("no worker finished with a block within {patience:?}"));
        }
    }

    fn flushed_at(&mut self, now: Time, waker: &Waker) -> Time {
        if self.lockstep.is_some() || self.is_flushed(waker) { now } else { Time::NEVER }
    }

    fn end_run(&mut self) -> Result<(), BoxError> {
        if !block_until(LAST_WAIT, |waker| self.is_flushed(waker)) {
            lock(&self.shared.state).dispatch.give_up();
        }
        Ok(())
    }
}

impl Drop for Publisher {
    /// The thread stays while a worker holds a block, whose buffers must not be used again.
    fn drop(&mut self) {
        let listeners = lock(&self.shared.state).listeners.take();
        self.shared.signal.raise();
        // Until the thread lets go of the listeners, it may add a consumer, and the name is not free.
        while listeners.as_ref().is_some_and(|listeners| Arc::strong_count(listeners) > 1) {
            std::thread::yield_now();
        }
        let mut state = lock(&self.shared.state);
        state.dispatch.give_up();
        let unheard = std::iter::from_fn(|| listeners.as_ref()?[0].accept().map(Arc::new));
        for socket in state.sockets.iter().cloned().chain(unheard) {
            socket.send(&ToConsumer::End, None);
        }
    }
}
