//! The provider's side of each channel, and what it has to tell the engine.

use std::collections::VecDeque;
use std::net::SocketAddr;

use super::Fabric;
use super::endpoints::{Assignment, News};
use super::flow::{Flow, Halt};
use super::frame::{Header, Kind, Mark};
use super::regions::Regions;
use crate::provider::{Batch, ControlEvent, OpId, errno};
use crate::{HandleId, RawError, Time};

/// What a connector asks for. It is kept for another try in an older version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Attempt {
    pub(super) peer: SocketAddr,
    pub(super) data: Vec<u8>,
    pub(super) version: u8,
}

/// How far a channel has come. `handshake` has the steps.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Connecting(Attempt),
    Requested(Attempt),
    Accepted,
    /// With the accept data.
    Joined(Vec<u8>),
    Probing,
    /// The echo came, and the connector has not been told.
    Echoed,
    Open,
    /// The engine was told. It starts nothing any more.
    Ended,
}

pub(super) struct Channel {
    pub(super) id: HandleId,
    pub(super) mark: Mark,
    pub(super) stage: Stage,
    /// Gone once the peer has said goodbye or hung up.
    pub(super) socket: Option<usize>,
    pub(super) assignment: Option<Assignment>,
    pub(super) flow: Flow,
    /// Whether a probe or an echo should leave.
    pub(super) owes_probe: bool,
    /// When it began to wait: for an echo, or for the missing frame with this number.
    pub(super) waiting: Option<(Time, u64)>,
    /// The frame whose RMA we refused.
    pub(super) refused: Option<u64>,
    /// Why the fabric may keep its buffers for ever.
    pub(super) buffers_lost: Option<RawError>,
    /// Whether it is in `Channels::due`.
    pub(super) due: bool,
}

impl Channel {
    pub(super) fn new(id: HandleId, mark: Mark, stage: Stage, socket: usize, flow: Flow) -> Self {
        let (assignment, owes_probe, waiting, refused, buffers_lost, due) = Default::default();
        let socket = Some(socket);
        Self {
            id,
            mark,
            stage,
            socket,
            assignment,
            flow,
            owes_probe,
            waiting,
            refused,
            buffers_lost,
            due,
        }
    }

    /// Whether it takes the peer's traffic. The acceptor's frames can overtake its `Ready`.
    pub(super) fn is_flowing(&self) -> bool {
        matches!(self.stage, Stage::Open | Stage::Joined(_))
    }

    #[inline]
    pub(super) fn make_due(&mut self, due: &mut Vec<usize>) {
        if !std::mem::replace(&mut self.due, true) {
            due.push(self.id.index());
        }
    }

    /// After a frame came. Returns whether something should leave in this poll.
    #[inline(always)]
    fn follow_up(&mut self, due: &mut Vec<usize>) -> bool {
        let urgent = self.flow.is_urgent();
        if urgent || self.flow.owes_credits() {
            self.make_due(due);
        }
        urgent
    }
}

pub(super) struct Channels {
    /// By their index.
    pub(super) all: Vec<Option<Channel>>,
    pub(super) regions: Regions,
    /// Channels with something to send.
    pub(super) due: Vec<usize>,
    /// Whether that should leave in this poll.
    pub(super) urgent: bool,
    /// Channels in a handshake or with a missing frame, which need a look now and then.
    pub(super) watched: Vec<HandleId>,
    pub(super) done: Batch,
    pub(super) failed: VecDeque<(OpId, RawError)>,
    pub(super) events: VecDeque<ControlEvent>,
    /// Bytes that closed channels had copied.
    copied: u64,
}

impl Channels {
    pub(super) fn new(random: u64) -> Self {
        let (all, due, urgent, watched, done, failed, events, copied) = Default::default();
        Self {
            all,
            regions: Regions::new(random),
            due,
            urgent,
            watched,
            done,
            failed,
            events,
            copied,
        }
    }

    #[inline]
    pub(super) fn get(&mut self, index: usize) -> Option<&mut Channel> {
        self.all.get_mut(index)?.as_mut()
    }

    pub(super) fn add(&mut self, channel: Channel) {
        let index = channel.id.index();
        self.watched.push(channel.id);
        self.all.resize_with(self.all.len().max(index + 1), || None);
        self.all[index] = Some(channel);
    }

    /// Withdraws its events too.
    pub(super) fn remove(&mut self, index: usize) -> Option<Channel> {
        let channel = self.all.get_mut(index)?.take()?;
        self.events.retain(|event| match event {
            ControlEvent::Connected { channel: id, .. }
            | ControlEvent::Shutdown { channel: id }
            | ControlEvent::Error { source: id, .. } => *id != channel.id,
            _ => true,
        });
        self.copied += channel.flow.copied;
        Some(channel)
    }

    pub(super) fn bytes_copied(&self) -> u64 {
        self.copied + self.all.iter().flatten().map(|channel| channel.flow.copied).sum::<u64>()
    }

