//! Credits, heartbeats, batching and a confirmed finish, over any [`Channel`].
//!
//! A [`Link`] owns no thread and no timer. Pass it its channel's events with
//! [`handle`](Link::handle), then call [`advance`](Link::advance), which says when to call it
//! next. The manual's page on links has a whole example and the wire format.

mod delivery;
mod error;
mod for_handles;
mod frame;
mod memory;
mod options;
mod receiving;
mod records;
mod sending;

use std::time::Duration;

use evfab_api::{Buffer, Channel, ErrorKind, EventKind, Step, Time};

pub use delivery::Delivery;
pub use error::{LinkError, SendError, Violation};
pub use frame::Note;
pub(crate) use frame::PREFIX;
use frame::Terms;
pub use memory::LinkMemory;
pub use options::LinkOptions;
use options::SHORTEST_HEARTBEAT;
#[cfg(test)]
pub(crate) use records::RECORD_ROOM;
use records::Records;

/// Where a link is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkState {
    /// The channel connects, or the handshake is under way.
    Opening,
    /// Messages flow.
    Open,
    /// One side has called [`finish`](Link::finish). Messages may still arrive.
    Finishing,
    /// Each side has had all of the other's messages.
    Finished,
    /// Messages in flight may be lost.
    Failed(LinkError),
}

/// How far this side's opening has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Opening {
    Connecting,
    Connected,
    HelloSent,
}

/// How far this side's finish has come. It sends `Finish`, and answers the peer's with `Confirm`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum OwnFinish {
    NotWanted,
    Wanted,
    FinishSent,
    ConfirmSent,
    Closing,
}

/// The last step of the peer's finish that has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PeerFinish {
    None,
    Finish,
    Confirm,
}

/// Flow-controlled, supervised messages over one channel. Dropping it aborts the channel.
#[derive(Debug)]
pub struct Link<C> {
    channel: C,
    memory: LinkMemory,
    opening: Opening,
    peer_terms: Option<Terms>,
    own_finish: OwnFinish,
    peer_finish: PeerFinish,
    outcome: Option<Result<(), LinkError>>,

    /// Frames that took credit, and how many the peer allows.
    sent: u64,
    allowed: u64,
    /// The same for the other direction.
    received: u64,
    granted: u64,
    receives_posted: usize,
    next_sequence: u32,
    expected_sequence: u32,
    control_in_flight: bool,

    batch: Option<Buffer>,
    /// The most that a batch may hold; 0 while nothing may be pushed.
    batch_limit: usize,
    batch_due: Option<Time>,
    note: Note,
    note_is_urgent: bool,
    peer_note: Note,
    pub(crate) records: Records,

    now: Time,
    last_sent: Time,
    last_heard: Time,
}

impl<C: Channel> Link<C> {
    /// Takes over a channel that is connecting or connected, and has carried no message.
    pub fn new(channel: C, memory: &LinkMemory, now: Time) -> Self {
        Self {
            channel,
            memory: memory.clone(),
            opening: Opening::Connecting,
            peer_terms: None,
            own_finish: OwnFinish::NotWanted,
            peer_finish: PeerFinish::None,
            outcome: None,
            sent: 0,
            allowed: 0,
            received: 0,
            granted: 0,
            receives_posted: 0,
            next_sequence: 0,
            expected_sequence: 0,
            control_in_flight: false,
            batch: None,
            batch_limit: 0,
            batch_due: None,
            note: Note::default(),
            note_is_urgent: false,
            peer_note: Note::default(),
            records: Records::default(),
            now,
            last_sent: now,
            last_heard: now,
        }
    }

    /// The channel, for its id, peer and counters. Post nothing on it.
    pub fn channel(&self) -> &C {
        &self.channel
    }

    /// Where the link is in its life.
    pub fn state(&self) -> LinkState {
        match self.outcome {
            Some(Ok(())) => LinkState::Finished,
            Some(Err(error)) => LinkState::Failed(error),
            None if !self.has_opened() => LinkState::Opening,
            None if self.is_finishing() => LinkState::Finishing,
            None => LinkState::Open,
        }
    }

