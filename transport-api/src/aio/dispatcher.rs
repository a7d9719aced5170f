//! Sorts a transport's events into the slots that futures wait on.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use slab::Slab;

use crate::{Buffer, Completion, Error, Event, EventKind, HandleId, Request, Time, Transport};

/// The token of an operation that no future waits for.
pub(super) const NO_TOKEN: u64 = 0;
/// The upper half of every operation's number, so that a user's own context is not taken for one.
const TOKEN_MARK: u64 = 0xe7fa_b71c << 32;

fn op_key(number: u64) -> usize {
    (number ^ TOKEN_MARK) as usize
}

/// The tasks that wait for one thing.
#[derive(Default)]
pub(super) struct Waiters(Vec<Waker>);

impl Waiters {
    #[inline]
    pub(super) fn add<R>(&mut self, cx: &Context<'_>) -> Poll<R> {
        if !self.0.iter().any(|waker| waker.will_wake(cx.waker())) {
            self.0.push(cx.waker().clone());
        }
        Poll::Pending
    }

    #[inline]
    fn move_to(&mut self, woken: &mut Vec<Waker>) {
        match self.0.len() {
            0 => {}
            1 => woken.extend(self.0.pop()),
            _ => woken.append(&mut self.0),
        }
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
    pub(super) messages: Inbox<Buffer>,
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

enum OpSlot {
    Waiting(Option<Waker>),
    /// A successful `Sent`, which is cheaper to move like this.
    Sent(Buffer),
    Ready(EventKind),
    /// Its future is gone, so the event will be dropped.
    Abandoned,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) channels: Slab<ChannelSlot>,
    pub(super) acceptors: Slab<AcceptorSlot>,
    pub(super) notifications: Inbox<u32>,
    ops: Slab<OpSlot>,
}

pub(super) struct Dispatcher<T> {
    pub(super) transport: T,
    pub(super) state: RefCell<State>,
    pub(super) spin: Cell<Duration>,
    /// When the present run of empty polls began.
    pub(super) idle_since: Cell<Option<Time>>,
    events: RefCell<Vec<Event>>,
    woken: Cell<Vec<Waker>>,
}

impl<T: Transport> Dispatcher<T> {
    pub(super) fn new(transport: T) -> Self {
        let (state, spin, idle_since, events, woken) = Default::default();
        Self { transport, state, spin, idle_since, events, woken }
    }

    /// Polls once and wakes whom it concerns. Returns whether there were events.
    #[inline]
    pub(super) fn poll_transport(&self) -> bool {
        let mut events = self.events.borrow_mut();
        if self.transport.poll(&mut events) == 0 {
            return false;
        }
        let (mut woken, mut state) = (self.woken.take(), self.state.borrow_mut());
        // Popping is cheaper than draining.
        if events.len() > 1 {
            std::hint::cold_path();
            events.reverse();
        }
        while let Some(event) = events.pop() {
            state.dispatch(event, &mut woken);
        }
        drop((events, state));
        if woken.len() > 1 {
            std::hint::cold_path();
            woken.reverse();
        }
        while let Some(waker) = woken.pop() {
            waker.wake();
        }
        self.woken.set(woken);
        self.idle_since.set(None);
        true
    }
}

impl State {
    /// Has short ways for messages that went well.
    #[inline(always)]
    fn dispatch(&mut self, event: Event, woken: &mut Vec<Waker>) {
        let Event { source, context, kind } = event;
        match kind {
            EventKind::Received(Completion { buffer, token: NO_TOKEN, result: Ok(()) }) => {
                let slot = self.channels.get_mut(context as usize);
                if let Some(slot) = slot.filter(|slot| !slot.orphaned) {
                    slot.messages.push(buffer, woken);
                }
            }
            EventKind::Sent(Completion { token: NO_TOKEN, result: Ok(()), .. }) => {
                if let Some(slot) = self.channels.get_mut(context as usize) {
                    slot.count_fed(woken);
                }
            }
            EventKind::Sent(Completion { buffer, token, result: Ok(()) }) => {
                self.complete(op_key(token), OpSlot::Sent(buffer), woken);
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
            return self.complete(op_key(op), OpSlot::Ready(event.kind), woken);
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
            EventKind::Received(_failed) => return,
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

    #[inline(always)]
    fn complete(&mut self, key: usize, outcome: OpSlot, woken: &mut Vec<Waker>) {
        let Some(slot) = self.ops.get_mut(key) else { return };
        match slot {
            OpSlot::Waiting(waker) => {
                woken.extend(waker.take());
                // It holds nothing now.
                std::mem::forget(std::mem::replace(slot, outcome));
            }
            OpSlot::Abandoned => drop(self.ops.remove(key)),
            OpSlot::Sent(_) | OpSlot::Ready(_) => {}
        }
    }

    /// Reserves a slot for one event, and returns the token that leads to it.
    #[inline]
    pub(super) fn new_op(&mut self) -> u64 {
        self.ops.insert(OpSlot::Waiting(None)) as u64 | TOKEN_MARK
    }

    /// Takes the event, which frees the slot.
    #[inline(always)]
    pub(super) fn poll_op(&mut self, number: u64, cx: &Context<'_>) -> Poll<EventKind> {
        let key = op_key(number);
        if let OpSlot::Waiting(waker) = &mut self.ops[key] {
            match waker {
                Some(waker) => waker.clone_from(cx.waker()),
                None => *waker = Some(cx.waker().clone()),
            }
            return Poll::Pending;
        }
        match self.ops.remove(key) {
            OpSlot::Sent(buffer) => {
                Poll::Ready(EventKind::Sent(Completion::new(buffer, number, Ok(()))))
            }
            OpSlot::Ready(kind) => Poll::Ready(kind),
            _ => unreachable!("an abandoned op has no future to poll it"),
        }
    }

    /// Gives up a slot. If its event is still `expected`, the slot stays until that comes.
    pub(super) fn abandon_op(&mut self, number: u64, expected: bool) {
        let key = op_key(number);
        match self.ops[key] {
            OpSlot::Waiting(_) if expected => self.ops[key] = OpSlot::Abandoned,
            _ => drop(self.ops.remove(key)),
        }
    }
}

/// A future's claim on the one event that will carry its number.
pub(super) struct PendingOp<'a, T> {
    dispatcher: &'a Dispatcher<T>,
    number: u64,
    issued: bool,
}

impl<'a, T> PendingOp<'a, T> {
    pub(super) fn new(dispatcher: &'a Dispatcher<T>) -> Self {
        Self { dispatcher, number: dispatcher.state.borrow_mut().new_op(), issued: false }
    }

    pub(super) fn number(&self) -> u64 {
        self.number
    }

    /// The transport has accepted the number, so the event will come.
    pub(super) fn issued(mut self) -> Self {
        self.issued = true;
        self
    }

    /// Must not be called again once it is ready.
    #[inline(always)]
    pub(super) fn poll(&mut self, cx: &Context<'_>) -> Poll<EventKind> {
        let polled = self.dispatcher.state.borrow_mut().poll_op(self.number, cx);
        if polled.is_ready() {
            self.number = NO_TOKEN;
        }
        polled
    }

    pub(super) async fn event(mut self) -> EventKind {
        poll_fn(|cx| self.poll(cx)).await
    }
}

impl<T> Drop for PendingOp<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.number != NO_TOKEN {
            self.dispatcher.state.borrow_mut().abandon_op(self.number, self.issued);
        }
    }
}
