//! A mesh, for any thread.

use std::collections::BTreeSet;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use evfab_api::Time;
use evfab_api::handle::TransportHandle;
use evfab_api::handle::service::{Shared, Waiter};
use futures_core::{FusedStream, Stream};

use super::mesh_service::{EVENT, LINKS, MeshService, Rank, RankWaker, State};
use super::outbox::Outbox;
use super::owner::Owner;
use super::{LinkSender, Message};
use crate::Error;
use crate::link::LinkError;
use crate::mesh::{Mesh, MeshOptions, Refusal};

/// Something that happened in a [`MeshHandle`]. Each names the other rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RankEvent {
    /// Its link is open.
    Up(usize),
    /// It sent a message.
    Message(usize, Message),
    /// Its link has finished or failed. A new one may follow.
    Down(usize, Result<(), LinkError>),
    /// It turned this node away. The mesh keeps trying, and tells of each reason once.
    Refused(usize, Refusal),
}

impl RankEvent {
    /// The other rank.
    pub fn rank(&self) -> usize {
        let (Self::Up(rank)
        | Self::Message(rank, _)
        | Self::Down(rank, _)
        | Self::Refused(rank, _)) = self;
        *rank
    }
}

/// A [mesh](crate::mesh) that any thread can use: a link to every other rank, made and made again
/// whatever the order in which the ranks start. Clones share it.
///
/// Dropping the last clone and the last sender ends each link as dropping a
/// [`LinkHandle`](super::LinkHandle) does.
#[derive(Clone, derive_more::Debug)]
#[debug("MeshHandle(rank {})", self.options.rank())]
pub struct MeshHandle {
    shared: Arc<Shared<State>>,
    owner: Arc<Owner>,
    /// Dropped after the owner, as that of a link is.
    _readers: Arc<Owner>,
    options: Arc<MeshOptions>,
}

impl MeshHandle {
    /// Listens at this rank's address, registers the links' memory, and begins to connect. It does
    /// not wait for the other ranks. The first context in `options` is not used.
    ///
    /// # Errors
    ///
    /// - [`Error::Config`] if the options are out of range.
    /// - [`Error::Transport`] if it cannot listen, or the memory cannot be had.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, so is the mesh.
    pub async fn open(transport: &TransportHandle, options: MeshOptions) -> Result<Self, Error> {
        let (address, handle) = (options.own_address()?, transport.clone());
        let started = transport.call(move |scope| {
            let local = scope.transport();
            scope.start(|own| {
                let options = options.holding_finish().first_context(own.context);
                let mut mesh =
                    Mesh::new(local, local.listen(&address, own.context)?, options.clone())?;
                let touched = Shared::new(BTreeSet::new());
                let rank = |rank| {
                    let (touched, service) = (touched.clone(), own.waker.clone());
                    let waker = Waker::from(Arc::new(RankWaker { rank, touched, service }));
                    Rank { waker, pump: None, due: Time::NEVER, refusal: None }
                };
                let ranks: Vec<_> = (0..options.ranks()).map(rank).collect();
                mesh.set_wakers(|rank| ranks[rank].waker.clone());
                let shared = Shared::new(State::new(ranks.len()));
                let (owner, is_gone) = Owner::new(handle.clone(), own.waker.clone());
                let (_readers, are_readers_gone) = Owner::new(handle, own.waker);
                let service = MeshService {
                    mesh,
                    first_context: own.context,
                    shared: shared.clone(),
                    ranks,
                    touched,
                    timers: BTreeSet::new(),
                    is_gone,
                    are_readers_gone,
                    is_ending: false,
                    failure: None,
                };
                Ok((service, Self { shared, owner, _readers, options: Arc::new(options) }))
            })
        });
        started.await?
    }

