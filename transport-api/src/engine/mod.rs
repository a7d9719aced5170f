//! Turns a [`Provider`] into a transport that keeps the contract.
//!
//! [`Core`] is one state machine, with its methods spread over this module's files by subject.
//! The handles share it through a `RefCell`. A waker or a log subscriber may run, and panic, while
//! that is borrowed. Memory that the provider may still use must then leak rather than come free.

mod channel;
mod closing;
mod completions;
mod connecting;
mod handles;
mod lending;
mod listening;
mod mailbox;
#[allow(unsafe_code)]
mod outbox;
#[allow(unsafe_code)]
mod posting;
mod queue;
#[allow(unsafe_code)]
mod regions;
mod room;
mod sources;
mod timers;
mod waiting;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

use slab::Slab;

pub use handles::{Engine, EngineAcceptor, EngineChannel, EngineConnector};

use self::channel::ChannelState;
use self::lending::Lender;
use self::listening::{Listener, PendingRequest};
use self::mailbox::{Letter, Mailbox};
use self::regions::Regions;
use self::room::Budget;
use self::sources::Sources;
use self::timers::Timers;
use self::waiting::Pace;
use crate::provider::{Batch, ControlEvent, Dialect, Provider, Quirks, Sleeper};
use crate::{
    Capabilities, Event, EventKind, HandleId, Limits, Step, Time, TransportCounters, TransportInfo,
};

/// Entries taken from the event queue in one poll.
const CONTROL_BATCH: usize = 64;

/// A number that nothing else in the process has.
fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

struct Core<P: Provider> {
    provider: P,
    sleeper: Rc<dyn Sleeper>,
    waker: Waker,
    /// Marks the memory that is registered here.
    id: u64,
    limits: Limits,
    capabilities: Capabilities,
    dialect: Dialect,
    quirks: Quirks,
    /// Messages shorter than this are injected.
    inject_below: usize,

    channels: Slab<ChannelState>,
    listeners: Slab<Listener>,
    requests: BTreeMap<u64, PendingRequest>,
    regions: Regions,
    lenders: Slab<Lender>,
    sources: Sources,
    timers: Timers,
    mailbox: Arc<Mailbox>,
    send_budget: Budget,
    receive_budget: Budget,
    pace: Pace,

    /// What the next poll hands over.
    events: Vec<Event>,
    batch: Batch,
    /// Channels whose endpoint is stopped, and whose buffers the next poll gives back.
    reaping: Vec<usize>,
    /// Set when `do_chores` has something to do.
    chores: bool,
    last_serial: u32,
    last_fence: u64,
    /// Its `traffic` has the channels that were freed.
    totals: TransportCounters,
    dropped: bool,
}

impl<P: Provider> Core<P> {
    fn new(provider: P, info: &TransportInfo) -> Self {
        let sleeper = provider.sleeper();
        let limits = info.limits;
        Self {
            waker: sleeper.waker(),
            mailbox: Arc::new(Mailbox::new(sleeper.waker())),
            sleeper,
            id: unique_id(),
            limits,
            capabilities: info.capabilities,
            dialect: provider.dialect(),
            quirks: provider.quirks(),
            inject_below: if limits.inject_size == 0 { 0 } else { limits.inject_size + 1 },
            provider,
            channels: Slab::new(),
            listeners: Slab::new(),
            requests: BTreeMap::new(),
            regions: Regions::default(),
            lenders: Slab::new(),
            sources: Sources::default(),
            timers: Timers::default(),
            send_budget: Budget::new(limits.in_flight / 2),
            receive_budget: Budget::new(limits.in_flight / 2),
            pace: Pace::default(),
            events: Vec::new(),
            batch: Batch::new(),
            reaping: Vec::new(),
            chores: false,
            last_serial: 0,
            last_fence: 0,
            totals: TransportCounters::default(),
            dropped: false,
        }
    }

    fn new_id(&mut self, index: usize) -> HandleId {
        self.last_serial = self.last_serial.wrapping_add(1);
        HandleId::new(index as u32, self.last_serial)
    }

