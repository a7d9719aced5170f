//! A mesh's side on the transport's thread.

use std::collections::{BTreeSet, VecDeque};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::{Wake, Waker};

use evfab_api::handle::service::{Scope, Service, Shared, Topic};
use evfab_api::{BoxTransport, Event, Time};

use super::RankEvent;
use super::message::Arrival;
use super::outbox::{Handles, Outbox, Pump, Wish};
use super::owner::IsGone;
use crate::Error;
use crate::link::LinkError;
use crate::mesh::{Mesh, MeshEvent, Refusal};

/// An event, or the end.
pub(super) const EVENT: Topic = Topic(0);
/// A link has come up, or the mesh has ended.
pub(super) const LINKS: Topic = Topic(1);

enum Queued {
    Arrival(usize, Arrival),
    Other(RankEvent),
}

impl Queued {
    fn rank(&self) -> usize {
        match self {
            Self::Arrival(rank, _) => *rank,
            Self::Other(event) => event.rank(),
        }
    }
}

/// What a mesh has for its handles.
pub(super) struct State {
    /// Credits bound the arrivals, and `add` the rest.
    events: VecDeque<Queued>,
    /// By rank, while its link is up.
    pub(super) outboxes: Vec<Option<Arc<Outbox>>>,
    pub(super) links_up: usize,
    pub(super) wants_finish: bool,
    pub(super) end: Option<Result<(), Error>>,
    /// Why the transport has stopped.
    stopped: Option<evfab_api::Error>,
}

impl State {
    pub(super) fn new(ranks: usize) -> Self {
        let (events, links_up, wants_finish, end, stopped) = Default::default();
        Self { events, outboxes: vec![None; ranks], links_up, wants_finish, end, stopped }
    }

    pub(super) fn next(&mut self) -> Option<Result<Option<RankEvent>, Error>> {
        let Some(Queued::Arrival(rank, arrival)) = self.events.front_mut() else {
            return match self.events.pop_front() {
                Some(Queued::Other(event)) => Some(Ok(Some(event))),
                _ => self
                    .end
                    .as_ref()
                    .map(|_| self.stopped.map_or(Ok(None), |cause| Err(cause.into()))),
            };
        };
        let (rank, (message, is_last)) = (*rank, arrival.take());
        self.events.pop_front_if(|_| is_last);
        Some(Ok(Some(RankEvent::Message(rank, message))))
    }

    /// A rank that comes and goes while nobody reads must not fill the queue. So what adds nothing
    /// to an event that still waits is left out.
    fn add(&mut self, event: RankEvent) {
        let is_of_rank = |(_, queued): &(usize, &Queued)| queued.rank() == event.rank();
        let mut earlier =
            self.events.iter().enumerate().rev().filter(is_of_rank).map(|(at, queued)| {
                (at, if let Queued::Other(event) = queued { Some(event) } else { None })
            });
        let mut status =
            earlier.clone().filter(|(_, it)| !matches!(it, Some(RankEvent::Refused(..))));
        match (&event, status.next(), status.next()) {
            (RankEvent::Refused(..), ..) if earlier.any(|(_, it)| it == Some(&event)) => {}
            (
                RankEvent::Down(_, now),
                Some((up, Some(RankEvent::Up(_)))),
                Some((_, Some(RankEvent::Down(_, before)))),
            ) if now.is_ok() || before.is_err() => drop(self.events.remove(up)),
            _ => self.events.push_back(Queued::Other(event)),
        }
    }
}

/// The ranks whose senders or buffers want attention.
pub(super) type Touched = Arc<Shared<BTreeSet<usize>>>;

pub(super) struct RankWaker {
    pub(super) rank: usize,
    pub(super) touched: Touched,
    pub(super) service: Waker,
}

impl Wake for RankWaker {
    fn wake(self: Arc<Self>) {
        self.touched.lock().insert(self.rank);
        self.service.wake_by_ref();
    }
}

pub(super) struct Rank {
    pub(super) waker: Waker,
    pub(super) pump: Option<Pump>,
    /// Its entry in `timers`.
    pub(super) due: Time,
    pub(super) refusal: Option<Refusal>,
}

pub(super) struct MeshService {
    pub(super) mesh: Mesh<BoxTransport>,
    pub(super) first_context: u64,
    pub(super) shared: Arc<Shared<State>>,
    pub(super) ranks: Vec<Rank>,
    pub(super) touched: Touched,
    pub(super) timers: BTreeSet<(Time, usize)>,
    pub(super) is_gone: IsGone,
    pub(super) are_readers_gone: IsGone,
    pub(super) is_ending: bool,
    /// The first link that failed after it had accepted messages.
    pub(super) failure: Option<Error>,
}