    /// The sender of the link to `rank`, once that is up. It belongs to that one link, and fails
    /// when the link does. Ask again for the next one.
    ///
    /// It waits without limit, so put it under a timeout if the rank may never come.
    ///
    /// # Errors
    ///
    /// [`Error::Config`] if the mesh has no link to such a rank, and [`Error::MeshEnded`] or the
    /// cause for which it has ended.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn sender(&self, rank: usize) -> Result<LinkSender, Error> {
        if !self.options.links_to(rank) {
            let (own, ranks) = (self.options.rank(), self.options.ranks());
            return Err(Error::Config(format!("rank {own} of {ranks} has no link to rank {rank}")));
        }
        self.until_linked(|state| state.outboxes[rank].clone()).await.map(|it| self.sender_of(it))
    }

    /// Like [`sender`](Self::sender), but gives `None` if there is no link now.
    pub fn try_sender(&self, rank: usize) -> Option<LinkSender> {
        let outbox = self.shared.lock().outboxes.get(rank)?.clone();
        outbox.map(|outbox| self.sender_of(outbox))
    }

    /// Waits until the links to all ranks are up at the same time. Its errors and its cancel safety
    /// are those of [`sender`](Self::sender).
    pub async fn all_up(&self) -> Result<(), Error> {
        let links = (0..self.options.ranks()).filter(|rank| self.options.links_to(*rank)).count();
        self.until_linked(|state| (state.links_up == links).then_some(())).await
    }

    fn sender_of(&self, outbox: Arc<Outbox>) -> LinkSender {
        LinkSender { outbox, owner: self.owner.clone(), is_of_mesh: true }
    }

    async fn until_linked<R>(&self, check: impl Fn(&State) -> Option<R>) -> Result<R, Error> {
        let ended = |state: &State| Some(state.end.clone()?.and(Err(Error::MeshEnded)));
        self.shared.until(LINKS, |state| check(state).map(Ok).or_else(|| ended(state))).await
    }

    /// Waits for the next message or change of a link, from any rank. `None` follows the last event
    /// of a mesh that has finished. Each event goes to one caller.
    ///
    /// If a link comes and goes with no message while its last `Down` is still waiting, that is
    /// left out.
    ///
    /// # Errors
    ///
    /// After the last event, the cause for which the transport has stopped.
    ///
    /// # Cancel safety
    ///
    /// No event is lost if the future is dropped.
    pub async fn next_event(&self) -> Result<Option<RankEvent>, Error> {
        self.shared.until(EVENT, |state| state.next()).await
    }

    /// [`next_event`](Self::next_event) for a thread that blocks.
    pub fn blocking_next_event(&self) -> Result<Option<RankEvent>, Error> {
        self.owner.transport.block_on(self.next_event())
    }

    /// [`next_event`](Self::next_event) as a stream, which ends with the mesh or after an error.
    pub fn events(&self) -> MeshStream {
        MeshStream { mesh: self.clone(), waiter: Waiter::new(EVENT), has_ended: false }
    }

    /// Makes no more links, finishes those that there are, and waits for their ends. The other
    /// ranks can send to this one no more. What they have accepted needs credit, so go on taking
    /// events meanwhile.
    ///
    /// # Errors
    ///
    /// [`Error::LinkTo`] for the first link that failed, now or earlier, after it had accepted
    /// messages. So `Ok` means that every message that this rank's senders accepted has arrived.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the finish goes on without the future.
    pub async fn finish(&self) -> Result<(), Error> {
        self.shared.lock().wants_finish = true;
        self.owner.service.wake_by_ref();
        self.shared.until(LINKS, |state| state.end.clone()).await
    }
}

/// The stream of [`MeshHandle::events`]. Taking its next item is cancel safe.
#[derive(Debug)]
#[must_use = "streams do nothing unless they are polled"]
pub struct MeshStream {
    mesh: MeshHandle,
    waiter: Waiter<State>,
    has_ended: bool,
}

impl Stream for MeshStream {
    type Item = Result<RankEvent, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { mesh, waiter, has_ended: has_ended @ false } = &mut *self else {
            return Poll::Ready(None);
        };
        let next = ready!(waiter.poll(&mesh.shared, cx, |state, _| state.next())).transpose();
        *has_ended = !matches!(next, Some(Ok(_)));
        Poll::Ready(next)
    }
}

impl FusedStream for MeshStream {
    fn is_terminated(&self) -> bool {
        self.has_ended
    }
}
