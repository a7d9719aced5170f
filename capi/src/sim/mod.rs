//! The simulator: nodes, their programs, and running them.

pub mod faults;
pub(crate) mod program;
pub mod sweep;

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_void};
use std::fs::File;
use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use ::evfab_sim::{Network, Node, Plan, Profile, Simulation, catch_quietly};
use evfab_api::Address;

use self::program::{Function, Program, Task};
use crate::boundary::{self, Lent, Thread, create, duration, given, guard, need, value};
use crate::error::{EVFAB_SYSTEM, EVFAB_TEST_FAILED, Result, evfab_error, evfab_status, invalid};

/// Records a timeline, for evfab_sim_write_timeline.
pub const EVFAB_SIM_TIMELINE: u64 = 1;

/// The program starts afresh whenever its node restarts, until it has returned. So a run waits for that restart,
/// and is a deadlock if none comes.
pub const EVFAB_PROGRAM_RESTARTS: u64 = 1;
/// evfab_sim_run does not wait for the program, as for a server that never ends.
pub const EVFAB_PROGRAM_BACKGROUND: u64 = 2;

const TIME_LIMIT: Duration = Duration::from_secs(600);

/// How to make a simulation.
#[repr(C)]
#[derive(Debug, Default)]
pub struct evfab_sim_options {
    /// Set by EVFAB_INIT.
    pub struct_size: usize,
    /// The same seed gives the same run.
    pub seed: u64,
    /// Whose quirks it has: "sim", the harshest and the default, "sim:verbs", "sim:tcp" or "sim:rdm".
    pub profile: *const c_char,
    /// The path of a fault plan to replay. Its seed, its profile and its faults then count, and no others.
    pub replay: *const c_char,
    /// The virtual time after which the run counts as a livelock. Default 10 minutes.
    pub time_limit_ns: u64,
    /// EVFAB_SIM_ flags.
    pub flags: u64,
}

/// The simulated network: one switch, and a link to each node.
#[repr(C)]
#[derive(Debug, Default)]
pub struct evfab_network {
    /// Set by EVFAB_INIT.
    pub struct_size: usize,
    /// The one-way delay. Default 2 µs.
    pub latency_ns: u64,
    /// The most that the seed adds to that. Default 0.5 µs.
    pub jitter_ns: u64,
    /// The rate of each link. Default 100 Gbit/s.
    pub bits_per_second: u64,
}

/// What runs on a simulated node, as a process would. It uses evfab as it does on a cluster: evfab_open gives
/// it a transport on its node. Any result but EVFAB_OK fails the simulation.
///
/// It has a thread, but only one program runs at a time. The others, and virtual time, go on only while it
/// polls in vain, waits, sleeps or runs a node. So it must never wait for another program in any other way.
///
/// When its node crashes, those calls give EVFAB_KILLED. It must then free what it has and return, with any result.
pub type evfab_program = Option<unsafe extern "C-unwind" fn(user: *mut c_void) -> evfab_status>;

/// What a simulation's programs share.
pub(crate) struct World {
    simulation: Simulation,
    /// Programs that a run waits for.
    unfinished: Cell<usize>,
    failure: RefCell<Option<String>>,
    runner: Cell<Option<Waker>>,
}

impl World {
    fn fail(&self, node: &Node, why: &str) {
        let describe =
            || format!("a program on {} failed at {:?}: {why}", node.name(), self.simulation.now());
        self.failure.borrow_mut().get_or_insert_with(describe);
        self.wake_runner();
    }

    fn wake_runner(&self) {
        self.runner.take().into_iter().for_each(Waker::wake);
    }

    /// Runs until `end` does, or a program fails. The simulator panics on a deadlock or a livelock.
    fn run(&self, end: impl Future<Output = ()>) -> Result<()> {
        self.simulation.check_faults().map_err(invalid)?;
        let failed = poll_fn(|cx| {
            self.runner.set(Some(cx.waker().clone()));
            if self.failure.borrow().is_some() { Poll::Ready(()) } else { Poll::Pending }
        });
        let run = || self.simulation.block_on(futures_lite::future::or(failed, end));
        if let Err(report) = catch_quietly(run) {
            self.failure.borrow_mut().get_or_insert_with(|| with_programs_for_tasks(&report));
        }
        self.verdict()
    }

    fn verdict(&self) -> Result<()> {
        self.failure
            .borrow()
            .as_ref()
            .map_or(Ok(()), |why| Err(evfab_error::new(EVFAB_TEST_FAILED, why)))
    }
}

/// The simulator names a task by its place in evfab's source, which tells C nothing.
fn with_programs_for_tasks(report: &str) -> String {
    let reword = |line: &str| match line.split_once("the task from ") {
        Some((node, _)) => format!("{node}a program has not returned"),
        None => line.to_owned(),
    };
    report.lines().map(reword).collect::<Vec<_>>().join("\n")
}

