//! Counts evfab's own instructions with callgrind, over a provider that does nothing, and prints
//! them as JSON. Two runs of different lengths cancel the set-up out.
//!
//! `instructions CASE REPEATS` runs one case, for a profiler.

use std::collections::BTreeMap;
use std::error::Error;
use std::hint::black_box;
use std::process::Command;

use evfab_api::aio::{AsyncChannel, AsyncTransport};
use evfab_api::prelude::*;
use evfab_api::{Buffer, ConnectOptions, Pool, erase};
use evfab_benches::{ANYWHERE, Null, message, null, open_channels};

const MANY: usize = 500;
/// Takes each channel through a whole run of injected messages, and the send that ends it.
const REPEATS: usize = MANY * 32;
/// Small enough to be injected.
const SMALL: usize = 64;
const LARGE: usize = 4096;

type Case = (&'static str, fn(usize));

const CASES: [Case; 15] = [
    ("inject", |repeats| polled(&null(), 1, SMALL, repeats, send)),
    ("inject-500", |repeats| polled(&null(), MANY, SMALL, repeats, send)),
    ("send", |repeats| polled(&null(), 1, LARGE, repeats, send)),
    ("send-500", |repeats| polled(&null(), MANY, LARGE, repeats, send)),
    ("receive", |repeats| polled(&null(), 1, LARGE, repeats, receive)),
    ("receive-500", |repeats| polled(&null(), MANY, LARGE, repeats, receive)),
    ("empty", |repeats| empty(&null(), 1, repeats)),
    ("empty-500", |repeats| empty(&null(), MANY, repeats)),
    ("send-erased", |repeats| polled(&black_box(erase(null())), 1, LARGE, repeats, send)),
    ("receive-erased", |repeats| polled(&black_box(erase(null())), 1, LARGE, repeats, receive)),
    ("empty-erased", |repeats| empty(&black_box(erase(null())), 1, repeats)),
    ("send-c", |repeats| evfab_benches::through_c(LARGE, repeats, true)),
    ("receive-c", |repeats| evfab_benches::through_c(LARGE, repeats, false)),
    ("send-async", |repeats| {
        awaited(repeats, async |channel, pool| drop(channel.send(message(pool)).await.unwrap()));
    }),
    ("receive-async", |repeats| {
        awaited(repeats, async |channel, pool| {
            channel.post_receive(message(pool)).unwrap();
            channel.receive().await.unwrap();
        });
    }),
];

fn send(channel: &impl Channel, buffer: Buffer) {
    channel.send(buffer, 0).unwrap();
}

fn receive(channel: &impl Channel, buffer: Buffer) {
    channel.receive(buffer, 0).unwrap();
}

/// From taking a buffer, through one poll, to its return to the pool, on each channel in turn.
#[inline(never)]
fn polled<T: Transport>(
    transport: &T,
    channels: usize,
    size: usize,
    repeats: usize,
    post: impl Fn(&T::Channel, Buffer),
) {
    let (channels, pool) = (open_channels(transport, channels), transport.pool(1, size).unwrap());
    let mut events = Vec::new();
    // The same loop for any number of channels.
    let turns: Vec<_> = channels.iter().cycle().take(MANY).collect();
    for _ in 0..repeats / MANY {
        for channel in &turns {
            post(channel, message(&pool));
            assert!(transport.poll(&mut events) == 1);
            events.clear();
        }
    }
}

#[inline(never)]
fn empty(transport: &impl Transport, channels: usize, repeats: usize) {
    let (_channels, mut events) = (open_channels(transport, channels), Vec::new());
    for _ in 0..repeats {
        assert!(transport.poll(&mut events) == 0);
    }
}

#[inline(never)]
fn awaited(repeats: usize, operation: impl AsyncFn(&AsyncChannel<Null>, &Pool)) {
    let fabric = AsyncTransport::new(null());
    let pool = fabric.transport().pool(1, LARGE).unwrap();
    fabric.block_on(async {
        let channel = fabric.connect(&ANYWHERE.into(), &ConnectOptions::new()).await.unwrap();
        for _ in 0..repeats {
            operation(&channel, &pool).await;
        }
    });
}

fn count(case: &str, repeats: usize) -> Result<usize, Box<dyn Error>> {
    let mut callgrind = Command::new("valgrind");
    callgrind.args(["--tool=callgrind", "--callgrind-out-file=/dev/null"]);
    callgrind.arg(std::env::current_exe()?).args([case, &repeats.to_string()]);
    let output = callgrind.output().map_err(|error| format!("cannot run valgrind: {error}"))?;
    let log = String::from_utf8_lossy(&output.stderr);
    let total = log.lines().find_map(|line| line.split_once("Collected : ")?.1.parse().ok());
    Ok(total.filter(|_| output.status.success()).ok_or_else(|| format!("{case} failed: {log}"))?)
}

fn main() -> Result<(), Box<dyn Error>> {
    if let [_, name, repeats] = &std::env::args().collect::<Vec<_>>()[..] {
        let names = CASES.map(|(name, _)| name).join(", ");
        let case = CASES.iter().find(|case| case.0 == name).ok_or(format!("cases: {names}"))?;
        case.1(repeats.parse()?);
        return Ok(());
    }
    let mut counts = BTreeMap::new();
    for (name, _) in CASES {
        let more = count(name, 2 * REPEATS)?.saturating_sub(count(name, REPEATS)?);
        counts.insert(name, (more + REPEATS / 2) / REPEATS);
    }
    println!("{}", serde_json::to_string(&counts)?);
    Ok(())
}
