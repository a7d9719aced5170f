//! What comes to a node from the others: links, greetings, records and messages.

use std::time::Duration;

use evfab_api::{Time, Transport};

use super::Node;
use super::lifecycle::State;
use super::record::{Greeting, NodeStage, Record};
use crate::builder::Cover;
use crate::link::{Delivery, LinkError};
use crate::mesh::MeshEvent;
use crate::{Error, Sink, Source};

impl<T: Transport, S: Source, K: Sink> Node<T, S, K> {
    pub(super) fn receive(&mut self, now: Time) {
        self.take_mesh_events(None, now);
        let (mut events, mut records) =
            (std::mem::take(&mut self.events), std::mem::take(&mut self.records));
        for event in events.drain(..) {
            self.mesh.handle(event, now);
            let (rank, mut cover) = (self.mesh.take_records(&mut records), None);
            let mut bytes = &records[..];
            while let Some(record) = Record::read(&mut bytes) {
                match record {
                    Ok(Record::Cover { end, count }) => cover = Some((end, count)),
                    Ok(record) => self.on_record(rank, &record, now),
                    Err(error) => {
                        tracing::warn!(peer = rank, %error, "a node sent an unreadable record")
                    }
                }
            }
            self.take_mesh_events(cover, now);
        }
        (self.events, self.records) = (events, records);
    }

    /// `cover` came in the frame that was just handled.
    pub(super) fn take_mesh_events(&mut self, cover: Option<(u64, u32)>, now: Time) {
        while let Some(event) = self.mesh.next_event() {
            match event {
                MeshEvent::Up(rank) => self.greet(rank, now),
                MeshEvent::Down(rank, outcome) => self.on_link_down(rank, outcome, now),
                MeshEvent::Delivery(rank, delivery) => self.on_delivery(rank, delivery, cover, now),
                // A node that is running is not the one at fault.
                MeshEvent::Refused(rank, refusal) if self.is_new() => {
                    self.fail(Error::Refused { rank, refusal }, now);
                }
                MeshEvent::Refused(..) | MeshEvent::Note(..) => {}
            }
        }
    }

    /// Whether it has never taken part in a run.
    fn is_new(&self) -> bool {
        self.run.joined_at.is_none() && !self.run.has_run_before
    }

    fn on_link_down(&mut self, rank: usize, outcome: Result<(), LinkError>, now: Time) {
        match outcome {
            Err(error) if self.peers.is_member(rank) => {
                tracing::warn!(rank = self.rank, peer = rank, %error, "lost a node");
                self.stats.peers[rank].failures += 1;
            }
            _ => tracing::debug!(rank = self.rank, peer = rank, ?outcome, "a link has closed"),
        }
        // A node that has left its run may still wait to hear that its last messages arrived.
        if let Some(source) = &mut self.run.source {
            source.confirm(rank, outcome.is_ok(), &mut self.stats);
        }
        self.peers.on_link_down(rank);
        self.judge(rank, now);
    }

    fn on_delivery(
        &mut self,
        rank: usize,
        delivery: Delivery,
        cover: Option<(u64, u32)>,
        now: Time,
    ) {
        let role = self.run.builder.as_mut().filter(|_| self.peers.is_member(rank));
        let is_in_time = match (role, delivery.into_message(), cover) {
            (Some(role), Ok((start, buffer)), Some((end, count))) => {
                let cover = Cover { ids: start..end, count: count.into() };
                role.on_message(rank, (&cover, buffer), &mut self.builder, &mut self.stats, now)
            }
            _ => {
                // Its source takes a clean finish of the link for a confirmation.
                if let (State::Closing(_), Some((_, count))) = (self.state, cover) {
                    self.stats.losses.not_taken += u64::from(count);
                }
                self.stats.messages_dropped += 1;
                false
            }
        };
        if !is_in_time {
            // Its source learns where this builder stands, and gets its credit back.
            self.mail.announce(rank);
            self.mesh.release(rank);
        }
    }

    pub(super) fn on_record(&mut self, rank: usize, record: &Record, now: Time) {
        match *record {
            Record::Greeting(greeting) => self.on_greeting(rank, greeting, now),
            Record::Close
                if self.peers.is_admitted(rank)
                    && (self.keeps_links || self.is_idle() || self.peers.is_member(rank)) =>
            {
                self.begin_close(now)
            }
            Record::Stop { .. } if self.keeps_links && !self.peers.is_member(rank) => {
                self.peers.on_stop_elsewhere(rank);
            }
            _ if !self.peers.is_member(rank) => {}
            Record::Stop { within } => {
                let by = within.map_or(Time::NEVER, |nanos| now + Duration::from_nanos(nanos));
                self.begin_stop(by, now);
            }
            _ => {
                if let Some(source) = &mut self.run.source {
                    source.on_record(rank, record, self.readout.position(), &mut self.mail);
                }
                if let Some(builder) = &mut self.run.builder {
                    builder.on_record(rank, record, &mut self.builder, &mut self.mail);
                }
            }
        }
    }

    fn on_greeting(&mut self, rank: usize, theirs: Greeting, now: Time) {
        let refusal = self.peers.on_greeting(rank, theirs, &self.settings);
        let is_joining = self.state == State::InRun && self.run.joined_at.is_none();
        if let Some(refusal) = refusal {
            tracing::info!(peer = rank, %refusal, "turned a node away");
            // As in the mesh, the side that dialled gives way, unless the other is running.
            let is_running = matches!(theirs.stage, NodeStage::Running | NodeStage::Ending);
            if self.is_new() && (rank < self.rank || is_running) {
                self.fail(Error::Refused { rank, refusal }, now);
            }
        }
        self.judge(rank, now);
        if is_joining && !self.run.is_ending() {
            self.follow_later_run();
        }
    }

    /// Tells a rank whose link is up where this node stands.
    pub(super) fn greet(&mut self, rank: usize, now: Time) {
        let greeting = Greeting {
            run_number: self.stats.run_number,
            stage: match self.state {
                State::InRun if self.run.has_begun() && self.run.is_ending() => NodeStage::Ending,
                State::InRun if self.run.has_begun() => NodeStage::Running,
                State::InRun => NodeStage::Joining,
                _ => NodeStage::Ended,
            },
            has_run_before: self.run.has_run_before,
            settings: self.settings,
        };
        self.peers.on_greeted(rank, &greeting);
        self.send_record(rank, &Record::Greeting(greeting), now);
        self.judge(rank, now);
    }

    /// Lets the roles know if `rank` has entered or left the run.
    fn judge(&mut self, rank: usize, now: Time) {
        let change = self.peers.judge(rank, self.stats.run_number);
        if self.state != State::InRun {
            return;
        }
        self.run.builder.iter_mut().for_each(|builder| builder.touch());
        let Some(is_member) = change else { return };
        self.stats.peers[rank].is_up = is_member;
        if is_member {
            self.run.builder.iter_mut().for_each(|builder| builder.on_up(rank, &mut self.mail));
            self.tell_of_stop(rank, now);
            self.mail.announce(rank);
        } else {
            self.run.source.iter_mut().for_each(|source| source.on_down(rank));
            self.run.builder.iter_mut().for_each(|builder| builder.on_down(rank));
        }
    }
}
