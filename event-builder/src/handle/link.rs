//! A link of messages, for any thread.

use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use evfab_api::handle::ChannelHandle;
use evfab_api::handle::service::{Shared, Waiter};
use futures_core::{FusedStream, Stream};

use super::link_service::{Inbox, LinkService, NEWS};
use super::outbox::Wish;
use super::owner::Owner;
use super::{LinkSender, Message};
use crate::Error;
use crate::link::{Link, LinkError, LinkMemory, LinkOptions};

/// A [link](crate::link) that any thread can use. Clones share it. It derefs to its [`LinkSender`].
///
/// Dropping the last clone still delivers what was accepted, as long as the peer returns a
/// credit in every liveness time. The peer then gets an error, as only [`finish`](Self::finish)
/// says that nothing is missing.
///
/// # Examples
///
/// ```
/// # evfab_test_support::examples::with_handles(async |net, channel, peer, pool| {
/// use evfab::event_builder::handle::LinkHandle;
/// use evfab::event_builder::link::LinkOptions;
///
/// let options = LinkOptions::new();
/// let opening = (LinkHandle::open(channel, &options), LinkHandle::open(peer, &options));
/// let (readout, builder) = evfab::aio::try_join(opening.0, opening.1).await?;
///
/// readout.push(b"event 1").await?;
/// readout.finish().await?;
/// assert_eq!(builder.receive().await?.as_deref(), Some(&b"event 1"[..]));
/// assert_eq!(builder.receive().await?, None);
/// # Ok(()) });
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("LinkHandle")]
pub struct LinkHandle {
    sender: LinkSender,
    pub(super) inbox: Arc<Shared<Inbox>>,
    /// Dropped after the sender, so that a link that goes as a whole is never one of senders alone.
    _readers: Arc<Owner>,
}

impl LinkHandle {
    /// Makes a link of a channel that has carried nothing, registers its memory, and waits for the
    /// peer to open its end. Clones of the channel refuse work from then on.
    ///
    /// # Errors
    ///
    /// - [`Error::Config`] if the transport cannot carry a link with these options.
    /// - [`Error::Transport`] if the memory cannot be had, or the channel has ended or was used.
    /// - [`Error::Link`] if the peer does not open a link within the liveness time.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future ends the channel.
    pub async fn open(channel: ChannelHandle, options: &LinkOptions) -> Result<Self, Error> {
        Self::open_as(channel, options, false).await
    }

    pub(super) async fn open_as(
        channel: ChannelHandle,
        options: &LinkOptions,
        half_closes: bool,
    ) -> Result<Self, Error> {
        let (options, transport) = (options.holding_finish(), channel.transport().clone());
        let started = channel.hand_over(move |channel, scope| {
            let local = scope.transport();
            scope.start(|own| {
                let memory = LinkMemory::new(local, &options)?.waking(own.waker.clone());
                channel.set_context(own.context);
                let (owner, is_gone) = Owner::new(transport.clone(), own.waker.clone());
                let (readers, are_readers_gone) = Owner::new(transport, own.waker.clone());
                let (link, inbox) =
                    (Link::new(channel, &memory, local.now()), Shared::new(Inbox::default()));
                let handle = (owner, readers, inbox.clone());
                let service = LinkService {
                    link,
                    inbox,
                    pump: None,
                    waker: own.waker,
                    is_gone,
                    are_readers_gone,
                    half_closes,
                };
                Ok::<_, Error>((service, handle))
            })
        });
        let (owner, _readers, inbox) = started.await??;
        let opened = inbox.until(NEWS, |inbox| {
            inbox.outbox.clone().map(Ok).or_else(|| inbox.end?.err().map(Err))
        });
        let sender = LinkSender { outbox: opened.await?, owner, is_of_mesh: false };
        Ok(Self { sender, inbox, _readers })
    }

    /// Waits for the next message. `None` means that the peer has finished, and that you have had
    /// all that it sent. Each message goes to one caller.
    ///
    /// # Errors
    ///
    /// After the last message that arrived, the cause for which the link failed.
    ///
    /// # Cancel safety
    ///
    /// No message is lost if the future is dropped.
    pub async fn receive(&self) -> Result<Option<Message>, LinkError> {
        self.inbox.until(NEWS, |inbox| inbox.next()).await
    }

    /// [`receive`](Self::receive) for a thread that blocks.
    pub fn blocking_receive(&self) -> Result<Option<Message>, LinkError> {
        self.owner.transport.block_on(self.receive())
    }

    /// [`receive`](Self::receive) as a stream, which ends at the peer's finish or after an error.
    pub fn messages(&self) -> LinkStream {
        LinkStream { link: self.clone(), waiter: Waiter::new(NEWS), has_ended: false }
    }

    /// Its sending side, for those who need no more.
    pub fn sender(&self) -> LinkSender {
        self.sender.clone()
    }

    /// Takes no more messages, and waits until all have arrived, in both directions. The peer's end
    /// sends what it has accepted, and finishes by itself. Those messages need credit, so go on
    /// receiving meanwhile if the peer may still have many.
    ///
    /// A message has arrived once `receive` can give it. To know that the peer's application has
    /// dealt with it, have that answer.
    ///
    /// # Errors
    ///
    /// The cause for which the link failed. Some messages may not have arrived.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the finish goes on without the future.
    pub async fn finish(&self) -> Result<(), LinkError> {
        self.outbox.wish(Wish::Finish);
        self.closed().await
    }

    /// [`finish`](Self::finish) for a thread that blocks.
    pub fn blocking_finish(&self) -> Result<(), LinkError> {
        self.owner.transport.block_on(self.finish())
    }

    /// Ends the link at once. What is in flight may be lost.
    pub fn abort(&self) {
        self.outbox.wish(Wish::Abort);
    }
}

impl Deref for LinkHandle {
    type Target = LinkSender;

    fn deref(&self) -> &LinkSender {
        &self.sender
    }
}

/// The stream of [`LinkHandle::messages`]. Taking its next item is cancel safe.
#[derive(Debug)]
#[must_use = "streams do nothing unless they are polled"]
pub struct LinkStream {
    link: LinkHandle,
    waiter: Waiter<Inbox>,
    has_ended: bool,
}

impl Stream for LinkStream {
    type Item = Result<Message, LinkError>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { link, waiter, has_ended: has_ended @ false } = &mut *self else {
            return Poll::Ready(None);
        };
        let next = ready!(waiter.poll(&link.inbox, cx, |inbox, _| inbox.next())).transpose();
        *has_ended = !matches!(next, Some(Ok(_)));
        Poll::Ready(next)
    }
}

impl FusedStream for LinkStream {
    fn is_terminated(&self) -> bool {
        self.has_ended
    }
}
