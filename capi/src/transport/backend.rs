//! The calls of the data path, compiled once for each backend.
//!
//! They cannot unwind, so the exported functions jump to them after their own checks.

use std::ffi::c_int;
use std::rc::Rc;

use evfab_api::prelude::*;
use evfab_api::{
    AcceptOptions, Address, BoxTransport, ConnectOptions, Error, Refused, Request, SetupError,
    erase,
};

use super::buffer::evfab_buffer;
use super::event::{Pending, evfab_event};
use crate::boundary::{guard, or_else};
use crate::error::evfab_status;

pub(super) trait Backend {
    /// # Safety
    ///
    /// `events` has room for `capacity` events of this release, which is at least 1.
    unsafe extern "C" fn poll(&self, events: *mut evfab_event, capacity: usize) -> c_int;
    fn share(&self) -> BoxTransport;
    fn connect(
        &self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<Box<dyn Posting>, Error>;
    fn listen(&self, address: &Address, context: u64) -> Result<Box<dyn Listening>, SetupError>;
}

pub(super) trait Posting: Channel {
    extern "C" fn send_entry(&self, entry: &evfab_buffer, len: usize, token: u64) -> evfab_status;
    extern "C" fn receive_entry(&self, entry: &evfab_buffer, token: u64) -> evfab_status;
}

pub(super) trait Listening {
    fn local_addr(&self) -> std::net::SocketAddr;
    fn accept(
        &self,
        request: Request,
        options: &AcceptOptions,
    ) -> Result<Box<dyn Posting>, Refused<Request>>;
    fn reject(&self, request: Request, data: &[u8]) -> Result<(), Refused<Request>>;
}

struct Of<T> {
    transport: Rc<T>,
    pending: Rc<Pending>,
}

pub(super) fn of(transport: impl Transport, pending: Rc<Pending>) -> Box<dyn Backend> {
    Box::new(Of { transport: Rc::new(transport), pending })
}

impl<T: Transport> Backend for Of<T> {
    unsafe extern "C" fn poll(&self, events: *mut evfab_event, capacity: usize) -> c_int {
        or_else(
            #[inline(always)]
            || {
                // SAFETY: the caller's promise.
                Ok(unsafe {
                    self.pending.poll(&*self.transport, events, capacity, size_of::<evfab_event>())
                })
            },
            |code| code,
        )
    }

    fn share(&self) -> BoxTransport {
        erase(self.transport.clone())
    }

    fn connect(
        &self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<Box<dyn Posting>, Error> {
        Ok(Box::new(self.transport.connect(address, options)?))
    }

    fn listen(&self, address: &Address, context: u64) -> Result<Box<dyn Listening>, SetupError> {
        Ok(Box::new(self.transport.listen(address, context)?))
    }
}

impl<C: Channel> Posting for C {
    extern "C" fn send_entry(&self, entry: &evfab_buffer, len: usize, token: u64) -> evfab_status {
        guard(
            #[inline(always)]
            || self.send(entry.take_with_len(len)?, token).map_err(evfab_buffer::keep),
        )
    }

    extern "C" fn receive_entry(&self, entry: &evfab_buffer, token: u64) -> evfab_status {
        guard(
            #[inline(always)]
            || self.receive(entry.take()?, token).map_err(evfab_buffer::keep),
        )
    }
}

impl<A: Acceptor> Listening for A {
    fn local_addr(&self) -> std::net::SocketAddr {
        Acceptor::local_addr(self)
    }

    fn accept(
        &self,
        request: Request,
        options: &AcceptOptions,
    ) -> Result<Box<dyn Posting>, Refused<Request>> {
        Ok(Box::new(Acceptor::accept(self, request, options)?))
    }

    fn reject(&self, request: Request, data: &[u8]) -> Result<(), Refused<Request>> {
        Acceptor::reject(self, request, data)
    }
}
