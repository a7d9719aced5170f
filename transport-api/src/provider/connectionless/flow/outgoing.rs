//! The sender's side of a series of tagged messages.
//!
//! A large message begins a series with `Ask`. From then on every message of the channel is tagged,
//! and leaves once the receiver has granted a receive for it. The series ends with the receiver's
//! `Stopped`, which says how many arrived. The others go again, in frames.

use std::collections::VecDeque;
use std::time::Duration;

use super::incoming::MAX_GRANTS;
use super::{Flow, Halt, Wire, Work};
use crate::Time;
use crate::provider::connectionless::frame::{Kind, read_words};
use crate::provider::connectionless::user_memory::Spans;
use crate::provider::{Batch, Entry, OpId};

/// After this many small messages in a row the series ends, as frames carry them faster.
const MOST_SMALL_MESSAGES: u32 = 256;
/// The pause doubles this often while series fail with nothing delivered.
const MOST_DOUBLINGS: u32 = 7;

#[derive(Debug, Default)]
pub(in crate::provider::connectionless) enum Sending {
    #[default]
    Frames,
    /// A large message is at the head of the queue.
    Wanted,
    /// With our tagged endpoint's name, until `Ask` has left.
    Asking(Option<Vec<u8>>),
    /// With the name of the peer's.
    Offered {
        series: u32,
        name: Vec<u8>,
    },
    Tagged {
        series: u32,
        entry: u64,
    },
    /// The sends must be taken back, and the peer told.
    Failed,
    /// The fabric has none of the sends. `told` says that `Stop` has left.
    Stopping {
        told: bool,
    },
    /// The peer has ended the series, and the sends must be taken back.
    Stopped,
}

struct InFlight {
    op: OpId,
    data: Spans,
    /// Whether the fabric has let go of the memory.
    released: bool,
}

#[derive(Default)]
pub(in crate::provider::connectionless) struct Outgoing {
    pub(in crate::provider::connectionless) state: Sending,
    /// No series begins before this.
    pub(in crate::provider::connectionless) pause: Time,
    /// Whether the fabric had no room for the last send.
    pub(in crate::provider::connectionless) is_busy: bool,
    /// The next message goes in frames, whatever its size.
    pub(super) frames_next: bool,
    /// The capacities of the granted receives that are still unused.
    grants: VecDeque<u32>,
    in_flight: VecDeque<InFlight>,
    /// Of the series: the messages before `in_flight`, and those that the peer has.
    completed: u64,
    delivered: u64,
    /// `completed` at the last look for a stall.
    checked: Option<u64>,
    small_in_a_row: u32,
    /// Whether the series ends for no other reason than those small messages.
    ends_well: bool,
    fruitless_series: u32,
}

impl Outgoing {
    #[inline]
    pub(super) fn is_active(&self) -> bool {
        !matches!(self.state, Sending::Frames)
    }

    /// Whether all that was posted has arrived, and the fabric has let go of it.
    pub(in crate::provider::connectionless) fn is_idle(&self) -> bool {
        self.begun() == self.delivered && self.in_flight.iter().all(|send| send.released)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.in_flight.is_empty()
    }

    fn begun(&self) -> u64 {
        self.completed + self.in_flight.len() as u64
    }

    /// Whether another look could post something, after frames have left.
    pub(in crate::provider::connectionless) fn has_work(&self, queue_moved: bool) -> bool {
        match self.state {
            Sending::Wanted | Sending::Offered { .. } | Sending::Failed | Sending::Stopped => true,
            Sending::Tagged { .. } => queue_moved,
            _ => false,
        }
    }

    /// Without an entry, the peer's endpoint cannot be reached.
    pub(in crate::provider::connectionless) fn begin(&mut self, series: u32, entry: Option<u64>) {
        self.state = entry.map_or(Sending::Failed, |entry| Sending::Tagged { series, entry });
    }

    /// Ends the series unless sends are in flight. Their completions bring the next try.
    pub(in crate::provider::connectionless) fn stop_when_idle(&mut self, has_failed: bool) {
        if self.in_flight.is_empty() {
            (self.state, self.ends_well) = (Sending::Stopping { told: false }, !has_failed);
        }
    }

    pub(in crate::provider::connectionless) fn on_sent(&mut self, number: u64) {
        let send = self.in_flight.get_mut(number.wrapping_sub(self.completed) as usize);
        send.into_iter().for_each(|send| send.released = true);
    }

    pub(super) fn complete(&mut self, done: &mut Batch) {
        while self.completed < self.delivered
            && let Some(send) = self.in_flight.pop_front_if(|send| send.released)
        {
            done.push(Entry::Done { op: send.op, len: 0 });
            self.completed += 1;
        }
    }

    pub(super) fn on_endpoint_closed(&mut self) {
        self.in_flight.iter_mut().for_each(|send| send.released = true);
        match self.state {
            Sending::Asking(Some(_)) => self.state = Sending::Wanted,
            Sending::Asking(None) | Sending::Offered { .. } | Sending::Tagged { .. } => {
                self.state = Sending::Failed;
            }
            _ => {}
        }
    }

    /// Returns whether sends were in flight.
    pub(in crate::provider::connectionless) fn on_goodbye(&mut self, delivered: u64) -> bool {
        if !self.in_flight.is_empty() {
            self.delivered = delivered.clamp(self.delivered, self.begun());
            self.state = Sending::Stopped;
        }
        !self.in_flight.is_empty()
    }

