//! Two processes on two ranks that work with each other.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::coordinator::Coordinator;
use crate::pairing::Pair;
use crate::process::{ProcessEvent, Supervisor};
use crate::tasks::Task;

/// When one side fails, the other often knows why.
const TIME_FOR_SECOND_OPINION: Duration = Duration::from_millis(300);

/// Two processes on two ranks that work with each other. Dropping it kills both.
#[derive(derive_more::Debug)]
#[debug("ProcessPair")]
pub struct ProcessPair<'a> {
    coordinator: &'a Coordinator,
    provider: &'a str,
    ranks: Pair,
    patience: Duration,
    processes: Supervisor,
    lines: [Vec<String>; 2],
}

impl<'a> ProcessPair<'a> {
    /// All of it must be done within `patience`. A side is a place in `ranks`.
    pub fn new(
        coordinator: &'a Coordinator,
        provider: &'a str,
        ranks: Pair,
        patience: Duration,
    ) -> Self {
        let (processes, lines) = (Supervisor::new(), Default::default());
        Self { coordinator, provider, ranks, patience, processes, lines }
    }

    /// Starts one side.
    pub fn start(&mut self, side: usize, task: Task) {
        let start =
            |deliver| self.coordinator.start(self.ranks[side], self.provider, task, deliver);
        self.processes.start(side, start);
    }

    /// Sends one side a line of JSON.
    pub fn tell(&self, side: usize, message: &impl Serialize) {
        self.processes.tell(side, message);
    }

    /// The next line of this type from one side. It is an error if either side fails meanwhile.
    pub fn receive<T: DeserializeOwned>(&mut self, side: usize) -> Result<T, String> {
        while self.processes.elapsed() < self.patience {
            while !self.lines[side].is_empty() {
                if let Ok(value) = serde_json::from_str(&self.lines[side].remove(0)) {
                    return Ok(value);
                }
            }
            match self.processes.next_event() {
                Some((from, ProcessEvent::Line(line))) => self.lines[from].push(line),
                Some((from, ProcessEvent::Ended(exit))) if exit.code != Some(0) || from == side => {
                    return Err(
                        self.with_second_opinion(format!("rank {}: {exit}", self.ranks[from]))
                    );
                }
                None if self.coordinator.is_interrupted() => {
                    return Err("the run was interrupted".into());
                }
                _ => {}
            }
        }
        Err(format!("rank {} was not done after {:?}", self.ranks[side], self.patience))
    }

    fn with_second_opinion(&mut self, first: String) -> String {
        match self.processes.next_within(TIME_FOR_SECOND_OPINION) {
            Some((from, ProcessEvent::Ended(exit))) if exit.code != Some(0) => {
                format!("{first}; rank {}: {exit}", self.ranks[from])
            }
            _ => first,
        }
    }
}
