//! The state of one channel.

use std::net::SocketAddr;
use std::time::Duration;

use super::op_queue::OpQueue;
use crate::error::cause;
use crate::{Address, Counters, Error, HandleId, Queue, SharedMemory, Step, Time, TimerId};

/// In this order, the checks of the data path each take one comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Resolving, connecting, pausing between attempts, or accepting.
    Opening,
    Open,
    /// The peer is gone, and the provider may still hold messages from it.
    Draining,
    /// Waiting for the fence that confirms delivery.
    Closing,
    /// The endpoint is disconnected or closed; the buffers have yet to go back.
    Reaping,
    Closed,
}

/// Fences are numbered across the transport. One that completes covers all earlier wishes.
#[derive(Default)]
pub(crate) struct Fences {
    pub(crate) wanted: u64,
    pub(crate) posted: Option<u64>,
    pub(crate) done: u64,
    /// The fence that a graceful close waits for.
    pub(crate) for_close: Option<u64>,
}

/// How long the provider has answered `EAGAIN` with nothing in flight to wait for.
#[derive(Default)]
pub(crate) struct Stall {
    pub(crate) retries: u32,
    /// `ChannelState::progress` when the count began.
    pub(crate) progress: u64,
}

/// The attempts of an outgoing channel to open.
pub(crate) struct Connecting {
    pub(crate) address: Address,
    pub(crate) data: Vec<u8>,
    /// What the address resolved to; empty until it has.
    pub(crate) candidates: Vec<SocketAddr>,
    /// How many of them this round has tried.
    pub(crate) tried: usize,
    pub(crate) resolving: bool,
    pub(crate) longest_pause: Option<Duration>,
    pub(crate) pause: Duration,
    pub(crate) attempt_began: Time,
    /// The most telling failure of the latest round, and its peer.
    pub(crate) failure: Option<Error>,
}

/// A channel's part in a shared receive pool.
pub(crate) struct PoolShare {
    pub(super) pool: usize,
    pub(super) held: usize,
    /// How many it should hold, going by its recent use.
    pub(super) target: usize,
    /// It is on one of the pool's lists of channels to refill.
    pub(super) queued: bool,
}

pub(crate) struct ChannelState {
    phase: Phase,
    /// Set when a completion must be followed by `advance`, as in every phase but `Open`.
    needs_advance: bool,
    /// What the next send that has a completion holds of the budget: one for itself, and one for
    /// each message injected since the last.
    pub(crate) next_charge: u8,
    pub(crate) id: HandleId,
    pub(crate) context: u64,
    pub(crate) sends: OpQueue,
    pub(crate) receives: OpQueue,
    /// How many of the newest receives the provider does not have yet.
    pub(crate) receives_held: usize,
    pub(crate) counters: Counters,
    pub(super) pool_share: Option<PoolShare>,

    pub(crate) peer: Option<SocketAddr>,
    pub(crate) peer_data: Vec<u8>,
    /// Present while an outgoing channel opens.
    pub(crate) connecting: Option<Box<Connecting>>,
    pub(crate) has_endpoint: bool,
    /// The endpoint refused to close, so the provider may use its buffers for ever.
    pub(crate) endpoint_lost: bool,
    pub(crate) has_handle: bool,
    pub(crate) deadline: Option<TimerId>,
    pub(crate) retry: Option<TimerId>,
    pub(crate) stall: Stall,
    pub(crate) fences: Fences,
    /// Deregistered memory on which an RMA may go on for as long as the endpoint exists.
    pub(crate) kept_mapped: Vec<SharedMemory>,
    pub(crate) peeking: bool,
    /// `messages_received` when a peek last found a message.
    pub(crate) peeked_at: Option<u64>,
    pub(crate) discarding: bool,
    pub(crate) cause: Result<(), Error>,
}

