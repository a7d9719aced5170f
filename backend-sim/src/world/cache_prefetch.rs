//! Asks the cache for what is about to be used. With hundreds of nodes every endpoint is cold, and
//! waiting for each in turn would triple the cost of a message. Nothing here changes any outcome.

use super::World;
use super::packet::{Body, Payload};
use super::state::EndpointId;
use crate::dma::prefetch;

/// How far ahead each level of pointers is followed.
const FAR: usize = 8;
const NEXT: usize = 3;

impl World {
    #[inline]
    pub(super) fn prefetch_arrivals(&self) {
        self.event_queue
            .upcoming(FAR)
            .into_iter()
            .for_each(|id| self.endpoints.prefetch_endpoint(id));
    }

    #[inline]
    pub(super) fn prefetch_streams(&self, process: usize) {
        let ahead = |distance| self.processes[process].readable.get(distance).copied();
        ahead(FAR).into_iter().for_each(|id| self.endpoints.prefetch_endpoint(id));
        ahead(NEXT).into_iter().for_each(|id| self.prefetch_bytes(id));
    }

    /// Applications mostly go through their channels in order.
    #[inline]
    pub(super) fn prefetch_channels_after(&self, process: usize, index: usize) {
        let ahead = self.processes[process].channels.get(index + NEXT).copied().flatten();
        ahead.into_iter().for_each(|id| self.endpoints.prefetch_endpoint(id));
    }

    fn prefetch_bytes(&self, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get(id) else { return };
        match endpoint.inbox.front() {
            Some(Body::Message(Payload::Copied(bytes), _)) => prefetch(bytes.as_ptr(), 64),
            Some(Body::Message(Payload::Lent(spans), _)) => spans.prefetch(),
            _ => return,
        }
        endpoint
            .receives
            .front()
            .and_then(|receive| receive.space)
            .iter()
            .for_each(|s| s.prefetch());
    }
}
