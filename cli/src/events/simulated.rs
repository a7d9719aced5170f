//! All nodes in the simulator.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

use evfab_api::{Time, Transport};
use evfab_cluster::{Failure, Interrupt, stderr};
use evfab_event_builder::{Config, Drive, Node, Sink};
use evfab_sim::{Plan, Profile, SimTransport, Simulation};
use futures_lite::future::yield_now;

use super::running_node::RunningNode;
use super::settings::{Pace, Settings};
use super::source::{AnySource, Positions};
use super::view::Dashboard;
use super::{Args, Outcome, preflight, sink};
use crate::failure;

const PORT: u16 = 7000;
/// Virtual time between two looks at the run.
const SLICE: Duration = Duration::from_millis(1);
/// The length of a run that was given none, in rounds of one block for each builder.
const SHORT_RUN: u64 = 100;

/// What the nodes' tasks share with the loop that watches them.
struct Run {
    settings: Settings,
    config: Config,
    dashboard: RefCell<Dashboard>,
    positions: Positions,
    began_at: Cell<Option<Time>>,
    running: Cell<usize>,
    wants_stop: Cell<bool>,
    failure: RefCell<Option<Failure>>,
}

/// The hosts of a run, with its plan applied.
pub(super) struct World {
    simulation: Simulation,
    hosts: Vec<evfab_sim::Node>,
    profile: Profile,
    plan: Plan,
}

impl World {
    pub(super) fn new(
        settings: &mut Settings,
        profile: Option<Profile>,
        args: &Args,
    ) -> Result<Self, Failure> {
        let plan = args.failures.plan.as_deref().map(Plan::load).transpose();
        let plan = plan.map_err(Failure::usage)?.unwrap_or_else(|| Plan::new([]));
        let seed = *settings.run.seed.get_or_insert(plan.seed().unwrap_or(0));
        let profile = profile.or(plan.profile()).unwrap_or_default();
        // In a simulation of its own, which leaves no trace in the run's.
        let trial = Simulation::with_profile(0, profile);
        let host = trial.add_node("trial");
        preflight::node(|_| Ok(host.open_with(&settings.transport_options())), settings, false)?;
        let simulation = Simulation::with_profile(seed, profile);
        let hosts =
            (0..settings.nodes).map(|rank| simulation.add_node(&format!("node{rank}"))).collect();
        simulation.apply(&plan);
        simulation.check_faults().map_err(Failure::usage)?;
        Ok(Self { simulation, hosts, profile, plan })
    }
}

pub(super) fn run(mut settings: Settings, world: World) -> Result<Outcome, Failure> {
    let World { simulation, hosts, profile, plan } = world;
    if settings.run.seconds.is_none() && settings.run.input.is_none() {
        let round = settings.builders().len() * settings.without_addresses().block_events;
        settings.run.events.get_or_insert(SHORT_RUN * round as u64);
    }
    let run = Rc::new(Run {
        config: settings.config(hosts.iter().map(|host| host.address(PORT)).collect()),
        dashboard: RefCell::new(Dashboard::new(profile, &settings, settings.nodes)),
        positions: Positions::in_this_process(settings.nodes)?,
        began_at: Cell::new(None),
        running: Cell::new(0),
        wants_stop: Cell::new(false),
        failure: RefCell::new(None),
        settings,
    });
    for (rank, host) in hosts.iter().enumerate() {
        let run = run.clone();
        let has_lived = Cell::new(false);
        host.boot(move |host| live(run.clone(), host, rank, has_lived.replace(true)));
    }
    let interrupt = Interrupt::watch(Waker::noop().clone())?;
    let longest_fault = plan.faults().iter().filter_map(|fault| fault.duration()).max();
    let mut all_down_since = None;
    loop {
        simulation.run_for(SLICE);
        run.wants_stop.set(run.wants_stop.get() || interrupt.has_come());
        run.dashboard.borrow_mut().refresh();
        all_down_since =
            (run.running.get() == 0).then(|| all_down_since.unwrap_or(simulation.now()));
        let Some(since) = all_down_since else { continue };
        if run.wants_stop.get() || run.failure.borrow().is_some() {
            break;
        }
        if simulation.now() > since + longest_fault.unwrap_or_default() {
            run.failure.replace(Some(Failure::run("every node has crashed, and none restarts")));
            break;
        }
    }
    let mut summary = run.dashboard.borrow().close();
    let (planned, struck) = (plan.faults().len(), simulation.plan().faults().len());
    if struck < planned {
        stderr::note(format_args!(
            "only {struck} of the plan's {planned} faults struck before the run ended"
        ));
    }
    summary.trace_hash = Some(format!("{:016x}", simulation.trace_hash()));
    Ok(Outcome { summary, failure: run.failure.take() })
}

async fn live(run: Rc<Run>, host: evfab_sim::Node, rank: usize, has_lived: bool) {
    let result = async { Running::start(&run, &host, rank, has_lived)?.run().await }.await;
    match result {
        // A node that restarts after this would wait for a run that is over.
        Ok(()) if run.settings.run.role(rank).is_source() => run.wants_stop.set(true),
        Ok(()) => {}
        Err(Failure::Run(problem)) => {
            run.failure.borrow_mut().get_or_insert(Failure::Run(format!("node{rank}: {problem}")));
        }
        Err(usage) => drop(run.failure.borrow_mut().get_or_insert(usage)),
    }
}

/// A node whose last report reaches the dashboard even when a crash drops its task.
struct Running<'a> {
    run: &'a Run,
    rank: usize,
    life: RunningNode<Node<SimTransport, AnySource, Box<dyn Sink>>>,
    has_ended: bool,
}

impl<'a> Running<'a> {
    fn start(
        run: &'a Run,
        host: &evfab_sim::Node,
        rank: usize,
        has_lived: bool,
    ) -> Result<Self, Failure> {
        let Run { settings, config, .. } = run;
        let transport = host.open_with(&settings.transport_options());
        let elapsed = run.began_at.get().map(|began_at| transport.now() - began_at);
        let source = AnySource::new(
            &transport,
            settings,
            rank,
            Some(run.positions.clone()),
            Pace::Simulated,
        )?;
        let resumed = has_lived.then(|| Settings { resumes: true, ..settings.clone() });
        let sink = sink::new(resumed.as_ref().unwrap_or(settings), rank, Pace::Simulated)?;
        let mut node =
            Node::new(transport, config, rank, source, sink).map_err(failure::of_node)?;
        node.start_run(settings.run_number()).map_err(failure::of_node)?;
        let life = RunningNode::new(node, settings, elapsed);
        run.running.set(run.running.get() + 1);
        Ok(Self { run, rank, life, has_ended: false })
    }

    async fn run(mut self) -> Result<(), Failure> {
        loop {
            let now = self.life.node.transport().now();
            let end = self.life.stop_if_due(self.run.wants_stop.get(), now);
            self.run.dashboard.borrow_mut().current[self.rank] = self.life.report();
            let result = self.life.node.run_until(end.min(now + SLICE)).await;
            self.has_ended = !matches!(result, Ok(false));
            if result.map_err(failure::of_node)? {
                return Ok(());
            }
            if self.run.settings.nodes == 1 {
                // With no peer to wait for, it might never let the loop that watches it run.
                yield_now().await;
            }
        }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.run.began_at.set(self.run.began_at.get().or(self.life.node.joined_at()));
        let mut dashboard = self.run.dashboard.borrow_mut();
        dashboard.current[self.rank] = self.life.report();
        if !self.has_ended {
            dashboard.on_death(self.rank);
        }
        self.run.running.set(self.run.running.get() - 1);
    }
}
