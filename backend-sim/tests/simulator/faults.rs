//! Each kind of fault does what it says.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{Access, ConnectOptions, ErrorKind, RawError, SharedMemory, Time};
use evfab_sim::FaultKind::*;
use evfab_sim::{Fault, Profile, RegistrationCause, Simulation};

use crate::{MILLI, PORT, driven, pair};

#[test]
fn each_stage_of_connecting_can_fail_once() {
    let rejection = Fault::new(ConnectError, "a").error(111, -28).data(*b"full");
    for (fault, kind, data) in [
        (Fault::new(ResolveError, "a"), ErrorKind::Unresolved, &b""[..]),
        (rejection, ErrorKind::Rejected, b"full"),
        (Fault::new(AcceptError, "b"), ErrorKind::Rejected, b""),
        (Fault::new(HandshakeError, "a").error(111, -10), ErrorKind::Refused, b""),
    ] {
        let sim = Simulation::new(0);
        sim.inject(fault.clone());
        let [client, server] = ["a", "b"].map(|name| driven(&sim, &sim.add_node(name)));
        let address = "b:7000".parse().unwrap();
        let acceptor = server.listen(&address).unwrap();
        sim.spawn(async move {
            loop {
                let channel = acceptor.accept_next().await;
                server.sleep(MILLI).await;
                drop(channel);
            }
        });
        let failed = sim.block_on(client.connect(&address, &ConnectOptions::new())).unwrap_err();
        assert_eq!((failed.error.kind(), &failed.data[..]), (kind, data), "{fault}");
        sim.block_on(client.connect(&address, &ConnectOptions::new())).unwrap();
    }
}

#[test]
fn a_listener_can_fail() {
    let sim = Simulation::new(0);
    sim.inject(Fault::new(ListenerError, "a").at(MILLI).error(19, 0));
    let node = sim.add_node("a");
    let acceptor = driven(&sim, &node).listen(&node.address(PORT)).unwrap();
    assert_eq!(sim.block_on(acceptor.request()).unwrap_err().raw(), Some(RawError::new(19, 0)));
}

#[test]
fn queue_errors_close_a_channel_with_their_numbers() {
    for kind in [ChannelError, CompletionError] {
        let sim = Simulation::new(0);
        let (a, b) = pair(&sim);
        sim.inject(Fault::new(kind, "a").error(5, 13));
        b.post_receive();
        sim.block_on(a.channel.feed(a.message(5000))).unwrap();
        assert_eq!(sim.block_on(a.channel.closed()).unwrap_err().raw(), Some(RawError::new(5, 13)));
        assert_eq!(sim.block_on(b.channel.closed()).unwrap_err().kind(), ErrorKind::PeerClosed);
    }
}

#[test]
fn some_faults_only_delay_a_message() {
    let lasting = |kind, node| Fault::new(kind, node).lasting(3 * MILLI);
    for (fault, millis) in [
        (Fault::new(Busy, "a").count(6), 3),
        (Fault::new(LateCompletion, "b").delay(3 * MILLI), 3),
        (Fault::new(SlowNode, "b").delay(2 * MILLI), 4),
        (lasting(Partition, "b"), 3),
        (lasting(OneWayPartition, "a"), 3),
        (lasting(OneWayPartition, "b"), 0),
        (lasting(Partition, "a").peer("c"), 0),
    ] {
        let sim = Simulation::new(0);
        let ((a, b), _) = (pair(&sim), sim.add_node("c"));
        b.post_receive();
        sim.inject(fault.clone());
        sim.run_for(Duration::from_nanos(1));
        let start = sim.now();
        sim.spawn(async move {
            (a.channel.send(a.message(5000)).await.is_ok(), std::future::pending::<()>().await)
        });
        assert_eq!(sim.block_on(b.channel.receive()).unwrap().len(), 5000);
        assert_eq!((sim.now() - start).as_millis(), millis, "{fault}");
    }
}

#[test]
fn a_silent_peer_is_noticed_only_by_sending() {
    for (kind, profile, seconds) in [(Partition, Profile::Verbs, 4), (PowerLoss, Profile::Tcp, 900)]
    {
        let sim = Simulation::with_profile(0, profile);
        let (a, _b) = pair(&sim);
        sim.inject(Fault::new(kind, "b"));
        a.post_receive();
        sim.run_for(Duration::from_secs(3600));
        sim.block_on(a.channel.feed(a.message(5000))).unwrap();
        sim.block_on(a.channel.closed()).unwrap_err();
        assert_eq!((sim.now() - Time::ZERO).as_secs(), 3600 + seconds);
    }
}

#[test]
fn a_crash_drops_tasks_tells_peers_and_boots_again() {
    let sim = Simulation::new(0);
    let (a, b) = pair(&sim);
    let (node, boots) = (sim.node("b").unwrap(), Rc::new(Cell::new(0)));
    let counter = boots.clone();
    node.boot(move |_| {
        counter.set(counter.get() + 1);
        std::future::pending()
    });
    let task = node.spawn(std::future::pending::<()>());
    sim.inject(Fault::new(Crash, "b").at(MILLI).lasting(2 * MILLI));
    assert_eq!(sim.block_on(task), None);
    assert_eq!(sim.block_on(a.channel.closed()).unwrap_err().kind(), ErrorKind::PeerClosed);
    assert_eq!(sim.block_on(b.channel.closed()).unwrap_err().raw(), Some(RawError::new(19, 0)));
    assert_eq!((node.is_up(), boots.get()), (false, 1));
    sim.run_for(2 * MILLI);
    assert_eq!((node.is_up(), node.restarts(), boots.get()), (true, 1, 2));
}

#[test]
fn registrations_fail_by_count_or_by_address() {
    let sim = Simulation::new(0);
    let (transport, card) = (sim.add_node("a").open(), SharedMemory::allocate(4096).unwrap());
    let (fault, start) = (Fault::new(RegistrationError, "a"), card.as_ptr().addr());
    sim.inject(fault.clone().nth(3));
    sim.inject(fault.addresses(start + 9..start + 10).cause(RegistrationCause::Device));
    let outcomes = [(); 4].map(|()| transport.pool(1, 64).is_ok());
    assert_eq!(outcomes, [true, true, false, true]);
    for _ in 0..2 {
        let error = transport.register_shared(&card, Access::SEND).unwrap_err();
        assert!(error.to_string().contains("/dev/mem"), "{error}");
    }
    assert!(sim.plan().to_string().ends_with("node=a nth=6 cause=device\n"));
}
