//! Plays one end of a transcript on a simulated channel.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::BufMut;
use evfab_api::prelude::*;
use evfab_api::{AcceptOptions, Address, ConnectOptions, EventKind, Pool, Time};
use evfab_sim::SimTransport;

use super::stored::{End, Transcript};

/// So long that the other end has done all that the recording had done by then.
const PAUSE: Duration = Duration::from_millis(100);

pub struct Player {
    transcript: Transcript,
    end: End,
    acceptor: Option<<SimTransport as Transport>::Acceptor>,
    channel: Option<<SimTransport as Transport>::Channel>,
    pool: Pool,
    unsent: VecDeque<Vec<u8>>,
    due: Time,
    /// The other end's connect data, or the data of its rejection.
    pub introduction: Vec<u8>,
    /// The other end's messages.
    pub heard: Vec<Vec<u8>>,
    transport: SimTransport,
}

impl Player {
    /// `address` is the listener's.
    pub fn new(
        transport: SimTransport,
        transcript: &Transcript,
        end: End,
        address: &Address,
    ) -> Self {
        let options =
            ConnectOptions::new().data(transcript.first(end, "connect").unwrap_or_default());
        Self {
            transcript: transcript.clone(),
            end,
            acceptor: (end == End::Listener).then(|| transport.listen(address, 0).unwrap()),
            channel: (end == End::Connector).then(|| transport.connect(address, &options).unwrap()),
            pool: transport.pool(64, 1024).unwrap(),
            unsent: VecDeque::new(),
            due: Time::NEVER,
            introduction: Vec::new(),
            heard: Vec::new(),
            transport,
        }
    }

    pub fn step(&mut self) {
        let mut events = Vec::new();
        self.transport.poll(&mut events);
        let now = self.transport.now();
        for event in events {
            match (event.kind, &self.channel) {
                (EventKind::Request(request), _) => {
                    // The release takes only the recorded settings, and ignores what follows them.
                    let wanted =
                        self.transcript.first(End::Connector, "connect").unwrap_or_default();
                    let acceptor = self.acceptor.as_ref().unwrap();
                    self.introduction = request.data().to_vec();
                    if self.introduction.starts_with(&wanted) {
                        self.channel = acceptor.accept(request, &AcceptOptions::new()).ok();
                    } else {
                        let _ = acceptor
                            .reject(request, &self.transcript.first(self.end, "reject").unwrap());
                    }
                }
                (EventKind::Connected, Some(channel)) => {
                    (0..32)
                        .filter_map(|_| self.pool.take())
                        .for_each(|buffer| drop(channel.receive(buffer, 0)));
                    (self.unsent, self.due) =
                        (self.transcript.all(self.end, "message").into(), now + PAUSE);
                }
                (EventKind::Received(done), Some(channel)) if done.result.is_ok() => {
                    self.heard.push(done.buffer.to_vec());
                    let _ = channel.receive(done.buffer, 0);
                }
                (EventKind::Closed(_), Some(channel)) if self.end == End::Connector => {
                    self.introduction = channel.peer_data();
                }
                _ => {}
            }
        }
        if now >= self.due
            && let Some(message) = self.unsent.pop_front()
        {
            let mut buffer = self.pool.take().unwrap();
            buffer.put_slice(&message);
            let _ = self.channel.as_ref().map(|channel| channel.send(buffer, 0));
            self.due = now + PAUSE;
        }
    }
}
