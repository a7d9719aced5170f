//! The TCP sockets of listeners and channels, and a timer, all behind one descriptor.

use std::io::{self, ErrorKind, Read, Write};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use evfab_api::provider::connectionless::{ControlSockets, Ready};
use evfab_api::provider::{Dialect, errno};
use evfab_api::{Address, HandleId, RawError, SetupError, Step};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::sockopt;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use slab::Slab;
use socket2::{Domain, Socket, Type};

use crate::os::listening_address;

const BACKLOG: i32 = 4096;
/// A host that has vanished is noticed after half a minute.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(10);
const KEEPALIVE_EVERY: Duration = Duration::from_secs(5);
const KEEPALIVE_TRIES: u32 = 4;
/// How far the coarse clock may lag.
const COARSE_LAG: Duration = Duration::from_millis(10);
/// Set in the epoll data of a listener.
const LISTENER: u64 = 1 << 63;
const TIMER: u64 = u64::MAX;

pub(crate) struct TcpSockets {
    open: Slab<TcpStream>,
    listeners: Slab<(HandleId, TcpListener)>,
    /// The one address to listen on, if there is one.
    source: Option<IpAddr>,
    timer: OwnedFd,
    epoll: OwnedFd,
}

fn raw(error: impl Into<io::Error>) -> RawError {
    RawError::new(error.into().raw_os_error().unwrap_or(errno::EIO), 0)
}

fn new_socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true).map(|()| socket)
}

impl TcpSockets {
    pub(super) fn new(source: Option<IpAddr>) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        epoll::add(&epoll, &timer, EventData::new_u64(TIMER), EventFlags::IN)?;
        Ok(Self { open: Slab::new(), listeners: Slab::new(), source, timer, epoll })
    }

    /// Readable when `ready` has something to do.
    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Makes the descriptor readable once the coarse clock has gone on for `delay`.
    pub(super) fn wake_after(&self, delay: Duration) {
        let Ok(it_value) = (delay + COARSE_LAG).try_into() else { return };
        let once = Itimerspec { it_interval: Default::default(), it_value };
        let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
    }

    fn bind(&mut self, id: HandleId, address: SocketAddr) -> io::Result<SocketAddr> {
        let socket = new_socket(address)?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let listener = TcpListener::from(socket);
        let address = listener.local_addr()?;
        let data = EventData::new_u64(LISTENER | self.listeners.vacant_key() as u64);
        epoll::add(&self.epoll, &listener, data, EventFlags::IN)?;
        self.listeners.insert((id, listener));
        Ok(address)
    }

    fn key_of(&self, listener: HandleId) -> Option<usize> {
        self.listeners.iter().find(|(_, (id, _))| *id == listener).map(|(key, _)| key)
    }

    fn add(&mut self, stream: TcpStream, wanted: EventFlags) -> io::Result<usize> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE_AFTER)?;
        sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_EVERY)?;
        sockopt::set_tcp_keepcnt(&stream, KEEPALIVE_TRIES)?;
        let data = EventData::new_u64(self.open.vacant_key() as u64);
        epoll::add(&self.epoll, &stream, data, wanted)?;
        Ok(self.open.insert(stream))
    }
}

impl ControlSockets for TcpSockets {
    fn listen(&mut self, listener: HandleId, address: &Address) -> Result<SocketAddr, SetupError> {
        let address = listening_address(address, self.source)?;
        self.bind(listener, address).map_err(|error| {
            let error = Dialect::Connectionless.decode_control(Step::Listen, raw(error), &[]);
            error.with_peer(address).into()
        })
    }

    fn close_listener(&mut self, listener: HandleId) {
        if let Some(key) = self.key_of(listener) {
            let _ = epoll::delete(&self.epoll, self.listeners.remove(key).1);
        }
    }

    fn accept(&mut self, listener: HandleId) -> Result<Option<usize>, RawError> {
        let Some(key) = self.key_of(listener) else { return Ok(None) };
        match self.listeners[key].1.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            accepted => self.add(accepted.map_err(raw)?.0, EventFlags::IN).map(Some).map_err(raw),
        }
    }

    fn connect(&mut self, peer: SocketAddr) -> Result<usize, RawError> {
        let socket = new_socket(peer).map_err(raw)?;
        match socket.connect(&peer.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(raw(error)),
            _ => self.add(socket.into(), EventFlags::OUT).map_err(raw),
        }
    }

    fn is_connected(&mut self, socket: usize) -> Result<bool, RawError> {
        let stream = &self.open[socket];
        if let Some(error) = stream.take_error().map_err(raw)? {
            return Err(raw(error));
        }
        let Ok((local, peer)) = self.addresses(socket) else { return Ok(false) };
        // A socket that dials a free port of its own host can be given that very port.
        if local == peer {
            return Err(RawError::new(errno::ECONNREFUSED, 0));
        }
        let data = EventData::new_u64(socket as u64);
        epoll::modify(&self.epoll, stream, data, EventFlags::IN).map(|()| true).map_err(raw)
    }

    fn addresses(&self, socket: usize) -> Result<(SocketAddr, SocketAddr), RawError> {
        let stream = &self.open[socket];
        // A socket that was reset has no peer any more.
        let peer = stream.peer_addr().map_err(|_| RawError::new(errno::ECONNRESET, 0))?;
        Ok((stream.local_addr().map_err(raw)?, peer))
    }

    fn write(&mut self, socket: usize, bytes: &[u8]) -> Result<(), RawError> {
        self.open[socket].write_all(bytes).map_err(raw)
    }

    fn read(&mut self, socket: usize, space: &mut [u8]) -> Result<usize, RawError> {
        self.open[socket].read(space).map_err(raw)
    }

    fn close(&mut self, socket: usize) {
        // Closing alone would not do while a child between fork and exec has the socket too.
        let _ = epoll::delete(&self.epoll, self.open.remove(socket));
    }

    fn ready(&mut self) -> Vec<Ready> {
        let mut space = [MaybeUninit::uninit(); 64];
        let events = epoll::wait(&self.epoll, &mut space, Some(&Default::default()));
        let keys =
            events.iter().flat_map(|(events, _)| events.iter()).map(|event| event.data.u64());
        keys.filter_map(|key| match key {
            TIMER => rustix::io::read(&self.timer, &mut [0; 8]).ok().and(None),
            LISTENER.. => Some(Ready::Listener(self.listeners.get((key ^ LISTENER) as usize)?.0)),
            _ => Some(Ready::Socket(key as usize)),
        })
        .collect()
    }
}
