//! What a library offers on this host, and the choice among it.

use std::cmp::Reverse;
use std::net::IpAddr;

use evfab_api::provider::{Cause, Dialect, errno};
use evfab_api::{Call, ErrorKind, RawError, SetupError, Step};

use crate::adapters::speed_of;
use crate::ffi::{Info, Query};
use crate::interpose::shm_space;
use crate::providers::{Addressing, CONNECTIONLESS, RXM};
use crate::{Adapter, KnownProvider, Library, Options, process};

/// Endpoint queues up to this depth need not be asked for.
const USUAL_DEPTH: usize = 256;

static NO_PROVIDER: Cause = Cause::lasting(
    ErrorKind::Unavailable,
    "no such provider is usable here",
    "`evfab doctor` shows what this host offers, and what is missing",
);
static NOT_SET_UP: Cause =
    Cause::lasting(ErrorKind::Unavailable, "this job may not use the provider's device", "");
static NO_DEVICE: Cause = Cause::lasting(
    ErrorKind::Unavailable,
    "the provider has no such device",
    "Name a device, an interface or an address that `evfab doctor` lists",
);

/// One address of a device or interface that a provider can use, with the provider's own limits.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// The provider, as [`Options::provider`] takes it.
    pub provider: String,
    /// Whether evfab would use connectionless endpoints (`FI_EP_RDM`) on it.
    pub connectionless: bool,
    /// The device or interface, as [`Options::device`] takes it.
    pub name: String,
    /// Its IP address.
    pub address: Option<IpAddr>,
    /// Bytes in a message.
    pub message_size: usize,
    /// Bytes in a message that is copied when posted.
    pub inject_size: usize,
    /// The default depth of a send queue.
    pub send_depth: usize,
    /// The default depth of a receive queue.
    pub receive_depth: usize,
    /// Parts in an operation.
    pub parts: usize,
}

/// The provider that was named, or else those that evfab may pick, best first.
fn candidates(named: Option<&str>) -> Vec<&str> {
    let automatic = KnownProvider::all().iter().filter(|row| row.is_automatic());
    named.map_or_else(|| automatic.map(|row| row.name()).collect(), |name| vec![name])
}

impl Library {
    /// Every device of the providers that evfab may pick, best first.
    pub fn devices(&self) -> Result<Vec<Device>, SetupError> {
        self.find_devices(None)
    }

    /// The devices of one provider, named as [`Options::provider`] takes it.
    pub fn devices_of(&self, provider: &str) -> Result<Vec<Device>, SetupError> {
        self.find_devices(Some(provider))
    }

    fn find_devices(&self, provider: Option<&str>) -> Result<Vec<Device>, SetupError> {
        let mut devices = Vec::new();
        for name in candidates(provider) {
            devices.extend(self.offers(name, 0).map_err(open_failed)?.iter().map(describe));
        }
        devices
            .dedup_by_key(|device| (device.provider.clone(), device.name.clone(), device.address));
        Ok(devices)
    }

    /// The providers of [`devices`](Self::devices), best first.
    pub fn providers(&self) -> Result<Vec<String>, SetupError> {
        let mut names: Vec<_> = self.devices()?.into_iter().map(|device| device.provider).collect();
        names.dedup();
        Ok(names)
    }

    /// What one provider offers, best first: with queues of `depth` if it has such, and then with
    /// its usual ones.
    fn offers(&self, name: &str, depth: usize) -> Result<Vec<Info>, RawError> {
        let forced = name.strip_suffix(CONNECTIONLESS);
        let provider = KnownProvider::spelled_out(forced.unwrap_or(name));
        let query = Query { provider, ..Query::default() };
        let may_be_connected = forced.is_none()
            && KnownProvider::named(provider).is_none_or(KnownProvider::has_connected_endpoints);
        let mut offers = Vec::new();
        if may_be_connected {
            if depth > USUAL_DEPTH {
                offers = self.ask(&Query { depth, ..query })?;
            }
            offers.append(&mut self.ask(&query)?);
        }
        if offers.is_empty() {
            offers = self.ask(&Query { connectionless: true, ..query })?;
        }
        rank(&mut offers, &Adapter::all());
        Ok(offers)
    }

