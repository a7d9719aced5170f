//! The rounds in which an LSEB node sends.

use evfab_api::{Channel, ErrorKind, Time, Transport};

use super::LsebNode;
use crate::readout::{Bounds, Read, SHORTEST_ROUND, Sending};
use crate::{LinearShift, Schedule, Sink, Source};

/// LSEB sends one block to each node in a row.
#[derive(Clone, Copy)]
pub(super) enum Round {
    /// What it has leaves at this time, even if it is not whole.
    Gathering(Time),
    /// Since then.
    Sending(Option<Time>),
}

impl<T: Transport, S: Source, K: Sink> LsebNode<T, S, K> {
    /// Packs the rest of a round. LSEB takes only whole blocks. Returns when there is more to do.
    pub(super) fn read_round(&mut self, now: Time) -> Time {
        let nodes = self.config.nodes();
        let bounds = Bounds { end: u64::MAX, cut: u64::MAX, may_flush: false, is_stopping: false };
        let mut leaves_at = match self.round {
            Round::Gathering(leaves_at) => leaves_at,
            Round::Sending(_) if !self.outbox.is_empty() || self.readout.has_ended() => {
                return Time::NEVER;
            }
            Round::Sending(since) if since == Some(now) => return now + SHORTEST_ROUND,
            Round::Sending(_) => Time::NEVER,
        };
        let due = loop {
            let builder = (self.layout.block_of(self.readout.position()) % nodes as u64) as usize;
            match self.readout.read(bounds, &mut self.stats, now) {
                Read::Packed(packed) => {
                    let turn = LinearShift.turn(self.rank, builder, nodes);
                    packed.message.into_iter().for_each(|(cover, message)| {
                        self.outbox.push(builder, turn, cover, message);
                    });
                }
                Read::Waiting { due, .. } | Read::AtBounds(due) => break due,
                Read::NoBuffer => break Time::NEVER,
            }
            leaves_at = leaves_at.min(now + self.config.deadline / 4);
            if builder + 1 == nodes || self.readout.has_ended() {
                leaves_at = now;
                break now;
            }
        };
        self.round =
            if now < leaves_at { Round::Gathering(leaves_at) } else { Round::Sending(Some(now)) };
        due.min(leaves_at)
    }

    /// Credits are only a local window here, as in LSEB. Returns whether any message has left.
    pub(super) fn send(&mut self, now: Time) -> bool {
        let mut has_sent = false;
        self.outbox.send(&mut self.stats, now, |rank, cover, message, _, stats| {
            let len = message.total_len() as u64;
            let sending = match (&self.outlets[rank], &self.local) {
                (Some(channel), _)
                    if channel.counters().sends_in_flight >= self.config.credits as u64 =>
                {
                    Sending::Stalled(message)
                }
                (Some(channel), _) => match channel.send_parts(message, 0) {
                    Ok(()) => Sending::Sent,
                    Err(refused) if refused.error.kind() == ErrorKind::QueueFull => {
                        Sending::Stalled(refused.value)
                    }
                    Err(_) => Sending::Dropped,
                },
                (None, Some(local)) => {
                    local.hand_over(&mut self.builder, cover, message, stats, now)
                }
                (None, None) => Sending::Dropped,
            };
            if matches!(sending, Sending::Sent) {
                has_sent = true;
                match rank == self.rank {
                    true => self.positions[rank] = self.layout.rest_of_block(cover.ids.start).end,
                    false => stats.wire_bytes += len,
                }
            }
            sending
        });
        has_sent
    }
}
