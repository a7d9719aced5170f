//! What a node sends: messages, records and its status. Its own share may skip the network.

use evfab_api::{ErrorKind, Time, Transport};

use super::Node;
use super::lifecycle::Run;
use super::record::Record;
use super::source::{Links, Tools};
use crate::link::SendError;
use crate::mesh::Mesh;
use crate::readout::Sending;
use crate::{Config, Role, Sink, Source};

struct MeshLinks<'a, T: Transport> {
    mesh: &'a Mesh<T>,
    /// The node's rank and its credit, if its own share skips the network.
    local: Option<(usize, usize)>,
    credits: usize,
}

impl<T: Transport> Links for MeshLinks<'_, T> {
    fn has_spare_credit(&self, rank: usize) -> bool {
        let credit = match self.local {
            Some((own_rank, credit)) if own_rank == rank => credit,
            _ => self.mesh.link(rank).map_or(0, |link| link.credit() as usize),
        };
        credit > self.credits / 2
    }

    fn is_sending(&self) -> bool {
        self.mesh.is_sending()
    }
}

impl Run {
    /// What `rank` is told of this node. `queued` is the lowest id that waits to be sent to it.
    pub(super) fn statuses(
        &self,
        (rank, role_of_peer): (usize, Role),
        queued: Option<u64>,
        is_any_queued: bool,
    ) -> impl Iterator<Item = Record> + use<> {
        let source = self.source.as_ref().filter(|_| role_of_peer.is_builder());
        let source =
            source.map(|source| Record::Source(source.status_for(rank, queued, is_any_queued)));
        source
            .into_iter()
            .chain(self.builder.as_ref().map(|builder| Record::Builder(builder.status())))
    }
}

impl<T: Transport, S: Source, K: Sink> Node<T, S, K> {
    /// Whether what it sends to `rank` stays inside this node.
    pub(super) fn is_local(&self, rank: usize) -> bool {
        let Config { local_shortcut, .. } = self.config;
        rank == self.rank && (local_shortcut || self.config.role(rank) != Role::Both)
    }

    /// Has the source role pack a round, and sends what can be sent.
    pub(super) fn read_out(&mut self, now: Time) -> Time {
        let Some(role) = &mut self.run.source else { return Time::NEVER };
        let mut tools = Tools {
            readout: &mut self.readout,
            outbox: &mut self.outbox,
            schedule: &*self.schedule,
            stats: &mut self.stats,
            mail: &mut self.mail,
            now,
        };
        let mut due = Time::NEVER;
        if self.run.is_leaving || self.run.stop_by.is_some_and(|by| now >= by) {
            role.end(&mut tools);
        } else {
            due = role.join(&mut tools, |rank| self.peers.is_awaited(rank));
        }
        let local = self.local.as_ref().map(|local| (self.rank, local.spare_credit(&self.builder)));
        let links = MeshLinks { mesh: &self.mesh, local, credits: self.config.credits };
        due = due.min(role.read(&mut tools, &links));
        // Gaps go before the messages that follow them.
        due = due.min(self.send_records(now));
        let was_empty = self.outbox.is_empty();
        self.send_messages(now);
        if self.outbox.is_empty() != was_empty { now } else { due }
    }

    fn send_messages(&mut self, now: Time) {
        let mut misuse = None;
        let Self { outbox, mesh, run, local, builder, peers, config, rank: own_rank, .. } = self;
        outbox.send(&mut self.stats, now, |rank, cover, message, queued, stats| {
            if let Some(local) = local.as_ref().filter(|_| rank == *own_rank) {
                return local.hand_over(builder, cover, message, stats, now);
            }
            if mesh.link(rank).is_some_and(|link| link.credit() == 0) && peers.is_member(rank) {
                return Sending::Stalled(message);
            }
            let Some(link) = mesh.link_mut(rank).filter(|_| peers.is_member(rank)) else {
                return Sending::Dropped;
            };
            let records = run.statuses((rank, config.role(rank)), queued, false);
            let status = link.records.new_status();
            let end = cover.ids.end;
            records
                .chain([Record::Cover { end, count: cover.count as u32 }])
                .for_each(|record| record.write(status));
            let len = message.total_len() as u64;
            let Err(refused) = link.send(message, cover.ids.start) else {
                stats.wire_bytes += len;
                run.source.iter_mut().for_each(|source| source.on_sent(rank, cover));
                return Sending::Sent;
            };
            match refused.error {
                SendError::Stalled => return Sending::Stalled(refused.value),
                // A source's mistake, which no retry mends.
                SendError::Channel(error) if error.kind() == ErrorKind::InvalidInput => {
                    misuse = Some(error)
                }
                _ => {}
            }
            Sending::Dropped
        });
        if let Some(error) = misuse {
            self.leave(Some(error.into()));
        }
    }

    pub(super) fn send_record(&mut self, rank: usize, record: &Record, now: Time) {
        if self.is_local(rank) {
            self.on_record(rank, record, now);
        } else if let Some(link) = self.mesh.link_mut(rank) {
            link.records.queue(record.to_bytes());
        }
    }

    /// Returns `now` if one of the node's own roles got a record.
    fn send_records(&mut self, now: Time) -> Time {
        let mut due = Time::NEVER;
        while let Some((rank, record)) = self.mail.records.pop_front() {
            if self.peers.is_member(rank) {
                due = if self.is_local(rank) { now } else { due };
                self.send_record(rank, &record, now);
            }
        }
        due
    }

    /// Sends what the roles have to say. Returns `now` if they have told each other something new.
    pub(super) fn send_mail(&mut self, now: Time) -> Time {
        let mut due = self.send_records(now);
        if self.config.role(self.rank) == Role::Both && self.is_local(self.rank) {
            let (queued, is_any_queued) =
                (self.outbox.first_for(self.rank), !self.outbox.is_empty());
            for (index, status) in
                self.run.statuses((self.rank, Role::Both), queued, is_any_queued).enumerate()
            {
                if self.run.told_itself[index] != status {
                    self.on_record(self.rank, &status, now);
                    (self.run.told_itself[index], due) = (status, now);
                }
            }
        }
        for rank in self.mail.announcements.drain(..).filter(|rank| self.peers.is_member(*rank)) {
            self.mesh.link_mut(rank).into_iter().for_each(|link| link.announce());
        }
        due
    }

    pub(super) fn advance_links(&mut self, now: Time) -> Time {
        let Self { run, outbox, peers, config, .. } = self;
        self.mesh.advance_with(&self.transport, now, |rank, out| {
            if peers.is_member(rank) {
                let statuses = run.statuses(
                    (rank, config.role(rank)),
                    outbox.first_for(rank),
                    !outbox.is_empty(),
                );
                statuses.for_each(|status| status.write(out));
            }
        })
    }
}
