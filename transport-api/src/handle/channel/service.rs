//! A channel's side on the transport's thread: posts what the handles queue, and reports back.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;

use super::state::{
    ANY_ROOM, ARRIVAL, Action, FLUSHED, Op, Outcome, PHASE, Payload, ROOM, Report, Slot, State,
    Value, Wish,
};
use crate::error::cause;
use crate::handle::acceptor::Handshake;
use crate::handle::service::{Guard, Scope, Service, Shared};
use crate::{
    BoxChannel, Completion, Error, ErrorKind, Event, EventKind, Parts, Queue, Refused, Step, Time,
};

/// What the handles have not been told yet. One lock then serves a whole poll's events.
enum News {
    Connected,
    Posted(u64),
    Ended(u64, Outcome),
    /// The flag says that a handle posted the receive, and no receive pool.
    Arrival(Completion<Value>, bool),
    Stalled(bool),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// It closes once the queued sends are posted, or gives up at this time.
    Draining(Time),
    /// Its `Closed` is still to come.
    Closing,
}

/// Marks the token of a receive that a handle has posted.
const OWN_RECEIVE: u64 = 1;

pub(super) struct ChannelService {
    /// `None` once it was handed over.
    pub(super) channel: Option<BoxChannel>,
    pub(super) shared: Arc<Shared<State>>,
    pub(super) handshake: Option<Handshake>,
    phase: Phase,
    sends: VecDeque<Op>,
    receives: VecDeque<(Value, u64)>,
    /// The tokens of the receives that handles have posted, in order.
    receive_tokens: VecDeque<u64>,
    /// Which of the queues wait for `Room`.
    is_full: [bool; 2],
    /// Sends that have left `sends` since the last report.
    taken: usize,
    news: Vec<News>,
    unwanted: Vec<Value>,
    /// Why this side aborted the channel, if the handles did not ask for that.
    failure: Option<Error>,
    pub(super) end: Option<Result<(), Error>>,
}

fn refusal<V: Payload>(refused: Refused<V>) -> Refused<Value> {
    Refused::new(refused.value.into_value(), refused.error)
}

fn post(
    channel: &BoxChannel,
    action: Action,
    value: Value,
    token: u64,
) -> Result<(), Refused<Value>> {
    let parts = match (action, value) {
        (Action::Send, Value::Buffer(buffer)) => {
            return channel.send(buffer, token).map_err(refusal);
        }
        (_, Value::Buffer(buffer)) => Parts::from(buffer),
        (_, Value::Parts(parts)) => parts,
    };
    match action {
        Action::Send => channel.send_parts(parts, token),
        Action::Write { target, offset, notification } => {
            channel.write(parts, &target, offset, notification, token)
        }
        Action::Read { source, offset } => channel.read(parts, &source, offset, token),
    }
    .map_err(refusal)
}

impl ChannelService {
    pub(super) fn new(channel: BoxChannel, shared: Arc<Shared<State>>) -> Self {
        let (sends, receives, receive_tokens, is_full, news, unwanted) = Default::default();
        Self {
            channel: Some(channel),
            shared,
            handshake: None,
            phase: Phase::Open,
            sends,
            receives,
            receive_tokens,
            is_full,
            taken: 0,
            news,
            unwanted,
            failure: None,
            end: None,
        }
    }

    fn ended<V: Payload>(&mut self, done: Completion<V>) {
        let Completion { buffer, token, result } = done;
        let outcome = Outcome { value: Some(buffer.into_value()), result, was_posted: true };
        self.news.push(News::Ended(token, outcome));
    }

    fn arrived<V: Payload>(&mut self, done: Completion<V>) {
        let own = (done.token == OWN_RECEIVE).then(|| self.receive_tokens.pop_front()).flatten();
        let done = Completion::new(done.buffer.into_value(), own.unwrap_or(0), done.result);
        self.news.push(News::Arrival(done, own.is_some()));
    }

    fn refuse(&mut self, token: u64, value: Value, error: Error) {
        let outcome = Outcome { value: Some(value), result: Err(error), was_posted: false };
        self.news.push(News::Ended(token, outcome));
        self.taken += 1;
    }

    /// Nobody waits to hear of this refusal, and later messages must not pass the gap.
    fn fail(&mut self, error: Error) {
        if error.kind() != ErrorKind::Closed {
            self.failure.get_or_insert(error);
            self.channel.iter().for_each(|channel| channel.abort());
        }
    }

