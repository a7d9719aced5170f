//! Messages in one direction. An empty one ends the run, and the receiver answers with its count.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut};
use evfab_api::prelude::*;
use evfab_api::{Buffer, ErrorKind, EventKind};
use evfab_cluster::Failure;

use super::payload::{self, window};
use super::{Measurement, Workload};

const REPORT_LEN: usize = 16;
/// Comparing every message would measure the memory, and not the wire.
const CHECK_ONE_IN: u64 = 8;

pub(super) fn report_buffer(transport: &impl Transport) -> Result<Buffer, Failure> {
    payload::take(&transport.pool(1, REPORT_LEN)?)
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
    pub(super) fn new(workload: &Workload) -> Self {
        Self { warm_up: workload.warm_up(), messages: 0, cold: None, warm: None }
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
    workload: &Workload,
) -> Result<(), Failure> {
    let pool = window(transport, workload.size)?;
    payload::take_all(&pool).try_for_each(|buffer| channel.receive(buffer, 0))?;
    let (mut events, mut tally) = (Vec::new(), Tally::new(workload));
    loop {
        workload.poll(transport, &mut events)?;
        for event in events.drain(..).filter(|event| event.source == channel.id()) {
            match event.kind {
                EventKind::Received(done) if done.result.is_err() => {}
                EventKind::Received(done) if done.buffer.is_empty() => {
                    channel.send(tally.report(transport)?, 0)?;
                }
                EventKind::Received(done) => {
                    if workload.checks_bytes && tally.messages.is_multiple_of(CHECK_ONE_IN) {
                        payload::check(&done.buffer, workload.size, 0)?;
                    }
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
    workload: &Workload,
) -> Result<Measurement, Failure> {
    channel.receive(report_buffer(transport)?, 0)?;
    let pool = window(transport, workload.size)?;
    let mut ready = VecDeque::new();
    while let Some(mut buffer) = pool.take() {
        buffer.set_len(workload.size);
        ready.push_back((buffer, 0));
    }
    let duration = workload.warm_up() + workload.duration;
    // The clock starts with the first completion, before which a fabric may still be connecting.
    let (mut events, mut start, mut running) = (Vec::new(), None, true);
    loop {
        match channel.send_batch(&mut ready) {
            // A full queue brings Room, and a closed channel its cause.
            Err(error) if !matches!(error.kind(), ErrorKind::QueueFull | ErrorKind::Closed) => {
                return Err(error.into());
            }
            _ => workload.poll(transport, &mut events)?,
        }
        for event in events.drain(..).filter(|event| event.source == channel.id()) {
            match event.kind {
                EventKind::Sent(done) if running => ready.push_back((done.buffer, 0)),
                EventKind::Received(done) if done.result.is_ok() => {
                    return read_report(done.buffer, workload.size);
                }
                EventKind::Closed(cause) => {
                    return Err(cause.map_or_else(Failure::from, |()| Failure::run("closed")));
                }
                _ => {}
            }
        }
        if running
            && let Some((last, _)) = ready.back_mut()
            && start.get_or_insert_with(Instant::now).elapsed() >= duration
        {
            last.clear();
            running = false;
        }
    }
}
