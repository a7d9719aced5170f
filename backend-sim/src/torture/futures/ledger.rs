//! What each end has sent and received, and what the futures' results promise of it.

use crate::torture::model::require;
use crate::torture::pattern;

/// A message begins with its number.
pub(super) const SHORTEST: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    /// Its future waits, was dropped, or has failed after the message was posted.
    Unknown,
    Accepted,
    NotSent,
}

struct Message {
    len: usize,
    fate: Fate,
    has_arrived: bool,
}

#[derive(Default)]
pub(super) struct Account {
    /// In the order of their futures' first polls.
    sent: Vec<Message>,
    /// The number of the last that arrived, plus one.
    passed: usize,
    /// Its close has said that all was delivered.
    pub(super) has_delivered: bool,
    /// It has received until its peer's close was reported.
    pub(super) has_read_to_the_end: bool,
    /// It began to close or abort before that.
    has_left_early: bool,
}

/// The two ends of a channel are at an even index and the next.
#[derive(Default)]
pub(super) struct Ledger {
    pub(super) ends: Vec<Account>,
}

fn tag(end: usize, number: usize) -> u64 {
    (end << 16 | number) as u64
}

impl Ledger {
    pub(super) fn new_channel(&mut self) -> usize {
        self.ends.resize_with(self.ends.len() + 2, Account::default);
        self.ends.len() / 2 - 1
    }

    /// Writes the next message of `end`, and returns its number.
    pub(super) fn fill(&mut self, end: usize, bytes: &mut [u8]) -> usize {
        let number = self.ends[end].sent.len();
        bytes[..SHORTEST].copy_from_slice(&(number as u16).to_le_bytes());
        pattern::fill(&mut bytes[SHORTEST..], tag(end, number));
        let message = Message { len: bytes.len(), fate: Fate::Unknown, has_arrived: false };
        self.ends[end].sent.push(message);
        number
    }

    pub(super) fn settle(&mut self, end: usize, number: usize, fate: Fate) {
        self.ends[end].sent[number].fate = fate;
        self.check(end, number);
    }

    pub(super) fn receive(&mut self, receiver: usize, bytes: &[u8]) {
        let end = receiver ^ 1;
        let Some((number, rest)) = bytes.split_first_chunk() else {
            panic!("a message is too short")
        };
        let (number, sender) = (usize::from(u16::from_le_bytes(*number)), &mut self.ends[end]);
        let len = sender.sent.get(number).map(|message| message.len);
        let is_whole =
            len == Some(bytes.len()) && rest == pattern::of(tag(end, number), rest.len());
        require!(2, is_whole, "message {number} of end {end} has changed");
        let earlier = std::mem::replace(&mut sender.passed, number + 1);
        require!(2, earlier <= number, "message {number} of end {end} came twice or too late");
        sender.sent[number].has_arrived = true;
        (earlier..=number).for_each(|number| self.check(end, number));
    }

    pub(super) fn leave(&mut self, end: usize) {
        self.ends[end].has_left_early = !self.ends[end].has_read_to_the_end;
    }

    fn check(&self, end: usize, number: usize) {
        let Message { fate, has_arrived, .. } = self.ends[end].sent[number];
        let is_gap = fate == Fate::Accepted && !has_arrived && number < self.ends[end].passed;
        require!(
            2,
            !is_gap,
            "message {number} of end {end} was accepted, and later ones passed it"
        );
        let is_ghost = fate == Fate::NotSent && has_arrived;
        require!(1, !is_ghost, "message {number} of end {end} came, though it counts as not sent");
    }

    pub(super) fn audit(&self, is_free_of_faults: bool) {
        for (end, sender) in self.ends.iter().enumerate() {
            let receiver = &self.ends[end ^ 1];
            let is_owed =
                sender.has_delivered && receiver.has_read_to_the_end && !receiver.has_left_early;
            let is_missing =
                |message: &Message| message.fate == Fate::Accepted && !message.has_arrived;
            let missing =
                sender.sent.iter().position(is_missing).filter(|_| is_owed && is_free_of_faults);
            require!(
                6,
                missing.is_none(),
                "end {end} closed well, and message {missing:?} never came"
            );
        }
    }
}
