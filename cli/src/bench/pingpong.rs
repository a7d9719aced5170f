//! One message at a time, there and back.

use evfab_api::prelude::*;
use evfab_api::{Buffer, ErrorKind, Event, EventKind};

use super::polled::spin;
use super::trips::Trips;
use super::{Measurement, Plan};
use crate::failure::Failure;

/// With two, the used one is posted again after the answer is on its way.
const RECEIVES: usize = 2;

/// The buffer to send, and those to receive into.
pub(super) fn buffers(
    transport: &impl Transport,
    size: usize,
) -> Result<(Buffer, impl Iterator<Item = Buffer>), Failure> {
    let pool = transport.pool(RECEIVES + 1, size)?;
    let mut ball = pool.take().ok_or(Failure::run("a new pool is empty"))?;
    ball.set_len(size);
    ball.fill(1);
    Ok((ball, std::iter::from_fn(move || pool.take())))
}

struct Player<'a, T: Transport> {
    transport: &'a T,
    channel: &'a T::Channel,
    plan: &'a Plan,
    events: Vec<Event>,
    ball: Option<Buffer>,
    caught: Option<Buffer>,
}

impl<'a, T: Transport> Player<'a, T> {
    fn new(transport: &'a T, channel: &'a T::Channel, plan: &'a Plan) -> Result<Self, Failure> {
        let (ball, mut receives) = buffers(transport, plan.size)?;
        receives.try_for_each(|buffer| channel.receive(buffer, 0))?;
        Ok(Self { transport, channel, plan, events: Vec::new(), ball: Some(ball), caught: None })
    }

    #[inline]
    fn throw(&mut self) -> Result<(), Failure> {
        self.ball.take().map_or(Ok(()), |ball| self.channel.send(ball, 0))?;
        Ok(self.caught.take().map_or(Ok(()), |buffer| self.channel.receive(buffer, 0))?)
    }

    /// Waits for the peer's message and for the own buffer. `false` means that the peer has left.
    #[inline]
    fn catch(&mut self) -> Result<bool, Failure> {
        while self.caught.is_none() || self.ball.is_none() {
            spin(self.transport, &mut self.events, self.plan)?;
            for event in self.events.drain(..) {
                match event.kind {
                    EventKind::Sent(done) => self.ball = Some(done.buffer),
                    EventKind::Received(done) if done.result.is_ok() => {
                        self.caught = Some(done.buffer)
                    }
                    EventKind::Closed(Err(error)) if error.kind() != ErrorKind::PeerClosed => {
                        return Err(error.into());
                    }
                    EventKind::Closed(_) => return Ok(false),
                    _ => {}
                }
            }
        }
        Ok(true)
    }
}

pub(super) fn serve<T: Transport>(
    transport: &T,
    channel: &T::Channel,
    plan: &Plan,
) -> Result<(), Failure> {
    let mut player = Player::new(transport, channel, plan)?;
    while player.catch()? {
        player.throw()?;
    }
    Ok(())
}

pub(super) fn drive<T: Transport>(
    transport: &T,
    channel: &T::Channel,
    plan: &Plan,
) -> Result<Measurement, Failure> {
    let mut player = Player::new(transport, channel, plan)?;
    let mut trips = Trips::new(plan)?;
    player.throw()?;
    while trips.lap() {
        if !player.catch()? {
            return Err(Failure::run("it left in the middle of the run"));
        }
        player.throw()?;
    }
    player.catch()?;
    Ok(trips.measurement())
}
