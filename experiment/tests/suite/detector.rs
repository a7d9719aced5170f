//! An awkward little detector whose every event is known, and nodes that run it.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use evfab_event_builder::{
    Account, Config, Drive, Error, Integrity, Node, PackError, Packer, Sink, Source, Stats, Supply,
    Unused,
};
use evfab_experiment::StoredBlock;
use evfab_libfabric::{LibfabricTransport, Options};
use evfab_sim::Simulation;

pub const SOURCES: usize = 3;
pub const FIRST_ID: u64 = 1 << 40;
pub const RUN: u64 = 41;

/// Its id, its integrity, its fragments, and the sources that it lacks.
pub type Event = (u64, Integrity, Vec<(usize, Vec<u8>)>, Vec<usize>);

/// Every seventh id is no event. Source 1 ends early, and source 2 is sparse. Some payloads are empty.
pub fn payload(source: usize, id: u64, ids: u64) -> Option<Vec<u8>> {
    let at = id - FIRST_ID;
    let has_it = at % 7 != 3 && [true, at < ids - ids / 5, at.is_multiple_of(5)][source];
    has_it.then(|| {
        (0..(at * 3 + source as u64) % 23).map(|byte| (byte + at) as u8 ^ source as u8).collect()
    })
}

pub fn events(ids: u64) -> Vec<Event> {
    let event = |id| {
        let fragments: Vec<_> =
            (0..SOURCES).filter_map(|source| Some((source, payload(source, id, ids)?))).collect();
        let missing: Vec<_> = payload(1, id, ids).is_none().then_some(1).into_iter().collect();
        let integrity = if missing.is_empty() { Integrity::Whole } else { Integrity::Incomplete };
        (!fragments.is_empty()).then_some((id, integrity, fragments, missing))
    };
    (FIRST_ID..FIRST_ID + ids).filter_map(event).collect()
}

pub fn events_of(block: &StoredBlock) -> Vec<Event> {
    let events: Vec<_> = block
        .events()
        .map(|event| {
            let fragments =
                event.fragments().map(|fragment| (fragment.source, fragment.payload.to_vec()));
            (event.id(), event.integrity(), fragments.collect(), event.missing().collect())
        })
        .collect();
    assert_eq!(events.len(), block.event_count());
    events
}

pub fn source(rank: usize, ids: u64) -> Box<dyn Source> {
    let mut next = FIRST_ID;
    Box::new(move |packer: &mut Packer| {
        while next < FIRST_ID + ids {
            match payload(rank, next, ids).map(|payload| packer.push_at(next, &payload)) {
                Some(Err(PackError::Full)) => return Supply::More,
                pushed => pushed.unwrap_or(Ok(())).unwrap(),
            }
            next += 1;
        }
        Supply::End
    })
}

/// Its addresses are still to be set.
pub fn plain_config(sources: usize, builders: usize) -> Config {
    let nowhere = |count| vec![SocketAddr::from(([127, 0, 0, 1], 0)).into(); count];
    Config::with_roles(nowhere(sources), nowhere(builders))
}

pub fn config(builders: usize) -> Config {
    plain_config(SOURCES, builders)
        .first_id(FIRST_ID)
        .block_events(11)
        .max_fragment_size(48)
        .sparse(2)
}

pub struct Outcome {
    pub account: Account,
    pub errors: Vec<Error>,
    pub trace: u64,
}

pub fn simulate(
    mut config: Config,
    mut source: impl FnMut(usize, &evfab_sim::SimTransport) -> Box<dyn Source>,
    mut sink: impl FnMut(&Config, usize) -> Box<dyn Sink>,
) -> Outcome {
    let simulation = Simulation::new(1);
    let hosts: Vec<_> =
        (0..config.addresses.len()).map(|rank| simulation.add_node(&format!("n{rank}"))).collect();
    config.addresses = hosts.iter().map(|host| host.address(7000)).collect();
    let ended = Rc::new(RefCell::new(Vec::<(Result<(), Error>, Stats)>::new()));
    for (rank, host) in hosts.iter().enumerate() {
        let (transport, role, ended) = (host.open(), config.role(rank), ended.clone());
        let source = if role.is_source() { source(rank, &transport) } else { Box::new(Unused) };
        let sink = if role.is_builder() { sink(&config, rank) } else { Box::new(Unused) };
        let mut node = Node::new(transport, &config, rank, source, sink).unwrap();
        node.start_run(RUN).unwrap();
        host.spawn(async move {
            let result = node.run_async().await;
            ended.borrow_mut().push((result, node.stats().clone()));
        });
    }
    simulation.run_for(Duration::from_secs(100));
    let ended = ended.take();
    assert_eq!(ended.len(), hosts.len());
    Outcome {
        account: Account::of(ended.iter().map(|(_, stats)| stats)),
        errors: ended.into_iter().filter_map(|(result, _)| result.err()).collect(),
        trace: simulation.trace_hash(),
    }
}

/// For a node that reads out and builds alone, in real time.
pub fn on_tcp() -> Option<(LibfabricTransport, Config)> {
    let transport =
        Options::new().library(evfab_test_support::library()?).provider("tcp").open().unwrap();
    Some((transport, Config::new(vec![SocketAddr::from(([127, 0, 0, 1], 0)).into()])))
}
