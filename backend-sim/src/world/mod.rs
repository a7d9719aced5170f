//! The discrete-event model.
//!
//! [`World`] is one state machine, with its methods spread over this module's files by subject. It
//! runs no user code except wakers, and knows nothing of tasks.

mod cache_prefetch;
#[allow(unsafe_code)]
mod delivery;
mod event_queue;
mod faults;
mod fifo;
mod handshake;
mod packet;
#[allow(unsafe_code)]
mod posting;
mod process_queues;
mod rdm;
mod regions;
mod report;
mod sleepers;
mod state;
mod teardown;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use evfab_api::Time;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use slab::Slab;

pub(crate) use self::faults::Order;
pub(crate) use self::posting::Transfer;
pub(crate) use self::rdm::{INJECT_SIZE, RdmCompletion};
pub(crate) use self::report::listing;
pub(crate) use self::sleepers::WakeFlag;

use self::event_queue::{Action, EventQueue};
use self::faults::Script;
use self::packet::Spares;
use self::sleepers::SleeperState;
use self::state::{Endpoints, Host, Process};
use self::wire::Outages;
use crate::timeline::Timeline;
use crate::{Network, Profile};

/// The first node's address. The others follow it.
const FIRST_IP: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
pub(crate) const MAX_NODES: usize = 1 << 16;

/// What one turn of a busy loop costs, at least and at most.
const SHORTEST_SPIN: Duration = Duration::from_nanos(500);
const LONGEST_SPIN: Duration = Duration::from_millis(1);

pub(crate) struct World {
    pub(crate) seed: u64,
    pub(crate) profile: Profile,
    pub(crate) network: Network,
    pub(crate) now: Time,
    pub(crate) random: ChaCha8Rng,
    pub(crate) hash: u64,
    pub(crate) timeline: Option<Timeline>,
    /// Crashes and restarts that the executor has yet to follow.
    pub(crate) orders: Vec<Order>,
    /// Turns of a busy loop since anything last happened.
    pub(crate) idle_spins: u64,
    /// A sleep has ended since the runtime last looked.
    pub(crate) alarm_rang: bool,
    last_activity: Time,

    pub(crate) hosts: Vec<Host>,
    /// By name in lower case.
    host_names: BTreeMap<String, usize>,
    pub(crate) processes: Slab<Process>,
    endpoints: Endpoints,
    pub(crate) rdm: rdm::Rdm,
    event_queue: EventQueue,
    outages: Outages,
    pub(crate) script: Script,
    sleepers: Slab<SleeperState>,
    alarms: BTreeSet<(Time, usize)>,
    /// Armed sleepers that wait for a time, back-offs aside.
    timed_sleepers: usize,
    spares: Spares,
    witnesses: Vec<regions::Witness>,
    last_serial: u64,
}

impl World {
    pub(crate) fn new(seed: u64, profile: Profile) -> Self {
        Self {
            seed,
            profile,
            network: Network::default(),
            now: Time::ZERO,
            random: ChaCha8Rng::seed_from_u64(seed),
            hash: 0,
            timeline: None,
            orders: Vec::new(),
            idle_spins: 0,
            alarm_rang: false,
            last_activity: Time::ZERO,
            hosts: Vec::new(),
            host_names: BTreeMap::new(),
            processes: Slab::new(),
            endpoints: Endpoints::default(),
            rdm: rdm::Rdm::default(),
            event_queue: EventQueue::default(),
            outages: Outages::default(),
            script: Script::default(),
            sleepers: Slab::new(),
            alarms: BTreeSet::new(),
            timed_sleepers: 0,
            spares: Spares::default(),
            witnesses: Vec::new(),
            last_serial: 0,
        }
    }

    pub(crate) fn add_host(&mut self, name: &str) -> usize {
        let host = self.hosts.len();
        let ip = Ipv4Addr::from_bits(FIRST_IP.to_bits() + host as u32);
        self.hosts.push(Host::new(name.into(), ip.into()));
        self.host_names.insert(name.to_ascii_lowercase(), host);
        self.draw_faults(host);
        host
    }

    pub(crate) fn host_named(&self, name: &str) -> Option<usize> {
        self.host_names.get(&name.to_ascii_lowercase()).copied()
    }

    fn host_at(&self, ip: IpAddr) -> Option<usize> {
        let IpAddr::V4(ip) = ip.to_canonical() else { return None };
        let host = ip.to_bits().checked_sub(FIRST_IP.to_bits())? as usize;
        (host < self.hosts.len()).then_some(host)
    }

    fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    /// Adds something that happened now to the trace hash.
    #[inline]
    fn witness(&mut self, place: usize, what: u64) {
        for word in [self.now.as_nanos(), place as u64, what] {
            self.hash = crate::arithmetic::mix(self.hash, word);
        }
    }

    /// Logs something rare, and puts it on the timeline.
    fn note(&mut self, host: usize, what: std::fmt::Arguments<'_>) {
        tracing::debug!(node = %self.hosts[host].name, time = ?self.now, "{what}");
        if let Some(timeline) = &mut self.timeline {
            timeline.add(host, what.to_string(), self.now, None);
        }
    }

    fn next_alarm(&self) -> Time {
        self.alarms.first().map_or(Time::NEVER, |(due, _)| *due)
    }

    pub(crate) fn next_due(&self) -> Time {
        self.event_queue.next_due().min(self.next_alarm()).min(self.script.next_due())
    }

    /// Whether anything is still to happen. Naps do not count, as they find nothing new.
    pub(crate) fn has_future(&self) -> bool {
        self.timed_sleepers > 0
            || self.event_queue.next_due().min(self.script.next_due()) < Time::NEVER
    }

    /// Runs everything that is due by `until`, and then it is that time.
    pub(crate) fn run_until(&mut self, until: Time) {
        loop {
            let due = self.next_due();
            if due > until || due == Time::NEVER {
                break;
            }
            self.now = self.now.max(due);
            if self.script.next_due() == due {
                self.strike_next();
            } else if let Some(action) = self.event_queue.pop_due(due) {
                (self.last_activity, self.idle_spins) = (self.now, 0);
                self.prefetch_arrivals();
                self.perform(action);
            } else {
                self.fire_next_alarm();
            }
        }
        self.now = self.now.max(until);
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::ReachPort(packet) => self.reach_port(packet),
            Action::Arrive(packet) => self.arrive(packet),
            Action::Resume(endpoint) => self.resume(endpoint),
            Action::GiveUp(endpoint, since) => self.give_up_if_stuck(endpoint, since),
            Action::ReleaseLate(process) => self.release_late(process, self.now),
            Action::Rdm(action) => self.perform_rdm(*action),
            Action::End(ending) => self.end_fault(ending),
        }
    }

    /// Lets the time of one turn of a busy loop pass. Turns get longer while nothing happens, as
    /// the loop may be waiting for a timer that only its engine knows of.
    pub(crate) fn spin(&mut self, idle_turns: u32) {
        let grown = SHORTEST_SPIN * (1 << (idle_turns / 32).min(11));
        let step = grown.min((self.now - self.last_activity) / 8).min(LONGEST_SPIN);
        let until = (self.now + step).min(self.event_queue.next_due()).min(self.next_alarm());
        self.idle_spins += 1;
        self.run_until(until.max(self.now + SHORTEST_SPIN));
    }
}
