//! What a node does with events: it tells the model, and keeps its channels supplied.

use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{
    AcceptOptions, Buffer, Completion, Event, EventKind, HandleId, Part, Parts, Queue, Request,
    Time,
};
use rand::Rng;

use super::Phase;
use super::actor::{Actor, MAX_CHANNELS};
use super::model::{Model, Posted, require};

/// The same wherever the buffer's contents begin and end, as nothing here advances it.
pub(super) fn address_of(parts: &Parts) -> usize {
    match parts.first() {
        Some(Part::Buffer(buffer)) => buffer.as_ptr().addr(),
        _ => 0,
    }
}

pub(super) fn encode(end: usize) -> Vec<u8> {
    (end as u32).to_le_bytes().to_vec()
}

fn decode(data: &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(data.try_into().ok()?) as usize)
}

impl Actor {
    /// Returns the time of a timer.
    pub(super) fn react(&mut self, model: &mut Model, event: Event) -> Option<Time> {
        match event.kind {
            EventKind::Timer => return Some(Time::from_nanos(event.context)),
            EventKind::Notified(value) => model.windows.notified(self.life, value),
            EventKind::Deregistered(_) => model.windows.deregistered(event.context as usize),
            EventKind::Request(request) => self.requests.push(request),
            EventKind::AcceptorFailed(_) => self.acceptor = None,
            kind => self.react_on_channel(model, event.context as usize, event.source, kind),
        }
        None
    }

    fn react_on_channel(
        &mut self,
        model: &mut Model,
        end: usize,
        source: HandleId,
        kind: EventKind,
    ) {
        model.check_not_closed(end);
        let handle = self.handles.get(&end);
        let is_ours = handle.is_none_or(|handle| handle.channel.id() == source);
        require!(1, is_ours, "{} got another channel's event", model.name(end));
        let as_parts =
            |done: Completion| Completion::new(Parts::from(done.buffer), done.token, done.result);
        match kind {
            EventKind::Sent(done) => on_completion(model, end, Queue::Send, &as_parts(done)),
            EventKind::Received(done) => on_completion(model, end, Queue::Receive, &as_parts(done)),
            EventKind::ReceivedParts(done) => on_completion(model, end, Queue::Receive, &done),
            EventKind::SentParts(done) | EventKind::Written(done) | EventKind::Read(done) => {
                on_completion(model, end, Queue::Send, &done);
            }
            EventKind::Room(queue) => model.ends[end].room_owed[queue as usize] = false,
            EventKind::Connected => {
                let said = handle.map(|handle| decode(&handle.channel.peer_data()));
                said.into_iter().for_each(|peer| model.connected(end, peer));
            }
            EventKind::Closed(cause) => {
                model.closed(end, cause);
                self.handles.remove(&end);
            }
            other => panic!("the model does not know {other:?}"),
        }
    }

    /// Answers requests, and posts what each channel wants, unless it waits for `Room`.
    pub(super) fn advance(&mut self, model: &mut Model) {
        for request in std::mem::take(&mut self.requests) {
            self.answer(model, request);
        }
        for end in self.handles.keys().copied().collect::<Vec<_>>() {
            let state = &model.ends[end];
            if state.closing || state.aborted {
                continue;
            }
            while !model.ends[end].room_owed[Queue::Receive as usize]
                && model.count(end, Queue::Receive) < self.handles[&end].receives_wanted
                && self.receive(model, end)
            {}
            while model.ends[end].connected
                && !model.ends[end].room_owed[Queue::Send as usize]
                && self.handles[&end].sends_wanted > 0
                && self.send_some(model, end)
            {}
            if self.handles[&end].closes_when_sent && self.handles[&end].sends_wanted == 0 {
                self.close(model, end, Duration::from_millis(100));
            }
        }
    }

    fn answer(&mut self, model: &mut Model, request: Request) {
        let asker = decode(request.data()).filter(|asker| *asker < model.ends.len());
        let is_for_us = asker.is_some_and(|asker| model.ends[asker].peer_node == self.life.node);
        require!(8, is_for_us, "{} got a request that nobody made", self.node.name());
        let (Some(asker), Some(acceptor)) = (asker, &self.acceptor) else { return };
        let is_unwelcome = self.phase == Phase::Faults && self.random.random_ratio(1, 8);
        if is_unwelcome || self.handles.len() >= MAX_CHANNELS {
            // Otherwise it is dropped unanswered.
            if self.random.random() {
                let _ = acceptor.reject(request, b"no");
            }
            return;
        }
        let (end, timeout) = (model.ends.len(), Duration::from_millis(50));
        let options = AcceptOptions::new().context(end as u64).data(encode(end)).timeout(timeout);
        // A request of an acceptor that has failed since is refused.
        if let Ok(channel) = acceptor.accept(request, &options) {
            model.open(self.life, model.ends[asker].life.node, Some(asker), timeout);
            self.adopt(model, end, channel);
        }
    }

    /// Posts one receive, and returns whether it was accepted.
    pub(super) fn receive(&mut self, model: &mut Model, end: usize) -> bool {
        if model.ends[end].borrows_receives {
            return false;
        }
        let Some(buffer): Option<Buffer> = self.receive_pool.take() else { return false };
        let (channel, token) = (&self.handles[&end].channel, model.new_token());
        let posted = Posted { queue: Queue::Receive, address: buffer.as_ptr().addr(), rma: None };
        let outcome = match self.random.random_ratio(1, 8) {
            true => channel.receive_parts(buffer.into(), token).map_err(|refused| refused.error),
            false => channel.receive(buffer, token).map_err(|refused| refused.error),
        };
        match outcome {
            Ok(()) => model.accepted(end, token, posted),
            Err(error) => model.refused(end, Queue::Receive, error),
        }
        model.check_depth(end, Queue::Receive, channel.counters().receives_posted);
        outcome.is_ok()
    }
}

fn on_completion(model: &mut Model, end: usize, queue: Queue, done: &Completion<Parts>) {
    let rma = model.completed(end, done.token, address_of(&done.buffer), done.result);
    if let Some(rma) = rma {
        model.rma_ended(end, done.token, rma, &done.buffer.to_bytes(), done.result);
    } else if queue == Queue::Receive && done.result.is_ok() {
        model.received(end, &done.buffer.to_bytes());
    }
}
