//! Two transports that one thread polls in turn.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use evfab_api::prelude::*;
use evfab_api::{
    AcceptOptions, Address, ConnectOptions, Error, Event, EventKind, HandleId, SetupError,
};

/// Generous, as tests also run under valgrind and in an emulator.
const PATIENCE: Duration = Duration::from_secs(120);

/// The two ends of a channel: the one that connected, and the one that accepted.
pub type ChannelPair<T> = [<T as Transport>::Channel; 2];

/// Two transports that one thread polls in turn. The first connects, and the second accepts.
#[derive(Debug)]
pub struct Pair<T: Transport> {
    /// The events of each that were not asked for yet.
    pub backlogs: [VecDeque<Event>; 2],
    /// The transports.
    pub ends: [T; 2],
}

impl<T: Transport> Pair<T> {
    /// Takes over two transports.
    pub fn new(connecting: T, accepting: T) -> Self {
        Self { backlogs: Default::default(), ends: [connecting, accepting] }
    }

    /// Polls both once.
    pub fn poll(&mut self) {
        let mut events = Vec::new();
        for (transport, backlog) in self.ends.iter().zip(&mut self.backlogs) {
            transport.poll(&mut events);
            backlog.extend(events.drain(..));
        }
    }

    /// Polls both for a time.
    pub fn idle(&mut self, duration: Duration) {
        let began = Instant::now();
        while began.elapsed() < duration {
            self.poll();
            std::thread::yield_now();
        }
    }

    /// The next event of `source` on one end. A failed channel or acceptor on either end is an error.
    ///
    /// # Panics
    ///
    /// If nothing comes for two minutes.
    pub fn next(&mut self, end: usize, source: HandleId) -> Result<EventKind, Error> {
        let began = Instant::now();
        loop {
            let failure = |event: &Event| match event.kind {
                EventKind::Closed(Err(error)) | EventKind::AcceptorFailed(error) => Some(error),
                _ => None,
            };
            let wanted = self.backlogs[end].iter().position(|event| event.source == source);
            if let Some(event) = wanted.and_then(|position| self.backlogs[end].remove(position)) {
                return failure(&event).map_or(Ok(event.kind), Err);
            }
            for backlog in &mut self.backlogs {
                let failed =
                    backlog.iter().enumerate().find_map(|(at, event)| Some((at, failure(event)?)));
                if let Some((position, error)) = failed {
                    backlog.remove(position);
                    return Err(error);
                }
            }
            assert!(began.elapsed() < PATIENCE, "no event of {source:?} on end {end}");
            self.poll();
            std::thread::yield_now();
        }
    }

    /// Listens on the second end, at a free port.
    pub fn listen(&self) -> Result<T::Acceptor, SetupError> {
        self.ends[1].listen(&SocketAddr::new(self.ends[1].info().local_ip, 0).into(), 0)
    }

    /// Opens a channel through `acceptor`.
    pub fn link_through(&mut self, acceptor: &T::Acceptor) -> Result<ChannelPair<T>, Error> {
        let address = Address::from(acceptor.local_addr());
        let outgoing = self.ends[0].connect(&address, &ConnectOptions::new().timeout(PATIENCE))?;
        let EventKind::Request(request) = self.next(1, acceptor.id())? else {
            panic!("expected a request")
        };
        let link = [outgoing, acceptor.accept(request, &AcceptOptions::new().timeout(PATIENCE))?];
        for (end, channel) in link.iter().enumerate() {
            assert!(matches!(self.next(end, channel.id())?, EventKind::Connected));
        }
        Ok(link)
    }

    /// Opens a channel.
    pub fn link(&mut self) -> Result<ChannelPair<T>, SetupError> {
        Ok(self.link_through(&self.listen()?)?)
    }

    /// Sends `len` bytes each way, and checks that they arrive.
    pub fn exchange(&mut self, link: &ChannelPair<T>, len: usize) -> Result<(), SetupError> {
        let message: Vec<u8> = (0..len).map(|place| (place % 251) as u8).collect();
        for (transport, channel) in self.ends.iter().zip(link) {
            let pool = transport.pool(2, len)?;
            channel.receive(pool.take().expect("the pool is new"), 0)?;
            channel.send_copy(&pool, &message[..], 0)?;
        }
        for (end, channel) in link.iter().enumerate().flat_map(|end| [end; 2]) {
            match self.next(end, channel.id())? {
                EventKind::Received(done) => {
                    assert!(*done.into_result()? == message, "the message differs")
                }
                EventKind::Sent(done) => done.result?,
                other => panic!("expected a completion, got {other:?}"),
            }
        }
        Ok(())
    }
}
