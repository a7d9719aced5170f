//! The cost of the data path: evfab's own share over a provider that does nothing, and a whole
//! message over tcp.
#![allow(missing_docs)]

use criterion::{Criterion, criterion_group, criterion_main};
use evfab_api::prelude::*;
use evfab_api::{Buffer, erase};
use evfab_benches::{message, null, open_channels};
use evfab_test_support::{pair_on, providers};

/// Each iteration goes from taking a buffer to its return to the pool, on the next channel in turn.
fn own_share<T: Transport>(criterion: &mut Criterion, name: &str, transport: &T, channels: usize) {
    let (channels, mut events) = (open_channels(transport, channels), Vec::new());
    let mut turns = channels.iter().cycle();
    let mut measure = |what: &str, size, post: fn(&T::Channel, Buffer)| {
        let pool = transport.pool(1, size).unwrap();
        criterion.bench_function(&format!("{name}/{what}"), |bencher| {
            bencher.iter(|| {
                post(turns.next().unwrap(), message(&pool));
                transport.poll(&mut events);
                events.clear();
            });
        });
    };
    measure("inject", 64, |channel, buffer| channel.send(buffer, 0).unwrap());
    measure("send", 4096, |channel, buffer| channel.send(buffer, 0).unwrap());
    measure("receive", 4096, |channel, buffer| channel.receive(buffer, 0).unwrap());
}

fn engine(criterion: &mut Criterion) {
    own_share(criterion, "null", &null(), 1);
    own_share(criterion, "null, erased", &erase(null()), 1);
    own_share(criterion, "null, 500 channels", &null(), 500);
}

fn tcp(criterion: &mut Criterion) {
    if !providers().contains(&"tcp") {
        return;
    }
    let mut pair = pair_on("tcp");
    let ([sender, receiver], mut events) = (pair.link().unwrap(), Vec::new());
    for size in [64, 128 << 10] {
        let pools = pair.ends.each_ref().map(|end| end.pool(1, size).unwrap());
        criterion.bench_function(&format!("tcp/{size} bytes one way"), |bencher| {
            bencher.iter(|| {
                receiver.receive(message(&pools[1]), 0).unwrap();
                sender.send(message(&pools[0]), 0).unwrap();
                while events.len() < 2 {
                    pair.ends.iter().for_each(|end| _ = end.poll(&mut events));
                }
                events.clear();
            });
        });
    }
}

criterion_group!(benches, engine, tcp);
criterion_main!(benches);
