//! How an operation enters a channel's queue, and how its outcome is taken.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::ChannelHandle;
use super::state::{
    ANY_ROOM, Action, FED, FLUSHED, Op, Outcome, Payload, ROOM, Report, Slot, State, Value,
};
use crate::error::cause;
use crate::handle::Failed;
use crate::handle::service::{Shared, Waiter};
use crate::{Access, Error, Refused, Step};

/// A future's claim on the outcome of an operation that was accepted.
pub(in crate::handle) struct Accepted {
    shared: Arc<Shared<State>>,
    /// `None` once the outcome was taken.
    key: Option<usize>,
}

impl Accepted {
    /// Must not be called again once it is ready.
    pub(in crate::handle) fn poll(&mut self, cx: &Context<'_>) -> Poll<Outcome> {
        let key = self.key.expect("the outcome was taken");
        let outcome = State::poll_slot(&mut self.shared.lock(), key, cx);
        self.key = self.key.filter(|_| outcome.is_pending());
        outcome
    }

    /// For [`Report::Posting`]: ready once the transport has taken the operation, or has refused it.
    pub(in crate::handle) fn poll_posted(&mut self, cx: &Context<'_>) -> Poll<Option<Outcome>> {
        let (key, mut state) = (self.key.expect("the outcome was taken"), self.shared.lock());
        match &state.slots[key] {
            Slot::Waiting { is_posted: true, .. }
            | Slot::Done(Outcome { was_posted: true, .. }) => Poll::Ready(None),
            _ => State::poll_slot(&mut state, key, cx).map(|refusal| {
                self.key = None;
                Some(refusal)
            }),
        }
    }
}

impl Drop for Accepted {
    fn drop(&mut self) {
        let Some(key) = self.key else { return };
        let mut state = self.shared.lock();
        let slot = std::mem::replace(&mut state.slots[key], Slot::Abandoned);
        if matches!(slot, Slot::Done(_)) {
            state.slots.remove(key);
        }
        drop(state);
    }
}

impl ChannelHandle {
    /// What the transport would refuse this memory for.
    fn check(&self, value: &Value, right: Access, step: Step) -> Result<(), Error> {
        self.0.transport.check(|checks| {
            let len = match value {
                Value::Buffer(buffer) => {
                    checks.check_memory(buffer.stamp(), right, step).map(|()| buffer.len())
                }
                Value::Parts(parts) => {
                    checks.check_parts(parts, right, step).map(|()| parts.total_len())
                }
            }?;
            if step == Step::Receive { Ok(()) } else { checks.check_length(len, step) }
        })
    }

    /// Takes `value` into the queue, if that has room and nobody waits ahead. Gives the slot's key.
    /// After an error, `value` is still there.
    pub(super) fn poll_enqueue(
        &self,
        waiter: &mut Waiter<State>,
        cx: &Context<'_>,
        (action, report): (Action, Report),
        value: &mut Option<Value>,
    ) -> Poll<Result<Option<usize>, Error>> {
        if let (Report::Fed, Some(value)) = (report, &value) {
            self.check(value, Access::SEND, Step::Send)?;
        }
        let depth = self.0.transport.info().limits.send_depth;
        let skips_line = waiter.topic() == ANY_ROOM;
        let queued = waiter.poll(&self.0.shared, cx, |state, is_first| {
            if !state.is_open() {
                return Some(Err(cause::CHANNEL_CLOSED.at(action.step()).with_peer(state.peer)));
            }
            let value = value.take_if(|_| (is_first || skips_line) && state.unposted < depth)?;
            let slot = || Slot::Waiting { waker: None, is_posted: false };
            let key = (report != Report::Fed).then(|| state.slots.insert(slot()));
            state.fed.0 += u64::from(key.is_none());
            state.unposted += 1;
            let token = key.map_or(FED, |key| key as u64);
            state.sends.push_back(Op { action, value, token, report });
            Some(Ok(key))
        });
        if let Poll::Ready(Ok(_)) = queued {
            self.0.own.waker.wake_by_ref();
        }
        queued
    }

    /// Waits until the queue has taken the operation. The error is not explained yet.
    pub(in crate::handle) async fn enqueue<V: Payload>(
        &self,
        value: V,
        action: Action,
        report: Report,
    ) -> Result<Accepted, Refused<V>> {
        let (mut waiter, mut value) = (Waiter::new(ROOM), Some(value.into_value()));
        match poll_fn(|cx| self.poll_enqueue(&mut waiter, cx, (action, report), &mut value)).await {
            Ok(key) => Ok(Accepted { shared: self.0.shared.clone(), key }),
            Err(error) => Err(Refused::new(unchanged(value), error)),
        }
    }

    pub(super) fn explained<V>(&self, mut refused: Refused<V>) -> Refused<V> {
        refused.error = self.0.shared.lock().explain(refused.error);
        refused
    }

    /// Queues an operation, and waits for its completion.
    pub(super) async fn complete<V: Payload>(
        &self,
        value: V,
        action: Action,
    ) -> Result<V, Failed<V>> {
        let queued = self.enqueue(value, action, Report::Completion).await;
        let mut accepted = queued.map_err(|refused| self.explained(refused).optional())?;
        let Outcome { value, result, was_posted } = poll_fn(|cx| accepted.poll(cx)).await;
        match result {
            Ok(()) => Ok(unchanged(value)),
            Err(error) => {
                let failed = Refused::new(value.and_then(V::from_value), error);
                Err(self.explained(if was_posted { failed.posted() } else { failed }))
            }
        }
    }

    /// Ready once the messages that were fed before the first poll have completed. `waiter` keeps
    /// their count between polls.
    pub(super) fn poll_flush(
        &self,
        waiter: &mut Option<(Waiter<State>, u64)>,
        cx: &Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let shared = &self.0.shared;
        let (place, target) =
            waiter.get_or_insert_with(|| (Waiter::new(FLUSHED), shared.lock().fed.0));
        let flushed = place.poll(shared, cx, |state, _| {
            let failure = state.feed_failure.map(|error| state.explain(error));
            (state.fed.1 >= *target).then_some(failure.map_or(Ok(()), Err))
        });
        waiter.take_if(|_| flushed.is_ready());
        flushed
    }

    /// Queues a receive. The error is not explained yet.
    pub(in crate::handle) fn enqueue_receive<V: Payload>(
        &self,
        value: V,
        token: u64,
    ) -> Result<(), Refused<V>> {
        let value = value.into_value();
        let checked = self.check(&value, Access::RECEIVE, Step::Receive);
        let mut state = self.0.shared.lock();
        let refusal = match state.is_open() {
            true if state.open_receives < self.0.transport.info().limits.receive_depth => None,
            true => Some(&cause::RECEIVES_FULL),
            false => Some(&cause::CHANNEL_CLOSED),
        };
        let refusal = refusal.map(|cause| cause.at(Step::Receive).with_peer(state.peer));
        if let Some(error) = checked.err().or(refusal) {
            return Err(Refused::new(unchanged(Some(value)), error));
        }
        state.open_receives += 1;
        state.receives.push_back((value, token));
        drop(state);
        self.0.own.waker.wake_by_ref();
        Ok(())
    }
}

/// What a caller gave, on its way back.
pub(in crate::handle) fn unchanged<V: Payload>(value: Option<Value>) -> V {
    value.and_then(V::from_value).expect("an operation gives back what it was given")
}
