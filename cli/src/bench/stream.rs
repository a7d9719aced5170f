//! Messages in one direction. An empty one ends the run, and the receiver answers with its count.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut};
use evfab_api::prelude::*;
use evfab_api::{Buffer, ErrorKind, EventKind, Pool};

use super::{Measurement, Plan, spin};
use crate::failure::Failure;

const REPORT_LEN: usize = 16;

/// Enough buffers to keep the wire busy, and few enough to stay in the cache.
fn window(transport: &impl Transport, size: usize) -> Result<Pool, Failure> {
    Ok(transport.pool(((2 << 20) / size).clamp(2, 64), size)?)
}

fn report_buffer(transport: &impl Transport) -> Result<Buffer, Failure> {
    transport.pool(1, REPORT_LEN)?.take().ok_or(Failure::run("a new pool is empty"))
}

pub(super) fn serve<T: Transport>(
    transport: &T,
    channel: &T::Channel,
    plan: &Plan,
) -> Result<(), Failure> {
    let pool = window(transport, plan.size)?;
    std::iter::from_fn(|| pool.take()).try_for_each(|buffer| channel.receive(buffer, 0))?;
    let (mut events, mut messages, mut start) = (Vec::new(), 0, None);
    loop {
        spin(transport, &mut events)?;
        for event in events.drain(..) {
            match event.kind {
                EventKind::Received(done) if done.result.is_err() => {}
                EventKind::Received(done) if done.buffer.is_empty() => {
                    let time = start.map_or(Duration::ZERO, |start: Instant| start.elapsed());
                    let mut report = report_buffer(transport)?;
                    report.put_u64_le(messages);
                    report.put_u64_le(time.as_nanos() as u64);
                    channel.send(report, 0)?;
                }
                EventKind::Received(done) => {
                    // The first message only starts the clock.
                    messages += u64::from(start.is_some());
                    start.get_or_insert_with(Instant::now);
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
        buffer.fill(1);
        ready.push_back((buffer, 0));
    }
    let (mut events, start, mut running) = (Vec::new(), Instant::now(), true);
    loop {
        match channel.send_batch(&mut ready) {
            // A full queue brings Room, and a closed channel its cause.
            Err(error) if !matches!(error.kind(), ErrorKind::QueueFull | ErrorKind::Closed) => {
                return Err(error.into());
            }
            _ => spin(transport, &mut events)?,
        }
        for event in events.drain(..) {
            match event.kind {
                EventKind::Sent(done) if running => ready.push_back((done.buffer, 0)),
                EventKind::Received(done) if done.buffer.len() == REPORT_LEN => {
                    let mut report = done.buffer;
                    let (messages, nanos) = (report.get_u64_le(), report.get_u64_le());
                    return Ok(Measurement::throughput(
                        messages,
                        plan.size,
                        Duration::from_nanos(nanos),
                    ));
                }
                EventKind::Closed(cause) => {
                    return Err(cause.map_or_else(Failure::from, |()| Failure::run("closed")));
                }
                _ => {}
            }
        }
        if running
            && start.elapsed() >= plan.duration
            && let Some((last, _)) = ready.back_mut()
        {
            last.clear();
            running = false;
        }
    }
}
