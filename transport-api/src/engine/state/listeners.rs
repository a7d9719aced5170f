//! Listeners, and the requests that wait for an answer.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use slab::Slab;

use super::channels::Channels;
use super::mailbox::{Dropped, Mailbox};
use super::properties::unique_id;
use crate::error::cause;
use crate::provider::Provider;
use crate::{Address, Error, Event, EventKind, HandleId, RawError, Request, SetupError, Step};

/// Unanswered requests of one transport. Further ones are rejected at once.
const MAX_PENDING_REQUESTS: usize = 4096;

struct Listener {
    id: HandleId,
    context: u64,
    address: SocketAddr,
    listening: bool,
}

struct PendingRequest {
    listener: HandleId,
    /// The provider's name for it.
    request: u64,
    peer: SocketAddr,
}

#[derive(Default)]
pub(crate) struct Listeners {
    all: Slab<Listener>,
    requests: BTreeMap<u64, PendingRequest>,
}

impl Listeners {
    pub(crate) fn listen(
        &mut self,
        provider: &mut impl Provider,
        channels: &mut Channels,
        address: &Address,
        context: u64,
    ) -> Result<(HandleId, SocketAddr), SetupError> {
        let id = channels.new_id(self.all.vacant_key());
        let address = provider.listen(id, address)?;
        tracing::debug!(acceptor = ?id, %address, "listening");
        self.all.insert(Listener { id, context, address, listening: true });
        Ok((id, address))
    }

    fn stop(&mut self, provider: &mut impl Provider, index: usize) {
        let listener = &mut self.all[index];
        if !std::mem::take(&mut listener.listening) {
            return;
        }
        let id = listener.id;
        let unanswered = self.requests.iter().filter(|(_, pending)| pending.listener == id);
        for request in unanswered.map(|(request, _)| *request).collect::<Vec<_>>() {
            let _ = self.reject(provider, request, &[]);
        }
        provider.close_listener(id);
        tracing::debug!(acceptor = ?id, "stopped listening");
    }

    pub(crate) fn stop_all(&mut self, provider: &mut impl Provider) {
        for index in self.all.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            self.stop(provider, index);
        }
    }

    pub(crate) fn remove(&mut self, provider: &mut impl Provider, id: HandleId) {
        self.stop(provider, id.index());
        self.all.remove(id.index());
    }

    fn active(&self, id: HandleId) -> Option<&Listener> {
        self.all.get(id.index()).filter(|listener| listener.id == id && listener.listening)
    }

    /// The event that hands a request to the user. With none, the caller must reject it.
    pub(crate) fn on_request(
        &mut self,
        mailbox: &Arc<Mailbox>,
        listener: HandleId,
        request: u64,
        peer: SocketAddr,
        data: Vec<u8>,
    ) -> Option<Event> {
        let context =
            self.active(listener).filter(|_| self.requests.len() < MAX_PENDING_REQUESTS)?.context;
        tracing::debug!(acceptor = ?listener, %peer, "request");
        let (id, post) = (unique_id(), mailbox.sender());
        self.requests.insert(id, PendingRequest { listener, request, peer });
        let request = Request::new(id, peer, data).on_drop(move || post(Dropped::Request(id)));
        Some(Event::new(listener, context, EventKind::Request(request)))
    }

    pub(crate) fn on_error(
        &mut self,
        provider: &mut impl Provider,
        id: HandleId,
        raw: RawError,
    ) -> Option<Event> {
        let &Listener { context, address, .. } = self.active(id)?;
        let error = provider.dialect().decode_control(Step::Listen, raw, &[]).with_peer(address);
        tracing::info!(acceptor = ?id, %error, "acceptor failed");
        self.stop(provider, id.index());
        Some(Event::new(id, context, EventKind::AcceptorFailed(error)))
    }

    /// The provider's name for a request, if `listener` may answer it.
    pub(crate) fn pending(
        &self,
        listener: HandleId,
        request: &Request,
        step: Step,
    ) -> Result<u64, Error> {
        match self.requests.get(&request.id()).filter(|pending| pending.listener == listener) {
            Some(pending) => Ok(pending.request),
            None if self.active(listener).is_none() => Err(cause::ACCEPTOR_CLOSED.at(step)),
            None => Err(cause::REQUEST_GONE.at(step)),
        }
    }

    pub(crate) fn on_accepted(&mut self, request: &Request) {
        self.requests.remove(&request.id());
    }

    /// Does nothing if the request was answered already.
    pub(crate) fn reject(
        &mut self,
        provider: &mut impl Provider,
        id: u64,
        data: &[u8],
    ) -> Result<(), Error> {
        let Some(pending) = self.requests.remove(&id) else { return Ok(()) };
        tracing::debug!(acceptor = ?pending.listener, peer = %pending.peer, "rejecting");
        let rejected = provider.reject(pending.request, data);
        rejected.map_err(|raw| provider.dialect().decode_control(Step::Reject, raw, &[]))
    }
}
