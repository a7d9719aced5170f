//! A process's completion queue and event queue.

use evfab_api::provider::{Batch, ControlEvent, Entry, OpId, Polled, errno};
use evfab_api::{Call, RawError, Time};

use super::World;
use super::event_queue::Action;
use super::state::{Completion, EndpointId};
use crate::FaultKind;
use crate::fault::FaultPoint;

/// Entries in one read, as the libfabric backend takes.
const BATCH: usize = 64;
/// Empty polls in a row that make a busy loop. One that can sleep may first try some 16 times.
const BUSY_AFTER: u32 = 3;
const BUSY_AFTER_IF_SLEEPY: u32 = 24;

impl World {
    pub(super) fn enqueue(&mut self, id: EndpointId, completion: Completion) {
        self.enqueue_for(self.endpoints[id].process, id, completion);
    }

    /// The endpoint need not exist any more.
    fn enqueue_for(&mut self, process: usize, id: EndpointId, completion: Completion) {
        let state = &mut self.processes[process];
        let capacity = state.in_flight + 2 * state.channels.len();
        state.overrun |= self.profile.has_queue_pairs() && state.completions.len() >= capacity;
        state.completions.push_back((id, completion));
        let what = match completion {
            Completion::Good(Entry::Done { op, len }) => op.0 ^ (len as u64) << 32,
            Completion::Good(_) => 0,
            Completion::Failed(op, raw) => !op.0 ^ raw.err as u64,
        };
        self.witness(process, what);
        self.signal(process);
    }

    /// Ends an operation well, unless a fault fails it and its endpoint. Returns which.
    pub(super) fn complete(&mut self, id: EndpointId, op: OpId, len: usize) -> bool {
        let (process, host) = (self.endpoints[id].process, self.endpoints[id].here.host());
        let done = Completion::Good(Entry::Done { op, len });
        match self.pass(host, FaultPoint::Completion) {
            None => self.enqueue(id, done),
            Some(fault) if fault.kind == FaultKind::LateCompletion => {
                let due = self.now + fault.delay;
                self.processes[process].late.push((due, id, done));
                self.event_queue.add(due, Action::ReleaseLate(process));
            }
            Some(fault) => {
                let typical = self.profile.raw((errno::EIO, 2), (errno::EIO, 0));
                self.fail_with_completion(id, op, fault.raw.unwrap_or(typical));
                return false;
            }
        }
        true
    }

    pub(super) fn release_late(&mut self, process: usize, until: Time) {
        let Some(state) = self.processes.get_mut(process) else { return };
        let due: Vec<_> = state.late.extract_if(.., |(due, ..)| *due <= until).collect();
        due.into_iter().for_each(|(_, id, completion)| self.enqueue_for(process, id, completion));
    }

    /// Destroying a queue pair removes its unread completions. libfabric then reports their
    /// operations as flushed.
    pub(super) fn purge(&mut self, id: EndpointId) {
        let flushed = self.profile.flushed();
        self.processes[self.endpoints[id].process].completions.retain_mut(|(owner, completion)| {
            match *completion {
                _ if *owner != id => {}
                Completion::Good(
                    Entry::Done { op, .. } | Entry::Notification { consumed: Some(op), .. },
                )
                | Completion::Failed(op, _) => *completion = Completion::Failed(op, flushed),
                Completion::Good(_) => return false,
            }
            true
        });
    }

    pub(super) fn raise(&mut self, process: usize, about: Option<EndpointId>, event: ControlEvent) {
        self.note(self.processes[process].host, format_args!("{event:?}"));
        self.witness(process, u64::MAX);
        self.processes[process].events.push_back((about, event));
        self.signal(process);
    }

    pub(crate) fn read_completions(&mut self, process: usize, batch: &mut Batch) -> Polled {
        self.read_streams(process);
        let state = &mut self.processes[process];
        if std::mem::take(&mut state.overrun) {
            return Polled::Broken(RawError::of_call(Call::CqRead, errno::FI_EOVERRUN));
        }
        if let Some(op) = state.stale.pop() {
            return Polled::Failed(op, self.profile.flushed());
        }
        let Some(&(_, first)) = state.completions.front() else { return Polled::Empty };
        if let Completion::Failed(op, raw) = first {
            state.completions.pop_front();
            return Polled::Failed(op, raw);
        }
        let is_overtaken = self.profile.lets_events_overtake() && !state.events.is_empty();
        for _ in 0..if is_overtaken { 1 } else { BATCH } {
            let Some(&(_, Completion::Good(entry))) = state.completions.front() else { break };
            batch.push(entry);
            state.completions.pop_front();
        }
        Polled::Entries
    }

    /// Counts a poll. If it is an empty one of a busy loop in which no time passes, returns how many
    /// there were in a row.
    pub(crate) fn count_poll(&mut self, process: usize, is_empty: bool) -> Option<u32> {
        let state = &mut self.processes[process];
        if !is_empty {
            state.empty_polls = 0;
            return None;
        }
        state.empty_polls = state.empty_polls.saturating_add(1);
        let frozen = std::mem::replace(&mut state.last_empty_poll, self.now) == self.now;
        let enough = if state.tries_to_sleep { BUSY_AFTER_IF_SLEEPY } else { BUSY_AFTER };
        (frozen && state.empty_polls >= enough).then_some(state.empty_polls)
    }

    /// Lets time pass for a process's busy loop, which stays the one to do so.
    pub(crate) fn spin_for(&mut self, process: usize, empty_polls: u32) {
        self.spin(empty_polls);
        self.processes[process].last_empty_poll = self.now;
    }

    pub(crate) fn read_control(&mut self, process: usize) -> Option<ControlEvent> {
        self.read_streams(process);
        loop {
            let (about, event) = self.processes[process].events.pop_front()?;
            if about.is_none_or(|id| self.endpoints.get(id).is_some()) {
                let state = &mut self.processes[process];
                state.empty_polls = 0;
                if let ControlEvent::Connected { channel, .. } = &event {
                    state.stale.extend(state.withheld.remove(&channel.index()).unwrap_or_default());
                }
                return Some(event);
            }
        }
    }

    /// Whether a poll would find something.
    pub(super) fn has_news(&self, process: usize) -> bool {
        let state = &self.processes[process];
        !(state.completions.is_empty() && state.events.is_empty() && state.readable.is_empty())
            || state.rdm_completions > 0
            || !(state.ready_sockets.is_empty() && state.backlog.is_empty())
            || state.alarm_rang
    }

    /// A socket stays readable while a message in it waits for a receive.
    pub(crate) fn is_signalled(&self, process: usize) -> bool {
        self.has_news(process)
            || self.profile.reads_a_stream() && self.processes[process].stalled > 0
    }

    pub(crate) fn try_wait(&mut self, process: usize) -> bool {
        self.processes[process].tries_to_sleep = true;
        !self.is_signalled(process)
    }
}