    /// The usable answers to one query, in libfabric's order.
    pub(crate) fn ask(&self, query: &Query<'_>) -> Result<Vec<Info>, RawError> {
        let ask = || process::keeping_handlers(|| self.api().query(query));
        let is_shm = KnownProvider::of(query.provider).addressing == Addressing::SharedMemory;
        let mut offers = match if is_shm { shm_space::asking(self.path(), ask) } else { ask() } {
            Err(raw) if raw.err == errno::ENODATA => Vec::new(),
            found => found?,
        };
        offers.retain(|info| {
            [info.provider(), provider_of(info)]
                .iter()
                .any(|name| name.eq_ignore_ascii_case(query.provider))
                && (info.uses_ip() || info.is_connectionless())
                && !info.domain().ends_with("-xrc")
        });
        Ok(offers)
    }

    /// Calls `open` with the offers of the best provider that fit the options, best first. There is
    /// at least one. A provider that was not named is passed over if this job may not use it.
    pub(crate) fn open_best<T>(
        &self,
        options: &Options,
        depth: usize,
        open: impl Fn(Vec<Info>) -> Result<T, SetupError>,
    ) -> Result<T, SetupError> {
        let named = options.provider.as_deref();
        let addresses = options.device.as_deref().map(addresses_of).unwrap_or_default();
        let fits = |info: &Info| {
            options.device.as_ref().is_none_or(|wanted| info.domain() == *wanted)
                || info.source().is_some_and(|at| addresses.contains(&at.ip()))
        };
        let (mut devices, mut refusal) = (Vec::new(), None);
        for name in candidates(named) {
            let mut offers = self.offers(name, depth).map_err(open_failed)?;
            devices.extend(offers.iter().map(Info::domain));
            offers.retain(fits);
            if offers.is_empty() {
                continue;
            }
            match open(offers).map_err(|error| with_setup_advice(name, error)) {
                Err(error) if named.is_none() && error.raw().is_some_and(is_not_set_up) => {
                    tracing::warn!(%error, "trying the next provider");
                    refusal.get_or_insert(error);
                }
                opened => return opened,
            }
        }
        refusal.map_or(Ok(()), Err)?;
        if let Some(wanted) = options.device.as_ref().filter(|_| !devices.is_empty()) {
            devices.sort();
            devices.dedup();
            let detail = format!("{wanted:?} is not among {}", devices.join(", "));
            return Err(NO_DEVICE.at(Step::Open).explain(detail));
        }
        let usable = self.providers()?.join(", ");
        let usable = if usable.is_empty() { "none" } else { &usable };
        let detail = format!("{:?} is not among those of {self}: {usable}", named.unwrap_or("any"));
        Err(NO_PROVIDER.at(Step::Open).explain(detail))
    }
}

/// What cxi answers to a job without a VNI.
fn is_not_set_up(raw: RawError) -> bool {
    (raw.call, raw.err) == (Some(Call::Domain), errno::ENOSYS)
}

fn with_setup_advice(provider: &str, error: SetupError) -> SetupError {
    let Some(raw) = error.raw().filter(|raw| is_not_set_up(*raw)) else { return error };
    let advice = KnownProvider::of(provider).setup_advice();
    NOT_SET_UP.at(Step::Open).with_raw(raw).explain(format!("{provider}. {advice}"))
}

/// An address that no other network reaches, and that the kernel gives an interface unasked.
pub(crate) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// Puts the fastest device that was given an address first. Otherwise the order stays.
fn rank(offers: &mut [Info], adapters: &[Adapter]) {
    offers.sort_by_cached_key(|info| {
        let ip = info.source().map(|at| at.ip());
        (
            info.provider().ends_with(RXM),
            ip.is_some_and(is_link_local),
            Reverse(speed_of(adapters, &info.domain())),
            !ip.is_some_and(|ip| ip.is_ipv4()),
        )
    });
}

/// The addresses that an interface's name, or an address in text, stands for.
fn addresses_of(name: &str) -> Vec<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let named = interfaces.iter().filter(|interface| interface.name == name);
    named.map(if_addrs::Interface::ip).chain(name.parse()).collect()
}

/// The provider as users name it.
pub(crate) fn provider_of(info: &Info) -> String {
    info.provider().trim_end_matches(RXM).into()
}

fn describe(info: &Info) -> Device {
    let sizes = info.sizes();
    Device {
        provider: provider_of(info),
        connectionless: info.is_connectionless(),
        name: info.domain(),
        address: info.source().map(|address| address.ip()),
        message_size: sizes.message,
        inject_size: sizes.inject,
        send_depth: sizes.send_depth,
        receive_depth: sizes.receive_depth,
        parts: sizes.parts,
    }
}

pub(crate) fn open_failed(raw: RawError) -> SetupError {
    Dialect::Tcp.decode_control(Step::Open, raw, &[]).into()
}
