//! The provider over connected endpoints (`FI_EP_MSG`).

mod contexts;
mod endpoints;
mod listeners;
#[allow(unsafe_code)]
mod multi_device;
mod open;
#[allow(unsafe_code)]
mod provider_impl;
mod routes;

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use evfab_api::provider::{ControlEvent, OsSleeper};
use evfab_api::{Capabilities, HandleId, Memory, TransportInfo};
use slab::Slab;

use self::contexts::Contexts;
use self::endpoints::{Finished, Slot};
use self::listeners::Listener;
pub(crate) use self::multi_device::MultiDevice;
use self::routes::LocalAddress;
use crate::Library;
use crate::blocking_calls::BlockingCalls;
use crate::ffi::{Completions, EventQueue, MemoryRegion, ObjectId};
use crate::providers::Family;

pub(crate) struct Connected {
    /// By the index of their channels. Endpoints come first, as they must close first.
    slots: Vec<Slot>,
    channel_of: HashMap<ObjectId, HandleId>,
    listeners: Vec<Listener>,
    regions: Slab<MemoryRegion>,
    blocking_calls: BlockingCalls<Finished>,
    completions: Arc<Completions>,
    events: Arc<EventQueue>,
    /// A channel that was just reported as connected, and whose peer has left already.
    shutdown_due: Option<HandleId>,
    /// Other channels' failed operations, which closing an endpoint took out of the queue.
    failures: VecDeque<ControlEvent>,
    /// Present if the provider needs scratch memory for each operation.
    contexts: Option<Contexts>,
    /// Where discarded messages go, while any endpoint discards. Only touched pages cost memory.
    sink: Option<Memory>,
    sleeper: Rc<OsSleeper>,

    library: Library,
    family: Family,
    info: TransportInfo,
    /// The local addresses, best first, if the user or the provider ties the transport to any.
    addresses: Vec<LocalAddress>,
    type_of_service: Option<u8>,
    /// Of each endpoint's send and receive queues.
    depths: (usize, usize),
    notifications_use_receives: bool,
    /// Whether a registration cache makes rights and deregistration meaningless.
    rights_are_void: bool,
    last_key: u64,
    last_serial: u64,
}

impl Connected {
    /// Whether the queues' descriptors are watched.
    fn wakes(&self) -> bool {
        self.info.capabilities.contains(Capabilities::PROVIDER_WAKES)
    }

    fn has_endpoint(&self, channel: HandleId) -> bool {
        self.slots.get(channel.index()).is_some_and(Slot::is_taken)
    }

    fn has_channels(&self) -> bool {
        self.slots.iter().any(Slot::is_taken)
    }

    fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }
}
