//! Processes that this one waits for, on any host: what they say, and how long each has been silent.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::task::{Heard, Process};

const LOOK_EVERY: Duration = Duration::from_millis(50);
/// A longer time between two looks was this process's own pause, which counts against no other.
const LONGEST_LOOK: Duration = Duration::from_secs(1);

pub(crate) type Deliver = Box<dyn FnMut(Heard) + Send>;

/// The caller's number for a process, and the count of starts that tells it from earlier ones.
type Origin = (usize, u64);

struct Child {
    process: Box<dyn Process>,
    start: u64,
    heard_at: Duration,
}

/// Dropping it kills them all.
pub(crate) struct Supervisor {
    children: BTreeMap<usize, Child>,
    starts: u64,
    sender: Sender<(Origin, Heard)>,
    inbox: Receiver<(Origin, Heard)>,
    elapsed: Duration,
    looked: Instant,
}

impl Supervisor {
    pub(crate) fn new() -> Self {
        let ((sender, inbox), (children, starts, elapsed)) = (mpsc::channel(), Default::default());
        Self { children, starts, sender, inbox, elapsed, looked: Instant::now() }
    }

    /// `start` gets the way to report its process, also if that cannot be started.
    pub(crate) fn start(&mut self, number: usize, start: impl FnOnce(Deliver) -> Box<dyn Process>) {
        self.starts += 1;
        let (origin, sender) = ((number, self.starts), self.sender.clone());
        let process = start(Box::new(move |heard| drop(sender.send((origin, heard)))));
        self.children.insert(number, Child { process, start: self.starts, heard_at: self.elapsed });
    }

    pub(crate) fn tell(&self, number: usize, message: &impl Serialize) {
        if let Some(child) = self.children.get(&number) {
            child.process.send_line(serde_json::to_string(message).unwrap_or_default());
        }
    }

    /// Nothing more is heard of it, so that nobody waits for one that the kernel cannot end.
    pub(crate) fn kill(&mut self, number: usize) {
        self.children.remove(&number);
    }

    /// Waits a moment for a line or an end.
    pub(crate) fn hear(&mut self) -> Option<(usize, Heard)> {
        let received = self.inbox.recv_timeout(LOOK_EVERY);
        let looked = std::mem::replace(&mut self.looked, Instant::now());
        self.elapsed += (self.looked - looked).min(LONGEST_LOOK);
        let ((number, start), heard) = received.ok()?;
        let child = self.children.get_mut(&number).filter(|child| child.start == start)?;
        child.heard_at = self.elapsed;
        if matches!(heard, Heard::Ended(_)) {
            self.children.remove(&number);
        }
        Some((number, heard))
    }

    /// The next line or end, unless `patience` passes first or no process is left.
    pub(crate) fn hear_within(&mut self, patience: Duration) -> Option<(usize, Heard)> {
        let end = self.elapsed + patience;
        while self.elapsed < end && !self.is_empty() {
            if let Some(heard) = self.hear() {
                return Some(heard);
            }
        }
        None
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.children.is_empty()
    }

    /// The time that this has spent waiting.
    pub(crate) fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// Each running process, with the time since its last line or its start.
    pub(crate) fn silences(&self) -> impl Iterator<Item = (usize, Duration)> {
        self.children.iter().map(|(number, child)| (*number, self.elapsed - child.heard_at))
    }
}
