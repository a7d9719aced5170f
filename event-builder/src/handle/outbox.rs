//! The messages that a link's senders have accepted, and how they get onto the link.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use evfab_api::handle::service::{Shared, Topic};
use evfab_api::provider::Cause;
use evfab_api::{BoxChannel, Buffer, ErrorKind, Parts, Pool, Step, Time};

use crate::link::{Link, LinkError, SendError};

/// A place in the queue, or a batch. Senders wait in line.
pub(super) const ROOM: Topic = Topic(0);
/// Frames have gone to the transport, or the link has ended.
pub(super) const PROGRESS: Topic = Topic(1);
/// Room, for sinks. They take no place in line, as they keep their message when their future is dropped.
pub(super) const ANY_ROOM: Topic = Topic(2);

pub(super) struct Frame {
    pub(super) parts: Parts,
    /// `None` for a batch.
    pub(super) tag: Option<u64>,
}

/// What the handles want of the link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Wish {
    #[default]
    Open,
    Finish,
    Abort,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) wish: Wish,
    pub(super) frames: VecDeque<Frame>,
    /// The batch that is being filled, and when it falls due.
    pub(super) batch: Option<(Buffer, Option<Time>)>,
    /// Frames in all, and those of them that the transport has taken.
    pub(super) accepted: u64,
    pub(super) posted: u64,
    pub(super) end: Option<Result<(), LinkError>>,
}

impl State {
    pub(super) fn add(&mut self, frame: Frame) {
        self.frames.push_back(frame);
        self.accepted += 1;
    }

    /// Queues the batch, and returns whether there was one.
    pub(super) fn seal_batch(&mut self) -> bool {
        let batch = self.batch.take();
        batch.map(|(batch, _)| self.add(Frame { parts: batch.into(), tag: None })).is_some()
    }

    /// Why it takes no more messages.
    pub(super) fn refusal(&self) -> Option<SendError> {
        match self.end {
            Some(Err(error)) => Some(SendError::Failed(error)),
            None if self.wish == Wish::Open => None,
            _ => Some(SendError::Ended),
        }
    }
}

/// The sending side of one link, from its opening to its end.
#[derive(Debug)]
pub(super) struct Outbox {
    pub(super) shared: Arc<Shared<State>>,
    /// Has the pump run.
    pub(super) waker: Waker,
    pub(super) batches: Option<Pool>,
    /// For that pool, which would keep the waker of every future that was dropped.
    pub(super) on_free_batch: Waker,
    /// The longest message and the longest batch that the peer takes.
    pub(super) message_limit: usize,
    pub(super) batch_limit: usize,
    /// Frames that may wait for credit before a send has to.
    pub(super) capacity: u64,
}

struct FreeBatch(Weak<Shared<State>>);

impl Wake for FreeBatch {
    fn wake(self: Arc<Self>) {
        if let Some(shared) = self.0.upgrade() {
            let mut state = shared.lock();
            state.wake_first(ROOM);
            state.wake_all(ANY_ROOM);
        }
    }
}

impl Outbox {
    pub(super) fn wish(&self, wish: Wish) {
        let mut state = self.shared.lock();
        if wish > state.wish {
            state.wish = wish;
            state.wake_all(ROOM);
            state.wake_all(ANY_ROOM);
            state.wake(Some(self.waker.clone()));
        }
    }
}

/// Moves an outbox's frames onto its link, on the transport's thread.
pub(super) struct Pump {
    pub(super) outbox: Arc<Outbox>,
    frames: VecDeque<Frame>,
    flush_after: Duration,
    liveness: Duration,
    /// Once no handle is left: when it stops waiting for the peer.
    linger_until: Option<Time>,
}

static UNREAD: Cause = Cause::lasting(
    ErrorKind::Aborted,
    "messages came, and only senders are left to receive them",
    "Keep the link's or the mesh's handle, and receive",
);

/// Whether a link whose handles are gone may still confirm a finish.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Handles {
    Alive,
    /// Only senders are left, and the peer has sent messages.
    UnableToRead,
    Gone,
    /// And messages of the peer were dropped unread.
    GoneWithUnread,
}

