//! One node's program: its state, its loop and its phases.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::provider::{EngineAcceptor, EngineChannel};
use evfab_api::{Access, Memory, Pool, ReceivePool, Region, Request, Time};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::model::{Life, Model, require};
use super::{FAULT_PHASE, Phase, Setup};
use crate::{Node, SimProvider, SimTransport, wait_for_events};

const BUSY: Duration = Duration::from_micros(200);
pub(super) const PORT: u16 = 7000;
pub(super) const BUFFER_SIZE: usize = 2048;
pub(super) const MAX_CHANNELS: usize = 6;
/// Enough for full receive queues on every channel, whatever is being sent.
const RECEIVE_BUFFERS: usize = 2 * 8 * MAX_CHANNELS;

/// A channel, and what its owner still means to do with it.
pub(super) struct Handle {
    pub(super) channel: EngineChannel<SimProvider>,
    pub(super) sends_wanted: usize,
    /// How many receives it keeps posted.
    pub(super) receives_wanted: usize,
    pub(super) closes_when_sent: bool,
}

pub(super) struct Actor {
    pub(super) node: Node,
    pub(super) life: Life,
    pub(super) setup: Setup,
    pub(super) random: ChaCha8Rng,
    pub(super) phase: Phase,
    pub(super) acceptor: Option<EngineAcceptor<SimProvider>>,
    /// By the model's index.
    pub(super) handles: BTreeMap<usize, Handle>,
    pub(super) requests: Vec<Request>,
    pub(super) windows: Vec<(usize, Region)>,
    pub(super) send_pool: Pool,
    pub(super) receive_pool: Pool,
    pub(super) shared_pool: ReceivePool,
    pub(super) transport: SimTransport,
}

pub(super) async fn live(node: Node, index: usize, setup: Setup, model: Rc<RefCell<Model>>) {
    let mut actor = Actor::new(node, index, setup);
    let mut events = Vec::new();
    loop {
        if actor.transport.now() < Time::ZERO + FAULT_PHASE && actor.random.random_ratio(1, 32) {
            // A program that is busy with other work lets its queues fill.
            let work = model.borrow().simulation.sleep(BUSY);
            work.await;
        }
        wait_for_events(&actor.transport, &mut events).await;
        let model = &mut model.borrow_mut();
        // The model must be up to date before the next call, as the engine is.
        let mut timers = Vec::new();
        events.drain(..).for_each(|event| timers.extend(actor.react(model, event)));
        timers.into_iter().for_each(|due| actor.on_timer(model, due));
        actor.advance(model);
        if actor.random.random_ratio(1, 4) {
            actor.check_sleep();
        }
    }
}

/// Tries until no fault strikes.
fn pool(transport: &SimTransport, count: usize) -> Pool {
    let size = count * BUFFER_SIZE;
    let mut memory = Memory::from(vec![0; size]);
    let start = memory.as_ptr();
    for _ in 0..100 {
        match transport.register(memory, Access::LOCAL) {
            Ok(region) => return region.pool(0..size, BUFFER_SIZE).expect("the region is new"),
            Err(refused) => memory = refused.value,
        }
        let is_back = (memory.as_ptr(), memory.len()) == (start, size);
        require!(12, is_back, "a failed registration gave back other memory");
    }
    panic!("contract 12 is broken: registration fails for ever");
}

impl Actor {
    fn new(node: Node, index: usize, setup: Setup) -> Self {
        let (transport, life) =
            (node.open_with(&setup.options), Life { node: index, restarts: node.restarts() });
        let mut random = ChaCha8Rng::seed_from_u64(setup.seed);
        random.set_stream(!(life.restarts << 8 | index as u64));
        let shared = pool(&transport, MAX_CHANNELS + random.random_range(0..8usize));
        let actor = Self {
            node,
            life,
            setup,
            random,
            phase: Phase::Faults,
            acceptor: None,
            handles: BTreeMap::new(),
            requests: Vec::new(),
            windows: Vec::new(),
            send_pool: pool(&transport, 48),
            receive_pool: pool(&transport, RECEIVE_BUFFERS),
            shared_pool: ReceivePool::new(shared, MAX_CHANNELS).expect("it has a buffer for each"),
            transport,
        };
        actor.wake_at(actor.transport.now());
        Phase::AFTER_FAULTS.into_iter().for_each(|phase| actor.wake_at(phase.start(setup.profile)));
        actor
    }

    /// A program may go to sleep straight after its calls, and must not if they left it an event.
    fn check_sleep(&self) {
        if self.transport.prepare_wait() {
            let mut events = Vec::new();
            self.transport.poll(&mut events);
            require!(15, events.is_empty(), "{} could have slept on {events:?}", self.node.name());
        }
    }

    fn wake_at(&self, due: Time) {
        self.transport.set_timer(due, due.as_nanos());
    }

    fn on_timer(&mut self, model: &mut Model, due: Time) {
        let now = self.transport.now();
        let is_punctual = due <= now && now <= due + Duration::from_millis(2);
        require!(15, is_punctual, "a timer for {due:?} fired at {now:?}");
        if self.acceptor.is_none() {
            let listening = self.transport.listen(&self.node.address(PORT), 0);
            self.acceptor = Some(listening.expect("the port is free"));
        }
        match Phase::AFTER_FAULTS.into_iter().find(|phase| phase.start(self.setup.profile) == due) {
            Some(phase) => self.enter(model, phase),
            None if now < Time::ZERO + FAULT_PHASE => {
                (0..self.random.random_range(1..=3)).for_each(|_| self.random_operation(model));
                let pause = Duration::from_nanos(self.random.random_range(1..80_000));
                self.wake_at(now + pause);
            }
            None => {}
        }
    }

    fn enter(&mut self, model: &mut Model, phase: Phase) {
        self.phase = phase;
        match phase {
            Phase::Faults => {}
            // One more message shows a peer that is gone without a word.
            Phase::Settle => self.handles.values_mut().for_each(|handle| {
                handle.sends_wanted += 1;
                handle.receives_wanted = handle.receives_wanted.max(1);
            }),
            Phase::Close => {
                for end in self.handles.keys().copied().collect::<Vec<_>>() {
                    self.close(model, end, Duration::from_millis(100));
                }
                while !self.windows.is_empty() {
                    self.retire_window(model);
                }
            }
            Phase::Recover => {
                self.check_nothing_is_held();
                let next = (self.life.node + 1) % self.setup.nodes;
                let handle = self.connect(model, next, Duration::from_millis(100), false);
                // It never receives what its peer sends, which must not hold up its close.
                handle.receives_wanted = 0;
                (handle.sends_wanted, handle.closes_when_sent) = (40, true);
            }
        }
    }

    fn check_nothing_is_held(&self) {
        let name = self.node.name();
        for pool in [&self.send_pool, &self.receive_pool, self.shared_pool.pool()] {
            let missing = pool.count() - pool.available();
            require!(14, missing == 0, "{name} lacks {missing} buffers after every Closed");
        }
        let counters = self.transport.counters();
        let held = (counters.channels, counters.regions);
        require!(
            14,
            held == (0, 3),
            "{name} has {held:?} channels and regions, not just its 3 pools"
        );
    }
}
