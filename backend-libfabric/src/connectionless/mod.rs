//! The provider over connectionless endpoints (`FI_EP_RDM`).
//!
//! libfabric only carries frames here. A TCP connection for each channel exchanges the fabric's
//! addresses, and its end signals a dead peer. Order, credits and RMA are our own protocol.

mod channels;
mod control_message;
mod control_sockets;
mod endpoints;
mod flow;
mod frame;
mod handshake;
mod listening;
mod progress;
#[allow(unsafe_code)]
mod provider_impl;
#[allow(unsafe_code)]
mod pull;
mod regions;
pub(crate) mod shm;
#[allow(unsafe_code)]
mod user_memory;

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;

use evfab_api::provider::{ControlEvent, Dialect, OsSleeper, Sleeper};
use evfab_api::{Capabilities, RawError, SetupError, Step, Time, TransportInfo};

use self::channels::RdmChannels;
use self::control_sockets::ControlSockets;
use self::endpoints::{LocalIps, Plan, Ports, Sender};
use self::frame::Mark;
use crate::blocking_calls::BlockingCalls;
use crate::discovery::{is_link_local, open_failed, provider_of};
use crate::ffi::{Frames, Info};
use crate::os::{os_error, watch};
use crate::providers::{Addressing, CONNECTIONLESS, RXM, Rdm};
use crate::{Library, Options, TrafficClass};

pub(crate) struct Connectionless {
    links: RdmChannels,
    ports: Ports,
    lines: ControlSockets,
    /// The line of each request that the application has not answered.
    requests: HashMap<u64, usize>,
    last_request: u64,
    /// The coarse time at which the lines were last read, if they need not be read before its end.
    lines_read: Option<Time>,
    /// The coarse time of the last look for callers who never spoke.
    strangers_checked: Time,
    lookups: BlockingCalls<ControlEvent>,
    sleeper: Rc<OsSleeper>,

    info: TransportInfo,
    /// What both ends of a channel must agree on.
    fabric: String,
    /// The one local address to listen on, if the user or the provider ties the transport to one.
    source: Option<IpAddr>,
}

/// The most that the provider sends without a rendezvous of its own.
fn frame_size(offer: &Info) -> usize {
    let sizes = offer.sizes();
    let is_rxm = offer.provider().ends_with(RXM);
    let wanted = if is_rxm { Rdm::RXM_FRAME_SIZE } else { offer.known().rdm.frame_size };
    sizes.message.saturating_sub(sizes.prefix).clamp(256, wanted)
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

impl Connectionless {
    /// `offers` are of one provider, best first.
    pub(crate) fn open(
        library: Library,
        mut offers: Vec<Info>,
        options: &Options,
    ) -> Result<Self, SetupError> {
        let mut backend = provider_of(&offers[0]);
        let was_forced =
            options.provider.as_ref().is_some_and(|name| name.ends_with(CONNECTIONLESS));
        if was_forced || offers[0].known().has_connected_endpoints() {
            backend += CONNECTIONLESS;
        }
        if let Some(class) = options.traffic_class {
            class.check(&backend, true)?;
        }
        let local_ips = local_ips(&offers, options);
        let mut offer = offers.swap_remove(0);
        if let Some(label) = options.traffic_class.and_then(TrafficClass::label) {
            offer.set_traffic_class(label);
        }
        let opened = Self::open_offer(library, offer, backend, local_ips, options);
        let provider = opened.map_err(open_failed)?;
        let has_room = provider.ports.check_room();
        has_room.map_err(|raw| Dialect::Connectionless.decode_control(Step::Open, raw, &[]))?;
        Ok(provider)
    }

    fn open_offer(
        library: Library,
        offer: Info,
        backend: String,
        local_ips: LocalIps,
        options: &Options,
    ) -> Result<Self, RawError> {
        let (known, version) = (offer.known(), library.version());
        let is_shm = known.addressing == Addressing::SharedMemory;
        let is_tied = !matches!(local_ips, LocalIps::Any);
        let source = offer.source().map(|address| address.ip()).filter(|_| is_tied);
        let try_queue = |with_fd| Frames::<Sender>::open_queue(offer.try_clone()?, with_fd);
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
        info.capabilities = Capabilities::RMA
            | Capabilities::BACK_PRESSURE
            | Capabilities::REJECT_DATA
            | Capabilities::EMPTY_REJECT;
        info.capabilities.set(Capabilities::PROVIDER_WAKES, wakes);
        info.limits.connect_data = control_message::MAX_DATA;
        info.limits.channels = Mark::INDICES;
        info.limits.receive_depth = flow::MAX_RECEIVES;
        info.limits.regions = regions::Regions::LIMIT;

        let frame_size = frame_size(&offer);
        // Each release of shm lays its memory out in its own way, and does not check the peer's.
        let (major, minor) = if is_shm { version } else { offer.protocol() };
        let has_others = matches!(&local_ips, LocalIps::Only(others) if !others.is_empty());
        let source = source.filter(|_| !has_others || options.device.is_some());
        let fabric = format!("{} {major}.{minor}, frames of {frame_size}", offer.provider());

        let sleeper = Rc::new(OsSleeper::new().map_err(|error| os_error(&error))?);
        let lines = ControlSockets::new().map_err(|error| os_error(&error))?;
        watch(&sleeper, lines.fd())?;
        let watching = wakes.then(|| sleeper.clone());
        let sent_size = known.rdm.packet_size.map_or(frame_size, |size| size.min(frame_size));
        let plan =
            Plan { library, offer, frame_size, sent_size, is_shm, local_ips, sleeper: watching };
        Ok(Self {
            links: RdmChannels::new(),
            ports: Ports::new(plan),
            lines,
            requests: HashMap::new(),
            last_request: 0,
            lines_read: None,
            strangers_checked: Time::ZERO,
            lookups: BlockingCalls::new(sleeper.waker()),
            sleeper,
            info,
            fabric,
            source,
        })
    }
}
