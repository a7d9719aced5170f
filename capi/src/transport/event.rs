//! Events, as C gets them.

use std::cell::RefCell;
use std::ffi::c_int;

use evfab_api::{
    Buffer, Completion, Error, Event, EventKind, HandleId, Part, Parts, Queue, Transport,
};

use super::buffer::evfab_buffer;
use super::connecting::evfab_request;
use crate::boundary::give;
use crate::error::{evfab_error, evfab_status};

/// What an event reports. Later releases may add kinds, but only for calls that they add.
pub type evfab_event_kind = u32;

/// A send has ended. Success means that its memory is free again, and not that the peer has the message.
pub const EVFAB_EVENT_SENT: evfab_event_kind = 1;
/// A receive has ended. On success its memory holds one message of `len` bytes.
pub const EVFAB_EVENT_RECEIVED: evfab_event_kind = 2;
/// A write has ended. On success the data is in the peer's memory.
pub const EVFAB_EVENT_WRITTEN: evfab_event_kind = 3;
/// A read has ended. On success its parts hold the data.
pub const EVFAB_EVENT_READ: evfab_event_kind = 4;
/// A peer's write is in this transport's memory. `token` is its notification, and `context` is 0.
pub const EVFAB_EVENT_NOTIFIED: evfab_event_kind = 5;
/// A queue that refused an operation has room again. `token` is 0 for sends and RMA, and 1 for receives.
pub const EVFAB_EVENT_ROOM: evfab_event_kind = 6;
/// A peer asks the acceptor for a channel, with `request`.
pub const EVFAB_EVENT_REQUEST: evfab_event_kind = 7;
/// The acceptor has failed, and takes no more requests.
pub const EVFAB_EVENT_ACCEPTOR_FAILED: evfab_event_kind = 8;
/// The channel is open.
pub const EVFAB_EVENT_CONNECTED: evfab_event_kind = 9;
/// The channel's last event. EVFAB_OK means that its own evfab_close has delivered everything.
pub const EVFAB_EVENT_CLOSED: evfab_event_kind = 10;
/// A timer is due.
pub const EVFAB_EVENT_TIMER: evfab_event_kind = 11;
/// No peer can touch the region of evfab_region_deregister any more.
pub const EVFAB_EVENT_DEREGISTERED: evfab_event_kind = 12;

/// Something that has happened. Fields that its kind does not use are 0.
#[repr(C)]
#[derive(Debug, Default)]
pub struct evfab_event {
    /// What has happened.
    pub kind: evfab_event_kind,
    /// Whether it went well. After an operation has failed, its channel closes.
    pub status: evfab_status,
    /// What you gave to the channel, the acceptor, the timer or the deregistration.
    pub context: u64,
    /// What you gave to the operation.
    pub token: u64,
    /// The operation's bytes.
    pub len: usize,
    /// The operation's buffer, also after a failure. It is yours again: post it or release it.
    pub buffer: *mut evfab_buffer,
    /// Those of the bytes that are in the buffer. Only an operation of several parts has others.
    pub buffer_len: usize,
    /// It is yours: accept, reject or free it.
    pub request: *mut evfab_request,
    /// The details of a failure. It lasts until the next poll.
    pub error: *const evfab_error,
}

/// What a transport has given, and C has not taken yet.
#[derive(Default)]
pub(super) struct Pending {
    /// The oldest is the last.
    events: RefCell<Vec<Event>>,
    /// Those that C was last lent. The box keeps each in its place.
    #[allow(clippy::vec_box)]
    errors: RefCell<Vec<Box<evfab_error>>>,
}

#[inline(always)]
fn with_buffer(kind: evfab_event_kind, context: u64, token: u64, buffer: Buffer) -> evfab_event {
    let (len, buffer) = (buffer.len(), evfab_buffer::hand_out(buffer));
    evfab_event { kind, context, token, len, buffer, buffer_len: len, ..evfab_event::default() }
}

impl Pending {
    pub(super) fn is_empty(&self) -> bool {
        self.events.borrow().is_empty()
    }

    pub(super) fn clear(&self) {
        self.events.take();
    }

    pub(super) fn set_context(&self, source: HandleId, context: u64) {
        let mut events = self.events.borrow_mut();
        events
            .iter_mut()
            .filter(|event| event.source == source)
            .for_each(|it| it.context = context);
    }

