//! One end of the quick check of a link: round trips, and then a stream each way. An empty message
//! ends each of the three.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use evfab_api::prelude::*;
use evfab_api::{AcceptOptions, Buffer, ConnectOptions, Event, EventKind, TransportOptions};
use serde::{Deserialize, Serialize};

use super::outliers::Spread;
use crate::backend::BackendArgs;
use crate::failure::Failure;
use crate::lines;
use crate::output::Output;

const PING_SIZE: usize = 64;
const PING_TIME: Duration = Duration::from_millis(50);
const FEWEST_PINGS: usize = 11;
const STREAM_SIZE: usize = 128 << 10;
const STREAM_TIME: Duration = Duration::from_millis(150);
const WINDOW: usize = 16;
/// Comparing every message of a stream would measure the memory, and not the wire.
const CHECK_ONE_IN: usize = 8;
/// A wait polls for about a round trip on RDMA, then gives way between polls to a peer on the same
/// CPU, and only then sleeps.
const SPIN: Duration = Duration::from_micros(8);
const GIVE_WAY: Duration = Duration::from_micros(200);

/// The one line that a probe reads. It is given once both have opened their transports.
#[derive(Serialize, Deserialize)]
pub(super) struct Cue {
    pub(super) connect_to: Option<SocketAddr>,
    /// The connect data, by which the listening end tells its peer from strangers.
    pub(super) key: Option<[u8; 8]>,
    /// For connecting, and for each message.
    pub(super) patience: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Ready {
    pub(super) listening: SocketAddr,
    /// Random. A probe that offers none cannot use one.
    pub(super) key: Option<[u8; 8]>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Measured {
    pub(super) half_rtt_us: Option<f64>,
    pub(super) received_gbit_per_s: f64,
}

struct Waiter<'a, T> {
    transport: &'a T,
    events: VecDeque<Event>,
    patience: Duration,
}

impl<T: Transport> Waiter<'_, T> {
    fn next(&mut self, what: &str) -> Result<EventKind, Failure> {
        let (began, mut fresh) = (Instant::now(), Vec::new());
        loop {
            match self.events.pop_front().map(|event| event.kind) {
                Some(EventKind::Closed(Err(error)) | EventKind::AcceptorFailed(error)) => {
                    return Err(Failure::run(error));
                }
                Some(event) => return Ok(event),
                None if self.transport.poll(&mut fresh) > 0 => self.events.extend(fresh.drain(..)),
                None if began.elapsed() < SPIN => {}
                None if began.elapsed() < GIVE_WAY => std::thread::yield_now(),
                None => match self.patience.checked_sub(began.elapsed()) {
                    Some(left) => self.transport.wait(Some(left)),
                    None => {
                        return Err(Failure::Run(format!("waited {:?} for {what}", self.patience)));
                    }
                },
            }
        }
    }
}

struct Probe<'a, T: Transport> {
    waiter: Waiter<'a, T>,
    channel: T::Channel,
    pattern: Vec<u8>,
    free: Vec<Buffer>,
    arrived: VecDeque<Buffer>,
}

impl<'a, T: Transport> Probe<'a, T> {
    fn new(waiter: Waiter<'a, T>, channel: T::Channel) -> Result<Self, Failure> {
        let pool = waiter.transport.pool(2 * WINDOW, STREAM_SIZE)?;
        let mut free: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
        free.drain(WINDOW..).try_for_each(|buffer| channel.receive(buffer, 0))?;
        let pattern = (0..STREAM_SIZE).map(|place| (place % 251) as u8).collect();
        Ok(Self { waiter, channel, pattern, free, arrived: VecDeque::new() })
    }

    /// A failed operation is followed by the closing of its channel, which has the cause.
    fn turn(&mut self, what: &str) -> Result<(), Failure> {
        match self.waiter.next(what)? {
            EventKind::Sent(done) if done.result.is_ok() => self.free.push(done.buffer),
            EventKind::Received(done) if done.result.is_ok() => self.arrived.push_back(done.buffer),
            _ => {}
        }
        Ok(())
    }

    fn send(&mut self, len: usize) -> Result<(), Failure> {
        loop {
            let Some(mut buffer) = self.free.pop() else {
                self.turn("a send to complete")?;
                continue;
            };
            if buffer.len() != len {
                buffer.set_len(len);
                buffer.copy_from_slice(&self.pattern[..len]);
            }
            return Ok(self.channel.send(buffer, 0)?);
        }
    }

