//! Large messages on connectionless fabrics: no copy, and buffers that come back whatever the peer does.

use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{BoxChannel, BoxTransport, Buffer, ErrorKind, EventKind, Parts, Pool, erase};
use evfab_libfabric::Options;
use evfab_sim::{Profile, Simulation};
use evfab_test_support::{Pair, connectionless, in_guest};

const LARGE: usize = 200_001;
/// More than the buffers of a socket take.
const HUGE: usize = 24 << 20;

type Ends = Pair<BoxTransport>;
type Link = [BoxChannel; 2];

/// Two transports on each fabric. Within one simulated node messages are pulled, as on shm.
fn on_each_fabric(test: impl Fn(&str, Ends)) {
    let simulated = [("sim:rdm", false), ("sim:rdm, one node", true)];
    for (name, is_one_node) in simulated.into_iter().filter(|_| !in_guest()) {
        let simulation = Simulation::with_profile(1, Profile::Rdm);
        let near = simulation.add_node("near");
        let far = if is_one_node { near.clone() } else { simulation.add_node("far") };
        test(name, Pair::new(erase(near.open()), erase(far.open())));
    }
    for provider in connectionless() {
        let open = || erase(Options::new().provider(provider).open().unwrap());
        test(provider, Pair::new(open(), open()));
    }
}

fn copied(ends: &Ends) -> [u64; 2] {
    ends.ends.each_ref().map(|end| end.counters().bytes_copied)
}

/// Polls for a time on the transports' own clock.
fn pass(ends: &mut Ends, time: Duration) {
    let end = ends.ends[0].now() + time;
    while ends.ends[0].now() < end {
        ends.poll();
    }
}

fn pattern(number: usize, len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|place| (place + 7 * number) as u8).collect();
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes.truncate(len);
    bytes
}

fn buffer_of(pool: &Pool, bytes: &[u8]) -> Buffer {
    let mut buffer = pool.take().unwrap();
    buffer.set_len(bytes.len());
    buffer.copy_from_slice(bytes);
    buffer
}

/// Messages from the first end of a channel to the second, all posted at once.
struct Stream {
    lengths: Vec<usize>,
    _pools: [Pool; 2],
}

impl Stream {
    /// Every third message has two parts.
    fn post(ends: &Ends, link: &Link, lengths: &[usize], capacity: usize) -> Self {
        let longest = lengths.iter().copied().max().unwrap();
        let outgoing = ends.ends[0].pool(lengths.len() + lengths.len() / 3, longest).unwrap();
        let incoming = ends.ends[1].pool(lengths.len(), capacity).unwrap();
        for (number, len) in lengths.iter().enumerate() {
            link[1].receive(incoming.take().unwrap(), 0).unwrap();
            let bytes = pattern(number, *len);
            if number % 3 == 2 {
                let parts = <[_; 2]>::from(bytes.split_at(len / 3));
                let parts: Parts = parts.iter().map(|part| buffer_of(&outgoing, part)).collect();
                link[0].send_parts(parts, 0).unwrap();
            } else {
                link[0].send(buffer_of(&outgoing, &bytes), 0).unwrap();
            }
        }
        Self { lengths: lengths.to_vec(), _pools: [outgoing, incoming] }
    }

    #[track_caller]
    fn check_received(&self, name: &str, ends: &mut Ends, link: &Link, count: usize) {
        for (number, len) in self.lengths.iter().enumerate().take(count) {
            let event = ends.next(1, link[1].id());
            let Ok(EventKind::Received(done)) = event else { panic!("{name}: {event:?}") };
            assert!(*done.into_result().unwrap() == pattern(number, *len), "{name}: {number}");
        }
    }

    #[track_caller]
    fn finish(self, name: &str, ends: &mut Ends, link: &Link) {
        self.check_received(name, ends, link, usize::MAX);
        for _ in &self.lengths {
            match ends.next(0, link[0].id()) {
                Ok(EventKind::Sent(done)) => done.result.unwrap(),
                Ok(EventKind::SentParts(done)) => done.result.unwrap(),
                other => panic!("{name}: {other:?}"),
            }
        }
    }
}

fn stream(name: &str, ends: &mut Ends, link: &Link, lengths: &[usize]) {
    Stream::post(ends, link, lengths, LARGE).finish(name, ends, link);
}

#[test]
fn no_byte_of_a_large_message_is_copied() {
    on_each_fabric(|name, mut ends| {
        let link = ends.link().unwrap();
        stream(name, &mut ends, &link, &[100, 0, 23]);
        assert_eq!(copied(&ends), [123; 2], "{name} counts what it copies");
        let lengths: Vec<_> = (0..70).map(|number| LARGE - 997 * number).collect();
        stream(name, &mut ends, &link, &lengths);
        ends.exchange(&link, (3 << 20) + 1).unwrap();
        assert_eq!(copied(&ends), [123; 2], "{name}");
    });
}

#[test]
fn zero_copy_can_be_switched_off_at_either_end() {
    for provider in connectionless() {
        // A receiver on shm pulls what its peer offers.
        for end in 0..if provider == "shm" { 1 } else { 2 } {
            let open = |this| {
                let options = Options::new().provider(provider);
                let options =
                    if this == end { options.zero_copy_above(usize::MAX) } else { options };
                erase(options.open().unwrap())
            };
            let mut ends = Pair::new(open(0), open(1));
            let link = ends.link().unwrap();
            stream(provider, &mut ends, &link, &[LARGE; 3]);
            assert_eq!(copied(&ends), [3 * LARGE as u64; 2], "{provider}");
        }
    }
}