    /// # Safety
    ///
    /// `out` has room for `capacity` events, which is at least 1. Each takes `stride` bytes, which is
    /// a multiple of 8 and no less than this release's size.
    #[inline(always)]
    pub(super) unsafe fn poll(
        &self,
        transport: &impl Transport,
        out: *mut evfab_event,
        capacity: usize,
        stride: usize,
    ) -> c_int {
        let events = &mut *self.events.borrow_mut();
        if events.is_empty() {
            match transport.poll(events) {
                0 => return 0,
                1 if stride == size_of::<evfab_event>() && events.len() == 1 => {
                    if let Some(event) = take_plain(events) {
                        // SAFETY: the caller's promise.
                        unsafe { out.write(event) };
                        return 1;
                    }
                }
                _ => events.reverse(),
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.hand_over(events, out, capacity, stride) }
    }

    #[inline(never)]
    unsafe fn hand_over(
        &self,
        events: &mut Vec<Event>,
        out: *mut evfab_event,
        capacity: usize,
        stride: usize,
    ) -> c_int {
        self.errors.borrow_mut().clear();
        let mut count = 0;
        while count < capacity.min(c_int::MAX as usize)
            && let Some(event) =
                take_plain(events).or_else(|| events.pop().map(|it| self.convert(it)))
        {
            // SAFETY: as for `poll`.
            unsafe {
                let place = out.byte_add(count * stride);
                place.write(event);
                if stride > size_of::<evfab_event>() {
                    place.add(1).cast::<u8>().write_bytes(0, stride - size_of::<evfab_event>());
                }
            }
            count += 1;
        }
        count as c_int
    }

    #[inline(never)]
    fn convert(&self, event: Event) -> evfab_event {
        let plain =
            |kind, token| evfab_event { kind, context: event.context, token, ..Default::default() };
        let of_buffer = |kind, done: Completion| {
            (with_buffer(kind, event.context, done.token, done.buffer), done.result)
        };
        let of_parts = |kind, mut done: Completion<Parts>| {
            let (len, mut parts) =
                (done.buffer.total_len(), std::iter::from_fn(|| done.buffer.pop()));
            let buffer = parts.find_map(|part| match part {
                Part::Buffer(buffer) => Some(with_buffer(kind, event.context, done.token, buffer)),
                _ => None,
            });
            (evfab_event { len, ..buffer.unwrap_or(plain(kind, done.token)) }, done.result)
        };
        let (mut converted, result): (_, Result<(), Error>) = match event.kind {
            EventKind::Sent(done) => of_buffer(EVFAB_EVENT_SENT, done),
            EventKind::Received(done) => of_buffer(EVFAB_EVENT_RECEIVED, done),
            EventKind::SentParts(done) => of_parts(EVFAB_EVENT_SENT, done),
            EventKind::ReceivedParts(done) => of_parts(EVFAB_EVENT_RECEIVED, done),
            EventKind::Written(done) => of_parts(EVFAB_EVENT_WRITTEN, done),
            EventKind::Read(done) => of_parts(EVFAB_EVENT_READ, done),
            EventKind::Notified(value) => (plain(EVFAB_EVENT_NOTIFIED, value.into()), Ok(())),
            EventKind::Room(queue) => {
                (plain(EVFAB_EVENT_ROOM, (queue == Queue::Receive).into()), Ok(()))
            }
            EventKind::Request(request) => {
                let request = give(evfab_request::new(request));
                (evfab_event { request, ..plain(EVFAB_EVENT_REQUEST, 0) }, Ok(()))
            }
            EventKind::AcceptorFailed(error) => (plain(EVFAB_EVENT_ACCEPTOR_FAILED, 0), Err(error)),
            EventKind::Connected => (plain(EVFAB_EVENT_CONNECTED, 0), Ok(())),
            EventKind::Closed(cause) => (plain(EVFAB_EVENT_CLOSED, 0), cause),
            EventKind::Timer => (plain(EVFAB_EVENT_TIMER, 0), Ok(())),
            EventKind::Deregistered(_) => (plain(EVFAB_EVENT_DEREGISTERED, 0), Ok(())),
            other => unreachable!("no call of the C API leads to {other:?}"),
        };
        if let Err(error) = result {
            let mut errors = self.errors.borrow_mut();
            let error = errors.push_mut(error.into());
            (converted.status, converted.error) = (error.code, &raw const **error);
        }
        converted
    }
}

/// The last event, if it is a send or a receive that went well. Popping it would copy all of it.
#[inline(always)]
fn take_plain(events: &mut Vec<Event>) -> Option<evfab_event> {
    let [.., Event { context, kind, .. }] = &events[..] else { return None };
    let (kind, done) = match kind {
        EventKind::Sent(done) => (EVFAB_EVENT_SENT, done),
        EventKind::Received(done) => (EVFAB_EVENT_RECEIVED, done),
        _ => return None,
    };
    done.result.ok()?;
    // SAFETY: the buffer is all that the event owns, and the list gives the event up next.
    let event = with_buffer(kind, *context, done.token, unsafe { std::ptr::read(&done.buffer) });
    // SAFETY: it had this one more.
    unsafe { events.set_len(events.len() - 1) };
    Some(event)
}
