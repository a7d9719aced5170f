//! A peer that sends any connect data to a mesh, and then any frames to its link.
#![no_main]

use std::time::Duration;

use evfab::event_builder::link::LinkOptions;
use evfab::event_builder::mesh::{Mesh, MeshEvent, MeshOptions};
use evfab::prelude::*;
use evfab::sim::Simulation;
use evfab::{ConnectOptions, EventKind};

/// The connect data of rank 1 of 2.
fn hello() -> Vec<u8> {
    let mut hello = [&b"evMS\x01"[..], &[0; 48]].concat();
    (hello[13], hello[17]) = (2, 1);
    hello
}

/// The fuzzer does not have to find the magic, the length and the number, unless it wants to spoil them.
fn frame(number: usize, kind: u8, rest: &[u8]) -> Vec<u8> {
    let mut frame = [&b"evLK\x01"[..], &[kind, 0, 0], &[0; 8], rest].concat();
    frame.resize(frame.len().clamp(64, 512), 0);
    let payload = frame.len() as u32 - 64;
    frame[8..16].copy_from_slice([payload, number as u32].map(u32::to_le_bytes).as_flattened());
    if kind < 8 { frame } else { rest[..rest.len().min(512)].to_vec() }
}

/// The connect data, if not the right one, and then the kind and the rest of each frame.
type Input = (Option<Vec<u8>>, Vec<(u8, Vec<u8>)>);

libfuzzer_sys::fuzz_target!(|input: Input| {
    let simulation = Simulation::new(0);
    let hosts = ["mesh", "peer"].map(|name| simulation.add_node(name));
    let ([transport, peer], addresses) =
        (hosts.each_ref().map(|host| host.open()), hosts.map(|host| host.address(1)));
    let options = MeshOptions::new(0, addresses.to_vec())
        .link(LinkOptions::new().message_size(256).credits(2));
    let mut mesh =
        Mesh::new(&transport, transport.listen(&addresses[0], 0).unwrap(), options).unwrap();
    let connect = ConnectOptions::new().data(input.0.unwrap_or_else(hello));
    let Ok(channel) = peer.connect(&addresses[0], &connect) else { return };
    let (pool, mut events) = (peer.pool(40, 512).unwrap(), Vec::new());
    (0..20).for_each(|_| drop(channel.receive(pool.take().unwrap(), 0)));
    for _ in 0..30 {
        peer.poll(&mut events);
        if events.drain(..).any(|event| matches!(event.kind, EventKind::Connected)) {
            for (number, (kind, rest)) in input.1.iter().take(16).enumerate() {
                channel.send_copy(&pool, &frame(number, *kind, rest)[..], 0).unwrap();
            }
        }
        transport.poll(&mut events);
        events.drain(..).for_each(|event| drop(mesh.handle(event, transport.now())));
        while let Some(event) = mesh.next_event() {
            if let MeshEvent::Delivery(_, delivery) = event {
                assert!(delivery.messages().all(|message| message.len() <= 256));
            }
        }
        mesh.advance(&transport, transport.now());
        simulation.run_for(Duration::from_micros(5));
    }
});
