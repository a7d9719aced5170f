//! The TCP sockets: listeners, and one line for each channel, all behind one descriptor.

use std::io::{self, ErrorKind, Read, Write};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use evfab_api::provider::errno;
use evfab_api::{HandleId, RawError, Time};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::sockopt;
use slab::Slab;
use socket2::{Domain, Socket, Type};

use super::control_message::{ControlMessage, Garbled};
use super::endpoints::Assignment;

const BACKLOG: i32 = 4096;
/// A host that has vanished is noticed after half a minute.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(10);
const KEEPALIVE_EVERY: Duration = Duration::from_secs(5);
const KEEPALIVE_TRIES: u32 = 4;
/// Set in the epoll data of a listener.
const LISTENER: u64 = 1 << 63;

/// What a line is for.
pub(super) enum Purpose {
    /// Someone called a listener, and has not said what for.
    Stranger { listener: HandleId, since: Time },
    /// The application has not answered this request yet.
    Request(u64),
    /// Of the channel with this index.
    Channel(usize),
    /// Our end has closed. The peer stays in the address vector until it has stopped sending, as
    /// shm crashes on frames from a peer that it no longer knows.
    Parting(Assignment),
}

pub(super) struct ControlSocket {
    pub(super) stream: TcpStream,
    pub(super) purpose: Purpose,
    inbox: Vec<u8>,
}

pub(super) enum Ready {
    Listener(usize),
    ControlSocket(usize),
}

/// How a line ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HangUp {
    Closed,
    Failed(RawError),
    Garbled(Garbled),
}

pub(super) fn socket_error(error: &io::Error) -> RawError {
    RawError::new(error.raw_os_error().unwrap_or(errno::EIO), 0)
}

impl ControlSocket {
    /// A line's few greetings always fit the socket's buffer.
    pub(super) fn say(&mut self, greeting: &ControlMessage) -> Result<(), RawError> {
        self.stream.write_all(&greeting.to_bytes()).map_err(|error| socket_error(&error))
    }

    pub(super) fn hear(&mut self) -> Result<Option<ControlMessage>, HangUp> {
        let mut space = [0; 1024];
        loop {
            if let Some(greeting) =
                ControlMessage::take(&mut self.inbox).map_err(HangUp::Garbled)?
            {
                return Ok(Some(greeting));
            }
            match self.stream.read(&mut space) {
                Ok(0) => return Err(HangUp::Closed),
                Ok(len) => self.inbox.extend(&space[..len]),
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock => return Ok(None),
                    ErrorKind::Interrupted => {}
                    ErrorKind::ConnectionReset => return Err(HangUp::Closed),
                    _ => return Err(HangUp::Failed(socket_error(&error))),
                },
            }
        }
    }
}

pub(super) struct ControlSockets {
    pub(super) open: Slab<ControlSocket>,
    pub(super) listeners: Slab<(HandleId, TcpListener)>,
    epoll: OwnedFd,
}

fn new_socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true).map(|()| socket)
}

impl ControlSockets {
    pub(super) fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { open: Slab::new(), listeners: Slab::new(), epoll })
    }

    /// Readable when `ready` has something.
    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub(super) fn listen(&mut self, id: HandleId, address: SocketAddr) -> io::Result<SocketAddr> {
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

    pub(super) fn stop_listening(&mut self, key: usize) {
        let _ = epoll::delete(&self.epoll, self.listeners.remove(key).1);
    }

    fn add(
        &mut self,
        stream: TcpStream,
        purpose: Purpose,
        wanted: EventFlags,
    ) -> io::Result<usize> {
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE_AFTER)?;
        sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_EVERY)?;
        sockopt::set_tcp_keepcnt(&stream, KEEPALIVE_TRIES)?;
        epoll::add(
            &self.epoll,
            &stream,
            EventData::new_u64(self.open.vacant_key() as u64),
            wanted,
        )?;
        Ok(self.open.insert(ControlSocket { stream, purpose, inbox: Vec::new() }))
    }

    /// Takes the next caller of a listener, if there is one.
    pub(super) fn pick_up(&mut self, key: usize, since: Time) -> io::Result<Option<usize>> {
        let Some((listener, socket)) = self.listeners.get(key) else { return Ok(None) };
        let stream = match socket.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            accepted => accepted?.0,
        };
        stream.set_nonblocking(true)?;
        self.add(stream, Purpose::Stranger { listener: *listener, since }, EventFlags::IN).map(Some)
    }

    /// Starts to connect. The line turns ready once `is_up` has an answer.
    pub(super) fn dial(&mut self, peer: SocketAddr, purpose: Purpose) -> io::Result<usize> {
        let socket = new_socket(peer)?;
        match socket.connect(&peer.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => self.add(socket.into(), purpose, EventFlags::OUT),
        }
    }

    pub(super) fn is_up(&mut self, key: usize) -> io::Result<bool> {
        let stream = &self.open[key].stream;
        if let Some(error) = stream.take_error()? {
            return Err(error);
        }
        let Ok(peer) = stream.peer_addr() else { return Ok(false) };
        // A socket that dials a free port of its own host can be given that very port.
        if stream.local_addr()? == peer {
            return Err(io::Error::from_raw_os_error(errno::ECONNREFUSED));
        }
        epoll::modify(&self.epoll, stream, EventData::new_u64(key as u64), EventFlags::IN)?;
        Ok(true)
    }

    pub(super) fn hang_up(&mut self, key: usize) -> Purpose {
        let line = self.open.remove(key);
        // Closing alone would not do while a child between fork and exec has the socket too.
        let _ = epoll::delete(&self.epoll, &line.stream);
        line.purpose
    }

    /// Some of the sockets that have news. By the time that one is looked at, it may be another.
    pub(super) fn ready(&self) -> Vec<Ready> {
        let mut space = [MaybeUninit::uninit(); 64];
        let events = epoll::wait(&self.epoll, &mut space, Some(&Default::default()));
        let keys =
            events.iter().flat_map(|(events, _)| events.iter()).map(|event| event.data.u64());
        keys.map(|key| match key & LISTENER {
            0 => Ready::ControlSocket(key as usize),
            _ => Ready::Listener((key ^ LISTENER) as usize),
        })
        .collect()
    }
}
