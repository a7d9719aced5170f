//! Simulated nodes whose sources and sinks write to a [`Record`].

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use evfab_api::Transport;
use evfab_event_builder::{Config, Control, Drive, Error, Node, Role, Sink, Source, Stats};
use evfab_sim::{Profile, SimTransport, Simulation, Task};
use rand::Rng;

pub use crate::detector::Habits;
use crate::detector::{TestSink, TestSource};
use crate::record::Record;
use crate::{micros, millis};

pub const PROFILES: [&str; 4] = ["sim", "sim:tcp", "sim:verbs", "sim:rdm"];

/// One that the seed picks, unless `EVFAB_PROFILE` names one.
pub fn any_profile(random: &mut impl Rng) -> String {
    let drawn = PROFILES[random.random_range(0..PROFILES.len())];
    std::env::var("EVFAB_PROFILE").unwrap_or(drawn.into())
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
    /// Of each rank's latest life.
    controls: RefCell<BTreeMap<usize, Control>>,
    /// No node restarts any more.
    is_ending: Cell<bool>,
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
        let mut cluster = Self::with_defaults(seed, profile, nodes);
        cluster.config = cluster
            .config
            .block_events(3)
            .max_fragment_size(48)
            .credits(3)
            .checksums(true)
            .liveness(millis(2))
            .deadline(millis(3));
        cluster
    }

    pub fn with_defaults(seed: u64, profile: &str, nodes: usize) -> Self {
        let simulation = Simulation::with_profile(seed, profile.parse::<Profile>().unwrap());
        let hosts: Vec<_> =
            (0..nodes).map(|rank| simulation.add_node(&format!("n{rank}"))).collect();
        if profile == "sim:rdm" {
            // So that the larger blocks are tagged messages.
            hosts.iter().for_each(|host| host.set_mtu(256));
        }
        let config = Config::new(hosts.iter().map(|host| host.address(7000)).collect());
        Self { simulation, hosts, config, shared: Rc::default() }
    }

    /// The first ranks only read out, and the others only build.
    pub fn with_sources(self, sources: usize) -> Self {
        let role = |rank| if rank < sources { Role::Source } else { Role::Builder };
        let roles: Vec<_> = (0..self.hosts.len()).map(role).collect();
        self.with(|config| config.roles(roles))
    }

    pub fn with(self, change: impl FnOnce(Config) -> Config) -> Self {
        Self { config: change(self.config), ..self }
    }

    pub fn start(&self, habits: &Habits) {
        self.start_each(|_| habits.clone());
    }

    pub fn start_each(&self, mut habits: impl FnMut(usize) -> Habits) {
        (0..self.hosts.len()).for_each(|rank| self.start_node(rank, &habits(rank)));
    }

    pub fn start_node(&self, rank: usize, habits: &Habits) {
        let (config, habits, shared) = (self.config.clone(), habits.clone(), self.shared.clone());
        shared.record.borrow_mut().config = Some(config.clone());
        self.hosts[rank]
            .boot(move |host| live(host, rank, config.clone(), habits.clone(), shared.clone()));
    }

    /// Runs a node with a source and a sink of the test's own, which the record does not see.
    pub fn spawn<S: Source + 'static>(
        &self,
        rank: usize,
        source: impl FnOnce(&SimTransport) -> S,
        sink: impl Sink + 'static,
    ) -> Task<(Result<(), Error>, Stats)> {
        let transport = self.hosts[rank].open();
        let source = source(&transport);
        let mut node = Node::new(transport, &self.config, rank, source, sink).unwrap();
        self.shared.controls.borrow_mut().insert(rank, node.control());
        self.hosts[rank].spawn(async move { (node.run_async().await, node.stats().clone()) })
    }

    pub fn control(&self, rank: usize) -> Control {
        self.shared.controls.borrow()[&rank].clone()
    }

    /// Stops the run from rank 0, and waits for all nodes to end.
    pub fn stop(&self) -> Ref<'_, Record> {
        self.control(0).stop();
        self.wait()
    }

    /// For a run in which any node may be dead or cut off.
    pub fn order_all(&self, order: impl Fn(&Control)) {
        self.shared.is_ending.set(true);
        self.shared.controls.borrow().values().for_each(order);
    }

    pub fn wait(&self) -> Ref<'_, Record> {
        self.time_to_end(millis(2000));
        self.record()
    }

    /// Waits for all nodes to end, and returns how long that took.
    #[track_caller]
    pub fn time_to_end(&self, limit: Duration) -> Duration {
        let start = self.simulation.now();
        loop {
            let waited = self.simulation.now() - start;
            self.simulation.run_for(micros(100).max(waited / 20));
            if self.shared.running.get() == 0 {
                return self.simulation.now() - start;
            }
            let phases =
                || self.shared.controls.borrow().values().map(Control::phase).collect::<Vec<_>>();
            assert!(waited < limit, "not all nodes have ended: {:?}", phases());
        }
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
    if shared.is_ending.get() {
        return;
    }
    // An injected fault may spoil a registration.
    let start = |_| {
        let (transport, record, habits) = (host.open(), shared.record.clone(), habits.clone());
        let now = transport.now();
        let source = TestSource { rank, habits: habits.clone(), born: now, record: record.clone() };
        let sink = TestSink { rank, habits, now, busy_until: now, record };
        Node::new(transport, &config, rank, source, sink).ok()
    };
    let mut life = Life((0..10).find_map(start).expect("the node does not start"), shared.clone());
    shared.running.set(shared.running.get() + 1);
    shared.controls.borrow_mut().insert(rank, life.0.control());
    if let Err(error) = life.0.run_async().await {
        shared.record.borrow_mut().errors.push(format!("{rank}: {error}"));
    }
}
