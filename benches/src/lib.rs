//! What the benchmarks share.

#[allow(unsafe_code)]
mod c_calls;
#[allow(unsafe_code)]
mod null;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

pub use c_calls::through_c;
use evfab_api::prelude::*;
use evfab_api::provider::Engine;
use evfab_api::{Buffer, ConnectOptions, Pool, TransportOptions};
pub use null::NullProvider;

/// The engine over a provider that does nothing.
pub type Null = Engine<NullProvider>;

/// An address for a [`Null`] transport, which opens no socket.
pub const ANYWHERE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 1);

/// Opens a [`Null`] transport.
pub fn null() -> Null {
    Engine::new(NullProvider::new().unwrap(), &TransportOptions::new())
}

/// Connected channels of a [`null`] transport.
pub fn open_channels<T: Transport>(transport: &T, count: usize) -> Vec<T::Channel> {
    let (address, options) = (ANYWHERE.into(), ConnectOptions::new());
    let channels = (0..count).map(|_| transport.connect(&address, &options).unwrap()).collect();
    let mut events = Vec::new();
    while events.len() < count {
        transport.poll(&mut events);
    }
    channels
}

/// A full buffer.
#[inline]
pub fn message(pool: &Pool) -> Buffer {
    let mut buffer = pool.take().unwrap();
    buffer.set_len(pool.buffer_size());
    buffer
}
