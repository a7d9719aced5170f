//! Today's connectionless channel against recorded greetings and frames, on loopback.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use bytes::BufMut;
use evfab_api::prelude::*;
use evfab_api::{
    AcceptOptions, Access, Buffer, ConnectOptions, Error, ErrorKind, EventKind, Pool, RemoteHandle,
    SharedMemory,
};
use evfab_libfabric::{LibfabricTransport, Library, Options};

use super::rdm_endpoint::RdmEndpoint;
use super::stored::{End, Line, Meeting, PATIENCE, Transcript, library, refused, say_skipped};

// The kinds of greetings, in byte 5.
const REQUEST: u8 = 0;
const ACCEPT: u8 = 4;
const JOIN: u8 = 5;
// The kinds of frames, in byte 8.
const WRITE: u8 = 2;
const READ: u8 = 3;
const ACK: u8 = 6;

/// The recorded application, on today's transport.
struct Application {
    end: End,
    acceptor: Option<<LibfabricTransport as Transport>::Acceptor>,
    channel: Option<<LibfabricTransport as Transport>::Channel>,
    window: <LibfabricTransport as Transport>::Region,
    pool: Pool,
    /// The recorded listener's window.
    remote: RemoteHandle,
    seen: Vec<String>,
    closed: Option<Result<(), Error>>,
    transport: LibfabricTransport,
}

impl Application {
    fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.pool.take().unwrap();
        buffer.put_slice(bytes);
        buffer
    }

    fn see(&mut self, bytes: &[u8]) {
        self.seen.push(String::from_utf8_lossy(bytes).into());
    }

    fn step(&mut self) {
        let mut events = Vec::new();
        self.transport.poll(&mut events);
        for event in events {
            match (event.kind, &self.channel, self.end) {
                (EventKind::Request(request), ..) => {
                    self.see(request.data());
                    self.channel = self
                        .acceptor
                        .as_ref()
                        .unwrap()
                        .accept(request, &AcceptOptions::new().data("me").timeout(PATIENCE))
                        .ok();
                }
                (EventKind::Connected, Some(channel), end) => {
                    channel.receive(self.buffer(b""), 0).unwrap();
                    if end == End::Connector {
                        channel.send(self.buffer(b"one"), 0).unwrap();
                        self.see(&channel.peer_data());
                    }
                }
                (EventKind::Received(done), Some(channel), end) if done.result.is_ok() => {
                    match end {
                        End::Listener => channel.send(self.buffer(b"two"), 0).unwrap(),
                        End::Connector => channel
                            .write(self.buffer(b"written!").into(), &self.remote, 8, Some(77), 0)
                            .unwrap(),
                    }
                    self.see(&done.buffer);
                }
                (EventKind::Written(done), Some(channel), _) if done.result.is_ok() => {
                    channel.read(self.buffer(&[0; 7]).into(), &self.remote, 8, 0).unwrap()
                }
                (EventKind::Read(done), Some(channel), _) if done.result.is_ok() => {
                    channel.close(PATIENCE);
                    self.see(&done.buffer.to_bytes());
                }
                (EventKind::Notified(value), ..) => self.seen.push(value.to_string()),
                (EventKind::Closed(end), ..) => self.closed = Some(end),
                _ => {}
            }
        }
    }
}

/// Today's application, and the socket and the endpoint of the recorded peer.
struct Replay {
    today: Application,
    listener: Option<TcpListener>,
    socket: Option<TcpStream>,
    endpoint: Option<RdmEndpoint>,
    greetings: Vec<u8>,
    frames: Vec<Vec<u8>>,
    /// Today's end chooses it anew for each channel.
    mark: Vec<u8>,
}

fn count(frame: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([frame[at], frame[at + 1]])
}

