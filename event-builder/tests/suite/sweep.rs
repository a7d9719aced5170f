//! Runs of random shape, with and without faults, against the record.

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use evfab_api::Time;
use evfab_event_builder::{Assignment, Control, Role};
use evfab_sim::{Chaos, Fault, FaultKind};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::cluster::{Cluster, Habits, any_profile};
use crate::detector::Ids;
use crate::record::Delivered;
use crate::{micros, millis};

const FAULTY: Duration = millis(15);
const DEATHS: [FaultKind; 2] = [FaultKind::Crash, FaultKind::PowerLoss];

struct Trial {
    random: ChaCha8Rng,
    cluster: Cluster,
    /// By rank.
    habits: Vec<Habits>,
    sources: Vec<usize>,
    builders: Vec<usize>,
}

impl Trial {
    fn new(seed: u64, profile: Option<&str>) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let roles = loop {
            let kinds = [Role::Source, Role::Source, Role::Builder, Role::Both];
            let roles: Vec<_> = (0..random.random_range(1..=7))
                .map(|_| *kinds.choose(&mut random).unwrap())
                .collect();
            if roles.iter().any(|role| role.is_source())
                && roles.iter().any(|role| role.is_builder())
            {
                break roles;
            }
        };
        let with = |has: fn(Role) -> bool| {
            (0..roles.len()).filter(|rank| has(roles[*rank])).collect::<Vec<_>>()
        };
        let (sources, builders) = (with(Role::is_source), with(Role::is_builder));
        let drawn = any_profile(&mut random);
        let mut cluster = Cluster::new(seed, profile.unwrap_or(&drawn), roles.len());
        let ids = Ids {
            first: *[0, 7, 1 << 60].choose(&mut random).unwrap(),
            spread: *[0, 0, 1, 1000].choose(&mut random).unwrap(),
            gaps: random
                .random_bool(0.4)
                .then(|| (random.random_range(1..50), 1 << random.random_range(0..40))),
        };
        let config = &mut cluster.config;
        (config.roles, config.first_id) = (roles.clone(), ids.first);
        config.assignment = random.random_bool(0.3).then_some(Assignment::Fixed);
        config.credits = random.random_range(1..=5);
        config.block_events = random.random_range(1..=8);
        config.block_span = (ids.spread > 1).then(|| random.random_range(500..10_000));
        config.local_shortcut = random.random_bool(0.8);
        config.flush_after = micros(random.random_range(50..750));
        config.quorum_timeout = millis(100);
        let common = Habits {
            ids,
            trigger_period: random.random::<bool>().then(|| micros(random.random_range(60..200))),
            stores_position: random.random_bool(0.3),
            ..Habits::default()
        };
        let are_all_sparse = random.random_bool(0.1);
        let habits = (0..roles.len()).map(|rank| {
            let is_sparse = roles[rank].is_source() && (are_all_sparse || random.random_bool(0.2));
            if is_sparse {
                config.sparse.insert(rank);
            }
            if roles[rank].is_source() && random.random_bool(0.3) {
                config.fragment_sizes.insert(rank, random.random_range(24..400));
            }
            let sink_time = if common.trigger_period.is_some() { 0..20 } else { 200..600 };
            Habits {
                lacks_percent: if is_sparse { random.random_range(0..95) } else { 0 },
                sink_time: micros(random.random_range(sink_time)),
                ..common.clone()
            }
        });
        Self { habits: habits.collect(), random, cluster, sources, builders }
    }

    fn any_rank(&mut self) -> usize {
        self.random.random_range(0..self.habits.len())
    }

    fn run_for_up_to(&mut self, longest: Duration) {
        self.cluster.simulation.run_for(self.random.random_range(Duration::ZERO..longest));
    }

    fn start(&self) {
        self.cluster.start_each(|rank| self.habits[rank].clone());
        self.cluster.simulation.run_for(micros(1));
    }

    /// Sources end or lack events, and nodes retire. No time-out is short enough to help.
    fn without_faults(&mut self) {
        let config = &mut self.cluster.config;
        (config.liveness, config.deadline, config.quorum_timeout) =
            (millis(9000), millis(9000), millis(9000));
        let is_even = self.random.random_bool(0.5);
        for source in self.sources.iter().filter(|_| !is_even) {
            let habits = &mut self.habits[*source];
            habits.lacks_percent = habits.lacks_percent.max(self.random.random_range(0..20));
            habits.triggers =
                self.random.random_bool(0.3).then(|| self.random.random_range(0..100));
            habits.says_end = true;
            // A detector's run starts at the first event that a majority has.
            habits.has_all_until =
                (habits.trigger_period.is_some() && !config.sparse.contains(source)).into();
        }
        let last_trigger = self.random.random_bool(0.3).then(|| self.random.random_range(0..100));
        config.events = last_trigger.map(|trigger| self.habits[0].ids.of(trigger));
        self.start();
        self.cluster.simulation.run_for(millis(1));
        let mut staying: Vec<_> = (0..self.habits.len()).collect();
        for _ in 0..self.random.random_range(0..3) {
            self.run_for_up_to(millis(3));
            let rank = self.any_rank();
            let other_builds =
                self.builders.iter().any(|other| *other != rank && staying.contains(other));
            if other_builds && !(is_even && self.sources.contains(&rank)) {
                self.cluster.control(rank).retire();
                staying.retain(|other| *other != rank);
            }
        }
        if last_trigger.is_none() {
            self.run_for_up_to(millis(10));
            self.cluster.control(*staying.choose(&mut self.random).unwrap()).stop();
        }
        self.cluster.time_to_end(millis(200));
        let record = self.cluster.record();
        let account = record.account();
        assert_eq!(record.errors, [""; 0]);
        assert!(account.lost == 0 && account.losses.total() == 0, "{account}");
        assert!(!is_even || account.is_lossless(), "{account}");
        assert!(record.lives.iter().flat_map(|life| &life.peers).all(|peer| peer.failures == 0));
        if let Some(last) = last_trigger
            .filter(|_| is_even && self.sources.len() > self.cluster.config.sparse.len())
        {
            assert_eq!(account.built, last);
        }
    }

    fn inject_faults(&mut self) {
        let simulation = &self.cluster.simulation;
        let chaos = Chaos::new(FAULTY).intensity(self.random.random_range(1..=2));
        let mut mortal: Vec<_> = self.builders.first().into_iter().copied().collect();
        let has_dense = self.sources.len() > self.cluster.config.sparse.len();
        if (self.habits[0].trigger_period.is_some() && has_dense) || self.habits[0].stores_position
        {
            // Such sources never repeat an event, so any number of nodes may crash.
            simulation.unleash(chaos);
        } else {
            // Sources that can replay, or are all sparse, rely on some source of each majority keeping its memory.
            simulation.unleash(chaos.without(&DEATHS));
            let sparse = &self.cluster.config.sparse;
            let is_voter = |rank: &usize| {
                self.sources.contains(rank)
                    && (!sparse.contains(rank) || sparse.len() == self.sources.len())
            };
            let mut spare = (self.sources.iter().filter(|rank| is_voter(rank)).count() - 1) / 2;
            mortal.extend((0..self.habits.len()).filter(|_| self.random.random()));
            mortal.retain(|rank| {
                !is_voter(rank) || spare.checked_sub(1).inspect(|left| spare = *left).is_some()
            });
        }
        for rank in mortal {
            let death = Fault::new(*DEATHS.choose(&mut self.random).unwrap(), format!("n{rank}"));
            let (start, length) =
                (self.random.random_range(1..10_000), self.random.random_range(1..5000));
            simulation.inject(death.at(micros(start)).lasting(micros(length)));
        }
    }

    /// The assigner hands out all free room at once, so a builder may get no block for this long.
    fn time_to_fill_all_room(&self) -> Duration {
        let config = &self.cluster.config;
        let triggers = self.builders.len() * config.credits * config.block_events;
        self.habits[0].trigger_period.unwrap_or_default() * triggers as u32
    }

    /// Returns whether the faults cost data.
    fn with_faults(&mut self) -> bool {
        self.inject_faults();
        self.start();
        if self.random.random_bool(0.3) {
            self.run_for_up_to(FAULTY);
            match self.random.random_bool(0.5).then(|| micros(self.random.random_range(0..2000))) {
                Some(limit) => self.cluster.order_all(|control| control.stop_within(limit)),
                None => self.cluster.order_all(Control::stop),
            }
            self.cluster.time_to_end(millis(60));
            let record = self.cluster.record();
            assert!(
                record.errors.iter().all(|error| error.contains("too few nodes")),
                "{:?}",
                record.errors
            );
            return !record.account().is_lossless();
        }
        self.cluster.simulation.run_for(millis(60));
        // A source that restarts skips a window, and the next may skip one from there.
        let has_skipped = || {
            let record = self.cluster.record();
            let is_recent =
                |event: &&Delivered| event.at + millis(1) > self.cluster.simulation.now();
            record.delivered.values().filter(is_recent).any(|event| !event.missing.is_empty())
        };
        if self.habits[0].trigger_period.is_none() && has_skipped() {
            self.cluster.simulation.run_for(millis(60));
        }
        let healed = self.cluster.simulation.now();
        self.cluster.simulation.run_for(millis(10).max(self.time_to_fill_all_room()));
        let rank = self.any_rank();
        self.cluster.control(rank).stop();
        self.cluster.time_to_end(millis(60));
        let record = self.cluster.record();
        assert_eq!(record.errors, [""; 0]);
        let is_late = |id: &u64| {
            record.delivered.range(..=id).next_back().is_some_and(|(_, event)| event.at > healed)
        };
        let first = record
            .delivered
            .iter()
            .rfind(|(_, event)| event.at <= healed)
            .map_or(0, |(id, _)| id + 1);
        let lost = record
            .supplied
            .range((first, 0)..)
            .find(|(id, _)| is_late(id) && !record.delivered.contains_key(id));
        assert_eq!(lost, None, "lost after the faults");
        let late: Vec<_> = record.between(healed, Time::NEVER).collect();
        assert!(late.iter().all(|event| event.missing.is_empty()), "incomplete after the faults");
        if self.sources.len() > self.cluster.config.sparse.len()
            && self.habits[0].ids.gaps.is_none()
            && self.habits[0].ids.spread < 2
        {
            let building: BTreeSet<_> = late.iter().map(|event| event.builder).collect();
            assert_eq!(Vec::from_iter(building), self.builders, "not all build after the faults");
        }
        assert!(!late.is_empty() || self.sources.len() == self.cluster.config.sparse.len());
        !record.account().is_lossless()
    }
}

