//! One link between two transports, both driven from the test.

use std::time::Duration;

use bytes::BufMut;
use evfab_api::prelude::*;
use evfab_api::{AcceptOptions, Address, ConnectOptions, EventKind, Time};
use evfab_event_builder::link::{
    Delivery, Link, LinkError, LinkMemory, LinkOptions, LinkState, SendError, Violation,
};
use evfab_sim::{Fault, FaultKind, Profile, SimTransport, Simulation};

use crate::cluster::PROFILES;
use crate::{micros, millis};

/// A transport with at most one link, which it accepts or dials.
pub struct End<T: Transport> {
    pub link: Option<Link<T::Channel>>,
    pub inbox: Vec<Delivery>,
    pub acceptor: Option<T::Acceptor>,
    memory: LinkMemory,
    pub transport: T,
}

impl<T: Transport> End<T> {
    pub fn new(transport: T, options: &LinkOptions) -> Self {
        let memory = LinkMemory::new(&transport, options).unwrap();
        Self { link: None, inbox: Vec::new(), acceptor: None, memory, transport }
    }

    pub fn listen(&mut self, address: &Address) -> Address {
        self.acceptor.insert(self.transport.listen(address, 0).unwrap()).local_addr().into()
    }

    pub fn dial(&mut self, address: &Address) {
        let channel = self.transport.connect(address, &ConnectOptions::new()).unwrap();
        self.link = Some(Link::new(channel, &self.memory, self.transport.now()));
    }

    pub fn link(&mut self) -> &mut Link<T::Channel> {
        self.link.as_mut().unwrap()
    }

    pub fn state(&self) -> LinkState {
        self.link.as_ref().map_or(LinkState::Opening, Link::state)
    }

    pub fn turn(&mut self) {
        let mut events = Vec::new();
        self.transport.poll(&mut events);
        let now = self.transport.now();
        for event in events {
            match (event.kind, &mut self.link) {
                (EventKind::Request(request), link) => {
                    let accepted =
                        self.acceptor.as_ref().unwrap().accept(request, &AcceptOptions::new());
                    *link = Some(Link::new(accepted.unwrap(), &self.memory, now));
                }
                (kind, Some(link)) if link.channel().id() == event.source => {
                    self.inbox.extend(link.handle(kind, now));
                }
                _ => {}
            }
        }
        self.link.as_mut().map(|link| link.advance(now));
    }

    pub fn take_messages(&mut self) -> Vec<Vec<u8>> {
        let inbox = std::mem::take(&mut self.inbox);
        inbox.iter().flat_map(|delivery| delivery.messages().map(<[u8]>::to_vec)).collect()
    }
}

struct Pair {
    a: End<SimTransport>,
    b: End<SimTransport>,
    address: Address,
    simulation: Simulation,
}

fn options() -> LinkOptions {
    LinkOptions::new().message_size(100).credits(4).liveness(millis(4)).flush_after(micros(500))
}

impl Pair {
    fn listening(profile: &str, b_options: &LinkOptions) -> Self {
        let simulation = Simulation::with_profile(1, profile.parse::<Profile>().unwrap());
        let hosts = ["a", "b"].map(|name| simulation.add_node(name));
        let (a, mut b) =
            (End::new(hosts[0].open(), &options()), End::new(hosts[1].open(), b_options));
        Self { address: b.listen(&hosts[1].address(1)), a, b, simulation }
    }

    fn open(profile: &str, b_options: &LinkOptions) -> Self {
        let mut pair = Self::listening(profile, b_options);
        pair.a.dial(&pair.address);
        pair.run(millis(1));
        assert_eq!([pair.a.state(), pair.b.state()], [LinkState::Open; 2]);
        pair
    }

    fn run(&mut self, time: Duration) {
        let end = self.simulation.now() + time;
        while self.simulation.now() < end {
            self.a.turn();
            self.b.turn();
            self.simulation.run_for(micros(20));
        }
    }
}

