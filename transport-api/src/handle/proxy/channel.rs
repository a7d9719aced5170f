//! A proxy's channel: calls become operations of a handle, and their outcomes become events.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::Core;
use crate::error::cause;
use crate::handle::ChannelHandle;
use crate::handle::channel::operation::{Accepted, unchanged};
use crate::handle::channel::state::{ARRIVAL, Action, PHASE, Payload, Report, State, Value};
use crate::handle::service::Waiter;
use crate::{
    Buffer, Channel, Completion, Counters, Error, ErrorKind, Event, EventKind, HandleId,
    MemoryRegion, Parts, Queue, ReceivePool, Refused, RemoteHandle, Step,
};

/// A channel, from its first event to its last.
pub(super) struct Tracked {
    channel: ChannelHandle,
    context: u64,
    sends: VecDeque<(Accepted, Action, u64)>,
    /// Receives whose events are still to come.
    receives: usize,
    wants_room: [bool; 2],
    /// Refusals as full that the transport has not seen.
    stalls: u64,
    is_connected: bool,
    is_closing: bool,
    waiters: [Waiter<State>; 2],
}

impl Tracked {
    pub(super) fn new(channel: ChannelHandle, context: u64) -> Self {
        let (sends, receives, wants_room, stalls, is_connected, is_closing) = Default::default();
        let waiters = [ARRIVAL, PHASE].map(Waiter::new);
        Self {
            channel,
            context,
            sends,
            receives,
            wants_room,
            stalls,
            is_connected,
            is_closing,
            waiters,
        }
    }

    pub(super) fn forget_events(&mut self) {
        self.sends.clear();
        let arrivals = std::mem::take(&mut self.channel.0.shared.lock().arrivals);
        drop(arrivals);
    }

    /// Appends the channel's events, and returns whether more can come.
    pub(super) fn poll(&mut self, id: HandleId, cx: &Context<'_>, events: &mut Vec<Event>) -> bool {
        let (shared, limits) = (&self.channel.0.shared, self.channel.transport().info().limits);
        let mut emit = |kind| events.push(Event::new(id, self.context, kind));
        for waiter in &mut self.waiters {
            let _ = waiter.poll(shared, cx, |_, _| None::<()>);
        }
        // Read first, so that all that came before the end is found below.
        let mut state = shared.lock();
        let (is_connected, is_stalled, end) = (state.is_connected, state.is_stalled, state.end);
        let arrivals = std::mem::take(&mut state.arrivals);
        drop(state);
        if is_connected && !std::mem::replace(&mut self.is_connected, true) {
            emit(EventKind::Connected);
        }
        while let Some((accepted, action, token)) = self.sends.front_mut()
            && let Poll::Ready(outcome) = accepted.poll(cx)
        {
            let (token, result) = (*token, outcome.result);
            match (*action, outcome.value) {
                (_, Some(Value::Buffer(buffer))) => {
                    emit(EventKind::Sent(Completion::new(buffer, token, result)));
                }
                (action, value) => {
                    let done = Completion::new(unchanged(value), token, result);
                    emit(match action {
                        Action::Send => EventKind::SentParts(done),
                        Action::Write { .. } => EventKind::Written(done),
                        Action::Read { .. } => EventKind::Read(done),
                    });
                }
            }
            self.sends.pop_front();
        }
        for Completion { buffer, token, result } in arrivals {
            self.receives = self.receives.saturating_sub(1);
            emit(match buffer {
                Value::Buffer(buffer) => {
                    EventKind::Received(Completion::new(buffer, token, result))
                }
                Value::Parts(parts) => {
                    EventKind::ReceivedParts(Completion::new(parts, token, result))
                }
            });
        }
        let has_room = [
            (Queue::Send, !is_stalled && self.sends.len() < limits.send_depth),
            (Queue::Receive, self.receives < limits.receive_depth),
        ];
        for (queue, has_room) in has_room {
            if has_room && end.is_none() && std::mem::take(&mut self.wants_room[queue as usize]) {
                emit(EventKind::Room(queue));
            }
        }
        end.into_iter().for_each(|end| emit(EventKind::Closed(end)));
        end.is_none()
    }

    fn full(&mut self, queue: Queue) -> Error {
        self.stalls += 1;
        self.wants_room[queue as usize] = true;
        cause::QUEUE_FULL.at(if queue == Queue::Send { Step::Send } else { Step::Receive })
    }
}

/// The [`Channel`] of a [`Proxy`](super::Proxy).
#[derive(derive_more::Debug)]
#[debug("ProxyChannel({:?})", self.id)]
pub struct ProxyChannel {
    pub(super) id: HandleId,
    pub(super) tracked: Rc<RefCell<Tracked>>,
    pub(super) core: Rc<Core>,
}

