//! What a library offers on this host, and the choice among it.

use std::net::IpAddr;

use evfab_api::provider::{Cause, Dialect, errno};
use evfab_api::{ErrorKind, RawError, SetupError, Step};

use crate::ffi::{Info, Query};
use crate::{Library, Options, host};

/// Providers that evfab knows, best first.
const PREFERENCE: [&str; 6] = ["verbs", "tcp", "sockets", "efa", "cxi", "shm"];
/// After a provider's name, asks for its connectionless endpoints.
pub(crate) const CONNECTIONLESS: &str = ":rdm";
/// The layer that makes connectionless endpoints of connected ones.
const RXM: &str = ";ofi_rxm";
/// Endpoint queues up to this depth need not be asked for.
const USUAL_DEPTH: usize = 256;

static NO_PROVIDER: Cause = Cause::lasting(
    ErrorKind::Unavailable,
    "no such provider is usable here",
    "`evfab doctor` shows what this host offers, and what is missing",
);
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

impl Library {
    /// Every device that evfab can use with this library, best first.
    pub fn devices(&self) -> Result<Vec<Device>, SetupError> {
        self.find_devices(None)
    }

    /// The devices of one provider, named as [`Options::provider`] takes it.
    pub fn devices_of(&self, provider: &str) -> Result<Vec<Device>, SetupError> {
        self.find_devices(Some(provider))
    }

    fn find_devices(&self, provider: Option<&str>) -> Result<Vec<Device>, SetupError> {
        let offers = self.offers(provider, 0).map_err(open_failed)?;
        let mut devices: Vec<_> = offers.iter().map(describe).collect();
        let place =
            |device: &Device| (device.provider.clone(), device.name.clone(), device.address);
        devices.dedup_by_key(|device| place(device));
        Ok(devices)
    }

    /// The providers of [`devices`](Self::devices), best first.
    pub fn providers(&self) -> Result<Vec<String>, SetupError> {
        let mut names: Vec<_> = self.devices()?.into_iter().map(|device| device.provider).collect();
        names.dedup();
        Ok(names)
    }

    /// What `provider`, or else each known provider, offers with queues of at least `depth`.
    fn offers(&self, provider: Option<&str>, depth: usize) -> Result<Vec<Info>, RawError> {
        let mut all = Vec::new();
        for name in provider.as_ref().map_or(&PREFERENCE[..], std::slice::from_ref) {
            let forced = name.strip_suffix(CONNECTIONLESS);
            let query = Query { provider: forced.unwrap_or(name), depth, ..Query::default() };
            let mut offers = if forced.is_none() { self.ask(&query)? } else { Vec::new() };
            // A provider that only lacks queues so deep still has connected endpoints.
            if offers.is_empty() && depth == 0 {
                offers = self.ask(&Query { connectionless: true, ..query })?;
            }
            all.append(&mut offers);
        }
        Ok(all)
    }

    /// The usable answers to one query, best first.
    pub(crate) fn ask(&self, query: &Query<'_>) -> Result<Vec<Info>, RawError> {
        let mut offers = match host::keeping_handlers(|| self.api().query(query)) {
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
        offers.sort_by_key(|info| {
            (info.provider().ends_with(RXM), !info.source().is_some_and(|at| at.is_ipv4()))
        });
        Ok(offers)
    }

    /// The best offer that fits the options, with queues of `depth` if it can have them.
    pub(crate) fn choose(&self, options: &Options, depth: usize) -> Result<Info, SetupError> {
        let provider = options.provider.as_deref();
        let deep = if depth > USUAL_DEPTH { self.offers(provider, depth) } else { Ok(Vec::new()) };
        let mut offers = deep.map_err(open_failed)?;
        offers.append(&mut self.offers(provider, 0).map_err(open_failed)?);
        // The sort is stable, so within a provider the deep offers stay first.
        offers.sort_by_key(|info| PREFERENCE.iter().position(|name| *name == provider_of(info)));
        if offers.is_empty() {
            let usable = self.providers()?.join(", ");
            let usable = if usable.is_empty() { "none" } else { &usable };
            let detail =
                format!("{:?} is not among those of {self}: {usable}", provider.unwrap_or("any"));
            return Err(NO_PROVIDER.at(Step::Open).explain(detail));
        }
        let Some(wanted) = &options.device else { return Ok(offers.swap_remove(0)) };
        let addresses = addresses_of(wanted);
        let fits = |info: &Info| {
            info.domain() == *wanted || info.source().is_some_and(|at| addresses.contains(&at.ip()))
        };
        match offers.iter().position(fits) {
            Some(position) => Ok(offers.swap_remove(position)),
            None => {
                let mut names: Vec<_> = offers.iter().map(Info::domain).collect();
                names.sort();
                names.dedup();
                Err(NO_DEVICE
                    .at(Step::Open)
                    .explain(format!("{wanted:?} is not among {}", names.join(", "))))
            }
        }
    }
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
