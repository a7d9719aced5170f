//! Opens the fabric, the domain and the shared queues, and works out the limits.

use std::collections::{HashMap, VecDeque};
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::sync::Arc;

use evfab_api::provider::{OsSleeper, Sleeper, errno};
use evfab_api::{Capabilities, Limits, RawError, SetupError, TransportInfo, TransportOptions};
use slab::Slab;

use super::{Connected, Contexts, Family, LocalAddress};
use crate::adapters::speed_of;
use crate::blocking_calls::BlockingCalls;
use crate::discovery::{is_link_local, open_failed};
use crate::ffi::{
    Completions, Domain, EventQueue, Fabric, Info, MemoryRegion, PassiveEndpoint, VerbsDevice,
};
use crate::interpose::type_of_service;
use crate::os::{os_error, random, watch};
use crate::{Adapter, Library, Options, TrafficClass};

/// What the engine may have in a send queue beyond its depth: injected messages and a fence.
const SEND_QUEUE_SPARE: usize = 33;
/// The software providers' queues grow by themselves, and a small ring stays in the cache.
const GROWING_QUEUE_SIZE: usize = 4096;
/// Channels that an adapter's completion queue is sized for, if the adapter allows.
const PLANNED_CHANNELS: usize = 1024;
const MAX_CHANNELS: usize = 1 << 16;
const SMALLEST_QUEUE: usize = 1023;

fn endpoint_limits(offer: &Info, family: Family, wanted: &TransportOptions) -> Limits {
    let (sizes, mut limits) = (offer.sizes(), Limits::default());
    limits.message_size = sizes.message.min(limits.message_size);
    limits.parts = sizes.parts.min(limits.parts);
    limits.inject_size = if family.can_inject() { sizes.inject } else { 0 };
    limits.send_depth =
        wanted.send_depth.min(sizes.send_depth.saturating_sub(SEND_QUEUE_SPARE)).max(1);
    limits.receive_depth = wanted.receive_depth.min(sizes.receive_depth).max(1);
    limits.in_flight = wanted.in_flight.min(limits.in_flight);
    limits.channels = MAX_CHANNELS;
    limits
}

/// An adapter's queue must never overflow, so the limits shrink to the size that it grants.
fn fixed_queue_size(
    domain: &Arc<Domain>,
    version: (u32, u32),
    limits: &mut Limits,
) -> Result<usize, RawError> {
    let reserves = version < Family::VERBS_STOPS_RESERVING;
    let per_channel = if reserves { limits.receive_depth + 2 } else { 2 };
    let wanted = limits.in_flight + (PLANNED_CHANNELS * per_channel).max(limits.in_flight);
    // Some versions grant less than was asked for, and do not say so.
    let device = VerbsDevice::query(&domain.fabric.info.domain());
    let mut size = device.map_or(wanted, |device| wanted.min(device.completions));
    loop {
        // A queue with a descriptor leaks two more each time that it fails to open.
        match Completions::open(domain, size, false).map(drop) {
            Ok(()) => {
                limits.in_flight = limits.in_flight.min(size / 2);
                limits.channels = ((size - limits.in_flight) / per_channel).clamp(1, MAX_CHANNELS);
                return Ok(size);
            }
            Err(raw)
                if size <= SMALLEST_QUEUE || !matches!(raw.err, errno::EINVAL | errno::ENOMEM) =>
            {
                return Err(raw);
            }
            // Adapters' limits are one below a power of two.
            Err(_) => size = (1 << size.ilog2()) - 1,
        }
    }
}

impl Connected {
    /// How deep an endpoint's queues should be.
    pub(crate) fn depth_for(wanted: &TransportOptions) -> usize {
        wanted.send_depth.saturating_add(SEND_QUEUE_SPARE).max(wanted.receive_depth)
    }