#[test]
fn messages_of_every_size_arrive_in_order_and_a_finish_confirms_it() {
    for profile in PROFILES {
        let mut pair = Pair::open(profile, &options());
        let pool = pair.a.transport.pool(16, 100).unwrap();
        let sent: Vec<_> = (0..500usize).map(|number| vec![number as u8; number % 97]).collect();
        let mut received = Vec::new();
        for (number, message) in sent.iter().enumerate() {
            loop {
                let mut buffer = pool.take().unwrap();
                buffer.put_slice(message);
                let result = match number % 5 {
                    0 => pair.a.link().send(buffer, 7).map_err(|refused| refused.error),
                    _ => pair.a.link().push(message),
                };
                if result.is_ok() {
                    break;
                }
                assert_eq!(result, Err(SendError::Stalled));
                pair.run(micros(20));
                assert!(
                    pair.b.inbox.iter().all(|delivery| matches!(delivery.tag(), None | Some(7)))
                );
                received.extend(pair.b.take_messages());
            }
        }
        pair.a.link().finish();
        assert_eq!(pair.a.link().push(b""), Err(SendError::Ended));
        for _ in 0..10 {
            pair.run(micros(100));
            received.extend(pair.b.take_messages());
        }
        assert_eq!([pair.a.state(), pair.b.state()], [LinkState::Finished; 2], "{profile}");
        assert_eq!(received, sent);
    }
}

#[test]
fn a_batch_goes_out_when_it_is_full_or_due() {
    let mut pair = Pair::open("sim", &options());
    (0..5).for_each(|_| pair.a.link().push(&[1; 21]).unwrap());
    pair.run(micros(400));
    assert_eq!((pair.b.inbox.len(), pair.b.take_messages().len()), (1, 4));
    let now = pair.simulation.now();
    assert_eq!(pair.a.link().advance(now) - now, micros(100));
    pair.run(micros(200));
    assert_eq!(pair.b.take_messages().len(), 1);
}

#[test]
fn a_receiver_that_keeps_messages_stalls_the_sender_and_both_stay_alive() {
    for profile in PROFILES {
        let mut pair = Pair::open(profile, &options().credits(2).liveness(millis(1)));
        for _ in 0..2 {
            pair.a.link().push(b"x").unwrap();
            pair.a.link().flush().unwrap();
        }
        pair.a.link().push(b"x").unwrap();
        pair.a.link().set_note([9; 32]);
        pair.a.link().finish();
        pair.run(millis(30));
        assert_eq!((pair.a.state(), pair.a.link().credit()), (LinkState::Finishing, 0));
        assert_eq!((pair.b.link().peer_note(), pair.b.take_messages().len()), ([9; 32], 2));
        pair.run(millis(1));
        assert_eq!((pair.a.state(), pair.b.take_messages().len()), (LinkState::Finished, 1));
    }
}

#[test]
fn a_message_over_the_peers_limit_is_refused_and_given_back() {
    let mut pair = Pair::open("sim", &options().message_size(10));
    assert_eq!(pair.a.link().push(&[0; 7]), Err(SendError::TooLong { len: 7, limit: 6 }));
    let mut buffer = pair.a.transport.pool(1, 11).unwrap().take().unwrap();
    buffer.put_slice(b"hello world");
    let refused = pair.a.link().send(buffer, 0).unwrap_err();
    assert_eq!(refused.error, SendError::TooLong { len: 11, limit: 10 });
    assert_eq!(refused.value.to_bytes(), b"hello world");
}

#[test]
fn a_close_without_a_finish_is_a_failure() {
    for profile in PROFILES {
        let mut pair = Pair::open(profile, &options());
        pair.a.link = None;
        pair.run(millis(1));
        assert!(matches!(pair.b.state(), LinkState::Failed(LinkError::Channel(_))));
    }
}

