//! Messages and descriptors between the processes of one user on one host.
//!
//! The sockets have abstract names, so a process that is killed leaves no file. A message is one
//! byte of version, and then postcard.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, os};

const VERSION: u8 = 1;
const LONGEST_NAME: usize = 64;
const LONGEST_MESSAGE: usize = 512;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(crate) fn check_name(name: &str) -> Result<(), Error> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if (1..=LONGEST_NAME).contains(&name.len()) && name.chars().all(is_plain) {
        return Ok(());
    }
    Err(Error::Settings(format!(
        "{name:?} is no name: give 1 to {LONGEST_NAME} letters, digits, - _ or ."
    )))
}

fn own_user() -> u32 {
    rustix::process::geteuid().as_raw()
}

fn open(name: &str, place: &str) -> Result<(OwnedFd, SocketAddrUnix), Errno> {
    let address = SocketAddrUnix::new_abstract_name(
        format!("evfab/{}/{name}/{place}", own_user()).as_bytes(),
    )?;
    Ok((net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?, address))
}

#[derive(Debug)]
pub(crate) struct Listener(OwnedFd);

impl Listener {
    /// `None` if another has that place.
    pub(crate) fn bind(name: &str, place: &str) -> Result<Option<Self>, Error> {
        let bound = open(name, place).and_then(|(socket, address)| {
            net::bind(&socket, &address).and_then(|()| net::listen(&socket, 1024)).map(|()| socket)
        });
        match bound {
            Ok(socket) => Ok(Some(Self(socket))),
            Err(Errno::ADDRINUSE) => Ok(None),
            Err(errno) => Err(Error::system(format!("listen as {name:?}"), errno)),
        }
    }

    /// The next process of this user that waits. Others are turned away.
    pub(crate) fn accept(&self) -> Option<Socket> {
        loop {
            match net::accept_with(&self.0, FLAGS).map(Socket::of_own_user) {
                Ok(None) => {}
                Ok(socket) => return socket,
                // The listener stays readable, so its thread would spin.
                Err(Errno::MFILE | Errno::NFILE) => {
                    std::thread::sleep(Duration::from_millis(1));
                    return None;
                }
                Err(_) => return None,
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(crate) enum Received<M> {
    Message(M, Option<OwnedFd>),
    Nothing,
    Closed,
    Wrong(Error),
}

/// No call on it blocks.
#[derive(Debug)]
pub(crate) struct Socket {
    fd: OwnedFd,
    pub(crate) process: i32,
}

impl Socket {
    fn of_own_user(fd: OwnedFd) -> Option<Self> {
        let (user, process) = os::peer_of(fd.as_fd()).ok()?;
        (user == own_user()).then_some(Self { fd, process })
    }

    /// `None` if no process of this user listens there.
    pub(crate) fn connect(name: &str, place: &str) -> Result<Option<Self>, Error> {
        let (fd, address) =
            open(name, place).map_err(|errno| Error::system("open a socket", errno))?;
        Ok(net::connect(&fd, &address).ok().and_then(|()| Self::of_own_user(fd)))
    }

    /// Returns whether it was sent.
    pub(crate) fn send(&self, message: &impl Serialize, file: Option<BorrowedFd<'_>>) -> bool {
        let Ok(bytes) = postcard::to_extend(message, vec![VERSION]) else { return false };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        net::sendmsg(&self.fd, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL).is_ok()
    }

    pub(crate) fn receive<M: DeserializeOwned>(&self) -> Received<M> {
        let mut bytes = [0; LONGEST_MESSAGE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let len = loop {
            let parts = &mut [IoSliceMut::new(&mut bytes)];
            match net::recvmsg(&self.fd, parts, &mut control, RecvFlags::CMSG_CLOEXEC) {
                Ok(received) => break received.bytes,
                // A reset is reported once, ahead of the messages that came before it.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                Err(Errno::AGAIN) => return Received::Nothing,
                Err(errno) => return Received::Wrong(Error::system("read a local socket", errno)),
            }
        };
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let problem = match &bytes[..len] {
            [] => return Received::Closed,
            [VERSION, rest @ ..] => match postcard::from_bytes(rest) {
                Ok(message) => return Received::Message(message, file),
                Err(_) => "the other process sent a message that makes no sense".into(),
            },
            [version, ..] => format!(
                "the other process speaks version {version} of the local protocol, and this one \
                 {VERSION}; use one release of evfab for both"
            ),
        };
        Received::Wrong(Error::Peer(problem))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Wakes a thread from [`wait`].
#[derive(Debug)]
pub(crate) struct Signal(OwnedFd);

impl Signal {
    pub(crate) fn new() -> Result<Self, Error> {
        let made = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        made.map(Self).map_err(|errno| Error::system("make an eventfd", errno))
    }

    pub(crate) fn raise(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub(crate) fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sleeps until one of them can be read, and returns which can. It may return early.
pub(crate) fn wait<'a>(
    all: impl IntoIterator<Item = BorrowedFd<'a>>,
    timeout: Option<Duration>,
) -> Vec<bool> {
    let mut all: Vec<_> =
        all.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let _ = rustix::event::poll(&mut all, timeout.as_ref());
    all.iter().map(|fd| !fd.revents().is_empty()).collect()
}
