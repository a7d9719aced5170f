//! The provider's side of each channel, and what it has to tell the engine.

use std::collections::VecDeque;

use evfab_api::provider::{Batch, ControlEvent, OpId, errno};
use evfab_api::{HandleId, RawError, Time};

use super::endpoints::{Assignment, News};
use super::flow::{Flow, Halt};
use super::frame::{Header, Kind, Mark};
use super::pull::Source;
use super::regions::Regions;

/// How far a channel has come. `handshake` has the steps.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// With the connect data.
    Dialling(Vec<u8>),
    Requested,
    Accepted,
    /// With the accept data.
    Joined(Vec<u8>),
    Probing,
    /// The echo came, and the connector has not been told.
    Echoed,
    Open,
    /// The engine was told. It touches no memory any more.
    Ended,
}

pub(super) struct RdmChannel {
    pub(super) id: HandleId,
    pub(super) mark: Mark,
    pub(super) stage: Stage,
    /// Gone once the peer has said goodbye or hung up.
    pub(super) line: Option<usize>,
    pub(super) seat: Option<Assignment>,
    pub(super) flow: Flow,
    /// Whether a probe or an echo should leave.
    pub(super) owes_probe: bool,
    /// When it began to wait: for an echo, or for the missing frame with this number.
    pub(super) waiting: Option<(Time, u64)>,
    /// The frame whose RMA we refused.
    pub(super) refused: Option<u64>,
    /// Whether it is in `RdmChannels::due`.
    pub(super) due: bool,
}

impl RdmChannel {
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

pub(super) struct RdmChannels {
    /// By the index of their channels.
    pub(super) all: Vec<Option<RdmChannel>>,
    pub(super) regions: Regions,
    /// RdmChannels with something to send.
    pub(super) due: Vec<usize>,
    /// Whether that should leave in this poll.
    pub(super) urgent: bool,
    /// RdmChannels in a handshake or with a missing frame, which need a look now and then.
    pub(super) watched: Vec<HandleId>,
    pub(super) done: Batch,
    pub(super) failed: VecDeque<(OpId, RawError)>,
    pub(super) events: VecDeque<ControlEvent>,
}

impl RdmChannels {
    pub(super) fn new() -> Self {
        let (all, due, watched, done, failed, events) = Default::default();
        Self { all, regions: Regions::new(), due, urgent: false, watched, done, failed, events }
    }

    #[inline]
    pub(super) fn get(&mut self, index: usize) -> Option<&mut RdmChannel> {
        self.all.get_mut(index)?.as_mut()
    }

    /// Reports the end of a link, once. Without an error, its peer has gone.
    pub(super) fn end(&mut self, index: usize, error: Option<RawError>, data: Vec<u8>) {
        let Some(link) = self.get(index).filter(|link| link.stage != Stage::Ended) else { return };
        link.stage = Stage::Ended;
        let channel = link.id;
        self.events.push_back(match error {
            Some(raw) => ControlEvent::Error { source: channel, raw, data },
            None => ControlEvent::Shutdown { channel },
        });
    }

    pub(super) fn fail(&mut self, index: usize, raw: RawError) {
        self.end(index, Some(raw), Vec::new());
    }

    /// Ends a link by failing one of its operations.
    pub(super) fn fail_operation(&mut self, index: usize, op: OpId, err: i32) {
        self.get(index).into_iter().for_each(|link| link.stage = Stage::Ended);
        self.failed.push_back((op, RawError::new(err, 0)));
    }

    #[cold]
    pub(super) fn halt(&mut self, index: usize, halt: Halt) {
        let Some(Some(link)) = self.all.get_mut(index) else { return };
        match halt {
            Halt::Busy => link.make_due(&mut self.due),
            Halt::Truncated(op) => self.fail_operation(index, op, errno::FI_ETRUNC),
            Halt::Refused(frame) => {
                link.refused = Some(frame);
                self.fail(index, RawError::new(errno::EACCES, 0));
            }
            Halt::BrokenProtocol => self.fail(index, RawError::new(errno::EPROTO, 0)),
            Halt::Withdrawn => self.end(index, None, Vec::new()),
            Halt::Fabric(raw) => self.fail(index, raw),
        }
    }

    /// Completions go to `done`, and never to `self.done`.
    #[inline(always)]
    pub(super) fn on_news(&mut self, news: News<'_>, done: &mut Batch) {
        match news {
            News::Frame(frame) => self.on_frame(frame, done),
            News::SendFailed(mark, raw) => self.on_send_failed(mark, raw),
        }
    }

    #[cold]
    fn on_send_failed(&mut self, mark: Mark, raw: RawError) {
        if self.get(mark.index()).is_some_and(|link| link.mark == mark) {
            // This is how providers over connections flush what a closing peer did not take.
            let peer_gone = matches!(raw.err, errno::ECANCELED | errno::EIO | errno::ENOTCONN);
            self.end(mark.index(), (!peer_gone).then_some(raw), Vec::new());
        }
    }

    /// Drops what is for no channel of today: it may be for an earlier one, or an earlier process.
    #[inline(always)]
    fn on_frame(&mut self, frame: &[u8], done: &mut Batch) {
        let Some(mark) = Mark::of(frame) else { return };
        let Some(Some(link)) = self.all.get_mut(mark.index()) else { return };
        if link.mark != mark {
            return;
        }
        if matches!(link.stage, Stage::Open) && link.flow.take_whole_message(frame, done).is_some()
        {
            self.urgent |= link.follow_up(&mut self.due);
        } else {
            self.on_any_frame(mark.index(), frame, done);
        }
    }

    #[inline(never)]
    fn on_any_frame(&mut self, index: usize, frame: &[u8], done: &mut Batch) {
        let (Some((header, body)), Some(link)) = (Header::read(frame), &mut self.all[index]) else {
            return;
        };
        if matches!(header.kind, Kind::Probe | Kind::Echo) {
            return self.on_probe(header, body);
        }
        // The acceptor's frames can overtake its `Ready`.
        if !matches!(link.stage, Stage::Open | Stage::Joined(_)) {
            return;
        }
        if let Err(halt) = link.flow.on_frame(header, body, &self.regions, done) {
            return self.halt(index, halt);
        }
        self.urgent |= link.follow_up(&mut self.due);
        if link.flow.has_pulls() {
            link.make_due(&mut self.due);
        }
        if link.flow.gap().is_some() && !self.watched.contains(&link.id) {
            self.watched.push(link.id);
        }
    }

    #[cold]
    fn on_probe(&mut self, header: Header, body: &[u8]) {
        let Some(Some(link)) = self.all.get_mut(header.mark.index()) else { return };
        match (header.kind, &link.stage) {
            (Kind::Probe, Stage::Joined(_)) => link.owes_probe = true,
            (Kind::Echo, Stage::Probing) => {
                (link.stage, link.owes_probe) = (Stage::Echoed, false);
                link.flow.lends = header.last && link.flow.lease.is_some();
            }
            _ => return,
        }
        // Only who can write our shared memory gets to name a process for us to read.
        if link.flow.lease.is_some() {
            link.flow.source = Source::try_out(body);
        }
        link.make_due(&mut self.due);
        self.urgent = true;
    }
}
