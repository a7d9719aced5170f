//! A single link's side on the transport's thread.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::Waker;

use evfab_api::handle::service::{Scope, Service, Shared, Topic};
use evfab_api::{BoxChannel, Event, Time};

use super::message::{Arrival, Message};
use super::outbox::{Handles, Outbox, Pump, Wish};
use super::owner::IsGone;
use crate::link::{Link, LinkError, LinkState};

/// The opening, a message, or the last of them.
pub(super) const NEWS: Topic = Topic(0);

/// What a link has for its handles.
#[derive(Default)]
pub(super) struct Inbox {
    /// Set once the link has opened.
    pub(super) outbox: Option<Arc<Outbox>>,
    /// The link's credits bound these.
    arrivals: VecDeque<Arrival>,
    /// No message follows those: the peer has finished, or the link has failed.
    pub(super) end: Option<Result<(), LinkError>>,
    /// A byte stream was dropped in the middle of a message.
    pub(super) has_unread: bool,
    pub(super) finishes_when_gone: bool,
}

impl Inbox {
    pub(super) fn next(&mut self) -> Option<Result<Option<Message>, LinkError>> {
        let Some(arrival) = self.arrivals.front_mut() else {
            return self.end.map(|end| end.map(|()| None));
        };
        let (message, is_last) = arrival.take();
        self.arrivals.pop_front_if(|_| is_last);
        Some(Ok(Some(message)))
    }
}

pub(super) struct LinkService {
    pub(super) link: Link<BoxChannel>,
    pub(super) inbox: Arc<Shared<Inbox>>,
    pub(super) pump: Option<Pump>,
    pub(super) waker: Waker,
    pub(super) is_gone: IsGone,
    pub(super) are_readers_gone: IsGone,
    /// Whether it goes on sending after the peer has finished, as a byte stream does.
    pub(super) half_closes: bool,
}

impl LinkService {
    fn handles(&self) -> Handles {
        if !self.is_gone.get() {
            let is_stuck = self.are_readers_gone.get() && !self.inbox.lock().arrivals.is_empty();
            return if is_stuck { Handles::UnableToRead } else { Handles::Alive };
        }
        let inbox = self.inbox.lock();
        let has_unread = inbox.has_unread || !inbox.arrivals.is_empty();
        if let Some(pump) = self.pump.as_ref().filter(|_| inbox.finishes_when_gone) {
            pump.outbox.wish(Wish::Finish);
        }
        if has_unread { Handles::GoneWithUnread } else { Handles::Gone }
    }

    /// Tells the handles that the link has opened, and that the peer has finished.
    fn observe(&mut self) {
        if self.pump.is_none() && self.link.peer_message_size().is_some() {
            let pump = self.pump.insert(Pump::new(&self.link, self.waker.clone()));
            let mut inbox = self.inbox.lock();
            inbox.outbox = Some(pump.outbox.clone());
            inbox.wake_all(NEWS);
        }
        if self.link.has_peer_finished() {
            if let Some(pump) = self.pump.as_ref().filter(|_| !self.half_closes) {
                pump.outbox.wish(Wish::Finish);
            }
            self.end_arrivals(Ok(()));
        }
    }

    fn end_arrivals(&self, end: Result<(), LinkError>) {
        let mut inbox = self.inbox.lock();
        if inbox.end.is_none() {
            inbox.end = Some(end);
            inbox.wake_all(NEWS);
        }
    }

    fn end(&mut self, end: Result<(), LinkError>) {
        self.pump.take().map(|pump| pump.end(end));
        self.end_arrivals(end);
    }
}

impl Service for LinkService {
    fn handle(&mut self, event: Event, scope: &mut Scope<'_>) {
        if let Some(arrival) =
            self.link.handle(event.kind, scope.transport().now()).and_then(Arrival::new)
        {
            let mut inbox = self.inbox.lock();
            inbox.arrivals.push_back(arrival);
            inbox.wake_all(NEWS);
        }
    }

    fn advance(&mut self, scope: &mut Scope<'_>) -> ControlFlow<(), Time> {
        self.observe();
        let (now, handles) = (scope.transport().now(), self.handles());
        let due = match &mut self.pump {
            Some(pump) => pump.run(&mut self.link, handles, now),
            None if handles == Handles::Alive => Time::NEVER,
            None => return ControlFlow::Break(()),
        };
        let due = due.min(self.link.advance(now));
        match self.link.state() {
            LinkState::Finished => self.end(Ok(())),
            LinkState::Failed(error) => self.end(Err(error)),
            _ => return ControlFlow::Continue(due),
        }
        ControlFlow::Break(())
    }

    fn stop(&mut self, cause: evfab_api::Error) {
        self.end(Err(LinkError::Channel(cause)));
    }
}
