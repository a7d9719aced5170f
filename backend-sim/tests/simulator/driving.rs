//! Each way to drive a transport works in virtual time, on every profile.

use std::time::Duration;

use evfab_api::aio::AsyncTransport;
use evfab_api::prelude::*;
use evfab_api::{ConnectOptions, ErrorKind, EventKind, Time};
use evfab_sim::{Node, Profile, Simulation};

use crate::PORT;

fn start_echo(node: &Node) {
    node.boot(|node| async move {
        let net = AsyncTransport::new(node.open());
        let pool = net.transport().pool(2, 8192).unwrap();
        let acceptor = net.listen(&node.address(PORT)).unwrap();
        net.drive(async {
            while let Ok(channel) = acceptor.accept_next().await {
                while channel.post_receive(pool.acquire().await).is_ok()
                    && let Ok(message) = channel.receive().await
                    && channel.send(message).await.is_ok()
                {}
            }
        })
        .await;
    });
}

fn patient() -> ConnectOptions {
    ConnectOptions::new().retry(Duration::from_millis(5))
}

#[test]
fn futures_echo_and_close() {
    for &profile in Profile::ALL {
        let sim = Simulation::with_profile(1, profile);
        start_echo(&sim.add_node("server"));
        let net = AsyncTransport::new(sim.add_node("client").open());
        let pool = net.transport().pool(2, 8192).unwrap();
        sim.block_on(net.drive(async {
            let channel = net.connect(&"server:7000".parse().unwrap(), &patient()).await.unwrap();
            for len in [0, 1, 128, 129, 8192] {
                let mut message = pool.acquire().await;
                message.set_len(len);
                message.fill(len as u8);
                channel.post_receive(pool.acquire().await).unwrap();
                drop(channel.send(message).await.unwrap());
                assert_eq!(*channel.receive().await.unwrap(), vec![len as u8; len]);
            }
            channel.close(Duration::from_secs(1)).await.unwrap();
        }));
    }
}

#[test]
fn poll_loops_make_progress_whether_or_not_they_sleep() {
    for (profile, sleeps) in Profile::ALL.iter().copied().flat_map(|p| [(p, false), (p, true)]) {
        let sim = Simulation::with_profile(2, profile);
        let server = sim.add_node("server");
        start_echo(&server);
        let transport = sim.add_node("client").open();
        let pool = transport.pool(2, 64).unwrap();
        let channel = transport.connect(&server.address(PORT), &patient()).unwrap();
        channel.receive(pool.take().unwrap(), 0).unwrap();
        let due = Time::ZERO + Duration::from_secs(10);
        transport.set_timer(due, 0);
        let (mut events, mut reply) = (Vec::new(), Vec::new());
        'run: loop {
            if transport.poll(&mut events) == 0 && sleeps {
                transport.wait(None);
            }
            for event in events.drain(..) {
                match event.kind {
                    EventKind::Connected => channel.send_copy(&pool, &b"ping"[..], 0).unwrap(),
                    EventKind::Received(done) => reply = done.into_result().unwrap().to_vec(),
                    EventKind::Timer => break 'run,
                    _ => {}
                }
            }
        }
        assert_eq!(reply, b"ping");
        assert!(sim.now() >= due && sim.now() - due <= Duration::from_millis(1), "{sim:?}");
    }
}

#[test]
fn failures_to_connect_are_told_apart() {
    for &profile in Profile::ALL {
        let sim = Simulation::with_profile(3, profile);
        sim.add_node("deaf");
        let net = AsyncTransport::new(sim.add_node("client").open());
        for (address, kind) in [
            ("deaf:1", ErrorKind::Refused),
            ("nobody:1", ErrorKind::Unresolved),
            ("192.0.2.1:1", ErrorKind::Unreachable),
        ] {
            let failed =
                net.block_on(net.connect(&address.parse().unwrap(), &ConnectOptions::new()));
            assert_eq!(failed.unwrap_err().error.kind(), kind, "{address} on {profile}");
        }
    }
}

#[test]
fn another_thread_can_end_a_wait() {
    let sim = Simulation::new(4);
    sim.set_patience(Duration::from_secs(600));
    let transport = sim.add_node("a").open();
    let waker = transport.waker();
    let thread = std::thread::spawn(move || waker.wake());
    transport.wait(None);
    thread.join().unwrap();
    assert_eq!(sim.now(), Time::ZERO);
}
