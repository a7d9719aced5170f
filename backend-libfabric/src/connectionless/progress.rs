//! Moves frames in both directions, and looks after what takes time.

use std::time::Duration;

use evfab_api::provider::{Batch, ControlEvent, OsSleeper, Polled, errno};
use evfab_api::{RawError, Time};

use super::Connectionless;
use super::channels::{RdmChannel, Stage};
use super::control_sockets::Ready;
use super::endpoints::Route;
use super::flow::Halt;
use super::frame::Kind;
use super::pull::Lease;
use crate::process;

/// A provider may lose a probe to a connection that it still has with an earlier process.
const PROBE_AGAIN: Duration = Duration::from_millis(250);
/// How long later frames wait for one that is missing.
const LONGEST_GAP: Duration = Duration::from_secs(10);
/// Reads after which a queue counts as drained. Windows keep it from filling for ever.
const DRAINING_READS: usize = 4096;

fn send_probe(link: &mut RdmChannel, route: &mut Route<'_>) -> Result<(), Halt> {
    let kind = if link.stage == Stage::Probing { Kind::Probe } else { Kind::Echo };
    let len = link.flow.lease.as_ref().map_or(0, |_| Lease::LEN);
    link.flow.transmit(route, (kind, link.flow.source.is_some()), len, |flow, body| {
        flow.lease.iter().for_each(|lease| lease.write(body));
    })?;
    link.owes_probe = false;
    Ok(())
}

