//! The sources and sinks of simulated runs.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

use evfab_api::Time;
use evfab_event_builder::{Block, PackError, Packer, Sink, Source, Supply};

use crate::record::{Record, payload_within};

/// The id of each trigger. The default is its number.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ids {
    pub first: u64,
    /// Each trigger has an id of this many more to choose from.
    pub spread: u64,
    /// After every so many triggers, so many ids are left out.
    pub gaps: Option<(u64, u64)>,
}

fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 31).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (value ^ value >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32
}

impl Ids {
    pub fn of(self, trigger: u64) -> u64 {
        let skipped =
            self.gaps.map_or(0, |(every, length)| (trigger / every).saturating_mul(length));
        let spread = trigger * (self.spread + 1) + mix(trigger) % (self.spread + 1);
        skipped.saturating_add(self.first + spread)
    }

    /// The first trigger with this id or a higher one.
    fn trigger_from(self, id: u64) -> u64 {
        let (mut low, mut high) = (0, 1 << 24);
        while low < high {
            let middle = (low + high) / 2;
            if self.of(middle) < id { low = middle + 1 } else { high = middle }
        }
        low
    }
}

/// How one node's source and sink behave.
#[derive(Clone, Debug, Default)]
pub struct Habits {
    /// Trigger k happens at k times this, and a restarted source has only later ones. Without it,
    /// the source gives any event that it is asked for, even again.
    pub trigger_period: Option<Duration>,
    pub ids: Ids,
    /// Of 100 triggers, the source has no fragment for this many.
    pub lacks_percent: u64,
    pub has_all_until: u64,
    /// After this many triggers it waits for ever, or ends if `says_end`.
    pub triggers: Option<u64>,
    pub says_end: bool,
    /// It knows after a restart what it has supplied.
    pub stores_position: bool,
    /// The source supplies nothing in this time.
    pub dry: Range<Time>,
    /// The sink's time for each block.
    pub sink_time: Duration,
    /// The sink takes nothing from then on.
    pub hangs_at: Option<Time>,
}

pub struct TestSource {
    pub rank: usize,
    pub habits: Habits,
    pub born: Time,
    pub record: Rc<RefCell<Record>>,
}

impl Source for TestSource {
    fn can_replay(&self) -> bool {
        self.habits.trigger_period.is_none()
    }

    fn resume_at(&self) -> Option<u64> {
        let record = self.record.borrow();
        let last = record.supplied.iter().rfind(|(_, source)| *source == self.rank);
        self.habits.stores_position.then(|| last.map_or(0, |(id, _)| id + 1))
    }

    fn fill(&mut self, packer: &mut Packer) -> Supply {
        let Habits { ids, trigger_period, lacks_percent, triggers, says_end, ref dry, .. } =
            self.habits;
        if dry.contains(&packer.now()) {
            return Supply::At(dry.end);
        }
        let period = trigger_period.map(|period| period.as_nanos() as u64);
        let missed = period
            .filter(|_| self.born > Time::ZERO)
            .map_or(0, |period| self.born.as_nanos() / period + 1);
        for trigger in ids.trigger_from(packer.next_event()).max(missed).. {
            let id = ids.of(trigger);
            if packer.is_full() {
                break;
            } else if triggers.is_some_and(|last| trigger >= last) {
                return if says_end { Supply::End } else { Supply::At(Time::NEVER) };
            } else if let Some(period) =
                period.filter(|period| trigger * period > packer.now().as_nanos())
            {
                return Supply::At(Time::from_nanos(trigger * period));
            } else if trigger >= self.habits.has_all_until
                && mix(trigger ^ (self.rank as u64 + 1) << 32) % 100 < lacks_percent
            {
                packer.skip_to(id + 1);
                continue;
            }
            match packer.push_at(id, &payload_within(id, self.rank, packer.max_payload())) {
                Err(PackError::Full) => break,
                pushed => pushed.unwrap(),
            }
            let record = &mut *self.record.borrow_mut();
            record.supplied_twice += usize::from(!record.supplied.insert((id, self.rank)));
        }
        Supply::More
    }
}

pub struct TestSink {
    pub rank: usize,
    pub habits: Habits,
    pub now: Time,
    pub busy_until: Time,
    pub record: Rc<RefCell<Record>>,
}

impl Sink for TestSink {
    fn take(&mut self, block: Block) {
        assert!(self.now >= self.busy_until, "the sink was not ready");
        self.busy_until = self.now + self.habits.sink_time;
        self.record.borrow_mut().deliver(&block, self.rank, self.now);
    }

    fn ready_at(&mut self, now: Time, _: &Waker) -> Time {
        self.now = now;
        if self.habits.hangs_at.is_some_and(|time| now >= time) {
            Time::NEVER
        } else {
            self.busy_until
        }
    }
}
