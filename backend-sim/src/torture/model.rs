//! What the contract says of channels, as a record of calls that each event must agree with.

use std::collections::BTreeMap;
use std::time::Duration;

use evfab_api::{Error, ErrorKind, Queue, Time};

use super::rma_model::{Rma, Windows};
use super::{Phase, Setup, node_name, pattern};
use crate::{FaultKind, Simulation};

/// How late a deadline may be noticed. A node that tries to sleep spends a little time.
const SLACK: Duration = Duration::from_millis(1);

/// Fails the run. Each use is a place of its own, so shrinking keeps to the same breach.
macro_rules! require {
    ($line:literal, $holds:expr, $($why:tt)+) => {
        assert!($holds, "contract {} is broken: {}", $line, format_args!($($why)+))
    };
}
pub(super) use require;

/// One life of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Life {
    pub(super) node: usize,
    pub(super) restarts: u64,
}

pub(super) struct Posted {
    pub(super) queue: Queue,
    /// Tells one buffer from another.
    pub(super) address: usize,
    pub(super) rma: Option<Rma>,
}

/// One end of a channel. Its index is its context and its connect or accept data.
pub(super) struct End {
    pub(super) life: Life,
    pub(super) peer_node: usize,
    /// For an accepted end, who asked; that one may have been answered by another in the end.
    pub(super) peer: Option<usize>,
    pub(super) outgoing: bool,
    pub(super) born: Time,
    pub(super) connected: bool,
    pub(super) deadline: Time,
    /// The lengths of the messages that were accepted.
    pub(super) sent: Vec<usize>,
    pub(super) received: usize,
    pub(super) posted: BTreeMap<u64, Posted>,
    pub(super) borrows_receives: bool,
    pub(super) room_owed: [bool; 2],
    pub(super) closing: bool,
    pub(super) aborted: bool,
    /// It did something that ends a channel: a message too long, or a bad RMA.
    pub(super) poisoned: bool,
    pub(super) an_operation_failed: bool,
    pub(super) closed: Option<Result<(), Error>>,
}

pub(super) struct Model {
    pub(super) simulation: Simulation,
    pub(super) setup: Setup,
    pub(super) ends: Vec<End>,
    pub(super) windows: Windows,
    last_token: u64,
}

pub(super) fn message_tag(end: usize, sequence: usize) -> u64 {
    (end as u64) << 32 | sequence as u64
}

impl Model {
    pub(super) fn new(simulation: Simulation, setup: Setup) -> Self {
        Self { simulation, setup, ends: Vec::new(), windows: Windows::default(), last_token: 0 }
    }

    pub(super) fn name(&self, end: usize) -> String {
        let End { life, peer_node, .. } = self.ends[end];
        let now = self.simulation.now();
        format!("at {now:?}, channel {end} (node{} to node{peer_node})", life.node)
    }

    pub(super) fn is_alive(&self, life: Life) -> bool {
        let node = self.simulation.node(&node_name(life.node));
        node.is_some_and(|node| node.is_up() && node.restarts() == life.restarts)
    }

    pub(super) fn new_token(&mut self) -> u64 {
        self.last_token += 1;
        self.last_token
    }

    /// `asker` is the connecting end, for an end that is accepted.
    pub(super) fn open(
        &mut self,
        life: Life,
        peer_node: usize,
        asker: Option<usize>,
        timeout: Duration,
    ) -> usize {
        let born = self.simulation.now();
        self.ends.push(End {
            life,
            peer_node,
            peer: asker,
            outgoing: asker.is_none(),
            born,
            connected: false,
            deadline: born + timeout,
            sent: Vec::new(),
            received: 0,
            posted: BTreeMap::new(),
            borrows_receives: false,
            room_owed: [false; 2],
            closing: false,
            aborted: false,
            poisoned: false,
            an_operation_failed: false,
            closed: None,
        });
        self.ends.len() - 1
    }