    fn post_receives(&mut self) {
        while !self.is_full[Queue::Receive as usize]
            && let Some(channel) = &self.channel
            && let Some((value, token)) = self.receives.pop_front()
        {
            let posted = match value {
                Value::Buffer(buffer) => channel.receive(buffer, OWN_RECEIVE).map_err(refusal),
                Value::Parts(parts) => channel.receive_parts(parts, OWN_RECEIVE).map_err(refusal),
            };
            match posted {
                Ok(()) => self.receive_tokens.push_back(token),
                Err(Refused { value, error, .. }) => {
                    // Unless `Room` follows, the end of the channel gives it back.
                    self.is_full[Queue::Receive as usize] = true;
                    self.receives.push_front((value, token));
                    if error.kind() != ErrorKind::QueueFull {
                        self.fail(error);
                    }
                }
            }
        }
    }

    fn post_sends(&mut self) {
        while let Some(channel) = &self.channel
            && let Some(Op { action, value, token, report }) = self.sends.pop_front_if(|op| {
                !self.is_full[Queue::Send as usize] || op.report == Report::Posting
            })
        {
            let Err(Refused { value, error, .. }) = post(channel, action, value, token) else {
                self.taken += 1;
                self.news.extend((report == Report::Posting).then_some(News::Posted(token)));
                continue;
            };
            let is_full = error.kind() == ErrorKind::QueueFull;
            self.is_full[Queue::Send as usize] |= is_full;
            match report {
                Report::Posting if is_full => self.news.push(News::Stalled(true)),
                _ if is_full => return self.sends.push_front(Op { action, value, token, report }),
                Report::Fed => self.fail(error),
                _ => {}
            }
            self.refuse(token, value, error);
        }
    }

    /// Returns when to look again.
    fn follow(&mut self, wish: Wish, scope: &Scope<'_>) -> Time {
        let Some(channel) = &self.channel else { return Time::NEVER };
        match (wish, self.phase) {
            (Wish::Abort, _) => channel.abort(),
            (Wish::Open, _) | (_, Phase::Closing) => return Time::NEVER,
            (Wish::Close(timeout), phase) => {
                let now = scope.transport().now();
                let deadline = if let Phase::Draining(due) = phase { due } else { now + timeout };
                if self.sends.is_empty() {
                    channel.close(deadline - now);
                } else if now >= deadline {
                    self.fail(cause::CLOSE_TIMEOUT.at(Step::Close).with_peer(channel.peer()));
                } else {
                    self.phase = Phase::Draining(deadline);
                    return deadline;
                }
            }
        }
        self.phase = Phase::Closing;
        Time::NEVER
    }

    fn take_queued(&mut self, state: &mut State) {
        self.sends.append(&mut state.sends);
        self.receives.append(&mut state.receives);
    }

    /// Gives back all that was never posted. A close that left some cannot have delivered it.
    fn refuse_queued(&mut self, end: Result<(), Error>) {
        let error = cause::CHANNEL_CLOSED.at(Step::Send).or_cause(Some(end));
        while let Some(Op { value, token, .. }) = self.sends.pop_front() {
            self.refuse(token, value, error);
        }
        for (value, token) in self.receives.drain(..) {
            let cancelled = Completion::new(value, token, Err(cause::CANCELLED.at(Step::Receive)));
            self.news.push(News::Arrival(cancelled, true));
        }
    }

    fn report(&mut self) {
        if self.news.is_empty() && self.taken == 0 && self.end.is_none() {
            return;
        }
        let shared = self.shared.clone();
        let mut state = shared.lock();
        if let Some(end) = self.end {
            self.take_queued(&mut state);
            self.refuse_queued(end);
        }
        let mut news = std::mem::take(&mut self.news);
        news.drain(..).for_each(|one| self.tell(one, &mut state));
        self.news = news;
        if self.taken > 0 {
            state.unposted -= std::mem::take(&mut self.taken);
            state.wake_first(ROOM);
            state.wake_all(ANY_ROOM);
        }
        if let Some(end) = self.end {
            self.tell_end(end, &mut state);
        }
        let is_open = state.is_connected;
        drop(state);
        Value::release_all(&mut self.unwanted);
        if let Some(handshake) = self.handshake.take_if(|_| is_open || self.end.is_some()) {
            handshake.end(is_open);
        }
    }

