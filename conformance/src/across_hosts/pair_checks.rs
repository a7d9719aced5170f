//! The quick check of every pair of ranks, in parallel rounds.

use std::collections::HashMap;
use std::time::Duration;

use evfab_cluster::pairing::{Pair, in_parallel, rounds};
use evfab_cluster::{ProcessPair, Task};

use super::probe::{Measured, Ready, Start};
use super::{CheckTask, Checking, outliers};
use crate::Status;
use crate::report::PairCheck;
use crate::statistics::figure;

/// For connecting, and for each message.
const TIME_TO_ANSWER: Duration = Duration::from_secs(5);
const TIME_FOR_A_LINK: Duration = Duration::from_secs(60);
/// Each takes a round of its own.
const MOST_SECOND_LOOKS: usize = 32;

impl Checking<'_> {
    fn measure(self, ranks: Pair) -> Result<[Measured; 2], String> {
        let factor = u32::from(self.check.patience.max(1));
        let mut probes =
            ProcessPair::new(self.coordinator, self.provider, ranks, TIME_FOR_A_LINK * factor);
        (0..2).for_each(|side| probes.start(side, Task::new(CheckTask::ProbeLink)));
        let [_, Ready { listening, key }] = [probes.receive(0)?, probes.receive(1)?];
        for (side, connect_to) in [(1, None), (0, Some(listening))] {
            probes.tell(side, &Start { connect_to, key, patience: TIME_TO_ANSWER * factor });
        }
        Ok([probes.receive(0)?, probes.receive(1)?])
    }

    pub(super) fn check_pair(self, ranks: Pair) -> PairCheck {
        let link = |status| PairCheck::new(self.provider, ranks, status);
        let failed = |expected: String, observed: String| PairCheck {
            expected: Some(expected),
            reason: Some(observed),
            ..link(Status::Failed)
        };
        let [client, server] = match self.measure(ranks) {
            Ok(measured) => measured,
            Err(_) if let Some(excuse) = self.excuse(ranks) => {
                return PairCheck { reason: Some(excuse), ..link(Status::Skipped) };
            }
            Err(error) => {
                return failed("a connection that carries messages both ways".into(), error);
            }
        };
        let (latency, rates) =
            (client.half_rtt_us, [client.sent_gbit_per_s, server.sent_gbit_per_s]);
        let judged = match (self.check.max_latency_us.zip(latency), self.check.min_gbit_per_s) {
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
        PairCheck { half_rtt_us: latency, gbit_per_s: Some(rates), ..judged }
    }

    /// Every pair of all ranks, in order. Those of a rank that cannot take part are skipped.
    pub(super) fn check_all_pairs(self) -> Vec<PairCheck> {
        let Self { coordinator, observer, provider, .. } = self;
        let rounds = rounds(&coordinator.ranks_with(provider));
        observer.begin(provider, "links", rounds.iter().map(Vec::len).sum());
        let mut checked = HashMap::new();
        for round in rounds.iter().take_while(|_| !coordinator.is_interrupted()) {
            for link in in_parallel(round, |ranks| self.check_pair(ranks)) {
                if link.status == Status::Failed {
                    let [one, other] = link.ranks.map(|rank| coordinator.host(rank));
                    observer
                        .note(&format!("{provider}: the link between {one} and {other} failed"));
                }
                observer.advance();
                checked.insert(link.ranks, link);
            }
        }
        let hosts = coordinator.hosts();
        let unchecked = |ranks: Pair| {
            let absent =
                ranks.map(|rank| &hosts[rank]).into_iter().find(|host| host.problem.is_some());
            let reason = absent
                .map_or("the run was interrupted".into(), |host| format!("{host} took no part"));
            PairCheck { reason: Some(reason), ..PairCheck::new(provider, ranks, Status::Skipped) }
        };
        let pairs =
            (0..hosts.len()).flat_map(|one| (one + 1..hosts.len()).map(move |other| [one, other]));
        let mut links: Vec<_> =
            pairs.map(|ranks| checked.remove(&ranks).unwrap_or_else(|| unchecked(ranks))).collect();
        self.check_slow_pairs_again(&mut links);
        links
    }

    /// A link may have been slow only because others ran beside it, so it gets a turn alone.
    fn check_slow_pairs_again(self, links: &mut [PairCheck]) {
        let coordinator = self.coordinator;
        let mark = outliers::marker(links, |ranks| coordinator.share_a_host(ranks));
        links.iter_mut().for_each(&mark);
        let slow = links.iter_mut().filter(|link| link.is_bad() && link.half_rtt_us.is_some());
        for link in slow.take(MOST_SECOND_LOOKS).take_while(|_| !coordinator.is_interrupted()) {
            let again = self.check_pair(link.ranks);
            if again.status != Status::Skipped {
                *link = again;
                mark(link);
            }
        }
    }
}
