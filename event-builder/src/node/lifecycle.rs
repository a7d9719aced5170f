//! A node's way through a run: joining, catching up, waiting for a quorum, and stopping.

use evfab_api::{Time, Transport};

use super::Node;
use super::status::{Stage, Status};
use crate::readout::Bounds;
use crate::{Error, Sink, Source};

/// A stop ends the run at one event on all nodes: each says how far it has read, and all go on to
/// the furthest.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stop {
    pub(super) horizon: u64,
    /// When the readout last moved or was held, and at which event.
    progress: (Time, u64),
}

impl<T: Transport, S: Source, K: Sink> Node<T, S, K> {
    pub(super) fn on_status(&mut self, peer: usize, status: Status, now: Time) {
        self.roster.on_status(peer, status, now);
        if status.is_stopping {
            self.begin_stop(now);
        }
        // No builder passes a source that it waits for, so this one has been left behind.
        if self.has_joined() {
            let front = self.roster.distant_front(status.position, self.readout.next_block());
            self.readout.skip_to(status.floor.max(front.unwrap_or(0)), &mut self.stats);
        }
    }

    pub(super) fn begin_stop(&mut self, now: Time) {
        let horizon = self.stats.events_read.as_ref().map_or(0, |read| read.end);
        self.stop.get_or_insert(Stop { horizon, progress: (now, horizon) });
    }

    /// How far the readout may go, and when to decide that again.
    pub(super) fn steer(&mut self, now: Time) -> Result<(Bounds, Time), Error> {
        if !self.has_joined()
            && let Some((stage, block)) = self.roster.start(self.readout.source.can_replay())
        {
            tracing::debug!(rank = self.rank, ?stage, block, "joined the run");
            (self.stage, self.joined_at) = (stage, Some(now));
            self.readout.skip_to(block, &mut self.stats);
        }
        if self.has_joined() {
            self.readout.skip_to(self.builder.floor(), &mut self.stats);
        }
        let next_block = self.readout.next_block();
        let blocks = match self.stage {
            Stage::Joining => 0,
            _ => self.roster.lead_limit(self.readout.position(), next_block),
        };
        let is_blocked = next_block >= blocks && !self.readout.has_ended();
        let is_stranded = is_blocked && !(self.has_joined() && self.roster.has_quorum());
        if is_blocked && self.roster.too_many_have_ended() {
            self.readout.end(now);
        }
        let (events, stop_due) = self.steer_stop(now);
        let give_up_at = self.watch_quorum(is_stranded, now)?;
        Ok((Bounds { blocks, events }, stop_due.min(give_up_at)))
    }

    /// The event before which the readout must stay, and when it is ended regardless.
    fn steer_stop(&mut self, now: Time) -> (u64, Time) {
        let Some(stop) = self.stop.as_mut().filter(|_| !self.readout.has_ended()) else {
            return (u64::MAX, Time::NEVER);
        };
        let (furthest, is_final) = self.roster.horizon();
        let (horizon, next_event) = (furthest.max(stop.horizon), self.readout.next_event());
        if self.readout.is_held() || next_event != stop.progress.1 {
            stop.progress = (now, next_event);
        }
        // A source that has run dry, or lacks a quorum, would never reach the horizon.
        let give_up_at = stop.progress.0 + self.config.deadline.max(self.config.liveness);
        if (is_final && next_event >= horizon) || now >= give_up_at {
            self.readout.end(now);
        }
        (horizon, give_up_at)
    }

    fn watch_quorum(&mut self, is_stranded: bool, now: Time) -> Result<Time, Error> {
        self.stranded_since = is_stranded.then(|| self.stranded_since.unwrap_or(now));
        let waited = self.config.quorum_timeout;
        let give_up_at = self.stranded_since.map_or(Time::NEVER, |since| since + waited);
        if now < give_up_at {
            return Ok(give_up_at);
        }
        let absent = (0..self.config.nodes()).filter(|peer| !self.roster.is_up(*peer));
        let absent = absent.map(|peer| (peer, self.mesh.trouble(peer))).collect();
        Err(Error::TooFewNodes { waited, absent })
    }
}