/// Goes on to the fifth seed that fails.
fn sweep<R>(seeds: Range<u64>, run: impl Fn(&mut Trial) -> R) -> Vec<R> {
    let (mut outcomes, mut failed) = (Vec::new(), Vec::new());
    for seed in crate::seeds(seeds) {
        let mut trial = Trial::new(seed, None);
        match catch_unwind(AssertUnwindSafe(|| run(&mut trial))) {
            Ok(outcome) => outcomes.push(outcome),
            Err(_) => {
                let Trial { cluster: Cluster { config, simulation, .. }, habits, .. } = &trial;
                eprintln!("replay with EVFAB_SEEDS={seed}..{}", seed + 1);
                eprintln!("{config:?}\n{habits:?}\n{}", simulation.plan());
                failed.push(seed);
            }
        }
        if failed.len() == 5 {
            break;
        }
    }
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    outcomes
}

/// `scripts/test seeds` runs 10,000 of each kind.
#[test]
fn runs_without_faults_lose_nothing_and_wait_for_no_time_out() {
    sweep(0..300, Trial::without_faults);
}

/// A sparse source has ended, and has told only the builder that then retires of its last gap.
#[test]
fn a_builder_that_retires_keeps_the_ids_whose_gaps_only_it_has_heard_of() {
    Trial::new(17411, Some("sim:rdm")).without_faults();
}

#[test]
fn runs_with_faults_match_the_record_and_recover() {
    let outcomes = sweep(0..200, Trial::with_faults);
    let costly = outcomes.iter().filter(|has_cost| **has_cost).count();
    println!("faults cost data in {costly} of {} seeds", outcomes.len());
    assert!(costly >= outcomes.len() / 3, "the faults are too mild to test anything");
}