impl Connectionless {
    #[inline(never)]
    pub(super) fn poll(&mut self, batch: &mut Batch) -> Polled {
        let links = &mut self.links;
        let is_calm = links.done.is_empty() && links.due.is_empty() && links.failed.is_empty();
        let Some(port) = self.ports.only().filter(|_| is_calm) else {
            return self.poll_everything(batch);
        };
        match port.read(
            #[inline(always)]
            |news| links.on_news(news, batch),
        ) {
            Ok(false) => Polled::Empty,
            Ok(true) => {
                if self.links.urgent {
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
        if !self.links.failed.is_empty() {
            return self.report_failure(batch);
        }
        let mut busy = self.pump_due();
        for port in 0..self.ports.count() {
            match self.read_port(port) {
                Ok(found) => busy |= found,
                Err(raw) => return Polled::Broken(raw),
            }
        }
        if self.links.urgent {
            self.pump_due();
        }
        if busy || !self.links.done.is_empty() { self.hand_over(batch) } else { Polled::Empty }
    }

    fn read_port(&mut self, index: usize) -> Result<bool, RawError> {
        let Some(port) = self.ports.get(index) else { return Ok(false) };
        let mut done = std::mem::take(&mut self.links.done);
        let found = port.read(|news| self.links.on_news(news, &mut done));
        self.links.done = done;
        found
    }

    fn hand_over(&mut self, batch: &mut Batch) -> Polled {
        batch.append(&mut self.links.done);
        Polled::Entries
    }

    /// What completed before a failure comes first.
    #[cold]
    fn report_failure(&mut self, batch: &mut Batch) -> Polled {
        match self.links.failed.pop_front_if(|_| self.links.done.is_empty()) {
            Some((op, raw)) => Polled::Failed(op, raw),
            None => self.hand_over(batch),
        }
    }

    /// Takes in all that has reached an endpoint. A failure is left for the next poll to find.
    pub(super) fn drain(&mut self, port: usize) {
        for _ in 0..DRAINING_READS {
            if self.read_port(port) != Ok(true) {
                return;
            }
        }
    }

    /// Returns whether a link got further. Those that find the provider busy stay due.
    #[inline(never)]
    fn pump_due(&mut self) -> bool {
        self.links.urgent = false;
        let (count, mut moved) = (self.links.due.len(), false);
        for position in 0..count {
            let index = self.links.due[position];
            if let Some(link) = self.links.get(index).filter(|link| link.due) {
                link.due = false;
                let is_settled = matches!(link.stage, Stage::Open)
                    && !link.flow.is_urgent()
                    && !link.flow.has_pulls()
                    && !link.flow.owes_credits();
                moved |= !is_settled && self.pump(index);
            }
        }
        self.links.due.drain(..count);
        moved
    }

    /// Sends what a link may, and returns whether that was any of its data.
    pub(super) fn pump(&mut self, index: usize) -> bool {
        let Some(Some(link)) = self.links.all.get_mut(index) else { return false };
        let route = link.seat.as_ref().and_then(|seat| self.ports.route(seat, link.mark));
        let Some(mut route) = route else { return false };
        let before = link.flow.sent();
        let outcome = match link.stage {
            // rxm connects inside the first send to a peer.
            Stage::Probing | Stage::Joined(_) if link.owes_probe => {
                process::uninterrupted(|| send_probe(link, &mut route))
            }
            Stage::Open | Stage::Joined(_) => {
                link.flow.pump(&mut route, &self.links.regions, &mut self.links.done)
            }
            Stage::Echoed => {
                self.say_ready(index);
                return true;
            }
            _ => Ok(()),
        };
        let moved = link.flow.sent() != before;
        outcome.err().into_iter().for_each(|halt| self.links.halt(index, halt));
        moved
    }

    pub(super) fn next_event(&mut self) -> Option<ControlEvent> {
        if self.links.events.is_empty() {
            // The system call would show in a busy loop on shm, so it waits for the clock's next
            // tick unless a handshake is under way.
            let now = OsSleeper::coarse_now();
            if self.lines_read != Some(now) || !self.links.watched.is_empty() {
                self.lines_read = Some(now);
                self.links.events.extend(std::iter::from_fn(|| self.lookups.next_result()));
                self.read_lines(now);
                self.look_at_watched(now);
            }
        }
        self.links.events.pop_front()
    }

    fn read_lines(&mut self, now: Time) {
        for ready in self.lines.ready() {
            self.lines_read = None;
            match ready {
                Ready::Listener(key) => self.pick_up(key, now),
                Ready::ControlSocket(key) => self.on_line(key),
            }
        }
    }

    fn look_at_watched(&mut self, now: Time) {
        let mut watched = std::mem::take(&mut self.links.watched);
        watched.retain(|id| {
            let link = self.links.all[id.index()].as_mut().filter(|link| link.id == *id);
            let Some(link) = link.filter(|link| link.stage != Stage::Ended) else { return false };
            let awaited = match (&link.stage, link.flow.gap()) {
                (Stage::Open, None) => return false,
                (Stage::Open, Some(frame)) => frame,
                (Stage::Probing, _) => u64::MAX,
                _ => return true,
            };
            let same = link.waiting.filter(|(_, earlier)| *earlier == awaited);
            let (since, _) = *link.waiting.insert(same.unwrap_or((now, awaited)));
            if link.stage == Stage::Probing && now - since >= PROBE_AGAIN {
                (link.waiting, link.owes_probe) = (None, true);
                link.make_due(&mut self.links.due);
            } else if now - since >= LONGEST_GAP {
                self.links.fail(id.index(), RawError::new(errno::ECOMM, 0));
            }
            true
        });
        self.links.watched = watched;
    }

    pub(super) fn may_sleep(&mut self) -> bool {
        self.lines_read = None;
        let links = &self.links;
        // The other steps of a handshake are woken by their line or by the fabric.
        let needs_clock = |index: usize| {
            let link = links.all[index].as_ref();
            link.is_some_and(|link| matches!(link.stage, Stage::Probing | Stage::Open))
        };
        links.due.is_empty()
            && links.done.is_empty()
            && links.failed.is_empty()
            && links.events.is_empty()
            && !links.watched.iter().any(|id| needs_clock(id.index()))
            && !self.lookups.has_results()
            && self.ports.try_wait()
    }
}
