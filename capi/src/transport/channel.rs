//! Messages and RMA on a channel, and its end.

use std::cell::RefCell;
use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::rc::Rc;

use evfab_api::{Parts, ReceivePool, Refused};

use super::backend::Posting;
use super::buffer::{evfab_buffer, evfab_pool};
use super::event::Pending;
use super::region::{evfab_part, evfab_region, evfab_remote_handle};
use crate::boundary::{self, Lent, Thread, duration, guard, need, value};
use crate::error::{Result, evfab_status};

/// Reliable, ordered messages and RMA to one peer. No call on it blocks.
///
/// An operation that is accepted takes its buffer, and ends in exactly one event, which gives the buffer
/// back with the token. After an error the buffer is still yours, and nothing was posted.
#[derive(derive_more::Debug)]
#[debug("{:?}", self.channel)]
pub struct evfab_channel {
    thread: Thread,
    pub(super) channel: Box<dyn Posting>,
    pending: Rc<Pending>,
    peer: Lent,
    peer_data: RefCell<Vec<u8>>,
}

impl evfab_channel {
    pub(super) fn new(channel: Box<dyn Posting>, pending: Rc<Pending>) -> Self {
        let (peer, peer_data) = Default::default();
        Self { thread: Thread::current(), channel, pending, peer, peer_data }
    }

    pub(super) fn here(channel: Option<&Self>) -> Result<&Self> {
        need(channel, "channel").and_then(|it| it.thread.check().map(|()| it))
    }
}

#[cold]
#[inline(never)]
extern "C" fn refuse(
    channel: Option<&evfab_channel>,
    buffer: Option<&evfab_buffer>,
) -> evfab_status {
    guard(|| evfab_channel::here(channel).and(need(buffer, "buffer")).map(drop))
}

/// Sends the first `len` bytes of the buffer as one message. An EVFAB_EVENT_SENT follows.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_send(
    channel: Option<&evfab_channel>,
    buffer: Option<&evfab_buffer>,
    len: usize,
    token: u64,
) -> evfab_status {
    match (channel, buffer) {
        (Some(it), Some(buffer)) if it.thread == Thread::current() => {
            (*it.channel).send_entry(buffer, len, token)
        }
        _ => refuse(channel, buffer),
    }
}

/// Offers the whole buffer for one message, also before the channel is connected. An EVFAB_EVENT_RECEIVED
/// follows. A message waits until a receive is posted, and one that is too long for it ends the channel.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_receive(
    channel: Option<&evfab_channel>,
    buffer: Option<&evfab_buffer>,
    token: u64,
) -> evfab_status {
    match (channel, buffer) {
        (Some(it), Some(buffer)) if it.thread == Thread::current() => {
            (*it.channel).receive_entry(buffer, token)
        }
        _ => refuse(channel, buffer),
    }
}

/// Has the transport keep receives posted from `pool`. Up to `channels` channels share it, so give them all
/// the same number; it needs a buffer for each. Messages have token 0. Release their buffers soon.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_receive_from(
    channel: Option<&evfab_channel>,
    pool: Option<&evfab_pool>,
    channels: usize,
) -> evfab_status {
    guard(|| {
        let channel = evfab_channel::here(channel)?;
        Ok(channel
            .channel
            .receive_from(&ReceivePool::new(need(pool, "pool")?.0.clone(), channels)?)?)
    })
}

/// # Safety
///
/// The header's terms.
unsafe fn post_parts(
    channel: Option<&evfab_channel>,
    parts: *const evfab_part,
    count: usize,
    post: impl FnOnce(&dyn Posting, Parts) -> Result<(), Refused<Parts>>,
) -> Result<()> {
    let channel = evfab_channel::here(channel)?;
    // SAFETY: the caller's promise.
    post(&*channel.channel, unsafe { evfab_part::take(parts, count) }?).map_err(evfab_part::keep)
}

/// Sends up to 4 parts as one message, without a copy. An EVFAB_EVENT_SENT follows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_send_parts(
    channel: Option<&evfab_channel>,
    parts: *const evfab_part,
    count: usize,
    token: u64,
) -> evfab_status {
    // SAFETY: the header's terms.
    guard(|| unsafe { post_parts(channel, parts, count, |it, parts| it.send_parts(parts, token)) })
}

