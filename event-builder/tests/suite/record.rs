//! What sources supplied and sinks received, noted without the help of the nodes' own counts.

use std::collections::{BTreeMap, BTreeSet};

use evfab_api::Time;
use evfab_event_builder::{Account, Block, Config, Integrity, Stats};

#[derive(Debug)]
pub struct Delivered {
    pub builder: usize,
    pub fragments: usize,
    pub missing: Vec<usize>,
    pub at: Time,
}

#[derive(Default)]
pub struct Record {
    pub config: Option<Config>,
    /// Each event and source.
    pub supplied: BTreeSet<(u64, usize)>,
    pub supplied_twice: usize,
    pub delivered: BTreeMap<u64, Delivered>,
    /// The last counts of each life that has ended.
    pub lives: Vec<Stats>,
    pub errors: Vec<String>,
}

pub fn payload(event: u64, source: usize) -> Vec<u8> {
    payload_within(event, source, 24)
}

pub fn payload_within(event: u64, source: usize, longest: usize) -> Vec<u8> {
    let len = (event as usize % 1000 * (longest / 25 + 1) + source) % (longest + 1);
    format!("{source}:{event}:").bytes().cycle().take(len).collect()
}

impl Record {
    pub fn deliver(&mut self, block: &Block, builder: usize, at: Time) {
        let config = self.config.as_ref().unwrap();
        let is_required =
            |rank: &usize| config.role(*rank).is_source() && !config.sparse.contains(rank);
        let mut bytes = 0;
        for event in block.events() {
            let id = event.id();
            let mut missing: Vec<_> = (0..config.addresses.len()).filter(is_required).collect();
            for fragment in event.fragments() {
                let (source, longest) =
                    (fragment.source, config.fragment_size_of(fragment.source) - 24);
                assert!(self.supplied.contains(&(id, source)), "{fragment:?} of {id} is made up");
                assert_eq!(fragment.payload, payload_within(id, source, longest));
                missing.retain(|other| *other != source);
                bytes += 24 + fragment.payload.len();
            }
            assert_eq!(event.missing().collect::<Vec<_>>(), missing);
            let integrity =
                if missing.is_empty() { Integrity::Whole } else { Integrity::Incomplete };
            assert_eq!(event.integrity(), integrity);
            let fragments = event.fragments().count();
            assert!(fragments > 0 && block.ids().contains(&id));
            let earlier = self.delivered.insert(id, Delivered { builder, fragments, missing, at });
            assert!(
                earlier.is_none(),
                "event {id} came to {builder} at {at:?}, and before: {earlier:?}"
            );
        }
        assert_eq!(block.messages().map(|(_, message)| message.len()).sum::<usize>(), bytes);
    }

    /// The nodes' account, after checking it against the record.
    pub fn account(&self) -> Account {
        let account = Account::of(&self.lives);
        let ids: BTreeSet<_> = self.supplied.iter().map(|(id, _)| *id).collect();
        let span = ids.first().zip(ids.last()).map_or(0, |(first, last)| last + 1 - first);
        // Where no source leaves ids out, those that happened while all were down are events too.
        let has_gaps = self.lives.iter().any(|life| life.has_gaps);
        let total = if has_gaps { ids.len() as u64 } else { span };
        let whole = self.delivered.values().filter(|event| event.missing.is_empty()).count() as u64;
        let delivered = self.delivered.len() as u64;
        let fragments: usize = self.delivered.values().map(|event| event.fragments).sum();
        let fragments_lost = (self.supplied.len() + self.supplied_twice - fragments) as u64;
        assert_eq!(
            [account.built, account.incomplete, account.corrupt, account.losses.total()],
            [whole, delivered - whole, 0, fragments_lost],
            "{account}"
        );
        if fragments_lost == 0 || !has_gaps || self.lives.iter().all(|life| life.ids_read.is_some())
        {
            assert_eq!([account.total, account.lost], [total, total - delivered], "{account}");
        }
        // As in a run that is too long for the lists of ids.
        let mut lives = self.lives.clone();
        lives.iter_mut().for_each(|life| life.ids_read = None);
        let bound = Account::of(&lives);
        assert!(self.supplied_twice > 0 || bound.lost <= total - delivered, "{bound}");
        assert_eq!(bound.losses, account.losses);
        account
    }

    /// The events delivered in a time.
    pub fn between(&self, from: Time, to: Time) -> impl Iterator<Item = &Delivered> {
        self.delivered.values().filter(move |event| (from..to).contains(&event.at))
    }
}