#[test]
fn small_messages_keep_their_place_among_large_ones_and_return_to_frames() {
    on_each_fabric(|name, mut ends| {
        let link = ends.link().unwrap();
        stream(name, &mut ends, &link, &[5, LARGE, 0, 1, LARGE - 1, 3000, 0, LARGE, 7]);
        (0..3).for_each(|_| stream(name, &mut ends, &link, &[9; 100]));
        let before = copied(&ends);
        stream(name, &mut ends, &link, &[11, LARGE]);
        assert_eq!(copied(&ends), before.map(|bytes| bytes + 11), "{name}");
    });
}

#[test]
fn a_large_message_that_is_too_long_follows_those_before_it() {
    on_each_fabric(|name, mut ends| {
        let link = ends.link().unwrap();
        let stream = Stream::post(&ends, &link, &[LARGE, LARGE - 1, LARGE + 1, 50], LARGE);
        stream.check_received(name, &mut ends, &link, 2);
        for kind in [ErrorKind::Truncated, ErrorKind::Cancelled] {
            let event = ends.next(1, link[1].id());
            let Ok(EventKind::Received(done)) = event else { panic!("{name}: {event:?}") };
            assert_eq!(done.result.unwrap_err().kind(), kind, "{name}");
        }
    });
}

/// Polls one end alone until a channel has closed, and returns its buffers.
fn buffers_until_closed(ends: &mut Ends, end: usize, channel: &BoxChannel) -> Vec<Buffer> {
    let (mut events, mut buffers) = (Vec::new(), Vec::new());
    for _ in 0..1000 {
        ends.ends[end].poll(&mut events);
        let (own, others): (Vec<_>, Vec<_>) =
            events.drain(..).partition(|event| event.source == channel.id());
        ends.backlogs[end].extend(others);
        for event in own {
            match event.kind {
                EventKind::Sent(done) | EventKind::Received(done) => buffers.push(done.buffer),
                EventKind::Closed(_) => return buffers,
                _ => {}
            }
        }
    }
    panic!("the buffers did not come back without the peer");
}

#[test]
fn an_abort_in_mid_message_needs_no_peer_and_costs_other_channels_nothing() {
    for end in 0..2 {
        on_each_fabric(|name, mut ends| {
            let (doomed, other) = (ends.link().unwrap(), ends.link().unwrap());
            let len = if name.starts_with("verbs") { 4 << 20 } else { HUGE };
            [&doomed, &other].into_iter().for_each(|link| stream(name, &mut ends, link, &[LARGE]));
            let pools = ends.ends.each_ref().map(|end| end.pool(1, len).unwrap());
            doomed[1].receive(pools[1].take().unwrap(), 0).unwrap();
            pass(&mut ends, Duration::from_millis(50));
            doomed[0].send(buffer_of(&pools[0], &vec![1; len]), 0).unwrap();
            let survivors = Stream::post(&ends, &other, &[LARGE; 8], LARGE);
            ends.poll();

            doomed[end].abort();
            let mut back = buffers_until_closed(&mut ends, end, &doomed[end]);
            for buffer in &mut back {
                buffer.set_len(len);
                buffer.fill(2);
            }
            pass(&mut ends, Duration::from_millis(300));
            assert!(back.iter().all(|buffer| **buffer == vec![2; len]), "{name} wrote too late");
            for backlog in &mut ends.backlogs {
                backlog.retain(|event| match &event.kind {
                    _ if !doomed.iter().any(|channel| channel.id() == event.source) => true,
                    EventKind::Received(done) => {
                        assert!(!done.buffer.contains(&2), "{name} read too late");
                        false
                    }
                    _ => false,
                });
            }
            survivors.finish(name, &mut ends, &other);

            let stops_copying = (0..50).any(|_| {
                let before = copied(&ends);
                stream(name, &mut ends, &other, &[LARGE]);
                pass(&mut ends, Duration::from_millis(100));
                copied(&ends) == before
            });
            assert!(stops_copying, "{name} still copies after its pause");
        });
    }
}

#[test]
fn a_channel_that_closes_with_receives_posted_leaves_zero_copy_to_the_others() {
    on_each_fabric(|name, mut ends| {
        let (leaving, other) = (ends.link().unwrap(), ends.link().unwrap());
        [&leaving, &other].into_iter().for_each(|link| stream(name, &mut ends, link, &[LARGE]));
        let pool = ends.ends[1].pool(3, LARGE).unwrap();
        (0..3).for_each(|_| leaving[1].receive(pool.take().unwrap(), 0).unwrap());
        pass(&mut ends, Duration::from_millis(20));
        leaving[1].abort();
        assert_eq!(buffers_until_closed(&mut ends, 1, &leaving[1]).len(), 3, "{name}");
        while ends.next(0, leaving[0].id()).is_ok() {}
        stream(name, &mut ends, &other, &[LARGE; 2]);
        assert_eq!(copied(&ends), [0; 2], "{name}");
    });
}