    /// Fails the series if it got no further since the last call. Returns whether it was waiting.
    pub(in crate::provider::connectionless) fn check_for_stall(&mut self) -> bool {
        let waits = matches!(self.state, Sending::Tagged { .. })
            && (self.is_busy || !self.in_flight.is_empty());
        let earlier = std::mem::replace(&mut self.checked, waits.then_some(self.completed));
        if waits && earlier == self.checked {
            self.state = Sending::Failed;
        }
        waits
    }

    /// Takes an `Offer`, a `Grant` or a `Stopped`. `None` if it breaks the protocol.
    pub(super) fn on_frame(&mut self, kind: Kind, body: &[u8]) -> Option<()> {
        let ([word], rest) = read_words(body)?;
        match (kind, &self.state) {
            (
                _,
                Sending::Frames | Sending::Wanted | Sending::Asking(Some(_)) | Sending::Stopped,
            ) => {
                return None;
            }
            (Kind::Offer, Sending::Asking(None)) => {
                self.state = Sending::Offered { series: word as u32, name: rest.to_vec() };
            }
            (Kind::Offer, Sending::Failed | Sending::Stopping { .. }) => {}
            (Kind::Offer, _) => return None,
            _ if !(self.delivered..=self.begun()).contains(&word) => return None,
            (Kind::Grant, _) => {
                self.delivered = word;
                self.grants.extend(rest.as_chunks().0.iter().copied().map(u32::from_le_bytes));
            }
            _ => (self.delivered, self.state) = (word, Sending::Stopped),
        }
        (self.grants.len() <= MAX_GRANTS).then_some(())
    }

    pub(super) fn owes_frame(&self) -> bool {
        matches!(self.state, Sending::Asking(Some(_)) | Sending::Stopping { told: false })
    }
}

impl Flow {
    pub(in crate::provider::connectionless) fn next_message(&self) -> Option<&Spans> {
        match self.queue.front()? {
            (_, Work::Message(data)) => Some(data),
            _ => None,
        }
    }

    /// Without the name of our tagged endpoint, the message goes in frames.
    pub(in crate::provider::connectionless) fn ask(&mut self, name: Option<Vec<u8>>) {
        let outgoing = &mut self.outgoing;
        match name.filter(|name| name.len() <= self.body) {
            Some(name) => {
                (outgoing.completed, outgoing.delivered, outgoing.checked) = (0, 0, None);
                (outgoing.small_in_a_row, outgoing.ends_well, outgoing.is_busy) = (0, false, false);
                outgoing.state = Sending::Asking(Some(name));
            }
            None => (outgoing.state, outgoing.frames_next) = (Sending::Frames, true),
        }
    }

    /// The message that may be posted now, with its number. Earlier writes must have arrived.
    pub(in crate::provider::connectionless) fn next_tagged(&mut self) -> Option<(u64, &Spans)> {
        let len = self.next_message().filter(|_| self.unacknowledged.is_empty())?.len();
        let outgoing = &mut self.outgoing;
        if len <= self.large_above && outgoing.small_in_a_row >= MOST_SMALL_MESSAGES {
            outgoing.stop_when_idle(false);
            return None;
        }
        if len > *outgoing.grants.front()? as usize {
            // Providers differ in what they do with a message that is too long. Frames report it.
            outgoing.stop_when_idle(true);
            return None;
        }
        Some((self.outgoing.begun(), self.next_message()?))
    }

    pub(in crate::provider::connectionless) fn on_tagged_posted(&mut self) {
        let Some((op, Work::Message(data))) = self.queue.pop_front() else {
            unreachable!("`next_tagged` has just seen it");
        };
        let outgoing = &mut self.outgoing;
        let is_small = data.len() <= self.large_above;
        outgoing.small_in_a_row = if is_small { outgoing.small_in_a_row + 1 } else { 0 };
        outgoing.is_busy = false;
        outgoing.grants.pop_front();
        outgoing.in_flight.push_back(InFlight { op, data, released: false });
        self.messages_begun = self.messages_begun.wrapping_add(1);
    }

    /// The fabric has none of the sends any more.
    pub(in crate::provider::connectionless) fn on_sends_back(
        &mut self,
        now: Time,
        pause: Duration,
        done: &mut Batch,
    ) {
        let outgoing = &mut self.outgoing;
        outgoing.complete(done);
        if !matches!(outgoing.state, Sending::Stopped) {
            return outgoing.state = Sending::Stopping { told: false };
        }
        // A write that has begun stays at the head.
        let head = usize::from(self.progress.0 > 0);
        while let Some(send) = outgoing.in_flight.pop_back() {
            self.queue.insert(head, (send.op, Work::Message(send.data)));
            self.messages_begun = self.messages_begun.wrapping_sub(1);
        }
        outgoing.grants.clear();
        outgoing.state = Sending::Frames;
        if !outgoing.ends_well {
            let fruitless = if outgoing.completed > 0 { 0 } else { outgoing.fruitless_series };
            outgoing.pause = now + pause.saturating_mul(1 << fruitless);
            outgoing.fruitless_series = MOST_DOUBLINGS.min(fruitless + 1);
            outgoing.frames_next = true;
        }
    }

    /// Sends the `Ask` or the `Stop` that is owed, and returns whether there was one.
    pub(super) fn tell_receiver(&mut self, wire: &mut impl Wire) -> Result<bool, Halt> {
        let (kind, name, next) = match &self.outgoing.state {
            Sending::Asking(Some(name)) => (Kind::Ask, name.clone(), Sending::Asking(None)),
            Sending::Stopping { told: false } => {
                (Kind::Stop, Vec::new(), Sending::Stopping { told: true })
            }
            _ => return Ok(false),
        };
        self.transmit(wire, (kind, true), name.len(), |_, body| body.copy_from_slice(&name))?;
        self.outgoing.state = next;
        Ok(true)
    }
}
