//! Two processes on two ranks that work with each other.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::Hub;
use super::pairing::Pair;
use super::peer::RemoteProcess;
use super::task::{Heard, Process, Task};

const LOOK_EVERY: Duration = Duration::from_millis(200);
/// When one side fails, the other often knows why.
const TIME_FOR_SECOND_OPINION: Duration = Duration::from_millis(300);

pub(crate) struct Duet<'a> {
    hub: &'a Hub,
    provider: &'a str,
    ranks: Pair,
    patience: Duration,
    began: Instant,
    processes: [Option<RemoteProcess>; 2],
    lines: [Vec<String>; 2],
    sender: Sender<(usize, Heard)>,
    inbox: Receiver<(usize, Heard)>,
}

impl<'a> Duet<'a> {
    /// All of it must be done within `patience`. A side is a place in `ranks`.
    pub(crate) fn new(hub: &'a Hub, provider: &'a str, ranks: Pair, patience: Duration) -> Self {
        let (processes, lines) = Default::default();
        let (sender, inbox) = mpsc::channel();
        Self {
            hub,
            provider,
            ranks,
            patience,
            began: Instant::now(),
            processes,
            lines,
            sender,
            inbox,
        }
    }

    pub(crate) fn start(&mut self, side: usize, task: Task) {
        let sender = self.sender.clone();
        let deliver = move |heard| drop(sender.send((side, heard)));
        self.processes[side] = self.hub.start(self.ranks[side], self.provider, task, deliver);
    }

    pub(crate) fn tell(&self, side: usize, line: String) {
        if let Some(process) = &self.processes[side] {
            process.send_line(line);
        }
    }

    /// The next line of this type from one side. It is an error if either side fails meanwhile.
    pub(crate) fn hear<T: DeserializeOwned>(&mut self, side: usize) -> Result<T, String> {
        while self.began.elapsed() < self.patience {
            while !self.lines[side].is_empty() {
                if let Ok(value) = serde_json::from_str(&self.lines[side].remove(0)) {
                    return Ok(value);
                }
            }
            match self.inbox.recv_timeout(LOOK_EVERY) {
                Ok((from, Heard::Line(line))) => self.lines[from].push(line),
                Ok((from, Heard::Ended(exit))) if exit.code != Some(0) || from == side => {
                    return Err(
                        self.with_second_opinion(format!("rank {}: {exit}", self.ranks[from]))
                    );
                }
                Err(RecvTimeoutError::Timeout) if self.hub.is_interrupted() => {
                    return Err("the run was interrupted".into());
                }
                _ => {}
            }
        }
        Err(format!("rank {} was not done after {:?}", self.ranks[side], self.patience))
    }

    fn with_second_opinion(&self, first: String) -> String {
        match self.inbox.recv_timeout(TIME_FOR_SECOND_OPINION) {
            Ok((from, Heard::Ended(exit))) if exit.code != Some(0) => {
                format!("{first}; rank {}: {exit}", self.ranks[from])
            }
            _ => first,
        }
    }
}
