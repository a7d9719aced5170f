//! Meshes, all driven from the test.

use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{Address, ConnectOptions};
use evfab_event_builder::link::{LinkError, LinkOptions, Violation};
use evfab_event_builder::mesh::{Mesh, MeshEvent, MeshOptions, Refusal, Trouble};
use evfab_sim::{SimTransport, Simulation};

use crate::{micros, millis};

struct Member {
    mesh: Mesh<SimTransport>,
    events: Vec<MeshEvent>,
    transport: SimTransport,
}

impl Member {
    fn links(&self) -> Vec<usize> {
        (0..4).filter(|rank| self.mesh.link(*rank).is_some()).collect()
    }

    fn refusal(&self) -> Option<Refusal> {
        self.events.iter().find_map(|event| match event {
            MeshEvent::Refused(_, refusal) => Some(*refusal),
            _ => None,
        })
    }
}

struct Site {
    members: Vec<Member>,
    hosts: Vec<evfab_sim::Node>,
    simulation: Simulation,
}

impl Site {
    fn new() -> Self {
        let simulation = Simulation::new(1);
        let hosts = (0..5).map(|host| simulation.add_node(&format!("h{host}"))).collect();
        Self { members: Vec::new(), hosts, simulation }
    }

    fn addresses(&self, hosts: &[usize]) -> Vec<Address> {
        hosts.iter().map(|host| self.hosts[*host].address(1)).collect()
    }

    fn options(&self, rank: usize) -> MeshOptions {
        MeshOptions::new(rank, self.addresses(&[0, 1, 2]))
    }

    fn start(&mut self, host: usize, options: MeshOptions) {
        let transport = self.hosts[host].open();
        let acceptor = transport.listen(&self.hosts[host].address(1), 0).unwrap();
        let link = LinkOptions::new().message_size(64).credits(2).liveness(millis(2));
        let mesh = Mesh::new(&transport, acceptor, options.link(link)).unwrap();
        self.members.push(Member { mesh, events: Vec::new(), transport });
        self.run(millis(2));
    }

    fn run(&mut self, time: Duration) {
        for _ in 0..time.as_micros() / 20 {
            for Member { mesh, events, transport } in &mut self.members {
                let mut polled = Vec::new();
                transport.poll(&mut polled);
                polled.into_iter().for_each(|event| drop(mesh.handle(event, transport.now())));
                mesh.advance(transport, transport.now());
                events.extend(std::iter::from_fn(|| mesh.next_event()));
            }
            self.simulation.run_for(micros(20));
        }
    }
}

#[test]
fn ranks_connect_in_any_order_and_again_after_one_restarts() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 2, 0], [2, 0, 1]] {
        let mut site = Site::new();
        order.into_iter().for_each(|rank| site.start(rank, site.options(rank)));
        assert!(site.members.iter().all(|member| member.links().len() == 2));
        site.members.remove(0);
        site.run(millis(1));
        assert_eq!(site.members[0].links(), [order[2]]);
        site.start(order[0], site.options(order[0]));
        site.members[2].mesh.link_mut(order[1]).unwrap().push(b"back").unwrap();
        site.members.iter_mut().for_each(|member| member.mesh.finish());
        site.run(millis(1));
        assert!(site.members.iter().all(|member| member.mesh.is_finished()));
        assert!(site.members[0].events.iter().any(|event| matches!(
            event,
            MeshEvent::Delivery(from, delivery) if *from == order[0] && delivery.messages().eq([b"back"])
        )));
    }
}

#[test]
fn a_mismatch_is_refused_with_the_reason_on_both_sides() {
    type Change = fn(&Site) -> MeshOptions;
    let cases: [(Change, &str, u64, u64); 3] = [
        (|site| site.options(1).run_id(8).agree("colour", 5), "run id", 7, 8),
        (|site| site.options(1).run_id(7).agree("colour", 6), "colour", 5, 6),
        (|site| MeshOptions::new(1, site.addresses(&[0, 1])).run_id(7), "number of nodes", 3, 2),
    ];
    for (options, setting, theirs, ours) in cases {
        let mut site = Site::new();
        site.start(0, site.options(0).run_id(7).agree("colour", 5));
        site.start(1, options(&site));
        assert_eq!(site.members[1].refusal(), Some(Refusal::Mismatch { setting, theirs, ours }));
        let mirrored = Refusal::Mismatch { setting, theirs: ours, ours: theirs };
        assert_eq!(site.members[0].mesh.trouble(1), Some(Trouble::Refused(mirrored)));
        assert_eq!(site.members[0].links(), [0; 0]);
    }
}

#[test]
fn addresses_in_another_order_are_refused() {
    let mut site = Site::new();
    site.start(0, site.options(0));
    site.start(2, MeshOptions::new(2, site.addresses(&[1, 0, 2])));
    assert_eq!(site.members[1].refusal(), Some(Refusal::WrongRank { expected: 1, found: 0 }));
}

#[test]
fn a_doubled_rank_is_refused_and_the_first_keeps_its_links() {
    let mut site = Site::new();
    (0..3).for_each(|rank| site.start(rank, site.options(rank)));
    site.start(3, site.options(2));
    assert_eq!(
        site.members[3].refusal(),
        None,
        "it may be a restart, whose old link is yet to fail"
    );
    site.run(millis(6));
    assert_eq!(site.members[3].refusal(), Some(Refusal::RankTaken(2)));
    assert!(!site.members[2].events.iter().any(|event| matches!(event, MeshEvent::Down(..))));
    assert_eq!(site.members[2].links(), [0, 1]);
}

#[test]
fn strangers_and_junk_leave_the_other_links_alone() {
    let mut site = Site::new();
    (0..2).for_each(|rank| site.start(rank, site.options(rank)));
    let stranger = site.hosts[4].open();
    let as_rank_2 = [&b"evMS\x01"[..], &[0; 8], &[3, 0, 0, 0], &[2, 0, 0, 0], &[0; 32]].concat();
    let channels = [&b""[..], b"hello", &as_rank_2[..20], &as_rank_2].map(|data| {
        stranger.connect(&site.hosts[0].address(1), &ConnectOptions::new().data(data)).unwrap()
    });
    site.run(micros(200));
    stranger.poll(&mut Vec::new());
    let pool = stranger.pool(4, 8).unwrap();
    let admitted =
        channels.each_ref().map(|channel| channel.send_copy(&pool, &b"junk"[..], 0).is_ok());
    assert_eq!(admitted, [false, false, false, true]);
    site.run(micros(200));
    let junk = Trouble::Link(LinkError::Protocol(Violation::NotALink));
    assert_eq!(site.members[0].mesh.trouble(2), Some(junk));
    assert!(!site.members[0].events.iter().any(|event| matches!(event, MeshEvent::Down(..))));
    assert_eq!(site.members[0].links(), [1]);
}
