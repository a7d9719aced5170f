//! Listening, and answering requests.

use std::net::SocketAddr;

use super::Core;
use crate::provider::Provider;
use crate::{AcceptOptions, Address, Error, HandleId, Request, SetupError, Step};

impl<P: Provider> Core<P> {
    pub(super) fn listen(
        &mut self,
        address: &Address,
        context: u64,
    ) -> Result<(HandleId, SocketAddr), SetupError> {
        let listening =
            self.listeners.listen(&mut self.provider, &mut self.channels, address, context)?;
        self.schedule.wake_if_armed();
        Ok(listening)
    }

    pub(super) fn on_request(
        &mut self,
        listener: HandleId,
        request: u64,
        peer: SocketAddr,
        data: Vec<u8>,
    ) {
        let Some(event) = self.listeners.on_request(&self.mailbox, listener, request, peer, data)
        else {
            tracing::warn!(%peer, "too many unanswered requests; rejecting");
            let _ = self.provider.reject(request, &[]);
            return;
        };
        self.events.push(event);
    }

    pub(super) fn accept(
        &mut self,
        listener: HandleId,
        request: &Request,
        options: &AcceptOptions,
    ) -> Result<HandleId, Error> {
        self.properties.check_connect_data(&options.data, Step::Accept)?;
        let name = self.listeners.pending(listener, request, Step::Accept)?;
        let id =
            self.add_channel(options.context, Some(request.peer()), options.timeout, Step::Accept)?;
        self.listeners.on_accepted(request);
        self.channels[id.index()].peer_data = request.data().to_vec();
        match self.provider.accept(name, id, &options.data) {
            Ok(()) => self.channels[id.index()].has_endpoint = true,
            Err(raw) => {
                let error = self.properties.dialect.decode_control(Step::Accept, raw, &[]);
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
        self.properties.check_connect_data(data, Step::Reject)?;
        self.listeners.pending(listener, request, Step::Reject)?;
        self.listeners.reject(&mut self.provider, request.id(), data)
    }
}
