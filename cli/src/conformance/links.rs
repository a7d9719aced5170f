//! The quick check of every pair of ranks, in parallel rounds.

use std::collections::HashMap;
use std::time::Duration;

use evfab_conformance::Status;

use super::probe::{Cue, Measured, Ready};
use super::progress::Progress;
use super::report::{Link, figure};
use super::{Plan, outliers, rerun};
use crate::cluster::pairing::{Pair, in_parallel, rounds};
use crate::cluster::{Duet, Hub, Task};

/// For connecting, and for each message.
const TIME_TO_ANSWER: Duration = Duration::from_secs(5);
const TIME_FOR_A_LINK: Duration = Duration::from_secs(60);
/// Each takes a round of its own.
const MOST_SECOND_LOOKS: usize = 32;

fn measure(
    hub: &Hub,
    plan: &Plan<'_>,
    provider: &str,
    ranks: Pair,
) -> Result<[Measured; 2], String> {
    let factor = u32::from(plan.args.patience);
    let mut duet = Duet::new(hub, provider, ranks, TIME_FOR_A_LINK * factor);
    (0..2).for_each(|side| duet.start(side, Task::ProbeLink));
    let (Ready { key: own, .. }, Ready { listening, key }) = (duet.hear(0)?, duet.hear(1)?);
    for (side, connect_to) in [(1, None), (0, Some(listening))] {
        duet.tell(side, &Cue { connect_to, key: own.and(key), patience: TIME_TO_ANSWER * factor });
    }
    Ok([duet.hear(0)?, duet.hear(1)?])
}

/// Why nothing that goes wrong between these ranks is the fabric's fault.
pub(super) fn excuse(hub: &Hub, ranks: Pair) -> Option<String> {
    let lost = ranks.into_iter().find(|rank| !hub.is_answering(*rank));
    let lost = lost.map(|rank| format!("{} was lost", hub.host(rank)));
    hub.is_interrupted().then(|| "the run was interrupted".into()).or(lost)
}

pub(super) fn check(hub: &Hub, plan: &Plan<'_>, provider: &str, ranks: Pair) -> Link {
    let link = |status| Link::new(provider, ranks, status);
    let failed = |expected: String, observed: String| Link {
        expected: Some(expected),
        reason: Some(observed),
        ..link(Status::Failed)
    };
    let [client, server] = match measure(hub, plan, provider, ranks) {
        Ok(measured) => measured,
        Err(_) if let Some(excuse) = excuse(hub, ranks) => {
            return Link { reason: Some(excuse), ..link(Status::Skipped) };
        }
        Err(error) => return failed("a connection that carries messages both ways".into(), error),
    };
    let (latency, rates) =
        (client.half_rtt_us, [server.received_gbit_per_s, client.received_gbit_per_s]);
    let judged = match (plan.args.links.max_latency.zip(latency), plan.args.links.min_bandwidth) {
        (Some((most, latency)), _) if latency > most => failed(
            format!("half a round trip in at most {most} µs"),
            format!("{} µs", figure(latency)),
        ),
        (_, Some(least)) if rates.iter().any(|rate| *rate < least) => {
            let [there, back] = rates.map(figure);
            failed(
                format!("at least {least} Gb/s each way"),
                format!("{there} Gb/s from rank {}, and {back} back", ranks[0]),
            )
        }
        _ => link(Status::Passed),
    };
    Link { half_rtt_us: latency, gbit_per_s: Some(rates), ..judged }
}

/// Every pair of all ranks, in order. Those of a rank that cannot take part are skipped.
pub(super) fn check_all(hub: &Hub, plan: &Plan<'_>, provider: &str) -> Vec<Link> {
    let rounds = rounds(&hub.ranks_with(provider));
    let progress = Progress::new(provider, "links", rounds.iter().map(Vec::len).sum());
    let mut checked = HashMap::new();
    for round in rounds.iter().take_while(|_| !hub.is_interrupted()) {
        for link in in_parallel(round, |ranks| check(hub, plan, provider, ranks)) {
            if link.status == Status::Failed {
                let [one, other] = link.ranks.map(|rank| hub.host(rank));
                progress
                    .note(format_args!("{provider}: the link between {one} and {other} failed"));
            }
            progress.advance();
            checked.insert(link.ranks, link);
        }
    }
    let hosts = hub.hosts();
    let unchecked = |ranks: Pair| {
        let absent = ranks.map(|rank| &hosts[rank]).into_iter().find(|host| host.problem.is_some());
        let reason =
            absent.map_or("the run was interrupted".into(), |host| format!("{host} took no part"));
        Link { reason: Some(reason), ..Link::new(provider, ranks, Status::Skipped) }
    };
    let pairs =
        (0..hosts.len()).flat_map(|one| (one + 1..hosts.len()).map(move |other| [one, other]));
    let mut links: Vec<_> =
        pairs.map(|ranks| checked.remove(&ranks).unwrap_or_else(|| unchecked(ranks))).collect();
    look_again(hub, plan, &mut links);
    links
}

/// A link may have been slow only because others ran beside it, so it gets a turn alone.
fn look_again(hub: &Hub, plan: &Plan<'_>, links: &mut [Link]) {
    let mark = outliers::marker(links, |ranks| hub.share_a_host(ranks));
    links.iter_mut().for_each(&mark);
    let slow = links.iter_mut().filter(|link| link.is_bad() && link.half_rtt_us.is_some());
    for link in slow.take(MOST_SECOND_LOOKS).take_while(|_| !hub.is_interrupted()) {
        let again = check(hub, plan, &link.backend, link.ranks);
        if again.status != Status::Skipped {
            *link = again;
            mark(link);
        }
    }
}

pub(super) fn add_reruns(hub: &Hub, plan: &Plan<'_>, links: &mut [Link]) {
    for link in links.iter_mut().filter(|link| link.is_bad()) {
        link.rerun = Some(rerun::across(hub, plan, &link.backend, link.ranks, None));
    }
}
