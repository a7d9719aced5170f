//! What the benchmarks share.

#[allow(unsafe_code)]
mod null;

use evfab_api::prelude::*;
use evfab_api::provider::Engine;
use evfab_api::{Buffer, ConnectOptions, Pool, TransportOptions};
pub use null::NullProvider;

/// The engine over a provider that does nothing.
pub fn null() -> Engine<NullProvider> {
    Engine::new(NullProvider::new().unwrap(), &TransportOptions::new())
}

/// Connected channels of a [`null`] transport.
pub fn open_channels<T: Transport>(transport: &T, count: usize) -> Vec<T::Channel> {
    let (address, options) = ("127.0.0.1:1".parse().unwrap(), ConnectOptions::new());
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
