//! One simulated run, as a test sees it.

use std::future::poll_fn;
use std::panic::Location;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, io};

use evfab_api::Time;
use evfab_api::provider::{Sleep, Sleeper};

use crate::runtime::Runtime;
use crate::sleeper::SimSleeper;
use crate::world::{MAX_NODES, World};
use crate::{Chaos, Fault, Network, Node, Plan, PlanError, Profile, Task};

/// Stops the tasks when the last [`Simulation`] handle goes.
struct Owner(Rc<Runtime>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// One run: nodes, a network, tasks and virtual time, all on the calling thread. Clones share it.
///
/// Time passes only while everything waits, so code itself takes none. Whichever call runs the
/// simulation panics, with a report of who waits for what, on a deadlock or a livelock.
#[derive(Clone)]
pub struct Simulation(Rc<Owner>);

impl Simulation {
    /// A simulation with the default [`Profile`]. The same seed gives the same run.
    ///
    /// # Examples
    ///
    /// ```
    /// let simulation = evfab::sim::Simulation::new(1);
    /// let hour = std::time::Duration::from_secs(3600);
    /// simulation.block_on(simulation.sleep(hour)); // takes no real time
    /// assert_eq!(simulation.now(), evfab::Time::ZERO + hour);
    /// ```
    pub fn new(seed: u64) -> Self {
        Self::with_profile(seed, Profile::default())
    }

    /// A simulation that behaves like `profile`.
    pub fn with_profile(seed: u64, profile: Profile) -> Self {
        Self(Rc::new(Owner(Rc::new(Runtime::new(World::new(seed, profile))))))
    }

    /// A simulation with the plan's seed (or 0), profile and faults, and no other faults:
    /// [`inject`](Self::inject) and [`unleash`](Self::unleash) do nothing in it.
    pub fn replay(plan: &Plan) -> Self {
        let simulation =
            Self::with_profile(plan.seed.unwrap_or(0), plan.profile.unwrap_or_default());
        simulation.apply(plan);
        simulation.world().script.replaying = true;
        simulation
    }

    pub(crate) fn runtime(&self) -> &Rc<Runtime> {
        &self.0.0
    }

    fn world(&self) -> std::cell::RefMut<'_, World> {
        self.runtime().world.borrow_mut()
    }

    /// The seed, from which your test can draw its own numbers.
    pub fn seed(&self) -> u64 {
        self.world().seed
    }

    /// The profile.
    pub fn profile(&self) -> Profile {
        self.world().profile
    }

    /// Changes the network for what is sent from now on.
    pub fn set_network(&self, network: Network) {
        self.world().network = network;
    }

    /// Makes `sim:rdm` do the worst that it may, and recover within a short run.
    pub(crate) fn make_harsh(&self) {
        self.world().rdm.is_harsh = true;
    }

    /// Reports a livelock if virtual time passes `limit`. There is none by default.
    pub fn set_time_limit(&self, limit: Duration) {
        self.runtime().time_limit.set(Time::ZERO + limit);
    }

    /// Sets how long, in real time, a deadlock waits for another thread to use a waker before it
    /// is reported. The default is one second. An executor that does not run the simulation, such
    /// as tokio, is reported after a tenth of this.
    pub fn set_patience(&self, patience: Duration) {
        self.runtime().patience.set(patience);
    }

    /// Adds a host with an IP address of its own. Other nodes can reach it by `name`.
    ///
    /// # Panics
    ///
    /// If `name` is taken or is no host name, or if there are 65,536 nodes already.
    ///
    /// # Examples
    ///
    /// ```
    /// let simulation = evfab::sim::Simulation::new(1);
    /// let builder = simulation.add_node("builder");
    /// assert_eq!(builder.address(7000).to_string(), "10.0.0.1:7000");
    /// ```
    #[track_caller]
    pub fn add_node(&self, name: &str) -> Node {
        let allowed = "letters, digits, '-', '_' and '.', and more than digits alone";
        assert!(crate::node::is_host_name(name), "{name:?} is no host name: use {allowed}");
        assert!(self.node(name).is_none(), "the simulation has a node {name:?} already");
        assert!(self.world().hosts.len() < MAX_NODES, "a simulation has at most {MAX_NODES} nodes");
        let host = self.world().add_host(name);
        Node::new(self.runtime(), host)
    }

    /// The node of this name.
    pub fn node(&self, name: &str) -> Option<Node> {
        let host = self.world().host_named(name)?;
        Some(Node::new(self.runtime(), host))
    }

    /// The virtual time, which starts at [`Time::ZERO`].
    pub fn now(&self) -> Time {
        self.world().now
    }

    /// A new sleeper that belongs to no transport, to build another executor on. Blocking on it
    /// runs the simulation until its waker is used or its time comes.
    pub fn clock(&self) -> Rc<dyn Sleeper> {
        Rc::new(SimSleeper::users_clock(self.runtime()))
    }

    /// Waits for `duration` of virtual time, counted from this call. Cancel safe.
    pub fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + use<> {
        let (clock, due) = (SimSleeper::clock(self.runtime()), self.now() + duration);
        poll_fn(move |cx| {
            if clock.now() >= due {
                return Poll::Ready(());
            }
            clock.arm(Sleep::until(due));
            clock.notify(cx.waker());
            clock.check_executor(cx.waker());
            Poll::Pending
        })
    }

    /// Runs a task that belongs to no node, and so survives crashes. See also [`Node::spawn`].
    #[track_caller]
    pub fn spawn<T: 'static>(&self, future: impl Future<Output = T> + 'static) -> Task<T> {
        let (task, future) = Task::wrap(self.runtime(), future);
        self.runtime().executor.add(future, None, Location::caller());
        task
    }

    /// Runs the simulation until `future` ends.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        let clock = SimSleeper::clock(self.runtime());
        let (mut future, waker) = (pin!(future), clock.waker());
        loop {
            let poll = || future.as_mut().poll(&mut Context::from_waker(&waker));
            let polled =
                self.runtime().span(None).in_scope(|| self.runtime().executor.nested(poll));
            if let Poll::Ready(output) = polled {
                return output;
            }
            clock.arm(Sleep::until(Time::NEVER));
            clock.block();
        }
    }

    /// Runs the simulation for `duration` of virtual time.
    pub fn run_for(&self, duration: Duration) {
        // The caller has had its turn, so what ran before was no livelock.
        self.world().idle_spins = 0;
        self.block_on(self.sleep(duration));
    }

    /// Drops every task. Dropping the last handle does so too, unless a task holds that handle.
    pub fn stop(&self) {
        self.runtime().stop();
    }

    /// Schedules a fault. Its node may be added later.
    pub fn inject(&self, fault: Fault) {
        let mut world = self.world();
        if !world.script.replaying {
            world.inject(fault, None);
        }
    }

    /// Schedules the faults of a plan, and ignores its seed and profile.
    pub fn apply(&self, plan: &Plan) {
        plan.faults.iter().for_each(|fault| self.inject(fault.clone()));
    }

    /// Draws faults from the seed, from now on, for the nodes that exist and those added later.
    pub fn unleash(&self, chaos: Chaos) {
        let mut world = self.world();
        if !world.script.replaying {
            world.unleash(chaos);
        }
    }

    /// Fails if a fault names a node that has not been added.
    pub fn check_faults(&self) -> Result<(), PlanError> {
        self.world().check_fault_names()
    }

    pub(crate) fn stray_fault(&self) -> Option<Fault> {
        self.world().stray_fault().map(|(fault, _)| fault.clone())
    }

    /// For the end of a test, after [`stop`](Self::stop).
    ///
    /// # Panics
    ///
    /// If a transport, buffer, pool or region still exists. The message names its node.
    #[track_caller]
    pub fn assert_no_leaks(&self) {
        let leaks = self.world().describe_leaks();
        assert!(leaks.is_empty(), "leak at the end of the run:{leaks}");
    }

    /// The seed, the profile and the faults that have struck: all that [`replay`](Self::replay)
    /// needs to run the same code in the same way.
    pub fn plan(&self) -> Plan {
        let world = self.world();
        Plan {
            seed: Some(world.seed),
            profile: Some(world.profile),
            faults: world.script.struck.clone(),
        }
    }

    /// A hash of every packet, queue entry, registration and fault so far, with its time.
    pub fn trace_hash(&self) -> u64 {
        self.world().hash
    }

    /// Starts to record a timeline. It keeps the first 1,048,576 entries.
    pub fn record_timeline(&self) {
        self.world().timeline.get_or_insert_default();
    }

    /// Writes what [`record_timeline`](Self::record_timeline) has recorded, as JSON for Perfetto.
    pub fn write_timeline(&self, out: impl io::Write) -> io::Result<()> {
        let world = self.world();
        let names: Vec<_> = world.hosts.iter().map(|host| &*host.name).collect();
        let timeline = world.timeline.as_ref();
        let timeline =
            timeline.ok_or_else(|| io::Error::other("record_timeline was not called"))?;
        timeline.write(&names, io::BufWriter::new(out))
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let world = self.world();
        write!(f, "Simulation({}, seed {}, at {:?})", world.profile, world.seed, world.now)
    }
}
