//! A link as a stream of bytes.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use evfab_api::handle::ChannelHandle;
use evfab_api::handle::service::Waiter;

use super::LinkHandle;
use super::link_service::{Inbox, NEWS};
use super::outbox::{ROOM, State, Wish};
use super::sender::Flush;
use crate::Error;
use crate::link::{LinkOptions, PREFIX, SendError};

/// A link that reads and writes bytes as a TCP socket does, for codecs and the like. It has the
/// `AsyncRead` and `AsyncWrite` of the `futures` crates, and with the feature `tokio` those of tokio.
///
/// Writing copies into the link's batches, which go out at a flush or after `flush_after`. Shutting
/// down ends only this direction: the peer reads to the end, and may go on writing. A link that
/// fails is an error and never looks like the end. Reads and writes are cancel safe.
///
/// Dropping it shuts it down in the background. If it has unread bytes, if its thread panics, or if
/// the peer returns no credit for the liveness time, the peer gets an error in the place of the end.
///
/// On the wire it is a plain link, whose messages are read one after the other.
#[derive(Debug)]
pub struct ByteStream {
    link: LinkHandle,
    unread: Bytes,
    reader: Waiter<Inbox>,
    writer: Waiter<State>,
    flush: Flush,
}

impl ByteStream {
    /// Like [`LinkHandle::open`], also in its errors and its cancel safety. The link needs batch
    /// buffers, and a message size of at least 5 bytes.
    pub async fn open(channel: ChannelHandle, options: &LinkOptions) -> Result<Self, Error> {
        if options.batch_buffers == 0 || options.message_size <= PREFIX {
            let needs = "a byte stream needs batch buffers, and a message size of at least 5 bytes";
            return Err(Error::Config(needs.into()));
        }
        let link = LinkHandle::open_as(channel, options, true).await?;
        let (reader, writer) = (Waiter::new(NEWS), Waiter::new(ROOM));
        Ok(Self { link, unread: Bytes::new(), reader, writer, flush: None })
    }

    /// Shuts down, and waits until the peer has too and all bytes have arrived, in both directions.
    /// Call it before the process ends, as no kernel sends them afterwards.
    ///
    /// # Errors
    ///
    /// - `InvalidData` if the peer has written bytes that you have not read. Read them, and call it
    ///   again.
    /// - The cause for which the link failed. Some bytes may not have arrived.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the stream is shut down.
    pub async fn finish(&mut self) -> io::Result<()> {
        self.link.outbox.wish(Wish::Finish);
        if !poll_fn(|cx| self.poll_unread(cx).map_ok(<[u8]>::is_empty)).await? {
            let unread = "the peer has written bytes that were not read";
            return Err(io::Error::new(io::ErrorKind::InvalidData, unread));
        }
        Ok(self.link.closed().await?)
    }

    /// Lends the next bytes, or none at the end.
    fn poll_unread(&mut self, cx: &Context<'_>) -> Poll<io::Result<&[u8]>> {
        while self.unread.is_empty() {
            let next = ready!(self.reader.poll(&self.link.inbox, cx, |inbox, _| inbox.next()));
            let Some(message) = next? else { break };
            self.unread = message.into_bytes();
            self.consume_unread(0);
        }
        Poll::Ready(Ok(&self.unread))
    }

    fn consume_unread(&mut self, count: usize) {
        self.unread.advance(count.min(self.unread.len()));
        if self.unread.is_empty() {
            // Even empty, it would hold the credit.
            self.unread = Bytes::new();
        }
    }

    /// Gives `copy` at most `room` of the next bytes, and returns how many.
    fn poll_read_with(
        &mut self,
        cx: &Context<'_>,
        room: usize,
        copy: impl FnOnce(&[u8]),
    ) -> Poll<io::Result<usize>> {
        if room == 0 {
            return Poll::Ready(Ok(0));
        }
        let unread = ready!(self.poll_unread(cx))?;
        let len = unread.len().min(room);
        copy(&unread[..len]);
        self.consume_unread(len);
        Poll::Ready(Ok(len))
    }

    fn poll_shutdown_link(&mut self, cx: &Context<'_>) -> Poll<io::Result<()>> {
        self.link.outbox.wish(Wish::Finish);
        self.link.poll_flush(&mut self.flush, cx).map_err(Into::into)
    }
}

impl Drop for ByteStream {
    fn drop(&mut self) {
        let mut inbox = self.link.inbox.lock();
        inbox.has_unread = !self.unread.is_empty();
        inbox.finishes_when_gone = !std::thread::panicking();
    }
}

impl futures_io::AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_read_with(cx, out.len(), |bytes| out[..bytes.len()].copy_from_slice(bytes))
    }
}

impl futures_io::AsyncBufRead for ByteStream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        self.get_mut().poll_unread(cx)
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        self.consume_unread(count);
    }
}

impl futures_io::AsyncWrite for ByteStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if bytes.is_empty() {
            return Poll::Ready(Ok(0));
        }
        let Self { link, writer, flush, .. } = &mut *self;
        *flush = None;
        link.poll_push(writer, cx, bytes, 1).map_err(SendError::into)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { link, flush, .. } = &mut *self;
        link.poll_flush(flush, cx).map_err(Into::into)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_shutdown_link(cx)
    }
}

#[cfg(feature = "tokio")]
impl tokio::io::AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut tokio::io::ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_read_with(cx, out.remaining(), |bytes| out.put_slice(bytes)).map_ok(drop)
    }
}

#[cfg(feature = "tokio")]
impl tokio::io::AsyncBufRead for ByteStream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        self.get_mut().poll_unread(cx)
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        self.consume_unread(count);
    }
}

#[cfg(feature = "tokio")]
impl tokio::io::AsyncWrite for ByteStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        futures_io::AsyncWrite::poll_write(self, cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        futures_io::AsyncWrite::poll_flush(self, cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_shutdown_link(cx)
    }
}
