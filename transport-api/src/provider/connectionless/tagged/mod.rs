//! Large messages as tagged ones, which the fabric moves from the sender's buffer to the receiver's.
//!
//! Only closing an endpoint is sure to take a buffer back from the fabric, and one channel's end must
//! not disturb the others. So tagged messages have a second endpoint, which may close at any time. A
//! send keeps its buffer until the receiver has confirmed it, and otherwise goes again in frames.
//!
//! `flow::outgoing` and `flow::incoming` have each channel's state. The files here act on it.

#[allow(unsafe_code)]
mod endpoint;
mod posting;
mod taking_back;

pub(super) use self::endpoint::Tagged;
use super::{Connectionless, Fabric};

impl<F: Fabric> Connectionless<F> {
    /// Does what a channel's tagged messages call for, and returns whether it posted a send.
    #[inline(never)]
    pub(super) fn advance_tagged(&mut self, index: usize) -> bool {
        let assignment = self.channels.get(index).and_then(|channel| channel.assignment.as_ref());
        let Some(endpoint) = assignment.map(|it| it.endpoint()) else { return false };
        let posted = self.advance_sends(index, endpoint);
        self.advance_receives(index, endpoint);
        posted
    }

    /// Reads an endpoint's tagged completions once, and returns whether there were any.
    pub(super) fn read_tagged(&mut self, endpoint: usize) -> bool {
        let tagged = self.endpoints.get(endpoint).and_then(|it| it.tagged.as_mut());
        match tagged.map(|tagged| tagged.read(&mut self.channels)) {
            None => false,
            Some(Ok(found)) => found,
            Some(Err(raw)) => {
                self.close_tagged(endpoint);
                tracing::info!(%raw, "a tagged message has failed, and goes again in frames");
                true
            }
        }
    }
}
