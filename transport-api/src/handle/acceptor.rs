//! Listening and accepting from any thread.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};

use futures_core::{FusedStream, Stream};

use super::service::{Guard, Registration, Scope, Service, Shared, Topic, Waiter};
use super::{ChannelHandle, TransportHandle};
use crate::error::cause;
use crate::{
    AcceptOptions, Address, BoxAcceptor, Error, Event, EventKind, HandleId, Refused, Request,
    SetupError, Step, Time,
};

/// Handshakes that `accept_next` has under way at a time.
const MAX_HANDSHAKES: usize = 64;

pub(super) const NEWS: Topic = Topic(0);

#[derive(Default)]
pub(super) struct State {
    /// The transport bounds how many are unanswered.
    requests: VecDeque<Request>,
    /// Open channels that `accept_next` has not taken yet.
    accepted: VecDeque<ChannelHandle>,
    handshakes: usize,
    /// Whether `accept_next` has found no channel, so that requests are to be accepted.
    wants_channel: bool,
    failure: Option<Error>,
    is_dropped: bool,
}

impl State {
    pub(super) fn next_request(state: &mut Guard<'_, Self>) -> Option<Result<Request, Error>> {
        state.wants_channel = false;
        state.failure.map(Err).or_else(|| state.requests.pop_front().map(Ok))
    }
}

/// A listening port, from [`TransportHandle::listen`]. Clones share it. Dropping the last one
/// rejects the requests that are unanswered, and leaves open the channels that it has given.
#[derive(Clone, derive_more::Debug)]
#[debug("AcceptorHandle({})", self.local_addr())]
pub struct AcceptorHandle(pub(super) Arc<Front>);

pub(super) struct Front {
    pub(super) id: HandleId,
    pub(super) shared: Arc<Shared<State>>,
    own: Registration,
    local_addr: SocketAddr,
    transport: TransportHandle,
}

impl Drop for Front {
    fn drop(&mut self) {
        self.shared.lock().is_dropped = true;
        self.own.waker.wake_by_ref();
    }
}

struct Listener {
    acceptor: BoxAcceptor,
    shared: Arc<Shared<State>>,
    waker: Waker,
}

/// A channel that `accept_next` gets once it is open.
pub(super) struct Handshake {
    pub(super) channel: ChannelHandle,
    acceptor: Weak<Shared<State>>,
    listener: Waker,
}

impl Handshake {
    pub(super) fn end(self, is_open: bool) {
        let Some(shared) = self.acceptor.upgrade() else { return };
        let (mut channel, mut state) = (Some(self.channel), shared.lock());
        state.handshakes -= 1;
        if is_open && !state.is_dropped {
            state.accepted.extend(channel.take());
            state.wake_all(NEWS);
        }
        state.wake(Some(self.listener));
    }
}

impl Listener {
    fn accept(
        &self,
        request: Request,
        options: &AcceptOptions,
        scope: &mut Scope<'_>,
        handshake: impl FnOnce(&ChannelHandle) -> Option<Handshake>,
    ) -> Result<ChannelHandle, Refused<Option<Request>>> {
        let Some(transport) = scope.handle() else {
            return Err(Refused::new(Some(request), cause::DRIVER_ENDED.at(Step::Accept)));
        };
        let open = |context| self.acceptor.accept(request, &options.clone().context(context));
        ChannelHandle::open(scope, transport, open, handshake).map_err(Refused::optional)
    }

    fn request_to_accept(&self) -> Option<Request> {
        let mut state = self.shared.lock();
        let may = state.wants_channel && state.accepted.is_empty();
        if may && state.handshakes < MAX_HANDSHAKES { state.requests.pop_front() } else { None }
    }

    fn fail(&self, failure: Error) {
        let mut state = self.shared.lock();
        state.failure.get_or_insert(failure);
        state.wake_all(NEWS);
    }
}

impl Service for Listener {
    fn handle(&mut self, event: Event, _: &mut Scope<'_>) {
        match event.kind {
            EventKind::Request(request) => {
                let mut state = self.shared.lock();
                state.requests.push_back(request);
                state.wake_all(NEWS);
            }
            EventKind::AcceptorFailed(error) => self.fail(error),
            _ => {}
        }
    }

    fn advance(&mut self, scope: &mut Scope<'_>) -> ControlFlow<(), Time> {
        if self.shared.lock().is_dropped {
            return ControlFlow::Break(());
        }
        while let Some(request) = self.request_to_accept() {
            let accepted = self.accept(request, &AcceptOptions::new(), scope, |channel| {
                self.shared.lock().handshakes += 1;
                let (acceptor, listener) = (Arc::downgrade(&self.shared), self.waker.clone());
                Some(Handshake { channel: channel.clone(), acceptor, listener })
            });
            if let Err(error) = accepted {
                tracing::debug!(%error, "skipping a peer");
            }
        }
        ControlFlow::Continue(Time::NEVER)
    }

    fn stop(&mut self, cause: Error) {
        self.fail(cause);
    }
}

