//! Virtual times follow from the model's settings.

use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{ErrorKind, Memory};
use evfab_sim::{Network, Profile, Simulation};

use crate::{MILLI, link, pair};

/// A million bytes take a millisecond.
fn slow_network(profile: Profile) -> Simulation {
    let sim = Simulation::with_profile(0, profile);
    sim.set_network(Network::new().bits_per_second(8_000_000_000).latency(MILLI));
    sim
}

/// The whole milliseconds until a million bytes have gone over each route.
fn transfer_time(routes: &[(usize, usize)]) -> u128 {
    let sim = slow_network(Profile::Verbs);
    let nodes: Vec<_> = (0..4).map(|index| sim.add_node(&format!("n{index}"))).collect();
    let links: Vec<_> =
        routes.iter().map(|&(from, to)| link(&sim, &nodes[from], &nodes[to])).collect();
    let start = sim.now();
    for (sender, receiver) in &links {
        receiver.post_receive();
        sim.block_on(sender.channel.feed(sender.message(1_000_000))).unwrap();
    }
    links.iter().for_each(|(_, receiver)| drop(sim.block_on(receiver.channel.receive()).unwrap()));
    (sim.now() - start).as_millis()
}

#[test]
fn ports_are_shared_and_the_switch_is_not() {
    assert_eq!(transfer_time(&[(0, 1)]), 2);
    assert_eq!(transfer_time(&[(0, 1), (1, 2), (2, 3), (3, 0)]), 2, "a shift");
    assert_eq!(transfer_time(&[(1, 0), (2, 0), (3, 0)]), 4, "incast");
    assert_eq!(transfer_time(&[(0, 1), (0, 2), (0, 3)]), 4, "fan-out");
}

#[test]
fn bytes_are_read_when_they_travel() {
    let sim = slow_network(Profile::Verbs);
    let node = sim.add_node("a");
    let net = crate::driven(&sim, &node);
    let memory = evfab_api::SharedMemory::from(Memory::allocate(8).unwrap());
    let region = net.transport().register_shared(&memory, evfab_api::Access::SEND).unwrap();
    let acceptor = net.listen(&node.address(1)).unwrap();
    let accepted = sim.spawn(async move { acceptor.accept_next().await });
    let near = sim.block_on(net.connect(&node.address(1), &Default::default())).unwrap();
    let far = sim.block_on(accepted).unwrap().unwrap();
    far.post_receive(net.transport().pool(1, 8).unwrap().take().unwrap()).unwrap();
    sim.block_on(near.feed_parts(region.slice(0..8).unwrap().into())).unwrap();
    memory.write_at(0, b"too late").unwrap();
    assert_eq!(&*sim.block_on(far.receive()).unwrap(), b"too late");
}

#[test]
fn a_socket_takes_what_its_buffer_holds() {
    let sim = Simulation::with_profile(0, Profile::Tcp);
    sim.set_network(Network::new().socket_buffer(25_000));
    let (a, _b) = pair(&sim);
    (0..5).for_each(|_| sim.block_on(a.channel.feed(a.message(10_000))).unwrap());
    sim.run_for(MILLI);
    assert_eq!(a.channel.counters().messages_sent, 2);
}

#[test]
fn only_a_graceful_close_reaches_a_late_receiver_that_has_sent() {
    for (is_graceful, expected) in [(false, 0), (true, 20)] {
        let sim = Simulation::with_profile(0, Profile::Tcp);
        let (a, b) = pair(&sim);
        drop(sim.block_on(b.channel.send(b.message(8))).unwrap());
        (0..20).for_each(|_| drop(sim.block_on(a.channel.send(a.message(65536))).unwrap()));
        sim.run_for(MILLI);
        if is_graceful {
            sim.spawn(async move { a.channel.close(Duration::from_secs(1)).await });
        } else {
            a.channel.abort();
        }
        sim.run_for(MILLI);
        let mut received = 0;
        while b.channel.post_receive(b.message(0)).is_ok()
            && sim.block_on(b.channel.receive()).is_ok()
        {
            received += 1;
        }
        assert_eq!(received, expected);
    }
}

#[test]
fn the_memlock_budget_counts_what_is_registered_now() {
    for &profile in Profile::ALL {
        let node = Simulation::with_profile(0, profile).add_node("a");
        node.set_memlock(1 << 20);
        let transport = node.open();
        let first = transport.pool(3, 1 << 18).unwrap();
        let second = transport.pool(2, 1 << 18).map(drop).map_err(|error| error.kind());
        assert_eq!(
            second,
            if matches!(profile, Profile::Tcp | Profile::Rdm) {
                Ok(())
            } else {
                Err(ErrorKind::Exhausted)
            }
        );
        drop(first);
        transport.pool(4, 1 << 18).unwrap();
    }
}

#[test]
fn an_inspecting_node_refuses_what_an_adapter_cannot_pin() {
    use evfab_api::provider::{Provider, RegistrationFailure, Segment};
    let node = Simulation::new(0).add_node("a");
    node.inspect_mappings(true);
    node.open().pool(1, 4096).unwrap();
    let nowhere = Segment::new(std::ptr::without_provenance_mut(4096), 4096, 0);
    // SAFETY: it has no remote right, and nothing is posted, so the memory is never accessed.
    #[allow(unsafe_code)]
    let refused = unsafe { node.open_provider().register(nowhere, evfab_api::Access::SEND) };
    assert_eq!(refused, Err(RegistrationFailure::Unmapped { offset: 0 }));
}
