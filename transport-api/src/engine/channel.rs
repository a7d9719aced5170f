//! The state of one channel.

use std::net::SocketAddr;

use super::connecting::Dial;
use super::lending::Loan;
use super::queue::OpQueue;
use crate::error::cause;
use crate::{Counters, Error, HandleId, Queue, SharedMemory, Step, TimerId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Resolving, connecting, pausing between attempts, or accepting.
    Opening,
    Open,
    /// Waiting for the fence that confirms delivery.
    Closing,
    /// The peer is gone, and the provider may still hold messages from it.
    Draining,
    /// The endpoint is disconnected or closed; the buffers have yet to go back.
    Reaping,
    Closed,
}

/// Fences are numbered across the transport. One that completes covers all earlier wishes.
#[derive(Default)]
pub(super) struct Fences {
    pub(super) wanted: u64,
    pub(super) posted: Option<u64>,
    pub(super) done: u64,
    /// The fence that a graceful close waits for.
    pub(super) for_close: Option<u64>,
}

/// How long the provider has answered `EAGAIN` with nothing in flight to wait for.
#[derive(Default)]
pub(super) struct Stall {
    pub(super) retries: u32,
    /// `ChannelState::progress` when the count began.
    pub(super) progress: u64,
}

pub(super) struct ChannelState {
    pub(super) phase: Phase,
    /// Set when a completion must be followed by `tend`.
    pub(super) needs_tending: bool,
    /// Messages injected since the last send that has a completion.
    pub(super) injected: u8,
    pub(super) id: HandleId,
    pub(super) context: u64,
    pub(super) sends: OpQueue,
    pub(super) receives: OpQueue,
    /// How many of the newest receives the provider does not have yet.
    pub(super) receives_held: usize,
    pub(super) counters: Counters,
    pub(super) loan: Option<Loan>,

    pub(super) peer: Option<SocketAddr>,
    pub(super) peer_data: Vec<u8>,
    /// Present while an outgoing channel opens.
    pub(super) dial: Option<Box<Dial>>,
    pub(super) has_endpoint: bool,
    /// The endpoint refused to close, so the provider may use its buffers for ever.
    pub(super) endpoint_lost: bool,
    pub(super) has_handle: bool,
    pub(super) deadline: Option<TimerId>,
    pub(super) retry: Option<TimerId>,
    pub(super) stall: Stall,
    pub(super) fences: Fences,
    /// Deregistered memory on which an RMA may go on for as long as the endpoint exists.
    pub(super) kept_mapped: Vec<SharedMemory>,
    pub(super) peeking: bool,
    /// `messages_received` when a peek last found a message.
    pub(super) peeked_at: Option<u64>,
    pub(super) discarding: bool,
    pub(super) cause: Result<(), Error>,
}

impl ChannelState {
    pub(super) fn new(id: HandleId, context: u64, peer: Option<SocketAddr>) -> Self {
        Self {
            phase: Phase::Opening,
            needs_tending: false,
            injected: 0,
            id,
            context,
            sends: OpQueue::new(id, Queue::Send),
            receives: OpQueue::new(id, Queue::Receive),
            receives_held: 0,
            counters: Counters::default(),
            loan: None,
            peer,
            peer_data: Vec::new(),
            dial: None,
            has_endpoint: false,
            endpoint_lost: false,
            has_handle: true,
            deadline: None,
            retry: None,
            stall: Stall::default(),
            fences: Fences::default(),
            kept_mapped: Vec::new(),
            peeking: false,
            peeked_at: None,
            discarding: false,
            cause: Ok(()),
        }
    }

    #[inline]
    pub(super) fn queue(&mut self, queue: Queue) -> &mut OpQueue {
        match queue {
            Queue::Send => &mut self.sends,
            Queue::Receive => &mut self.receives,
        }
    }

    /// Whether a completion calls for nothing but its event.
    #[inline]
    pub(super) fn is_quiet(&self) -> bool {
        self.phase == Phase::Open && !self.needs_tending
    }

    #[inline]
    pub(super) fn count_sent(&mut self, len: usize) {
        self.counters.messages_sent += 1;
        self.counters.bytes_sent += len as u64;
    }

    #[inline]
    pub(super) fn count_received(&mut self, len: usize) {
        self.counters.messages_received += 1;
        self.counters.bytes_received += len as u64;
    }

    /// Whether it has been connected and still has its endpoint.
    #[inline]
    pub(super) fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Closing | Phase::Draining)
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Reaping | Phase::Closed)
    }

    #[inline]
    pub(super) fn takes_receives(&self) -> bool {
        matches!(self.phase, Phase::Opening | Phase::Open | Phase::Draining)
    }

    /// Whether its phase allows an operation on `queue`.
    #[inline]
    pub(super) fn takes(&self, queue: Queue) -> bool {
        match queue {
            Queue::Send => self.phase == Phase::Open,
            Queue::Receive => self.takes_receives(),
        }
    }

    /// Why its phase allows no operation.
    #[cold]
    pub(super) fn not_open(&self, step: Step) -> Error {
        let cause = if self.phase == Phase::Opening {
            &cause::NOT_CONNECTED
        } else {
            &cause::CHANNEL_CLOSED
        };
        cause.at(step).with_peer(self.peer)
    }

    /// Changes whenever the provider takes an operation.
    pub(super) fn progress(&self) -> u64 {
        let receives = self.receives.next_sequence().wrapping_sub(self.receives_held as u32);
        let posts = self.sends.next_sequence().wrapping_add(receives);
        self.counters.messages_sent.wrapping_add(posts.into()).wrapping_add(self.fences.done)
    }

    pub(super) fn counters(&self) -> Counters {
        Counters {
            sends_in_flight: self.sends.len() as u64,
            receives_posted: self.receives.len() as u64,
            ..self.counters
        }
    }

    pub(super) fn leak_operations(&mut self) {
        self.sends.leak();
        self.receives.leak();
        self.kept_mapped.drain(..).for_each(std::mem::forget);
    }
}
