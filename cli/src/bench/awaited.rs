//! The ping-pong and the stream, written with futures. The messages are the same, so the other
//! side may use any API.

use std::time::{Duration, Instant};

use evfab_api::aio::{AsyncChannel, AsyncTransport};
use evfab_api::{AcceptOptions, Address, Buffer, Error, ErrorKind, Transport};

use super::stream::{self, Tally};
use super::trips::{Trips, warm_up};
use super::{Kind, Measurement, PATIENCE, Plan, announce, connect_options, pingpong};
use crate::failure::Failure;
use crate::output::Output;

pub(super) const NO_LINKS: &str = "a link has no futures; use --api poll or --api erased";
/// Bytes that a stream sends between two looks at the clock.
const BURST: usize = 4096;

pub(super) fn serve(
    transport: impl Transport,
    address: &Address,
    kind: Kind,
    output: Output,
) -> Result<(), Failure> {
    let fabric = AsyncTransport::new(transport);
    let acceptor = fabric.listen(address)?;
    announce(acceptor.local_addr(), output)?;
    let (channel, plan) = fabric.block_on(async move {
        loop {
            let request = acceptor.request().await?;
            match Plan::from_bytes(request.data(), kind) {
                Ok(plan) => {
                    let options = AcceptOptions::new().timeout(PATIENCE);
                    return Ok::<_, Error>((acceptor.accept(request, &options).await?, plan));
                }
                Err(reason) => drop(acceptor.reject(request, reason.as_bytes())),
            }
        }
    })?;
    let transport = fabric.transport();
    match plan.kind {
        Kind::Pingpong => spin_on(&fabric, &plan, answer_pings(transport, &channel, &plan)),
        Kind::Stream => spin_on(&fabric, &plan, count_stream(transport, &channel, &plan)),
        Kind::Fragments => Err(Failure::usage(NO_LINKS)),
    }
}

pub(super) fn drive(
    transport: impl Transport,
    address: &Address,
    plan: &Plan,
) -> Result<Measurement, Failure> {
    let fabric = AsyncTransport::new(transport);
    let channel = fabric
        .block_on(fabric.connect(address, &connect_options(plan)))
        .map_err(|failed| Failure::Run(super::explain_refusal(&failed.error, &failed.data)))?;
    let transport = fabric.transport();
    match plan.kind {
        Kind::Pingpong => spin_on(&fabric, plan, ping(transport, &channel, plan)),
        Kind::Stream => spin_on(&fabric, plan, send_stream(transport, &channel, plan)),
        Kind::Fragments => Err(Failure::usage(NO_LINKS)),
    }
}

/// Runs one side without sleeping, for as long as the plan can take.
fn spin_on<R>(
    fabric: &AsyncTransport<impl Transport>,
    plan: &Plan,
    side: impl Future<Output = Result<R, Failure>>,
) -> Result<R, Failure> {
    fabric.set_spin(Duration::MAX);
    let limit = warm_up(plan.duration) + plan.duration + PATIENCE;
    let outcome = fabric.block_on(fabric.timeout(limit, side));
    outcome.map_err(|_| Failure::Run(format!("the run is {PATIENCE:?} overdue")))?
}

/// `None` once the peer has left.
async fn next_message(channel: &AsyncChannel<impl Transport>) -> Result<Option<Buffer>, Error> {
    match channel.receive().await {
        Err(error) if error.kind() == ErrorKind::PeerClosed => Ok(None),
        received => received.map(Some),
    }
}

async fn answer_pings<T: Transport>(
    transport: &T,
    channel: &AsyncChannel<T>,
    plan: &Plan,
) -> Result<(), Failure> {
    let (mut ball, mut receives) = pingpong::buffers(transport, plan.size)?;
    receives.try_for_each(|buffer| channel.post_receive(buffer))?;
    while let Some(caught) = next_message(channel).await? {
        ball = channel.send(ball).await?;
        match channel.post_receive(caught) {
            // After the last answer the peer leaves, and the next receive says so.
            Err(refused) if refused.error.kind() == ErrorKind::Closed => {}
            posted => posted?,
        }
    }
    Ok(())
}

async fn ping<T: Transport>(
    transport: &T,
    channel: &AsyncChannel<T>,
    plan: &Plan,
) -> Result<Measurement, Failure> {
    let (mut ball, mut receives) = pingpong::buffers(transport, plan.size)?;
    receives.try_for_each(|buffer| channel.post_receive(buffer))?;
    let mut trips = Trips::new(plan.duration)?;
    ball = channel.send(ball).await?;
    while trips.lap() {
        let caught = channel.receive().await?;
        ball = channel.send(ball).await?;
        channel.post_receive(caught)?;
    }
    channel.receive().await?;
    Ok(trips.measurement())
}

async fn count_stream<T: Transport>(
    transport: &T,
    channel: &AsyncChannel<T>,
    plan: &Plan,
) -> Result<(), Failure> {
    let (pool, mut tally) = (stream::window(transport, plan.size)?, Tally::new(plan));
    std::iter::from_fn(|| pool.take()).try_for_each(|buffer| channel.post_receive(buffer))?;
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

async fn send_stream<T: Transport>(
    transport: &T,
    channel: &AsyncChannel<T>,
    plan: &Plan,
) -> Result<Measurement, Failure> {
    channel.post_receive(stream::report_buffer(transport)?)?;
    let (pool, start) = (stream::window(transport, plan.size)?, Instant::now());
    let duration = warm_up(plan.duration) + plan.duration;
    let mut sent = 0;
    // However short the run, a message must follow the one that starts the receiver's clock.
    while sent < 2 || start.elapsed() < duration {
        for _ in 0..BURST.div_ceil(plan.size) {
            let mut buffer = pool.acquire().await;
            buffer.set_len(plan.size);
            channel.feed(buffer).await?;
            sent += 1u64;
        }
    }
    channel.feed(pool.acquire().await).await?;
    stream::read_report(channel.receive().await?, plan.size)
}