    #[inline(always)]
    fn poll(&mut self, events: &mut Vec<Event>) -> usize {
        let before = events.len();
        self.pace.armed = false;
        if self.mailbox.has_mail() {
            self.read_mail();
        }
        if self.read_completions(Some(events)) {
            self.pace.restless = 0;
        } else {
            self.pace.count_empty_poll();
        }
        let tick = self.provider.coarse_now();
        if self.pace.service_is_due(tick) {
            self.service(tick);
        }
        if self.chores {
            self.do_chores();
        }
        if !self.events.is_empty() {
            self.pace.restless = 0;
            if events.is_empty() {
                std::mem::swap(events, &mut self.events);
            } else {
                events.append(&mut self.events);
            }
        }
        events.len() - before
    }

    /// The part of a poll that costs system calls, and so does not run every time.
    #[inline(never)]
    fn service(&mut self, tick: Time) {
        if self.pace.take_control_turn(tick) {
            self.read_control();
        }
        self.fire_timers();
        self.pace.schedule(tick, self.timers.next_due());
    }

    #[inline(never)]
    fn do_chores(&mut self) {
        while !self.reaping.is_empty() {
            self.reap();
        }
        self.chores = false;
        self.retire_regions();
        self.lend();
        self.announce_shared_room();
    }

    #[cold]
    fn read_mail(&mut self) {
        for letter in self.mailbox.take() {
            match letter {
                Letter::RegionReleased(key, released) => self.release_region(key, released),
                Letter::RequestDropped(id) => drop(self.reject_pending(id, &[])),
            }
        }
    }

    fn read_control(&mut self) {
        for _ in 0..CONTROL_BATCH {
            let Some(event) = self.provider.read_control() else { return };
            self.pace.restless = 0;
            self.on_control(event);
        }
        self.pace.read_control_soon();
    }

    fn on_control(&mut self, event: ControlEvent) {
        match event {
            ControlEvent::Resolved { channel, addresses } => self.on_resolved(channel, addresses),
            ControlEvent::Request { listener, request, peer, data } => {
                self.on_request(listener, request, peer, data);
            }
            ControlEvent::Connected { channel, data } => self.on_connected(channel, data),
            ControlEvent::Shutdown { channel } => self.on_shutdown(channel),
            ControlEvent::OperationFailed { op, raw } => self.on_op_failed(op, raw),
            ControlEvent::Error { source: HandleId::TRANSPORT, raw, .. } => {
                self.fail_all(self.dialect.decode_control(Step::Connected, raw, &[]));
            }
            ControlEvent::Error { source, raw, data } => match self.find(source) {
                Some(index) => self.on_channel_error(index, raw, data),
                None => self.on_listener_error(source, raw),
            },
        }
    }

    /// The index of a channel, unless it was freed.
    fn find(&self, id: HandleId) -> Option<usize> {
        self.channels.get(id.index()).filter(|channel| channel.id == id).map(|_| id.index())
    }

    fn emit(&mut self, index: usize, kind: EventKind) {
        let channel = &self.channels[index];
        self.events.push(Event::new(channel.id, channel.context, kind));
    }

    fn counters(&mut self) -> TransportCounters {
        if self.mailbox.has_mail() {
            self.read_mail();
        }
        let mut totals = self.totals;
        for (_, channel) in &self.channels {
            totals.traffic += channel.counters();
        }
        (totals.regions, totals.registered_bytes) = self.regions.usage();
        totals
    }

    /// Ends everything. Handles may outlive this, and then find their channels closed.
    fn shut_down(&mut self) {
        self.dropped = true;
        for index in self.listeners.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            self.stop_listening(index);
        }
        self.fail_all(crate::error::cause::TRANSPORT_CLOSED.at(Step::Connected));
        self.reap();
        // A panic during an earlier `reap` can have left an endpoint open.
        for index in self.channels.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            self.close_endpoint(index);
        }
        self.deregister_all();
        self.events.clear();
        self.mailbox = Arc::new(Mailbox::new(self.waker.clone()));
    }
}

impl<P: Provider> Drop for Core<P> {
    fn drop(&mut self) {
        // Only a panic leaves operations here. The provider may still have their addresses.
        for (_, channel) in &mut self.channels {
            channel.leak_operations();
        }
    }
}