impl ChannelState {
    pub(crate) fn new(id: HandleId, context: u64, peer: Option<SocketAddr>) -> Self {
        Self {
            phase: Phase::Opening,
            needs_advance: true,
            next_charge: 1,
            id,
            context,
            sends: OpQueue::new(id, Queue::Send),
            receives: OpQueue::new(id, Queue::Receive),
            receives_held: 0,
            counters: Counters::default(),
            pool_share: None,
            peer,
            peer_data: Vec::new(),
            connecting: None,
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

    /// What a free place holds.
    pub(super) fn vacant() -> Self {
        Self { phase: Phase::Closed, ..Self::new(HandleId::TRANSPORT, 0, None) }
    }

    #[inline]
    pub(super) fn is_vacant(&self) -> bool {
        self.id == HandleId::TRANSPORT
    }

    #[inline]
    pub(crate) fn phase(&self) -> Phase {
        self.phase
    }

    /// Changes the phase, and ends the shortcuts that rested on the old one.
    pub(crate) fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.set_needs_advance(true);
        self.sends.revoke_room();
        self.receives.revoke_room();
    }

    #[inline]
    pub(crate) fn needs_advance(&self) -> bool {
        self.needs_advance
    }

    #[inline]
    pub(crate) fn set_needs_advance(&mut self, needed: bool) {
        self.needs_advance = needed;
        self.sends.expect_in_order(!needed);
        self.receives.expect_in_order(!needed);
    }

    /// Notes that the provider lacks the newest receive. Later ones must queue behind it.
    #[inline]
    pub(crate) fn hold_receive(&mut self) {
        self.receives_held += 1;
        self.receives.revoke_room();
    }

    #[inline]
    pub(crate) fn queue(&mut self, queue: Queue) -> &mut OpQueue {
        match queue {
            Queue::Send => &mut self.sends,
            Queue::Receive => &mut self.receives,
        }
    }

    #[inline]
    pub(crate) fn count_sent(&mut self, len: usize) {
        self.counters.messages_sent += 1;
        self.counters.bytes_sent += len as u64;
    }

    #[inline]
    pub(crate) fn count_received(&mut self, len: usize) {
        self.counters.messages_received += 1;
        self.counters.bytes_received += len as u64;
    }

    /// Whether it has been connected and still has its endpoint.
    #[inline]
    pub(crate) fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Closing | Phase::Draining)
    }

    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Reaping | Phase::Closed)
    }

    #[inline]
    pub(crate) fn takes_receives(&self) -> bool {
        matches!(self.phase, Phase::Opening | Phase::Open | Phase::Draining)
    }

    /// Whether its phase allows an operation on `queue`.
    #[inline]
    pub(crate) fn takes(&self, queue: Queue) -> bool {
        match queue {
            Queue::Send => self.phase == Phase::Open,
            Queue::Receive => self.takes_receives(),
        }
    }

    /// Why its phase allows no operation.
    #[cold]
    pub(crate) fn not_open(&self, step: Step) -> Error {
        let cause = if self.phase == Phase::Opening {
            &cause::NOT_CONNECTED
        } else {
            &cause::CHANNEL_CLOSED
        };
        cause.at(step).with_peer(self.peer)
    }

    /// Changes whenever the provider takes an operation.
    pub(crate) fn progress(&self) -> u64 {
        let receives = self.receives.next_sequence().wrapping_sub(self.receives_held as u32);
        let posts = self.sends.next_sequence().wrapping_add(receives);
        self.counters.messages_sent.wrapping_add(posts.into()).wrapping_add(self.fences.done)
    }

    pub(crate) fn counters(&self) -> Counters {
        Counters {
            sends_in_flight: self.sends.len() as u64,
            receives_posted: self.receives.len() as u64,
            ..self.counters
        }
    }

    pub(crate) fn leak_operations(&mut self) {
        self.sends.leak();
        self.receives.leak();
        self.kept_mapped.drain(..).for_each(std::mem::forget);
    }
}
