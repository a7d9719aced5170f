//! What arrives on a connectionless channel's TCP connection, and over its fabric.
#![no_main]
#![allow(dead_code)]

#[path = "../../transport-api/src/provider/connectionless/control_message.rs"]
mod control_message;
#[path = "../../transport-api/src/provider/connectionless/frame.rs"]
mod frame;

use control_message::{ControlMessage, VERSION};
use evfab_api::provider;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut inbox = bytes.to_vec();
    while let Ok(Some((message, _))) = ControlMessage::take(&mut inbox) {
        let again = ControlMessage::take(&mut message.to_bytes(VERSION));
        assert_eq!(again, Ok(Some((message, VERSION))));
    }
    if let Some((_, body)) = frame::Header::read(bytes) {
        assert_eq!(body.len() + frame::Header::LEN, bytes.len());
        let _ = frame::Reach::read(body);
    }
});
