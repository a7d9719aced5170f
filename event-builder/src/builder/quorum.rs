//! The rule by which at most one builder may deliver an id.
//!
//! A source covers an id with at most one message, which goes to one builder. A builder delivers
//! the id only if the sources that covered it here outnumber those that may have done so elsewhere.
//! Two builders cannot both find that. Sources that are known to have covered it nowhere, because
//! they said so or had ended, count on neither side.

use crate::Config;
use crate::config::Ranks;

/// What a builder knows of one source and one id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Word {
    /// Its message is here.
    Here,
    /// It sent no message to any builder.
    Nothing,
    Unheard,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Voter {
    pub(crate) is_sparse: bool,
    /// It sends nothing from this id on, unless it restarts.
    pub(crate) ended_at: Option<u64>,
    /// Where it first ended. If it restarts, it counts as little as a sparse source from there on,
    /// since some builder may not know that it is back.
    first_ended_at: Option<u64>,
}

impl Voter {
    pub(crate) fn end_at(&mut self, id: u64) {
        self.ended_at = Some(id);
        self.first_end_at(id);
    }

    pub(crate) fn first_end_at(&mut self, id: u64) {
        self.first_ended_at.get_or_insert(id);
    }

    pub(crate) fn first_ended_at(&self) -> Option<u64> {
        self.first_ended_at
    }

    /// Sparse sources decide only where no other has a say, so their death cannot stop a run.
    pub(crate) fn counts_at(&self, id: u64) -> bool {
        !self.is_sparse && self.first_ended_at.is_none_or(|end| id < end)
    }
}

/// The sources of a run, by index.
#[derive(Debug)]
pub(crate) struct Quorum {
    pub(crate) voters: Vec<Voter>,
    /// The user's choice in place of a majority.
    chosen: Option<usize>,
}

impl Quorum {
    pub(crate) fn new(config: &Config) -> Self {
        let voter = |rank| Voter { is_sparse: config.sparse.contains(rank), ..Voter::default() };
        Self { voters: Ranks::sources(config).iter().map(voter).collect(), chosen: config.quorum }
    }

    /// How many of `voters` must be in reach for a run to go on. One of two is enough for a part.
    pub(crate) fn needed_of(&self, voters: usize) -> usize {
        match self.chosen {
            Some(chosen) => chosen.saturating_sub(self.voters.len() - voters).max(1),
            None if voters == 2 => 1,
            None => voters / 2 + 1,
        }
    }

    pub(crate) fn can_be_met(&self) -> bool {
        let left = self.voters.iter().filter(|voter| voter.is_sparse || voter.ended_at.is_none());
        self.chosen.is_none_or(|chosen| left.count() >= chosen)
    }

    /// Whether `id`, which lies in `block`, may be delivered with these words of the sources.
    pub(super) fn allows(&self, id: u64, block: u64, words: &[Word]) -> bool {
        let has_say = |(index, word): &(usize, &Word)| {
            **word != Word::Nothing && self.voters[*index].counts_at(id)
        };
        let any_has_say = words.iter().enumerate().any(|entry| has_say(&entry));
        let votes = || {
            let all = words.iter().enumerate().filter(|(_, word)| **word != Word::Nothing);
            all.filter(|entry| !any_has_say || has_say(entry)).map(|(_, word)| *word)
        };
        let here = votes().filter(|word| *word == Word::Here).count();
        let unheard = votes().count() - here;
        match self.chosen {
            Some(chosen) => {
                let is_safe = chosen > words.len() / 2;
                let is_there = |(word, voter): &(&Word, &Voter)| {
                    **word == Word::Here || (**word == Word::Nothing && voter.is_sparse)
                };
                words.iter().zip(&self.voters).filter(is_there).count() >= chosen
                    && (here > unheard || !is_safe)
            }
            // Two have no majority but both. So that either can go on alone, they take turns.
            None if (here, unheard) == (1, 1) => {
                votes().nth(block as usize % 2) == Some(Word::Here)
            }
            None => here > unheard,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        /// Each source sends to builder 0, 1 or 2, or has nothing, which each builder may know.
        #[test]
        fn two_builders_never_both_deliver(
            sources in prop::collection::vec((0..4usize, any::<[bool; 3]>()), 1..8),
            block in 0..2u64,
            above_majority in prop::option::of(0..2usize),
        ) {
            let voter = |(_, [is_sparse, ..]): &(_, [bool; 3])| Voter { is_sparse: *is_sparse, ..Voter::default() };
            let chosen = above_majority.map(|more| sources.len() / 2 + 1 + more);
            let quorum = Quorum { voters: sources.iter().map(voter).collect(), chosen };
            let delivers = |builder: usize| {
                let word = |(target, known): &(usize, [bool; 3])| match *target {
                    3 if known[1 + builder] => Word::Nothing,
                    target if target == builder => Word::Here,
                    _ => Word::Unheard,
                };
                quorum.allows(0, block, &sources.iter().map(word).collect::<Vec<_>>())
            };
            prop_assert!(!(delivers(0) && delivers(1)));
        }
    }
}
