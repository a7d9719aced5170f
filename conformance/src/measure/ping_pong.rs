//! One message at a time, there and back.

use evfab_api::prelude::*;
use evfab_api::{Buffer, ErrorKind, Event, EventKind};
use evfab_cluster::Failure;

use super::round_trips::RoundTrips;
use super::{Measurement, Workload, payload};

/// With two, the used one is posted again after the answer is on its way.
const RECEIVES: usize = 2;

/// The buffer to send, and those to receive into.
pub(super) fn buffers(
    transport: &impl Transport,
    workload: &Workload,
) -> Result<(Buffer, impl Iterator<Item = Buffer>), Failure> {
    // With one byte more than is sent, an answer that is too long shows as that.
    let pool =
        transport.pool(RECEIVES + 1, workload.size.max(1) + usize::from(workload.checks_bytes))?;
    let mut message = payload::take(&pool)?;
    payload::fill(&mut message, workload.size, 0);
    Ok((message, payload::take_all(&pool)))
}

/// One end of a ping-pong, for a caller that times each round trip itself.
#[derive(derive_more::Debug)]
#[debug("PingPong(workload {:?})", self.workload)]
pub struct PingPong<'a, T: Transport> {
    transport: &'a T,
    channel: &'a T::Channel,
    workload: &'a Workload,
    events: Vec<Event>,
    number: u64,
    /// `None` while it is in flight.
    message: Option<Buffer>,
    received: Option<Buffer>,
}

impl<'a, T: Transport> PingPong<'a, T> {
    /// Registers its buffers, and posts the receives.
    pub fn new(
        transport: &'a T,
        channel: &'a T::Channel,
        workload: &'a Workload,
    ) -> Result<Self, Failure> {
        let (message, mut receives) = buffers(transport, workload)?;
        receives.try_for_each(|buffer| channel.receive(buffer, 0))?;
        let (events, message) = (Vec::new(), Some(message));
        Ok(Self { transport, channel, workload, events, number: 0, message, received: None })
    }

    /// Gives the next message other bytes, so that an echo of an earlier one does not pass.
    pub fn change_bytes(&mut self) {
        self.number += 1;
        self.message
            .iter_mut()
            .for_each(|message| payload::fill(message, self.workload.size, self.number));
    }

    /// Sends the message, unless it is still in flight.
    #[inline]
    pub fn send(&mut self) -> Result<(), Failure> {
        self.message.take().map_or(Ok(()), |message| self.channel.send(message, 0))?;
        Ok(self.received.take().map_or(Ok(()), |buffer| self.channel.receive(buffer, 0))?)
    }

    /// Waits for the peer's message, and for the own one to be sent. The inner error means that the
    /// peer has closed the channel.
    #[inline]
    pub fn receive(&mut self) -> Result<Result<(), evfab_api::Error>, Failure> {
        while self.received.is_none() || self.message.is_none() {
            self.workload.poll(self.transport, &mut self.events)?;
            for event in self.events.drain(..).filter(|event| event.source == self.channel.id()) {
                match event.kind {
                    EventKind::Sent(done) => self.message = Some(done.buffer),
                    EventKind::Received(done) if done.result.is_ok() => {
                        self.received = Some(done.buffer)
                    }
                    EventKind::Closed(Err(error)) if error.kind() == ErrorKind::PeerClosed => {
                        return Ok(Err(error));
                    }
                    EventKind::Closed(cause) => {
                        return Err(cause.map_or_else(Failure::from, |()| Failure::run("closed")));
                    }
                    _ => {}
                }
            }
        }
        Ok(Ok(()))
    }

    /// Compares what was received with the own message, if the workload checks bytes.
    #[inline]
    pub fn check(&self) -> Result<(), Failure> {
        let received = self.received.as_ref().filter(|_| self.workload.checks_bytes);
        received
            .map_or(Ok(()), |received| payload::check(received, self.workload.size, self.number))
    }
}

pub(super) fn serve<T: Transport>(
    transport: &T,
    channel: &T::Channel,
    workload: &Workload,
) -> Result<(), Failure> {
    let mut end = PingPong::new(transport, channel, workload)?;
    while end.receive()?.is_ok() {
        end.check()?;
        end.send()?;
    }
    Ok(())
}

pub(super) fn drive<T: Transport>(
    transport: &T,
    channel: &T::Channel,
    workload: &Workload,
) -> Result<Measurement, Failure> {
    let mut end = PingPong::new(transport, channel, workload)?;
    let mut trips = RoundTrips::new(workload)?;
    end.send()?;
    while trips.lap() {
        end.receive()?.map_err(|_| Failure::run("it left in the middle of the run"))?;
        end.check()?;
        end.send()?;
    }
    end.receive()?.ok();
    Ok(trips.measurement())
}