impl TransportHandle {
    /// Listens at `address`. Port 0 picks a free port.
    ///
    /// # Errors
    ///
    /// Those of [`Transport::listen`](crate::Transport::listen).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the port is closed again.
    pub async fn listen(&self, address: &Address) -> Result<AcceptorHandle, SetupError> {
        let (address, transport) = (address.clone(), self.clone());
        let listen = move |scope: &mut Scope<'_>| {
            let local = scope.transport();
            scope.start(|own| {
                let (acceptor, shared) =
                    (local.listen(&address, own.context)?, Shared::new(State::default()));
                let (local_addr, waker) = (acceptor.local_addr(), own.waker.clone());
                let front =
                    Front { id: acceptor.id(), shared: shared.clone(), own, local_addr, transport };
                Ok((Listener { acceptor, shared, waker }, AcceptorHandle(Arc::new(front))))
            })
        };
        self.call(listen).await?
    }
}

impl AcceptorHandle {
    /// The address that it listens at, with the real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr
    }

    /// Accepts whoever connects next, and skips peers whose handshake fails. A slow handshake holds
    /// up no other. To look at a request first, use [`request`](Self::request) instead.
    ///
    /// # Errors
    ///
    /// Only if the acceptor has failed for good, or the transport has stopped.
    ///
    /// # Cancel safety
    ///
    /// No channel is lost if the future is dropped: the next call gets it.
    pub async fn accept_next(&self) -> Result<ChannelHandle, Error> {
        let mut waiter = Waiter::new(NEWS);
        poll_fn(|cx| self.poll_accept(&mut waiter, cx)).await
    }

    /// [`accept_next`](Self::accept_next) for a thread that blocks.
    pub fn blocking_accept_next(&self) -> Result<ChannelHandle, Error> {
        self.0.transport.block_on(self.accept_next())
    }

    /// [`accept_next`](Self::accept_next) as a stream, which ends after an error.
    pub fn incoming(&self) -> Incoming {
        Incoming { acceptor: self.clone(), waiter: Waiter::new(NEWS), has_ended: false }
    }

    fn poll_accept(
        &self,
        waiter: &mut Waiter<State>,
        cx: &Context<'_>,
    ) -> Poll<Result<ChannelHandle, Error>> {
        waiter.poll(&self.0.shared, cx, |state, _| {
            let next = state.accepted.pop_front().map(Ok).or(state.failure.map(Err));
            state.wants_channel = next.is_none();
            match next {
                // Those who still wait must ask again.
                Some(_) => state.wake_all(NEWS),
                None if state.requests.is_empty() => {}
                None => state.wake(Some(self.0.own.waker.clone())),
            }
            next
        })
    }

    /// The next request, to [`accept`](Self::accept) or [`reject`](Self::reject). Dropping it
    /// rejects it. Use either this or [`accept_next`](Self::accept_next) on one acceptor.
    ///
    /// # Errors
    ///
    /// Only if the acceptor has failed for good, or the transport has stopped.
    ///
    /// # Cancel safety
    ///
    /// No request is lost if the future is dropped.
    pub async fn request(&self) -> Result<Request, Error> {
        self.0.shared.until(NEWS, State::next_request).await
    }

    /// Accepts a request, and waits until the channel is open. The context in `options` is not used.
    ///
    /// # Errors
    ///
    /// Those of [`Acceptor::accept`](crate::Acceptor::accept), or the cause for which the
    /// handshake failed.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future rejects the request or closes the channel.
    pub async fn accept(
        &self,
        request: Request,
        options: &AcceptOptions,
    ) -> Result<ChannelHandle, Error> {
        let channel = self.begin_accept(request, options).await?;
        channel.connected(Step::Accept).await.map(|()| channel)
    }

    pub(super) async fn begin_accept(
        &self,
        request: Request,
        options: &AcceptOptions,
    ) -> Result<ChannelHandle, Refused<Option<Request>>> {
        let options = options.clone();
        self.answer(move |listener, scope| listener.accept(request, &options, scope, |_| None))
            .await
    }

    /// Rejects a request, and tells the peer `data`.
    ///
    /// # Errors
    ///
    /// [`TooLong`](crate::ErrorKind::TooLong) if `data` is over the backend's limit. The error has
    /// the request.
    ///
    /// # Cancel safety
    ///
    /// The request is rejected all the same, but perhaps without the data.
    pub async fn reject(
        &self,
        request: Request,
        data: &[u8],
    ) -> Result<(), super::Failed<Request>> {
        let data = data.to_vec();
        self.answer(move |listener, _| {
            listener.acceptor.reject(request, &data).map_err(Refused::optional)
        })
        .await
    }

    async fn answer<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Listener, &mut Scope<'_>) -> Result<R, super::Failed<Request>>
        + Send
        + 'static,
    ) -> Result<R, super::Failed<Request>> {
        let context = self.0.own.context;
        let answered = self.0.transport.call(move |scope| scope.with(context, work)).await;
        let gone = cause::ACCEPTOR_CLOSED.at(Step::Accept);
        answered.and_then(|it| it.ok_or(gone)).map_err(|error| Refused::new(None, error))?
    }
}

/// The stream of [`AcceptorHandle::incoming`]. Taking its next item is cancel safe.
#[derive(Debug)]
#[must_use = "streams do nothing unless they are polled"]
pub struct Incoming {
    acceptor: AcceptorHandle,
    waiter: Waiter<State>,
    has_ended: bool,
}

impl Stream for Incoming {
    type Item = Result<ChannelHandle, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { acceptor, waiter, has_ended: has_ended @ false } = &mut *self else {
            return Poll::Ready(None);
        };
        let next = ready!(acceptor.poll_accept(waiter, cx));
        *has_ended = next.is_err();
        Poll::Ready(Some(next))
    }
}

impl FusedStream for Incoming {
    fn is_terminated(&self) -> bool {
        self.has_ended
    }
}
