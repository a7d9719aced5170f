//! One test over many seeds.

mod outcome;
mod panics;

use std::env;
use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

pub use outcome::{CampaignError, Failure, Run, Summary};
pub use panics::catch_quietly;

use crate::{Chaos, Plan, Profile, Simulation};

/// Runs a test once for each seed, and shrinks the first failure.
///
/// A run fails if the test panics, deadlocks, livelocks, or leaks a transport or registered memory.
///
/// ```
/// use evfab_api::TransportExt;
///
/// evfab_sim::Campaign::new(0..10).run(|sim| {
///     let transport = sim.add_node("alone").open();
///     assert_eq!(transport.pool(4, 1024).unwrap().available(), 4);
/// });
/// ```
#[derive(Clone, Debug)]
pub struct Campaign {
    seeds: Range<u64>,
    profiles: Vec<Profile>,
    chaos: Option<Chaos>,
    time_limit: Duration,
    timeline: Option<PathBuf>,
}

impl Campaign {
    /// These seeds, on each profile in turn, without faults, for up to 10 virtual minutes each.
    pub fn new(seeds: Range<u64>) -> Self {
        let (profiles, time_limit) = (Profile::CONNECTED.to_vec(), Duration::from_secs(600));
        Self { seeds, profiles, chaos: None, time_limit, timeline: None }
    }

    /// Runs every seed on this profile.
    #[must_use]
    pub fn profile(self, profile: Profile) -> Self {
        Self { profiles: vec![profile], ..self }
    }

    /// Draws faults from each seed, from the start of its run.
    #[must_use]
    pub fn chaos(self, chaos: Chaos) -> Self {
        Self { chaos: Some(chaos), ..self }
    }

    /// Sets the virtual time after which a run counts as a livelock.
    #[must_use]
    pub fn time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    /// Writes the timeline of each run to this file, so that it ends up with the last one's.
    #[must_use]
    pub fn timeline(self, path: impl Into<PathBuf>) -> Self {
        Self { timeline: Some(path.into()), ..self }
    }

    /// Runs the campaign as a test.
    ///
    /// `EVFAB_SEED=N` or `EVFAB_SEED=A..B` replaces the seeds, `EVFAB_PLAN=FILE` replays one plan,
    /// and `EVFAB_TIMELINE=FILE` sets the [`timeline`](Self::timeline).
    ///
    /// # Panics
    ///
    /// If a run fails, with its seed, its shrunk plan and how to replay it; or if there is no seed.
    #[track_caller]
    pub fn run(&self, test: impl Fn(&Simulation)) -> Summary {
        match self.try_run(test) {
            Ok(summary) => summary,
            Err(error) => panic!("{error}"),
        }
    }