    fn tell(&mut self, news: News, state: &mut Guard<'_, State>) {
        match news {
            News::Connected => {
                self.tell_peer(state);
                state.is_connected = true;
                state.wake_all(PHASE);
            }
            News::Posted(token) => {
                if let Some(Slot::Waiting { waker, is_posted }) =
                    state.slots.get_mut(token as usize)
                {
                    *is_posted = true;
                    let waker = waker.take();
                    state.wake(waker);
                }
            }
            News::Ended(token, outcome) => {
                self.unwanted.extend(State::complete(state, token, outcome));
            }
            News::Arrival(done, is_own) => {
                state.open_receives -= usize::from(is_own);
                if state.has_handles && (done.result.is_ok() || state.keeps_failed_receives) {
                    state.arrivals.push_back(done);
                    state.wake_all(ARRIVAL);
                } else {
                    self.unwanted.push(done.buffer);
                }
            }
            News::Stalled(is_stalled) => {
                state.is_stalled = is_stalled;
                state.wake_all(PHASE);
            }
        }
    }

    fn tell_peer(&self, state: &mut State) {
        if let Some(channel) = &self.channel {
            (state.peer, state.peer_data) = (channel.peer(), channel.peer_data());
            state.last_counters = channel.counters();
        }
    }

    /// Only a transport that stops leaves operations without their completion.
    fn tell_end(&mut self, end: Result<(), Error>, state: &mut Guard<'_, State>) {
        let lost = cause::CANCELLED.at(Step::Send).or_cause(Some(end));
        let is_waiting =
            |(key, slot): (usize, &Slot)| matches!(slot, Slot::Waiting { .. }).then_some(key);
        for key in state.slots.iter().filter_map(is_waiting).collect::<Vec<_>>() {
            let outcome = Outcome { value: None, result: Err(lost), was_posted: true };
            State::complete(state, key as u64, outcome);
        }
        if state.fed.1 < state.fed.0 {
            state.fed.1 = state.fed.0;
            state.feed_failure.get_or_insert(lost);
        }
        state.end = Some(end);
        [ROOM, ANY_ROOM, ARRIVAL, FLUSHED, PHASE]
            .into_iter()
            .for_each(|topic| state.wake_all(topic));
    }

    /// Gives the channel up, if it is open and has never been used.
    pub(super) fn hand_over(&mut self) -> Result<BoxChannel, Error> {
        let state = self.shared.lock();
        let channel = self.channel.as_ref().filter(|_| state.is_open());
        let closed = cause::CHANNEL_CLOSED.at(Step::Connected).or_cause(state.end);
        let is_queued = state.unposted + state.open_receives + state.arrivals.len() > 0;
        drop(state);
        let counters = channel.ok_or(closed)?.counters();
        let in_flight = counters.sends_in_flight + counters.receives_posted;
        if is_queued || in_flight + counters.messages_sent + counters.messages_received > 0 {
            return Err(cause::CHANNEL_IN_USE.at(Step::Connected));
        }
        self.end = Some(Err(cause::HANDED_OVER.at(Step::Connected)));
        self.channel.take().ok_or(closed)
    }
}

impl Service for ChannelService {
    fn handle(&mut self, event: Event, _: &mut Scope<'_>) {
        match event.kind {
            EventKind::Sent(done) => self.ended(done),
            EventKind::SentParts(done) | EventKind::Written(done) | EventKind::Read(done) => {
                self.ended(done);
            }
            EventKind::Received(done) => self.arrived(done),
            EventKind::ReceivedParts(done) => self.arrived(done),
            EventKind::Room(queue) => {
                self.is_full[queue as usize] = false;
                self.news.extend((queue == Queue::Send).then_some(News::Stalled(false)));
            }
            EventKind::Connected => self.news.push(News::Connected),
            EventKind::Closed(cause) => {
                self.tell_peer(&mut self.shared.lock());
                self.end = Some(self.failure.map_or(cause, Err));
            }
            _ => {}
        }
    }

    fn advance(&mut self, scope: &mut Scope<'_>) -> ControlFlow<(), Time> {
        // Posting can take long, and buffers that are free again should not wait for it.
        self.report();
        if self.end.is_some() {
            return ControlFlow::Break(());
        }
        let shared = self.shared.clone();
        let mut state = shared.lock();
        self.take_queued(&mut state);
        let wish = state.wish;
        drop(state);
        if wish != Wish::Abort {
            self.post_receives();
            self.post_sends();
        }
        let due = self.follow(wish, scope);
        self.report();
        ControlFlow::Continue(due)
    }

    fn stop(&mut self, cause: Error) {
        self.end.get_or_insert(Err(cause));
        self.report();
    }
}
