//! How a channel ends: gracefully, by abort, or through a failure.

use std::time::Duration;

use super::Core;
use super::state::channel::Phase;
use super::state::timers::Purpose;
use crate::error::cause;
use crate::provider::{OpId, Provider, Quirks};
use crate::{Error, ErrorKind, EventKind, HandleId, Queue, RawError, Step};

/// The sequence numbers of the engine's own operations.
const FENCE: u32 = 0;
const PEEK: u32 = 1;
const DISCARD: u32 = 2;

impl<P: Provider> Core<P> {
    pub(super) fn close(&mut self, index: usize, timeout: Duration) {
        let channel = &mut self.channels[index];
        let has_sent = channel.counters.messages_sent > 0 || !channel.sends.is_empty();
        match channel.phase() {
            Phase::Open if has_sent => {
                tracing::debug!(channel = ?channel.id, peer = ?channel.peer, "closing");
                let (fence, deadline) = (
                    self.channels.new_fence(),
                    self.start_timer(timeout, Purpose::Deadline(index)),
                );
                let channel = &mut self.channels[index];
                channel.enter(Phase::Closing);
                channel.deadline = Some(deadline);
                (channel.fences.wanted, channel.fences.for_close) = (fence, Some(fence));
                self.advance(index);
            }
            Phase::Opening | Phase::Open => self.tear_down(index, Ok(())),
            Phase::Draining => {
                let cause = channel.cause;
                self.tear_down(index, cause);
            }
            Phase::Closing | Phase::Reaping | Phase::Closed => {}
        }
        self.schedule.wake_if_armed();
    }

    pub(super) fn abort(&mut self, index: usize) {
        let channel = &self.channels[index];
        if !channel.has_ended() {
            let step = if channel.connecting.is_some() { Step::Connect } else { Step::Connected };
            self.tear_down(index, Err(cause::ABORTED.at(step)));
            self.schedule.wake_if_armed();
        }
    }

    pub(super) fn drop_handle(&mut self, index: usize) {
        self.channels[index].has_handle = false;
        match self.channels[index].phase() {
            Phase::Closed => self.channels.free(index),
            Phase::Closing => {}
            _ => self.abort(index),
        }
    }

    /// Does whatever a live channel's state calls for, beyond delivering completions.
    #[inline(never)]
    pub(super) fn advance(&mut self, index: usize) {
        self.post_held_receives(index);
        self.post_fence(index);
        match self.channels[index].phase() {
            Phase::Closing => self.advance_close(index),
            Phase::Draining => self.advance_drain(index),
            _ => {}
        }
        self.announce_room(index, Queue::Send);
        self.announce_room(index, Queue::Receive);
        let channel = &mut self.channels[index];
        let needed = channel.phase() != Phase::Open
            || channel.sends.wants_room
            || channel.receives.wants_room
            || channel.receives_held > 0
            || channel.fences.wanted > channel.fences.done;
        channel.set_needs_advance(needed);
    }

    fn post_fence(&mut self, index: usize) {
        let channel = &mut self.channels[index];
        let (phase, fences) = (channel.phase(), &mut channel.fences);
        let due = fences.wanted > fences.done && fences.posted.is_none();
        if due && matches!(phase, Phase::Open | Phase::Closing) {
            match self.provider.fence(channel.id, OpId::new(channel.id, None, FENCE)) {
                Ok(()) => fences.posted = Some(fences.wanted),
                Err(raw) => self.own_post_failed(index, Step::Close, raw),
            }
        }
    }

    fn is_delivered(&self, index: usize) -> bool {
        let channel = &self.channels[index];
        channel.fences.for_close.is_some_and(|fence| channel.fences.done >= fence)
            && channel.sends.all_done()
    }

    fn advance_close(&mut self, index: usize) {
        if self.is_delivered(index) {
            return self.tear_down(index, Ok(()));
        }
        // The fence's acknowledgement may be stuck behind a message that nobody will receive.
        let channel = &mut self.channels[index];
        let blocking = self.properties.quirks.contains(Quirks::HEAD_OF_LINE_BLOCKING);
        if blocking && channel.receives.is_empty() && !channel.discarding {
            let op = OpId::new(channel.id, None, DISCARD);
            channel.discarding = self.provider.discard(channel.id, op).is_ok();
        }
    }

    /// Asks the provider whether a message still waits, once after each one that was received.
    fn advance_drain(&mut self, index: usize) {
        let channel = &mut self.channels[index];
        if !channel.peeking && channel.peeked_at != Some(channel.counters.messages_received) {
            channel.peeked_at = Some(channel.counters.messages_received);
            channel.peeking = true;
            if self.provider.peek(channel.id, OpId::new(channel.id, None, PEEK)).is_err() {
                let cause = channel.cause;
                self.tear_down(index, cause);
            }
        }
    }

    #[cold]
    pub(super) fn on_own_operation(
        &mut self,
        index: usize,
        op: OpId,
        result: Result<(), RawError>,
    ) {
        let channel = &mut self.channels[index];
        match (op.sequence(), result) {
            (FENCE, Ok(())) => {
                channel.fences.done = channel.fences.posted.take().unwrap_or(channel.fences.done);
                self.schedule.defer();
            }
            (PEEK, Ok(())) => channel.peeking = false,
            (PEEK, Err(_)) if channel.is_live() => {
                let cause = channel.cause;
                self.tear_down(index, cause);
            }
            (DISCARD, Ok(())) => {
                channel.discarding = false;
                channel.counters.messages_discarded += 1;
            }
            (FENCE | DISCARD, Err(raw)) => {
                let step =
                    if channel.phase() == Phase::Closing { Step::Close } else { Step::Connected };
                self.on_failure(index, self.properties.dialect.decode_completion(step, raw));
            }
            _ => {}
        }
        if self.channels[index].is_live() {
            self.advance(index);
        }
    }

