//! evfab for C and C++. cbindgen makes `include/evfab.h` from this crate, comments included.
//!
//! # Safety
//!
//! Every `unsafe` function here asks that its caller keeps to that header: a pointer is null, or is
//! what the function's comment says it is. The `SAFETY` comments call that *the header's terms*.
//!
//! Every module exports symbols, which counts as unsafe code. Beyond following the caller's
//! pointers and calling its functions, it is in `boundary`, `transport::buffer`, `transport::event`
//! and `sim::program`.
#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

mod boundary;
// The header has them in this order.
pub mod error;

pub mod transport;

pub mod builder;

pub mod sim;
