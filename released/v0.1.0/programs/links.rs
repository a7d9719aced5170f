//! Links and meshes without the rest of the event builder.

use std::time::Duration;

use bytes::BufMut;
use evfab_api::prelude::*;
use evfab_api::{AcceptOptions, ConnectOptions, Error, ErrorKind, EventKind, Step, Time};
use evfab_event_builder::link::{
    Link, LinkError, LinkMemory, LinkOptions, LinkState, Note, SendError, Violation,
};
use evfab_event_builder::mesh::{Mesh, MeshEvent, MeshOptions, Refusal, Trouble};
use evfab_sim::{SimTransport, Simulation};

use super::Outcome;

const NOTE: Note = [7; 32];
const MILLI: Duration = Duration::from_millis(1);

fn options() -> LinkOptions {
    LinkOptions::new()
        .message_size(256)
        .credits(4)
        .liveness(1000 * MILLI)
        .heartbeat(100 * MILLI)
        .flush_after(MILLI)
        .batch_buffers(2)
}

#[test]
fn a_link_batches_and_finishes() -> Outcome {
    let LinkOptions {
        message_size, credits, liveness, heartbeat, flush_after, batch_buffers, ..
    } = options();
    assert_eq!([message_size, credits, batch_buffers], [256usize, 4, 2]);
    assert_eq!((liveness, heartbeat, flush_after), (1000 * MILLI, Some(100 * MILLI), MILLI));
    assert!(LinkMemory::bytes_needed(&options()) >= 4 * 256);

    let host = Simulation::new(1).add_node("host");
    let transport = host.open();
    let memory = [
        LinkMemory::new(&transport, &options())?,
        LinkMemory::many(&transport, &options(), 1)?.remove(0),
    ];
    let acceptor = transport.listen(&host.address(7000), 1)?;
    let channel = transport.connect(&host.address(7000), &ConnectOptions::new())?;
    let mut links = vec![Link::new(channel, &memory[0], transport.now())];
    assert_eq!(
        (links[0].state(), links[0].push(b"early")),
        (LinkState::Opening, Err(SendError::Stalled))
    );
    links[0].set_note(NOTE);
    links[0].announce();

    let (mut events, mut sent, mut received) = (Vec::new(), 0u32, 0u32);
    loop {
        while sent < 1000 && links[0].push(&sent.to_le_bytes()).is_ok() {
            sent += 1;
        }
        if sent == 1000 {
            links[0].finish();
        }
        let now = transport.now();
        let due = links.iter_mut().map(|link| link.advance(now)).fold(Time::NEVER, Time::min);
        match links[0].state() {
            LinkState::Finished => break,
            LinkState::Failed(error) => return Err(error.into()),
            _ => transport.next_events(&mut events, Some(due - now)),
        };
        for event in events.drain(..) {
            if let EventKind::Request(request) = event.kind {
                let channel = acceptor.accept(request, &AcceptOptions::new().context(1))?;
                links.push(Link::new(channel, &memory[1], transport.now()));
            } else if let Some(delivery) =
                links[event.context as usize].handle(event.kind, transport.now())
            {
                assert_eq!(delivery.tag(), None);
                for message in delivery.messages() {
                    assert_eq!(message, received.to_le_bytes());
                    received += 1;
                }
            }
        }
    }
    assert_eq!((received, links[1].peer_note()), (1000, NOTE));
    assert_eq!(links[0].push(b"late"), Err(SendError::Ended));
    Ok(())
}

struct Rank {
    mesh: Mesh<SimTransport>,
    events: Vec<MeshEvent>,
    transport: SimTransport,
}

fn start(simulation: &Simulation, colours: [u32; 2]) -> [Rank; 2] {
    let hosts = ["a", "b"].map(|name| simulation.add_node(name));
    [0, 1].map(|rank| {
        let options = MeshOptions::new(rank, hosts.iter().map(|host| host.address(1)).collect())
            .run_id(3)
            .agree("colour", colours[rank])
            .link(options())
            .link_to_self(false)
            .first_context(100);
        let transport = hosts[rank].open();
        let acceptor = transport.listen(&hosts[rank].address(1), 0).unwrap();
        Rank {
            mesh: Mesh::new(&transport, acceptor, options).unwrap(),
            events: Vec::new(),
            transport,
        }
    })
}

