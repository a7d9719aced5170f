//! Turns a [`Provider`] into a transport that keeps the contract.
//!
//! [`Core`] is one state machine. Its state is in the parts of [`state`], which own their fields.
//! The other files here are the steps that involve several parts, by subject.
//!
//! The handles share the core through a `RefCell`. A waker or a log subscriber may run, and panic,
//! while that is borrowed. Memory that the provider may still use must then leak rather than come free.

mod accepting;
mod back_pressure;
mod closing;
mod completions;
mod connecting;
#[allow(unsafe_code)]
mod event_slot;
mod handles;
#[allow(unsafe_code)]
mod posting;
mod receive_refill;
mod registering;
mod state;
mod waiting;

use std::sync::Arc;

pub use handles::{Engine, EngineAcceptor, EngineChannel, EngineConnector};

use self::state::budgets::Budgets;
use self::state::channels::Channels;
use self::state::listeners::Listeners;
use self::state::local_addresses::LocalAddresses;
use self::state::mailbox::{Dropped, Mailbox};
use self::state::poll_schedule::PollSchedule;
pub(crate) use self::state::properties::Properties;
use self::state::receive_pools::ReceivePools;
use self::state::regions::Regions;
use self::state::timers::Timers;
use crate::provider::{Batch, ControlEvent, Polled, Provider};
use crate::{Event, EventKind, HandleId, Step, Time, TransportCounters, TransportInfo};

/// Entries taken from the event queue in one poll.
const CONTROL_BATCH: usize = 64;

struct Core<P: Provider> {
    provider: P,
    properties: Properties,
    channels: Channels,
    listeners: Listeners,
    regions: Regions,
    receive_pools: ReceivePools,
    local_addresses: LocalAddresses,
    budgets: Budgets,
    timers: Timers,
    schedule: PollSchedule,
    mailbox: Arc<Mailbox>,
    /// What the provider's completion queue has just given.
    batch: Batch,
    /// What the next poll hands over.
    events: Vec<Event>,
}

impl<P: Provider> Core<P> {
    fn new(provider: P, info: &TransportInfo) -> Self {
        let schedule = PollSchedule::new(provider.sleeper());
        Self {
            properties: Properties::new(&provider, info),
            provider,
            channels: Channels::default(),
            listeners: Listeners::default(),
            regions: Regions::default(),
            receive_pools: ReceivePools::default(),
            local_addresses: LocalAddresses::default(),
            budgets: Budgets::new(info.limits.in_flight),
            timers: Timers::default(),
            mailbox: Arc::new(Mailbox::new(schedule.waker().clone())),
            schedule,
            batch: Batch::new(),
            events: Vec::new(),
        }
    }

    /// The two usual polls, which find nothing or one plain completion, end here with no call.
    #[inline(always)]
    fn poll(&mut self, events: &mut Vec<Event>) -> usize {
        if self.mailbox.unread() | self.events.len() | self.batch.len() != 0 {
            return self.poll_with_backlog(events);
        }
        // It is empty already, but now the compiler knows that too.
        self.batch.clear();
        match self.provider.read_completions(&mut self.batch) {
            Polled::Empty => {
                self.schedule.disarm();
                self.schedule.count_empty_poll();
                self.end_usual_poll(0, events)
            }
            Polled::Entries => {
                if !self.complete_lone(events) {
                    return self.poll_on(Polled::Entries, events);
                }
                self.schedule.end_idleness();
                self.end_usual_poll(1, events)
            }
            failure => self.poll_on(failure, events),
        }
    }

    #[inline(always)]
    fn end_usual_poll(&mut self, emitted: usize, events: &mut Vec<Event>) -> usize {
        let tick = self.provider.coarse_now();
        if self.schedule.has_chores(tick) {
            return emitted + self.end_poll_with_chores(tick, events);
        }
        emitted
    }

    /// A poll that begins with messages, events or entries waiting.
    #[inline(never)]
    fn poll_with_backlog(&mut self, events: &mut Vec<Event>) -> usize {
        self.schedule.disarm();
        if self.mailbox.has_messages() {
            self.read_mailbox();
        }
        let found_work = self.read_completions();
        self.end_poll(found_work, events)
    }

