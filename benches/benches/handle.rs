//! What it costs to reach a transport from another thread.
//!
//! `cargo bench --bench handle -- [PROVIDER [ROUNDS]]` prints medians with their quartiles. The
//! cases of a round run one after the other, in an order that rotates.

use std::error::Error;
use std::hint::spin_loop;
use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use evfab_api::aio::AsyncTransport;
use evfab_api::handle::{ThreadOptions, TransportHandle};
use evfab_api::prelude::*;
use evfab_api::{Address, ConnectOptions, EventKind, ReceivePool};
use evfab_benches::{ANYWHERE, message, null};
use evfab_libfabric::Options;
use rustix::thread::{CpuSet, sched_setaffinity};

const TIME: Duration = Duration::from_millis(400);
const LARGE: usize = 128 << 10;
const WINDOW: usize = 16;
const CLOSE: Duration = Duration::from_secs(10);

type Outcome<T = f64> = Result<T, Box<dyn Error + Send + Sync>>;

fn pin(cpus: &[usize]) -> Outcome<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|cpu| set.set(*cpu));
    Ok(sched_setaffinity(None, &set)?)
}

/// Microseconds for each call of `step`.
fn repeat(mut step: impl FnMut() -> Outcome<()>) -> Outcome {
    (0..100).try_for_each(|_| step())?;
    let (start, mut calls) = (Instant::now(), 0);
    while start.elapsed() < TIME {
        (0..WINDOW).try_for_each(|_| step())?;
        calls += WINDOW;
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / calls as f64)
}

/// Runs `client` against a thread that polls on CPU 1. That returns small messages, and drops large.
fn against_peer(options: &Options, client: impl FnOnce(&Address) -> Outcome) -> Outcome {
    thread::scope(|scope| {
        let (sender, address) = mpsc::channel();
        let peer = scope.spawn(move || -> Outcome<()> {
            pin(&[1])?;
            let net = AsyncTransport::new(options.open()?);
            let acceptor = net.listen(&"127.0.0.1:0".parse()?)?;
            let pool = ReceivePool::new(net.transport().pool(WINDOW, LARGE)?, 1)?;
            sender.send(acceptor.local_addr())?;
            net.set_spin(Duration::MAX);
            net.block_on(async {
                let channel = acceptor.accept_next().await?;
                channel.receive_from(&pool)?;
                while let Ok(message) = channel.receive().await {
                    if message.len() < LARGE {
                        channel.feed(message).await?;
                    }
                }
                Ok(())
            })
        });
        let result = client(&address.recv()?.into());
        peer.join().map_err(|_| "the peer panicked")?.and(result)
    })
}

/// One thread that polls: a stream if `size` is large, and else a ping-pong.
fn polled(options: &Options, address: &Address, size: usize) -> Outcome {
    pin(&[0])?;
    let (transport, mut events) = (options.open()?, Vec::new());
    let (channel, pool) =
        (transport.connect(address, &ConnectOptions::new())?, transport.pool(WINDOW, size)?);
    transport.next_events(&mut events, None);
    let time = repeat(|| {
        let mut is_answered = size == LARGE;
        if !is_answered {
            channel.receive(message(&pool), 0)?;
        }
        channel.send(message(&pool), 0)?;
        while !is_answered || pool.take().is_none() {
            events.clear();
            transport.poll(&mut events);
            is_answered |= events.iter().any(|event| matches!(event.kind, EventKind::Received(_)));
        }
        Ok(())
    });
    channel.close(CLOSE);
    while !events.drain(..).any(|event| matches!(event.kind, EventKind::Closed(_))) {
        transport.poll(&mut events);
    }
    time
}

/// The same from a worker that blocks. It shares CPU 0 with the transport's thread.
fn through_handle(options: &Options, address: &Address, size: usize, spin: Duration) -> Outcome {
    pin(&[0])?;
    let options = options.clone();
    let net =
        TransportHandle::spawn(&ThreadOptions::new().pin(0).spin(spin), move || options.open())?;
    let channel = net.blocking_connect(address, &ConnectOptions::new())?;
    let pool = net.block_on(net.pool(WINDOW, size))?;
    let time = repeat(|| {
        let mut buffer = net.block_on(pool.acquire());
        buffer.set_len(size);
        if size == LARGE {
            return Ok(channel.blocking_feed(buffer)?);
        }
        channel.post_receive(message(&pool))?;
        channel.blocking_feed(buffer)?;
        Ok(channel.blocking_receive().map(drop)?)
    });
    channel.blocking_close(CLOSE)?;
    net.block_on(net.shutdown());
    time
}

