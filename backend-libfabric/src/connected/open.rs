//! Opens the fabric, the domain and the shared queues, and works out the limits.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::Arc;

use evfab_api::provider::{OsSleeper, Sleeper, errno};
use evfab_api::{Capabilities, Limits, RawError, SetupError, TransportInfo, TransportOptions};
use slab::Slab;

use super::{Connected, Contexts, Family};
use crate::discovery::open_failed;
use crate::ffi::{Completions, Domain, EventQueue, Fabric, Info, MemoryRegion, PassiveEndpoint};
use crate::offload::Offload;
use crate::os::{os_error, random, watch};
use crate::{Library, Options};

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
    // Old versions of verbs set aside each endpoint's whole receive queue.
    let per_channel = if version < (1, 22) { limits.receive_depth + 2 } else { 2 };
    let mut size = limits.in_flight + (PLANNED_CHANNELS * per_channel).max(limits.in_flight);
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

    pub(crate) fn open(
        library: Library,
        offer: Info,
        options: &Options,
    ) -> Result<Self, SetupError> {
        let mut provider = Self::open_offer(library, offer, options).map_err(open_failed)?;
        if provider.completions.domain.fabric.info.needs_contexts() {
            let limits = provider.info.limits;
            provider.contexts = Some(Contexts::new(limits.in_flight + 3 * limits.channels)?);
        }
        Ok(provider)
    }

    fn open_offer(library: Library, offer: Info, options: &Options) -> Result<Self, RawError> {
        let (family, version) = (Family::of(&offer.provider()), library.version());
        let tied = family.is_tied_to_device() || options.device.is_some();
        let source = offer.source().map(|address| address.ip()).filter(|_| tied);
        let mut info =
            TransportInfo::new(offer.provider(), source.unwrap_or(IpAddr::V4(Ipv4Addr::LOCALHOST)));
        info.version = Some(version);
        info.device = tied.then(|| offer.domain());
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
        let sleeper = Rc::new(OsSleeper::new().map_err(|error| os_error(&error))?);
        if wakes {
            watch(&sleeper, completions.wait_fd()?)?;
            watch(&sleeper, events.wait_fd())?;
        }
        let rights_are_void = family == Family::Verbs && MemoryRegion::is_cached(&domain)?;
        if rights_are_void {
            tracing::warn!(
                "libfabric was started before evfab, with its registration cache on: a peer that \
                 guesses a key can write to any registered buffer, and remote rights are refused. \
                 Set FI_MR_CACHE_MAX_COUNT=0"
            );
        }
        Ok(Self {
            slots: Vec::new(),
            channel_of: HashMap::new(),
            listeners: Vec::new(),
            regions: Slab::new(),
            offload: Offload::new(sleeper.waker()),
            notifications_use_receives: fabric.info.notifications_use_receives(),
            completions,
            events,
            contexts: None,
            sink: None,
            sleeper,
            library,
            family,
            info,
            source,
            depths,
            rights_are_void,
            last_key: random(),
            last_serial: 0,
            shutdown_due: None,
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