/// Counts a program as unfinished while it, or a later life of it, may still return.
struct Unfinished(Rc<World>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.unfinished.update(|count| count - 1);
        self.0.wake_runner();
    }
}

/// A simulated cluster. It belongs to the thread that made it, and its programs may use it too, except to run,
/// stop or free it. It tests behaviour; its times are not measurements.
#[derive(derive_more::Debug)]
#[debug("{:?}", self.world.simulation)]
pub struct evfab_sim {
    thread: Thread,
    world: Rc<World>,
    plan: Lent,
    is_lent_by_sweep: bool,
}

impl evfab_sim {
    fn new(simulation: Simulation, is_lent_by_sweep: bool) -> Self {
        let (unfinished, failure, runner, plan) = Default::default();
        let world = Rc::new(World { simulation, unfinished, failure, runner });
        Self { thread: Thread::current(), world, plan, is_lent_by_sweep }
    }

    /// For its own thread or one of its programs.
    fn here(sim: Option<&Self>) -> Result<&Self> {
        let sim = need(sim, "sim")?;
        let is_inside =
            Program::current().is_some_and(|program| Rc::ptr_eq(&program.world, &sim.world));
        if is_inside { Ok(sim) } else { sim.thread.check().map(|()| sim) }
    }

    fn outside(sim: Option<&Self>) -> Result<&Rc<World>> {
        let sim = Self::here(sim)?;
        sim.thread
            .check()
            .map_err(|_| invalid("a program cannot run, stop or free its simulation"))?;
        Ok(&sim.world)
    }

    fn simulation(sim: Option<&Self>) -> Result<&Simulation> {
        Ok(&Self::here(sim)?.world.simulation)
    }

    /// # Safety
    ///
    /// The header's terms.
    unsafe fn node(sim: Option<&Self>, name: *const c_char) -> Result<Node> {
        // SAFETY: the caller's promise.
        let name = unsafe { boundary::text(name, "node") }?;
        let unknown = || {
            invalid(format!("the simulation has no node {name:?}"))
                .advise("Add it with evfab_sim_add_node")
        };
        Self::simulation(sim)?.node(name).ok_or_else(unknown)
    }
}

/// # Safety
///
/// The header's terms.
unsafe fn read_profile(profile: *const c_char) -> Result<Option<Profile>> {
    // SAFETY: the caller's promise.
    unsafe { boundary::optional_text(profile, "profile") }?
        .map(str::parse)
        .transpose()
        .map_err(invalid)
}

/// Makes a simulation with no nodes, for evfab_sim_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_sim_new(
    options: *const evfab_sim_options,
    out: Option<&mut MaybeUninit<*mut evfab_sim>>,
) -> evfab_status {
    create(out, || {
        // SAFETY: the header's terms.
        let options = unsafe { boundary::read_struct(options) }?;
        // SAFETY: the header's terms.
        let (profile, replay) =
            unsafe { (read_profile(options.profile)?, boundary::path(options.replay, "replay")) };
        boundary::check_flags(options.flags, EVFAB_SIM_TIMELINE)?;
        let simulation = match replay {
            Ok(path) => Simulation::replay(&Plan::load(path).map_err(invalid)?),
            Err(_) => Simulation::with_profile(options.seed, profile.unwrap_or_default()),
        };
        simulation.set_time_limit(given(options.time_limit_ns).map_or(TIME_LIMIT, duration));
        if options.flags & EVFAB_SIM_TIMELINE != 0 {
            simulation.record_timeline();
        }
        Ok(evfab_sim::new(simulation, false))
    })
}

/// Kills its programs as evfab_sim_stop does, and frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_sim_free(sim: *mut evfab_sim) -> evfab_status {
    let stop = |sim: &evfab_sim| match sim.is_lent_by_sweep {
        true => Err(invalid("a sweep frees its simulations itself")),
        false => evfab_sim::outside(Some(sim)).map(|world| world.simulation.stop()),
    };
    // SAFETY: the header's terms.
    unsafe { boundary::free_if(sim, stop) }
}

/// Adds a host, which the others can reach by `name`. The first has the address 10.0.0.1. A simulation has at
/// most 65,536.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_sim_add_node(
    sim: Option<&evfab_sim>,
    name: *const c_char,
) -> evfab_status {
    guard(|| {
        // SAFETY: the header's terms.
        let (simulation, name) =
            (evfab_sim::simulation(sim)?, unsafe { boundary::text(name, "name") }?);
        if !Address::new(name, 0).is_ok_and(|address| address.host_name().is_some()) {
            return Err(invalid(format!("{name:?} is no host name"))
                .advise("Use letters, digits, '-', '_' and '.'"));
        }
        if simulation.node(name).is_some() {
            return Err(invalid(format!("the simulation has a node {name:?} already")));
        }
        catch_quietly(|| drop(simulation.add_node(name))).map_err(invalid)
    })
}

