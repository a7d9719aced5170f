//! What arrives on a connectionless channel's TCP connection, and over its fabric.
#![no_main]
#![allow(dead_code)]

#[path = "../../backend-libfabric/src/connectionless/control_message.rs"]
mod control_message;
#[path = "../../backend-libfabric/src/connectionless/frame.rs"]
mod frame;

mod ffi {
    pub(crate) const MAX_NAME: usize = 256;
}

use control_message::ControlMessage;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut inbox = bytes.to_vec();
    while let Ok(Some(message)) = ControlMessage::take(&mut inbox) {
        assert_eq!(ControlMessage::take(&mut message.to_bytes()).ok(), Some(Some(message)));
    }
    if let Some((_, body)) = frame::Header::read(bytes) {
        assert_eq!(body.len() + frame::Header::LEN, bytes.len());
        let _ = frame::Reach::read(body);
    }
});