    /// Like [`run`](Self::run), but returns what that would panic with.
    pub fn try_run(&self, test: impl Fn(&Simulation)) -> Result<Summary, CampaignError> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let refused = |message| CampaignError { message, failure: None };
        let mut campaign = self.clone();
        campaign.timeline = variable("EVFAB_TIMELINE").map(PathBuf::from).or(campaign.timeline);
        if let Some(seeds) = variable("EVFAB_SEED") {
            let seeds = parse_seeds(&seeds.to_string_lossy());
            campaign.seeds = seeds.map_err(|error| refused(format!("EVFAB_SEED: {error}")))?;
        }
        if campaign.seeds.is_empty() {
            return Err(refused("the campaign has no seeds, and so tests nothing".into()));
        }
        let outcome = match variable("EVFAB_PLAN").map(Plan::load) {
            Some(Ok(plan)) => campaign.conclude([campaign.run_plan(&plan, &test)], &test),
            Some(Err(error)) => return Err(refused(format!("EVFAB_PLAN: {error}"))),
            None => campaign.check(&test),
        };
        outcome.map_err(|failure| {
            let saved = failure.save_plan().map(|path| format!("EVFAB_PLAN={}", path.display()));
            let saved = saved.unwrap_or_else(|_| "EVFAB_PLAN naming a file of this plan".into());
            let seed = failure.seed();
            let message =
                format!("{failure}\n\nReplay this test with EVFAB_SEED={seed}, or with {saved}");
            CampaignError { message, failure: Some(failure) }
        })
    }

    /// Like [`run`](Self::run), but returns the failure, and ignores the environment.
    pub fn check(&self, test: impl Fn(&Simulation)) -> Result<Summary, Box<Failure>> {
        self.conclude(self.seeds.clone().map(|seed| self.run_seed(seed, &test)), &test)
    }

    fn conclude(
        &self,
        runs: impl IntoIterator<Item = Run>,
        test: &impl Fn(&Simulation),
    ) -> Result<Summary, Box<Failure>> {
        let mut summary = Summary::default();
        for run in runs {
            if let Some(failure) = self.shrink(&run, test) {
                return Err(Box::new(failure));
            }
            summary.add(&run);
        }
        Ok(summary)
    }

    /// Runs one seed, which need not be among the campaign's.
    pub fn run_seed(&self, seed: u64, test: impl Fn(&Simulation)) -> Run {
        let profile = self.profiles[(seed % self.profiles.len() as u64) as usize];
        let simulation = Simulation::with_profile(seed, profile);
        self.chaos.iter().for_each(|chaos| simulation.unleash(chaos.clone()));
        self.supervise(&simulation, test)
    }

    /// Runs with the faults of `plan` and no others.
    pub fn run_plan(&self, plan: &Plan, test: impl Fn(&Simulation)) -> Run {
        let plan =
            Plan { profile: plan.profile.or(self.profiles.first().copied()), ..plan.clone() };
        self.supervise(&Simulation::replay(&plan), test)
    }

    fn supervise(&self, simulation: &Simulation, test: impl Fn(&Simulation)) -> Run {
        simulation.set_time_limit(self.time_limit);
        simulation.set_patience(Duration::ZERO);
        self.timeline.iter().for_each(|_| simulation.record_timeline());
        let tested = panics::catch(|| test(simulation));
        let stopped = panics::catch(|| {
            simulation.stop();
            if let Some(path) = &self.timeline {
                let written = File::create(path).and_then(|file| simulation.write_timeline(file));
                written.unwrap_or_else(|error| panic!("cannot write {path:?}: {error}"));
            }
            simulation.check_faults().unwrap_or_else(|error| panic!("{error}"));
            simulation.assert_no_leaks();
        });
        let failure = tested.and(stopped).err();
        let mut plan = simulation.plan();
        // A fault for a node that never came has not struck, but it is why the run failed.
        plan.faults.extend(simulation.stray_fault());
        Run { plan, trace_hash: simulation.trace_hash(), failure }
    }

    /// Finds the fewest faults with which a failed run fails at the same place. `None` if it passed.
    pub fn shrink(&self, run: &Run, test: impl Fn(&Simulation)) -> Option<Failure> {
        let caught = run.failure.clone()?;
        let fails_alike = |run: &Run| run.failure.as_ref().is_some_and(|c| c.place == caught.place);
        let quiet = Self { timeline: None, ..self.clone() };
        let (plan, faults_before) = (run.plan.clone(), run.plan.faults.len());
        let again = quiet.run_plan(&plan, &test);
        if !fails_alike(&again) || again.trace_hash != run.trace_hash {
            return Some(Failure { plan, caught, faults_before, replays: false });
        }
        let plan = plan.shrink(|plan| fails_alike(&quiet.run_plan(plan, &test)));
        let caught = self.run_plan(&plan, &test).failure.unwrap_or(caught);
        Some(Failure { plan, caught, faults_before, replays: true })
    }
}

/// Text that is no seed and no range of seeds.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a seed N, or a range A..B with A below B, or A..=B")]
pub struct BadSeeds(String);

/// Reads `N`, `A..B` or `A..=B`. An empty range is an error.
pub fn parse_seeds(text: &str) -> Result<Range<u64>, BadSeeds> {
    let number = |text: &str| text.trim().replace('_', "").parse::<u64>().ok();
    let (first, rest) = text.split_once("..").unwrap_or((text, ""));
    let end = match rest.strip_prefix('=').or((!text.contains("..")).then_some(text)) {
        Some(last) => number(last).and_then(|last| last.checked_add(1)),
        None => number(rest),
    };
    let seeds = number(first).zip(end).map(|(start, end)| start..end);
    seeds.filter(|seeds| !seeds.is_empty()).ok_or_else(|| BadSeeds(text.chars().take(64).collect()))
}
