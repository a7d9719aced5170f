use std::time::Duration;

use evfab::Time;
use evfab::event_builder::{Packer, Source, Supply};

const TRACKER: usize = 0;
const MUONS: usize = 2;
const TRIGGER_PERIOD_NS: u64 = 10_000;

#[derive(Default)]
struct Subdetector {
    started: Option<Time>,
}

impl Source for Subdetector {
    fn fill(&mut self, packer: &mut Packer) -> Supply {
        let started = *self.started.get_or_insert(packer.now());
        while !packer.is_full() {
            let id = packer.next_event();
            let trigger = started + Duration::from_nanos(id * TRIGGER_PERIOD_NS);
            if packer.now() < trigger {
                return Supply::At(trigger);
            }
            let payload = match packer.rank() {
                _ if id % 7 == 6 => None,
                MUONS if !id.is_multiple_of(10) => None,
                TRACKER => Some(id.to_le_bytes().repeat(100)),
                _ => Some(id.to_le_bytes().to_vec()),
            };
            match payload.map(|payload| packer.push(&payload)) {
                None => packer.skip_to(id + 1),
                Some(Err(error)) => return packer.fail(error),
                Some(Ok(())) => {}
            }
        }
        Supply::More
    }
}

use evfab::event_builder::{Block, Integrity};

fn analyse(block: Block) {
    for event in block.events() {
        for fragment in event.fragments() {
            assert_eq!(fragment.payload[..8], event.id().to_le_bytes());
        }
        if event.integrity() != Integrity::Whole {
            println!("event {} lacks {:?}", event.id(), event.missing().collect::<Vec<_>>());
        }
    }
}

use evfab::Address;
use evfab::event_builder::Config;

fn config(addresses: &[Address]) -> Config {
    Config::with_roles(addresses[..3].to_vec(), addresses[3..].to_vec())
        .block_events(100)
        .max_fragment_size(32)
        .fragment_size(TRACKER, 824)
        .sparse(MUONS)
        .checksums(true)
}

use evfab::event_builder::{Account, Drive, Node};
use evfab::sim::{Fault, FaultKind, Simulation};

fn simulate(fault: Option<Fault>) -> Account {
    let simulation = Simulation::new(1);
    let names = ["tracker", "calorimeter", "muons", "builder0", "builder1"];
    let hosts = names.map(|name| simulation.add_node(name));
    let config = config(&hosts.each_ref().map(|host| host.address(7000))).events(7000);
    fault.into_iter().for_each(|fault| simulation.inject(fault));
    let tasks = [0, 1, 2, 3, 4].map(|rank| {
        let source = Subdetector::default();
        let mut node = Node::new(hosts[rank].open(), &config, rank, source, analyse).unwrap();
        let control = node.control();
        (hosts[rank].spawn(async move { node.run_async().await.unwrap() }), control)
    });
    // A node that crashes never returns, but its control still has its last counts.
    Account::of(&tasks.map(|(task, control)| {
        simulation.block_on(task);
        control.stats()
    }))
}

fn test_in_the_simulator() {
    let account = simulate(None);
    assert!(account.is_lossless() && account.built == 6000);

    let crash = Fault::new(FaultKind::PowerLoss, "builder0").at(Duration::from_millis(20));
    let account = simulate(Some(crash));
    println!("{account}");
    assert!(!account.is_lossless() && account.built > 5000 && account.total == 6000);
}

use std::sync::{Barrier, Mutex, mpsc};

use evfab::event_builder::{Control, Stats};
use evfab::libfabric::Options;
use evfab::prelude::*;

/// `report` gets the node's control at the start, and its counts after each run.
fn be_a_host(addresses: &Mutex<Vec<Address>>, all_listen: &Barrier, report: &Reports) {
    let transport = Options::new().provider("tcp").open().unwrap();
    let acceptor = transport.listen(&"127.0.0.1:0".parse().unwrap(), 0).unwrap();
    let rank = {
        let mut addresses = addresses.lock().unwrap();
        addresses.push(acceptor.local_addr().into());
        addresses.len() - 1
    };
    all_listen.wait();
    // A busy test machine must not pass for a dead node.
    let long = Duration::from_secs(30);
    let config = config(&addresses.lock().unwrap()).liveness(long).deadline(long);
    let source = Subdetector::default();
    let node = Node::with_acceptor(transport, acceptor, &config, rank, source, analyse);
    let mut node = node.unwrap().keep_links();
    report.controls.send(node.control()).unwrap();
    while node.next_run().unwrap().is_some() {
        node.run().unwrap();
        report.stats.send(node.stats().clone()).unwrap();
        *node.source_mut() = Subdetector::default();
    }
}

struct Reports {
    controls: mpsc::Sender<Control>,
    stats: mpsc::Sender<Stats>,
}

fn run_on_tcp() {
    let ((controls, new_controls), (stats, new_stats)) = (mpsc::channel(), mpsc::channel());
    let (addresses, all_listen, report) = (Mutex::default(), Barrier::new(5), Reports { controls, stats });
    std::thread::scope(|scope| {
        (0..5).for_each(|_| drop(scope.spawn(|| be_a_host(&addresses, &all_listen, &report))));
        let control = new_controls.recv().unwrap();
        for run_number in [101, 102] {
            control.start_run(run_number);
            let is_busy = |stats: Stats| {
                stats.run_number == run_number && stats.fragments_read + stats.events_built >= 500
            };
            while !is_busy(control.stats()) {
                std::thread::sleep(Duration::from_millis(1));
            }
            control.stop();
            let account = Account::of(&new_stats.iter().take(5).collect::<Vec<_>>());
            println!("run {run_number}: {account}");
            assert!(account.lost == 0 && account.built > 0);
        }
        control.close();
    });
}