#[test]
fn silence_fails_a_link_within_its_liveness_time_and_a_new_link_works() {
    for (profile, is_sending) in
        PROFILES.into_iter().flat_map(|profile| [(profile, false), (profile, true)])
    {
        let mut pair = Pair::open(profile, &options());
        let cut = Fault::new(FaultKind::Partition, "b").at(pair.simulation.now() - Time::ZERO);
        pair.simulation.inject(cut.lasting(millis(6)));
        pair.run(micros(20));
        while is_sending && pair.a.link().push(&[0; 90]).is_ok() {}
        pair.run(millis(2));
        assert_eq!(pair.a.state(), LinkState::Open);
        pair.run(micros(2040));
        let silent = LinkState::Failed(LinkError::Silent(millis(4)));
        assert_eq!([pair.a.state(), pair.b.state()], [silent; 2], "{profile}");
        pair.run(millis(10));
        assert_eq!((pair.a.state(), pair.a.link().push(b"old")), (silent, Err(SendError::Ended)));
        pair.a.dial(&pair.address);
        pair.run(millis(1));
        pair.a.link().push(b"new").unwrap();
        pair.run(millis(1));
        assert_eq!(pair.b.take_messages(), [b"new"]);
    }
}

#[test]
fn a_tag_reaches_the_peer_and_a_batch_has_none() {
    let mut pair = Pair::open("sim", &options());
    pair.a.link().push(b"batched").unwrap();
    let buffer = pair.a.transport.pool(1, 1).unwrap().take().unwrap();
    pair.a.link().send(buffer, 7).unwrap();
    pair.run(micros(100));
    assert_eq!(pair.b.inbox.iter().map(Delivery::tag).collect::<Vec<_>>(), [None, Some(7)]);
}

#[test]
fn credit_returns_in_bunches_or_when_it_has_run_out_and_waits_for_no_heartbeat() {
    for (sent, dropped, credit) in [(8, 2, 4), (8, 3, 7), (12, 1, 1), (12, 0, 0)] {
        let mut pair = Pair::open("sim", &options().credits(12));
        // Just after a heartbeat, so that none comes during the test.
        pair.b.link().announce();
        for _ in 0..sent {
            pair.a.link().push(b"x").and_then(|()| pair.a.link().flush()).unwrap();
            pair.run(micros(20));
        }
        pair.run(micros(100));
        pair.b.inbox.drain(..dropped);
        let frames = pair.b.link().channel().counters().messages_sent;
        pair.run(micros(100));
        let updates = pair.b.link().channel().counters().messages_sent - frames;
        assert_eq!((pair.a.link().credit(), updates), (credit, (credit > 12 - sent).into()));
    }
}

#[test]
fn advance_names_the_time_of_the_next_heartbeat() {
    let mut pair = Pair::open("sim", &options());
    let now = pair.simulation.now();
    pair.a.link().announce();
    assert_eq!(pair.a.link().advance(now) - now, millis(1));
    assert_eq!(pair.a.link().advance(now + micros(300)) - now, millis(1));
    // That frame's completion is not handled, so the next heartbeat is overdue, and waits.
    assert_eq!(pair.a.link().advance(now + millis(1)) - now, millis(2));
    assert_eq!(pair.a.link().advance(now + micros(1500)) - now, micros(2500));
    pair.a.link = None;
    pair.run(millis(1));
    let now = pair.simulation.now();
    assert_eq!(pair.b.link().advance(now), Time::NEVER);
}

#[test]
fn an_end_that_was_paused_gives_its_peer_a_quarter_of_the_liveness_time_once() {
    let failure_after = |turns: &[u64]| {
        let mut pair = Pair::open("sim", &options());
        pair.b.link().announce();
        pair.run(micros(40));
        let start = pair.simulation.now();
        turns.iter().copied().find(|turn| {
            pair.a.link().advance(start + micros(*turn));
            pair.a.state() != LinkState::Open
        })
    };
    assert_eq!(failure_after(&[1500, 3000, 3900, 4100]), Some(4100));
    assert_eq!(failure_after(&[10_000, 10_900, 11_000]), Some(11_000));
    assert_eq!(failure_after(&[10_000, 20_000]), Some(20_000));
    assert_eq!(failure_after(&[1000, 2500, 6000, 6900, 7000]), Some(7000));
}

#[test]
fn a_link_that_is_opening_stalls_its_sender_unless_it_was_told_to_finish() {
    let mut pair = Pair::listening("sim", &options());
    pair.a.dial(&pair.address);
    assert_eq!(pair.a.link().push(b"x"), Err(SendError::Stalled));
    pair.a.link().finish();
    assert_eq!(pair.a.link().push(b"x"), Err(SendError::Ended));
}