impl Replay {
    fn start(
        library: Library,
        backend: &str,
        transcript: &Transcript,
        recorded: End,
        data: &str,
    ) -> Self {
        let options = Options::new().library(library).provider(backend);
        let options = if backend == "shm" { options } else { options.device("127.0.0.1") };
        let transport = options.open().unwrap();
        let write =
            transcript.all(End::Connector, "frame").into_iter().find(|frame| frame[8] == WRITE);
        let key = u64::from_le_bytes(write.unwrap()[16..24].try_into().unwrap());
        let today = Application {
            end: recorded.other(),
            acceptor: None,
            channel: None,
            window: transport
                .register_shared(&SharedMemory::allocate(4096).unwrap(), Access::REMOTE)
                .unwrap(),
            pool: transport.pool(8, 64).unwrap(),
            remote: RemoteHandle::new(key, 0, 4096, Access::REMOTE),
            seen: Vec::new(),
            closed: None,
            transport,
        };
        let (listener, socket, endpoint, greetings, frames, mark) = Default::default();
        let mut replay = Self { today, listener, socket, endpoint, greetings, frames, mark };
        let transport = &replay.today.transport;
        if recorded == End::Connector {
            let acceptor = transport.listen(&"127.0.0.1:0".parse().unwrap(), 0).unwrap();
            let socket =
                TcpStream::connect(replay.today.acceptor.insert(acceptor).local_addr()).unwrap();
            replay.socket.insert(socket).set_nonblocking(true).unwrap();
        } else {
            let listener = replay.listener.insert(TcpListener::bind("127.0.0.1:0").unwrap());
            listener.set_nonblocking(true).unwrap();
            let options = ConnectOptions::new().data(data).timeout(PATIENCE);
            replay.today.channel =
                transport.connect(&listener.local_addr().unwrap().into(), &options).ok();
            replay.accept().unwrap();
        }
        replay
    }

    /// Waits until today's end calls, or gives up.
    fn accept(&mut self) -> Result<(), Error> {
        let socket = self.until("a connection", |replay| match replay.today.closed {
            Some(end) => Some(Err(end.unwrap_err())),
            None => replay.listener.as_ref()?.accept().ok().map(|(socket, _)| Ok(socket)),
        })?;
        self.greetings.clear();
        Ok(self.socket.insert(socket).set_nonblocking(true).unwrap())
    }

