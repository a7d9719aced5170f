//! Dialling, answering, and trying again.

use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{AcceptOptions, ConnectOptions, ErrorKind, Request, Time};

use super::hello::Hello;
use super::{Mesh, MeshEvent, Refusal, Trouble};
use crate::link::{Link, LinkError};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// A restarted node finds its rank taken until its old link falls silent. After this many
/// liveness times, the other holder must be alive.
const LIVENESS_TIMES_TO_BE_DOUBLED: u32 = 3;

impl<T: Transport> Mesh<T> {
    pub(super) fn next_dial(&self, index: usize) -> Time {
        let slot = &self.slots[index];
        let dials = index <= self.options.rank && slot.memory.is_some() && !self.finishing;
        if dials && slot.link.is_none() { slot.dial_at } else { Time::NEVER }
    }

    pub(super) fn dial(&mut self, transport: &T, rank: usize, now: Time) {
        let options = ConnectOptions::new()
            .context(self.options.first_context.wrapping_add(rank as u64))
            .data(Hello::new(&self.options, rank).to_bytes())
            .timeout(self.options.link.liveness);
        match transport.connect(&self.options.addresses[rank], &options) {
            Ok(channel) => self.install(rank, channel, now),
            Err(error) => self.on_link_ended(rank, Err(LinkError::Channel(error)), now),
        }
    }

    pub(super) fn on_request(&mut self, request: Request, now: Time) {
        let Some(acceptor) = self.acceptor.as_ref().filter(|_| !self.finishing) else { return };
        match self.judge(request.data()) {
            Ok(index) => {
                let options = AcceptOptions::new()
                    .context(self.options.first_context.wrapping_add(index as u64))
                    .timeout(self.options.link.liveness);
                if let Ok(channel) = acceptor.accept(request, &options) {
                    self.install(index, channel, now);
                }
            }
            Err(refusal) => {
                tracing::info!(peer = %request.peer(), %refusal, "turned a node away");
                let claimed = Hello::claimed_rank(request.data());
                let _ = acceptor.reject(request, &Hello::new(&self.options, 0).to_bytes());
                let slot = claimed.and_then(|rank| self.slots.get_mut(rank));
                if let Some(slot) = slot.filter(|slot| !slot.is_up) {
                    slot.trouble = Some(Trouble::Refused(refusal));
                }
            }
        }
    }

    /// The slot for a request. It replaces a link that never opened, as that was given up.
    fn judge(&self, data: &[u8]) -> Result<usize, Refusal> {
        let Hello { from, to, .. } = Hello::read(data, &self.options)?;
        let (rank, ranks) = (self.options.rank, self.options.addresses.len());
        if to != rank {
            return Err(Refusal::WrongRank { expected: to, found: rank });
        }
        if !(rank..ranks).contains(&from) {
            return Err(Refusal::Stranger);
        }
        let index = if from == rank { ranks } else { from };
        let slot = &self.slots[index];
        if slot.is_up || slot.memory.is_none() { Err(Refusal::RankTaken(from)) } else { Ok(index) }
    }

    fn install(&mut self, index: usize, channel: T::Channel, now: Time) {
        let slot = &mut self.slots[index];
        if let Some(memory) = &slot.memory {
            let replaced = slot.link.replace(Link::new(channel, memory, now));
            self.links += usize::from(replaced.is_none());
            self.touch(index);
        }
    }

    pub(super) fn on_link_ended(
        &mut self,
        index: usize,
        outcome: Result<(), LinkError>,
        now: Time,
    ) {
        let link = self.slots[index].link.take();
        self.links -= usize::from(link.is_some());
        let refusal = match (outcome, link) {
            (Err(LinkError::Channel(error)), Some(link)) if error.kind() == ErrorKind::Rejected => {
                self.read_rejection(index, &link.channel().peer_data())
            }
            _ => None,
        };
        let longest_pause = self.longest_pause();
        let slot = &mut self.slots[index];
        (slot.is_up, slot.reported_note) = (false, None);
        slot.pause = (slot.pause * 2).max(FIRST_PAUSE).min(longest_pause);
        slot.dial_at = now + slot.pause;
        slot.trouble = refusal.map(Trouble::Refused).or(outcome.err().map(Trouble::Link));

        let taken = matches!(refusal, Some(Refusal::RankTaken(_)));
        slot.taken_since = taken.then(|| slot.taken_since.unwrap_or(now));
        let grace = self.options.link.liveness.saturating_mul(LIVENESS_TIMES_TO_BE_DOUBLED);
        if slot.taken_since.is_none_or(|since| now - since > grace) {
            self.events.extend(refusal.map(|refusal| MeshEvent::Refused(index, refusal)));
        }
    }

    /// A rejection without data gives no reason: the other side is finishing or has failed.
    fn read_rejection(&self, rank: usize, data: &[u8]) -> Option<Refusal> {
        (!data.is_empty()).then(|| match Hello::read(data, &self.options) {
            Ok(hello) if hello.from == rank => Refusal::RankTaken(self.options.rank),
            Ok(hello) => Refusal::WrongRank { expected: rank, found: hello.from },
            Err(refusal) => refusal,
        })
    }

    pub(super) fn listen_again(&mut self, transport: &T, now: Time) {
        let context = self.options.first_context.wrapping_add(self.options.rank as u64);
        self.acceptor = transport.listen(&self.local_addr.into(), context).ok();
        self.listen_at =
            if self.acceptor.is_some() { Time::NEVER } else { now + self.longest_pause() };
    }

    fn longest_pause(&self) -> Duration {
        self.options.link.heartbeat_pause().min(LONGEST_PAUSE)
    }
}
