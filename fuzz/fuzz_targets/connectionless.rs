//! What arrives on a connectionless channel's TCP connection, and over its fabric.
#![no_main]
#![allow(dead_code)]

#[path = "../../backend-libfabric/src/connectionless/frame.rs"]
mod frame;
#[path = "../../backend-libfabric/src/connectionless/greeting.rs"]
mod greeting;

mod ffi {
    pub(crate) const MAX_NAME: usize = 256;
}

use greeting::Greeting;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut inbox = bytes.to_vec();
    while let Ok(Some(greeting)) = Greeting::take(&mut inbox) {
        assert_eq!(Greeting::take(&mut greeting.to_bytes()).ok(), Some(Some(greeting)));
    }
    if let Some((_, body)) = frame::Header::read(bytes) {
        assert_eq!(body.len() + frame::Header::LEN, bytes.len());
        let _ = frame::Reach::read(body);
    }
});