    pub(super) fn on_shutdown(&mut self, id: HandleId) {
        let Some(index) = self.channels.find(id) else { return };
        match self.channels[index].phase() {
            Phase::Opening => self.on_opening_failed(index, cause::RESET.at(Step::Connect)),
            _ => self.on_failure(index, cause::PEER_CLOSED.at(Step::Connected)),
        }
    }

    /// Something failed on a channel that was connected.
    pub(super) fn on_failure(&mut self, index: usize, error: Error) {
        let channel = &mut self.channels[index];
        let peer_gone = error.kind() == ErrorKind::PeerClosed;
        let may_hold_messages = self.properties.quirks.contains(Quirks::MESSAGES_OUTLIVE_SHUTDOWN);
        match channel.phase() {
            Phase::Open if peer_gone && may_hold_messages => {
                channel.enter(Phase::Draining);
                channel.cause = Err(error);
                self.advance(index);
            }
            Phase::Draining if peer_gone => {}
            Phase::Opening | Phase::Open | Phase::Closing | Phase::Draining => {
                self.tear_down(index, Err(error));
            }
            // The disconnect that a failure causes can be seen before the failure itself.
            Phase::Reaping if channel.cause.is_err_and(|c| c.kind() == ErrorKind::PeerClosed) => {
                if !peer_gone {
                    channel.cause = Err(error);
                }
            }
            Phase::Reaping | Phase::Closed => {}
        }
    }

    pub(super) fn fail_all(&mut self, error: Error) {
        for index in self.channels.indices(|channel| !channel.has_ended()) {
            self.tear_down(index, Err(error));
        }
    }

    /// Stops the endpoint now. The next `reap` gives the buffers back.
    pub(super) fn tear_down(&mut self, index: usize, cause: Result<(), Error>) {
        let was_live = self.channels[index].is_live();
        if was_live && self.properties.quirks.contains(Quirks::CLOSE_DROPS_COMPLETIONS) {
            // The queue cannot be read here, as this may run in the middle of a batch.
            self.provider.disconnect(self.channels[index].id);
        } else {
            self.close_endpoint(index);
        }
        let channel = &mut self.channels[index];
        let step = if channel.phase() == Phase::Closing { Step::Close } else { Step::Connected };
        channel.cause = cause.map_err(|error| match error.kind() {
            ErrorKind::PeerClosed
                if was_live && !matches!(error.step(), Step::Write | Step::Read) =>
            {
                error.with_step(step)
            }
            _ => error,
        });
        channel.connecting = None;
        for timer in [channel.deadline.take(), channel.retry.take()].into_iter().flatten() {
            self.timers.cancel(timer);
        }
        self.channels.begin_reaping(index);
        self.schedule.defer();
    }

    pub(super) fn close_endpoint(&mut self, index: usize) {
        let channel = &mut self.channels[index];
        let closed = channel.has_endpoint.then(|| self.provider.close_endpoint(channel.id));
        // Only now, as a close that panics does not count.
        channel.has_endpoint = false;
        if let Some(Err(raw)) = closed {
            channel.endpoint_lost = true;
            channel.kept_mapped.drain(..).for_each(std::mem::forget);
            self.regions.never_free_shared_memory();
            tracing::error!(channel = ?channel.id, %raw, "cannot close an endpoint; leaking its buffers");
        }
        // No region needs to wait for this endpoint any more.
        channel.kept_mapped.clear();
        channel.fences.wanted = channel.fences.done;
        self.schedule.defer();
    }

    /// Only notifications can keep the queue from running dry, hence the bound.
    fn drain_completions(&mut self) {
        for _ in 0..self.properties.limits.in_flight + 2 * self.channels.len() {
            if !self.read_completions() {
                break;
            }
            self.schedule.found_work();
        }
    }

    /// Gives back the buffers of the channels that were torn down, and then emits `Closed`.
    pub(super) fn reap(&mut self) {
        let reaping = self.channels.take_reaping();
        // What completed before an endpoint stopped still counts: the peer was told so.
        self.drain_completions();
        if reaping.iter().any(|index| self.channels[*index].has_endpoint) {
            reaping.iter().for_each(|index| self.close_endpoint(*index));
            // What closing flushes must leave the queue before its room is used again.
            self.drain_completions();
        }
        for index in reaping {
            let delivered = self.is_delivered(index);
            self.local_addresses.on_ended(&self.provider, &mut self.channels[index]);
            self.flush(index, Queue::Send);
            self.flush(index, Queue::Receive);
            self.receive_pools.leave(&mut self.channels[index]);
            let injected = std::mem::replace(&mut self.channels[index].next_charge, 1) - 1;
            self.refund(Queue::Send, injected.into());

            let channel = &mut self.channels[index];
            channel.enter(Phase::Closed);
            channel.receives_held = 0;
            let (id, peer, has_handle) = (channel.id, channel.peer, channel.has_handle);
            let cause =
                if delivered { Ok(()) } else { channel.cause.map_err(|e| e.with_peer(peer)) };
            log_end(id, peer, cause);
            self.emit(index, EventKind::Closed(cause));
            if !has_handle {
                self.channels.free(index);
            }
        }
    }
}

fn log_end(channel: HandleId, peer: Option<std::net::SocketAddr>, cause: Result<(), Error>) {
    match cause {
        Ok(()) => tracing::debug!(?channel, ?peer, "closed"),
        Err(error) => match error.kind() {
            ErrorKind::PeerClosed | ErrorKind::Aborted | ErrorKind::Closed => {
                tracing::debug!(?channel, ?peer, %error, "closed");
            }
            _ => tracing::info!(?channel, ?peer, %error, "failed"),
        },
    }
}
