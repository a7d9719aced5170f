//! A builder's answer to a source that joins a run under way.
//!
//! The source may have sent anything up to a window beyond the highest front that any builder told
//! it. This builder's own front may be older. So it asks the other sources where they are now, and
//! waits for so many answers that one comes from the majority behind that front.

use super::sources::{Reach, Sources, nth_highest};
use crate::node::record::{Mail, Record, Start};

#[derive(Clone, Copy, Debug, Default)]
struct Exchange {
    /// For a source that joins: the first question whose answers count.
    needs: Option<u32>,
    is_admitted: bool,
    asked: u32,
    answer: Option<(u32, u64)>,
}

#[derive(Debug)]
pub(super) struct Admission {
    exchanges: Vec<Exchange>,
    question: u32,
}

impl Admission {
    pub(super) fn new(sources: usize) -> Self {
        Self { exchanges: vec![Exchange::default(); sources], question: 0 }
    }

    pub(super) fn on_down(&mut self, source: usize) {
        self.exchanges[source] = Exchange::default();
    }

    pub(super) fn on_answer(&mut self, source: usize, question: u32, position: u64) {
        self.exchanges[source].answer = Some((question, position));
    }

    /// Asks, and answers those that it can. `highest` is the furthest id that came to this builder.
    pub(super) fn advance(&mut self, sources: &Sources, highest: u64, mail: &mut Mail) {
        let with_reach = |reach| {
            (0..sources.views.len()).filter(move |source| sources.views[*source].reach == reach)
        };
        let mut is_anyone_waiting = false;
        for joiner in with_reach(Reach::Joining) {
            if self.exchanges[joiner].is_admitted {
                continue;
            }
            let question = *self.exchanges[joiner].needs.get_or_insert_with(|| {
                self.question += 1;
                self.question
            });
            match self.start(sources, question, highest) {
                Some(start) => {
                    mail.send(sources.ranks[joiner], Record::Start(start));
                    self.exchanges[joiner].is_admitted = true;
                }
                None => is_anyone_waiting = true,
            }
        }
        let has_started = |source: &usize| sources.views[*source].has_started();
        for source in with_reach(Reach::Running).filter(|_| is_anyone_waiting).filter(has_started) {
            if std::mem::replace(&mut self.exchanges[source].asked, self.question) != self.question
            {
                mail.send(sources.ranks[source], Record::Ask(self.question));
            }
        }
    }

    fn start(&self, sources: &Sources, question: u32, highest: u64) -> Option<Start> {
        let answer =
            |source: usize| self.exchanges[source].answer.filter(|(to, _)| *to >= question);
        let voters = sources.electorate();
        let mut positions: Vec<_> = voters.clone().filter_map(answer).map(|(_, at)| at).collect();
        let needed = sources.quorum.needed_of(voters.clone().count());
        let unheard = voters.clone().count() - positions.len();
        let known = sources.front().max(sources.last_end().unwrap_or(0));
        // Even if all unheard sources were in the leading majority, this many of the heard were too.
        if let Some(surely_there) = needed.checked_sub(unheard).filter(|count| *count > 0) {
            return Some(Start::Sure(known.max(nth_highest(&mut positions, surely_there)?)));
        }
        let is_heard =
            |source| answer(source).is_some() || sources.views[source].reach == Reach::Joining;
        let furthest = positions.into_iter().fold(known.max(highest), u64::max);
        voters.clone().all(is_heard).then_some(Start::Likely(furthest))
    }
}
