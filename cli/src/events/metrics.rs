//! The port on which a run's metrics are served.

use std::io;
use std::net::{TcpListener, ToSocketAddrs, UdpSocket};
use std::sync::PoisonError;
use std::task::Waker;
use std::time::{Duration, Instant};

use evfab_api::Address;
use evfab_cluster::{Failure, Interrupt, stderr};
use evfab_experiment::metrics::Server;

use super::view::SharedStats;
use super::{Place, Settings};
use crate::{failure, placement};

pub(super) struct Served(Option<Server>);

/// Only a host's own address can be bound.
fn is_of_this_host(address: &Address) -> bool {
    placement::resolve(address).is_some_and(|ip| UdpSocket::bind((ip, 0)).is_ok())
}

/// Takes the first free port of as many as this host has `nodes` that each serve their own.
fn listen(address: &str, nodes: impl FnOnce() -> usize) -> io::Result<TcpListener> {
    let is_taken = |result: &io::Result<_>| matches!(result, Err(error) if error.kind() == io::ErrorKind::AddrInUse);
    let first = TcpListener::bind(address);
    if !is_taken(&first) {
        return first;
    }
    let start = address.to_socket_addrs()?.next().ok_or(io::ErrorKind::NotFound)?;
    let later = (start.port()..=u16::MAX)
        .take(nodes())
        .skip(1)
        .map(|port| TcpListener::bind((start.ip(), port)));
    later.into_iter().find(|result| !is_taken(result)).unwrap_or(first)
}

impl Served {
    /// A process that gathers the reports of several nodes serves them all.
    pub(super) fn start(settings: &mut Settings, place: &Place) -> Result<Self, Failure> {
        let has_reports = !matches!(place, Place::Ranks(membership) if membership.rank > 0);
        let Some(address) = settings.run.metrics.as_deref().filter(|_| has_reports) else {
            return Ok(Self(None));
        };
        let nodes_here = || match place {
            Place::OneNode { addresses, .. } => {
                addresses.iter().filter(|address| is_of_this_host(address)).count()
            }
            _ => 1,
        };
        let listener = listen(address, nodes_here);
        let listener = listener.map_err(|error| {
            Failure::Usage(format!("cannot serve metrics at {address}: {error}"))
        })?;
        let shared = settings.shared_stats.insert(SharedStats::default()).clone();
        let server = Server::start(listener, move || {
            shared.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
        });
        let server = server.map_err(failure::usage)?;
        stderr::note(format_args!("metrics at http://{}/metrics", server.local_addr()));
        Ok(Self(Some(server)))
    }

    /// Goes on serving for that time, or until Ctrl-C.
    pub(super) fn linger(self, time: Option<Duration>) {
        let (Some(time), Some(_)) = (time, &self.0) else { return };
        let (began, Ok(interrupt)) = (Instant::now(), Interrupt::watch(Waker::noop().clone()))
        else {
            return;
        };
        stderr::note(format_args!("serving the final metrics for {time:?}"));
        while began.elapsed() < time && !interrupt.has_come() {
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}
