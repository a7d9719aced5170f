//! The suite on pairs of ranks that cover every rank.

use std::collections::HashSet;

use evfab_cluster::Task;
use evfab_cluster::pairing::{Pair, cover, in_parallel};

use super::{CheckTask, Checking};
use crate::report::{PairCheck, Report, SuiteRun};
use crate::{Harness, Status};

/// What became of the suite on one pair.
struct Attempt {
    suite: Result<SuiteRun, String>,
    /// The link, if it has failed since its check.
    broken: Option<PairCheck>,
}

impl Checking<'_> {
    fn attempt(self, ranks: Pair) -> Attempt {
        let Self { check, coordinator, observer, provider } = self;
        let (shared, name) = (coordinator.clone(), provider.to_owned());
        let harness = Harness::with_workers(move |role, deliver| {
            shared.start(
                ranks[role as usize],
                &name,
                Task::new(CheckTask::ConformanceSide),
                deliver,
            )
        });
        let mut harness = harness.strict(check.strict).patience(check.patience.into());
        let mut run = match harness.begin() {
            Ok(run) => run,
            Err(error) => return Attempt { suite: Err(error.to_string()), broken: None },
        };
        let (mut unfinished, mut broken) = (None, None);
        for case in &check.cases {
            if coordinator.is_interrupted() {
                unfinished = self.excuse(ranks);
                break;
            }
            let mut result = harness.run(case);
            if result.status == Status::Failed {
                // On a dead link each of the remaining cases would wait for its deadline.
                broken = Some(self.check_pair(ranks))
                    .filter(|link| link.status == Status::Failed && link.half_rtt_us.is_none());
                unfinished =
                    self.excuse(ranks).or(broken.as_ref().map(|_| "the link failed".into()));
                if unfinished.is_some() {
                    break;
                }
                observer.note(&format!(
                    "{provider}: {} failed between ranks {} and {}",
                    result.name, ranks[0], ranks[1]
                ));
                result.rerun = Some(self.rerun(ranks, Some(case)));
            }
            run.record(result);
            observer.advance();
        }
        Attempt { suite: Ok(SuiteRun { run, ranks: Some(ranks), unfinished }), broken }
    }

    /// A rank whose partner is lost gets another. No pair is tried twice.
    pub(super) fn run_suites(self, links: &mut [PairCheck], report: &mut Report) {
        let Self { check, coordinator, observer, provider } = self;
        let carry = links.iter().filter(|link| link.half_rtt_us.is_some());
        let mut untried: HashSet<_> = carry.map(|link| link.ranks).collect();
        let mut uncovered = coordinator.ranks_with(provider);
        while !coordinator.is_interrupted() {
            let able = coordinator.ranks_with(provider);
            uncovered.retain(|rank| able.contains(rank));
            let merit =
                |pair| untried.contains(&pair).then(|| u8::from(!coordinator.share_a_host(pair)));
            let pairs = cover(&uncovered, &able, merit);
            if pairs.is_empty() {
                let name = |rank: &usize| {
                    format!(
                        "the suite did not run on {provider} at {}, as no partner is in its reach",
                        coordinator.host(*rank)
                    )
                };
                return report.problems.extend(uncovered.iter().map(name));
            }
            let plural = if pairs.len() == 1 { "" } else { "s" };
            observer
                .note(&format!("{provider}: running the suite on {} pair{plural}", pairs.len()));
            observer.begin(provider, "cases", pairs.len() * check.cases.len());
            let attempts = in_parallel(&pairs, |ranks| self.attempt(ranks));
            for (ranks, Attempt { suite, broken }) in pairs.into_iter().zip(attempts) {
                untried.remove(&ranks);
                let is_excused = self.excuse(ranks).is_some();
                if broken.is_none() && !is_excused {
                    uncovered.retain(|rank| !ranks.contains(rank));
                }
                if let Some((link, broken)) =
                    links.iter_mut().find(|link| link.ranks == ranks).zip(broken)
                {
                    *link = broken;
                }
                match suite {
                    Ok(suite) => report.runs.push(suite),
                    Err(_) if is_excused => {}
                    Err(why) => {
                        let [one, other] = ranks.map(|rank| coordinator.host(rank));
                        report.problems.push(format!(
                            "the suite did not start on {provider} between {one} and {other}: {why}"
                        ));
                    }
                }
            }
        }
    }
}
