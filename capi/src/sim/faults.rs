//! Faults, by script or from the seed.

use std::ffi::c_char;

use ::evfab_sim::{Chaos, FaultKind, Plan, PlanError};

use super::evfab_sim;
use crate::boundary::{self, duration, guard, value};
use crate::error::{evfab_status, invalid};

/// Schedules faults, one on each line as in a plan, such as "crash node=builder at=5ms for=20ms". Their nodes
/// may be added later. The manual's page on the simulator lists them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_sim_inject(
    sim: Option<&evfab_sim>,
    faults: *const c_char,
) -> evfab_status {
    guard(|| {
        // SAFETY: the header's terms.
        let plan = format!("evfab-plan 1\n{}", unsafe { boundary::text(faults, "faults") }?)
            .parse::<Plan>();
        let plan = plan.map_err(|error| match error {
            PlanError::Syntax { line, problem, .. } => {
                invalid(format!("line {}: {problem}", line - 1))
            }
            error => invalid(error),
        })?;
        evfab_sim::simulation(sim).map(|simulation| simulation.apply(&plan))
    })
}

/// Schedules the faults of the plan in this file, and ignores its seed and its profile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_sim_apply_plan(
    sim: Option<&evfab_sim>,
    path: *const c_char,
) -> evfab_status {
    guard(|| {
        // SAFETY: the header's terms.
        let plan = Plan::load(unsafe { boundary::path(path, "path") }?).map_err(invalid)?;
        evfab_sim::simulation(sim).map(|simulation| simulation.apply(&plan))
    })
}

/// Draws faults from the seed for the next `period_ns`, on all nodes. By then each has ended, and crashed nodes
/// have restarted. `kinds` has the names of those to draw, such as "busy crash", or is NULL for all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_sim_chaos(
    sim: Option<&evfab_sim>,
    period_ns: u64,
    kinds: *const c_char,
) -> evfab_status {
    let kind = |name: &str| {
        let names = || FaultKind::ALL.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(", ");
        let unknown = || invalid(format!("there is no fault {name:?}; there are {}", names()));
        FaultKind::ALL.iter().copied().find(|kind| kind.name() == name).ok_or_else(unknown)
    };
    guard(|| {
        let mut chaos = Chaos::new(duration(period_ns));
        // SAFETY: the header's terms.
        if let Some(names) = unsafe { boundary::optional_text(kinds, "kinds") }? {
            let names = names.split([' ', ',']).filter(|name| !name.is_empty());
            chaos = chaos.only(&names.map(kind).collect::<Result<Vec<_>, _>>()?);
        }
        evfab_sim::simulation(sim).map(|simulation| simulation.unleash(chaos))
    })
}

/// Kills the node's programs now. Unlike a fault, this is not recorded in the plan.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_sim_crash(
    sim: Option<&evfab_sim>,
    node: *const c_char,
) -> evfab_status {
    // SAFETY: the header's terms.
    guard(|| unsafe { evfab_sim::node(sim, node) }.map(|node| node.crash()))
}

/// Starts a node that is down, with its programs that have EVFAB_PROGRAM_RESTARTS.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_sim_restart(
    sim: Option<&evfab_sim>,
    node: *const c_char,
) -> evfab_status {
    // SAFETY: the header's terms.
    guard(|| unsafe { evfab_sim::node(sim, node) }.map(|node| node.restart()))
}

/// The seed, the profile and the faults that have struck, as the text of a plan that replays this run. It lasts
/// until the next call of this.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_sim_plan(sim: Option<&evfab_sim>) -> *const c_char {
    value(|| evfab_sim::here(sim).map(|sim| sim.plan.lend(sim.world.simulation.plan())))
}
