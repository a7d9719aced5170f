//! The TCP sockets: listeners, and one control socket for each channel.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::control_message::{ControlMessage, Garbled, VERSION};
use super::endpoints::Assignment;
use crate::provider::errno;
use crate::{Address, HandleId, RawError, SetupError, Time};

/// Something that [`ControlSockets::ready`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ready {
    /// This listener has a caller.
    Listener(HandleId),
    /// This socket has connected, has bytes to read, or has ended.
    Socket(usize),
}

/// TCP sockets that never block. Each has a key until it is closed.
///
/// A socket whose peer has vanished fails by itself after a time.
pub trait ControlSockets {
    /// Listens, and returns the address with the real port. This may resolve a name.
    fn listen(&mut self, listener: HandleId, address: &Address) -> Result<SocketAddr, SetupError>;

    /// Stops listening.
    fn close_listener(&mut self, listener: HandleId);

    /// The socket of the listener's next caller, if it has one.
    fn accept(&mut self, listener: HandleId) -> Result<Option<usize>, RawError>;

    /// Starts to connect. The socket turns ready once [`is_connected`](Self::is_connected) knows.
    fn connect(&mut self, peer: SocketAddr) -> Result<usize, RawError>;

    /// Whether the connection stands, or why it never will.
    fn is_connected(&mut self, socket: usize) -> Result<bool, RawError>;

    /// The local and the remote address of a connected socket.
    fn addresses(&self, socket: usize) -> Result<(SocketAddr, SocketAddr), RawError>;

    /// Writes all the bytes. A socket carries so few that they always fit.
    fn write(&mut self, socket: usize, bytes: &[u8]) -> Result<(), RawError>;

    /// Returns how many bytes it read, which is 0 at the end, or fails with `EAGAIN`.
    fn read(&mut self, socket: usize, space: &mut [u8]) -> Result<usize, RawError>;

    /// Closes a socket. What was written still goes out.
    fn close(&mut self, socket: usize);

    /// Some of the listeners and sockets that are ready. Each stays so until it has been dealt with.
    fn ready(&mut self) -> Vec<Ready>;
}

/// What a socket is for.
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

/// How a socket ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HangUp {
    Closed,
    Failed(RawError),
    Garbled(Garbled),
}

struct Socket {
    purpose: Purpose,
    inbox: Vec<u8>,
    /// The lowest that either end has spoken.
    version: u8,
}

/// The protocol's side of each open socket.
#[derive(Default)]
pub(super) struct Sockets(BTreeMap<usize, Socket>);

impl Sockets {
    pub(super) fn purpose(&self, socket: usize) -> Option<&Purpose> {
        self.0.get(&socket).map(|socket| &socket.purpose)
    }

    pub(super) fn set_purpose(&mut self, socket: usize, purpose: Purpose) {
        let earlier = self.0.remove(&socket).map(|socket| (socket.inbox, socket.version));
        let (inbox, version) = earlier.unwrap_or((Vec::new(), VERSION));
        self.0.insert(socket, Socket { purpose, inbox, version });
    }

    pub(super) fn version(&self, socket: usize) -> u8 {
        self.0.get(&socket).map_or(VERSION, |socket| socket.version)
    }

    pub(super) fn set_version(&mut self, socket: usize, version: u8) {
        self.0.entry(socket).and_modify(|socket| socket.version = version);
    }

    pub(super) fn strangers(&self, wanted: impl Fn(HandleId, Time) -> bool) -> Vec<usize> {
        let found = self.0.iter().filter(|(_, socket)| {
            matches!(socket.purpose, Purpose::Stranger { listener, since } if wanted(listener, since))
        });
        found.map(|(key, _)| *key).collect()
    }

    pub(super) fn read(
        &mut self,
        fabric: &mut impl ControlSockets,
        socket: usize,
    ) -> Result<Option<ControlMessage>, HangUp> {
        let Socket { inbox, version, .. } = self.0.get_mut(&socket).ok_or(HangUp::Closed)?;
        let mut space = [0; 1024];
        loop {
            if let Some((message, theirs)) = ControlMessage::take(inbox).map_err(HangUp::Garbled)? {
                *version = theirs.min(*version);
                return Ok(Some(message));
            }
            match fabric.read(socket, &mut space) {
                Ok(0) => return Err(HangUp::Closed),
                Ok(len) => inbox.extend(&space[..len]),
                Err(raw) if raw.err == errno::EAGAIN => return Ok(None),
                Err(raw) if raw.err == errno::ECONNRESET => return Err(HangUp::Closed),
                Err(raw) => return Err(HangUp::Failed(raw)),
            }
        }
    }

    pub(super) fn close(
        &mut self,
        fabric: &mut impl ControlSockets,
        socket: usize,
    ) -> Option<Purpose> {
        let purpose = self.0.remove(&socket)?.purpose;
        fabric.close(socket);
        Some(purpose)
    }
}
