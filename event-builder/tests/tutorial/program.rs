use std::time::Duration;

use evfab::event_builder::{Packer, Source, Supply};
use evfab::Time;

#[derive(Default)]
struct Calorimeter {
    next_trigger: Time,
}

impl Source for Calorimeter {
    fn fill(&mut self, packer: &mut Packer) -> Supply {
        while !packer.is_full() {
            if packer.now() < self.next_trigger {
                return Supply::At(self.next_trigger);
            }
            self.next_trigger = packer.now() + Duration::from_micros(10);
            let energy = packer.next_event() * packer.rank() as u64;
            packer.push(&energy.to_le_bytes()).expect("8 bytes fit a fragment");
        }
        Supply::More
    }
}

use evfab::event_builder::{Block, Integrity};

fn analyse(block: Block) {
    for event in block.events() {
        if event.integrity() == Integrity::Whole {
            let energies = event.fragments().map(|part| u64::from_le_bytes(part.payload.try_into().unwrap()));
            assert_eq!(energies.sum::<u64>(), 3 * event.id());
        } else {
            assert_eq!(event.missing().collect::<Vec<_>>(), [2]);
        }
    }
}

use evfab::event_builder::Config;
use evfab::Address;

fn config(addresses: Vec<Address>) -> Config {
    Config::new(addresses).block_events(100).max_fragment_size(32).checksums(true).events(5000)
}

use evfab::event_builder::{Drive, Node, Stats};
use evfab::sim::{Fault, Simulation};

/// The counts of the nodes that reach the end.
fn simulate(fault: Option<Fault>) -> Vec<Stats> {
    let simulation = Simulation::new(1);
    let hosts = ["a", "b", "c"].map(|name| simulation.add_node(name));
    let config = config(hosts.iter().map(|host| host.address(7000)).collect());
    fault.into_iter().for_each(|fault| simulation.inject(fault));
    let tasks = [0, 1, 2].map(|rank| {
        let source = Calorimeter::default();
        let mut node = Node::new(hosts[rank].open(), &config, rank, source, analyse).unwrap();
        hosts[rank].spawn(async move {
            node.run_async().await.unwrap();
            node.stats().clone()
        })
    });
    tasks.into_iter().filter_map(|task| simulation.block_on(task)).collect()
}

use evfab::event_builder::Account;
use evfab::sim::FaultKind;

fn test_in_the_simulator() {
    assert_eq!(Account::of(&simulate(None)).built, 5000);

    let crash = Fault::new(FaultKind::Crash, "c").at(Duration::from_millis(20));
    let account = Account::of(&simulate(Some(crash)));
    assert!(account.built > 1000 && account.incomplete > 2500 && account.lost < 1000);
}

use std::sync::{Barrier, Mutex};

use evfab::libfabric::Options;
use evfab::prelude::*;

fn run_on_tcp() {
    let (addresses, all_listen) = (Mutex::new(Vec::new()), Barrier::new(3));
    let host = || {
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
        let config = config(addresses.lock().unwrap().clone()).liveness(long).deadline(long);
        let source = Calorimeter::default();
        let mut node = Node::with_acceptor(transport, acceptor, &config, rank, source, analyse).unwrap();
        node.run().unwrap();
        node.stats().clone()
    };
    let stats = std::thread::scope(|scope| {
        [scope.spawn(host), scope.spawn(host), scope.spawn(host)].map(|thread| thread.join().unwrap())
    });
    assert_eq!(Account::of(&stats).built, 5000);
}