    /// One for each device among `offers` if a domain serves only one, and else one for the best
    /// offer. A device that does not open is passed over, unless none does.
    pub(crate) fn open_each(
        library: Library,
        mut offers: Vec<Info>,
        options: &Options,
    ) -> Result<Vec<Self>, SetupError> {
        let family = offers[0].known().family.unwrap_or(Family::Other);
        if let Some(class) = options.traffic_class {
            class.check(&offers[0].provider(), false)?;
            type_of_service::install(library.path());
        }
        let is_reachable = |offer: &Info| offer.source().is_some_and(|at| !is_link_local(at.ip()));
        if family.is_tied_to_device() && is_reachable(&offers[0]) {
            offers.retain(is_reachable);
        } else {
            offers.truncate(1);
        }
        let tied = family.is_tied_to_device() || options.device.is_some();
        let sleeper = Rc::new(OsSleeper::new().map_err(|error| open_failed(os_error(&error)))?);
        let (adapters, mut devices, mut failure) = (Adapter::all(), Vec::new(), None);
        while let Some(name) = offers.first().map(Info::domain) {
            let mut own: Vec<_> = offers.extract_if(.., |offer| offer.domain() == name).collect();
            let mut addresses: Vec<LocalAddress> = Vec::new();
            for ip in own.iter().filter_map(|offer| Some(offer.source()?.ip())).filter(|_| tied) {
                if addresses.iter().all(|known| known.ip != ip) {
                    addresses.push(LocalAddress::new(ip, speed_of(&adapters, &name)));
                }
            }
            let opened =
                Self::open(library, own.swap_remove(0), family, addresses, &sleeper, options);
            match opened.map_err(open_failed).and_then(Self::with_contexts) {
                Ok(device) => devices.push(device),
                Err(error) => {
                    tracing::warn!(device = name, %error, "cannot use a device");
                    failure.get_or_insert(error);
                }
            }
        }
        failure.filter(|_| devices.is_empty()).map_or(Ok(devices), Err)
    }

    fn with_contexts(mut self) -> Result<Self, SetupError> {
        if self.completions.domain.fabric.info.needs_contexts() {
            let limits = self.info.limits;
            self.contexts = Some(Contexts::new(limits.in_flight + 3 * limits.channels)?);
        }
        Ok(self)
    }

    fn open(
        library: Library,
        offer: Info,
        family: Family,
        addresses: Vec<LocalAddress>,
        sleeper: &Rc<OsSleeper>,
        options: &Options,
    ) -> Result<Self, RawError> {
        let version = library.version();
        let local_ip = addresses.first().map_or(Ipv4Addr::LOCALHOST.into(), |own| own.ip);
        let mut info = TransportInfo::new(offer.provider(), local_ip);
        info.version = Some(version);
        info.device =
            (family.is_tied_to_device() || options.device.is_some()).then(|| offer.domain());
        let wakes = family.has_wait_fd() && !options.busy_poll;
        info.capabilities = family.capabilities(version);
        info.capabilities.set(Capabilities::PROVIDER_WAKES, wakes);
        info.limits = endpoint_limits(&offer, family, &options.transport);
        let depths = (info.limits.send_depth + SEND_QUEUE_SPARE, info.limits.receive_depth);

        let fabric = Fabric::open(offer)?;
        info.limits.connect_data = connect_data_limit(&fabric, family)?;
        let domain = Domain::open(fabric.clone())?;
        let events = Arc::new(EventQueue::open(&fabric)?);
        let completions = match family {
            Family::Tcp => Completions::open(&domain, GROWING_QUEUE_SIZE, wakes)?,
            Family::Sockets => Completions::open(&domain, info.limits.in_flight, wakes)?,
            Family::Verbs | Family::Other => {
                let size = fixed_queue_size(&domain, version, &mut info.limits)?;
                Completions::open(&domain, size, wakes)?
            }
        };
        let rights_are_void = family == Family::Verbs && MemoryRegion::is_cached(&domain)?;
        if rights_are_void {
            tracing::warn!(
                "libfabric was started with its registration cache on: a peer that guesses a key can \
                 write to any registered buffer, and remote rights are refused. Set \
                 FI_MR_CACHE_MAX_COUNT=0"
            );
        }
        if wakes {
            watch(sleeper, completions.wait_fd()?)?;
            watch(sleeper, events.wait_fd())?;
        }
        Ok(Self {
            slots: Vec::new(),
            channel_of: HashMap::new(),
            listeners: Vec::new(),
            regions: Slab::new(),
            blocking_calls: BlockingCalls::new(sleeper.waker()),
            notifications_use_receives: fabric.info.notifications_use_receives(),
            completions,
            events,
            contexts: None,
            sink: None,
            sleeper: sleeper.clone(),
            library,
            family,
            info,
            addresses,
            type_of_service: options.traffic_class.and_then(TrafficClass::type_of_service),
            depths,
            rights_are_void,
            last_key: random(),
            last_serial: 0,
            shutdown_due: None,
            failures: VecDeque::new(),
        })
    }
}

fn connect_data_limit(fabric: &Arc<Fabric>, family: Family) -> Result<usize, RawError> {
    match family {
        // Asking would take a passive endpoint, and with it a socket that is bound to a port.
        Family::Tcp | Family::Sockets => Ok(256),
        Family::Verbs | Family::Other => {
            PassiveEndpoint::open(fabric, fabric.info.with_addresses(fabric.info.source(), None)?)?
                .data_limit()
        }
    }
}