    /// The other end, once both agree on that.
    pub(super) fn partner(&self, end: usize) -> Option<usize> {
        self.ends[end].peer.filter(|peer| self.ends[*peer].peer == Some(end))
    }

    pub(super) fn count(&self, end: usize, queue: Queue) -> usize {
        self.ends[end].posted.values().filter(|posted| posted.queue == queue).count()
    }

    pub(super) fn depth(&self, queue: Queue) -> usize {
        match queue {
            Queue::Send => self.setup.options.send_depth,
            Queue::Receive => self.setup.options.receive_depth,
        }
    }

    pub(super) fn accepted(&mut self, end: usize, token: u64, posted: Posted) {
        let state = &self.ends[end];
        let is_open = state.closed.is_none() && !state.closing && !state.aborted;
        require!(5, is_open, "{} took an operation after its close", self.name(end));
        self.ends[end].posted.insert(token, posted);
    }

    /// For an operation that has no way around the queue, as a short send has.
    pub(super) fn check_depth(&self, end: usize, queue: Queue, queued: u64) {
        let fits = queued <= self.depth(queue) as u64;
        require!(4, fits, "{} has {queued} in its {queue:?} queue", self.name(end));
    }

    pub(super) fn refused(&mut self, end: usize, queue: Queue, error: Error) {
        if error.kind() == ErrorKind::QueueFull {
            let has_reason = error.raw().is_some() || self.may_be_full(end, queue);
            require!(4, has_reason, "{} has room in its {queue:?} queue: {error}", self.name(end));
            self.ends[end].room_owed[queue as usize] = true;
        } else {
            let is_excused = !self.ends[end].connected || self.may_fail(end);
            require!(13, is_excused, "{} refused for no reason: {error}", self.name(end));
        }
    }

    /// Whether a limit may be reached: the channel's, or the one that open channels share.
    fn may_be_full(&self, end: usize, queue: Queue) -> bool {
        let inject_size = self.simulation.profile().inject_size();
        let held = |sibling: usize| {
            let state = &self.ends[sibling];
            let unseen = match queue {
                // A short send counts until a later one completes.
                Queue::Send => state.sent.iter().filter(|len| **len <= inject_size).count(),
                Queue::Receive => usize::from(state.borrows_receives) * (self.depth(queue) + 1),
            };
            self.count(sibling, queue) + unseen
        };
        let is_sibling = |other: &usize| {
            self.ends[*other].life == self.ends[end].life && self.ends[*other].closed.is_none()
        };
        let shared: usize = (0..self.ends.len()).filter(is_sibling).map(held).sum();
        self.count(end, queue) >= self.depth(queue) || shared >= self.setup.options.in_flight / 2
    }

    pub(super) fn check_not_closed(&self, end: usize) {
        let is_open = self.ends[end].closed.is_none();
        require!(5, is_open, "{} had an event after Closed", self.name(end));
    }

    pub(super) fn connected(&mut self, end: usize, peer: Option<usize>) {
        let state = &self.ends[end];
        require!(8, !state.connected, "{} connected twice", self.name(end));
        let answers_us = |peer: usize| self.ends.get(peer).is_some_and(|p| p.peer == Some(end));
        let is_right =
            if state.outgoing { peer.is_some_and(answers_us) } else { peer == state.peer };
        require!(8, is_right, "{} has the wrong peer data", self.name(end));
        let state = &mut self.ends[end];
        (state.connected, state.peer) = (true, peer);
        if !state.closing {
            state.deadline = Time::NEVER;
        }
    }

    /// Token 0 is a receive from the shared pool.
    pub(super) fn completed(
        &mut self,
        end: usize,
        token: u64,
        address: usize,
        result: Result<(), Error>,
    ) -> Option<Rma> {
        self.ends[end].an_operation_failed |= result.is_err();
        if token == 0 && self.ends[end].borrows_receives {
            return None;
        }
        let posted = self.ends[end].posted.remove(&token);
        require!(
            1,
            posted.is_some(),
            "{} completed {token}, which is not in flight",
            self.name(end)
        );
        let posted = posted?;
        require!(1, posted.address == address, "{} gave back another buffer", self.name(end));
        posted.rma
    }

