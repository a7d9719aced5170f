//! How fast the simulator runs, in CPU time of one thread.
//!
//! `cargo bench -p evfab-sim [-- NODES...]` runs a stream of small messages, and then meshes of 50
//! and 500 nodes, or of the sizes given.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{AcceptOptions, ConnectOptions, EventKind, Time};
use evfab_sim::{Node, Profile, Simulation, wait_for_events};
use rustix::time::{ClockId, clock_gettime};

const PORT: u16 = 7000;
const MESSAGE: [u8; 64] = [7; 64];
/// Each mesh runs rounds until it has moved about this many messages.
const MESH_MESSAGES: usize = 2_500_000;
const STREAM_MESSAGES: usize = 3_000_000;
const STREAM_WINDOW: usize = 32;

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn peak_memory() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
    peak.map_or("unknown".into(), |kibibytes: u64| format!("{} MiB", kibibytes / 1024))
}

/// Round `n` starts at this virtual time, when the one before is long over.
fn round_start(round: usize) -> Time {
    Time::ZERO + Duration::from_secs(round as u64 + 1)
}

/// Connects to all earlier nodes, and in each round sends `burst` messages to every peer.
async fn member(
    node: Node,
    earlier: Vec<Node>,
    peers: usize,
    burst: usize,
    received: Rc<Cell<usize>>,
) {
    let transport = node.open();
    let pool = transport.pool(2 * peers * burst, MESSAGE.len()).unwrap();
    let acceptor = transport.listen(&node.address(PORT), 0).unwrap();
    let (mut channels, mut events) = (Vec::new(), Vec::new());
    for peer in earlier {
        let options = ConnectOptions::new().context(channels.len() as u64);
        channels.push(transport.connect(&peer.address(PORT), &options).unwrap());
    }
    transport.set_timer(round_start(0), 0);
    loop {
        wait_for_events(&transport, &mut events).await;
        for event in events.drain(..) {
            let context = event.context as usize;
            match event.kind {
                EventKind::Request(request) => {
                    let options = AcceptOptions::new().context(channels.len() as u64);
                    channels.push(acceptor.accept(request, &options).unwrap());
                }
                EventKind::Connected => {
                    (0..burst)
                        .for_each(|_| channels[context].receive(pool.take().unwrap(), 0).unwrap());
                }
                EventKind::Timer => {
                    for channel in &channels {
                        (0..burst).for_each(|_| channel.send_copy(&pool, &MESSAGE[..], 0).unwrap());
                    }
                    transport.set_timer(round_start(context + 1), event.context + 1);
                }
                EventKind::Received(done) => {
                    let buffer = done.into_result().unwrap();
                    assert_eq!(*buffer, MESSAGE);
                    received.set(received.get() + 1);
                    channels[context].receive(buffer, 0).unwrap();
                }
                EventKind::Sent(done) => done.result.unwrap(),
                other => panic!("unexpected {other:?}"),
            }
        }
    }
}

/// The seconds to connect and run one round, and the nanoseconds for each message after that.
fn mesh(profile: Profile, size: usize, burst: usize, messages: usize) -> (f64, f64) {
    let (simulation, received) = (Simulation::with_profile(1, profile), Rc::new(Cell::new(0)));
    let per_round = size * (size - 1) * burst;
    let rounds = messages.div_ceil(per_round);
    let run_through = |round| {
        simulation.run_for(round_start(round) + Duration::from_millis(500) - simulation.now());
        assert_eq!(received.get(), (round + 1) * per_round);
        cpu_seconds()
    };
    let began = cpu_seconds();
    let nodes: Vec<_> = (0..size).map(|index| simulation.add_node(&format!("n{index}"))).collect();
    for (index, node) in nodes.iter().enumerate() {
        node.spawn(member(
            node.clone(),
            nodes[..index].to_vec(),
            size - 1,
            burst,
            received.clone(),
        ));
    }
    let warm = run_through(0);
    (warm - began, (run_through(rounds) - warm) * 1e9 / (rounds * per_round) as f64)
}

fn main() {
    let mut sizes: Vec<usize> = std::env::args().filter_map(|size| size.parse().ok()).collect();
    sizes.retain(|size| *size >= 2);
    if sizes.is_empty() {
        sizes = vec![50, 500];
        for &profile in Profile::ALL {
            let (_, nanos) = mesh(profile, 2, STREAM_WINDOW, STREAM_MESSAGES);
            println!(
                "{profile}, 2 nodes, bursts of {STREAM_WINDOW}: {:.2} million messages/s",
                1e3 / nanos
            );
        }
    }
    for (burst, size) in
        [1, 4].into_iter().flat_map(|burst| sizes.iter().map(move |size| (burst, *size)))
    {
        let (seconds, nanos) = mesh(Profile::default(), size, burst, MESH_MESSAGES);
        let first = seconds * 1e9 / (size * (size - 1) * burst) as f64;
        println!(
            "sim, {size} nodes, {burst} to each peer: {seconds:.3} s to connect and exchange a \
             round ({first:.0} ns a message), then {nanos:.0} ns a message; peak memory {}",
            peak_memory()
        );
    }
}
