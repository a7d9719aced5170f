//! The ping-pong and the stream, written with futures. The messages are the same, so the other
//! side may use any API.

use std::pin::pin;
use std::time::{Duration, Instant};

use evfab_api::aio::{AsyncChannel, AsyncTransport};
use evfab_api::{Buffer, Error, ErrorKind, Transport};
use evfab_cluster::Failure;

use super::round_trips::RoundTrips;
use super::stream::{self, Tally};
use super::{Measurement, Workload, payload, ping_pong};

/// Bytes that a stream sends between two looks at the clock.
const BURST: usize = 4096;
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Runs one side without sleeping, for as long as messages move.
pub(super) fn run<R>(
    fabric: &AsyncTransport<impl Transport>,
    workload: &Workload,
    side: impl Future<Output = Result<R, Failure>>,
) -> Result<R, Failure> {
    fabric.set_spin(Duration::MAX);
    let (mut side, mut last) = (pin!(side), (Instant::now(), None));
    loop {
        if let Ok(outcome) = fabric.block_on(fabric.timeout(LOOK_EVERY, side.as_mut())) {
            return outcome;
        }
        let traffic = fabric.transport().counters().traffic;
        let messages = Some(traffic.messages_sent + traffic.messages_received);
        if messages != last.1 {
            last = (Instant::now(), messages);
        } else if last.0.elapsed() > workload.patience {
            return Err(workload.silence());
        }
    }
}

/// `None` once the peer has left.
async fn next_message(channel: &AsyncChannel<impl Transport>) -> Result<Option<Buffer>, Error> {
    match channel.receive().await {
        Err(error) if error.kind() == ErrorKind::PeerClosed => Ok(None),
        received => received.map(Some),
    }
}

pub(super) async fn answer_pings<T: Transport>(
    transport: &T,
    channel: &AsyncChannel<T>,
    workload: &Workload,
) -> Result<(), Failure> {
    let (mut message, mut receives) = ping_pong::buffers(transport, workload)?;
    receives.try_for_each(|buffer| channel.post_receive(buffer))?;
    while let Some(received) = next_message(channel).await? {
        message = channel.send(message).await?;
        match channel.post_receive(received) {
            // After the last answer the peer leaves, and the next receive says so.
            Err(refused) if refused.error.kind() == ErrorKind::Closed => {}
            posted => posted?,
        }
    }
    Ok(())
}

pub(super) async fn ping<T: Transport>(
    transport: &T,
    channel: &AsyncChannel<T>,
    workload: &Workload,
) -> Result<Measurement, Failure> {
    let (mut message, mut receives) = ping_pong::buffers(transport, workload)?;
    receives.try_for_each(|buffer| channel.post_receive(buffer))?;
    let mut trips = RoundTrips::new(workload)?;
    message = channel.send(message).await?;
    while trips.lap() {
        let received = channel.receive().await?;
        message = channel.send(message).await?;
        channel.post_receive(received)?;
    }
    channel.receive().await?;
    Ok(trips.measurement())
}

pub(super) async fn count_stream<T: Transport>(
    transport: &T,
    channel: &AsyncChannel<T>,
    workload: &Workload,
) -> Result<(), Failure> {
    let (pool, mut tally) = (payload::window(transport, workload.size)?, Tally::new(workload));
    payload::take_all(&pool).try_for_each(|buffer| channel.post_receive(buffer))?;
    while let Some(message) = next_message(channel).await? {
        if message.is_empty() {
            channel.feed(tally.report(transport)?).await?;
        } else {
            tally.count();
            channel.post_receive(message)?;
        }
    }
    Ok(())
}

pub(super) async fn send_stream<T: Transport>(
    transport: &T,
    channel: &AsyncChannel<T>,
    workload: &Workload,
) -> Result<Measurement, Failure> {
    channel.post_receive(stream::report_buffer(transport)?)?;
    let pool = payload::window(transport, workload.size)?;
    // The clock starts with the first completion, before which a fabric may still be connecting.
    let mut first = pool.acquire().await;
    first.set_len(workload.size);
    drop(channel.send(first).await?);
    let (start, duration) = (Instant::now(), workload.warm_up() + workload.duration);
    let mut sent = 1;
    // However short the run, a message must follow the one that starts the receiver's clock.
    while sent < 2 || start.elapsed() < duration {
        for _ in 0..BURST.div_ceil(workload.size) {
            let mut buffer = pool.acquire().await;
            buffer.set_len(workload.size);
            channel.feed(buffer).await?;
            sent += 1u64;
        }
    }
    channel.feed(pool.acquire().await).await?;
    stream::read_report(channel.receive().await?, workload.size)
}