    fn until<T>(&mut self, what: &str, mut found: impl FnMut(&mut Self) -> Option<T>) -> T {
        let began = Instant::now();
        let mut closed_at = None;
        loop {
            self.today.step();
            let _ = self.socket.as_mut().map(|socket| socket.read_to_end(&mut self.greetings));
            self.frames.extend(self.endpoint.as_mut().and_then(RdmEndpoint::receive));
            if let Some(found) = found(self) {
                return found;
            }
            closed_at = closed_at.or(self.today.closed.map(|_| Instant::now()));
            let is_over = began.elapsed() > PATIENCE
                || closed_at.is_some_and(|at| at.elapsed() > PATIENCE / 8);
            assert!(!is_over, "{what} did not come: {:?}, {:02x?}", self.today.closed, self.frames);
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn say(&mut self, greeting: &[u8]) {
        self.socket.as_mut().unwrap().write_all(greeting).unwrap();
    }

    /// The release reads it after the magic of the first greeting, so a later version has to keep it there.
    fn version(&mut self) -> u8 {
        let head = self.until("a greeting", |replay| replay.greetings.get(..8).map(<[u8]>::to_vec));
        assert_eq!(&head[..4], b"evfR");
        head[4]
    }

    fn next_greeting(&mut self) -> Vec<u8> {
        self.until("a greeting", |replay| {
            let len = 8 + usize::from(count(replay.greetings.get(..8)?, 6));
            (replay.greetings.len() >= len).then(|| replay.greetings.drain(..len).collect())
        })
    }

    /// Sends a recorded line, with this run's addresses, mark and key.
    fn send(&mut self, Line { label, mut bytes, .. }: Line) {
        if label == "greeting" {
            if [ACCEPT, JOIN].contains(&bytes[5]) {
                bytes[18..34].copy_from_slice(&self.endpoint.as_ref().unwrap().name());
            }
            return self.say(&bytes);
        }
        bytes[..8].copy_from_slice(&self.mark);
        if [WRITE, READ].contains(&bytes[8]) {
            let window = self.today.window.remote_handle().unwrap();
            bytes[16..32]
                .copy_from_slice(&[window.key(), window.base() + 8].map(u64::to_le_bytes).concat());
        }
        self.until("room for a frame", |replay| {
            replay.endpoint.as_ref()?.send(&bytes).then_some(())
        });
    }

    /// Waits until today's end has said what the recorded one did. Any frame can acknowledge.
    fn expect(&mut self, Line { label, mut bytes, .. }: Line) {
        if label == "greeting" {
            let said = self.next_greeting();
            if [ACCEPT, JOIN].contains(&bytes[5]) && said[5] == bytes[5] {
                self.mark = said[8..16].to_vec();
                self.endpoint.as_mut().unwrap().set_peer(said[18..34].try_into().unwrap());
                bytes[8..34].copy_from_slice(&said[8..34]);
            }
            return assert_eq!(said, bytes);
        }
        let is_like = |frame: &Vec<u8>| match bytes[8] {
            ACK => [12, 14].iter().all(|at| count(frame, *at) >= count(&bytes, *at)),
            _ => frame[..12] == bytes[..12] && frame[16..] == bytes[16..],
        };
        self.until(&format!("the frame {bytes:02x?}"), |replay| {
            replay.frames.iter().any(is_like).then_some(())
        });
    }

    /// Opens with `request`, and says so if the versions differ.
    fn greet(&mut self, request: &[u8], transcript: &Transcript) -> Option<Meeting> {
        if self.today.end == End::Listener {
            self.say(request);
            // A listener has only its log for words, which the test of `evfab echo` reads.
            return (self.version() != request[4]).then_some(Meeting::Refused);
        }
        let ours = Some(self.version()).filter(|ours| *ours != request[4])?;
        self.say(&transcript.first(End::Listener, "reject").unwrap());
        match self.accept() {
            // It may try again in the older version.
            Ok(()) => self.greet(request, transcript),
            Err(error) => Some(refused(&error.to_string(), request[4].into(), ours.into())),
        }
    }
}

/// A request names the provider's own protocol, so each version of libfabric has its own.
fn request(transcript: &Transcript, library: Library, backend: &str) -> Option<Vec<u8>> {
    let (major, minor) = library.version();
    let request = transcript.first(End::Connector, &format!("{backend}@{major}.{minor}"));
    request.or_else(|| {
        (say_skipped(&format!("nothing was recorded on libfabric {major}.{minor}")), None).1
    })
}

/// Replays the whole life of a channel. `None` means that it cannot run here.
pub fn meet(transcript: &Transcript, recorded: End) -> Option<Meeting> {
    let library = library()?;
    let mut request = request(transcript, library, "tcp:rdm")?;
    let provider = String::from_utf8_lossy(&request[10..]).split(' ').next().unwrap().to_owned();
    request.truncate(request.len() - 2);
    request.extend(b"\x03\0who");
    request[6] += 3;

    let mut replay = Replay::start(library, "tcp:rdm", transcript, recorded, "who");
    if let Some(meeting) = replay.greet(&request, transcript) {
        return Some(meeting);
    }
    if recorded == End::Listener {
        assert_eq!(replay.next_greeting(), request);
    }
    replay.endpoint = Some(RdmEndpoint::open(library, &provider));
    let lines = transcript.0.iter().filter(|line| {
        line.label == "frame" || line.label == "greeting" && line.bytes[5] != REQUEST
    });
    for line in lines.cloned() {
        if line.from == recorded { replay.send(line) } else { replay.expect(line) }
    }
    let end = replay
        .until("the channel's end", |replay| replay.today.closed)
        .map_err(|error| error.kind());
    let (seen, closed) = match recorded {
        End::Connector => (["who", "one", "77"], Err(ErrorKind::PeerClosed)),
        End::Listener => (["me", "two", "written"], Ok(())),
    };
    assert_eq!((replay.today.seen.clone(), end), (seen.map(String::from).into(), closed));
    Some(Meeting::Worked)
}

#[test]
fn a_released_channel_works_or_is_refused_by_version() {
    for recorded in End::BOTH {
        meet(&Transcript::read("connectionless"), recorded);
    }
}

#[test]
fn a_released_request_on_shm_is_accepted_or_refused_by_version() {
    let (Some(library), transcript) = (library(), Transcript::read("connectionless")) else {
        return;
    };
    let Some(request) = request(&transcript, library, "shm") else { return };
    for recorded in End::BOTH {
        let mut replay = Replay::start(library, "shm", &transcript, recorded, "");
        match (replay.greet(&request, &transcript), recorded) {
            (Some(_), _) => {}
            (None, End::Connector) => assert_eq!(replay.next_greeting()[5], ACCEPT),
            (None, End::Listener) => assert_eq!(replay.next_greeting(), request),
        }
    }
}