/// Offers up to 4 parts for one message, which fills them in order. A buffer among them offers all its
/// bytes, whatever its `len`. An EVFAB_EVENT_RECEIVED follows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_receive_parts(
    channel: Option<&evfab_channel>,
    parts: *const evfab_part,
    count: usize,
    token: u64,
) -> evfab_status {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        post_parts(channel, parts, count, |it, parts| it.receive_parts(parts, token))
    })
}

/// Writes the parts to the peer's memory, at `offset` from the first byte of `target`. An EVFAB_EVENT_WRITTEN
/// follows. Unless `notification` is NULL, the peer gets an EVFAB_EVENT_NOTIFIED with it once the data is
/// there; on verbs and on the default simulator, only while its channel has a receive posted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_write(
    channel: Option<&evfab_channel>,
    parts: *const evfab_part,
    count: usize,
    target: Option<&evfab_remote_handle>,
    offset: u64,
    notification: Option<&u32>,
    token: u64,
) -> evfab_status {
    guard(|| {
        let target = need(target, "target")?.read();
        let write = |it: &dyn Posting, parts| {
            it.write(parts, &target, offset, notification.copied(), token)
        };
        // SAFETY: the header's terms.
        unsafe { post_parts(channel, parts, count, write) }
    })
}

/// Fills the parts from the peer's memory, at `offset` from the first byte of `source`. An EVFAB_EVENT_READ follows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_read(
    channel: Option<&evfab_channel>,
    parts: *const evfab_part,
    count: usize,
    source: Option<&evfab_remote_handle>,
    offset: u64,
    token: u64,
) -> evfab_status {
    guard(|| {
        let source = need(source, "source")?.read();
        // SAFETY: the header's terms.
        unsafe {
            post_parts(channel, parts, count, |it, parts| it.read(parts, &source, offset, token))
        }
    })
}

/// What this channel's peer needs to read or write `region`. The channel must be connected. Prefer it to
/// evfab_region_handle, as each adapter of a host has its own keys.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_handle_for_peer(
    channel: Option<&evfab_channel>,
    region: Option<&evfab_region>,
    out: Option<&mut MaybeUninit<evfab_remote_handle>>,
) -> evfab_status {
    boundary::write(out, || {
        Ok(evfab_channel::here(channel)?
            .channel
            .handle_for_peer(&need(region, "region")?.region)?
            .into())
    })
}

/// Delivers what was accepted, and then closes. The EVFAB_EVENT_CLOSED says whether that was done within
/// `timeout_ns`. Receives that are posted can still be filled, and messages beyond those are dropped.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_close(channel: Option<&evfab_channel>, timeout_ns: u64) -> evfab_status {
    guard(|| evfab_channel::here(channel).map(|it| it.channel.close(duration(timeout_ns))))
}

/// Closes at once. What is in flight may be lost.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_abort(channel: Option<&evfab_channel>) -> evfab_status {
    guard(|| evfab_channel::here(channel).map(|it| it.channel.abort()))
}

/// Aborts the channel, unless it is closing or has ended. Its remaining events still come, with their
/// buffers and its context, so keep what that points to until its EVFAB_EVENT_CLOSED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_channel_free(channel: *mut evfab_channel) -> evfab_status {
    // SAFETY: the header's terms.
    unsafe { boundary::free_if(channel, |channel| channel.thread.check()) }
}

/// Changes the context of the events that you have not polled yet.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_set_context(channel: Option<&evfab_channel>, context: u64) -> evfab_status {
    guard(|| {
        let evfab_channel { channel, pending, .. } = evfab_channel::here(channel)?;
        channel.set_context(context);
        pending.set_context(channel.id(), context);
        Ok(())
    })
}

/// The peer's address, or "" while its name is unresolved. It lasts until the next call of this on the channel.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_channel_peer(channel: Option<&evfab_channel>) -> *const c_char {
    let lend = |it: &evfab_channel| {
        it.peer.lend(it.channel.peer().map(|peer| peer.to_string()).unwrap_or_default())
    };
    value(|| evfab_channel::here(channel).map(lend))
}

/// The peer's connect, accept or reject data, with its bytes in `len`. It lasts until the next call of this
/// on the channel.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_channel_peer_data(
    channel: Option<&evfab_channel>,
    len: Option<&mut MaybeUninit<usize>>,
) -> *const c_void {
    value(|| {
        let (len, channel) = (need(len, "len")?.write(0), evfab_channel::here(channel)?);
        let data = &mut *channel.peer_data.borrow_mut();
        *data = channel.channel.peer_data();
        *len = data.len();
        Ok(data.as_ptr().cast())
    })
}
