//! Messages in one direction. An empty one ends the run, and the receiver answers with its count.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut};
use evfab_api::prelude::*;
use evfab_api::{Buffer, ErrorKind, EventKind, Pool};

use super::polled::spin;
use super::trips::warm_up;
use super::{Measurement, Plan};
use crate::failure::Failure;

const REPORT_LEN: usize = 16;

/// Enough buffers to keep the wire busy, and few enough to stay in the cache.
pub(super) fn window(transport: &impl Transport, size: usize) -> Result<Pool, Failure> {
    let pool = transport.pool(((2 << 20) / size).clamp(2, 64), size)?;
    // Pages that were never written are all one page of zeros, which would flatter the cache.
    for mut buffer in std::iter::from_fn(|| pool.take()).collect::<Vec<_>>() {
        buffer.set_len(size);
        buffer.fill(1);
    }
    Ok(pool)
}

pub(super) fn report_buffer(transport: &impl Transport) -> Result<Buffer, Failure> {
    transport.pool(1, REPORT_LEN)?.take().ok_or(Failure::run("a new pool is empty"))
}

/// The receiver's count, from the end of the warm-up on.
pub(super) struct Tally {
    warm_up: Duration,
    messages: u64,
    /// When the first message came.
    cold: Option<Instant>,
    /// When the warm-up ended, and the messages until then.
    warm: Option<(Instant, u64)>,
}

impl Tally {
    pub(super) fn new(plan: &Plan) -> Self {
        Self { warm_up: warm_up(plan.duration), messages: 0, cold: None, warm: None }
    }

    #[inline]
    pub(super) fn count(&mut self) {
        self.messages += 1;
        if self.warm.is_none() {
            let now = Instant::now();
            let is_warm = now - *self.cold.get_or_insert(now) >= self.warm_up;
            self.warm = is_warm.then_some((now, self.messages));
        }
    }

    /// A run that was all warm-up counts from its first message.
    pub(super) fn report(&self, transport: &impl Transport) -> Result<Buffer, Failure> {
        let warm = self.warm.filter(|(_, before)| *before < self.messages);
        let start = warm.or(self.cold.map(|start| (start, 1)));
        let (time, before) =
            start.map_or((Duration::ZERO, 0), |(start, before)| (start.elapsed(), before));
        let mut report = report_buffer(transport)?;
        report.put_u64_le(self.messages - before);
        report.put_u64_le(time.as_nanos() as u64);
        Ok(report)
    }
}

pub(super) fn read_report(mut report: Buffer, size: usize) -> Result<Measurement, Failure> {
    if report.len() != REPORT_LEN {
        return Err(Failure::run("the receiver did not report its count"));
    }
    let (messages, nanos) = (report.get_u64_le(), report.get_u64_le());
    Ok(Measurement::throughput(messages, size, Duration::from_nanos(nanos)))
}

pub(super) fn serve<T: Transport>(
    transport: &T,
    channel: &T::Channel,
    plan: &Plan,
) -> Result<(), Failure> {
    let pool = window(transport, plan.size)?;
    std::iter::from_fn(|| pool.take()).try_for_each(|buffer| channel.receive(buffer, 0))?;
    let (mut events, mut tally) = (Vec::new(), Tally::new(plan));
    loop {
        spin(transport, &mut events, plan)?;
        for event in events.drain(..) {
            match event.kind {
                EventKind::Received(done) if done.result.is_err() => {}
                EventKind::Received(done) if done.buffer.is_empty() => {
                    channel.send(tally.report(transport)?, 0)?;
                }
                EventKind::Received(done) => {
                    tally.count();
                    channel.receive(done.buffer, 0)?;
                }
                EventKind::Closed(Err(error)) if error.kind() != ErrorKind::PeerClosed => {
                    return Err(error.into());
                }
                EventKind::Closed(_) => return Ok(()),
                _ => {}
            }
        }
    }
}

pub(super) fn drive<T: Transport>(
    transport: &T,
    channel: &T::Channel,
    plan: &Plan,
) -> Result<Measurement, Failure> {
    channel.receive(report_buffer(transport)?, 0)?;
    let pool = window(transport, plan.size)?;
    let mut ready = VecDeque::new();
    while let Some(mut buffer) = pool.take() {
        buffer.set_len(plan.size);
        ready.push_back((buffer, 0));
    }
    let duration = warm_up(plan.duration) + plan.duration;
    let (mut events, start, mut running) = (Vec::new(), Instant::now(), true);
    loop {
        match channel.send_batch(&mut ready) {
            // A full queue brings Room, and a closed channel its cause.
            Err(error) if !matches!(error.kind(), ErrorKind::QueueFull | ErrorKind::Closed) => {
                return Err(error.into());
            }
            _ => spin(transport, &mut events, plan)?,
        }
        for event in events.drain(..) {
            match event.kind {
                EventKind::Sent(done) if running => ready.push_back((done.buffer, 0)),
                EventKind::Received(done) if done.result.is_ok() => {
                    return read_report(done.buffer, plan.size);
                }
                EventKind::Closed(cause) => {
                    return Err(cause.map_or_else(Failure::from, |()| Failure::run("closed")));
                }
                _ => {}
            }
        }
        if running
            && start.elapsed() >= duration
            && let Some((last, _)) = ready.back_mut()
        {
            last.clear();
            running = false;
        }
    }
}
