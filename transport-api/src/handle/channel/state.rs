//! What a channel's handles share with its service.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use slab::Slab;

use crate::handle::service::{Guard, Topic};
pub(in crate::handle) use crate::memory::{Payload, Value};
use crate::{Completion, Counters, Error, RemoteHandle, Step};

/// Room in the queue of sends. They wait in line.
pub(in crate::handle) const ROOM: Topic = Topic(0);
/// A message, or the end.
pub(in crate::handle) const ARRIVAL: Topic = Topic(1);
/// A fed message has completed.
pub(super) const FLUSHED: Topic = Topic(2);
/// The connection, the end, or room in the transport.
pub(in crate::handle) const PHASE: Topic = Topic(3);
/// Room, for sinks. They take no place in line, as they keep their message when their future is dropped.
pub(super) const ANY_ROOM: Topic = Topic(4);

#[derive(Clone, Copy, Debug)]
pub(in crate::handle) enum Action {
    Send,
    Write { target: RemoteHandle, offset: u64, notification: Option<u32> },
    Read { source: RemoteHandle, offset: u64 },
}

impl Action {
    pub(super) fn step(&self) -> Step {
        match self {
            Self::Send => Step::Send,
            Self::Write { .. } => Step::Write,
            Self::Read { .. } => Step::Read,
        }
    }
}

/// Who hears how an operation went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::handle) enum Report {
    /// `flush` does.
    Fed,
    /// A future does.
    Completion,
    /// A future does, and also when it is posted. A full transport refuses it.
    Posting,
}

/// The token of a fed message. Others have the key of their slot.
pub(super) const FED: u64 = u64::MAX;

/// A send, write or read that the transport has not taken yet.
pub(super) struct Op {
    pub(super) action: Action,
    pub(super) value: Value,
    pub(super) token: u64,
    pub(super) report: Report,
}

pub(in crate::handle) struct Outcome {
    pub(in crate::handle) value: Option<Value>,
    pub(in crate::handle) result: Result<(), Error>,
    pub(in crate::handle) was_posted: bool,
}

pub(super) enum Slot {
    Waiting {
        waker: Option<Waker>,
        is_posted: bool,
    },
    Done(Outcome),
    /// Its future is gone.
    Abandoned,
}

/// What the handles want of the channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Wish {
    #[default]
    Open,
    Close(Duration),
    Abort,
}

#[derive(Default)]
pub(in crate::handle) struct State {
    pub(super) wish: Wish,
    pub(super) has_handles: bool,
    pub(in crate::handle) is_connected: bool,
    pub(in crate::handle) end: Option<Result<(), Error>>,
    pub(super) peer: Option<SocketAddr>,
    pub(super) peer_data: Vec<u8>,
    pub(super) last_counters: Counters,

    pub(super) sends: VecDeque<Op>,
    /// Those, and the ones that the service has taken and not posted.
    pub(super) unposted: usize,
    pub(super) slots: Slab<Slot>,
    /// The transport has refused an operation as full, and has not announced room since.
    pub(in crate::handle) is_stalled: bool,
    /// Fed messages in all, and those of them that have completed.
    pub(super) fed: (u64, u64),
    pub(super) feed_failure: Option<Error>,

    pub(super) receives: VecDeque<(Value, u64)>,
    /// Receives that handles have posted, and that have not completed.
    pub(super) open_receives: usize,
    pub(in crate::handle) arrivals: VecDeque<Completion<Value>>,
    /// Whether `arrivals` also gets the receives that failed.
    pub(in crate::handle) keeps_failed_receives: bool,
}

impl State {
    pub(super) fn is_open(&self) -> bool {
        self.wish == Wish::Open && self.end.is_none()
    }

    /// Puts the channel's cause, where it is known, in the place of a bare "closed" or "cancelled".
    pub(super) fn explain(&self, error: Error) -> Error {
        error.or_cause(self.end)
    }

    /// The outcome of an operation, which frees its slot.
    pub(super) fn poll_slot(
        state: &mut Guard<'_, Self>,
        key: usize,
        cx: &Context<'_>,
    ) -> Poll<Outcome> {
        if let Slot::Waiting { waker, .. } = &mut state.slots[key] {
            let earlier = waker.replace(cx.waker().clone());
            state.discard(earlier);
            return Poll::Pending;
        }
        match state.slots.remove(key) {
            Slot::Done(outcome) => Poll::Ready(outcome),
            _ => unreachable!("an abandoned slot has no future to poll it"),
        }
    }

    /// Ends an operation. Returns what nobody waits for, to be dropped once the lock is free.
    pub(super) fn complete(
        state: &mut Guard<'_, Self>,
        token: u64,
        outcome: Outcome,
    ) -> Option<Value> {
        if token == FED {
            state.fed.1 += 1;
            state.feed_failure = state.feed_failure.or(outcome.result.err());
            state.wake_all(FLUSHED);
            return outcome.value;
        }
        match state.slots.get_mut(token as usize) {
            Some(Slot::Waiting { waker, .. }) => {
                let waker = waker.take();
                state.slots[token as usize] = Slot::Done(outcome);
                state.wake(waker);
                None
            }
            _ => {
                state.slots.try_remove(token as usize);
                outcome.value
            }
        }
    }
}
