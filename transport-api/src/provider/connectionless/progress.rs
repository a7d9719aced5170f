//! Moves frames in both directions, and looks after what takes time.

use std::time::Duration;

use super::channels::{Channel, Stage};
use super::flow::{Halt, Wire};
use super::frame::Kind;
use super::{Connectionless, ControlSockets, Fabric, Lease, Ready};
use crate::provider::{Batch, ControlEvent, Polled, errno};
use crate::{RawError, Time};

/// A fabric may lose a probe to a connection that it still has with an earlier process.
const PROBE_AGAIN: Duration = Duration::from_millis(250);
/// How long later frames wait for one that is missing.
const LONGEST_GAP: Duration = Duration::from_secs(10);
/// The longest sleep while the fabric answers "try again".
const RETRY: Duration = Duration::from_millis(10);
/// Reads after which a queue counts as drained. Windows keep it from filling for ever.
pub(super) const DRAINING_READS: usize = 4096;

fn send_probe(channel: &mut Channel, wire: &mut impl Wire) -> Result<(), Halt> {
    let kind = if channel.stage == Stage::Probing { Kind::Probe } else { Kind::Echo };
    let len = channel.flow.lease.as_ref().map_or(0, |_| Lease::LEN);
    channel.flow.transmit(wire, (kind, channel.flow.source.is_some()), len, |flow, body| {
        flow.lease.iter().for_each(|lease| body.copy_from_slice(lease.terms()));
    })?;
    channel.owes_probe = false;
    Ok(())
}

impl<F: Fabric> Connectionless<F> {
    #[inline(never)]
    pub(super) fn poll(&mut self, batch: &mut Batch) -> Polled {
        let (channels, fabric) = (&mut self.channels, &mut self.fabric);
        let is_calm =
            channels.done.is_empty() && channels.due.is_empty() && channels.failed.is_empty();
        let Some(endpoint) = self.endpoints.only().filter(|it| is_calm && it.tagged.is_none())
        else {
            return self.poll_everything(batch);
        };
        match endpoint.read(
            #[inline(always)]
            |news| channels.on_news(news, fabric, batch),
        ) {
            Ok(false) => Polled::Empty,
            Ok(true) => {
                if self.channels.urgent {
                    self.pump_due();
                    self.hand_over(batch);
                }
                Polled::Entries
            }
            Err(raw) => Polled::Broken(raw),
        }
    }

    #[inline(never)]
    fn poll_everything(&mut self, batch: &mut Batch) -> Polled {
        if !self.channels.failed.is_empty() {
            return self.report_failure(batch);
        }
        let mut busy = self.pump_due();
        for endpoint in 0..self.endpoints.count() {
            match self.read_frames(endpoint) {
                Ok(found) => busy |= found | self.read_tagged(endpoint),
                Err(raw) => return Polled::Broken(raw),
            }
        }
        if self.channels.urgent {
            self.pump_due();
        }
        if busy || !self.channels.done.is_empty() { self.hand_over(batch) } else { Polled::Empty }
    }

    fn read_frames(&mut self, index: usize) -> Result<bool, RawError> {
        let Some(endpoint) = self.endpoints.get(index) else { return Ok(false) };
        let mut done = std::mem::take(&mut self.channels.done);
        let found = endpoint.read(|news| self.channels.on_news(news, &mut self.fabric, &mut done));
        self.channels.done = done;
        found
    }

    fn hand_over(&mut self, batch: &mut Batch) -> Polled {
        batch.append(&mut self.channels.done);
        Polled::Entries
    }

    /// What completed before a failure comes first.
    #[cold]
    fn report_failure(&mut self, batch: &mut Batch) -> Polled {
        match self.channels.failed.pop_front_if(|_| self.channels.done.is_empty()) {
            Some((op, raw)) => Polled::Failed(op, raw),
            None => self.hand_over(batch),
        }
    }

    /// Takes in all that has reached an endpoint. A failure is left for the next poll to find.
    pub(super) fn drain(&mut self, endpoint: usize) {
        for _ in 0..DRAINING_READS {
            if !((self.read_frames(endpoint) == Ok(true)) | self.read_tagged(endpoint)) {
                return;
            }
        }
    }

    /// Returns whether a channel got further. Those that find the fabric busy stay due.
    #[inline(never)]
    fn pump_due(&mut self) -> bool {
        self.channels.urgent = false;
        let (count, mut moved) = (self.channels.due.len(), false);
        for position in 0..count {
            let index = self.channels.due[position];
            if let Some(channel) = self.channels.get(index).filter(|channel| channel.due) {
                channel.due = false;
                let is_settled = matches!(channel.stage, Stage::Open) && channel.flow.is_settled();
                moved |= !is_settled && self.pump(index);
            }
        }
        self.channels.due.drain(..count);
        moved
    }

