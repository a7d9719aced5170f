//! What the benchmarks share.

#[allow(unsafe_code)]
mod null;

pub use null::NullProvider;