fn run_until(simulation: &Simulation, ranks: &mut [Rank; 2], is_done: impl Fn(&[Rank; 2]) -> bool) {
    while !is_done(ranks) {
        assert!(
            simulation.now() < Time::ZERO + 5000 * MILLI,
            "{:?}",
            ranks.each_ref().map(|rank| &rank.events)
        );
        for Rank { mesh, events, transport } in &mut *ranks {
            let mut polled = Vec::new();
            transport.poll(&mut polled);
            polled.into_iter().for_each(|event| drop(mesh.handle(event, transport.now())));
            let _: Time = mesh.advance(transport, transport.now());
            events.extend(std::iter::from_fn(|| mesh.next_event()));
        }
        simulation.run_for(MILLI / 10);
    }
}

#[test]
fn a_mesh_delivers_messages_and_notes() -> Outcome {
    let simulation = Simulation::new(1);
    let mut ranks = start(&simulation, [5, 5]);
    run_until(&simulation, &mut ranks, |ranks| {
        ranks[0].mesh.link(1).is_some_and(|link| link.credit() >= 2)
    });
    let mut message = ranks[0].transport.pool(1, 16)?.take().unwrap();
    message.put_slice(b"whole");
    assert!(ranks[0].mesh.set_note(NOTE));
    ranks[0].mesh.announce();
    let link = ranks[0].mesh.link_mut(1).unwrap();
    assert!(link.state() == LinkState::Open && link.channel().peer().is_some());
    link.send(message, 42)?;
    link.push_with(2, |space| space.fill(9))?;
    link.flush()?;
    assert!(matches!(link.push(&[0; 999]), Err(SendError::TooLong { len: 999, limit: _ })));
    ranks.iter_mut().for_each(|rank| rank.mesh.finish());
    run_until(&simulation, &mut ranks, |ranks| ranks.iter().all(|rank| rank.mesh.is_finished()));

    let events = std::mem::take(&mut ranks[1].events);
    assert!(matches!(events[..], [MeshEvent::Up(0), .., MeshEvent::Down(0, Ok(()))]));
    assert!(events.iter().any(|event| matches!(event, MeshEvent::Note(0, NOTE))));
    let mut deliveries = events.into_iter().filter_map(|event| match event {
        MeshEvent::Delivery(0, delivery) => Some(delivery),
        _ => None,
    });
    let (tag, message) = deliveries.next().unwrap().into_message().unwrap();
    assert_eq!((tag, &message[..]), (42, &b"whole"[..]));
    assert!(deliveries.next().unwrap().messages().eq([[9, 9]]));
    ranks[1].mesh.release(0);
    Ok(())
}

#[test]
fn a_mesh_names_the_setting_that_differs() {
    let simulation = Simulation::new(1);
    let mut ranks = start(&simulation, [5, 6]);
    run_until(&simulation, &mut ranks, |ranks| !ranks[1].events.is_empty());
    let mismatch = Refusal::Mismatch { setting: "colour", theirs: 5, ours: 6 };
    assert!(matches!(ranks[1].events[0], MeshEvent::Refused(0, refusal) if refusal == mismatch));
    assert_eq!(ranks[1].mesh.trouble(0), Some(Trouble::Refused(mismatch)));
    assert!(MeshOptions::MAX_RANKS >= 1 << 16 && MeshOptions::MAX_SETTINGS >= 7);
}

#[test]
fn every_failure_can_be_built_and_shown() {
    use Violation::{Credit, Kind, Length, NotALink, Order, Version};
    let error = Error::new(ErrorKind::Aborted, Step::Send);
    let violations =
        [NotALink, Version(9), Kind(9), Length, Order, Credit].map(LinkError::Protocol);
    let links = violations.into_iter().chain([LinkError::Silent(MILLI), LinkError::Channel(error)]);
    let refusals = [
        Refusal::Stranger,
        Refusal::Version(9),
        Refusal::WrongRank { expected: 1, found: 2 },
        Refusal::RankTaken(1),
    ];
    let troubles = links.map(Trouble::Link).chain(refusals.map(Trouble::Refused));
    let texts: std::collections::HashSet<_> = troubles.map(|trouble| trouble.to_string()).collect();
    assert_eq!(texts.len(), 12);
    let _ = (SendError::NoBatching, SendError::Channel(error), LinkState::Finishing);
}
