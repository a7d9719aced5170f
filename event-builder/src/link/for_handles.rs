//! What [`handle`](crate::handle) needs of a link, as it queues and batches on other threads.

use evfab_api::{Channel, Error, ErrorKind, Parts, Pool, Refused, Step};

use super::frame::Kind;
use super::{Link, LinkError, LinkOptions, LinkState, OwnFinish, PeerFinish, SendError};

impl<C: Channel> Link<C> {
    pub(crate) fn options(&self) -> &LinkOptions {
        &self.memory.options
    }

    pub(crate) fn batches(&self) -> Option<&Pool> {
        self.memory.batches.as_ref()
    }

    /// `None` until the peer's hello has come.
    pub(crate) fn peer_message_size(&self) -> Option<usize> {
        self.peer_terms.map(|terms| terms.message_size as usize)
    }

    pub(crate) fn has_peer_finished(&self) -> bool {
        self.peer_finish != PeerFinish::None
    }

    /// Sends a message with its tag, or without one a batch. The caller has checked its length.
    pub(crate) fn send_whole(
        &mut self,
        parts: Parts,
        tag: Option<u64>,
    ) -> Result<(), Refused<Parts, SendError>> {
        if self.state() != LinkState::Open {
            return Err(Refused::new(parts, SendError::Stalled));
        }
        self.send_frame(tag.map_or(Kind::Batch, |_| Kind::Message), parts, tag.unwrap_or(0))
    }

    pub(crate) fn fail(&mut self, error: Error) {
        if self.outcome.is_none() {
            self.end(LinkError::Channel(error));
        }
    }

    pub(crate) fn abort(&mut self) {
        self.fail(Error::new(ErrorKind::Aborted, Step::Connected).with_peer(self.channel.peer()));
    }

    /// Delivers what was sent, and closes the channel with no finish. The peer's end fails.
    pub(crate) fn close_unconfirmed(&mut self) {
        if std::mem::replace(&mut self.own_finish, OwnFinish::Closing) != OwnFinish::Closing {
            self.channel.close(self.memory.options.liveness);
        }
    }
}
