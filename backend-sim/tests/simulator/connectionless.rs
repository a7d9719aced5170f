//! What `sim:rdm` does that connected fabrics do not, and how the protocol copes.

use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{ErrorKind, EventKind, Time};
use evfab_sim::{Fault, FaultKind, Node, Profile, SimTransport, Simulation};
use evfab_test_support::{ChannelPair, Pair};

use crate::{MILLI, pair};

const LARGE: usize = 100_000;

fn rdm() -> Simulation {
    Simulation::with_profile(3, Profile::Rdm)
}

fn seconds(sim: &Simulation) -> u64 {
    (sim.now() - Time::ZERO).as_secs()
}

/// A channel between two nodes, which `prepare` sets up first.
fn polled_pair(
    sim: &Simulation,
    prepare: impl Fn(&Node, &Node),
) -> (Pair<SimTransport>, ChannelPair<SimTransport>) {
    let (a, b) = (sim.add_node("a"), sim.add_node("b"));
    prepare(&a, &b);
    let mut ends = Pair::new(a.open(), b.open());
    let link = ends.link().unwrap();
    (ends, link)
}

#[test]
fn a_last_frame_that_is_lost_fails_its_channel() {
    let sim = rdm();
    let (a, b) = pair(&sim);
    b.post_receive();
    sim.run_for(MILLI);
    sim.inject(Fault::new(FaultKind::CompletionError, "b"));
    sim.block_on(a.channel.send(a.message(8))).unwrap();
    let error = sim.block_on(b.channel.closed()).unwrap_err();
    assert!(error.to_string().contains("lost"), "{error}");
    assert_eq!(seconds(&sim), 10);
}

#[test]
fn lost_credits_are_sent_again() {
    let sim = rdm();
    let (a, b) = pair(&sim);
    sim.run_for(MILLI);
    sim.inject(Fault::new(FaultKind::CompletionError, "a"));
    b.post_receive();
    sim.block_on(a.channel.send(a.message(8))).unwrap();
    assert_eq!(sim.block_on(b.channel.receive()).unwrap().len(), 8);
    assert_eq!(sim.plan().faults().len(), 1);
}

#[test]
fn a_control_socket_that_fails_ends_its_channel_at_both_ends() {
    let sim = rdm();
    let (a, b) = pair(&sim);
    sim.inject(Fault::new(FaultKind::ChannelError, "a").error(110, 0));
    assert_eq!(sim.block_on(a.channel.closed()).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(sim.block_on(b.channel.closed()).unwrap_err().kind(), ErrorKind::PeerClosed);
}

#[test]
fn keepalives_find_a_silent_host_and_one_that_has_restarted() {
    for (outage, kind, after) in [(600, ErrorKind::TimedOut, 30), (2, ErrorKind::PeerClosed, 10)] {
        let sim = rdm();
        let (a, _b) = pair(&sim);
        sim.inject(Fault::new(FaultKind::PowerLoss, "b").lasting(Duration::from_secs(outage)));
        assert_eq!(sim.block_on(a.channel.closed()).unwrap_err().kind(), kind);
        assert_eq!(seconds(&sim), after);
    }
}

#[test]
fn a_large_message_whose_completion_fails_arrives_in_frames() {
    for node in ["a", "b"] {
        let sim = rdm();
        let (mut ends, link) = polled_pair(&sim, |_, _| {});
        ends.exchange(&link, LARGE).unwrap();
        let pools = ends.ends.each_ref().map(|end| end.pool(1, LARGE).unwrap());
        link[1].receive(pools[1].take().unwrap(), 0).unwrap();
        (0..1000).for_each(|_| ends.poll());
        sim.inject(Fault::new(FaultKind::CompletionError, node));
        link[0].send_copy(&pools[0], &[5; LARGE][..], 0).unwrap();
        let Ok(EventKind::Received(done)) = ends.next(1, link[1].id()) else { panic!() };
        assert_eq!(*done.into_result().unwrap(), [5; LARGE]);
        assert!(matches!(ends.next(0, link[0].id()), Ok(EventKind::Sent(it)) if it.result.is_ok()));
        // Only the receiver's failure costs the message.
        let copied = ends.ends[1].counters().bytes_copied;
        assert_eq!(copied, if node == "b" { LARGE as u64 } else { 0 });
    }
}

#[test]
fn memory_that_cannot_be_pinned_is_copied() {
    for limited in 0..2 {
        let sim = rdm();
        let (mut ends, link) = polled_pair(&sim, |a, b| [a, b][limited].set_memlock(4096));
        ends.exchange(&link, LARGE).unwrap();
        assert_eq!(ends.ends[0].counters().bytes_copied, 2 * LARGE as u64);
    }
}

#[test]
fn packets_that_a_peers_interface_drops_end_in_a_time_out() {
    let sim = rdm();
    let (mut ends, link) = polled_pair(&sim, |_, b| b.set_mtu(1024));
    ends.exchange(&link, 1000).unwrap();
    let pools = ends.ends.each_ref().map(|end| end.pool(1, LARGE).unwrap());
    link[1].receive(pools[1].take().unwrap(), 0).unwrap();
    link[0].send_copy(&pools[0], &[5; LARGE][..], 0).unwrap();
    let error = std::iter::repeat_with(|| ends.next(0, link[0].id())).find_map(Result::err);
    assert_eq!(error.unwrap().kind(), ErrorKind::TimedOut);
    // Two looks at the tagged message, and the retries of its first frame.
    assert_eq!(seconds(&sim), 14);
}

#[test]
fn a_transport_serves_more_peers_than_one_endpoint_takes() {
    let sim = rdm();
    let (mut ends, first) = polled_pair(&sim, |_, b| b.set_peer_limit(2));
    let mut earlier = Vec::new();
    for client in 0..5 {
        let transport = sim.add_node(&format!("client{client}")).open();
        let replaced = std::mem::replace(&mut ends.ends[0], transport);
        let link = ends.link().unwrap();
        ends.exchange(&link, LARGE).unwrap();
        earlier.push((replaced, link));
    }
    std::mem::swap(&mut ends.ends[0], &mut earlier[0].0);
    ends.exchange(&first, LARGE).unwrap();
    assert_eq!(ends.ends[1].counters().bytes_copied, 0);
}
