//! Sorts a transport's events into the slots that futures wait on.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use slab::Slab;

use super::Spin;
use super::op_slots::OpSlots;
use crate::memory::Value;
use crate::{Buffer, Completion, Error, Event, EventKind, HandleId, Request, Transport};

/// The token of an operation that no future waits for.
pub(super) const NO_TOKEN: u64 = 0;

/// The tasks that wait for one thing. Usually that is one.
#[derive(Default)]
pub(super) struct Waiters {
    first: Option<Waker>,
    /// Empty unless there is a first.
    rest: Vec<Waker>,
}

impl Waiters {
    #[inline(always)]
    pub(super) fn add<R>(&mut self, cx: &Context<'_>) -> Poll<R> {
        match self.first {
            None => self.first = Some(cx.waker().clone()),
            Some(_) => self.add_another(cx.waker()),
        }
        Poll::Pending
    }

    #[inline(never)]
    fn add_another(&mut self, waker: &Waker) {
        if !self.first.iter().chain(&self.rest).any(|other| other.will_wake(waker)) {
            self.rest.push(waker.clone());
        }
    }

    fn move_to(&mut self, woken: &mut Vec<Waker>) {
        woken.extend(self.first.take());
        woken.append(&mut self.rest);
    }
}

/// Values that wait to be taken, and the tasks that wait for them.
pub(super) struct Inbox<V> {
    pub(super) values: VecDeque<V>,
    pub(super) waiters: Waiters,
}

impl<V> Default for Inbox<V> {
    fn default() -> Self {
        Self { values: VecDeque::new(), waiters: Waiters::default() }
    }
}

impl<V> Inbox<V> {
    #[inline]
    fn push(&mut self, value: V, woken: &mut Vec<Waker>) {
        self.values.push_back(value);
        self.waiters.move_to(woken);
    }

    pub(super) fn poll_pop(&mut self, cx: &Context<'_>) -> Poll<V> {
        self.values.pop_front().map_or_else(|| self.waiters.add(cx), Poll::Ready)
    }
}

/// A channel's slot lasts until it is closed and its handle is dropped.
#[derive(Default)]
pub(super) struct ChannelSlot {
    pub(super) connected: bool,
    pub(super) closed: Option<Result<(), Error>>,
    pub(super) orphaned: bool,
    /// A message that came while no other was waiting, which is cheaper to keep like this.
    pub(super) first_message: Option<Buffer>,
    pub(super) messages: Inbox<Value>,
    /// Sends of `feed` that have not completed.
    pub(super) fed: usize,
    pub(super) feed_failure: Option<Error>,
    /// Wait for the connection, for room, for a flush or for the end.
    pub(super) waiters: Waiters,
}

impl ChannelSlot {
    #[inline]
    fn count_fed(&mut self, woken: &mut Vec<Waker>) {
        self.fed = self.fed.saturating_sub(1);
        if self.fed == 0 {
            self.waiters.move_to(woken);
        }
    }
}

pub(super) struct AcceptorSlot {
    pub(super) id: HandleId,
    pub(super) requests: Inbox<Request>,
    pub(super) failure: Option<Error>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) channels: Slab<ChannelSlot>,
    pub(super) acceptors: Slab<AcceptorSlot>,
    pub(super) notifications: Inbox<u32>,
    pub(super) ops: OpSlots,
}

pub(super) struct Dispatcher<T> {
    pub(super) transport: T,
    pub(super) state: RefCell<State>,
    pub(super) spin: Spin,
    events: RefCell<Vec<Event>>,
    woken: Cell<Vec<Waker>>,
}

impl<T: Transport> Dispatcher<T> {
    pub(super) fn new(transport: T) -> Self {
        let (state, spin, events, woken) = Default::default();
        Self { transport, state, spin, events, woken }
    }

    /// Polls once and wakes whom it concerns. Returns whether there were events.
    #[inline(always)]
    pub(super) fn poll_transport(&self) -> bool {
        let mut events = self.events.borrow_mut();
        if self.transport.poll(&mut events) == 0 {
            return false;
        }
        self.spin.restart();
        let lone = self.state.borrow_mut().dispatch_lone(&mut events);
        match lone {
            Some(waker) => {
                drop(events);
                waker.into_iter().for_each(Waker::wake);
            }
            None => self.dispatch_all(events),
        }
        true
    }

    #[inline(never)]
    fn dispatch_all(&self, mut events: RefMut<'_, Vec<Event>>) {
        let (mut woken, mut state) = (self.woken.take(), self.state.borrow_mut());
        events.drain(..).for_each(|event| state.dispatch(event, &mut woken));
        drop((events, state));
        woken.drain(..).for_each(Waker::wake);
        self.woken.set(woken);
    }
}

impl<T> Dispatcher<T> {
    /// Gives up a token's slot, which stays if its event is still `expected`.
    #[cold]
    #[inline(never)]
    pub(super) fn abandon(&self, token: u64, expected: bool) {
        let _held = self.state.borrow_mut().ops.abandon(token, expected);
    }
}

