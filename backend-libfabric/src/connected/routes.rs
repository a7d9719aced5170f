//! Which device and local address a listener or a connect uses.

use std::net::{IpAddr, SocketAddr};

use evfab_api::provider::Cause;
use evfab_api::{Address, ErrorKind, HandleId, SetupError, Step};
use if_addrs::IfAddr;

use super::Connected;
use crate::ffi::Query;
use crate::os::{listening_address, source_towards};

/// Tries for a port that is free on every address.
const PORT_ATTEMPTS: usize = 16;

static ON_ANOTHER_DEVICE: Cause = Cause::lasting(
    ErrorKind::AddressNotAvailable,
    "the address is on a device that this transport does not use",
    "Name that device, or name none to use them all",
);

/// An address of a device.
#[derive(Clone, Copy, Debug)]
pub(super) struct LocalAddress {
    pub(super) ip: IpAddr,
    /// Bits in the prefix of its subnet.
    prefix: u32,
    /// Of its device, in megabits a second.
    speed: u32,
}

impl LocalAddress {
    pub(super) fn new(ip: IpAddr, speed: u32) -> Self {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let prefix =
            interfaces.iter().find(|known| known.ip() == ip).map(|known| match &known.addr {
                IfAddr::V4(address) => address.prefixlen,
                IfAddr::V6(address) => address.prefixlen,
            });
        Self { ip, prefix: prefix.unwrap_or(u8::MAX).into(), speed }
    }

    fn shares_subnet_with(&self, peer: IpAddr) -> bool {
        let same_bits = match (self.ip, peer) {
            (IpAddr::V4(own), IpAddr::V4(peer)) => (own.to_bits() ^ peer.to_bits()).leading_zeros(),
            (IpAddr::V6(own), IpAddr::V6(peer)) => (own.to_bits() ^ peer.to_bits()).leading_zeros(),
            _ => return false,
        };
        same_bits >= self.prefix
    }
}

/// The place in `addresses`, which are best first, of the one to reach `peer` from.
///
/// The kernel's route counts only if its device is as fast as the best, because the default route
/// usually leaves by the management port.
fn pick(
    addresses: &[LocalAddress],
    peer: IpAddr,
    kernels_choice: impl FnOnce() -> Option<IpAddr>,
) -> Option<usize> {
    let find = |fits: &dyn Fn(&LocalAddress) -> bool| addresses.iter().position(fits);
    let best = find(&|own| own.ip.is_ipv4() == peer.is_ipv4())?;
    let routed = || {
        let source = kernels_choice()?;
        find(&|own| own.ip == source && own.speed >= addresses[best].speed)
    };
    find(&|own| own.ip == peer)
        .or_else(|| find(&|own| own.shares_subnet_with(peer)))
        .or_else(routed)
        .or(Some(best))
}

/// Each address of `devices` with the place of its device, best first.
fn addresses_of(devices: &[Connected]) -> (Vec<usize>, Vec<LocalAddress>) {
    let each = devices.iter().enumerate();
    each.flat_map(|(place, device)| device.addresses.iter().map(move |own| (place, *own))).unzip()
}

/// The place of the device that reaches `peer`, and the address to bind if the kernel must not pick.
pub(super) fn route(devices: &[Connected], peer: SocketAddr) -> (usize, Option<IpAddr>) {
    let (places, addresses) = addresses_of(devices);
    let picked = pick(&addresses, peer.ip(), || source_towards(peer).ok());
    picked.map_or((0, None), |at| (places[at], Some(addresses[at].ip)))
}

