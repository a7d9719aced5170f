//! 1,000 runs in a row on the same links: 3 sources and 2 builders, as threads on loopback.
//!
//! `cargo bench --bench runs -- [PROVIDER]` prints the time that a stop takes, and the resident memory.

use std::error::Error;
use std::sync::{Barrier, Mutex, mpsc};
use std::time::{Duration, Instant};

use evfab_api::{Acceptor, Address, Transport};
use evfab_event_builder::{Account, Config, Control, Drive, Generator, Node, Phase, Role, Stats};
use evfab_libfabric::Options;

const RUNS: u64 = 1000;
const ROLES: [Role; 5] = [Role::Source, Role::Source, Role::Source, Role::Builder, Role::Builder];
const RUN_TIME: Duration = Duration::from_millis(5);

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

struct Site {
    provider: String,
    addresses: Mutex<Vec<Address>>,
    all_listen: Barrier,
}

fn be_node(site: &Site, controls: mpsc::Sender<Control>, ends: mpsc::Sender<Stats>) -> Outcome<()> {
    let transport = Options::new().provider(&site.provider).open()?;
    let acceptor = transport.listen(&"127.0.0.1:0".parse()?, 0)?;
    let addresses = || site.addresses.lock().expect("no thread panics with it");
    let rank = {
        let mut addresses = addresses();
        addresses.push(acceptor.local_addr().into());
        addresses.len() - 1
    };
    site.all_listen.wait();
    let config = Config::new(addresses().clone()).roles(ROLES).credits(4).checksums(true);
    let node = Node::with_acceptor(transport, acceptor, &config, rank, Generator::default(), drop)?;
    let mut node = node.keep_links();
    controls.send(node.control())?;
    while node.next_run()?.is_some() {
        node.run()?;
        ends.send(node.stats().clone())?;
    }
    Ok(())
}

fn resident_kib() -> Outcome<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).ok_or("no VmRSS")?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}

fn take_runs(controls: &[Control], ends: &mpsc::Receiver<Stats>) -> Outcome<()> {
    let (mut built, mut stops) = (0, Vec::with_capacity(RUNS as usize));
    for number in 1..=RUNS {
        let control = &controls[number as usize % controls.len()];
        control.start_run(number);
        while control.phase() != Phase::Running {
            std::thread::sleep(RUN_TIME / 10);
        }
        std::thread::sleep(RUN_TIME);
        let stopped = Instant::now();
        control.stop();
        let stats: Vec<_> = ends.iter().take(ROLES.len()).collect();
        stops.push(stopped.elapsed());
        let account = Account::of(&stats);
        let has_failed_link =
            stats.iter().flat_map(|node| &node.peers).any(|peer| peer.failures > 0);
        if !account.is_lossless() || has_failed_link {
            return Err(format!("run {number}: {account}").into());
        }
        built += account.built;
        if number % 100 == 0 {
            println!(
                "after {number} runs: {built} built, none lost, {} KiB resident",
                resident_kib()?
            );
        }
    }
    stops.sort_unstable();
    println!(
        "a stop takes {:?} at the median, and {:?} at most",
        stops[stops.len() / 2],
        stops[stops.len() - 1]
    );
    Ok(())
}

fn main() -> Outcome<()> {
    let provider = std::env::args().skip(1).find(|word| word != "--bench").unwrap_or("tcp".into());
    let site =
        Site { provider, addresses: Mutex::default(), all_listen: Barrier::new(ROLES.len()) };
    let site: &Site = Box::leak(Box::new(site));
    let ((new_control, controls), (new_end, ends)) = (mpsc::channel(), mpsc::channel());
    let nodes = ROLES.map(|_| {
        let (controls, ends) = (new_control.clone(), new_end.clone());
        std::thread::spawn(move || {
            if let Err(error) = be_node(site, controls, ends) {
                eprintln!("a node failed: {error}");
                std::process::exit(1);
            }
        })
    });
    let controls: Vec<_> = controls.iter().take(ROLES.len()).collect();
    take_runs(&controls, &ends)?;
    controls[0].close();
    nodes.into_iter().try_for_each(|node| node.join().map_err(|_| "a node panicked".into()))
}