impl Pump {
    /// For a link that has opened.
    pub(super) fn new(link: &Link<BoxChannel>, waker: Waker) -> Self {
        let (options, message_limit) = (link.options(), link.peer_message_size().unwrap_or(0));
        let shared = Shared::new(State::default());
        let outbox = Outbox {
            on_free_batch: Arc::new(FreeBatch(Arc::downgrade(&shared))).into(),
            shared,
            waker,
            batches: link.batches().cloned(),
            message_limit,
            batch_limit: message_limit.min(options.message_size),
            capacity: options.credits as u64,
        };
        Self {
            outbox: Arc::new(outbox),
            frames: VecDeque::new(),
            flush_after: options.flush_after,
            liveness: options.liveness,
            linger_until: None,
        }
    }

    /// Sends what the link takes, and returns when to run again. The link's `advance` must follow.
    pub(super) fn run(&mut self, link: &mut Link<BoxChannel>, handles: Handles, now: Time) -> Time {
        let outbox = self.outbox.clone();
        let mut state = outbox.shared.lock();
        let wish = state.wish;
        let is_last = wish != Wish::Open || handles != Handles::Alive;
        let mut batch_due = self.take_frames(&mut state, is_last, link.credit(), now);
        drop(state);
        if handles == Handles::UnableToRead {
            link.fail(UNREAD.at(Step::Receive));
            return Time::NEVER;
        }
        if wish == Wish::Abort {
            link.abort();
            return Time::NEVER;
        }
        let posted = self.post(link);
        if posted > 0 {
            let mut state = outbox.shared.lock();
            state.posted += posted;
            state.wake_first(ROOM);
            state.wake_all(PROGRESS);
            if batch_due <= now {
                state.wake(Some(outbox.waker.clone()));
            }
        }
        if batch_due <= now {
            // It waits for credit, which an event brings.
            batch_due = Time::NEVER;
        }
        let confirms = wish == Wish::Finish && handles != Handles::GoneWithUnread;
        if self.frames.is_empty() && confirms {
            link.finish();
        }
        if handles == Handles::Alive {
            return batch_due;
        }
        let kept = self.linger_until.filter(|_| posted == 0);
        let until = *self.linger_until.insert(kept.unwrap_or(now + self.liveness));
        if now < until && (confirms || !self.frames.is_empty()) {
            return until;
        }
        link.close_unconfirmed();
        Time::NEVER
    }

    /// A batch that is due goes on filling while it could not leave anyway. Returns when it is due.
    fn take_frames(&mut self, state: &mut State, is_last: bool, credit: u64, now: Time) -> Time {
        let is_next = self.frames.is_empty() && state.frames.is_empty() && credit > 0;
        let due = state.batch.as_mut().map(|(_, due)| *due.get_or_insert(now + self.flush_after));
        if is_last || (is_next && due.is_some_and(|due| due <= now)) {
            state.seal_batch();
        }
        self.frames.append(&mut state.frames);
        due.filter(|_| state.batch.is_some()).unwrap_or(Time::NEVER)
    }

    fn post(&mut self, link: &mut Link<BoxChannel>) -> u64 {
        let before = self.frames.len();
        while let Some(Frame { parts, tag }) = self.frames.pop_front() {
            let Err(refused) = link.send_whole(parts, tag) else { continue };
            self.frames.push_front(Frame { parts: refused.value, tag });
            match refused.error {
                SendError::Channel(error) if error.kind() != ErrorKind::Closed => link.fail(error),
                // Credit, room or the end follows.
                _ => {}
            }
            break;
        }
        (before - self.frames.len()) as u64
    }

    /// Tells the senders of the link's end, and returns whether they had given it any message.
    pub(super) fn end(self, end: Result<(), LinkError>) -> bool {
        let mut state = self.outbox.shared.lock();
        state.seal_batch();
        state.end = Some(end);
        [ROOM, ANY_ROOM, PROGRESS].into_iter().for_each(|topic| state.wake_all(topic));
        let (unsent, was_used) = (std::mem::take(&mut state.frames), state.accepted > 0);
        drop((state, unsent));
        was_used
    }
}