    /// Reports the end of a channel, once. Without an error, its peer has gone.
    pub(super) fn end(&mut self, index: usize, error: Option<RawError>, data: Vec<u8>) {
        let Some(channel) = self.get(index).filter(|it| it.stage != Stage::Ended) else { return };
        channel.stage = Stage::Ended;
        let channel = channel.id;
        self.events.push_back(match error {
            Some(raw) => ControlEvent::Error { source: channel, raw, data },
            None => ControlEvent::Shutdown { channel },
        });
    }

    pub(super) fn fail(&mut self, index: usize, raw: RawError) {
        self.end(index, Some(raw), Vec::new());
    }

    /// Ends a channel by failing one of its operations.
    pub(super) fn fail_operation(&mut self, index: usize, op: OpId, err: i32) {
        self.get(index).into_iter().for_each(|channel| channel.stage = Stage::Ended);
        self.failed.push_back((op, RawError::new(err, 0)));
    }

    #[cold]
    pub(super) fn halt(&mut self, index: usize, halt: Halt) {
        let Some(Some(channel)) = self.all.get_mut(index) else { return };
        match halt {
            Halt::Busy => channel.make_due(&mut self.due),
            Halt::Truncated(op) => self.fail_operation(index, op, errno::FI_ETRUNC),
            Halt::Refused(frame) => {
                channel.refused = Some(frame);
                self.fail(index, RawError::new(errno::EACCES, 0));
            }
            Halt::BrokenProtocol => self.fail(index, RawError::new(errno::EPROTO, 0)),
            Halt::Withdrawn => self.end(index, None, Vec::new()),
            Halt::Fabric(raw) => self.fail(index, raw),
        }
    }

    /// Completions go to `done`, and never to `self.done`.
    #[inline(always)]
    pub(super) fn on_news(&mut self, news: News<'_>, fabric: &mut impl Fabric, done: &mut Batch) {
        match news {
            News::Frame(frame) => self.on_frame(frame, fabric, done),
            News::FrameLost => self.on_frame_lost(),
            News::SendFailed(mark, raw) => self.on_send_failed(mark, raw),
        }
    }

    /// Nothing says whose it was, and no later frame may come to show the gap. So all peers are asked.
    #[cold]
    fn on_frame_lost(&mut self) {
        for channel in self.all.iter_mut().flatten().filter(|channel| channel.is_flowing()) {
            channel.flow.suspect_loss();
            channel.make_due(&mut self.due);
        }
    }

    #[cold]
    fn on_send_failed(&mut self, mark: Mark, raw: RawError) {
        if self.get(mark.index()).is_some_and(|channel| channel.mark == mark) {
            // This is how providers over connections flush what a closing peer did not take.
            let peer_gone = matches!(raw.err, errno::ECANCELED | errno::EIO | errno::ENOTCONN);
            self.end(mark.index(), (!peer_gone).then_some(raw), Vec::new());
        }
    }

    /// Drops what is for no channel of today: it may be for an earlier one, or an earlier process.
    #[inline(always)]
    fn on_frame(&mut self, frame: &[u8], fabric: &mut impl Fabric, done: &mut Batch) {
        let Some(mark) = Mark::of(frame) else { return };
        let Some(Some(channel)) = self.all.get_mut(mark.index()) else { return };
        if channel.mark != mark {
            return;
        }
        if matches!(channel.stage, Stage::Open)
            && channel.flow.take_whole_message(frame, done).is_some()
        {
            self.urgent |= channel.follow_up(&mut self.due);
        } else {
            self.on_any_frame(mark.index(), frame, fabric, done);
        }
    }

    #[inline(never)]
    fn on_any_frame(
        &mut self,
        index: usize,
        frame: &[u8],
        fabric: &mut impl Fabric,
        done: &mut Batch,
    ) {
        let (Some((header, body)), Some(channel)) = (Header::read(frame), &mut self.all[index])
        else {
            return;
        };
        if matches!(header.kind, Kind::Probe | Kind::Echo) {
            return self.on_probe(header, body, fabric);
        }
        if !channel.is_flowing() {
            return;
        }
        if let Err(halt) = channel.flow.on_frame(header, body, &self.regions, done) {
            return self.halt(index, halt);
        }
        self.urgent |= channel.follow_up(&mut self.due);
        if channel.flow.has_pulls() {
            channel.make_due(&mut self.due);
            self.urgent |= channel.flow.has_one_short_pull();
        }
        if channel.flow.gap().is_some() && !self.watched.contains(&channel.id) {
            self.watched.push(channel.id);
        }
    }

    #[cold]
    fn on_probe(&mut self, header: Header, body: &[u8], fabric: &mut impl Fabric) {
        let Some(Some(channel)) = self.all.get_mut(header.mark.index()) else { return };
        match (header.kind, &channel.stage) {
            (Kind::Probe, Stage::Joined(_)) => channel.owes_probe = true,
            (Kind::Echo, Stage::Probing) => {
                (channel.stage, channel.owes_probe) = (Stage::Echoed, false);
                channel.flow.lends = header.last && channel.flow.lease.is_some();
            }
            _ => return,
        }
        // Only who can write our shared memory gets to name a process for us to read.
        if channel.flow.lease.is_some() {
            channel.flow.source = fabric.peer_memory(body);
        }
        channel.make_due(&mut self.due);
        self.urgent = true;
    }
}