#[test]
fn a_peer_that_leaves_between_its_finish_and_its_confirmation_has_not_finished() {
    let mut pair = Pair::open("sim", &options());
    pair.a.link().finish();
    pair.a.turn();
    pair.simulation.run_for(micros(50));
    pair.b.turn();
    assert_eq!(pair.b.state(), LinkState::Finishing);
    pair.a.link = None;
    pair.run(millis(1));
    assert!(matches!(pair.b.state(), LinkState::Failed(_)), "{:?}", pair.b.state());
}

#[test]
fn a_full_send_queue_is_a_stall() {
    let mut pair = Pair::listening("sim", &options());
    let shallow = evfab_api::TransportOptions::new().send_depth(1);
    pair.a = End::new(pair.simulation.node("a").unwrap().open_with(&shallow), &options());
    pair.a.dial(&pair.address);
    pair.run(micros(500));
    let mut send = || pair.a.link().push(b"x").and_then(|()| pair.a.link().flush());
    assert_eq!([send(), send()], [Ok(()), Err(SendError::Stalled)]);
}

#[test]
fn memory_is_whole_cache_lines_and_stays_within_the_transports_limits() {
    let bare = options().credits(1).batch_buffers(0);
    let bytes = [1, 64, 65].map(|size| LinkMemory::bytes_needed(&bare.message_size(size)));
    assert_eq!(bytes, [128, 128, 192].map(|frame| 3 * frame + 5 * 64));

    let small = evfab_api::TransportOptions::new().in_flight(12);
    let transport = Simulation::new(1).add_node("a").open_with(&small);
    let fits = |options: LinkOptions, links| LinkMemory::many(&transport, &options, links).is_ok();
    assert_eq!([2, 3, 4].map(|links| fits(bare, links)), [true, false, false]);
    let longest = transport.info().limits.message_size - 64;
    assert_eq!(
        [0, 1, 2].map(|over| fits(bare.message_size(longest + over), 0)),
        [true, false, false]
    );
}

fn frame(version: u8, kind: u8, sequence: u32, payload: &[u8]) -> Vec<u8> {
    let mut frame = [&b"evLK"[..], &[version, kind, 0, 0]].concat();
    frame.put_u32_le(payload.len() as u32);
    frame.put_u32_le(sequence);
    frame.put_bytes(0, 48);
    [&frame, payload].concat()
}

#[test]
fn junk_closes_its_link_with_the_reason_and_the_transport_goes_on() {
    let hello = || frame(1, 1, 0, b"");
    let flood = (1..=5).map(|sequence| frame(1, 3, sequence, b"x"));
    for (frames, violation) in [
        (vec![b"GET / HTTP/1.1".to_vec()], Violation::NotALink),
        (vec![Vec::new()], Violation::NotALink),
        (vec![frame(2, 1, 0, b"")], Violation::Version(2)),
        (vec![hello(), frame(1, 99, 1, b"")], Violation::Kind(99)),
        (vec![hello(), frame(1, 4, 1, &[9, 0, 0, 0, 1])], Violation::Length),
        (vec![frame(1, 3, 0, b"early")], Violation::Order),
        (vec![hello(), frame(1, 2, 2, b"")], Violation::Order),
        (vec![hello(), frame(1, 6, 1, b"")], Violation::Order),
        (std::iter::once(hello()).chain(flood).collect(), Violation::Credit),
    ] {
        let mut pair = Pair::listening("sim", &options());
        let channel = pair.a.transport.connect(&pair.address, &ConnectOptions::new()).unwrap();
        let pool = pair.a.transport.pool(16, 100).unwrap();
        (0..4).for_each(|_| channel.receive(pool.take().unwrap(), 0).unwrap());
        pair.run(micros(200));
        frames.iter().for_each(|frame| channel.send_copy(&pool, &frame[..], 0).unwrap());
        pair.run(micros(200));
        assert_eq!(pair.b.state(), LinkState::Failed(LinkError::Protocol(violation)));
        pair.b.inbox.clear();
        pair.a.dial(&pair.address);
        pair.run(millis(1));
        assert_eq!(pair.b.state(), LinkState::Open);
    }
}
