//! Links that work, but much worse than their like.

use evfab_cluster::pairing::Pair;

use crate::Status;
use crate::report::PairCheck;
use crate::statistics::{Spread, figure};

/// An outlier is worse than the median by this factor.
const FACTOR: f64 = 2.0;
const FEWEST_TO_COMPARE: usize = 3;

/// The medians of a group of links.
#[derive(Clone, Copy)]
struct Usual {
    latency: f64,
    bandwidth: f64,
}

impl Usual {
    fn of<'a>(links: impl Iterator<Item = &'a PairCheck>) -> Option<Self> {
        let (latencies, rates): (Vec<_>, Vec<_>) =
            links.filter_map(|link| link.half_rtt_us.zip(link.gbit_per_s)).unzip();
        if latencies.len() < FEWEST_TO_COMPARE {
            return None;
        }
        // Of two medians the better: one bad host of four spoils half the links.
        Some(Self {
            latency: Spread::of(latencies.into_iter())?.middle[0],
            bandwidth: Spread::of(rates.into_iter().flatten())?.middle[1],
        })
    }

    fn difference(self, link: &PairCheck) -> Option<String> {
        let (latency, [there, back]) = link.half_rtt_us.zip(link.gbit_per_s)?;
        let late = (latency > self.latency * FACTOR).then(|| {
            let [own, usual] = [latency, self.latency].map(figure);
            format!("half a round trip takes {own} µs, and the median is {usual}")
        });
        let slow = (there.min(back) * FACTOR < self.bandwidth).then(|| {
            let [own, usual] = [there.min(back), self.bandwidth].map(figure);
            let from = link.ranks[usize::from(back < there)];
            format!("it carries {own} Gb/s from rank {from}, and the median is {usual}")
        });
        late.into_iter().chain(slow).reduce(|late, slow| format!("{late}; {slow}"))
    }
}

/// Returns what sets a link's `outlier`, by comparing it with these. Links within a host are far
/// faster, so they are a group apart.
pub(super) fn marker<S: Fn(Pair) -> bool>(
    links: &[PairCheck],
    share_a_host: S,
) -> impl Fn(&mut PairCheck) + use<S> {
    let usual = [false, true]
        .map(|within| Usual::of(links.iter().filter(|link| share_a_host(link.ranks) == within)));
    move |link| {
        let usual =
            usual[usize::from(share_a_host(link.ranks))].filter(|_| link.status == Status::Passed);
        link.outlier = usual.and_then(|usual| usual.difference(link));
    }
}

/// The ranks of which most links are bad, each with how many of how many. There the host or its
/// cable is the likely cause.
pub(super) fn suspects(links: &[PairCheck], ranks: usize) -> Vec<(usize, [usize; 2])> {
    let mut counts = vec![[0; 2]; ranks];
    for link in links.iter().filter(|link| link.status != Status::Skipped) {
        for rank in link.ranks {
            counts[rank][0] += usize::from(link.is_bad());
            counts[rank][1] += 1;
        }
    }
    let is_suspect = |(_, [bad, all]): &(usize, [usize; 2])| *bad >= 2 && 2 * bad > *all;
    counts.into_iter().enumerate().filter(is_suspect).collect()
}

#[cfg(test)]
mod tests {
    use evfab_cluster::pairing::rounds;

    use super::*;

    /// The links of four ranks, marked.
    fn marked(
        measure: impl Fn(Pair) -> (f64, [f64; 2]),
        share_a_host: fn(Pair) -> bool,
    ) -> Vec<PairCheck> {
        let link = |ranks| {
            let (latency, bandwidth) = measure(ranks);
            PairCheck {
                half_rtt_us: Some(latency),
                gbit_per_s: Some(bandwidth),
                ..PairCheck::new("tcp", ranks, Status::Passed)
            }
        };
        let mut links: Vec<_> = rounds(&[0, 1, 2, 3]).concat().into_iter().map(link).collect();
        let mark = marker(&links, share_a_host);
        links.iter_mut().for_each(mark);
        links.retain(PairCheck::is_bad);
        links
    }

    #[test]
    fn a_link_that_is_slow_one_way_is_named_with_its_direction() {
        let links = marked(
            |pair| (2.0 + pair[0] as f64, [90.0, if pair == [1, 2] { 9.0 } else { 99.0 }]),
            |_| false,
        );
        assert_eq!(links.len(), 1);
        assert_eq!(
            links[0].outlier.as_deref(),
            Some("it carries 9.00 Gb/s from rank 2, and the median is 90.0")
        );
        assert!(suspects(&links, 4).is_empty());
    }

    #[test]
    fn one_bad_host_of_four_is_found() {
        let links =
            marked(|pair| (if pair.contains(&3) { 50.0 } else { 2.0 }, [90.0; 2]), |_| false);
        assert_eq!(suspects(&links, 4), [(3, [3, 3])]);
    }

    #[test]
    fn links_within_a_host_set_no_standard_for_the_others() {
        let on_first_host: fn(Pair) -> bool = |pair| !pair.contains(&3);
        assert!(
            marked(|pair| (if on_first_host(pair) { 1.0 } else { 9.0 }, [90.0; 2]), on_first_host)
                .is_empty()
        );
    }
}
