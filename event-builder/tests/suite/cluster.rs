//! Simulated nodes whose sources and sinks write to a [`Record`].

use std::cell::{Cell, Ref, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

use evfab_api::{Time, Transport};
use evfab_event_builder::{Block, Config, Drive, Node, Packer, Sink, Source, Supply};
use evfab_sim::{Profile, SimTransport, Simulation};

use crate::record::{Record, payload};
use crate::{micros, millis};

pub const PROFILES: [&str; 3] = ["sim", "sim:tcp", "sim:verbs"];

/// How one node's source and sink behave.
#[derive(Clone, Default)]
pub struct Habits {
    /// Event k happens at k times this, and a restarted source has only later ones. Without it,
    /// the source gives any event that it is asked for, even again.
    pub trigger_period: Option<Duration>,
    /// The source supplies nothing in this time.
    pub dry: Range<Time>,
    /// The sink's time for each block.
    pub sink_time: Duration,
}

struct TestSource {
    habits: Habits,
    born: Time,
    record: Rc<RefCell<Record>>,
}

impl Source for TestSource {
    fn can_replay(&self) -> bool {
        self.habits.trigger_period.is_none()
    }
    fn fill(&mut self, packer: &mut Packer) -> Supply {
        if self.habits.dry.contains(&packer.now()) {
            return Supply::At(self.habits.dry.end);
        }
        while !packer.is_full() {
            let event = packer.next_event();
            if let Some(period) = self.habits.trigger_period.map(|period| period.as_nanos() as u64)
            {
                if self.born > Time::ZERO && event * period <= self.born.as_nanos() {
                    return Supply::JumpTo(self.born.as_nanos() / period + 1);
                }
                if event * period > packer.now().as_nanos() {
                    return Supply::At(Time::from_nanos((event + packer.wanted() - 1) * period));
                }
            }
            packer.push(&payload(event, packer.rank())).unwrap();
            let record = &mut *self.record.borrow_mut();
            record.supplied_twice += usize::from(!record.supplied.insert((event, packer.rank())));
        }
        Supply::More
    }
}

struct TestSink {
    rank: usize,
    nodes: usize,
    time_per_block: Duration,
    now: Time,
    busy_until: Time,
    record: Rc<RefCell<Record>>,
}

impl Sink for TestSink {
    fn take(&mut self, block: Block) {
        assert!(self.now >= self.busy_until, "the sink was not ready");
        self.busy_until = self.now + self.time_per_block;
        self.record.borrow_mut().deliver(&block, self.rank, self.nodes, self.now);
    }

    fn ready_at(&mut self, now: Time, _: &Waker) -> Time {
        self.now = now;
        self.busy_until
    }
}

/// Notes a node's last counts, however its task ends.
struct Life(Node<SimTransport, TestSource, TestSink>, Rc<Shared>);

impl Drop for Life {
    fn drop(&mut self) {
        self.1.record.borrow_mut().lives.push(self.0.stats().clone());
        self.1.running.set(self.1.running.get() - 1);
    }
}

#[derive(Default)]
struct Shared {
    record: Rc<RefCell<Record>>,
    running: Cell<usize>,
    /// Only rank 0 is told.
    wants_stop: Cell<bool>,
}

pub struct Cluster {
    pub simulation: Simulation,
    pub hosts: Vec<evfab_sim::Node>,
    pub config: Config,
    shared: Rc<Shared>,
}

impl Cluster {
    /// Small blocks and short times. The nodes are named `n0`, `n1` and so on.
    pub fn new(seed: u64, profile: &str, nodes: usize) -> Self {
        let simulation = Simulation::with_profile(seed, profile.parse::<Profile>().unwrap());
        let hosts: Vec<_> =
            (0..nodes).map(|rank| simulation.add_node(&format!("n{rank}"))).collect();
        let config = Config::new(hosts.iter().map(|host| host.address(7000)).collect())
            .block_events(3)
            .max_fragment_size(48)
            .credits(3)
            .checksums(true)
            .liveness(millis(2))
            .deadline(millis(3));
        Self { simulation, hosts, config, shared: Rc::default() }
    }

    pub fn start(&self, habits: &Habits) {
        (0..self.hosts.len()).for_each(|rank| self.start_node(rank, habits));
    }

    pub fn start_node(&self, rank: usize, habits: &Habits) {
        let (config, habits, shared) = (self.config.clone(), habits.clone(), self.shared.clone());
        self.hosts[rank]
            .boot(move |host| live(host, rank, config.clone(), habits.clone(), shared.clone()));
    }

    /// Stops the run from rank 0, and waits for all nodes to end.
    pub fn stop(&self) -> Ref<'_, Record> {
        self.shared.wants_stop.set(true);
        self.wait()
    }

    pub fn wait(&self) -> Ref<'_, Record> {
        for _ in 0..2000 {
            self.simulation.run_for(millis(1));
            if self.shared.running.get() == 0 {
                return self.record();
            }
        }
        panic!("{} nodes have not ended", self.shared.running.get());
    }

    pub fn record(&self) -> Ref<'_, Record> {
        self.shared.record.borrow()
    }
}

async fn live(
    host: evfab_sim::Node,
    rank: usize,
    config: Config,
    habits: Habits,
    shared: Rc<Shared>,
) {
    // An injected fault may spoil a registration.
    let start = |_| {
        let (transport, record) = (host.open(), shared.record.clone());
        let (now, nodes) = (transport.now(), config.addresses.len());
        let source = TestSource { habits: habits.clone(), born: now, record: record.clone() };
        let time_per_block = habits.sink_time;
        let sink = TestSink { rank, nodes, time_per_block, now, busy_until: now, record };
        Node::new(transport, &config, rank, source, sink).ok()
    };
    let mut life = Life((0..10).find_map(start).expect("the node does not start"), shared.clone());
    shared.running.set(shared.running.get() + 1);
    loop {
        let until = if rank == 0 { life.0.transport().now() + micros(500) } else { Time::NEVER };
        match life.0.run_until(until).await {
            Ok(true) => return,
            Ok(false) if shared.wants_stop.get() => life.0.stop(),
            Ok(false) => {}
            Err(error) => {
                return shared.record.borrow_mut().errors.push(format!("{rank}: {error}"));
            }
        }
    }
}
