//! One message at a time, there and back.

use std::time::{Duration, Instant};

use evfab_api::prelude::*;
use evfab_api::{Buffer, ErrorKind, Event, EventKind};
use hdrhistogram::Histogram;

use super::{Measurement, PATIENCE, Plan, spin};
use crate::failure::Failure;

/// With two, the used one is posted again after the answer is on its way.
const RECEIVES: usize = 2;

struct Player<'a, T: Transport> {
    transport: &'a T,
    channel: &'a T::Channel,
    events: Vec<Event>,
    ball: Option<Buffer>,
    caught: Option<Buffer>,
}

impl<'a, T: Transport> Player<'a, T> {
    fn new(transport: &'a T, channel: &'a T::Channel, size: usize) -> Result<Self, Failure> {
        let pool = transport.pool(RECEIVES + 1, size)?;
        let mut ball = pool.take();
        ball.iter_mut().for_each(|ball| {
            ball.set_len(size);
            ball.fill(1);
        });
        std::iter::from_fn(|| pool.take()).try_for_each(|buffer| channel.receive(buffer, 0))?;
        Ok(Self { transport, channel, events: Vec::new(), ball, caught: None })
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
            spin(self.transport, &mut self.events)?;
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
    let mut player = Player::new(transport, channel, plan.size)?;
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
    let mut player = Player::new(transport, channel, plan.size)?;
    let mut nanos =
        Histogram::<u64>::new_with_max(PATIENCE.as_nanos() as u64, 3).map_err(Failure::run)?;
    let mut play = |duration: Duration, nanos: &mut Histogram<u64>| {
        let start = Instant::now();
        let mut last = start;
        nanos.reset();
        while last - start < duration {
            player.throw()?;
            if !player.catch()? {
                return Err(Failure::run("the peer left in the middle of the run"));
            }
            let now = Instant::now();
            nanos.saturating_record((now - last).as_nanos() as u64);
            last = now;
        }
        Ok(last - start)
    };
    let _warm_up = play(plan.duration / 10, &mut nanos)?;
    let time = play(plan.duration, &mut nanos)?;
    let half_us = |quantile| nanos.value_at_quantile(quantile) as f64 / 2e3;
    Ok(Measurement::Latency {
        round_trips: nanos.len(),
        half_rtt_us: time.as_secs_f64() * 1e6 / 2.0 / nanos.len() as f64,
        p50_us: half_us(0.5),
        p99_us: half_us(0.99),
        p999_us: half_us(0.999),
    })
}
