//! Connecting, listening and accepting.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::rc::Rc;

use evfab_api::{AcceptOptions, ConnectOptions, Request};

use super::backend::Listening;
use super::channel::evfab_channel;
use super::event::Pending;
use super::evfab_transport;
use crate::boundary::{self, Thread, c_string, create, duration, given, guard, need, value};
use crate::error::{Result, evfab_status};

/// How to connect or to accept.
#[repr(C)]
#[derive(Debug, Default)]
pub struct evfab_channel_options {
    /// Set by EVFAB_INIT.
    pub struct_size: usize,
    /// Comes back in every event of the channel, until its EVFAB_EVENT_CLOSED.
    pub context: u64,
    /// What the peer is told: at most the `connect_data` of evfab_info, which is 55 bytes on verbs.
    pub data: *const c_void,
    /// Its bytes.
    pub data_len: usize,
    /// How long it may take, retries included. Default 10 s.
    pub timeout_ns: u64,
    /// For connecting: tries again until the timeout, at most this far apart. By default it tries once.
    pub retry_ns: u64,
}

/// A listening port.
#[derive(derive_more::Debug)]
#[debug("evfab_acceptor({:?})", self.address)]
pub struct evfab_acceptor {
    thread: Thread,
    acceptor: Box<dyn Listening>,
    pending: Rc<Pending>,
    address: CString,
}

/// A peer's wish to connect.
#[derive(Debug)]
pub struct evfab_request {
    request: Request,
    peer: CString,
}

impl evfab_request {
    pub(super) fn new(request: Request) -> Self {
        Self { peer: c_string(request.peer()), request }
    }
}

impl evfab_acceptor {
    fn here(acceptor: Option<&Self>) -> Result<&Self> {
        need(acceptor, "acceptor").and_then(|it| it.thread.check().map(|()| it))
    }
}

/// # Safety
///
/// The header's terms.
unsafe fn read_options(options: *const evfab_channel_options) -> Result<ConnectOptions> {
    // SAFETY: the caller's promise.
    let options = unsafe { boundary::read_struct(options) }?;
    // SAFETY: as above.
    let data = unsafe { boundary::array(options.data.cast::<u8>(), options.data_len, "data") }?;
    let mut read = ConnectOptions::new().context(options.context).data(data);
    read.timeout = given(options.timeout_ns).map_or(read.timeout, duration);
    read.retry = given(options.retry_ns).map(duration);
    Ok(read)
}

/// Starts to connect to `address`, which is "host:port", and gives a channel for evfab_channel_free. An
/// EVFAB_EVENT_CONNECTED or an EVFAB_EVENT_CLOSED follows by the timeout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_connect(
    transport: Option<&evfab_transport>,
    address: *const c_char,
    options: *const evfab_channel_options,
    out: Option<&mut MaybeUninit<*mut evfab_channel>>,
) -> evfab_status {
    create(out, || {
        let transport = evfab_transport::not_lent(transport)?;
        // SAFETY: the header's terms.
        let (address, options) =
            unsafe { (boundary::text(address, "address")?, read_options(options)?) };
        let channel = transport.backend.connect(&address.parse()?, &options)?;
        Ok(evfab_channel::new(channel, transport.pending.clone()))
    })
}

/// Listens at `address`, and gives an acceptor for evfab_acceptor_free. Port 0 picks a free port. Requests
/// arrive as events with `context`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_listen(
    transport: Option<&evfab_transport>,
    address: *const c_char,
    context: u64,
    out: Option<&mut MaybeUninit<*mut evfab_acceptor>>,
) -> evfab_status {
    create(out, || {
        let evfab_transport { thread, backend, pending, .. } =
            evfab_transport::not_lent(transport)?;
        // SAFETY: the header's terms.
        let acceptor =
            backend.listen(&unsafe { boundary::text(address, "address") }?.parse()?, context)?;
        let address = c_string(acceptor.local_addr());
        Ok(evfab_acceptor { thread: *thread, acceptor, pending: pending.clone(), address })
    })
}

/// The address that it listens at, with the real port. It lasts as long as the acceptor.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_acceptor_address(acceptor: Option<&evfab_acceptor>) -> *const c_char {
    value(|| Ok(need(acceptor, "acceptor")?.address.as_ptr()))
}

/// Stops listening, and rejects the requests that are unanswered. Accepted channels stay open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_acceptor_free(acceptor: *mut evfab_acceptor) -> evfab_status {
    // SAFETY: the header's terms.
    unsafe { boundary::free_if(acceptor, |acceptor| acceptor.thread.check()) }
}

/// Accepts a request of this acceptor, and gives a channel for evfab_channel_free. An EVFAB_EVENT_CONNECTED
/// or an EVFAB_EVENT_CLOSED follows. It takes the request also if it fails, and then rejects it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_accept(
    acceptor: Option<&evfab_acceptor>,
    request: Option<Box<evfab_request>>,
    options: *const evfab_channel_options,
    out: Option<&mut MaybeUninit<*mut evfab_channel>>,
) -> evfab_status {
    create(out, || {
        let (acceptor, request) = (evfab_acceptor::here(acceptor)?, need(request, "request")?);
        // SAFETY: the header's terms.
        let ConnectOptions { context, data, timeout, .. } = unsafe { read_options(options) }?;
        let options = AcceptOptions::new().context(context).data(data).timeout(timeout);
        let channel = acceptor.acceptor.accept(request.request, &options)?;
        Ok(evfab_channel::new(channel, acceptor.pending.clone()))
    })
}

/// Rejects a request of this acceptor, and tells the peer `data`. It takes the request also if it fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_reject(
    acceptor: Option<&evfab_acceptor>,
    request: Option<Box<evfab_request>>,
    data: *const c_void,
    data_len: usize,
) -> evfab_status {
    guard(|| {
        let (acceptor, request) = (evfab_acceptor::here(acceptor)?, need(request, "request")?);
        // SAFETY: the header's terms.
        let data = unsafe { boundary::array(data.cast(), data_len, "data") }?;
        Ok(acceptor.acceptor.reject(request.request, data)?)
    })
}

/// Rejects a request without data.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_request_free(request: Option<Box<evfab_request>>) {
    boundary::free(request);
}

/// The peer's address. It lasts as long as the request.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_request_peer(request: Option<&evfab_request>) -> *const c_char {
    value(|| Ok(need(request, "request")?.peer.as_ptr()))
}

/// The peer's connect data, with its bytes in `len`. It lasts as long as the request.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_request_data(
    request: Option<&evfab_request>,
    len: Option<&mut MaybeUninit<usize>>,
) -> *const c_void {
    value(|| {
        let len = need(len, "len")?.write(0);
        let data = need(request, "request")?.request.data();
        *len = data.len();
        Ok(data.as_ptr().cast())
    })
}
