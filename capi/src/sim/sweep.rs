//! One test over many seeds.

use std::ffi::{c_char, c_void};
use std::io::Write;
use std::mem::MaybeUninit;

use ::evfab_sim::{Campaign, Simulation};

use super::{evfab_sim, read_profile};
use crate::boundary::{self, duration, given, guard, need};
use crate::error::{EVFAB_TEST_FAILED, evfab_error, evfab_status, invalid};

/// The sweep does not print its report, which is still the last error's message.
pub const EVFAB_SWEEP_QUIET: u64 = 1;

/// Which runs a sweep makes.
#[repr(C)]
#[derive(Debug, Default)]
pub struct evfab_sweep_options {
    /// Set by EVFAB_INIT.
    pub struct_size: usize,
    /// The first seed.
    pub first_seed: u64,
    /// How many follow, with that. Default 100.
    pub seeds: u64,
    /// The profile of every run. By default the seeds take "sim", "sim:verbs" and "sim:tcp" in turn.
    pub profile: *const c_char,
    /// The virtual time after which a run counts as a livelock. Default 10 minutes.
    pub time_limit_ns: u64,
    /// EVFAB_SWEEP_ flags.
    pub flags: u64,
}

/// Adds nodes and programs to a new simulation, runs it and checks the outcome. The simulation is only lent.
/// It must keep nothing from one call to the next that changes what it does.
pub type evfab_test =
    Option<unsafe extern "C-unwind" fn(sim: *mut evfab_sim, user: *mut c_void) -> evfab_status>;

/// Calls `test` for each seed. A run also fails if a program has, or if a transport or registered memory leaks.
///
/// At the first failure it shrinks the run's faults to the fewest that still fail, which calls `test` again.
/// It then saves their plan, prints to standard error how to replay it, writes the seed to `failed_seed`
/// unless that is NULL, and gives EVFAB_TEST_FAILED.
///
/// In the environment, EVFAB_SEED=N or EVFAB_SEED=A..B replaces the seeds, EVFAB_PLAN=FILE replays one plan,
/// and EVFAB_TIMELINE=FILE gets the timeline of the last run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_sim_sweep(
    options: *const evfab_sweep_options,
    test: evfab_test,
    user: *mut c_void,
    failed_seed: Option<&mut MaybeUninit<u64>>,
) -> evfab_status {
    guard(|| {
        // SAFETY: the header's terms.
        let (options, test) = (unsafe { boundary::read_struct(options) }?, need(test, "test")?);
        boundary::check_flags(options.flags, EVFAB_SWEEP_QUIET)?;
        let seeds = options.first_seed
            ..options.first_seed.saturating_add(given(options.seeds).unwrap_or(100));
        // SAFETY: the header's terms.
        let mut campaign = unsafe { read_profile(options.profile) }?
            .into_iter()
            .fold(Campaign::new(seeds), Campaign::profile);
        campaign = given(options.time_limit_ns)
            .map(duration)
            .into_iter()
            .fold(campaign, Campaign::time_limit);
        let outcome = campaign.try_run(|simulation: &Simulation| {
            let sim = evfab_sim::new(simulation.clone(), true);
            // SAFETY: the header's terms. Every call takes the pointer as a shared reference.
            let returned =
                evfab_error::of_callback(unsafe { test((&raw const sim).cast_mut(), user) });
            // Programs may still point to `sim`.
            simulation.stop();
            // Shrinking keeps to one place of failure, so these are two.
            if let Err(failure) = sim.world.verdict() {
                panic!("{failure}");
            }
            returned.unwrap_or_else(|why| panic!("{why}"));
        });
        let Err(error) = outcome else { return Ok(()) };
        let Some(failure) = error.failure() else { return Err(invalid(error)) };
        failed_seed.map(|out| out.write(failure.seed()));
        let report = error.to_string().replacen(&format!(" at {}", failure.place()), "", 1);
        if options.flags & EVFAB_SWEEP_QUIET == 0 {
            let _ = writeln!(std::io::stderr(), "{report}");
        }
        Err(evfab_error::new(EVFAB_TEST_FAILED, report))
    })
}