    pub(super) fn received(&mut self, end: usize, message: &[u8]) {
        let End { received, peer, connected, .. } = self.ends[end];
        require!(2, connected, "{} received before Connected", self.name(end));
        let expected = peer.and_then(|peer| {
            let len = *self.ends[peer].sent.get(received)?;
            Some(pattern::of(message_tag(peer, received), len))
        });
        let is_next = expected.as_deref() == Some(message);
        require!(
            2,
            is_next,
            "{} got {} bytes that are not message {received}",
            self.name(end),
            message.len()
        );
        self.ends[end].received += 1;
    }

    pub(super) fn closing(&mut self, end: usize, timeout: Duration) {
        let state = &mut self.ends[end];
        if !std::mem::replace(&mut state.closing, true) {
            state.deadline = self.simulation.now() + timeout;
        }
    }

    /// Whether a fault that can end a channel struck either of its nodes.
    pub(super) fn was_struck(&self, end: usize) -> bool {
        use FaultKind::*;
        let End { life, peer_node, born, .. } = self.ends[end];
        let names = [life.node, peer_node].map(node_name);
        born < Phase::Settle.start(self.setup.profile)
            && self.simulation.plan().faults().iter().any(|fault| {
                matches!(
                    fault.kind(),
                    HandshakeError | ChannelError | CompletionError | Crash | PowerLoss
                ) && names.iter().any(|name| name == fault.node())
            })
    }

    fn may_fail(&self, end: usize) -> bool {
        let has_reason = |e: usize| {
            let state = &self.ends[e];
            state.closing || state.aborted || state.poisoned || e != end && state.closed.is_some()
        };
        has_reason(end) || self.ends[end].peer.is_some_and(has_reason) || self.was_struck(end)
    }

    pub(super) fn closed(&mut self, end: usize, cause: Result<(), Error>) {
        let (state, name, now) = (&self.ends[end], self.name(end), self.simulation.now());
        require!(5, state.posted.is_empty(), "{name} closed before every buffer was back");
        require!(
            8,
            now <= state.deadline + SLACK,
            "{name} missed its deadline, {:?}",
            state.deadline
        );
        match cause {
            Ok(()) => require!(6, state.closing, "{name} closed well, but was not asked to"),
            Err(error) if error.kind() == ErrorKind::Aborted => {
                require!(13, state.aborted, "{name} was aborted by nobody");
            }
            Err(error) => {
                let is_excused = !state.connected || self.may_fail(end);
                require!(13, is_excused, "{name} failed for no reason: {error}");
                let is_early = error.kind() == ErrorKind::TimedOut
                    && error.raw().is_none()
                    && now < state.deadline;
                require!(8, !is_early, "{name} timed out before its deadline: {error}");
            }
        }
        self.ends[end].closed = Some(cause);
        if let Some(partner) = self.partner(end) {
            self.check_delivery(end, partner);
            self.check_delivery(partner, end);
        }
    }

    /// Once both ends have closed: did a close that reported success deliver everything?
    fn check_delivery(&self, from: usize, to: usize) {
        let (sender, receiver) = (&self.ends[from], &self.ends[to]);
        let was_willing = !(receiver.closing || receiver.aborted || receiver.poisoned);
        if sender.closed == Some(Ok(())) && receiver.closed.is_some() && was_willing {
            let (sent, received) = (sender.sent.len(), receiver.received);
            let is_whole = sent == received || self.was_struck(to);
            require!(
                6,
                is_whole,
                "{} closed well, but {received} of {sent} arrived",
                self.name(from)
            );
        }
    }
}
