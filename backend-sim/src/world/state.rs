//! Hosts, the processes on them, and their endpoints.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::ops::{Index, IndexMut};
use std::rc::Rc;
use std::time::Duration;

use evfab_api::provider::{ControlEvent, Entry, OpId};
use evfab_api::{HandleId, RawError, Time};

use super::fifo::Fifo;
use super::packet::{Body, End, HEADER_BYTES};
use super::regions::Region;
use crate::dma::Spans;
use crate::fault::FaultPoint;

pub(crate) struct Host {
    pub(crate) name: Rc<str>,
    /// The name in lower case.
    pub(super) key: String,
    pub(crate) ip: IpAddr,
    /// Crashes and power losses that have not ended.
    pub(crate) downs: u32,
    pub(super) power_losses: u32,
    pub(crate) restarts: u64,
    /// When each direction of its link is next free.
    pub(super) uplink_free: Time,
    pub(super) downlink_free: Time,
    pub(super) slowness: Duration,
    pub(super) busy_posts: u64,
    pub(super) site_counts: [u64; FaultPoint::COUNT],
    pub(super) listeners: BTreeMap<u16, Listener>,
    pub(super) last_port: u16,
    pub(crate) memlock: u64,
    pub(crate) inspects_mappings: bool,
    pub(crate) mtu: usize,
    pub(crate) peer_limit: usize,
    pub(crate) has_address: bool,
}

