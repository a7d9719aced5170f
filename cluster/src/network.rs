//! What the commands that listen need to know of this host.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};

use evfab_api::Address;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub(crate) fn resolve(address: &Address) -> io::Result<Vec<SocketAddr>> {
    address.to_string().to_socket_addrs().map(Iterator::collect)
}

/// Whether only this host can reach the address.
pub fn is_on_loopback(address: &Address) -> bool {
    resolve(address).is_ok_and(|found| found.iter().any(|at| at.ip().is_loopback()))
}

/// Whether the address is a host name that resolves to loopback here. Debian gives a host's own name
/// the address 127.0.1.1, which the other hosts do not share.
pub fn is_own_name_on_loopback(address: &Address) -> bool {
    address.host_name().is_some_and(|name| !name.contains("localhost")) && is_on_loopback(address)
}

/// Raises the soft limit on open files, which is usually 1024, to the hard one.
pub fn allow_many_files() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// How many connections may be open at once, leaving descriptors for others to arrive.
pub fn most_connections() -> usize {
    const FILES_FOR_EACH: u64 = 4;
    getrlimit(Resource::Nofile)
        .current
        .map_or(usize::MAX, |files| (files / FILES_FOR_EACH) as usize)
}