impl State {
    /// The short way for one message that went well, and at most one task. It returns that task,
    /// and leaves anything else in the list.
    #[inline(always)]
    fn dispatch_lone(&mut self, events: &mut Vec<Event>) -> Option<Option<Waker>> {
        /// The event has been matched by reference, so that only the buffer moves.
        #[inline(always)]
        fn take_buffer(events: &mut Vec<Event>) -> Buffer {
            match events.pop() {
                Some(Event { kind: EventKind::Sent(done) | EventKind::Received(done), .. }) => {
                    done.buffer
                }
                _ => unreachable!(),
            }
        }
        let [Event { context, kind, .. }] = &events[..] else { return None };
        match *kind {
            EventKind::Sent(Completion { token: token @ 1.., result: Ok(()), .. }) => {
                Some(self.ops.put_sent(token, take_buffer(events)))
            }
            EventKind::Received(Completion { token: NO_TOKEN, result: Ok(()), .. }) => {
                let slot = self.channels.get_mut(*context as usize)?;
                let Inbox { values, waiters } = &mut slot.messages;
                let is_alone = slot.first_message.is_none() && values.is_empty();
                if slot.orphaned || !waiters.rest.is_empty() || !is_alone {
                    return None;
                }
                // It holds nothing.
                std::mem::forget(slot.first_message.replace(take_buffer(events)));
                Some(waiters.first.take())
            }
            _ => None,
        }
    }

    /// Has short ways for messages that went well.
    #[inline(always)]
    fn dispatch(&mut self, event: Event, woken: &mut Vec<Waker>) {
        let Event { source, context, kind } = event;
        match kind {
            EventKind::Received(Completion { buffer, token: NO_TOKEN, result: Ok(()) }) => {
                let slot = self.channels.get_mut(context as usize);
                if let Some(slot) = slot.filter(|slot| !slot.orphaned) {
                    slot.messages.push(Value::Buffer(buffer), woken);
                }
            }
            EventKind::Sent(Completion { token: NO_TOKEN, result: Ok(()), .. }) => {
                if let Some(slot) = self.channels.get_mut(context as usize) {
                    slot.count_fed(woken);
                }
            }
            EventKind::Sent(Completion { buffer, token, result: Ok(()) }) => {
                woken.extend(self.ops.put_sent(token, buffer));
            }
            kind => self.dispatch_rest(Event::new(source, context, kind), woken),
        }
    }

    #[inline(never)]
    fn dispatch_rest(&mut self, event: Event, woken: &mut Vec<Waker>) {
        let op = match &event.kind {
            EventKind::Sent(done) | EventKind::Received(done) => done.token,
            EventKind::SentParts(done)
            | EventKind::ReceivedParts(done)
            | EventKind::Written(done)
            | EventKind::Read(done) => done.token,
            EventKind::Timer | EventKind::Deregistered(_) => event.context,
            _ => NO_TOKEN,
        };
        if op != NO_TOKEN {
            return woken.extend(self.ops.put(op, event.kind));
        }
        let key = event.context as usize;
        let acceptor = self.acceptors.get_mut(key).filter(|slot| slot.id == event.source);
        match (event.kind, acceptor) {
            (EventKind::Notified(value), _) => self.notifications.push(value, woken),
            (EventKind::Request(request), Some(slot)) => slot.requests.push(request, woken),
            (EventKind::AcceptorFailed(error), Some(slot)) => {
                slot.failure = Some(error);
                slot.requests.waiters.move_to(woken);
            }
            (EventKind::Request(_) | EventKind::AcceptorFailed(_), None) => {}
            _ if event.source == HandleId::TRANSPORT => {}
            (kind, _) => self.update_channel(key, kind, woken),
        }
    }

    fn update_channel(&mut self, key: usize, kind: EventKind, woken: &mut Vec<Waker>) {
        let Some(slot) = self.channels.get_mut(key) else { return };
        let fed = match kind {
            EventKind::ReceivedParts(Completion { buffer, result: Ok(()), .. })
                if !slot.orphaned =>
            {
                return slot.messages.push(Value::Parts(buffer), woken);
            }
            EventKind::Received(_) | EventKind::ReceivedParts(_) => return,
            EventKind::Sent(done) => done.result,
            EventKind::SentParts(done) => done.result,
            EventKind::Closed(_) if slot.orphaned => return drop(self.channels.remove(key)),
            other => {
                slot.connected |= matches!(other, EventKind::Connected);
                if let EventKind::Closed(cause) = other {
                    slot.closed = Some(cause);
                    slot.messages.waiters.move_to(woken);
                }
                return slot.waiters.move_to(woken);
            }
        };
        slot.feed_failure = slot.feed_failure.or(fed.err());
        slot.count_fed(woken);
    }
}

/// A future's claim on the one event that will carry its token.
pub(super) struct PendingOp<'a, T> {
    dispatcher: &'a Dispatcher<T>,
    token: u64,
}

impl<'a, T> PendingOp<'a, T> {
    pub(super) fn new(dispatcher: &'a Dispatcher<T>) -> Self {
        Self { dispatcher, token: dispatcher.state.borrow_mut().ops.add(None) }
    }

    pub(super) fn token(&self) -> u64 {
        self.token
    }

    pub(super) async fn event(mut self) -> EventKind {
        let kind = poll_fn(|cx| self.dispatcher.state.borrow_mut().ops.poll(self.token, cx)).await;
        self.token = NO_TOKEN;
        kind
    }
}

impl<T> Drop for PendingOp<'_, T> {
    fn drop(&mut self) {
        if self.token != NO_TOKEN {
            self.dispatcher.abandon(self.token, true);
        }
    }
}
