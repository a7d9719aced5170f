//! The ping-pong and the stream, written with futures. The messages are the same, so the other
//! side may use any API.

use std::pin::pin;
use std::time::{Duration, Instant};

use evfab_api::aio::{AsyncChannel, AsyncTransport};
use evfab_api::{AcceptOptions, Address, Buffer, Error, ErrorKind, Transport};

use super::plan::explain_refusal;
use super::side::Side;
use super::stream::{self, Tally};
use super::trips::{Trips, warm_up};
use super::{Kind, Measurement, Plan, pingpong};
use crate::failure::Failure;

pub(super) const NO_LINKS: &str = "a link has no futures; use --api poll or --api erased";
/// Bytes that a stream sends between two looks at the clock.
const BURST: usize = 4096;
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub(super) fn serve(
    transport: impl Transport,
    address: &Address,
    side: &Side<'_>,
) -> Result<(), Failure> {
    let fabric = AsyncTransport::new(transport);
    let acceptor = fabric.listen(address)?;
    let address = acceptor.local_addr();
    side.announce(address)?;
    let meeting = async move {
        loop {
            let request = acceptor.request().await?;
            match side.judge(&request) {
                Ok((peer, plan)) => {
                    if let Ok(channel) = acceptor.accept(request, &AcceptOptions::new()).await {
                        return Ok::<_, Error>((channel, peer, plan));
                    }
                }
                Err(reason) => drop(acceptor.reject(request, reason.as_bytes())),
            }
        }
    };
    let met = fabric.block_on(fabric.timeout(side.start_timeout, meeting));
    let (channel, peer, plan) = met.map_err(|_| side.nobody_came(address))??;
    let (transport, channel, plan) = (fabric.transport(), &channel, &plan);
    side.run(&peer, plan, || match plan.kind {
        Kind::Pingpong => spin_on(&fabric, plan, answer_pings(transport, channel, plan)),
        Kind::Stream => spin_on(&fabric, plan, count_stream(transport, channel, plan)),
        Kind::Fragments => Err(Failure::usage(NO_LINKS)),
    })
}

pub(super) fn drive(
    transport: impl Transport,
    address: &Address,
    peer: &str,
    side: &Side<'_>,
) -> Result<Measurement, Failure> {
    let (fabric, options) = (AsyncTransport::new(transport), side.begin_connecting(peer));
    let channel = fabric.block_on(fabric.connect(address, &options));
    let channel =
        channel.map_err(|why| Side::unreachable(peer, explain_refusal(&why.error, &why.data)))?;
    let (transport, plan) = (fabric.transport(), side.plan);
    side.run(peer, plan, || match plan.kind {
        Kind::Pingpong => spin_on(&fabric, plan, ping(transport, &channel, plan)),
        Kind::Stream => spin_on(&fabric, plan, send_stream(transport, &channel, plan)),
        Kind::Fragments => Err(Failure::usage(NO_LINKS)),
    })
}

/// Runs one side without sleeping, for as long as messages move.
fn spin_on<R>(
    fabric: &AsyncTransport<impl Transport>,
    plan: &Plan,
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
        } else if last.0.elapsed() > plan.patience {
            return Err(plan.silence());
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
    let mut trips = Trips::new(plan)?;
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
