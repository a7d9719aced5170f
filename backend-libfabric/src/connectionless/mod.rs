//! The provider over connectionless endpoints (`FI_EP_RDM`).
//!
//! libfabric only carries frames here. A TCP connection for each channel exchanges the fabric's
//! addresses, and its end signals a dead peer. Order, credits and RMA are our own protocol.

mod flow;
mod frame;
mod greeting;
mod handshake;
#[allow(unsafe_code)]
mod interface;
mod lines;
mod links;
mod listening;
mod locksmith;
mod ports;
mod progress;
#[allow(unsafe_code)]
mod pull;
mod regions;
mod shm;
#[allow(unsafe_code)]
mod spans;

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;

use evfab_api::provider::{ControlEvent, OsSleeper, Sleeper};
use evfab_api::{Capabilities, RawError, SetupError, Time, TransportInfo};

use self::frame::Mark;
use self::lines::Lines;
use self::links::Links;
use self::ports::{Plan, Ports, Sender};
use crate::discovery::{CONNECTIONLESS, open_failed, provider_of};
use crate::ffi::{Frames, Info};
use crate::offload::Offload;
use crate::os::{os_error, watch};
use crate::{Library, Options};

pub(crate) struct Connectionless {
    links: Links,
    ports: Ports,
    lines: Lines,
    /// The line of each request that the application has not answered.
    requests: HashMap<u64, usize>,
    last_request: u64,
    /// The coarse time at which the lines were last read, if they need not be read before its end.
    lines_read: Option<Time>,
    /// The coarse time of the last look for callers who never spoke.
    strangers_checked: Time,
    lookups: Offload<ControlEvent>,
    sleeper: Rc<OsSleeper>,

    info: TransportInfo,
    /// What both ends of a channel must agree on.
    fabric: String,
    /// The local address, if the user or the provider ties the transport to one.
    source: Option<IpAddr>,
}

/// The most that the provider sends without a rendezvous of its own.
fn frame_size(offer: &Info) -> usize {
    let sizes = offer.sizes();
    let wanted = match &*offer.provider() {
        "shm" => 4 << 10,
        "tcp" => 64 << 10,
        _ => 16 << 10,
    };
    sizes.message.saturating_sub(sizes.prefix).clamp(256, wanted)
}

impl Connectionless {
    pub(crate) fn open(
        library: Library,
        offer: Info,
        options: &Options,
    ) -> Result<Self, SetupError> {
        Self::open_offer(library, offer, options).map_err(open_failed)
    }

    fn open_offer(library: Library, offer: Info, options: &Options) -> Result<Self, RawError> {
        let (mut backend, version) = (provider_of(&offer), library.version());
        let is_shm = backend == "shm";
        let follows_tcp = matches!(&*backend, "tcp" | "sockets") && options.device.is_none();
        let source = offer.source().map(|address| address.ip()).filter(|_| !follows_tcp);
        let try_queue = |with_fd| Frames::<Sender>::open_queue(offer.try_clone()?, with_fd);
        // efa's descriptor says nothing of packets that wait to be sent again.
        let wakes = !is_shm
            && !offer.is_efa()
            && !options.busy_poll
            && try_queue(true).is_ok_and(|queue| queue.wait_fd().is_ok());
        if !wakes {
            try_queue(false)?;
        }

        if options.provider.as_ref().is_some_and(|name| name.ends_with(CONNECTIONLESS)) {
            backend += CONNECTIONLESS;
        }
        let mut info = TransportInfo::new(backend, source.unwrap_or(Ipv4Addr::LOCALHOST.into()));
        info.version = Some(version);
        info.device = (!follows_tcp && !is_shm).then(|| offer.domain());
        info.capabilities = Capabilities::RMA
            | Capabilities::BACK_PRESSURE
            | Capabilities::REJECT_DATA
            | Capabilities::EMPTY_REJECT;
        info.capabilities.set(Capabilities::PROVIDER_WAKES, wakes);
        info.limits.connect_data = greeting::MAX_DATA;
        info.limits.channels = Mark::INDICES;
        info.limits.receive_depth = flow::MAX_RECEIVES;
        info.limits.regions = regions::Regions::LIMIT;

        let frame_size = frame_size(&offer);
        // Each release of shm lays its memory out in its own way, and does not check the peer's.
        let (major, minor) = if is_shm { version } else { offer.protocol() };
        let fabric = format!("{} {major}.{minor}, frames of {frame_size}", offer.provider());

        let sleeper = Rc::new(OsSleeper::new().map_err(|error| os_error(&error))?);
        let lines = Lines::new().map_err(|error| os_error(&error))?;
        watch(&sleeper, lines.fd())?;
        let watching = wakes.then(|| sleeper.clone());
        let plan = Plan { library, offer, frame_size, is_shm, follows_tcp, sleeper: watching };
        Ok(Self {
            links: Links::new(),
            ports: Ports::new(plan),
            lines,
            requests: HashMap::new(),
            last_request: 0,
            lines_read: None,
            strangers_checked: Time::ZERO,
            lookups: Offload::new(sleeper.waker()),
            sleeper,
            info,
            fabric,
            source,
        })
    }
}
