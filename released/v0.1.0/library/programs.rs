//! The programs that were recorded. Rank 0 listens and rank 1 connects.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use bytes::BufMut;
use evfab_api::prelude::*;
use evfab_api::{AcceptOptions, Address, ConnectOptions, EventKind, Pool};
use evfab_event_builder::link::{Delivery, Link, LinkMemory, LinkOptions, LinkState};
use evfab_event_builder::lseb::LsebNode;
use evfab_event_builder::mesh::{Mesh, MeshEvent, MeshOptions, Trouble};
use evfab_event_builder::{Block, Config, Drive, Integrity, Node, Packer, Progress, Supply};
use evfab_sim::SimTransport;

/// Makes one step. It ends with `Ok` once all has arrived intact, or with the words of its error.
pub type Program = Box<dyn FnMut() -> Option<Result<(), String>>>;
pub type Start = fn(SimTransport, usize, Vec<Address>) -> Program;

const MINUTE: Duration = Duration::from_secs(60);
const EVENTS: u64 = 8;

fn link_options() -> LinkOptions {
    LinkOptions::new()
        .message_size(256)
        .credits(4)
        .liveness(MINUTE)
        .heartbeat(MINUTE / 3)
        .batch_buffers(2)
}

/// Each end sends a message and a batch, and finishes when it has the other's.
struct Exchange {
    rank: u8,
    pool: Pool,
    has_sent: bool,
    received: Vec<(Option<u64>, Vec<u8>)>,
}

impl Exchange {
    fn new(transport: &SimTransport, rank: usize) -> Self {
        let pool = transport.pool(1, 16).unwrap();
        Self { rank: rank as u8, pool, has_sent: false, received: Vec::new() }
    }

    fn send(&mut self, link: &mut Link<impl Channel>) {
        if link.state() == LinkState::Open && link.credit() >= 2 && !self.has_sent {
            let mut message = self.pool.take().unwrap();
            message.put_slice(&[self.rank; 5]);
            link.send(message, 42).unwrap();
            link.push(b"ab").and(link.push(b"")).and(link.push(b"c")).and(link.flush()).unwrap();
            self.has_sent = true;
        }
    }

    fn take(&mut self, delivery: Delivery) {
        self.received.extend(delivery.messages().map(|message| (delivery.tag(), message.to_vec())));
    }

    fn is_done(&self) -> bool {
        self.has_sent && self.received.len() >= 4
    }

    fn check(&self, note: [u8; 32]) -> Result<(), String> {
        let peer = 1 - self.rank;
        let batch = ["ab", "", "c"].map(|message| (None, message.into()));
        assert_eq!(self.received, [&[(Some(42), vec![peer; 5])][..], &batch].concat());
        assert_eq!(note, [7 + peer; 32]);
        Ok(())
    }
}

pub fn link(transport: SimTransport, rank: usize, addresses: Vec<Address>) -> Program {
    let memory = LinkMemory::new(&transport, &link_options()).unwrap();
    let acceptor = transport.listen(&addresses[rank], 0).unwrap();
    let channel = (rank == 1).then(|| transport.connect(&addresses[0], &ConnectOptions::new()));
    let mut link = channel.map(|channel| Link::new(channel.unwrap(), &memory, transport.now()));
    let mut exchange = Exchange::new(&transport, rank);
    Box::new(move || {
        let mut events = Vec::new();
        transport.poll(&mut events);
        let now = transport.now();
        for event in events {
            match (event.kind, &mut link) {
                (EventKind::Request(request), _) => {
                    let channel = acceptor.accept(request, &AcceptOptions::new()).unwrap();
                    link = Some(Link::new(channel, &memory, now));
                }
                (kind, Some(link)) => {
                    link.handle(kind, now).into_iter().for_each(|new| exchange.take(new))
                }
                _ => {}
            }
        }
        let link = link.as_mut()?;
        link.set_note([7 + rank as u8; 32]);
        exchange.send(link);
        if exchange.is_done() {
            link.finish();
        }
        link.advance(now);
        match link.state() {
            LinkState::Finished => Some(exchange.check(link.peer_note())),
            LinkState::Failed(error) => Some(Err(error.to_string())),
            _ => None,
        }
    })
}