impl Host {
    pub(super) fn new(name: Rc<str>, ip: IpAddr) -> Self {
        Self {
            key: name.to_ascii_lowercase(),
            name,
            ip,
            downs: 0,
            power_losses: 0,
            restarts: 0,
            uplink_free: Time::ZERO,
            downlink_free: Time::ZERO,
            slowness: Duration::ZERO,
            busy_posts: 0,
            site_counts: [0; FaultPoint::COUNT],
            listeners: BTreeMap::new(),
            last_port: 0,
            memlock: u64::MAX,
            inspects_mappings: false,
            mtu: 4096,
            peer_limit: 256,
            has_address: true,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Listener {
    pub(super) process: usize,
    pub(super) id: HandleId,
    pub(super) address: SocketAddr,
}

#[derive(Clone, Copy)]
pub(super) enum Completion {
    Good(Entry),
    Failed(OpId, RawError),
}

/// One provider.
#[derive(Default)]
pub(crate) struct Process {
    pub(crate) host: usize,
    pub(crate) sleeper: usize,
    /// Its node crashed.
    pub(super) dead: bool,
    pub(super) in_flight: usize,
    pub(super) completions: VecDeque<(EndpointId, Completion)>,
    pub(super) late: Vec<(Time, EndpointId, Completion)>,
    /// Flushed operations that wait for the next channel with this index to connect.
    pub(super) withheld: BTreeMap<usize, Vec<OpId>>,
    /// Those that the next reads of the completion queue bring.
    pub(super) stale: Vec<OpId>,
    pub(super) overrun: bool,
    /// Each with the endpoint whose closing withdraws it.
    pub(super) events: VecDeque<(Option<EndpointId>, ControlEvent)>,
    /// By the channel's index.
    pub(super) channels: Vec<Option<EndpointId>>,
    /// Who asks, at which listener.
    pub(super) requests: BTreeMap<u64, (End, HandleId)>,
    /// Endpoints whose stream the next call reads.
    pub(super) readable: VecDeque<EndpointId>,
    /// How many endpoints have a message that waits for a receive.
    pub(super) stalled: usize,
    pub(super) regions: BTreeMap<u64, Region>,
    pub(super) pinned: u64,
    pub(super) empty_polls: u32,
    pub(super) last_empty_poll: Time,
    pub(super) tries_to_sleep: bool,

    /// The rest is for `sim:rdm`. Entries in the completion queues of all its endpoints.
    pub(super) rdm_completions: usize,
    pub(super) sockets: BTreeSet<usize>,
    pub(super) ready_sockets: BTreeSet<usize>,
    /// Sockets that wait to be accepted, each with its listener.
    pub(super) backlog: VecDeque<(HandleId, usize)>,
    pub(super) alarm: Time,
    pub(super) alarm_rang: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Connecting,
    Accepting,
    Open,
    /// A queue pair whose peer has disconnected. Nothing on it completes any more.
    Abandoned,
    /// Everything was flushed, and so is whatever is posted now.
    Failed,
}

/// `space` is `None` for a discard.
pub(super) struct Receive {
    pub(super) space: Option<Spans>,
    pub(super) op: OpId,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub(super) messages: usize,
    pub(super) bytes: usize,
}

impl Tally {
    pub(super) fn count(&mut self, len: usize) {
        (self.messages, self.bytes) = (self.messages + 1, self.bytes + HEADER_BYTES + len);
    }
}

pub(super) struct Endpoint {
    serial: u32,
    pub(super) process: usize,
    pub(super) channel: HandleId,
    pub(super) here: End,
    pub(super) peer: End,
    pub(super) stage: Stage,
    pub(super) receives: Fifo<Receive>,
    /// Operations that wait for the peer's answer.
    pub(super) unanswered: VecDeque<OpId>,
    /// The messages that it copied when they were posted.
    pub(super) copies_sent: Tally,
    /// Those of them that the peer had received when that last mattered.
    pub(super) copies_gone: Tally,
    pub(super) copies_received: Tally,
    pub(super) inbox: Fifo<Body>,
    /// When its latest packet reaches the peer's port.
    pub(super) last_arrival: Time,
    pub(super) stuck_since: Option<Time>,
    /// Something from the peer was lost for good, so nothing after it counts.
    pub(super) cut: bool,
    pub(super) stalled: bool,
    pub(super) readable: bool,
    pub(super) in_mid_write: bool,
    /// Its host chose the path's MTU.
    pub(super) outgoing: bool,
    /// The peer knows of the end, or cannot be told.
    pub(super) disconnected: bool,
}

/// Never names a later endpoint in the same place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct EndpointId {
    key: u32,
    serial: u32,
}

impl EndpointId {
    pub(super) const NONE: Self = Self { key: u32::MAX, serial: 0 };
}

#[derive(Default)]
pub(super) struct Endpoints {
    /// Not a slab, whose look-up would have to read an entry to give its address.
    all: Vec<Option<Endpoint>>,
    vacant: Vec<u32>,
    last_serial: u32,
}

impl Endpoints {
    pub(super) fn add(
        &mut self,
        (host, process): (usize, usize),
        channel: HandleId,
        peer: End,
        stage: Stage,
    ) -> EndpointId {
        self.last_serial = self.last_serial.checked_add(1).expect("too many connections in a run");
        let key = self.vacant.pop().unwrap_or(self.all.len() as u32);
        let id = EndpointId { key, serial: self.last_serial };
        self.all.resize_with(self.all.len().max(key as usize + 1), || None);
        self.all[key as usize] = Some(Endpoint {
            serial: id.serial,
            process,
            channel,
            here: End::new(host, id),
            peer,
            stage,
            receives: Fifo::default(),
            unanswered: VecDeque::new(),
            copies_sent: Tally::default(),
            copies_gone: Tally::default(),
            copies_received: Tally::default(),
            inbox: Fifo::default(),
            last_arrival: Time::ZERO,
            stuck_since: None,
            cut: false,
            stalled: false,
            readable: false,
            in_mid_write: false,
            outgoing: stage == Stage::Connecting,
            disconnected: false,
        });
        id
    }

    #[inline]
    pub(super) fn get(&self, id: EndpointId) -> Option<&Endpoint> {
        self.all.get(id.key as usize)?.as_ref().filter(|endpoint| endpoint.serial == id.serial)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        self.all.get_mut(id.key as usize)?.as_mut().filter(|endpoint| endpoint.serial == id.serial)
    }

    #[inline]
    pub(super) fn is_open(&self, id: EndpointId) -> bool {
        self.get(id).is_some_and(|endpoint| endpoint.stage == Stage::Open)
    }

    pub(super) fn remove(&mut self, id: EndpointId) {
        self.all[id.key as usize] = None;
        self.vacant.push(id.key);
    }

    #[inline]
    pub(super) fn prefetch_endpoint(&self, id: EndpointId) {
        self.all.get(id.key as usize).into_iter().for_each(crate::dma::prefetch_value);
    }
}

impl Index<EndpointId> for Endpoints {
    type Output = Endpoint;

    #[inline]
    fn index(&self, id: EndpointId) -> &Endpoint {
        self.get(id).expect("the endpoint exists")
    }
}

impl IndexMut<EndpointId> for Endpoints {
    #[inline]
    fn index_mut(&mut self, id: EndpointId) -> &mut Endpoint {
        self.get_mut(id).expect("the endpoint exists")
    }
}
