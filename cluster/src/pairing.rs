//! Which ranks meet, and when. No rank is in two pairs at a time.

/// Two ranks.
pub type Pair = [usize; 2];

/// Every pair once, in as few rounds as can be.
pub fn rounds(ranks: &[usize]) -> Vec<Vec<Pair>> {
    // The circle method: the last place stays, and is empty for an odd number.
    let turning = ranks.len().next_multiple_of(2).saturating_sub(1);
    let round = |turn: usize| {
        let across = (1..=turning / 2)
            .map(|step| [(turn + step) % turning, (turn + turning - step) % turning]);
        let places = across.chain([[turn, turning]]).filter(|[_, other]| *other < ranks.len());
        places.map(|[one, other]| [ranks[one.min(other)], ranks[one.max(other)]]).collect()
    };
    (0..turning).map(round).filter(|pairs: &Vec<Pair>| !pairs.is_empty()).collect()
}

/// Pairs that cover as many of `wanted` as one round can. Partners come from `able`, by the
/// highest `merit`, which is `None` for two that must not meet.
pub fn cover(wanted: &[usize], able: &[usize], merit: impl Fn(Pair) -> Option<u8>) -> Vec<Pair> {
    let is_wanted: std::collections::HashSet<_> = wanted.iter().collect();
    let (mut free, mut pairs) = (able.to_vec(), Vec::new());
    let with = |one: usize, other: usize| [one.min(other), one.max(other)];
    // A rank with little choice chooses first.
    let choices = |rank: usize| able.iter().filter_map(|other| merit(with(rank, *other))).count();
    let mut wanted = wanted.to_vec();
    wanted.sort_by_cached_key(|rank| choices(*rank));
    for rank in wanted {
        if !free.contains(&rank) {
            continue;
        }
        let partners = free.iter().rev().filter(|other| **other != rank);
        let rated = partners.filter_map(|other| {
            Some((merit(with(rank, *other))?, is_wanted.contains(other), *other))
        });
        if let Some((.., other)) = rated.max_by_key(|(merit, is_wanted, _)| (*merit, *is_wanted)) {
            free.retain(|free| ![rank, other].contains(free));
            pairs.push(with(rank, other));
        }
    }
    pairs
}

/// Works on all pairs at once.
pub fn in_parallel<R: Send>(pairs: &[Pair], work: impl Fn(Pair) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let start = |pair: &Pair| {
            let (pair, work) = (*pair, &work);
            std::thread::Builder::new().spawn_scoped(scope, move || work(pair)).map_err(|_| pair)
        };
        let started: Vec<_> = pairs.iter().map(start).collect();
        let finish = |started: Result<std::thread::ScopedJoinHandle<'_, R>, Pair>| match started {
            Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Err(pair) => work(pair),
        };
        started.into_iter().map(finish).collect()
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_pair_meets_once_and_no_rank_twice_in_a_round() {
        for count in 0..20usize {
            let ranks: Vec<_> = (0..count).map(|place| place * 3).collect();
            let rounds = rounds(&ranks);
            let pairs: Vec<_> = rounds.concat();
            assert_eq!(pairs.len(), count * count.saturating_sub(1) / 2);
            assert_eq!(pairs.iter().collect::<HashSet<_>>().len(), pairs.len());
            assert!(rounds.len() <= count && pairs.iter().all(|[one, other]| one < other));
            for round in rounds {
                assert_eq!(
                    round.as_flattened().iter().collect::<HashSet<_>>().len(),
                    2 * round.len()
                );
            }
        }
    }

    #[test]
    fn a_cover_avoids_bad_links_prefers_other_hosts_and_borrows_a_partner() {
        let all = [0, 1, 2, 3];
        assert_eq!(cover(&all, &all, |_| Some(0)), [[0, 1], [2, 3]]);
        assert_eq!(cover(&all, &all, |pair| (pair != [2, 3]).then_some(0)), [[0, 2], [1, 3]]);
        assert_eq!(cover(&all, &all, |[a, b]| Some((a / 2 != b / 2).into())), [[0, 2], [1, 3]]);
        assert_eq!(cover(&[3], &all, |_| Some(0)), [[0, 3]]);
        assert!(cover(&[3], &all, |_| None).is_empty());
    }
}