/// Listens at `address`. Transports that are tied to addresses take a wildcard for each of those.
pub(super) fn listen(
    devices: &mut [Connected],
    id: HandleId,
    address: &Address,
) -> Result<SocketAddr, SetupError> {
    let wanted = listening_address(address, None)?;
    let (places, addresses) = addresses_of(devices);
    let owners = places.into_iter().zip(addresses.iter().map(|own| own.ip));
    if !wanted.ip().is_unspecified() || addresses.is_empty() {
        let owner = owners.clone().find(|(_, ip)| *ip == wanted.ip());
        let place = owner.map_or_else(|| device_with(devices, wanted), |(place, _)| Ok(place))?;
        return devices[place].start_listener(id, wanted);
    }
    let mut covered: Vec<_> =
        owners.clone().filter(|(_, ip)| wanted.is_ipv6() || ip.is_ipv4()).collect();
    if covered.is_empty() {
        covered.extend(owners.take(1));
    }
    let mut attempts = 1;
    loop {
        match listen_on_each(devices, id, &covered, wanted.port()) {
            Err(error)
                if wanted.port() == 0
                    && error.kind() == ErrorKind::AddressInUse
                    && attempts < PORT_ATTEMPTS => {}
            outcome => return outcome,
        }
        attempts += 1;
    }
}

/// An address that has gone since the transport opened is passed over, unless all have.
fn listen_on_each(
    devices: &mut [Connected],
    id: HandleId,
    addresses: &[(usize, IpAddr)],
    port: u16,
) -> Result<SocketAddr, SetupError> {
    let mut first: Option<Result<SocketAddr, SetupError>> = None;
    for &(place, ip) in addresses {
        let bound = first.as_ref().and_then(|first| first.as_ref().ok()).copied();
        let address = SocketAddr::new(ip, bound.map_or(port, |bound| bound.port()));
        match devices[place].start_listener(id, address) {
            Ok(address) => first = Some(Ok(bound.unwrap_or(address))),
            Err(error) if error.kind() == ErrorKind::AddressNotAvailable => {
                tracing::warn!(%error, "not listening on one address");
                first.get_or_insert(Err(error));
            }
            Err(error) => {
                devices.iter_mut().for_each(|device| device.stop_listener(id));
                return Err(error);
            }
        }
    }
    first.unwrap_or_else(|| Err(ON_ANOTHER_DEVICE.at(Step::Listen).into()))
}

/// For an address that no device had when the transport opened. verbs would listen on it from any
/// device, and then reject every request.
fn device_with(devices: &[Connected], address: SocketAddr) -> Result<usize, SetupError> {
    let first = &devices[0];
    if !first.family.is_tied_to_device() || address.ip().is_loopback() {
        return Ok(0);
    }
    let (provider, source) = (&first.info.backend, Some(SocketAddr::new(address.ip(), 0)));
    let offers = first.library.ask(&Query { provider, source, ..Query::default() });
    let Some(owner) = offers.unwrap_or_default().first().map(|offer| offer.domain()) else {
        return Ok(0);
    };
    let place = devices.iter().position(|device| device.info.device.as_ref() == Some(&owner));
    place.ok_or_else(|| ON_ANOTHER_DEVICE.at(Step::Listen).with_peer(address).explain(owner))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_reached_from_its_subnet_and_never_by_a_slow_default_route() {
        let addresses = [
            ("10.1.0.1", 24, 400_000),
            ("10.2.0.1", 24, 400_000),
            ("fd00::1", 64, 400_000),
            ("192.168.0.1", 16, 1000),
            ("10.1.0.2", 24, 1000),
        ]
        .map(|(ip, prefix, speed)| LocalAddress { ip: ip.parse().unwrap(), prefix, speed });
        for (peer, kernels_choice, place) in [
            ("10.1.0.9", "10.1.0.2", 0),
            ("10.1.0.2", "10.1.0.2", 4),
            ("10.2.0.9", "10.1.0.1", 1),
            ("192.168.7.7", "192.168.0.1", 3),
            ("172.16.0.9", "10.2.0.1", 1),
            ("172.16.0.9", "192.168.0.1", 0),
            ("fd77::9", "fd99::1", 2),
        ] {
            let picked = pick(&addresses, peer.parse().unwrap(), || kernels_choice.parse().ok());
            assert_eq!(picked, Some(place), "{peer}");
        }
        assert_eq!(pick(&addresses[..2], "::1".parse().unwrap(), || None), None);
    }
}
