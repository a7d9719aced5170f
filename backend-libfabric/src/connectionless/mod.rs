//! Connectionless endpoints (`FI_EP_RDM`) and TCP sockets, as a fabric for evfab's protocol.
//!
//! The protocol itself is [`evfab_api::provider::connectionless`].

mod control_sockets;
mod endpoint;
#[allow(unsafe_code)]
mod fabric;
mod plan;
#[allow(unsafe_code)]
mod pull;
pub(crate) mod shm;
#[allow(unsafe_code)]
mod tagged;

use std::net::Ipv4Addr;
use std::rc::Rc;

use evfab_api::provider::connectionless::{self, AddressRemoval, Settings};
use evfab_api::provider::{Dialect, OsSleeper, Quirks};
use evfab_api::{Capabilities, RawError, SetupError, Step, TransportInfo};

use self::fabric::RdmFabric;
use self::plan::{LocalIps, Plan};
use crate::discovery::{is_link_local, open_failed, provider_of};
use crate::ffi::{Frames, Info};
use crate::os::os_error;
use crate::providers::{Addressing, CONNECTIONLESS, RXM, Rdm};
use crate::{Library, Options, TrafficClass};

pub(crate) type Connectionless = connectionless::Connectionless<RdmFabric>;

/// The most that the provider sends without a rendezvous of its own.
fn frame_size(offer: &Info) -> usize {
    let sizes = offer.sizes();
    let is_rxm = offer.provider().ends_with(RXM);
    let wanted = if is_rxm { Rdm::RXM_FRAME_SIZE } else { offer.known().rdm.frame_size };
    sizes.message.saturating_sub(sizes.prefix).clamp(Settings::SHORTEST_FRAME, wanted)
}

/// Which local addresses endpoints may take from their channels' TCP connections.
fn local_ips(offers: &[Info], options: &Options) -> LocalIps {
    match offers[0].known().addressing {
        Addressing::HostIp if options.device.is_none() => LocalIps::Any,
        Addressing::DeviceIp => {
            let ips = offers.iter().filter_map(|offer| Some(offer.source()?.ip()));
            let best = offers[0].source().map(|address| address.ip());
            LocalIps::Only(ips.filter(|ip| !is_link_local(*ip) && Some(*ip) != best).collect())
        }
        _ => LocalIps::Only(Vec::new()),
    }
}

/// `offers` are of one provider, best first.
pub(crate) fn open(
    library: Library,
    mut offers: Vec<Info>,
    options: &Options,
) -> Result<Connectionless, SetupError> {
    let mut backend = provider_of(&offers[0]);
    let was_forced = options.provider.as_ref().is_some_and(|name| name.ends_with(CONNECTIONLESS));
    if was_forced || offers[0].known().has_connected_endpoints() {
        backend += CONNECTIONLESS;
    }
    if let Some(class) = options.traffic_class {
        class.check(&backend, true)?;
    }
    let local_ips = local_ips(&offers, options);
    let opened = open_offer(library, offers.swap_remove(0), backend, local_ips, options);
    let (fabric, settings) = opened.map_err(open_failed)?;
    let has_room = fabric.check_room();
    has_room.map_err(|raw| Dialect::Connectionless.decode_control(Step::Open, raw, &[]))?;
    Ok(Connectionless::new(fabric, settings))
}

fn open_offer(
    library: Library,
    mut offer: Info,
    backend: String,
    local_ips: LocalIps,
    options: &Options,
) -> Result<(RdmFabric, Settings), RawError> {
    let traffic_class = options.traffic_class.and_then(TrafficClass::label);
    traffic_class.into_iter().for_each(|label| offer.set_traffic_class(label));
    let (known, version) = (offer.known(), library.version());
    let is_shm = known.addressing == Addressing::SharedMemory;
    let is_tied = !matches!(local_ips, LocalIps::Any);
    let source = offer.source().map(|address| address.ip()).filter(|_| is_tied);
    let try_queue = |with_fd| Frames::open_queue(offer.try_clone()?, with_fd);
    let wakes = known.rdm.wakes
        && !options.busy_poll
        && try_queue(true).is_ok_and(|queue| queue.wait_fd().is_ok());
    if !wakes {
        try_queue(false)?;
    }

    let given = options.local_ip.filter(|_| !known.has_ip_addresses());
    let local_ip = source.or(given).unwrap_or(Ipv4Addr::LOCALHOST.into());
    let mut info = TransportInfo::new(backend, local_ip);
    info.version = Some(version);
    info.device = (is_tied && !is_shm).then(|| offer.domain());
    info.capabilities.set(Capabilities::PROVIDER_WAKES, wakes);

    let frame_size = frame_size(&offer);
    // Each release of shm lays its memory out in its own way, and does not check the peer's.
    let (major, minor) = if is_shm { version } else { offer.protocol() };
    let name = format!("{} {major}.{minor}, frames of {frame_size}", offer.provider());
    let sent_size = known.rdm.packet_size.map_or(frame_size, |size| size.min(frame_size));
    let mut settings = Settings::new(info, name, sent_size);
    settings.quirks.set(Quirks::SLOW_ON_SMALL_PAGES, is_shm);
    settings.peers = known.rdm.peers;
    settings.address_removal = match (known.rdm.keeps_addresses, is_shm) {
        (true, _) => AddressRemoval::Never,
        // On 1.17, the slot of a peer that never answered would not work for the next one.
        (_, true) => AddressRemoval::OnceReached,
        _ => AddressRemoval::WhenUnused,
    };
    let usual = known.rdm.frames_to_copy.map(|frames| frames * (sent_size - Settings::HEADER));
    let by_default = usual.filter(|_| version >= known.rdm.zero_copy_from);
    settings.zero_copy_above = options.zero_copy_above.or(by_default).unwrap_or(usize::MAX);
    let has_tagged = !is_shm && usual.is_some() && settings.zero_copy_above < usize::MAX;

    let has_others = matches!(&local_ips, LocalIps::Only(others) if !others.is_empty());
    let source = source.filter(|_| !has_others || options.device.is_some());
    let sleeper = Rc::new(OsSleeper::new().map_err(|error| os_error(&error))?);
    let plan = Plan {
        library,
        offer,
        traffic_class,
        frame_size,
        is_shm,
        has_tagged,
        local_ips,
        sleeper: wakes.then(|| sleeper.clone()),
    };
    Ok((RdmFabric::new(plan, sleeper, source)?, settings))
}