    /// Returns whether the message had `len` bytes. Otherwise it was empty.
    fn receive(&mut self, len: usize, checks_bytes: bool) -> Result<bool, Failure> {
        loop {
            let Some(buffer) = self.arrived.pop_front() else {
                self.turn("a message")?;
                continue;
            };
            let is_whole = buffer.len() == len && !(checks_bytes && *buffer != self.pattern[..len]);
            if !is_whole && !buffer.is_empty() {
                return Err(Failure::Run(format!("a message of {len} bytes arrived damaged")));
            }
            self.channel.receive(buffer, 0)?;
            return Ok(is_whole);
        }
    }

    fn ping(&mut self) -> Result<Option<f64>, Failure> {
        let (began, mut halves) = (Instant::now(), Vec::new());
        while began.elapsed() < PING_TIME || halves.len() < FEWEST_PINGS {
            let sent = Instant::now();
            self.send(PING_SIZE)?;
            self.receive(PING_SIZE, true)?;
            halves.push(sent.elapsed().as_secs_f64() * 1e6 / 2.0);
        }
        self.send(0)?;
        Ok(Spread::of(halves.into_iter()).map(|spread| spread.middle[0]))
    }

    fn pong(&mut self) -> Result<(), Failure> {
        while self.receive(PING_SIZE, true)? {
            self.send(PING_SIZE)?;
        }
        Ok(())
    }

    fn stream(&mut self) -> Result<(), Failure> {
        let began = Instant::now();
        while began.elapsed() < STREAM_TIME {
            self.send(STREAM_SIZE)?;
        }
        self.send(0)
    }

    /// In gigabits a second, from the first message to the end.
    fn count_stream(&mut self) -> Result<f64, Failure> {
        self.receive(STREAM_SIZE, true)?;
        let (began, mut messages) = (Instant::now(), 0);
        while self.receive(STREAM_SIZE, messages % CHECK_ONE_IN == 0)? {
            messages += 1;
        }
        // A receiver that was held up finds the messages waiting, but they were sent over this time.
        let time = began.elapsed().max(STREAM_TIME);
        Ok((messages * STREAM_SIZE) as f64 * 8e-9 / time.as_secs_f64())
    }
}

fn connect<T: Transport>(
    waiter: &mut Waiter<'_, T>,
    acceptor: &T::Acceptor,
    cue: &Cue,
) -> Result<T::Channel, Failure> {
    let key = cue.key.as_ref().map_or(&[][..], |key| key);
    let options = ConnectOptions::new().data(key).timeout(cue.patience);
    let mut channel =
        cue.connect_to.map(|at| waiter.transport.connect(&at.into(), &options)).transpose()?;
    // The connecting end's own deadline comes first, as its error says more.
    waiter.patience = 2 * cue.patience;
    loop {
        match (waiter.next("the connection")?, channel) {
            (EventKind::Connected, Some(channel)) => {
                waiter.patience = cue.patience;
                return Ok(channel);
            }
            (EventKind::Request(request), None) if request.data().starts_with(key) => {
                channel = Some(acceptor.accept(request, &AcceptOptions::new())?)
            }
            (_, unchanged) => channel = unchanged,
        }
    }
}

/// The work of a [`Task::ProbeLink`](crate::cluster::Task::ProbeLink). It stays until it is killed,
/// so that its end cannot cut the other's measurement short.
pub(crate) fn probe_link(backend: &BackendArgs, output: Output) -> Result<(), Failure> {
    let transport = backend.open_fabric(TransportOptions::new())?;
    let acceptor = transport.listen(&SocketAddr::new(transport.info().local_ip, 0).into(), 0)?;
    let key = Some(getrandom::u64().map_err(Failure::run)?.to_le_bytes());
    output.verbatim(&Ready { listening: acceptor.local_addr(), key }, "")?;
    let cue: Cue = lines::from_parent().message().map_err(Failure::usage)?;

    let mut waiter =
        Waiter { transport: &transport, events: VecDeque::new(), patience: cue.patience };
    let channel = connect(&mut waiter, &acceptor, &cue)?;
    let mut probe = Probe::new(waiter, channel)?;
    let measured = if cue.connect_to.is_some() {
        let half_rtt_us = probe.ping()?;
        probe.stream()?;
        // Its own stream may still be in the provider's buffers, and the peer's comes after it.
        probe.waiter.patience *= 4;
        Measured { half_rtt_us, received_gbit_per_s: probe.count_stream()? }
    } else {
        probe.pong()?;
        let received_gbit_per_s = probe.count_stream()?;
        probe.stream()?;
        Measured { half_rtt_us: None, received_gbit_per_s }
    };
    output.verbatim(&measured, "")?;
    probe.waiter.patience *= 12;
    while probe.turn("the end").is_ok() {}
    Ok(())
}
