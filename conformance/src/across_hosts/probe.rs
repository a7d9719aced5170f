//! One end of the quick check of two ranks: round trips, and then a stream each way.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{ConnectOptions, Request};
use evfab_cluster::{Failure, lines};
use serde::{Deserialize, Serialize};

use crate::measure::{ChannelOpener, Measurement, Pattern, Workload};

const PING_SIZE: usize = 64;
const PING_TIME: Duration = Duration::from_millis(50);
const STREAM_SIZE: usize = 128 << 10;
const STREAM_TIME: Duration = Duration::from_millis(150);

/// The first line that a probe writes.
#[derive(Serialize, Deserialize)]
pub(super) struct Ready {
    pub(super) listening: SocketAddr,
    /// Random connect data, by which the listening end tells its peer from strangers.
    pub(super) key: [u8; 8],
}

/// The one line that a probe reads, once both are ready.
#[derive(Serialize, Deserialize)]
pub(super) struct Start {
    pub(super) connect_to: Option<SocketAddr>,
    pub(super) key: [u8; 8],
    /// For connecting, and for each message.
    pub(super) patience: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Measured {
    pub(super) half_rtt_us: Option<f64>,
    pub(super) sent_gbit_per_s: f64,
}

fn open<T: Transport>(
    opener: &mut ChannelOpener<'_, T>,
    acceptor: &T::Acceptor,
    start: &Start,
) -> Result<T::Channel, Failure> {
    if let Some(address) = start.connect_to {
        let options = ConnectOptions::new().data(&start.key[..]).timeout(start.patience);
        return opener.connect(&address.into(), &options).map_err(Failure::run);
    }
    let is_peer = |request: &Request| {
        request.data().starts_with(&start.key).then_some(()).ok_or_else(String::new)
    };
    // The connecting end's own deadline comes first, as its error says more.
    let patience = 2 * start.patience;
    let accepted = opener.accept(acceptor, patience, is_peer)?;
    Ok(accepted.ok_or_else(|| Failure::Run(format!("waited {patience:?} for the connection")))?.0)
}

fn report(half_rtt_us: Option<f64>, stream: Measurement) -> io::Result<()> {
    let Measurement::Throughput { messages, gbit_per_s, .. } = stream else { return Ok(()) };
    // A receiver that was held up finds the messages waiting, but they were sent over this time.
    let most = messages as f64 * STREAM_SIZE as f64 * 8e-9 / STREAM_TIME.as_secs_f64();
    lines::write(io::stdout(), &Measured { half_rtt_us, sent_gbit_per_s: gbit_per_s.min(most) })
}

/// The whole work of a process for [`CheckTask::ProbeLink`](super::CheckTask::ProbeLink). It talks
/// to its parent over standard input and output, and stays until it is killed or fails.
pub fn probe(transport: &impl Transport) -> Result<(), Failure> {
    let acceptor = transport.listen(&SocketAddr::new(transport.info().local_ip, 0).into(), 0)?;
    let key = getrandom::u64().map_err(Failure::run)?.to_le_bytes();
    lines::write(io::stdout(), &Ready { listening: acceptor.local_addr(), key })?;
    let start: Start = lines::from_parent().message().map_err(Failure::usage)?;

    let mut opener = ChannelOpener::new(transport);
    let mut channel = || open(&mut opener, &acceptor, &start);
    let (pings, there, back) = (channel()?, channel()?, channel()?);
    let checked = |workload: Workload| workload.sleeping().checking_bytes();
    let ping = checked(Workload::new(Pattern::PingPong, PING_SIZE, PING_TIME, start.patience));
    // A whole stream may wait in the provider's buffers when its sender is done.
    let stream =
        checked(Workload::new(Pattern::Stream, STREAM_SIZE, STREAM_TIME, 4 * start.patience));
    if start.connect_to.is_some() {
        let Measurement::Latency { p50_us, .. } = ping.drive(transport, &{ pings })? else {
            return Ok(());
        };
        report(Some(p50_us), stream.drive(transport, &{ there })?)?;
        return stream.serve(transport, &back);
    }
    ping.serve(transport, &pings)?;
    stream.serve(transport, &there)?;
    report(None, stream.drive(transport, &back)?)?;
    // If this end left first, the other could take that for a failure.
    std::thread::sleep(12 * start.patience);
    Ok(())
}
