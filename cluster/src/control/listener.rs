//! Rank 0's control port, which is open until every rank has come or the time is up.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use evfab_api::Address;

use super::handshake::{Applicant, HANDSHAKE_TIMEOUT, Token};
use crate::network;
use crate::sync::lock;

/// Past this many unfinished handshakes the oldest is dropped. A real rank then tries again.
const MOST_PENDING: usize = 256;
const MOST_ADDRESSES: usize = 12;
const LOOK_EVERY: Duration = Duration::from_millis(10);

pub(crate) struct ControlListener {
    listener: TcpListener,
    token: Token,
    pending: VecDeque<Pending>,
    examined: (Sender<Applicant>, Receiver<Applicant>),
}

/// A handshake on a thread of its own. Whoever takes the stream out decides its fate: that thread
/// when it is done, or the listener to cut it short.
#[derive(Clone)]
struct Pending {
    stream: Arc<Mutex<Option<TcpStream>>>,
    since: Instant,
}

impl Pending {
    fn take(&self) -> Option<TcpStream> {
        lock(&self.stream).take()
    }

    fn end(&self) {
        self.take().map(|stream| stream.shutdown(Shutdown::Both));
    }
}

fn bind_everywhere(port: u16) -> io::Result<TcpListener> {
    let any = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
    let is_dual_stack =
        std::fs::read("/proc/sys/net/ipv6/bindv6only").is_ok_and(|only| only == b"0\n");
    TcpListener::bind(&any.map(|ip| SocketAddr::new(ip, port))[usize::from(!is_dual_stack)..])
}

fn bind(address: &Address) -> io::Result<TcpListener> {
    if network::is_own_name_on_loopback(address) {
        bind_everywhere(address.port())
    } else {
        TcpListener::bind(&network::resolve(address)?[..])
    }
}

impl ControlListener {
    /// With no address, at any port of every interface.
    pub(crate) fn open(address: Option<&Address>, token: Token) -> io::Result<Self> {
        let listener = address.map_or_else(|| bind_everywhere(0), bind)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, token, pending: VecDeque::new(), examined: mpsc::channel() })
    }

    pub(crate) fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// This host's addresses with the port: IPv4 first, and loopback last.
    pub(crate) fn addresses_of_this_host(&self) -> io::Result<Vec<SocketAddr>> {
        let (port, interfaces) = (self.address()?.port(), if_addrs::get_if_addrs()?);
        let usable = interfaces.iter().filter(|at| !at.is_loopback() && !at.is_link_local());
        let mut ips: Vec<_> = usable.map(if_addrs::Interface::ip).collect();
        ips.sort_by_key(IpAddr::is_ipv6);
        ips.truncate(MOST_ADDRESSES);
        ips.push(Ipv4Addr::LOCALHOST.into());
        Ok(ips.into_iter().map(|ip| SocketAddr::new(ip, port)).collect())
    }

    /// Waits a moment for a process that has the token. No stranger can hold this up.
    pub(crate) fn next(&mut self) -> Option<Applicant> {
        self.pending.retain(|pending| lock(&pending.stream).is_some());
        self.pending
            .iter()
            .filter(|one| one.since.elapsed() > HANDSHAKE_TIMEOUT)
            .for_each(Pending::end);
        let most_pending = MOST_PENDING.min(network::most_connections());
        for _ in 0..most_pending.div_ceil(4) {
            let Ok((stream, peer)) = self.listener.accept() else { break };
            if self.pending.len() >= most_pending {
                self.pending.pop_front().inspect(Pending::end);
            }
            if let Err(error) = self.examine(stream, peer) {
                tracing::warn!(%peer, %error, "cannot take a connection to the control port");
            }
        }
        self.examined.1.recv_timeout(LOOK_EVERY).ok()
    }

    fn examine(&mut self, stream: TcpStream, peer: SocketAddr) -> io::Result<()> {
        let (token, examined) = (self.token.clone(), self.examined.0.clone());
        let handle = Arc::new(Mutex::new(Some(stream.try_clone()?)));
        let pending = Pending { stream: handle, since: Instant::now() };
        self.pending.push_back(pending.clone());
        std::thread::Builder::new().name("handshake".into()).spawn(move || {
            match (Applicant::examine(stream, &token), pending.take()) {
                (Ok(applicant), Some(_)) => drop(examined.send(applicant)),
                (Ok(_), None) => {}
                (Err(error), _) => tracing::info!(%peer, %error, "turned a connection away"),
            }
        })?;
        Ok(())
    }
}

impl Drop for ControlListener {
    fn drop(&mut self) {
        self.pending.iter().for_each(Pending::end);
    }
}
