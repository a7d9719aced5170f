//! The run across hosts: every link, and then the suite on pairs that cover every rank.

use std::collections::HashSet;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use evfab_conformance::{Harness, Status};

use super::progress::Progress;
use super::report::{Link, Report, SuiteRun};
use super::{Plan, links, outliers, rerun};
use crate::cluster::pairing::{Pair, cover, in_parallel};
use crate::cluster::{Heard, Hub, Task};
use crate::lines::Lines;
use crate::output;

/// A stream to a new side on a rank, as a harness wants it.
fn start_side(hub: &Hub, provider: &str, rank: usize) -> io::Result<UnixStream> {
    let (theirs, ours) = UnixStream::pair()?;
    let orders = Arc::new(ours);
    let replies = orders.clone();
    let process = hub.start(rank, provider, Task::ConformanceSide, move |heard| match heard {
        Heard::Line(line) => drop((&*replies).write_all((line + "\n").as_bytes())),
        Heard::Ended(exit) => {
            let _ = writeln!(&*replies, "{exit}");
            let _ = replies.shutdown(Shutdown::Write);
        }
    });
    std::thread::Builder::new().name("orders".into()).spawn(move || {
        Lines::new(&*orders, u64::MAX).for_each(|line| process.send_line(line));
    })?;
    Ok(theirs)
}

struct Suites<'a> {
    hub: &'a Arc<Hub>,
    plan: &'a Plan<'a>,
    provider: &'a str,
}

/// What became of the suite on one pair.
struct Attempt {
    suite: Result<SuiteRun, String>,
    /// The link, if it has failed since its check.
    broken: Option<Link>,
}

impl Suites<'_> {
    fn attempt(&self, ranks: Pair, progress: &Progress) -> Attempt {
        let Self { hub, plan, provider } = *self;
        let (shared, name) = (hub.clone(), provider.to_owned());
        let mut harness = plan
            .tune(Harness::remote(move |role| start_side(&shared, &name, ranks[role as usize])));
        let mut run = match harness.begin() {
            Ok(run) => run,
            Err(error) => return Attempt { suite: Err(error.to_string()), broken: None },
        };
        let (mut unfinished, mut broken) = (None, None);
        for case in &plan.cases {
            if hub.is_interrupted() {
                unfinished = links::excuse(hub, ranks);
                break;
            }
            let mut result = harness.run(case);
            if result.status == Status::Failed {
                // On a dead link each of the remaining cases would wait for its deadline.
                broken = Some(links::check(hub, plan, provider, ranks))
                    .filter(|link| link.status == Status::Failed && link.half_rtt_us.is_none());
                unfinished =
                    links::excuse(hub, ranks).or(broken.as_ref().map(|_| "the link failed".into()));
                if unfinished.is_some() {
                    break;
                }
                progress.note(format_args!(
                    "{provider}: {} failed between ranks {} and {}",
                    result.name, ranks[0], ranks[1]
                ));
                result.rerun = Some(rerun::across(hub, plan, provider, ranks, Some(case)));
            }
            run.record(result);
            progress.advance();
        }
        Attempt { suite: Ok(SuiteRun { run, ranks: Some(ranks), unfinished }), broken }
    }

    /// A rank whose partner is lost gets another. No pair is tried twice.
    fn run(&self, links: &mut [Link], report: &mut Report) {
        let Self { hub, plan, provider } = *self;
        let carry = links.iter().filter(|link| link.half_rtt_us.is_some());
        let mut untried: HashSet<_> = carry.map(|link| link.ranks).collect();
        let mut uncovered = hub.ranks_with(provider);
        while !hub.is_interrupted() {
            let able = hub.ranks_with(provider);
            uncovered.retain(|rank| able.contains(rank));
            let merit = |pair| untried.contains(&pair).then(|| u8::from(!hub.share_a_host(pair)));
            let pairs = cover(&uncovered, &able, merit);
            if pairs.is_empty() {
                let name = |rank: &usize| {
                    format!(
                        "the suite did not run on {provider} at {}, as no partner is in its reach",
                        hub.host(*rank)
                    )
                };
                return report.problems.extend(uncovered.iter().map(name));
            }
            let plural = if pairs.len() == 1 { "" } else { "s" };
            output::note(format_args!(
                "{provider}: running the suite on {} pair{plural}",
                pairs.len()
            ));
            let progress = Progress::new(provider, "cases", pairs.len() * plan.cases.len());
            let attempts = in_parallel(&pairs, |ranks| self.attempt(ranks, &progress));
            for (ranks, Attempt { suite, broken }) in pairs.into_iter().zip(attempts) {
                untried.remove(&ranks);
                let is_excused = links::excuse(hub, ranks).is_some();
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
                        let [one, other] = ranks.map(|rank| hub.host(rank));
                        report.problems.push(format!(
                            "the suite did not start on {provider} between {one} and {other}: {why}"
                        ));
                    }
                }
            }
        }
    }
}

pub(super) fn run(hub: &Arc<Hub>, plan: &Plan<'_>, mut report: Report) -> Report {
    for provider in &hub.providers {
        output::note(format_args!(
            "{provider}: checking the links of {} ranks",
            hub.ranks_with(provider).len()
        ));
        let mut links = links::check_all(hub, plan, provider);
        if !plan.args.links.links_only {
            Suites { hub, plan, provider }.run(&mut links, &mut report);
        }
        links::add_reruns(hub, plan, &mut links);
        for (rank, [bad, all]) in outliers::suspects(&links, hub.hosts().len()) {
            report.warnings.push(format!(
                "{bad} of the {all} {provider} links of {} are bad: look at that host, its cable and its switch port",
                hub.host(rank)
            ));
        }
        report.links.append(&mut links);
    }
    report.problems.extend(hub.is_interrupted().then(|| "the run was interrupted".into()));
    (report.hosts, report.launcher) = (hub.hosts(), hub.launcher);
    report.conclude()
}
