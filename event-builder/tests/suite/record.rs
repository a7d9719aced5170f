//! What sources supplied and sinks received, noted without the help of the nodes' own counts.

use std::collections::{BTreeMap, BTreeSet};

use evfab_api::Time;
use evfab_event_builder::{Account, Block, Integrity, Stats};

#[derive(Debug)]
pub struct Delivered {
    pub builder: usize,
    pub missing: Vec<usize>,
    pub at: Time,
}

#[derive(Default)]
pub struct Record {
    /// Each event and source.
    pub supplied: BTreeSet<(u64, usize)>,
    pub supplied_twice: usize,
    pub delivered: BTreeMap<u64, Delivered>,
    /// The last counts of each life that has ended.
    pub lives: Vec<Stats>,
    pub errors: Vec<String>,
}

pub fn payload(event: u64, source: usize) -> Vec<u8> {
    let text = format!("{source}:{event}:").repeat(8);
    text.as_bytes()[..(event as usize + source) % 25].to_vec()
}

impl Record {
    pub fn deliver(&mut self, block: &Block, builder: usize, nodes: usize, at: Time) {
        for event in block.events() {
            let id = event.id();
            let mut missing: Vec<_> = (0..nodes).collect();
            for fragment in event.fragments() {
                assert!(
                    self.supplied.contains(&(id, fragment.source)),
                    "{fragment:?} of {id} is made up"
                );
                assert_eq!(fragment.payload, payload(id, fragment.source));
                missing.retain(|source| *source != fragment.source);
            }
            assert_eq!(event.missing().collect::<Vec<_>>(), missing);
            let integrity =
                if missing.is_empty() { Integrity::Whole } else { Integrity::Incomplete };
            assert_eq!(event.integrity(), integrity);
            let earlier = self.delivered.insert(id, Delivered { builder, missing, at });
            assert!(
                earlier.is_none(),
                "event {id} came to {builder} at {at:?}, and before: {earlier:?}"
            );
        }
    }

    /// The nodes' account, after checking it against the record.
    pub fn account(&self) -> Account {
        let account = Account::of(&self.lives);
        let span = match (self.supplied.first(), self.supplied.last()) {
            (Some(first), Some(last)) => first.0..last.0 + 1,
            _ => 0..0,
        };
        let whole = self.delivered.values().filter(|event| event.missing.is_empty()).count();
        let lost = span.clone().filter(|event| !self.delivered.contains_key(event)).count();
        let recorded = [span.count(), whole, self.delivered.len() - whole, 0, lost];
        let Account { total, built, incomplete, corrupt, lost, .. } = account;
        assert_eq!([total, built, incomplete, corrupt, lost], recorded.map(|count| count as u64));
        account
    }

    /// The events delivered in a time.
    pub fn between(&self, from: Time, to: Time) -> impl Iterator<Item = &Delivered> {
        self.delivered.values().filter(move |event| (from..to).contains(&event.at))
    }
}