/// Changes the network for what is sent from now on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_sim_set_network(
    sim: Option<&evfab_sim>,
    network: *const evfab_network,
) -> evfab_status {
    guard(|| {
        // SAFETY: the header's terms.
        let wanted = unsafe { boundary::read_struct(network) }?;
        let mut network = given(wanted.bits_per_second)
            .into_iter()
            .fold(Network::new(), Network::bits_per_second);
        network =
            given(wanted.latency_ns).map(duration).into_iter().fold(network, Network::latency);
        network = given(wanted.jitter_ns).map(duration).into_iter().fold(network, Network::jitter);
        evfab_sim::simulation(sim).map(|simulation| simulation.set_network(network))
    })
}

/// Starts a program on a node, with EVFAB_PROGRAM_ flags. It begins when the simulation runs. Keep what `user`
/// points to until evfab_sim_run, evfab_sim_stop or evfab_sim_free has returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_sim_spawn(
    sim: Option<&evfab_sim>,
    node: *const c_char,
    program: evfab_program,
    user: *mut c_void,
    flags: u64,
) -> evfab_status {
    guard(|| {
        boundary::check_flags(flags, EVFAB_PROGRAM_RESTARTS | EVFAB_PROGRAM_BACKGROUND)?;
        // SAFETY: the header's terms.
        let (world, node) =
            (evfab_sim::here(sim)?.world.clone(), unsafe { evfab_sim::node(sim, node) }?);
        let function = Function { call: need(program, "program")?, user };
        let unfinished = (flags & EVFAB_PROGRAM_BACKGROUND == 0).then(|| {
            world.unfinished.update(|count| count + 1);
            Unfinished(world.clone())
        });
        // Emptied when the program returns.
        let duty = Rc::new(RefCell::new(Some(unfinished)));
        let live = move |node: Node| {
            let (world, duty) = (world.clone(), duty.clone());
            async move {
                if duty.borrow().is_some() {
                    let outcome = Task::new(world.clone(), node.clone(), function).await;
                    outcome.unwrap_or_else(|why| world.fail(&node, &why));
                    duty.take();
                }
            }
        };
        match flags & EVFAB_PROGRAM_RESTARTS {
            0 => drop(node.spawn(live(node.clone()))),
            _ => node.boot(live),
        }
        Ok(())
    })
}

/// Runs until every program has returned or was killed, but for those in the background, and then kills the
/// rest. It gives EVFAB_TEST_FAILED at once if a program fails, and on a deadlock or a livelock, whose message
/// says who waits for what.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_sim_run(sim: Option<&evfab_sim>) -> evfab_status {
    guard(|| {
        let world = evfab_sim::outside(sim)?;
        let finished =
            poll_fn(|_| if world.unfinished.get() == 0 { Poll::Ready(()) } else { Poll::Pending });
        let outcome = world.run(finished);
        world.simulation.stop();
        outcome.and_then(|()| world.verdict())
    })
}

/// Runs for this much virtual time, and leaves the programs where they are. It fails as evfab_sim_run does.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_sim_run_for(sim: Option<&evfab_sim>, duration_ns: u64) -> evfab_status {
    guard(|| {
        evfab_sim::outside(sim)
            .and_then(|world| world.run(world.simulation.sleep(duration(duration_ns))))
    })
}

/// Kills every program, and waits until each has returned.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_sim_stop(sim: Option<&evfab_sim>) -> evfab_status {
    guard(|| evfab_sim::outside(sim).map(|world| world.simulation.stop()))
}

/// The seed, from which your test can draw its own numbers.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_sim_seed(sim: Option<&evfab_sim>) -> u64 {
    value(|| evfab_sim::simulation(sim).map(Simulation::seed))
}

/// The virtual time, which starts at 0.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_sim_now(sim: Option<&evfab_sim>) -> u64 {
    value(|| Ok(evfab_sim::simulation(sim)?.now().as_nanos()))
}

/// A hash of every packet, queue entry, registration and fault so far, with its time.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_sim_trace_hash(sim: Option<&evfab_sim>) -> u64 {
    value(|| evfab_sim::simulation(sim).map(Simulation::trace_hash))
}

/// Writes the first 1,048,576 entries of the timeline to `path`, as JSON for Perfetto. It needs EVFAB_SIM_TIMELINE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_sim_write_timeline(
    sim: Option<&evfab_sim>,
    path: *const c_char,
) -> evfab_status {
    guard(|| {
        // SAFETY: the header's terms.
        let (simulation, path) =
            (evfab_sim::simulation(sim)?, unsafe { boundary::path(path, "path") }?);
        let unrecorded =
            |_| invalid("the simulation has no timeline").advise("Make it with EVFAB_SIM_TIMELINE");
        simulation.write_timeline(std::io::sink()).map_err(unrecorded)?;
        let written = File::create(path).and_then(|file| simulation.write_timeline(file));
        written.map_err(|error| {
            evfab_error::new(EVFAB_SYSTEM, format!("cannot write {path:?}: {error}"))
        })
    })
}
