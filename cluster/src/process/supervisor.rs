//! Processes that this one waits for, on any host: what they say, and how long each has been silent.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::child::ChildCommand;
use super::event::{Deliver, Process, ProcessEvent};

const LOOK_EVERY: Duration = Duration::from_millis(50);
/// A longer time between two looks was this process's own pause, which counts against no other.
const LONGEST_LOOK: Duration = Duration::from_secs(1);

/// The caller's number for a process, and the count of starts that tells it from earlier ones.
type Origin = (usize, u64);

struct Child {
    process: Box<dyn Process>,
    start: u64,
    last_event_at: Duration,
}

/// Waits for several processes, which the caller numbers. Dropping it kills them all.
#[derive(derive_more::Debug)]
#[debug("Supervisor")]
pub struct Supervisor {
    children: BTreeMap<usize, Child>,
    starts: u64,
    sender: Sender<(Origin, ProcessEvent)>,
    inbox: Receiver<(Origin, ProcessEvent)>,
    elapsed: Duration,
    looked: Instant,
}

impl Supervisor {
    /// With no process yet.
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        let ((sender, inbox), (children, starts, elapsed)) = (mpsc::channel(), Default::default());
        Self { children, starts, sender, inbox, elapsed, looked: Instant::now() }
    }

    /// `start` gets the way to report its process, also if that cannot be started.
    pub fn start(&mut self, number: usize, start: impl FnOnce(Deliver) -> Box<dyn Process>) {
        self.starts += 1;
        let (origin, sender) = ((number, self.starts), self.sender.clone());
        let process = start(Box::new(move |event| drop(sender.send((origin, event)))));
        self.children
            .insert(number, Child { process, start: self.starts, last_event_at: self.elapsed });
    }

    /// Starts a process on this host.
    pub fn spawn(&mut self, number: usize, command: impl Into<ChildCommand>) {
        self.start(number, |deliver| command.into().spawn(deliver));
    }

    /// `name`, followed by the process id if the process runs on this host.
    pub fn title(&self, number: usize, name: impl fmt::Display) -> String {
        let id = self.children.get(&number).and_then(|child| child.process.id());
        id.map_or(name.to_string(), |id| format!("{name} (process {id})"))
    }

    /// Sends it one line of JSON.
    pub fn tell(&self, number: usize, message: &impl Serialize) {
        if let Some(child) = self.children.get(&number) {
            child.process.send_line(serde_json::to_string(message).unwrap_or_default());
        }
    }

    /// Kills it. No more events come from it, so nobody waits for one that the kernel cannot end.
    pub fn kill(&mut self, number: usize) {
        self.children.remove(&number);
    }

    /// Waits a moment for a line or an end.
    pub fn next_event(&mut self) -> Option<(usize, ProcessEvent)> {
        let received = self.inbox.recv_timeout(LOOK_EVERY);
        self.update_elapsed();
        let ((number, start), event) = received.ok()?;
        let child = self.children.get_mut(&number).filter(|child| child.start == start)?;
        child.last_event_at = self.elapsed;
        if matches!(event, ProcessEvent::Ended(_)) {
            self.children.remove(&number);
        }
        Some((number, event))
    }

    /// The next line or end, unless `patience` passes first or no process is left.
    pub fn next_within(&mut self, patience: Duration) -> Option<(usize, ProcessEvent)> {
        let end = self.deadline_in(patience);
        self.next_until(end)
    }

    /// Like [`next_within`](Self::next_within), until [`elapsed`](Self::elapsed) reaches `end`.
    pub fn next_until(&mut self, end: Duration) -> Option<(usize, ProcessEvent)> {
        while self.elapsed < end && !self.is_empty() {
            if let Some(event) = self.next_event() {
                return Some(event);
            }
        }
        None
    }

    /// What [`elapsed`](Self::elapsed) will be after `patience`.
    pub fn deadline_in(&mut self, patience: Duration) -> Duration {
        self.update_elapsed();
        self.elapsed.saturating_add(patience)
    }

    fn update_elapsed(&mut self) {
        let looked = std::mem::replace(&mut self.looked, Instant::now());
        self.elapsed += (self.looked - looked).min(LONGEST_LOOK);
    }

    /// Whether every process has ended or was killed.
    pub fn is_empty(&self) -> bool {
        self.children.is_empty()
    }

    /// The time since it was made, without long pauses of this process.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// Each running process, with the time since its last line or its start.
    pub fn silences(&self) -> impl Iterator<Item = (usize, Duration)> {
        self.children.iter().map(|(number, child)| (*number, self.elapsed - child.last_event_at))
    }
}