impl MeshService {
    fn take_events(&mut self) {
        while let Some(event) = self.mesh.next_event() {
            match event {
                MeshEvent::Up(rank) => self.on_up(rank),
                MeshEvent::Down(rank, end) => self.on_down(rank, end),
                MeshEvent::Delivery(rank, delivery) => {
                    let arrival =
                        Arrival::new(delivery).map(|arrival| Queued::Arrival(rank, arrival));
                    let mut state = self.shared.lock();
                    state.events.extend(arrival);
                    state.wake_all(EVENT);
                }
                MeshEvent::Refused(rank, refusal) => {
                    if self.ranks[rank].refusal.replace(refusal) != Some(refusal) {
                        self.tell(RankEvent::Refused(rank, refusal), |_| {});
                    }
                }
                MeshEvent::Note(..) => {}
            }
        }
    }

    fn tell(&self, event: RankEvent, change: impl FnOnce(&mut State)) {
        let mut state = self.shared.lock();
        state.add(event);
        change(&mut state);
        state.wake_all(EVENT);
        state.wake_all(LINKS);
    }

    fn on_up(&mut self, rank: usize) {
        let Rank { waker, pump, refusal, .. } = &mut self.ranks[rank];
        (*pump, *refusal) = (self.mesh.link(rank).map(|link| Pump::new(link, waker.clone())), None);
        let outbox = pump.as_ref().map(|pump| pump.outbox.clone());
        waker.wake_by_ref();
        self.tell(RankEvent::Up(rank), |state| {
            (state.outboxes[rank], state.links_up) = (outbox, state.links_up + 1);
        });
    }

    fn on_down(&mut self, rank: usize, end: Result<(), LinkError>) {
        self.tell(RankEvent::Down(rank, end), |state| {
            (state.outboxes[rank], state.links_up) = (None, state.links_up - 1);
        });
        let was_used = self.ranks[rank].pump.take().is_some_and(|pump| pump.end(end));
        if let (true, Err(error)) = (was_used, end) {
            self.failure.get_or_insert(Error::LinkTo { rank, error });
        }
    }

    fn pump(&mut self, rank: usize, handles: Handles, wants_finish: bool, now: Time) {
        self.mesh.release(rank);
        let Rank { pump: Some(pump), due, .. } = &mut self.ranks[rank] else { return };
        let Some(link) = self.mesh.link_mut(rank) else { return };
        if wants_finish || link.has_peer_finished() {
            pump.outbox.wish(Wish::Finish);
        }
        let next = pump.run(link, handles, now);
        self.timers.remove(&(std::mem::replace(due, next), rank));
        self.timers.extend((next != Time::NEVER).then_some((next, rank)));
    }

    fn fail_links_with_unread(&mut self, now: Time) {
        let events = std::mem::take(&mut self.shared.lock().events);
        for queued in events.iter().filter(|queued| matches!(queued, Queued::Arrival(..))) {
            self.pump(queued.rank(), Handles::UnableToRead, false, now);
        }
    }

    fn end(&mut self, stopped: Option<evfab_api::Error>) {
        let mut state = self.shared.lock();
        state.end = Some(self.failure.take().or(stopped.map(Error::from)).map_or(Ok(()), Err));
        state.stopped = stopped;
        state.wake_all(EVENT);
        state.wake_all(LINKS);
    }
}

impl Service for MeshService {
    fn handle(&mut self, event: Event, scope: &mut Scope<'_>) {
        let rank = event.context.wrapping_sub(self.first_context) as usize;
        self.touched.lock().extend((rank < self.ranks.len()).then_some(rank));
        self.mesh.handle(event, scope.transport().now());
        self.take_events();
    }

    fn advance(&mut self, scope: &mut Scope<'_>) -> ControlFlow<(), Time> {
        let now = scope.transport().now();
        if self.are_readers_gone.get() && !self.is_gone.get() {
            self.fail_links_with_unread(now);
        }
        let state = self.shared.lock();
        let has_unread = || state.events.iter().any(|queued| matches!(queued, Queued::Arrival(..)));
        let handles = match self.is_gone.get() {
            true if has_unread() => Handles::GoneWithUnread,
            true => Handles::Gone,
            false => Handles::Alive,
        };
        let wants_finish = state.wants_finish;
        drop(state);

        let mut ranks = std::mem::take(&mut *self.touched.lock());
        ranks.extend(self.timers.extract_if(..=(now, usize::MAX), |_| true).map(|(_, rank)| rank));
        if (wants_finish || handles != Handles::Alive)
            && !std::mem::replace(&mut self.is_ending, true)
        {
            self.mesh.make_no_more_links();
            ranks.extend(0..self.ranks.len());
        }
        ranks.into_iter().for_each(|rank| self.pump(rank, handles, wants_finish, now));
        let due = self.mesh.advance(scope.transport(), now);
        self.take_events();
        if self.mesh.is_finished()
            || (handles != Handles::Alive && self.shared.lock().links_up == 0)
        {
            self.end(None);
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(self.timers.first().map_or(due, |(next, _)| due.min(*next)))
    }

    fn stop(&mut self, cause: evfab_api::Error) {
        for rank in 0..self.ranks.len() {
            if self.ranks[rank].pump.is_some() {
                self.on_down(rank, Err(LinkError::Channel(cause)));
            }
        }
        self.end(Some(cause));
    }
}