    /// Sends what a channel may, and returns whether that was any of its data.
    pub(super) fn pump(&mut self, index: usize) -> bool {
        let mut moved = false;
        loop {
            let is_tagging = |it: &mut Channel| it.flow.is_tagging() && it.is_flowing();
            if self.channels.get(index).is_some_and(is_tagging) {
                moved |= self.advance_tagged(index);
            }
            let Some(Some(channel)) = self.channels.all.get_mut(index) else { return moved };
            let route =
                channel.assignment.as_ref().and_then(|it| self.endpoints.route(it, channel.mark));
            let Some(mut route) = route else { return moved };
            let (sent, queued) = (channel.flow.sent(), channel.flow.queued());
            let outcome = match channel.stage {
                Stage::Probing | Stage::Joined(_) if channel.owes_probe => {
                    F::connecting(|| send_probe(channel, &mut route))
                }
                Stage::Open | Stage::Joined(_) => {
                    channel.flow.pump(&mut route, &self.channels.regions, &mut self.channels.done)
                }
                Stage::Echoed => {
                    self.say_ready(index);
                    return true;
                }
                _ => return moved,
            };
            moved |= channel.flow.sent() != sent;
            if let Err(halt) = outcome {
                self.channels.halt(index, halt);
                return moved;
            }
            // The frames that left may have brought a message to the head of the queue.
            if !channel.flow.outgoing.has_work(channel.flow.queued() != queued) {
                return moved;
            }
        }
    }

    pub(super) fn next_event(&mut self) -> Option<ControlEvent> {
        if self.channels.events.is_empty() {
            // The system call would show in a busy loop on shm, so it waits for the clock's next
            // tick unless a handshake is under way.
            let now = self.fabric.coarse_now();
            if self.sockets_read != Some(now) || !self.channels.watched.is_empty() {
                self.sockets_read = Some(now);
                self.channels.events.extend(std::iter::from_fn(|| self.fabric.next_event()));
                self.read_sockets(now);
                self.look_at_watched(now);
                self.look_for_stalls(now);
            }
        }
        self.channels.events.pop_front()
    }

    fn read_sockets(&mut self, now: Time) {
        for ready in self.fabric.sockets().ready() {
            self.sockets_read = None;
            match ready {
                Ready::Listener(listener) => self.take_callers(listener, now),
                Ready::Socket(socket) => self.on_socket(socket),
            }
        }
    }

    fn look_at_watched(&mut self, now: Time) {
        let mut watched = std::mem::take(&mut self.channels.watched);
        watched.retain(|id| {
            let channel = self.channels.all[id.index()].as_mut();
            let Some(channel) = channel.filter(|it| it.id == *id && it.stage != Stage::Ended)
            else {
                return false;
            };
            let awaited = match (&channel.stage, channel.flow.gap()) {
                (Stage::Open, None) => return false,
                (Stage::Open, Some(frame)) => frame,
                (Stage::Probing, _) => u64::MAX,
                _ => return true,
            };
            let same = channel.waiting.filter(|(_, earlier)| *earlier == awaited);
            let (since, _) = *channel.waiting.insert(same.unwrap_or((now, awaited)));
            if channel.stage == Stage::Probing && now - since >= PROBE_AGAIN {
                (channel.waiting, channel.owes_probe) = (None, true);
                channel.make_due(&mut self.channels.due);
            } else if now - since >= LONGEST_GAP {
                self.channels.fail(id.index(), RawError::new(errno::ECOMM, 0));
            }
            true
        });
        self.channels.watched = watched;
    }

    pub(super) fn may_sleep(&mut self) -> bool {
        self.sockets_read = None;
        let (channels, now) = (&self.channels, self.fabric.coarse_now());
        // The other steps of a handshake are woken by their socket or by the fabric.
        let needs_clock = channels.watched.iter().any(|id| {
            let channel = channels.all[id.index()].as_ref();
            channel.is_some_and(|channel| matches!(channel.stage, Stage::Probing | Stage::Open))
        });
        let due = match (channels.due.is_empty(), needs_clock) {
            (false, _) => now + RETRY,
            (true, true) => now + PROBE_AGAIN,
            (true, false) => Time::NEVER,
        };
        let due = due.min(self.stall_check);
        if due < Time::NEVER && (self.alarm <= now || due < self.alarm) {
            self.alarm = due;
            self.fabric.wake_at(due);
        }
        channels.due.is_empty()
            && channels.done.is_empty()
            && channels.failed.is_empty()
            && channels.events.is_empty()
            && !self.fabric.has_events()
            && self.endpoints.try_wait()
    }
}