/// A send that completes at once, there and back. Both threads spin, or both sleep.
fn to_null_transport(spins: bool) -> Outcome {
    pin(&[0])?;
    let thread =
        ThreadOptions::new().pin(1).spin(if spins { Duration::MAX } else { Duration::ZERO });
    let net = TransportHandle::spawn(&thread, || Ok(null()))?;
    let channel = net.blocking_connect(&ANYWHERE.into(), &ConnectOptions::new())?;
    let (pool, woken) = (net.block_on(net.pool(1, 64))?, Arc::new(Flag::default()));
    let waker = Waker::from(woken.clone());
    let time = repeat(|| {
        if !spins {
            return Ok(channel.blocking_send(message(&pool)).map(drop)?);
        }
        let mut send = pin!(channel.send(message(&pool)));
        loop {
            let before = woken.0.load(Acquire);
            if let Poll::Ready(sent) = send.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Ok(sent.map(drop)?);
            }
            while woken.0.load(Acquire) == before {
                spin_loop();
            }
        }
    });
    net.block_on(net.shutdown());
    time
}

#[derive(Default)]
struct Flag(AtomicU64);

impl std::task::Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Release);
    }
}

/// A number to another thread and back: through one atomic, with or without parking.
fn bare_hand_over(spins: bool) -> Outcome {
    pin(&[0])?;
    let (turn, first) = (&AtomicU64::new(0), thread::current());
    let wait_for = |parity| loop {
        match turn.load(Acquire) {
            now if now % 2 == parity => return now,
            _ if spins => spin_loop(),
            _ => thread::park(),
        }
    };
    let pass = |next: u64, other: &thread::Thread| {
        turn.store(next, Release);
        if !spins {
            other.unpark();
        }
    };
    thread::scope(|scope| {
        let other = scope.spawn(move || {
            let pinned = pin(&[1]);
            while let Some(next) = wait_for(1).checked_add(1) {
                pass(next, &first);
            }
            pinned
        });
        let time = repeat(|| {
            pass(wait_for(0) + 1, other.thread());
            Ok(())
        });
        wait_for(0);
        pass(u64::MAX, other.thread());
        other.join().map_err(|_| "the other thread panicked")?.and(time)
    })
}

fn summary(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    let [low, median, high] = [1, 2, 3].map(|quarter| values[(values.len() - 1) * quarter / 4]);
    format!("{median:.2} ({low:.2}–{high:.2})")
}

fn main() -> Outcome<()> {
    let mut words = std::env::args().skip(1).filter(|word| word != "--bench");
    let options = &Options::new().provider(words.next().as_deref().unwrap_or("tcp"));
    let rounds = words
        .next()
        .map_or(Ok(15), |rounds| rounds.parse::<std::num::NonZero<usize>>().map(usize::from))?;
    let cases: [(&str, &dyn Fn() -> Outcome); 9] = [
        ("128 KiB, polled", &|| against_peer(options, |at| polled(options, at, LARGE))),
        ("128 KiB, handle that sleeps", &|| {
            against_peer(options, |at| through_handle(options, at, LARGE, Duration::ZERO))
        }),
        ("128 KiB, handle that polls", &|| {
            against_peer(options, |at| through_handle(options, at, LARGE, Duration::MAX))
        }),
        ("round trip, polled", &|| against_peer(options, |at| polled(options, at, 64))),
        ("round trip, handle that sleeps", &|| {
            against_peer(options, |at| through_handle(options, at, 64, Duration::ZERO))
        }),
        ("no fabric, threads spin: bare", &|| bare_hand_over(true)),
        ("no fabric, threads spin: handle", &|| to_null_transport(true)),
        ("no fabric, threads sleep: bare", &|| bare_hand_over(false)),
        ("no fabric, threads sleep: handle", &|| to_null_transport(false)),
    ];
    let mut times = cases.map(|_| Vec::new());
    for round in 0..rounds {
        for case in (0..cases.len()).map(|case| (case + round) % cases.len()) {
            times[case].push(cases[case].1()?);
        }
    }
    for ((name, _), times) in cases.iter().zip(&times) {
        println!("{name}: {} µs", summary(times.clone()));
    }
    let paired = |one: usize, other: usize, compare: fn(f64, f64) -> f64| {
        summary(times[one].iter().zip(&times[other]).map(|(a, b)| compare(*a, *b)).collect())
    };
    println!("rate of the stream, handle that sleeps ÷ polled: {}", paired(0, 1, |a, b| a / b));
    println!("rate of the stream, handle that polls ÷ polled: {}", paired(0, 2, |a, b| a / b));
    println!("added to a round trip: {} µs", paired(4, 3, |a, b| a - b));
    Ok(())
}
