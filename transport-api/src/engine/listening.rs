//! Listeners, and the requests that wait for an answer.

use std::net::SocketAddr;

use super::mailbox::Letter;
use super::{Core, unique_id};
use crate::error::cause;
use crate::provider::Provider;
use crate::{
    AcceptOptions, Address, Error, Event, EventKind, HandleId, RawError, Request, SetupError, Step,
};

/// Unanswered requests of one transport. Further ones are rejected at once.
const MAX_PENDING_REQUESTS: usize = 4096;

pub(super) struct Listener {
    id: HandleId,
    context: u64,
    address: SocketAddr,
    listening: bool,
}

pub(super) struct PendingRequest {
    listener: HandleId,
    /// The provider's name for it.
    request: u64,
    peer: SocketAddr,
}

impl<P: Provider> Core<P> {
    pub(super) fn listen(
        &mut self,
        address: &Address,
        context: u64,
    ) -> Result<(HandleId, SocketAddr), SetupError> {
        let id = self.new_id(self.listeners.vacant_key());
        let address = self.provider.listen(id, address)?;
        tracing::debug!(acceptor = ?id, %address, "listening");
        self.listeners.insert(Listener { id, context, address, listening: true });
        self.stir();
        Ok((id, address))
    }

    pub(super) fn stop_listening(&mut self, index: usize) {
        let listener = &mut self.listeners[index];
        if !std::mem::take(&mut listener.listening) {
            return;
        }
        let id = listener.id;
        let unanswered = self.requests.iter().filter(|(_, pending)| pending.listener == id);
        for request in unanswered.map(|(request, _)| *request).collect::<Vec<_>>() {
            let _ = self.reject_pending(request, &[]);
        }
        self.provider.close_listener(id);
        tracing::debug!(acceptor = ?id, "stopped listening");
    }

    pub(super) fn drop_acceptor(&mut self, index: usize) {
        self.stop_listening(index);
        self.listeners.remove(index);
    }

    fn active_listener(&self, id: HandleId) -> Option<&Listener> {
        self.listeners.get(id.index()).filter(|listener| listener.id == id && listener.listening)
    }

    pub(super) fn on_request(
        &mut self,
        listener: HandleId,
        request: u64,
        peer: SocketAddr,
        data: Vec<u8>,
    ) {
        let context = self.active_listener(listener).map(|listener| listener.context);
        let Some(context) = context.filter(|_| self.requests.len() < MAX_PENDING_REQUESTS) else {
            tracing::warn!(%peer, "too many unanswered requests; rejecting");
            let _ = self.provider.reject(request, &[]);
            return;
        };
        tracing::debug!(acceptor = ?listener, %peer, "request");
        let id = unique_id();
        self.requests.insert(id, PendingRequest { listener, request, peer });
        let post = self.mailbox.sender();
        let request =
            Request::new(id, peer, data).on_drop(move || post(Letter::RequestDropped(id)));
        self.events.push(Event::new(listener, context, EventKind::Request(request)));
    }

    pub(super) fn on_listener_error(&mut self, id: HandleId, raw: RawError) {
        let Some(&Listener { context, address, .. }) = self.active_listener(id) else { return };
        let error = self.dialect.decode_control(Step::Listen, raw, &[]).with_peer(address);
        tracing::info!(acceptor = ?id, %error, "acceptor failed");
        self.stop_listening(id.index());
        self.events.push(Event::new(id, context, EventKind::AcceptorFailed(error)));
    }

    /// The provider's name for a request, if `listener` may answer it with `data`.
    fn check_answer(
        &self,
        listener: HandleId,
        request: &Request,
        data: &[u8],
        step: Step,
    ) -> Result<u64, Error> {
        self.check_connect_data(data, step)?;
        match self.requests.get(&request.id()).filter(|pending| pending.listener == listener) {
            Some(pending) => Ok(pending.request),
            None if self.active_listener(listener).is_none() => {
                Err(cause::ACCEPTOR_CLOSED.at(step))
            }
            None => Err(cause::REQUEST_GONE.at(step)),
        }
    }

    pub(super) fn accept(
        &mut self,
        listener: HandleId,
        request: &Request,
        options: &AcceptOptions,
    ) -> Result<HandleId, Error> {
        let name = self.check_answer(listener, request, &options.data, Step::Accept)?;
        let peer = Some(request.peer());
        let id = self.add_channel(options.context, peer, options.timeout, Step::Accept)?;
        self.requests.remove(&request.id());
        self.channels[id.index()].peer_data = request.data().to_vec();
        match self.provider.accept(name, id, &options.data) {
            Ok(()) => self.channels[id.index()].has_endpoint = true,
            Err(raw) => {
                let error = self.dialect.decode_control(Step::Accept, raw, &[]);
                self.tear_down(id.index(), Err(error));
            }
        }
        Ok(id)
    }

    pub(super) fn reject(
        &mut self,
        listener: HandleId,
        request: &Request,
        data: &[u8],
    ) -> Result<(), Error> {
        self.check_answer(listener, request, data, Step::Reject)?;
        self.reject_pending(request.id(), data)
    }

    /// Does nothing if the request was answered already.
    pub(super) fn reject_pending(&mut self, id: u64, data: &[u8]) -> Result<(), Error> {
        let Some(pending) = self.requests.remove(&id) else { return Ok(()) };
        tracing::debug!(acceptor = ?pending.listener, peer = %pending.peer, "rejecting");
        let rejected = self.provider.reject(pending.request, data);
        rejected.map_err(|raw| self.dialect.decode_control(Step::Reject, raw, &[]))
    }
}
