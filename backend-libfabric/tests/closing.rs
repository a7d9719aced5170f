//! A long-lived transport loses nothing of its own when channels end. sockets has room for 128
//! operations under way, and does not by itself take back those of a closed endpoint.

use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{Access, Error, ErrorKind, EventKind, Pool, SharedMemory};
use evfab_libfabric::LibfabricTransport;
use evfab_test_support::*;

type Ends = Pair<LibfabricTransport>;

/// Runs `round` on each of `count` new channels between the same two transports.
fn on_many_channels(
    providers: impl IntoIterator<Item = &'static str>,
    count: usize,
    size: usize,
    round: impl Fn(&mut Ends, &ChannelPair<LibfabricTransport>, &[Pool; 2]),
) {
    for provider in providers {
        let mut pair = pair_on(provider);
        let acceptor = pair.listen().unwrap();
        let pools = [0, 1].map(|end| pair.ends[end].pool(8, size).unwrap());
        for _ in 0..count {
            let link = pair.link_through(&acceptor).unwrap();
            round(&mut pair, &link, &pools);
        }
        let link = pair.link_through(&acceptor).unwrap();
        pair.exchange(&link, 100).unwrap();
    }
}

/// Waits for `Closed` on both ends, and returns the causes and how many messages the second got.
fn await_ends(pair: &mut Ends) -> ([Result<(), Error>; 2], usize) {
    let (mut causes, mut messages) = ([None; 2], 0);
    let deadline = pair.ends[0].now() + Duration::from_secs(60);
    while causes.contains(&None) {
        assert!(pair.ends[0].now() < deadline, "{}: {causes:?}", pair.ends[0].info());
        pair.poll();
        std::thread::yield_now();
        for (end, backlog) in pair.backlogs.iter_mut().enumerate() {
            for event in backlog.drain(..) {
                match event.kind {
                    EventKind::Closed(cause) => causes[end] = Some(cause),
                    EventKind::Received(done) if end == 1 && done.result.is_ok() => messages += 1,
                    _ => {}
                }
            }
        }
    }
    (causes.map(Option::unwrap), messages)
}

fn full(pool: &Pool) -> evfab_api::Buffer {
    let mut buffer = pool.take().unwrap();
    buffer.set_len(pool.buffer_size());
    buffer
}

#[test]
fn three_hundred_graceful_closes_all_deliver() {
    on_many_channels(providers(), 300, 1, |pair, link, pools| {
        link[1].receive(full(&pools[1]), 0).unwrap();
        link[0].send(full(&pools[0]), 0).unwrap();
        link[0].close(Duration::from_secs(30));
        let (causes, messages) = await_ends(pair);
        assert_eq!((causes[0], messages), (Ok(()), 1));
    });
}

/// The peer is not polled in between, so it answers only after the abort.
#[test]
fn aborts_with_unanswered_sends_leave_both_transports_working() {
    on_many_channels(providers(), 140, 100, |pair, link, pools| {
        pair.exchange(link, 1).unwrap();
        for _ in 0..4 {
            link[0].send(full(&pools[0]), 0).unwrap();
            pair.ends[0].poll(&mut Vec::new());
            link[1].receive(full(&pools[1]), 0).unwrap();
        }
        link[0].abort();
        assert_eq!(await_ends(pair).0[0].unwrap_err().kind(), ErrorKind::Aborted);
    });
}

/// The read is too long for the sockets' buffers, so its target is left with half an answer.
#[test]
fn aborts_in_the_middle_of_a_read_leave_both_transports_working() {
    const SIZE: usize = 8 << 20;
    let memory = SharedMemory::allocate(SIZE).unwrap();
    let sockets = providers().into_iter().filter(|provider| *provider == "sockets");
    on_many_channels(sockets, 140, SIZE, |pair, link, pools| {
        pair.exchange(link, 1).unwrap();
        let region = pair.ends[1].register_shared(&memory, Access::REMOTE_READ).unwrap();
        link[0].read(full(&pools[0]).into(), &region.remote_handle().unwrap(), 0, 0).unwrap();
        pair.poll();
        pair.poll();
        link.iter().for_each(Channel::abort);
        assert_eq!(await_ends(pair).0[1].unwrap_err().kind(), ErrorKind::Aborted);
    });
}

#[test]
fn closing_one_channel_keeps_the_error_of_another() {
    for provider in providers() {
        let mut pair = pair_on(provider);
        let [failing, closing] = [(); 2].map(|()| pair.link().unwrap());
        pair.exchange(&failing, 1).unwrap();
        failing[1].receive(full(&pair.ends[1].pool(1, 4).unwrap()), 0).unwrap();
        failing[0].send(full(&pair.ends[0].pool(1, 8).unwrap()), 0).unwrap();
        pair.ends[0].poll(&mut Vec::new());
        closing[1].abort();
        let error = loop {
            if let Ok(EventKind::Received(done)) = pair.next(1, failing[1].id()) {
                break done.result.unwrap_err();
            }
        };
        assert_eq!(error.kind(), ErrorKind::Truncated, "{provider}");
    }
}
