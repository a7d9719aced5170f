//! What both kinds of provider need from the operating system.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use evfab_api::provider::{OsSleeper, errno};
use evfab_api::{Address, Call, Error, ErrorKind, RawError, SetupError, Step};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

pub(crate) fn os_error(error: &std::io::Error) -> RawError {
    RawError::of_call(Call::Control, error.raw_os_error().unwrap_or(errno::EIO))
}

pub(crate) fn watch(sleeper: &OsSleeper, fd: BorrowedFd<'_>) -> Result<usize, RawError> {
    sleeper.watch(fd).map_err(|error| os_error(&error))
}

/// A number that differs from call to call and from process to process.
pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

/// Looks a host name up. This blocks.
pub(crate) fn resolve(host: &str, port: u16, step: Step) -> Result<Vec<SocketAddr>, SetupError> {
    let mut addresses: Vec<_> =
        (host, port).to_socket_addrs().map(Iterator::collect).map_err(|error| {
            Error::new(ErrorKind::Unresolved, step).explain(format!("{host}: {error}"))
        })?;
    // Listeners take the first address, so both ends must agree on the order.
    addresses.sort_by_key(SocketAddr::is_ipv6);
    addresses.dedup();
    Ok(addresses)
}

/// Where to listen for `address`. A transport that is tied to `source` listens on nothing else.
pub(crate) fn listening_address(
    address: &Address,
    source: Option<IpAddr>,
) -> Result<SocketAddr, SetupError> {
    let found = match address.host_name() {
        Some(host) => resolve(host, address.port(), Step::Listen)?.first().copied(),
        None => address.socket_addr(),
    };
    let name = address.host_name().filter(|name| !name.contains("localhost"));
    let mut address = found.ok_or(Error::new(ErrorKind::Unresolved, Step::Listen))?;
    // Debian gives a host's own name the address 127.0.1.1.
    if let Some(name) = name.filter(|_| address.ip().is_loopback()) {
        tracing::warn!(
            "{name} is {} here, which is loopback, so no other host can connect. Listen on 0.0.0.0 \
             or an interface's address, or correct /etc/hosts",
            address.ip()
        );
    }
    if let Some(source) = source.filter(|_| address.ip().is_unspecified()) {
        address.set_ip(source);
    }
    Ok(address)
}

/// The local address that the kernel would use towards `peer`. This sends nothing.
pub(crate) fn source_towards(peer: SocketAddr) -> std::io::Result<IpAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((if peer.ip().is_loopback() { peer.ip() } else { any }, 0))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

/// Whether the host has this address. If the kernel cannot be asked, it is taken to.
pub(crate) fn is_local(ip: IpAddr) -> bool {
    let bound = UdpSocket::bind((ip.to_canonical(), 0));
    !bound.is_err_and(|error| error.kind() == std::io::ErrorKind::AddrNotAvailable)
}

/// Whether the other end of a connection has closed it.
pub(crate) fn has_hung_up(socket: impl AsFd) -> bool {
    let mut watched = [PollFd::new(&socket, PollFlags::RDHUP)];
    retry_on_intr(|| poll(&mut watched, Some(&Timespec::default()))) == Ok(1)
}