impl ProxyChannel {
    fn channel(&self) -> ChannelHandle {
        self.tracked.borrow().channel.clone()
    }

    /// An operation counts against the depth until its event was polled, as it does in the engine.
    fn post<V: Payload>(&self, value: V, action: Action, token: u64) -> Result<(), Refused<V>> {
        let (handle, tracked) = (&self.core.handle, &mut *self.tracked.borrow_mut());
        if tracked.sends.len() >= handle.info().limits.send_depth && !tracked.is_closing {
            return Err(Refused::new(value, tracked.full(Queue::Send)));
        }
        let mut accepted =
            self.core.call(tracked.channel.enqueue(value, action, Report::Posting))?;
        let refusal = self.core.call(poll_fn(|cx| accepted.poll_posted(cx)));
        if let Some((value, Err(error))) = refusal.map(|outcome| (outcome.value, outcome.result)) {
            tracked.wants_room[Queue::Send as usize] |= error.kind() == ErrorKind::QueueFull;
            return Err(Refused::new(unchanged(value), error));
        }
        tracked.sends.push_back((accepted, action, token));
        Ok(())
    }

    fn post_receive<V: Payload>(&self, value: V, token: u64) -> Result<(), Refused<V>> {
        let tracked = &mut *self.tracked.borrow_mut();
        if tracked.receives >= self.core.handle.info().limits.receive_depth && !tracked.is_closing {
            return Err(Refused::new(value, tracked.full(Queue::Receive)));
        }
        self.core.gate.shut();
        tracked.channel.0.shared.lock().keeps_failed_receives = true;
        tracked.channel.enqueue_receive(value, token)?;
        tracked.receives += 1;
        Ok(())
    }
}

impl Channel for ProxyChannel {
    fn id(&self) -> HandleId {
        self.id
    }

    fn peer(&self) -> Option<SocketAddr> {
        self.channel().peer()
    }

    fn peer_data(&self) -> Vec<u8> {
        self.channel().peer_data()
    }

    fn set_context(&self, context: u64) {
        self.tracked.borrow_mut().context = context;
    }

    fn send(&self, buffer: Buffer, token: u64) -> Result<(), Refused<Buffer>> {
        self.post(buffer, Action::Send, token)
    }

    fn send_parts(&self, parts: Parts, token: u64) -> Result<(), Refused<Parts>> {
        self.post(parts, Action::Send, token)
    }

    fn send_batch(&self, batch: &mut VecDeque<(Buffer, u64)>) -> Result<(), Error> {
        while let Some((buffer, token)) = batch.pop_front() {
            self.send(buffer, token).map_err(|refused| {
                batch.push_front((refused.value, token));
                refused.error
            })?;
        }
        Ok(())
    }

    fn receive(&self, buffer: Buffer, token: u64) -> Result<(), Refused<Buffer>> {
        self.post_receive(buffer, token)
    }

    fn receive_parts(&self, parts: Parts, token: u64) -> Result<(), Refused<Parts>> {
        self.post_receive(parts, token)
    }

    fn receive_from(&self, pool: &ReceivePool) -> Result<(), Error> {
        self.core.call(self.channel().receive_from(pool))
    }

    fn handle_for_peer(&self, region: &dyn MemoryRegion) -> Result<RemoteHandle, Error> {
        let region = region.share().ok_or(cause::REGION_CLOSED.at(Step::UseMemory))?;
        self.core.call(self.channel().handle_for_peer(&region))
    }

    fn write(
        &self,
        parts: Parts,
        target: &RemoteHandle,
        offset: u64,
        notification: Option<u32>,
        token: u64,
    ) -> Result<(), Refused<Parts>> {
        self.post(parts, Action::Write { target: *target, offset, notification }, token)
    }

    fn read(
        &self,
        parts: Parts,
        source: &RemoteHandle,
        offset: u64,
        token: u64,
    ) -> Result<(), Refused<Parts>> {
        self.post(parts, Action::Read { source: *source, offset }, token)
    }

    fn close(&self, timeout: Duration) {
        self.core.gate.shut();
        self.tracked.borrow_mut().is_closing = true;
        self.channel().0.begin_close(timeout);
    }

    fn abort(&self) {
        self.core.gate.shut();
        self.tracked.borrow_mut().is_closing = true;
        self.channel().abort();
    }

    fn counters(&self) -> Counters {
        let mut counters = self.core.call(self.channel().counters());
        counters.stalls += self.tracked.borrow().stalls;
        counters
    }
}

impl Drop for ProxyChannel {
    fn drop(&mut self) {
        if !self.tracked.borrow().is_closing {
            self.abort();
        }
    }
}