    /// Takes one event of the channel, and returns the messages that it brought.
    #[must_use = "dropping a delivery loses its messages"]
    pub fn handle(&mut self, event: EventKind, now: Time) -> Option<Delivery> {
        if self.outcome.is_some() {
            return None;
        }
        self.set_clock(now);
        match event {
            EventKind::Connected => self.on_connected(),
            EventKind::Sent(_) => self.control_in_flight = false,
            EventKind::Received(completion) => {
                self.receives_posted = self.receives_posted.saturating_sub(1);
                match self.on_frame(completion.into_result().ok()?) {
                    Ok(delivery) => return delivery,
                    Err(violation) => self.end(violation.into()),
                }
            }
            EventKind::Closed(result) => {
                let closed = evfab_api::Error::new(ErrorKind::Closed, Step::Connected);
                self.end(LinkError::Channel(result.err().unwrap_or(closed)));
            }
            _ => {}
        }
        None
    }

    /// Grants credit, sends what is due and watches the peer. Call it before each sleep, and
    /// again by the time that it returns.
    pub fn advance(&mut self, now: Time) -> Time {
        if self.outcome.is_some() || self.own_finish == OwnFinish::Closing {
            return Time::NEVER;
        }
        self.set_clock(now);
        self.post_receives();
        let batch_due = self.flush_if_due();
        self.send_control();
        let liveness = self.memory.options.liveness;
        if (self.own_finish, self.peer_finish) == (OwnFinish::ConfirmSent, PeerFinish::Confirm) {
            self.own_finish = OwnFinish::Closing;
            self.channel.close(liveness);
            return Time::NEVER;
        }
        if self.opening == Opening::Connecting {
            return Time::NEVER;
        }
        if now >= self.last_heard + liveness {
            self.end(LinkError::Silent(liveness));
            return Time::NEVER;
        }
        // A heartbeat that is overdue waits for room, which an event announces.
        let beat = Some(self.last_sent + self.heartbeat()).filter(|due| *due > now);
        beat.unwrap_or(now + self.heartbeat()).min(self.last_heard + liveness).min(batch_due)
    }

    /// Takes no more messages, and ends the link once both sides have had all that was sent.
    /// The peer's end finishes by itself. [`LinkState::Finished`] is the confirmation.
    pub fn finish(&mut self) {
        self.own_finish = self.own_finish.max(OwnFinish::Wanted);
        self.batch_limit = 0;
    }

    /// Sets the note that later frames carry. It arrives after all messages already sent.
    pub fn set_note(&mut self, note: Note) {
        self.note = note;
    }

    /// Has the next [`advance`](Self::advance) send the note, and not wait for a heartbeat.
    pub fn announce(&mut self) {
        self.note_is_urgent = true;
    }

    /// The peer's latest note; all zero until it sets one.
    pub fn peer_note(&self) -> Note {
        self.peer_note
    }

    fn has_opened(&self) -> bool {
        self.opening == Opening::HelloSent && self.peer_terms.is_some()
    }

    fn is_finishing(&self) -> bool {
        self.own_finish != OwnFinish::NotWanted
    }

    fn on_connected(&mut self) {
        if self.opening == Opening::Connecting {
            (self.opening, self.last_heard) = (Opening::Connected, self.now);
        }
    }

    fn heartbeat(&self) -> Duration {
        let asked =
            self.peer_terms.map(|terms| Duration::from_micros(terms.heartbeat_micros.into()));
        let own = self.memory.options.heartbeat_pause();
        asked.map_or(own, |asked| asked.clamp(SHORTEST_HEARTBEAT, own))
    }

    /// After this side has slept through the liveness time, the peer's frames may still be in
    /// the queue, so the peer gets one more heartbeat's time.
    fn set_clock(&mut self, now: Time) {
        let liveness = self.memory.options.liveness;
        if now - self.now > liveness / 2 && self.last_heard + liveness > self.now + liveness / 4 {
            self.last_heard = self.last_heard.max(now - (liveness - liveness / 4));
        }
        self.now = now;
    }

    fn end(&mut self, error: LinkError) {
        let confirmed = self.peer_finish == PeerFinish::Confirm;
        self.outcome = Some(if confirmed { Ok(()) } else { Err(error) });
        (self.batch, self.batch_limit) = (None, 0);
        self.channel.abort();
        if !confirmed {
            tracing::debug!(peer = ?self.channel.peer(), %error, "link failed");
        }
    }
}