pub fn mesh(transport: SimTransport, rank: usize, addresses: Vec<Address>) -> Program {
    let acceptor = transport.listen(&addresses[rank], 0).unwrap();
    let options =
        MeshOptions::new(rank, addresses).run_id(3).agree("colour", 5).link(link_options());
    let mut mesh = Mesh::new(&transport, acceptor, options).unwrap();
    mesh.set_note([7 + rank as u8; 32]);
    let (mut exchange, mut note) = (Exchange::new(&transport, rank), [0; 32]);
    Box::new(move || {
        let mut events = Vec::new();
        transport.poll(&mut events);
        events.into_iter().for_each(|event| drop(mesh.handle(event, transport.now())));
        while let Some(event) = mesh.next_event() {
            match event {
                MeshEvent::Delivery(_, delivery) => exchange.take(delivery),
                MeshEvent::Note(_, new) => note = new,
                MeshEvent::Down(_, Ok(())) => return Some(exchange.check(note)),
                _ => {}
            }
        }
        mesh.link_mut(1 - rank).into_iter().for_each(|link| exchange.send(link));
        if exchange.is_done() {
            mesh.finish();
        }
        mesh.advance(&transport, transport.now());
        mesh.trouble(1 - rank).map(|trouble: Trouble| Err(trouble.to_string()))
    })
}

fn payload(event: u64, source: usize) -> Vec<u8> {
    vec![(event * 16) as u8 + source as u8; event as usize]
}

fn source(packer: &mut Packer) -> Supply {
    if packer.next_event() >= EVENTS {
        return Supply::At(packer.now() + MINUTE);
    }
    packer.push(&payload(packer.next_event(), packer.rank())).unwrap();
    Supply::More
}

fn config(addresses: Vec<Address>) -> Config {
    let config = Config::new(addresses).block_events(2).max_fragment_size(32).credits(4);
    config.liveness(MINUTE).deadline(MINUTE).quorum_timeout(Duration::from_secs(2))
}

/// Keeps the ids of the events, which must be whole.
fn sink(built: Rc<RefCell<Vec<u64>>>) -> impl FnMut(Block) {
    move |block: Block| {
        for event in block.events() {
            let fragments = event.fragments().map(|fragment| fragment.payload.to_vec());
            assert!(fragments.eq([0, 1].map(|source| payload(event.id(), source))));
            assert_eq!(event.integrity(), Integrity::Whole);
            built.borrow_mut().push(event.id());
        }
    }
}

fn build(
    mut node: impl Drive + 'static,
    rank: usize,
    built: Rc<RefCell<Vec<u64>>>,
    has_end: bool,
) -> Program {
    let share = [[0, 1, 4, 5], [2, 3, 6, 7]][rank];
    Box::new(move || {
        let progress =
            (0..100).map(|_| node.step()).find(|step| !matches!(step, Ok(Progress::Busy)))?;
        let is_done = match progress {
            Err(error) => return Some(Err(error.to_string())),
            Ok(progress) if has_end => matches!(progress, Progress::Finished),
            Ok(_) => built.borrow().len() >= share.len(),
        };
        is_done.then(|| Ok(assert_eq!(*built.borrow(), share)))
    })
}

pub fn node(transport: SimTransport, rank: usize, addresses: Vec<Address>) -> Program {
    let (config, built) =
        (config(addresses).run_id(3).checksums(true).events(EVENTS), Rc::default());
    let node = Node::new(transport, &config, rank, source, sink(Rc::clone(&built)));
    build(node.unwrap(), rank, built, true)
}

pub fn lseb_node(transport: SimTransport, rank: usize, addresses: Vec<Address>) -> Program {
    let built = Rc::default();
    let node = LsebNode::new(transport, &config(addresses), rank, source, sink(Rc::clone(&built)));
    build(node.unwrap(), rank, built, false)
}