    /// The rest of a poll that has read anything else.
    #[inline(never)]
    fn poll_on(&mut self, polled: Polled, events: &mut Vec<Event>) -> usize {
        self.schedule.disarm();
        let before = events.len();
        let found_work = self.on_polled(polled, Some(events));
        events.len() - before + self.end_poll(found_work, events)
    }

    #[inline(always)]
    fn end_poll(&mut self, found_work: bool, events: &mut Vec<Event>) -> usize {
        if found_work {
            self.schedule.found_work();
        } else {
            self.schedule.count_empty_poll();
        }
        let tick = self.provider.coarse_now();
        if self.schedule.has_chores(tick) {
            return self.end_poll_with_chores(tick, events);
        }
        self.hand_over(events)
    }

    #[cold]
    #[inline(never)]
    fn end_poll_with_chores(&mut self, tick: Time, events: &mut Vec<Event>) -> usize {
        if self.schedule.service_is_due(tick) {
            self.service(tick);
        }
        if self.schedule.has_deferred() {
            self.do_deferred();
        }
        self.hand_over(events)
    }

    /// Moves the events that wait to the caller's list, and returns how many they were.
    #[inline(always)]
    fn hand_over(&mut self, events: &mut Vec<Event>) -> usize {
        let count = self.events.len();
        if count > 0 {
            self.schedule.found_work();
            if events.is_empty() {
                std::mem::swap(events, &mut self.events);
            } else {
                events.append(&mut self.events);
            }
        }
        count
    }

    /// The part of a poll that costs system calls, and so does not run every time.
    #[inline(never)]
    fn service(&mut self, tick: Time) {
        if self.schedule.take_control_turn(tick) {
            self.read_control();
        }
        self.fire_timers();
        self.schedule.plan_service(tick, self.timers.next_due());
    }

    #[inline(never)]
    fn do_deferred(&mut self) {
        while self.channels.has_reaping() {
            self.reap();
        }
        self.schedule.clear_deferred();
        self.regions.retire(&self.channels, &mut self.events);
        self.refill_receives();
        self.announce_shared_room();
    }

    #[cold]
    fn read_mailbox(&mut self) {
        for message in self.mailbox.take() {
            match message {
                Dropped::Region(key, released) => self.release_region(key, released),
                Dropped::Request(id) => drop(self.listeners.reject(&mut self.provider, id, &[])),
            }
        }
    }

    fn read_control(&mut self) {
        for _ in 0..CONTROL_BATCH {
            let Some(event) = self.provider.read_control() else { return };
            self.schedule.found_work();
            self.on_control(event);
        }
        self.schedule.read_control_soon();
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
                self.fail_all(self.properties.dialect.decode_control(Step::Connected, raw, &[]));
            }
            ControlEvent::Error { source, raw, data } => match self.channels.find(source) {
                Some(index) => self.on_channel_error(index, raw, data),
                None => {
                    self.events.extend(self.listeners.on_error(&mut self.provider, source, raw))
                }
            },
        }
    }

    fn emit(&mut self, index: usize, kind: EventKind) {
        let channel = &self.channels[index];
        self.events.push(Event::new(channel.id, channel.context, kind));
    }

    fn counters(&mut self) -> TransportCounters {
        if self.mailbox.has_messages() {
            self.read_mailbox();
        }
        let mut totals = TransportCounters::default();
        (totals.channels, totals.traffic) = self.channels.totals();
        (totals.sleeps, totals.back_offs) = self.schedule.sleeps();
        (totals.regions, totals.registered_bytes) = self.regions.usage();
        totals.bytes_copied = self.provider.bytes_copied();
        totals
    }

    /// Ends everything. Handles may outlive this, and then find their channels closed.
    fn shut_down(&mut self) {
        self.channels.refuse_new();
        self.listeners.stop_all(&mut self.provider);
        self.fail_all(crate::error::cause::TRANSPORT_CLOSED.at(Step::Connected));
        self.reap();
        // A panic during an earlier `reap` can have left an endpoint open.
        for index in self.channels.indices(|_| true) {
            self.close_endpoint(index);
        }
        self.regions.deregister_all(&mut self.provider, &self.channels);
        self.events.clear();
        self.mailbox = Arc::new(Mailbox::new(self.schedule.waker().clone()));
    }
}

impl<P: Provider> Drop for Core<P> {
    fn drop(&mut self) {
        // Only a panic leaves operations here. The provider may still have their addresses.
        self.channels.leak_operations();
    }
}
